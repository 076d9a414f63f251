"""Markdown, rendered as it streams. Nothing is redrawn, so text waits until it is clear how it will look.

For prose that is a word, or the end of an emphasis. For code it is a line, and for a table the whole table.
"""

import re

from rich.cells import cell_len

from .inline import Spans, inline_spans
from .screen import Screen
from .views import FENCE, PlainView, closes
from .wrapping import Wrapper
lazy from .highlighting import Highlighter

_RULE = re.compile(r" {0,3}([-*_])( *\1){2,} *")
_MARKER = re.compile(
    r"(?P<quote>(?: *> ?)*)(?P<indent>\s*)(?:(?P<heading>#{1,6}) +|(?P<item>[-*+]|\d{1,9}[.)]) +)?"
)
_UNDECIDED = re.compile(r"[\s>#\d.)*+_`~-]*|\s*(```|~~~|\|).*")  # the whole line must be seen, or more of it
_TABLE_RULE = re.compile(r"[\s|:]*-[\s|:-]*")
_LONGEST_WAIT = 300  # characters, for markup that is never closed
_WORD_END = re.compile(r".*[\s\u3001\u3002\uff0c]", re.DOTALL)


class MarkdownView(PlainView):
    def __init__(self, screen: Screen) -> None:
        super().__init__(screen)
        self._wrapper, self._held = Wrapper(screen), ""
        self._style: str | None = None  # of the line of prose that has begun
        self._fence, self._fence_indent = "", 0
        self._highlighter: Highlighter | None = None
        self._table: list[str] = []
        self._in_list = False

    def write(self, text: str, style: str = "") -> None:
        *lines, self._held = (self._held + text.replace("\r", "")).split("\n")
        for line in lines:
            self._end_line(line)
        if self._style is None and not (_UNDECIDED.fullmatch(self._held) or self._is_code(self._held)):
            self._held = self._begin_prose(self._held)
        if self._style is not None:
            words = _WORD_END.match(self._held)
            ready = self._held if len(self._held) > _LONGEST_WAIT else words[0] if words else ""
            spans, is_open = inline_spans(ready)
            if not is_open or len(ready) > _LONGEST_WAIT:
                self._write_prose(spans)
                self._held = self._held[len(ready) :]

    def finish(self) -> None:
        if self._held or self._style is not None:
            self.write("\n")
        self._end_table()

    def _is_code(self, line: str) -> bool:
        return bool(self._fence) or (line.startswith(("    ", "\t")) and not self._in_list)

    def _end_line(self, line: str) -> None:
        if self._style is None and not self._fence and line.lstrip().startswith("|"):
            self._table.append(line)
            return
        self._end_table()
        if self._style is not None:
            self._end_prose(line)
        elif self._fence and closes(line, self._fence):
            self._fence = ""
        elif self._fence:
            self._write_code(line)
        elif opening := FENCE.fullmatch(line):
            self._begin_code(opening)
        elif self._is_code(line):
            self.screen.write(line + "\n")
        elif _RULE.fullmatch(line):
            self.screen.write("─" * min(self.screen.width - 1, 40) + "\n", "dim")
        else:
            self._end_prose(self._begin_prose(line))

    def _begin_prose(self, line: str) -> str:
        """Write what marks the line as a quote, a heading or an item, and return the rest of it."""
        self._end_table()
        marker = _MARKER.match(line)
        assert marker
        item = marker["item"] and ("•" if marker["item"] in "-*+" else marker["item"]) + " "
        bars, start = "│ " * marker["quote"].count(">"), marker["indent"].expandtabs(4) + (item or "")
        self.screen.write(bars, "dim")
        self.screen.write(start)
        self._wrapper.indent = bars + " " * min(len(start), self.screen.width // 2)
        self._style = ("bold underline" if marker["heading"] == "#" else "bold") if marker["heading"] else ""
        if line.strip():
            self._in_list = bool(item or (self._in_list and marker["indent"]))
        return line[marker.end() :]

    def _write_prose(self, spans: Spans) -> None:
        for text, style in spans:
            self._wrapper.write(text, f"{self._style} {style}".strip())

    def _end_prose(self, rest: str) -> None:
        self._write_prose(inline_spans(rest.rstrip())[0])
        self._wrapper.write("\n")
        self._style = None

    def _begin_code(self, opening: re.Match[str]) -> None:
        self._fence, self._fence_indent = opening["marks"], opening.start("marks")
        self._highlighter = Highlighter(opening["language"])

    def _write_code(self, line: str) -> None:
        """With no frame, margin or break, so that it copies as it was written."""
        assert self._highlighter
        line = line[: self._fence_indent].lstrip(" ") + line[self._fence_indent :]
        for span in self._highlighter.spans(line + "\n"):
            self.screen.write(*span)

    def _end_table(self) -> None:
        lines, self._table = self._table, []
        for spans in _aligned(lines, self.screen.width) or [[(line, "")] for line in lines]:
            for span in (*spans, ("\n", "")):
                self.screen.write(*span)


def _aligned(lines: list[str], most_cells: int) -> list[Spans]:
    """A table's rows in columns, or nothing if it is no table or too wide for that."""
    if len(lines) < 2 or not _TABLE_RULE.fullmatch(lines[1]):
        return []
    texts = (line.strip().removeprefix("|").removesuffix("|").split("|") for line in (lines[0], *lines[2:]))
    rows = [[inline_spans(cell.strip())[0] for cell in row] for row in texts]
    sizes = [[sum(cell_len(text) for text, _ in cell) for cell in row] for row in rows]
    widths = [max(column) + 2 for column in zip(*sizes)]
    if len(set(map(len, rows))) > 1 or sum(widths) > most_cells:
        return []
    head, *body = (
        [span for cell, size, width in zip(row, own, widths) for span in (*cell, (" " * (width - size), ""))][
            :-1
        ]
        for row, own in zip(rows, sizes)
    )
    return [
        [(text, f"bold {style}".strip()) for text, style in head],
        [("─" * (sum(widths) - 2), "dim")],
        *body,
    ]
