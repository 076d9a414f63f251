"""Styled text that scrolls above a status line.

Rich's `Live` redraws its whole region and crops it to the screen. Here only the last row is ever redrawn,
so an answer may be of any length, and the terminal does the wrapping, so it copies as it was written.
"""

from rich.cells import get_character_cell_size, set_cell_size
from rich.console import COLOR_SYSTEMS, Console
from rich.style import Style

from .console import is_live
from .safe import printable

_ERASE_BELOW, _UP = "\r\x1b[J", "\x1b[A"
REJECTED = "red strike"


class Screen:
    def __init__(self, console: Console, with_status: bool) -> None:
        self._console = console
        self._live = with_status and is_live(console)
        self._colours = COLOR_SYSTEMS.get(console.color_system or "")
        self._pending: list[tuple[str, str]] = []  # text and its style
        self._row: list[tuple[str, str]] = []  # the characters on the last row
        self._status_shown, self._at_line_start = False, True

    def write(self, text: str, style: str = "") -> None:
        if style == REJECTED and not self._colours:
            text = f"~~{text}~~"
        if text:
            self._pending.append((printable(text.replace("\r", "")), style))
            self._at_line_start = text.endswith("\n")

    def end_line(self) -> None:
        if not self._at_line_start:
            self.write("\n")

    def flush(self, status: str = "") -> None:
        spans, self._pending, output = self._pending, [], ""
        if self._live:
            width = self._console.width
            output = _UP * self._status_shown + _ERASE_BELOW
            spans = self._lay_out(self._row + spans, width)
        output += "".join(self._styled(*span) for span in spans)
        self._status_shown = self._live and bool(status)
        if self._status_shown:
            output += "\n" + self._styled(set_cell_size(status, min(len(status), width - 1)), "dim")
        self._console.file.write(output)
        self._console.file.flush()

    def _lay_out(self, spans: list[tuple[str, str]], width: int) -> list[tuple[str, str]]:
        """Follow the terminal's wrapping, to know what its last row holds. Tabs become spaces for that."""
        laid, column = [], 0
        self._row = []
        for text, style in spans:
            shown = row = ""
            for typed in text:
                for character in " " * (8 - column % 8) if typed == "\t" else typed:
                    size = get_character_cell_size(character)
                    if character == "\n" or column + size > width:
                        self._row, row, column = [], "", 0
                    if character != "\n":
                        row, column = row + character, column + size
                    shown += character
            laid.append((shown, style))
            self._row.append((row, style))
        return laid

    def _styled(self, text: str, name: str) -> str:
        style = Style.parse(name or "none")
        style = style.without_color if self._console.no_color else style
        return style.render(text, color_system=self._colours)
