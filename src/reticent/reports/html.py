"""A report directory: one self-contained HTML page, and its tables and figures as separate files."""

import base64
import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from reticent.errors import wrap_write_errors
from reticent.files import lock_directory, read_json, require_empty_directory, write_atomic, write_json
from reticent.reports import results
from reticent.reports.collection import RunCollection, SeedGroup, collect_runs
from reticent.reports.efficiency import make_efficiency_table
from reticent.reports.figures import make_figures
from reticent.reports.marl_eval import to_marl_eval
from reticent.reports.results import Table
from reticent.reports.tables import format_csv, format_latex, format_markdown, to_string_rows

MANIFEST_FILE = ".report.json"
"""Lists a report's files, so that the next report replaces those and no others."""
PAGE_FILE = "index.html"
MAX_PLOTTED_TASKS = 12


@dataclass(frozen=True)
class RenderedFigure:
    """A `CaptionedFigure`, encoded as PNG and as PDF."""

    name: str
    caption: str
    png: bytes
    pdf: bytes

    @property
    def png_base64(self) -> str:
        return base64.b64encode(self.png).decode()


@dataclass(frozen=True)
class TaskSection:
    """The section of the page for one task.

    Attributes:
        task_label: The heading.
        string_rows: The task's rows of the results table, header first.
        setting_rows: Its rows of the settings table, header first. Empty but for that if no setting differs.
        figures: Its figures. Empty after the first `MAX_PLOTTED_TASKS` tasks.
    """

    task_label: str
    string_rows: list[list[str]]
    setting_rows: list[list[str]]
    figures: list[RenderedFigure]


def write_report(path: Path, output_directory: Path | None) -> dict[str, Any]:
    """Write a report, and return the result of `reticent.report`.

    Args:
        path: A run, a study, or a directory of runs.
        output_directory: A new or empty directory, or an earlier report. None means `path / "report"`.
    """
    collection = collect_runs(path)
    output_directory = output_directory or path / "report"
    with wrap_write_errors(output_directory):
        if not (output_directory / MANIFEST_FILE).exists():
            require_empty_directory(output_directory)
        output_directory.mkdir(parents=True, exist_ok=True)
    tables = {
        "results": results.make_group_table(collection),
        "runs": results.make_run_table(collection),
        "overall": results.make_overall_table(collection),
        "improvement": results.make_improvement_table(collection),
        "efficiency": make_efficiency_table(collection),
        "settings": results.make_settings_table(collection),
    }
    nonempty_tables = {name: table for name, table in tables.items() if table}
    _replace_files(output_directory, _render_files(collection, nonempty_tables))
    return {
        "report": str(output_directory / PAGE_FILE),
        "rows": [results.to_json_row(row) for row in tables["results"]],
        "overall": [results.to_json_row(row) for row in tables["overall"]],
        "improvement": [results.to_json_row(row) for row in tables["improvement"]],
        "efficiency": tables["efficiency"],
        "differing_settings": tables["settings"],
        "failed": collection.failed,
        "left_out": collection.excluded,
    }


def _replace_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` into `directory`, and delete the previous report's other files."""
    manifest_path = directory / MANIFEST_FILE
    with lock_directory(directory):
        previous_names = read_json(manifest_path)["files"] if manifest_path.exists() else []
        with wrap_write_errors(directory):
            for path in list(directory.iterdir()):
                if path.name in previous_names and path.name not in files:
                    path.unlink()
        write_json(manifest_path, {"files": list(files)})
        for name, content in files.items():
            write_atomic(directory / name, content)


def _render_files(collection: RunCollection, tables: Mapping[str, Table]) -> dict[str, bytes]:
    """Return the content of every file of the report, by file name."""
    files = {}
    for name, table in tables.items():
        files[f"{name}.csv"] = format_csv(table).encode("utf-8-sig")
        files[f"{name}.md"] = format_markdown(table).encode()
        files[f"{name}.tex"] = format_latex(table).encode()
    if collection.groups:
        files["marl-eval.json"] = json.dumps(to_marl_eval(collection)).encode()

    sections = []
    for number, (task_label, groups) in enumerate(collection.groups_by_task.items(), 1):
        figures = list(_render_figures(groups)) if number <= MAX_PLOTTED_TASKS else []
        slug = re.sub(r"[^A-Za-z0-9]+", "-", task_label)[:60].strip("-")
        for figure in figures:
            files[f"{number}-{slug}-{figure.name}.png"] = figure.png
            files[f"{number}-{slug}-{figure.name}.pdf"] = figure.pdf
        result_rows = _format_task_rows(tables["results"], task_label)
        setting_rows = _format_task_rows(tables.get("settings", []), task_label)
        sections.append(TaskSection(task_label, result_rows, setting_rows, figures))

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("page.html").render(
        collection=collection,
        sections=sections,
        tables={name: to_string_rows(table) for name, table in tables.items()},
        max_plotted_tasks=MAX_PLOTTED_TASKS,
        version=version("reticent"),
    )
    files[PAGE_FILE] = page.encode()
    return files


def _format_task_rows(table: Table, task_label: str) -> list[list[str]]:
    """Return the header and the rows of `table` that are about `task_label`, without the column `task`."""
    rows = [row for row in table if row["task"] == task_label]
    return to_string_rows([{name: cell for name, cell in row.items() if name != "task"} for row in rows])


def _render_figures(groups: Sequence[SeedGroup]) -> Iterator[RenderedFigure]:
    style = matplotlib.rc_context(
        {
            "text.parse_math": False,
            "font.size": 9,
            "axes.titlesize": 10,
            "axes.titley": 1.0,
            "pdf.fonttype": 42,
        }
    )
    with style, warnings.catch_warnings():
        # A user's label may have characters that the font lacks.
        warnings.filterwarnings("ignore", "Glyph")
        for captioned in make_figures(groups):
            png, pdf = io.BytesIO(), io.BytesIO()
            captioned.figure.savefig(png, format="png", dpi=120)
            captioned.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            yield RenderedFigure(captioned.name, captioned.caption, png.getvalue(), pdf.getvalue())
