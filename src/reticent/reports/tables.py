"""A table as Markdown, CSV or LaTeX. Each format escapes user-supplied text."""

import csv
import io
import math
import re

from reticent.estimates import Estimate
from reticent.reports.results import Cell, Row, Table

LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
    }
    | {character: f"\\{character}" for character in "&%$#_{}"}
)
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&$~]|(?<!\w)_|_(?!\w)")
FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|[\t\r]")
DISPLAYED_DIGITS = 4
MAX_DISPLAYED_DIGITS = 7


def get_column_names(table: Table) -> list[str]:
    """Return the union of the rows' columns. A new column is inserted after its predecessor in its row."""
    names: list[str] = []
    for row in table:
        insert_index = 0
        for name in row:
            if name not in names:
                names.insert(insert_index, name)
            insert_index = names.index(name) + 1
    return names


def format_cell(cell: Cell) -> str:
    """Format `cell` for display. An estimate is followed by its interval, unless the bounds round equal."""
    match cell:
        case Estimate():
            decimals = max(_count_decimals(cell.value), _count_interval_decimals(cell))
            value, low, high = (f"{number or 0:.{decimals}f}" for number in cell)
            return value if low == high else f"{value} ({low} to {high})"
        case bool():
            return "yes" if cell else "no"
        case int():
            return f"{cell:,}"
        case float():
            return f"{cell:.{_count_decimals(cell)}f}"
    return cell or ""


def to_string_rows(table: Table) -> list[list[str]]:
    """Return the header of `table`, followed by its formatted rows."""
    names = get_column_names(table)
    return [names, *([format_cell(row.get(name)) for name in names] for row in table)]


def format_markdown(table: Table) -> str:
    """Format `table` as a Markdown pipe table."""
    header, *rows = [[_escape_markdown(cell) for cell in row] for row in to_string_rows(table)]
    separator = ["---"] * len(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))


def format_latex(table: Table) -> str:
    """Format `table` as a LaTeX `tabular`, which requires the booktabs package."""
    header, *rows = [
        " & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\" for row in to_string_rows(table)
    ]
    alignment = "".join(
        "l" if isinstance(table[0].get(name), str) else "r" for name in get_column_names(table)
    )
    lines = (
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    )
    return "\n".join(lines) + "\n"


def format_csv(table: Table) -> str:
    """Format `table` as CSV at full precision, with each interval in `NAME_low` and `NAME_high`."""
    rows = [_split_estimates(row) for row in table]
    names = get_column_names(rows)
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(_escape_formula(name) for name in names)
    writer.writerows([_escape_formula(row.get(name)) for name in names] for row in rows)
    return buffer.getvalue()


def _split_estimates(row: Row) -> Row:
    columns: Row = {}
    for name, cell in row.items():
        if isinstance(cell, Estimate):
            columns |= {name: cell.value, f"{name}_low": cell.low, f"{name}_high": cell.high}
        else:
            columns[name] = cell
    return columns


def _escape_markdown(text: str) -> str:
    single_line = " ".join(text.split())
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", single_line)


def _escape_formula(cell: Cell) -> Cell:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA_PREFIX.match(cell) else cell


def _count_decimals(value: float) -> int:
    integer_digits = len(str(int(abs(value))))
    return max(0, DISPLAYED_DIGITS - integer_digits)


def _count_interval_decimals(estimate: Estimate) -> int:
    """Return the decimals that show the first digit of the interval's width, within float32's precision."""
    value, low, high = estimate
    if low is None or high is None or high - low <= abs(value) * 10 ** (1 - MAX_DISPLAYED_DIGITS):
        return 0
    return -math.floor(math.log10(high - low))
