"""Reports as tables, for a terminal or as Markdown."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich import box
from rich.table import Table as RichTable

from ...measure.environment import Environment
from .console import out, wrapped
from .safe import one_line

_LONGEST_BAR = 16  # characters
_EIGHTHS = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"]
_COLUMNS = 80


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def bar(value: float, largest: float) -> str:
    """A bar whose length shows `value`, to an eighth of a character."""
    whole, eighths = divmod(round(8 * _LONGEST_BAR * value / largest), 8)
    return "█" * whole + _EIGHTHS[eighths]


def cost_table(curves: Mapping[str, Mapping[str, float]]) -> Table:
    """The cost of a pass at each width that all the curves have."""
    first, *others = curves.values()
    shared_widths = [width for width in first if all(width in curve for curve in others)]
    widths = shared_widths[:-1]  # The widest is extrapolated, not measured.
    largest = max(curve[width] for curve in curves.values() for width in widths)
    rows = []
    for width in widths:
        costs = [f"{curve[width]:6.1f} {bar(curve[width], largest)}" for curve in curves.values()]
        rows.append([width, *costs])
    return Table("Milliseconds for one pass", ["width", *curves], rows)


def machine_line(machine: Environment) -> str:
    build = f"specdec {machine.specdec}, llama-cpp-python {machine.llama_cpp_python}"
    return (
        f"{machine.cpu}, {machine.threads} threads, {machine.system} · "
        f"{machine.backend}, {machine.kernels} kernels · {build}"
    )


def print_line(text: str, style: str = "") -> None:
    out.print(wrapped(text, _width()), style=style or None, soft_wrap=True)


def print_command(command: str) -> None:
    """Print a command to copy. A long one is continued before a flag, as a POSIX shell would take it."""
    parts = [""]  # The command's name comes first, and then each flag with its value.
    for word in shlex.split(command):
        if word.startswith("--"):
            parts.append("")
        parts[-1] += " " + shlex.quote(word)
    lines = [" "]
    for part in parts:
        if len(lines[-1] + part) > _width() - 2 and os.name == "posix":
            lines[-1] += " \\"
            lines.append("   ")
        lines[-1] += part
    out.print("\n".join(map(one_line, lines)), style="bold", soft_wrap=True)


def _width() -> int:
    return min(out.width, _COLUMNS) if out.is_terminal else _COLUMNS


def print_table(table: Table) -> None:
    drawn = RichTable(
        box=box.SIMPLE_HEAD,
        show_header=any(table.columns),
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for column in table.columns:
        drawn.add_column(column, overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(one_line, row))
    if table.title:
        out.print(f"\n{table.title}", style="bold")
    out.print(drawn, width=_width())


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", one_line(text))


def markdown_table(table: Table) -> str:
    lines = [f"**{table.title}**", ""]
    rule = ["---"] * len(table.columns)
    for row in (table.columns, rule, *table.rows):
        entries = " | ".join(map(markdown_text, row))
        lines.append(f"| {entries} |")
    return "\n".join(lines)
