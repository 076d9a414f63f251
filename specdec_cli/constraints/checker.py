"""Preparing schemas and checking answers, in child processes that can be ended.

jsonschema-rs holds the GIL and cannot be interrupted, and no limit on a schema bounds its time: under a
recursive one, that can double with each level of the answer. In a process of its own, a check that overruns
or crashes fails only the request that asked for it.
"""

import atexit
import contextlib
import json
import sys
from collections import deque
from typing import Any
lazy import subprocess

from ..base.errors import SpecdecError

MAX_SECONDS = 3  # of processor time, for all the schemas of a request or for one answer
MAX_CHARACTERS = 1_000_000  # of all the schemas of a request
_MAX_IDLE = 2
_idle: deque[subprocess.Popen[bytes]] = deque()


class _Overrun(Exception):
    """The process ended before it replied."""


def decoding_schemas(sources: dict[str, str]) -> list[str]:
    """Return each schema as llguidance is to get it. A schema's key is put before any error about it."""
    if sum(map(len, sources.values())) > MAX_CHARACTERS:
        raise SpecdecError(f"the schemas are longer than the limit of {MAX_CHARACTERS:,} characters in all")
    try:
        prepared: list[str] = _ask({"sources": sources})
    except _Overrun:
        raise SpecdecError(
            f"the schema is too complex to prepare within the limits of {MAX_SECONDS} seconds and of memory",
            "simplify it",
        ) from None
    return prepared


def violation(source: str, text: str) -> str | None:
    """Say where and how the text breaks the schema, if it does. Text that cannot be checked fails."""
    try:
        found: str | None = _ask({"source": source, "text": text})
    except _Overrun:
        return f"as far as is known: checking it passed the limits of {MAX_SECONDS} seconds or of memory"
    except SpecdecError as error:
        return f"as far as is known: {error}"
    return found


def _ask(question: dict[str, Any]) -> Any:
    process = _take_process()
    assert process.stdin and process.stdout
    line = b""
    try:
        with contextlib.suppress(OSError):
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
    finally:
        if line.endswith(b"\n") and len(_idle) < _MAX_IDLE:
            _idle.append(process)
        else:
            _stop(process)
    if not line.endswith(b"\n"):
        raise _Overrun
    reply = json.loads(line)
    if "error" in reply:
        raise SpecdecError(reply["error"])
    return reply["result"]


def _take_process() -> subprocess.Popen[bytes]:
    """Return a process that nobody else is using, so that no request waits for another's check."""
    with contextlib.suppress(IndexError):  # None is idle.
        while True:
            process = _idle.pop()
            if process.poll() is None:
                return process
            _stop(process)
    # -P keeps the current folder, which may hold anyone's modules, off the child's path.
    command = [sys.executable, "-P", "-m", f"{__package__}.checker_process"]
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # An interrupt is for the parent.
        )
    except OSError as error:
        raise SpecdecError(f"cannot start the process that checks schemas: {error}") from None


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())
