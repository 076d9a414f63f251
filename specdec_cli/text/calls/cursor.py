"""Reading a text that is still being written. Each method is a generator that pauses until more has come."""

import re
from collections.abc import Callable, Collection, Generator

from ..messages import safe_length

type Steps[T] = Generator[None, None, T]
type Emit = Callable[[str], object]

_IN_A_WORD = re.compile(r"[\w.+-]")  # such as true or -1.5e+3


class Cursor:
    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False

    def take(self, count: int) -> str:
        taken = self.unread[:count]
        self.unread = self.unread[count:]
        return taken

    def peek(self, options: Collection[str]) -> Steps[str | None]:
        """Return the longest option that comes next, or None if none does."""
        while not self.has_ended and any(self._may_become(option) for option in options):
            yield
        return max(filter(self.unread.startswith, options), key=len, default=None)

    def skip(self, *options: str) -> Steps[str | None]:
        """Do as `peek` does, and move past that option."""
        found = yield from self.peek(options)
        self.take(len(found or ""))
        return found

    def expect(self, text: str) -> Steps[None]:
        """Move past this text. If something else comes, reading ends there."""
        while not self.unread.startswith(text):
            yield
        self.take(len(text))

    def match(self, pattern: re.Pattern[str]) -> Steps[re.Match[str]]:
        """Move past the text that the pattern matches, as soon as it does."""
        while not (found := pattern.match(self.unread)):
            yield
        self.take(found.end())
        return found

    def until(self, endings: Collection[str], emit: Emit) -> Steps[None]:
        """Pass on the text before the first of these endings."""
        while not (places := [self.unread.index(ending) for ending in endings if ending in self.unread]):
            emit(self.take(safe_length(self.unread, endings)))
            yield
        emit(self.take(min(places)))

    def literal(self, emit: Emit) -> Steps[None]:
        """Pass on one value in the syntax of JSON or Python."""
        depth = 0
        quote = ""
        is_escaped = False
        while True:
            for index, character in enumerate(self.unread):
                if quote and (is_escaped or character != quote):
                    is_escaped = character == "\\" and not is_escaped
                    continue
                if character in "\"'":
                    quote = "" if quote else character
                elif character in "[{":
                    depth += 1
                elif depth and character in "]}":
                    depth -= 1
                elif depth or _IN_A_WORD.match(character):
                    continue
                else:
                    emit(self.take(index))
                    return
                if not (depth or quote):
                    emit(self.take(index + 1))
                    return
            emit(self.take(len(self.unread)))
            yield

    def _may_become(self, option: str) -> bool:
        return len(option) > len(self.unread) and option.startswith(self.unread)
