"""The input of a batch. Files are read through before any answer, and a pipe only a little ahead."""

import contextlib
import io
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from ...base.errors import SpecdecError
from ...base.lines import is_regular_file
from ...base.reporting import SILENT
from ...text.prompt_list import Entry, read_entries
from ...text.reading import located
from ..error_wording import as_flag
from ..terminal import stdin

_READ_AHEAD_BYTES = 8 << 20
_ENTRY_BYTES = 1000  # about what Python needs to keep an entry, besides its text


class Source(Protocol):
    is_known_ahead: bool  # whether `preview` gives every entry
    total: int | None  # the number of entries, once that is known
    failure: Exception | None  # why the input could not be read to its end
    notices: deque[str]  # for the main thread to print

    def preview(self) -> Iterator[Entry]:
        """Yield all the entries if they can be read twice, and otherwise only the first."""

    def entries(self) -> Iterator[Entry]:
        """Yield the entries up to the end, or up to the `failure`."""

    def has_input(self) -> bool:
        """Whether the next entry can be had without waiting."""


class _Stream(NamedTuple):
    name: str
    descriptor: int
    start: int | None  # where its text begins, or None if it is no file and cannot be read twice

    def read(self, field: str | None, notice: Callable[[str], None] = SILENT.notice) -> Generator[Entry]:
        if self.start is not None:
            os.lseek(self.descriptor, self.start, os.SEEK_SET)
        # It reads a copy, because Python aborts at exit if a thread is waiting inside `sys.stdin`.
        with os.fdopen(os.dup(self.descriptor), "rb") as copy:
            yield from read_entries(copy, self.name, notice, field)


@contextlib.contextmanager
def open_source(paths: list[Path], field: str | None, needs_a_good_line: bool) -> Iterator[Source]:
    """Open the files, or else stdin. A file with a wrong header is refused here, before a model is loaded."""
    if not (paths or stdin.is_piped()):
        raise SpecdecError("there are no prompts; pipe them in, one a line, or name a file with --prompts")
    with contextlib.ExitStack() as opened:
        streams = [_stream(str(path), opened.enter_context(io.FileIO(path)).fileno()) for path in paths]
        streams = streams or [_stream("stdin", sys.stdin.fileno())]
        files = [stream for stream in streams if stream.start is not None]
        for file in files:
            _check_start(file, field, needs_a_good_line)
        yield _Files(streams, field) if files == streams else _Pipe(streams, field)


def _stream(name: str, descriptor: int) -> _Stream:
    start = os.lseek(descriptor, 0, os.SEEK_CUR) if is_regular_file(descriptor) else None
    return _Stream(name, descriptor, start)


def _check_start(file: _Stream, field: str | None, needs_a_good_line: bool) -> None:
    with contextlib.closing(file.read(field)) as entries:
        first = next(entries, None)
        if not (needs_a_good_line and first and isinstance(first.prompt, SpecdecError)):
            return
        with contextlib.suppress(SpecdecError):
            for entry in itertools.chain([first], entries):
                if entry.call or not isinstance(entry.prompt, SpecdecError):
                    return
        raise located(first.prompt, f"{file.name} has no prompt that can be used. At {first.place}")


def _read_all(streams: list[_Stream], field: str | None, notice: Callable[[str], None]) -> Iterator[Entry]:
    for stream in streams:
        yield from stream.read(field, notice)


class _Files:
    is_known_ahead = True

    def __init__(self, streams: list[_Stream], field: str | None) -> None:
        self.total: int | None = None
        self.failure: Exception | None = None
        self.notices: deque[str] = deque()
        self._streams = streams
        self._field = field

    def preview(self) -> Iterator[Entry]:
        count = 0
        try:
            for entry in _read_all(self._streams, self._field, self.notices.append):
                count += 1
                yield entry
        except SpecdecError as error:  # Nobody should learn of this only the next morning.
            self.notices.append(f"The batch will stop early: {error.worded(as_flag)}.")
        self.total = count

    def entries(self) -> Iterator[Entry]:
        try:
            yield from _read_all(self._streams, self._field, SILENT.notice)
        except (SpecdecError, OSError) as error:
            self.failure = error

    def has_input(self) -> bool:
        return True


class _Pipe:
    """A thread of its own reads it, so that a slow writer does not hold up the answers."""

    is_known_ahead = False

    def __init__(self, streams: list[_Stream], field: str | None) -> None:
        self.total: int | None = None
        self.failure: Exception | None = None
        self.notices: deque[str] = deque()
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Entry, int]] = deque()  # each entry with its size
        self._waiting_bytes = 0
        entries = _read_all(streams, field, self.notices.append)
        threading.Thread(target=self._read, args=[entries], daemon=True).start()

    def preview(self) -> Iterator[Entry]:
        hint = "Waiting for prompts on stdin; --prompts names a file instead."
        with stdin.announcing_a_wait(hint), self._changed:
            self._changed.wait_for(self.has_input)
            return iter([entry for entry, _ in itertools.islice(self._waiting, 1)])

    def entries(self) -> Iterator[Entry]:
        return iter(self._take, None)

    def has_input(self) -> bool:
        return bool(self._waiting) or self.total is not None

    def _take(self) -> Entry | None:
        with self._changed:
            self._changed.wait_for(self.has_input)
            if not self._waiting:
                return None
            entry, size = self._waiting.popleft()
            self._waiting_bytes -= size
            self._changed.notify_all()
            return entry

    def _read(self, entries: Iterator[Entry]) -> None:
        count = 0
        try:
            for entry in entries:
                count += 1
                self._put(entry)
        except Exception as error:  # The main thread must hear of any failure, or it waits for ever.
            self.failure = error
        with self._changed:
            self.total = count
            self._changed.notify_all()

    def _put(self, entry: Entry) -> None:
        size = _ENTRY_BYTES + sum(len(str(value)) for value in entry.saved.values())
        with self._changed:
            self._changed.wait_for(lambda: self._waiting_bytes < _READ_AHEAD_BYTES)
            self._waiting.append((entry, size))
            self._waiting_bytes += size
            self._changed.notify_all()
