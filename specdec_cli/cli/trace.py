"""`--trace`: a JSON line for each round."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import typer

from ..base.errors import SpecdecError
from ..base.json_text import to_json
from ..base.lines import PRIVATE, is_regular_file, open_private, write_line
from ..base.locks import try_lock
from .streams import is_same_file
lazy from ..engine.rounds import Round
lazy from ..engine.tree import Node
lazy from ..llama.binding.tokenizer import Tokenizer

_LINE_START = b'{"round": '
_LONGEST_LINE = 1 << 20
_LOCK_TRIES = 100
_LOCK_PAUSE = 0.01  # seconds


def check_outputs(trace: Path | None, others: list[Path | None], inputs: Iterable[Path | None]) -> None:
    """Before any work, refuse files that would be written over each other."""
    written = [path.resolve() for path in (trace, *others) if path]
    if len(set(written)) < len(written):
        raise typer.BadParameter(
            "--session, --output, --prompt-cache and --trace each need a file of their own"
        )
    _check_trace_path(trace, inputs)


def refuse_an_input(flag: str, path: Path, inputs: Iterable[Path | None]) -> None:
    """Refuse to write over a file that the command reads."""
    if not path.is_file():
        return
    is_named_input = any(source and source.exists() and path.samefile(source) for source in inputs)
    if is_named_input or is_same_file(sys.stdin, path.stat()):
        raise typer.BadParameter(f"{flag} would overwrite the input {path}; name another file")


def _check_trace_path(path: Path | None, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse to write over anything but an earlier trace, or over any file that the command reads."""
    if not path or not path.is_file() or _standard_stream(path):
        return
    refuse_an_input("--trace", path, inputs)
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            if not line.startswith(_LINE_START):
                cause = f"--trace would overwrite {path}, which is not a trace"
                raise typer.BadParameter(f"{cause}; name another file")


class Trace:
    """An open trace. If it cannot be written, the answer goes on, and the failure is raised at the end."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.failure: OSError | None = None

    def write(self, round_: Round, number: int, tokenizer: Tokenizer, reply: int | None = None) -> None:
        if self.failure:
            return
        record = _record(round_, number, tokenizer)
        if reply:
            record["reply"] = reply
        try:
            write_line(self._descriptor, to_json(record))
        except OSError as error:
            self.failure = error


@contextlib.contextmanager
def open_trace(path: Path | None) -> Iterator[Trace | None]:
    if not path:
        yield None
        return
    _check_trace_path(path)  # Check again, since it may name a model that was fetched in the meantime.
    shared = _standard_stream(path)  # Opening /dev/stderr anew would empty the log that it goes to.
    with os.fdopen(os.dup(shared), "wb") if shared else open(path, "ab", opener=open_private) as file:
        if not shared and is_regular_file(file.fileno()):
            _start_anew(path, file.fileno())
        trace = Trace(file.fileno())
        yield trace
    if trace.failure:
        raise SpecdecError(f"the answer is whole, but the trace {path} is not: {trace.failure.strerror}")


def _start_anew(path: Path, descriptor: int) -> None:
    """Make an earlier trace private, and empty it unless another command is still adding to it."""
    try:
        if os.fstat(descriptor).st_mode & 0o077:
            path.chmod(PRIVATE)
    except OSError as error:
        cause = f"the trace {path} would hold the answer, and cannot be made private ({error.strerror})"
        raise SpecdecError(cause, "name another file") from None
    if try_lock(descriptor) is not False:
        os.ftruncate(descriptor, 0)
    # Each writer keeps a shared lock. It is refused for as long as another command is emptying the file.
    for _ in range(_LOCK_TRIES):
        if try_lock(descriptor, shared=True) is not False:
            return
        time.sleep(_LOCK_PAUSE)


def _standard_stream(path: Path) -> int | None:
    """The descriptor of stdout or stderr, if the path leads to one of them."""
    if not path.exists():
        return None
    for stream in (sys.stdout, sys.stderr):
        if is_same_file(stream, path.stat()):
            return stream.fileno()
    return None


def _record(round_: Round, number: int, tokenizer: Tokenizer) -> dict[str, object]:
    indices = {guess: index for index, guess in enumerate(round_.guesses)}
    accepted = {pick.guess for pick in round_.picks}

    def verdict(guess: Node) -> str:
        if guess in accepted:
            return "accepted"
        was_reached = guess.depth == 1 or guess.parent in accepted
        return "rejected" if was_reached else "unreached"

    guesses = [
        {
            "token": guess.token,
            "text": tokenizer.spelling(guess.token),
            "parent": indices.get(guess.parent) if guess.parent else None,
            "source": guess.source,
            "probability": round(guess.path_probability, 4),
            "verdict": verdict(guess),
        }
        for guess in round_.guesses
    ]
    picks = [
        {
            "token": pick.token,
            "text": tokenizer.spelling(pick.token),
            "source": pick.source,
            "changed": pick.changed,
        }
        for pick in round_.picks
    ]
    return {"round": number, "guesses": guesses, "picks": picks, "seconds": round_.seconds._asdict()}
