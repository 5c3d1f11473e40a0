"""Writes `reference.md` from the declarations of the commands and settings.

python docs/reference.py
"""

import inspect
from pathlib import Path

from reticent.cli.commands import COMMANDS, Command
from reticent.cli.flags import TOPIC_DESCRIPTIONS
from reticent.config.declarations import format_value, list_presets

HEADER = """# Reference

`python docs/reference.py` writes this page. A flag `--save-every` is the argument `save_every` in Python,
and the same key in TOML. Every command takes `--json`. [Runs](runs.md) explains the metrics and the errors.
"""
SETTINGS_HEADER = """## Settings

A [preset](#presets) replaces some defaults. A run's `config.toml` lists the values that it used, and
`reticent list` shows which settings each task and method accepts.
"""
PRESETS_HEADER = """## Presets

A method's preset applies first, then the task's, then the pair's. A method ignores settings that it lacks.
Some defaults also follow from other settings: the batch shrinks on [large networks](tasks/networks.md), and
`--simulator sumo`, `--start-from`, and the junction's `--reward`, `--precision` and `--loss` change a few.

| Task | Method | Defaults |
|---|---|---|"""


def format_page() -> str:
    """Return the whole reference as Markdown."""
    lines = [HEADER]
    for name, command in COMMANDS.items():
        lines += _format_command(name, command)
    return "\n".join([*lines, *_format_settings(), *_format_presets(), ""])


def _format_command(name: str, command: Command) -> list[str]:
    positionals = [str(flag.metavar).replace("|", " or ") for flag in command.flags if flag.positional]
    parameters = [
        f"**{parameter.name}" if parameter.kind is parameter.VAR_KEYWORD else parameter.name
        for parameter in inspect.signature(command.function).parameters.values()
    ]
    usage = f"`{' '.join(['reticent', name, *positionals])}`, or `reticent.{name}({', '.join(parameters)})`"
    items = [
        f"- `{flag.option}`: {flag.help}" + (f" Default: {flag.default}." if flag.default else "")
        for flag in command.flags
        if not (flag.positional or flag.topic)
    ]
    if settings := [f"`{flag.option}`" for flag in command.flags if flag.topic]:
        items.append(
            f"- [Settings](#settings): {'all' if name in ('train', 'tune') else ', '.join(settings)}."
        )
    return [f"## {name}\n", f"{usage}. {command.description}\n", *([*items, ""] if items else [])]


def _format_settings() -> list[str]:
    lines = [SETTINGS_HEADER]
    for topic in TOPIC_DESCRIPTIONS:
        lines += [f"### {topic[0].upper()}{topic[1:]} settings\n", "| Flag | Values | Default | Meaning |"]
        lines.append("|---|---|---|---|")
        for flag in COMMANDS["train"].flags:
            if flag.topic == topic:
                values = (flag.metavar or "on, or off with `--no-`").replace("|", ", ")
                lines.append(f"| `{flag.option}` | {values} | {flag.default} | {flag.help} |")
        lines.append("")
    return lines


def _format_presets() -> list[str]:
    """Return one table row for each preset. Methods with equal presets on a task share a row."""
    methods_by_row: dict[tuple[str, str], list[str]] = {}
    for (task, method), preset in list_presets().items():
        values = "; ".join(f"{name} {format_value(value)}" for name, value in preset.items())
        methods_by_row.setdefault((task or "all", values), []).append(method or "all")
    rows = [
        f"| {task} | {', '.join(methods)} | {values} |" for (task, values), methods in methods_by_row.items()
    ]
    return [PRESETS_HEADER, *rows]


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(format_page())
