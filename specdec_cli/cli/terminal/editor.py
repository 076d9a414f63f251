"""Where chat's lines come from: a line editor, or a pipe."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from ...base.errors import SpecdecError
from ...text.reading import read_stream
from . import stdin
lazy from .keyboard import Keyboard

PROMPT = "> "
_PROMPT_WITHIN_QUOTES = "... "
_QUOTES = '"""'
_OPENING = re.compile(rf"\s*(?P<command>/set system +)?{_QUOTES}(?P<rest>.*)", re.DOTALL)
_COMMAND = re.compile(r"/([^\W\d_]+|\?)( .*)?")


class Typed(NamedTuple):
    text: str
    is_command: bool


class _Lines(Protocol):
    def read(self, prompt: str) -> str | None:
        """Return what was entered next, or None at the end."""

    def remember(self, text: str) -> None:
        """Offer this text under the up arrow."""


class _Piped:
    def __init__(self) -> None:
        with stdin.announcing_a_wait("Waiting for stdin to end; chat takes each piped line as a message."):
            self._lines = iter(read_stream(sys.stdin.buffer, "the piped input").split("\n"))

    def read(self, prompt: str) -> str | None:
        return next(self._lines, None)

    def remember(self, text: str) -> None:
        """A pipe has no keys to bring it back with."""


class Editor:
    """Iterating yields the user's messages and commands, one by one."""

    def __init__(self, commands: Mapping[str, bool]) -> None:
        """`commands` says for each name whether a file follows it, so that both can be completed."""
        if sys.stdin is None:
            raise SpecdecError("stdin is closed, so there are no messages to read")
        self._is_piped = stdin.is_piped()
        self._lines: _Lines = _Piped() if self._is_piped else Keyboard(commands)

    def remember(self, texts: Iterable[str]) -> None:
        for text in texts:
            self._lines.remember(text)

    def __iter__(self) -> Iterator[Typed]:
        while True:
            try:
                typed = self._next()
            except KeyboardInterrupt:
                if self._is_piped:
                    raise
                continue
            if typed is None:
                return
            if typed.text.strip():
                yield typed

    def _next(self) -> Typed | None:
        line = self._lines.read(PROMPT)
        if line is None:
            return None
        opening = _OPENING.fullmatch(line)
        # Pasted code may begin with a docstring, whose quotes close before its end.
        if not opening or _QUOTES in opening["rest"].rstrip().removesuffix(_QUOTES):
            self._lines.remember(line)
            return Typed(line, is_command=bool(_COMMAND.fullmatch(line.strip())))
        command = opening["command"] or ""
        return Typed(command + self._quoted(opening["rest"]), is_command=bool(command))

    def _quoted(self, first: str) -> str:
        """As in Ollama, the text goes on up to a line that ends with the quotes."""
        lines = [first]
        try:
            while not lines[-1].rstrip().endswith(_QUOTES):
                line = self._lines.read(_PROMPT_WITHIN_QUOTES)
                if line is None:
                    raise SpecdecError(
                        f"the input ends after {_QUOTES}, so its last message is not sent", "close it"
                    )
                lines.append(line)
            lines[-1] = lines[-1].rstrip().removesuffix(_QUOTES)
        finally:  # The up arrow also brings back a text that Ctrl-C gave up.
            text = "\n".join(lines).strip("\n")
            self._lines.remember(text)
        return text
