"""Writes `parts.md` from the declarations that `reticent.parts` exports.

python docs/parts.py
"""

import ast
import inspect
import textwrap
from pathlib import Path

from reticent import parts
from reticent.agents import messages, routers, stage

HEADER = """# Parts

`python docs/parts.py` writes this page. Every name imports from `reticent.parts`, and
[a method of your own](guides/method.md) shows how they fit. A shape lists its axes in order: `...` is any
leading axes, which in training are `time env agent`, and `#slot` is `slot` or 1.
`help(parts.NAME)` describes each argument.

| Alias | Is |
|---|---|"""
ALIASES = {
    "Own": routers.Own,
    "EdgeValues": routers.EdgeValues,
    "Features": stage.Features,
    "Aggregate": messages.Aggregate,
}


def format_page() -> str:
    """Return the whole page as Markdown."""
    lines = [HEADER, *(f"| `{name}` | float `{alias.dim_str}` |" for name, alias in ALIASES.items())]
    lines += ["", f"`IMPOSSIBLE` is the logit of a masked choice, {parts.IMPOSSIBLE:g}."]
    for name in sorted(parts.__all__):
        if name not in (*ALIASES, "IMPOSSIBLE"):
            [node] = ast.parse(textwrap.dedent(inspect.getsource(getattr(parts, name)))).body
            lines += ["", f"## {name}", "", _get_summary(node), "", "```text", *_list_signatures(node), "```"]
    return "\n".join([*lines, ""])


def _get_summary(node: ast.ClassDef | ast.FunctionDef) -> str:
    return (ast.get_docstring(node) or "").partition("\n")[0]


def _list_signatures(node: ast.stmt) -> list[str]:
    """Return a line for a function or a field, or the lines of a class and its public members."""
    match node:
        case ast.ClassDef(name=name, bases=bases, body=body):
            members = [f"    {line}" for member in body for line in _list_signatures(member)]
            return [f"class {name}({', '.join(map(ast.unparse, bases))})".removesuffix("()"), *members]
        case ast.FunctionDef(name=name) if name == "__call__" or not name.startswith("_"):
            arguments = ast.unparse(node.args).removeprefix("self").removeprefix(", ")
            is_property = any(ast.unparse(decorator) == "property" for decorator in node.decorator_list)
            return [f"{name}{': ' if is_property else f'({arguments}) -> '}{ast.unparse(node.returns)}"]
        case ast.AnnAssign(target=target, annotation=annotation):
            return [f"{ast.unparse(target)}: {ast.unparse(annotation)}"]
    return []


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(format_page())
