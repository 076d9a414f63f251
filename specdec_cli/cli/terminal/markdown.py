"""Markdown, rendered as it streams. Nothing is redrawn, so text waits until it is clear how it will look.

For prose that is a word, or the end of an emphasis. For code it is a line, and for a table the whole table.
"""

import re

from .inline import Spans, inline_spans
from .screen import Screen
from .views import FENCE, PlainView, closes
from .wrapping import Wrapper
lazy from .highlighting import Highlighter
lazy from .markdown_table import laid_out

_RULE = re.compile(r" {0,3}([-*_])( *\1){2,} *")
_MARKER = re.compile(
    r"(?P<quote>(?: *> ?)*)(?P<indent>\s*)(?:(?P<heading>#{1,6}) +|(?P<item>[-*+]|\d{1,9}[.)]) +)?"
)
# A line that starts like this may yet turn out to be a list item, a rule, a fence or a table.
_UNDECIDED = re.compile(r"[\s>#\d.)*+_`~-]*|\s*(```|~~~|\|).*")
_RULE_WIDTH = 40
_LONGEST_WAIT = 300  # After this many characters, markup is taken never to close.
_WORD_END = re.compile(r".*[\s\u3001\u3002\uff0c]", re.DOTALL)


class MarkdownView(PlainView):
    def __init__(self, screen: Screen) -> None:
        super().__init__(screen)
        self._wrapper = Wrapper(screen)
        self._held = ""  # The part of the current line that is not shown yet.
        self._style: str | None = None  # It is set while a line of prose is being written.
        self._fence = ""  # The marks that opened the current block of code.
        self._fence_indent = 0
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
            self._write_whole_words()

    def finish(self) -> None:
        if self._held or self._style is not None:
            self.write("\n")
        self._end_table()
        if self._fence:
            self._end_code()

    def _write_whole_words(self) -> None:
        """Write the finished words of the held prose, unless they wait for their markup to close."""
        is_overdue = len(self._held) > _LONGEST_WAIT
        if is_overdue:
            ready = self._held
        else:
            words = _WORD_END.match(self._held)
            ready = words[0] if words else ""
        spans, is_open = inline_spans(ready)
        if is_overdue or not is_open:
            self._write_prose(spans)
            self._held = self._held[len(ready) :]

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
            self._end_code()
        elif self._fence:
            self._write_code(line)
        elif opening := FENCE.fullmatch(line):
            self._begin_code(opening)
        elif self._is_code(line):
            self.screen.write(line + "\n")
        elif _RULE.fullmatch(line):
            self._write_rule("─")
        else:
            self._end_prose(self._begin_prose(line))

    def _begin_prose(self, line: str) -> str:
        """Write what marks the line as a quote, a heading or an item, and return the rest of it."""
        self._end_table()
        marker = _MARKER.match(line)
        assert marker
        item = marker["item"]
        bars = "│ " * marker["quote"].count(">")
        start = marker["indent"].expandtabs(4)
        if item:
            start += "• " if item in "-*+" else f"{item} "
        self.screen.write(bars, "dim")
        self.screen.write(start)
        self._wrapper.indent = bars + " " * min(len(start), self.screen.width // 2)
        self._style = _heading_style(marker["heading"])
        if line.strip():
            self._in_list = bool(item or (self._in_list and marker["indent"]))
        return line[marker.end() :]

    def _write_prose(self, spans: Spans) -> None:
        for text, style in spans:
            self._wrapper.write(text, f"{self._style} {style}".strip())

    def _end_prose(self, rest: str) -> None:
        spans, _ = inline_spans(rest.rstrip())
        self._write_prose(spans)
        self._wrapper.write("\n")
        self._style = None

    def _begin_code(self, opening: re.Match[str]) -> None:
        self._fence = opening["marks"]
        self._fence_indent = opening.start("marks")
        self._highlighter = Highlighter(opening["language"])
        self._write_rule(f"┌─ {opening['language']} " if opening["language"] else "┌")

    def _end_code(self) -> None:
        self._fence = ""
        self._write_rule("└")

    def _write_rule(self, start: str) -> None:
        self.screen.write(start.ljust(min(self.screen.width - 1, _RULE_WIDTH), "─") + "\n", "dim")

    def _write_code(self, line: str) -> None:
        """Write a line of code with no margin or break, so that it copies as it was written."""
        assert self._highlighter
        line = line[: self._fence_indent].lstrip(" ") + line[self._fence_indent :]
        for span in self._highlighter.spans(line + "\n"):
            self.screen.write(*span)

    def _end_table(self) -> None:
        if not self._table:
            return
        rows = laid_out(self._table, self.screen.width)
        if not rows:
            rows = [[(line, "")] for line in self._table]
        self._table = []
        for spans in rows:
            for text, style in spans:
                self.screen.write(text, style)
            self.screen.write("\n")


def _heading_style(marks: str | None) -> str:
    if not marks:
        return ""
    return "bold underline" if marks == "#" else "bold"
