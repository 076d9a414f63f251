"""Breaking streamed prose between words."""

import re

from rich.cells import cell_len

from .screen import Screen

# Scripts without blanks may break anywhere, so each of their characters is a word.
_SCRIPTS = r"\u0e00-\u0e7f\u2e80-\u9fff\uff00-\uffef"  # Thai, Chinese and Japanese
_UNSPACED = re.compile(f"[{_SCRIPTS}]")
_PARTS = re.compile(rf"\n|[ \t]+|[^\s{_SCRIPTS}]+|.")


class Wrapper:
    """Holds each word back until its length is known. A word longer than a row is left to the terminal."""

    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self.indent = ""  # It starts each further row of the current line.
        self._blanks: list[tuple[str, str]] = []
        self._word: list[tuple[str, str]] = []
        self._word_width = 0
        self._overlong = False  # Whether the current word is written as it comes.

    def write(self, text: str, style: str = "") -> None:
        for part in _PARTS.findall(text):
            if part.isspace():
                self.flush(blanks=part == "\n")
                self._overlong = False
            if part == "\n":
                self.screen.write(part)
                self.indent = ""
            elif part.isspace():
                self._blanks.append((part, style))
            else:
                self._word.append((part, style))
                self._word_width += cell_len(part)
                if self._overlong or self._word_width >= self.screen.width or _UNSPACED.match(part):
                    self.flush()
                    self._overlong = True

    def flush(self, blanks: bool = False) -> None:
        """Write the word that is held, and if asked, blanks that no word follows."""
        if not (self._word or blanks):
            return
        screen = self.screen
        needed = sum(len(text) for text, _ in self._blanks) + self._word_width
        if self._blanks and screen.column + needed > screen.width and not screen.at_line_start:
            self._blanks = [("\n" + self.indent, "dim")] if self._word else []
        for span in (*self._blanks, *self._word):
            screen.write(*span)
        self._blanks = []
        self._word = []
        self._word_width = 0
