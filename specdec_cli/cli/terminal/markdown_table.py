"""A Markdown table, laid out to fit the screen. Text that is too wide wraps inside its cell."""

import re

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from .inline import Spans, inline_spans
from .safe import printable

_RULE = re.compile(r"[\s|:]*-[\s|:-]*")
_BORDER = re.compile(r"(?<!\\)\|")
_LINE_BREAK = re.compile(r"<br ?/?>")  # Markdown has no other way to break a line inside a cell.
_LEAST_COLUMN_WIDTH = 6  # with the gap to the next column


def laid_out(lines: list[str], screen_width: int) -> list[Spans]:
    """Return the rows of the screen, or none if these lines are no table or have too many columns."""
    if len(lines) < 2 or not _RULE.fullmatch(lines[1]):
        return []
    header, rule, *body = map(_cells, lines)
    count = max(map(len, (header, *body)))
    console = Console(width=screen_width)
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, border_style="dim"
    )
    for index in range(count):
        heading = header[index] if index < len(header) else ""
        table.add_column(_text(heading), justify=_alignment(rule[index : index + 1]), overflow="fold")
    for row in body:
        table.add_row(*map(_text, row))
    unbounded = console.options.update_width(1 << 20)
    is_too_wide = console.measure(table, options=unbounded).maximum > screen_width
    if is_too_wide and count * _LEAST_COLUMN_WIDTH > screen_width:
        return []
    table.show_lines = is_too_wide  # Rows that take several lines are set off from each other.
    rows = console.render_lines(table, pad=False)
    return [_without_padding([(piece.text, str(piece.style or "")) for piece in row]) for row in rows]


def _cells(line: str) -> list[str]:
    cells = _BORDER.split(line.strip().removeprefix("|"))
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return [cell.strip().replace("\\|", "|") for cell in cells]


def _alignment(marks: list[str]) -> JustifyMethod:
    if not marks or not marks[0].endswith(":"):
        return "left"
    return "center" if marks[0].startswith(":") else "right"


def _text(cell: str) -> Text:
    spans, _ = inline_spans(printable(cell.replace("\t", " ")))
    return Text.assemble(*((_LINE_BREAK.sub("\n", text), style) for text, style in spans))


def _without_padding(spans: Spans) -> Spans:
    while spans and not spans[-1][0].strip():
        spans.pop()
    if spans:
        text, style = spans.pop()
        spans.append((text.rstrip(), style))
    return spans
