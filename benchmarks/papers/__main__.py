"""Write the docs' tables that come from studies in `results/`, and draw their figures.

python benchmarks/papers [NAME ...] [--figures DIRECTORY | --check]
"""

import argparse
import dataclasses
import re
import sys
from pathlib import Path

import acr
import cobe
import radio
from verdicts import GroupsByTask, format_mean, get_values, get_worst_reward, split_by_length

from reticent.analysis.statistics import estimate_mean_difference
from reticent.reports.collection import SeedGroup, collect_runs
from reticent.reports.figures import make_figures
from reticent.reports.results import Table, estimate_over_seeds
from reticent.reports.tables import format_markdown

ROOT = Path(__file__).parents[2]
LEAD_TASKS = "catchup", "signals-grid"


def make_custom_task_tables(short: GroupsByTask, long: GroupsByTask) -> dict[str, Table]:
    methods_by_task = {task: methods | short[task] for task, methods in long.items()}  # Random play is short.
    returns = [
        {"task": task} | {label: estimate_over_seeds(group, "return") for label, group in methods.items()}
        for task, methods in methods_by_task.items()
    ]
    return {"own": returns}


def make_range_tables(short: GroupsByTask, long: GroupsByTask) -> dict[str, Table]:
    rows = [
        {
            "task": task,
            "method": label,
            "seeds": len(group.records),
            "reward": estimate_over_seeds(group, "reward"),
            "worst seed": get_worst_reward(group),
            "range_cost": format_mean(group, "range_cost"),
            "highest cost": float(get_values(group, "range_cost").max()),
            "kept at full range, worst seed": min(
                (rewards[-1] / max(rewards) for rewards in group.get_frontier_values("reward")), default=None
            ),
        }
        for task, groups in long.items()
        for label, group in groups.items()
    ]
    return {"ranges": rows, "leads": [make_lead_row(task, long[task]) for task in LEAD_TASKS]}


def make_lead_row(task: str, groups: dict[str, SeedGroup]) -> dict[str, object]:
    """Return the difference in reward between `acr` and each other method of `groups`."""
    rewards = get_values(groups["acr"], "reward")
    return {"task": task} | {
        f"over {group.config['method']}": estimate_mean_difference(rewards, get_values(group, "reward"))
        for label, group in groups.items()
        if label not in ("acr", "cppo")
    }


PAGES = {
    "cobe": (cobe.make_tables, "papers/cobe.md"),
    "acr": (acr.make_tables, "papers/acr-ppo.md"),
    "ranges": (make_range_tables, "methods/acr.md"),
    "radio": (radio.make_tables, "guides/radio.md"),
    "own": (make_custom_task_tables, "benchmarks.md"),
}


def replace_tables(text: str, tables: dict[str, Table]) -> str:
    for name, table in tables.items():
        head, marker, remainder = text.partition(f"<!-- table: {name} -->\n\n")
        if not marker:
            sys.exit(f"The page has no marker for the table {name}.")
        remainder = re.sub(r"\A(\|.*\n)*\n*", "", remainder)
        text = head + marker + format_markdown(table) + (remainder and f"\n{remainder}")
    return text


def save_figures(groups_by_task: GroupsByTask, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for task, groups in groups_by_task.items():
        labeled_groups = [dataclasses.replace(group, label=label) for label, group in groups.items()]
        for figure in make_figures(labeled_groups):
            figure.figure.savefig(output_directory / f"{re.sub(r'\W+', '-', task)}-{figure.name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", choices=PAGES, help="The studies. By default, all.")
    parser.add_argument("--figures", type=Path, default=Path("runs/papers"), help="The figures' directory.")
    parser.add_argument("--check", action="store_true", help="Only compare the tables.")
    options = parser.parse_args()
    for name in options.names or PAGES:
        make_tables, page = PAGES[name]
        short, long = split_by_length(collect_runs(ROOT / "results" / name).groups)
        path = ROOT / "docs" / page
        text = replace_tables(path.read_text(), make_tables(short, long))
        if not options.check:
            path.write_text(text)
            save_figures(long, options.figures / name)
        elif text != path.read_text():
            sys.exit(f"{page} is not what results/{name} gives. Run: python benchmarks/papers")


if __name__ == "__main__":
    main()
