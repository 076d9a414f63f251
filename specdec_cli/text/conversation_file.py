"""A conversation on disk: a JSON list of messages, which is only ever replaced whole and under a lock."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

lazy from filelock import FileLock

from ..base.errors import SpecdecError
from ..base.json_text import from_json, to_json
from ..base.limits import MAX_INPUT_BYTES
from ..base.part_files import atomic_path, remove_abandoned_parts
from .messages import Message, checked_messages
from .reading import read_file


def read_conversation(path: Path) -> list[Message]:
    """Return the messages as they stand in the file, so that writing them back changes nothing.

    An empty file, as `mktemp` makes, is an empty conversation.
    """
    if path.exists() and not path.is_file():
        raise SpecdecError(f"{path} is a folder or device, not a conversation; name a file")
    try:
        messages = from_json(read_file(path).rstrip() or "[]")
        if isinstance(messages, list):
            checked_messages(messages)
            return messages
        cause = "it holds no list of messages"
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno} is not JSON"
    except SpecdecError as error:
        cause = str(error).partition(";")[0]  # Its remedy gives way to the one below.
    except OSError as error:
        raise SpecdecError(f"{path} cannot be read: {error.strerror}") from None
    raise SpecdecError(f"{path} is not a conversation ({cause}), and is left as it is; name another file")


def save_new(path: Path, messages: Sequence[Message]) -> None:
    with _explained(path):
        path.touch(0o600, exist_ok=False)
        try:
            _write(path, messages)
        except BaseException:
            path.unlink()
            raise


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    """Return the messages with this system message. None keeps their own, and an empty text removes it."""
    if system is None:
        return list(messages)
    has_system = bool(messages) and messages[0]["role"] == "system"
    turns = list(messages[1:] if has_system else messages)
    if not system:
        return turns
    earlier = messages[0] if has_system else {"role": "system"}  # It may have other keys, which stay.
    return [{**earlier, "content": system}, *turns]


def without_ending(messages: list[Message], ending: Sequence[Message]) -> list[Message]:
    """Return the messages without `ending` if they end with it, and otherwise unchanged."""
    if ending and messages[-len(ending) :] == list(ending):
        return messages[: -len(ending)]
    return messages


class SessionFile:
    """A conversation that several processes may continue. Each adds its turns to what is there by then."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._real = path.resolve()  # Writing to a link's target keeps the link.
        self.read()
        if not self._real.parent.is_dir():
            raise SpecdecError(f"{path} cannot be written, as its folder does not exist")
        with self._locked():  # An unwritable folder should show before the answer, not after it.
            remove_abandoned_parts(self._real.parent)

    def read(self) -> list[Message]:
        return read_conversation(self.path) if self.path.exists() else []

    def add(self, turns: Sequence[Message], system: str | None, replacing: Sequence[Message] = ()) -> None:
        """Append turns. Those in `replacing` are removed first, unless others have been added after them."""
        with self._locked():
            messages = without_ending(self.read(), replacing)
            _write(self._real, with_system([*messages, *turns], system), MAX_INPUT_BYTES)

    def remove_ending(self, ending: Sequence[Message]) -> bool:
        """Remove these messages if the file still ends with them, and return whether it did."""
        with self._locked():
            messages = self.read()
            remaining = without_ending(messages, ending)
            if len(remaining) < len(messages):
                _write(self._real, remaining)
        return len(remaining) < len(messages)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with _explained(self.path), FileLock(self._real.with_name(f".{self._real.name}.lock")):
            yield


def _write(path: Path, messages: Sequence[Message], most_bytes: int | None = None) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(to_json(messages, readable=True), "utf-8")
        if most_bytes and temporary.stat().st_size > most_bytes:  # It could not be opened again.
            cause = f"{path} gets no more turns, as it would pass the limit of {most_bytes >> 20} MiB"
            raise SpecdecError(cause, "go on in a new session")
        if path.exists():
            shutil.copymode(path, temporary)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecdecError(f"{path} cannot be written: {error.strerror}") from None
