"""The process behind `checker`. It answers one line of JSON with another, until its input closes."""

import contextlib
import faulthandler
import json
import signal
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
lazy import resource

from ..base.errors import SpecdecError, gist
from .checker import MAX_SECONDS
from .large_stack import STACK_BYTES, on_large_stack
lazy from .rewriting import for_decoding
lazy from .schema import Schema
lazy from .schema_grammar import checked_source

_MAX_MEMORY = 2 << 30
# The parent compiles the grammar again. One that would overflow its stack must do so here first.
_TRIAL_STACK = STACK_BYTES // 2


@lru_cache(maxsize=4)
def _schema(source: str) -> Schema:
    return Schema(source)


def _prepared(sources: dict[str, str]) -> list[str]:
    prepared = []
    for label, source in sources.items():
        try:
            prepared.append(checked_source(for_decoding(_schema(source).document)))
        except SpecdecError as error:
            raise SpecdecError(f"{label}{error}") from None
    return prepared


def _reply(question: dict[str, Any]) -> dict[str, Any]:
    try:
        if "sources" in question:
            return {"result": _prepared(question["sources"])}
        return {"result": _schema(question["source"]).violation(question["text"])}
    except SpecdecError as error:
        return {"error": str(error)}
    except Exception as error:  # Nobody would see a traceback, so the cause goes to the parent.
        return {"error": f"the schema cannot be used: {gist(str(error)) or type(error).__name__}"}


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """End this process if the work overruns. Neither timer needs the GIL, or a parent that is still there."""
    if sys.platform == "win32":  # It has no timer of processor time, so allow for a busy machine.
        faulthandler.dump_traceback_later(5 * MAX_SECONDS, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()
    else:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        yield
        signal.setitimer(signal.ITIMER_PROF, 0)


def _limit_resources() -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the user's text.
        with contextlib.suppress(ValueError, OSError):  # The limit may be lower already, or not supported.
            resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))


def _serve() -> None:
    for line in sys.stdin.buffer:
        with _time_limit():
            reply = _reply(json.loads(line))
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _limit_resources()
    on_large_stack(_serve, _TRIAL_STACK)
