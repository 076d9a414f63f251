"""The simple ways of showing a reply on a terminal."""

import re

from .screen import REJECTED, Screen
from .wrapping import Wrapper

FENCE = re.compile(r"\s*(?P<marks>`{3,}|~{3,})\s*(?P<language>[^`\s]*)[^`]*")
_LIKE_CODE = re.compile(r"^(\t| {4}(?! *([-*+]|\d+\.) )|\s*[{\[<|$]|\s*(def|class|import|SELECT) )|[{}=\\]")
_JUDGED = 200  # This many characters at the start of a line decide whether it is code.


def closes(line: str, marks: str) -> bool:
    """Whether this line ends the block of code that these marks began."""
    return line.strip().startswith(marks) and not line.strip().strip(marks[0])


class PlainView:
    """Shows the text as it is, without styles."""

    def __init__(self, screen: Screen) -> None:
        self.screen = screen

    def write(self, text: str, style: str = "") -> None:
        self.screen.write(text)

    def finish(self) -> None:
        self.screen.end_line()


class ColouredView(PlainView):
    """Shows the text in its styles, and leaves long lines to the terminal."""

    def write(self, text: str, style: str = "") -> None:
        self.screen.write(text, style)


class WrappedView(PlainView):
    """Shows the text in its styles, with prose broken between words. What looks like code is left whole."""

    def __init__(self, screen: Screen) -> None:
        super().__init__(screen)
        self._wrapper = Wrapper(screen)
        self._line = ""
        self._fence = ""  # The marks that opened the current block of code.

    def write(self, text: str, style: str = "") -> None:
        for part in re.findall(r"[^\n]*\n|[^\n]+", text):
            self._line = (self._line + part)[:_JUDGED]
            if self._fence or style == REJECTED or _LIKE_CODE.search(self._line):
                self._wrapper.flush(blanks=True)
                self.screen.write(part, style)
            else:
                self._wrapper.write(part, style)
            if part.endswith("\n"):
                self._end_line()

    def finish(self) -> None:
        self._wrapper.flush(blanks=True)
        self.screen.end_line()

    def _end_line(self) -> None:
        line = self._line
        self._line = ""
        if self._fence:
            if closes(line, self._fence):
                self._fence = ""
        elif opening := FENCE.fullmatch(line):
            self._fence = opening["marks"]
