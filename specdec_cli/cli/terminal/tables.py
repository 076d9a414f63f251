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

_BAR_CELLS = 16
_COLUMNS = 80


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def bar(value: float, largest: float) -> str:
    whole, eighths = divmod(round(8 * _BAR_CELLS * value / largest), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def cost_table(curves: Mapping[str, Mapping[str, float]]) -> Table:
    first, *others = curves.values()
    *widths, _extrapolated = (width for width in first if all(width in curve for curve in others))
    largest = max(curve[width] for curve in curves.values() for width in widths)
    rows = [
        [width, *(f"{curve[width]:6.1f} {bar(curve[width], largest)}" for curve in curves.values())]
        for width in widths
    ]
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
    """A long one is continued as a POSIX shell would take it, an option and its value at a time."""
    parts = [""]
    for word in shlex.split(command):
        parts += [""] * word.startswith("--")
        parts[-1] += " " + shlex.quote(word)
    lines = [" "]
    for part in parts:
        if len(lines[-1] + part) > _width() - 2 and os.name == "posix":
            lines[-1:] = lines[-1] + " \\", "   "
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
    rows = [
        map(markdown_text, table.columns),
        ["---"] * len(table.columns),
        *(map(markdown_text, row) for row in table.rows),
    ]
    return f"**{table.title}**\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)
