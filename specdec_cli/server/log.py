"""A line for each request. It holds none of a client's text, which includes paths and headers."""

import logging
import queue
import re
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.failures import as_failure
from ..base.errors import SpecdecError
from ..base.reporting import Reporter
from ..base.wording import Spelling, Words
from .usage import TokenCounts

CLIENT_LEFT = 499  # It is never sent. nginx logs the same number.
_ENTRY = "specdec.entry"
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_MOST_WAITING_LINES = 4096
_MOST_NAMED = 256  # different things that were passed over
_FIELD_NAME = re.compile(r"[A-Za-z_][\w.]{0,63}", re.ASCII)


class PassedOver(NamedTuple):
    """A part of a request that has no effect here."""

    kind: str  # such as "the unknown parameter"
    name: str


@dataclass
class Entry:
    """What is known of one request, filled in while it is answered."""

    status: int | None = None
    cause: SpecdecError | None = None
    counts: TokenCounts | None = None
    passed_over: list[PassedOver] = field(default_factory=list)

    def fail(self, status: int, cause: Words | SpecdecError) -> None:
        """A stream that fails is logged with its error's status, although it began with 200."""
        self.status = status
        self.cause = cause if isinstance(cause, SpecdecError) else SpecdecError(cause)


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope[_ENTRY]
    return entry


class Log:
    """The log writes on a thread of its own, so a reader that is slow or stuck holds up no request."""

    def __init__(self, reporter: Reporter, spell: Spelling) -> None:
        """`spell` words options for whoever started the server."""
        self._reporter = reporter
        self._spell = spell
        self._lines: queue.Queue[tuple[str, bool]] = queue.Queue(_MOST_WAITING_LINES)
        self._dropped = 0
        self._named: set[str] = set()
        self._writer = threading.Thread(target=self._write_lines, name="log", daemon=True)
        self._writer.start()

    def write(self, line: str, is_warning: bool = False) -> None:
        """Queue a line without waiting. A quiet reporter shows only the warnings."""
        try:
            if self._dropped:
                warning = f"The log was not being read, and lost {self._dropped:,} lines."
                self._lines.put_nowait((warning, True))
                self._dropped = 0
            self._lines.put_nowait((line, is_warning))
        except queue.Full:
            self._dropped += 1

    def warn(self, error: SpecdecError) -> None:
        self.write(error.worded(self._spell), is_warning=True)

    def close(self, seconds: float) -> bool:
        """Take no more lines, and return whether the waiting ones were written within this time."""
        self._lines.shutdown()
        self._writer.join(seconds)
        return not self._writer.is_alive()

    def recording(self, app: ASGIApp, known_paths: Collection[str]) -> ASGIApp:
        """Wrap an app so that each request gets a line. A path is shown only if it is a known one."""

        async def recorded(scope: Scope, receive: Receive, send: Send) -> None:
            started = perf_counter()
            entry = Entry()
            scope[_ENTRY] = entry

            async def send_and_note(message: Message) -> None:
                entry.status = entry.status or message.get("status")
                await send(message)

            try:
                await app(scope, receive, send_and_note)
            except BaseException as error:
                entry.fail(500, as_failure(error))
                raise
            finally:
                self._record(_route(scope, known_paths), entry, perf_counter() - started)

        return recorded

    def _record(self, route: str, entry: Entry, seconds: float) -> None:
        for part in entry.passed_over:
            self._name_once(part)
        status = entry.status or CLIENT_LEFT
        parts = [f"{route} {status}", f"{seconds:.2f} s"]
        if entry.counts:
            prompt, cached, generated = entry.counts
            parts.append(f"{prompt:,} prompt tokens ({cached:,} cached), {generated:,} generated")
        if entry.cause:
            parts.append(entry.cause.worded(self._spell))
        self.write(" · ".join(parts), is_warning=status >= 500)

    def _name_once(self, part: PassedOver) -> None:
        """A name is shown only if it looks like one that a program chose, and not like a user's text."""
        name = part.name if _FIELD_NAME.fullmatch(part.name) else "(an odd name)"
        line = f"A request had {part.kind} {name}, which is left out."
        if line not in self._named and len(self._named) < _MOST_NAMED:
            self._named.add(line)
            self.write(line, is_warning=True)

    def _write_lines(self) -> None:
        while True:
            try:
                line, is_warning = self._lines.get()
                if is_warning:
                    self._reporter.notice(line)
                else:
                    self._reporter.remark(line)
            except queue.ShutDown:
                return
            except OSError:  # The terminal has gone.
                pass


class MalformedRequests(logging.Handler):
    """uvicorn refuses what is not HTTP before any app sees it. Its other records could quote a client."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Invalid HTTP request"):
            self._log.write("(no route) 400 · the request is not valid HTTP")


def _route(scope: Scope, known_paths: Collection[str]) -> str:
    method = scope["method"] if scope["method"] in _METHODS else "(another method)"
    if scope["path"] in known_paths:
        return f"{method} {scope['path']}"
    if scope["path"].startswith("/v1/models/"):
        return f"{method} /v1/models/(a name)"
    return f"{method} (another path)"
