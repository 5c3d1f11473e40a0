"""Prints the API's results as tables and sentences."""

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from reticent.api import Result
from reticent.cli.advice import format_conclusion
from reticent.config.task_settings import SIMULATOR_LABELS
from reticent.estimates import Estimate, get_objective_name, parse_estimates
from reticent.runs.status import format_status_notices

if TYPE_CHECKING:
    from reticent.runs.run import Run


def print_run(run: "Run") -> None:
    """Print a finished run's final evaluation, and its frontier if it trained every budget."""
    print_metrics(run.summary | {"path": str(run.path)})
    if run.config.method_spec.trains_all_budgets:
        print()
        print_frontier(run.saved_frontier)


def print_metrics(result: Result) -> None:
    """Print an evaluation, and the timings if `result` is a run's summary."""
    print(f"{_format_subject(result)}, {result['episodes']:,} fresh episodes")
    _print_status(result)
    rows = [
        (name, _format_number(estimate.value), _format_interval(estimate))
        for name, estimate in parse_estimates(result).items()
    ]
    _print_table([""], ["mean", "95% interval"], rows)
    print("Reward is the team's sum per step. Bits are per agent per step.")
    _print_unmetered_speakers(result)
    if result.get("dropped") or result.get("withheld"):
        names = "sent", "delivered", "dropped", "withheld"
        counts = [f"{_format_number(result[name])} {name}" for name in names if result[name]]
        print(f"Messages per episode: {', '.join(counts)}.")
    if not result.get("budget_kept", True):
        print(f"The budget of {result['budget']:g} was not kept. Train for longer, or raise it.")
    if result.get("simulator") == "fast":
        command = shlex.join(["reticent", "evaluate", result["path"], "--simulator", "sumo"])
        print(f"For results to publish: {command}")
    if "steps" in result:
        speed = f", at {result['steps_per_second']:,.0f} steps/s" if result["steps_per_second"] else ""
        print(f"{result['steps']:,} environment steps in {result['wall_seconds']:.0f} s{speed}")
        print(f"Saved in {result['path']}; see curves.png there.")


def print_frontier(frontier: Result) -> None:
    """Print each budget's cost and reward, and the recommended budgets."""
    print(f"Frontier of {_format_subject(frontier)}, {frontier['episodes']:,} episodes a budget")
    _print_status(frontier)
    metric_names, cost_name = _get_metric_names(frontier), frontier["cost"]
    rows = [
        (
            f"{point['budget']:.3g}",
            _format_number(point[cost_name]),
            _format_number(point["bits"]),
            *_format_with_margins(point, metric_names),
            _format_number(control[metric_names[-1]]),
        )
        for point, control in zip(frontier["points"], frontier["random"], strict=True)
    ]
    headings = ["budget", cost_name, "bits", *metric_names, f"{metric_names[-1]} at random"]
    _print_table([], headings, rows, compact=True)
    if frontier["helps"]:
        low, high = frontier["knee_interval"]
        print(
            f"The knee is at budget {frontier['knee']['budget']:.3g} (95% interval {low:.3g} to {high:.3g})."
        )
        print(f"Budget {frontier['least_budget']['0.95']:.3g} keeps 95% of the gain over silence.")
    print("\n".join(format_conclusion(frontier)))
    _print_unmetered_speakers(frontier)
    if "plot" in frontier:
        print(f"Plot: {frontier['plot']}")


def print_scripts(result: Result) -> None:
    """Print the metrics of each scripted policy, one column each."""
    print(f"Scripted policies on {_format_task(result)}, {result['episodes']:,} episodes")
    policies = result["scripts"]
    rows = [
        (name, *(_format_number(metrics[name]) for metrics in policies.values()))
        for name in parse_estimates(policies["random"])
    ]
    _print_table([""], list(policies), rows)


def print_report(result: Result) -> None:
    """Print a report's main table and the runs that it excludes. A study's dry run has neither."""
    rows_by_objective = defaultdict(list)
    for group in result.get("rows", []):
        name = get_objective_name(group)
        objective = parse_estimates(group).get(name, Estimate(group[name]))
        numbers = (
            str(group["seeds"]),
            _format_number(objective.value) + (" (rising)" if group["rising"] else ""),
            _format_interval(objective),
            _format_number(group["usage"]),
        )
        rows_by_objective[name].append((_format_task(group), group["method"], *numbers))
    for name, rows in rows_by_objective.items():
        _print_table(["task", "method"], ["seeds", name, "95% interval", "usage"], rows)
    for group in {row["task"]: row for row in result.get("rows", [])}.values():
        _print_unmetered_speakers(group)
    if names := dict.fromkeys(row["setting"] for row in result.get("differing_settings", [])):
        print(f"Settings that differ between the methods of a task: {', '.join(names)}.")
    for key, label in (("failed", "Failed"), ("left_out", "Left out")):
        for run_name, cause in result.get(key, {}).items():
            print(f"{label}: {run_name}. {cause}")
    if "report" in result:
        print(f"Report: {result['report']}")


