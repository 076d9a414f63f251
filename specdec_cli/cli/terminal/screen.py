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

_ERASE_BELOW = "\x1b[J"
_SAVE = "\x1b7"  # Remember the cursor's place.
_RESTORE = "\x1b8"
_DOWN = "\x1bD"  # It keeps the column, and scrolls if it must.
_UP = "\x1b[A"
_EDGE = 2  # Columns of margin, since terminals disagree about the width of some characters.
REJECTED = "red strike"


class Screen:
    def __init__(self, console: Console, with_status: bool) -> None:
        self.is_live = is_live(console)
        self.width = console.width
        self.column = 0
        self.at_line_start = True
        self._console = console
        self._with_status = with_status
        self._colours = COLOR_SYSTEMS.get(console.color_system or "")
        self._pending: list[tuple[str, str]] = []  # Pieces of text, each with its style.
        self._status_shown = False
        self._resized = False  # After a resize within a line, the column is not known until the line ends.

    def write(self, text: str, style: str = "") -> None:
        """Queue text for the next `flush`."""
        if style == REJECTED and not self._colours:
            text = f"~~{text}~~"
        text = printable(text.replace("\r", ""))
        if not text:
            return
        self.at_line_start = text.endswith("\n")
        self._follow(text)
        if self._pending and self._pending[-1][1] == style:
            earlier, _ = self._pending.pop()
            text = earlier + text
        self._pending.append((text, style))

    def end_line(self) -> None:
        if not self.at_line_start:
            self.write("\n")

    def flush(self, status: str = "") -> None:
        """Show the queued text, with the status line below it."""
        width = self._console.width
        if width != self.width:
            self.width = width
            self._resized = not self.at_line_start
        output = _ERASE_BELOW if self._status_shown else ""
        output += "".join(self._styled(text, style) for text, style in self._pending)
        # At the edge, the cursor waits on the last character, which moving it or erasing would lose.
        at_edge = self._resized or self.column >= width - _EDGE
        self._status_shown = self._with_status and self.is_live and bool(status) and not at_edge
        if self._status_shown:
            line = self._styled(set_cell_size(status, min(len(status), width - 1)), "dim")
            # Going down and up first does any scrolling before the place is saved.
            output += f"{_DOWN}{_UP}{_SAVE}{_DOWN}\r{line}{_RESTORE}"
        self._pending = []
        self._console.file.write(output)
        self._console.file.flush()

    def _follow(self, text: str) -> None:
        """Keep track of the cursor's column as the terminal wraps."""
        _, newline, text = text.rpartition("\n")
        if newline:
            self.column = 0
            self._resized = False
        for part in re.findall(r"[ -~]+|.", text):
            if part == "\t":
                next_stop = min(self.column + 8 - self.column % 8, self.width - 1)
                self.column = max(next_stop, self.column)
            elif part.isascii():
                self.column = (self.column + len(part) - 1) % self.width + 1
            else:
                size = cell_len(part)
                if self.column + size > self.width:
                    self.column = 0
                self.column += size

    def _styled(self, text: str, name: str) -> str:
        style = Style.parse(name or "none")
        if self._console.no_color:
            style = style.without_color
        return style.render(text, color_system=self._colours)
