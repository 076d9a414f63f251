"""Styled text that scrolls above a status line.

Text is written once and never redrawn. So a resize cannot repeat it, and a line that the terminal has wrapped
copies out whole. Only the status line comes and goes, below the cursor.
"""

import re

from rich.cells import cell_len, set_cell_size
from rich.console import COLOR_SYSTEMS, Console
from rich.style import Style

from .console import is_live
from .safe import printable

_ERASE_BELOW, _SAVE, _RESTORE = "\x1b[J", "\x1b7", "\x1b8"
_DOWN, _UP = "\x1bD", "\x1b[A"  # they keep the column, and going down scrolls if it must
_EDGE = 2  # cells; terminals disagree about the width of some characters
REJECTED = "red strike"


class Screen:
    def __init__(self, console: Console, with_status: bool) -> None:
        self._console, self._with_status, self.is_live = console, with_status, is_live(console)
        self._colours = COLOR_SYSTEMS.get(console.color_system or "")
        self._pending: list[tuple[str, str]] = []  # text and its style
        self._status_shown = self._resized = False  # the latter within this line, so the column is not known
        self.width, self.column, self.at_line_start = console.width, 0, True

    def write(self, text: str, style: str = "") -> None:
        if style == REJECTED and not self._colours:
            text = f"~~{text}~~"
        if not (text := printable(text.replace("\r", ""))):
            return
        if self._pending and self._pending[-1][1] == style:
            self._pending[-1] = self._pending[-1][0] + text, style
        else:
            self._pending.append((text, style))
        self.at_line_start = text.endswith("\n")
        self._follow(text)

    def end_line(self) -> None:
        if not self.at_line_start:
            self.write("\n")

    def flush(self, status: str = "") -> None:
        if (width := self._console.width) != self.width:
            self.width, self._resized = width, not self.at_line_start
        output = _ERASE_BELOW * self._status_shown + "".join(self._styled(*span) for span in self._pending)
        # At the edge, the cursor waits on the last character, which moving it or erasing would lose.
        at_edge = self._resized or self.column >= width - _EDGE
        self._status_shown = self._with_status and self.is_live and bool(status) and not at_edge
        if self._status_shown:
            line = self._styled(set_cell_size(status, min(len(status), width - 1)), "dim")
            output += f"{_DOWN}{_UP}{_SAVE}{_DOWN}\r{line}{_RESTORE}"
        self._pending = []
        self._console.file.write(output)
        self._console.file.flush()

    def _follow(self, text: str) -> None:
        """Keep track of the cursor's column as the terminal wraps."""
        _, newline, text = text.rpartition("\n")
        if newline:
            self.column, self._resized = 0, False
        for part in re.findall(r"[ -~]+|.", text):
            if part == "\t":
                self.column = max(min(self.column + 8 - self.column % 8, self.width - 1), self.column)
            elif part.isascii():
                self.column = (self.column + len(part) - 1) % self.width + 1
            else:
                size = cell_len(part)
                self.column = size + (self.column if self.column + size <= self.width else 0)

    def _styled(self, text: str, name: str) -> str:
        style = Style.parse(name or "none")
        style = style.without_color if self._console.no_color else style
        return style.render(text, color_system=self._colours)