def print_audit(audit: Result) -> None:
    """Print the metrics under each intervention, and the findings."""
    print(f"Audit of {_format_subject(audit)}, {audit['episodes']:,} episodes a trial")
    _print_status(audit)
    trials: Result = {
        name: audit[name] for name in ("intact", "muted", "shuffled", "rerouted") if name in audit
    }
    trials |= {f"{key} {point[key]:g}": point for key in ("loss", "delay") for point in audit.get(key, ())}
    metric_names = _get_metric_names(audit)
    rows = [
        (label, *_format_with_margins(point, metric_names), _format_number(point["usage"]))
        for label, point in trials.items()
    ]
    _print_table([""], [*metric_names, "usage"], rows)
    _make_console().print(*audit["findings"], sep="\n")
    _print_unmetered_speakers(audit)
    if "plot" in audit:
        print(f"Plot: {audit['plot']}")


def print_check(result: Result) -> None:
    """Print the sizes of a task that passed validation."""
    actions = f"{result['actions']} {'continuous' if result['continuous'] else 'discrete'} actions"
    print(
        f"{result['task']} is valid: {result['agents']} agents, "
        f"{result['observations']} observations, {actions}, "
        f"{result['links']} links, at most {result['horizon']} steps an episode."
    )
    if result.get("credit") == "own":
        print("The rewards are opposed, so by default each agent learns from its own.")
    _print_unmetered_speakers(result)


def print_export(manifest: Result) -> None:
    """Print the signature of each exported function."""
    _print_status(manifest)
    print(f"Agent {manifest['agent']} is in {manifest['out']}, with manifest.json. A step makes these calls:")
    for call in manifest["calls"]:
        print(f"  {call['file']}({', '.join(call['inputs'])}) -> {', '.join(call['outputs'])}")


def print_animation(result: Result) -> None:
    """Print the path of the GIF, with its episode's length and reward."""
    _print_status(result)
    print(f"{result['steps']} steps at reward {_format_number(result['reward'])} a step: {result['gif']}")


def print_trajectories(result: Result) -> None:
    """Print the shape of each array, and the file that holds them."""
    rows = [(name, " x ".join(map(str, shape))) for name, shape in result["shapes"].items()]
    _print_table(["array", "shape"], [], rows)
    print(f"Saved in {result['file']}")


def print_tuning(result: Result) -> None:
    """Print the best settings of a search, and their confirmation beside the default."""
    settings = ", ".join(f"{name} {value:.3g}" for name, value in result["best_settings"].items())
    counts = result["trials"]
    print(f"Best of {counts['complete']} finished trials ({counts['pruned']} pruned): {settings}")
    print_report(result)
    if result["scores"].get("tuned", -math.inf) <= result["scores"].get("default", -math.inf):
        print("On fresh seeds, the tuned settings were no better than the default.")
    print(f"To train with them: {shlex.join(['reticent', 'train', '--config', result['config']])}")


def print_registry(registry: Result) -> None:
    """Print a table each of the tasks, methods and studies."""
    for kind, entries in registry.items():
        rows = [(name, entry["summary"], ", ".join(entry["settings"])) for name, entry in entries.items()]
        _print_table([kind, "", "own settings"], [], rows)


def _print_unmetered_speakers(result: Result) -> None:
    if speakers := result.get("unmetered_speakers"):
        print(
            f"The task has unmetered communication actions, which usage and bits omit: those of {speakers}."
        )


def _print_status(result: Result) -> None:
    for notice in format_status_notices(result):
        print(notice)


def _make_console() -> Console:
    """Return a console that prints a user's text literally."""
    return Console(markup=False, highlight=False, emoji=False)


def _print_table(
    text_headings: list[str], number_headings: list[str], rows: Sequence[Sequence[str]], compact: bool = False
) -> None:
    """Print left-aligned text columns, followed by right-aligned number columns."""
    table = Table(*text_headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=compact)
    for heading in number_headings:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    _make_console().print(table)


def _get_metric_names(result: Result) -> list[str]:
    """Return the objective of a frontier or an audit, and the task's primary metric if that is another."""
    objective_name = get_objective_name(result.get("knee") or result["intact"])
    return list(dict.fromkeys([objective_name, result["measure"] or objective_name]))


def _format_task(result: Result) -> str:
    return (
        f"{result['task']} {SIMULATOR_LABELS[result['simulator']]}"
        if "simulator" in result
        else result["task"]
    )


def _format_subject(result: Result) -> str:
    budget = f" at budget {result['budget']:.3g}" if "budget" in result else ""
    variant = f" with other {' and '.join(result['task_variant'])}" if "task_variant" in result else ""
    return f"{result['method']} on {_format_task(result)}{variant}{budget}"


def _format_with_margins(point: Result, metric_names: list[str]) -> list[str]:
    """Format each metric with the distance to the farther end of its interval."""
    estimates = parse_estimates(point)
    cells = []
    for name in metric_names:
        value, *bounds = estimates[name]
        margin = max(abs(bound - value) for bound in bounds if bound is not None)
        cells.append(f"{_format_number(value)} \N{PLUS-MINUS SIGN} {_format_number(margin)}")
    return cells


def _format_interval(estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return ""
    return f"{_format_number(estimate.low)} to {_format_number(estimate.high)}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"
