"""The time and memory that one run of a chat template may use.

Both are counted for that run alone, so other threads can neither use them up nor be held up by the counting.
"""

import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jinja2.exceptions import SecurityError

SECONDS = 3.0
BYTES = 256 << 20
_ITEM_BYTES = 64  # roughly what a small value takes, with its place in a list
_STEPS_PER_CHECK = 16  # Reading the clock costs more than a turn of a template's loop.
_SWEEP_BYTES = 1 << 20

# Filters and methods whose result is as long as a number that they are given.
_PADDING = frozenset(("center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice", "round"))
# Those that may repeat one of their arguments for each piece of the first.
_REPEATING = frozenset(("indent", "expandtabs", "wordwrap", "translate", "urlize"))
_FORMATTING = frozenset(("format", "format_map", "%"))
# Those that make a list with an item for each character of a text, at worst.
_LISTING = frozenset(("list", "sort"))


class Budget:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + SECONDS
        self._next_time_check = time.monotonic() + SECONDS
        self._steps = 0
        self._values: dict[int, Any] = {}  # what the template has made, by id
        self._sizes: dict[int, int] = {}
        self._bytes = 0
        self._next_sweep = _SWEEP_BYTES

    def step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_CHECK == 0:
            self._check_time()

    def counted(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield the items, and count a step for each."""
        for item in items:
            self.step()
            yield item

    def hold[T](self, value: T) -> T:
        """Count a value that the template has made or grown, for as long as it uses that value."""
        self.step()
        if isinstance(value, str | bytes | int):
            size = sys.getsizeof(value)
        elif isinstance(value, list | tuple | dict | set):
            size = _ITEM_BYTES * (len(value) + 1)
        else:
            return value
        self._bytes += size - self._sizes.get(id(value), 0)
        self._values[id(value)] = value
        self._sizes[id(value)] = size
        if self._bytes > self._next_sweep:
            self._sweep()
        return value

    def allow(self, size: float) -> None:
        """Refuse a value before it is built, since one operation can ask for more than the machine has."""
        if size > BYTES:
            raise SecurityError(f"it builds a value that is too large for its limit of {BYTES >> 20} MiB")

    def measure(self, value: object) -> int:
        """Return about how long the value is as text. An item that is held many times counts each time."""
        if isinstance(value, str):
            return len(value)
        size = 0
        waiting = [value]
        while waiting:
            item = waiting.pop()
            if isinstance(item, str | bytes):
                size += len(item)
            elif isinstance(item, dict):
                waiting.extend(item.items())
            elif isinstance(item, list | tuple | set):
                size += 8 * len(item)
                waiting.extend(item)
            self.step()
            self.allow(size)
        return size

    def allow_call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """Check a filter or a method before it runs. The first argument is the value that it works on."""
        subject = arguments[0]
        others = [*arguments[1:], *keywords.values()]
        size = self.measure(subject)
        others_size = self.measure(others) if others else 0
        number = max((abs(other) for other in others if isinstance(other, int)), default=0)
        if name in _PADDING:
            self.allow(number * _ITEM_BYTES)
        elif name == "replace" and others:
            self.allow((str(subject).count(str(others[0])) + 1) * self.measure(others[1:]))
        elif name == "join":
            self.allow(self._joined_size(subject, others))
        elif name == "indent":
            self.allow((str(subject).count("\n") + 1) * (number + others_size))
        elif name in _REPEATING or (name == "tojson" and keywords.get("indent")):
            repeats = max([1, number, *map(self.measure, others)])
            self.allow(size * repeats)
        elif name in _FORMATTING:
            pattern = str(subject)
            fields = pattern.count("%") + pattern.count("{")
            width = max(map(float, re.findall(r"[%:][-+ #<>^=.]*(\d+)", pattern)), default=0)
            takes_width = re.search(r"%[-+ #.]*\*|:[^{}]*\{", pattern)
            self.allow(fields * (width + others_size + (number if takes_width else 0)))
        elif name in _LISTING and isinstance(subject, str):
            self.allow(size * _ITEM_BYTES)
        elif name in ("split", "rsplit", "splitlines") and size * _ITEM_BYTES > BYTES:
            separators = [other for other in others[:1] if isinstance(other, str)] or " \t\r\n"
            self.allow(sum(map(subject.count, separators)) * _ITEM_BYTES)

    def _joined_size(self, subject: Any, others: Sequence[Any]) -> int:
        """Return the number of items times the separator's length. Either may be the subject."""
        sized = (str, list, tuple, dict)
        if others and isinstance(subject, sized) and isinstance(others[0], sized):
            return len(subject) * len(others[0])
        return 0

    def _check_time(self) -> None:
        """The thread's own clock is slow to read, so it is read only once its time could be up."""
        if time.monotonic() < self._next_time_check:
            return
        left = self._deadline - time.thread_time()
        if left <= 0:
            raise SecurityError(f"it was stopped at its limit of {SECONDS:g} s")
        self._next_time_check = time.monotonic() + left

    def _sweep(self) -> None:
        """Forget the values that only this budget still refers to."""
        self._values[0] = object()  # Nothing else refers to this, so it shows how many references are ours.
        self._sizes[0] = 0
        references = {key: sys.getrefcount(value) for key, value in self._values.items()}
        for key in reversed(references):
            if references[key] <= references[0]:
                del self._values[key]
                self._bytes -= self._sizes.pop(key)
        if self._bytes > BYTES:
            raise SecurityError(f"it was stopped at its limit of {BYTES >> 20} MiB")
        self._next_sweep = min(2 * self._bytes + _SWEEP_BYTES, BYTES)
        self._check_time()
