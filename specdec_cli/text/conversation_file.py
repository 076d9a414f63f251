"""A conversation on disk: a JSON list of messages, which is only ever replaced whole and under a lock."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..base.errors import SpecdecError
from ..base.storage import atomic_path
from .messages import Message, checked_messages
from .reading import read_file


def read_conversation(path: Path) -> list[Message]:
    """An empty file, as `mktemp` makes, is an empty conversation."""
    if path.exists() and not path.is_file():
        raise SpecdecError(f"{path} is a folder or device, not a conversation; name a file")
    try:
        messages = json.loads(read_file(path).strip() or "[]")
        if isinstance(messages, list):
            return list(checked_messages(messages))
        cause = "it holds no list of messages"
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno} is not JSON"
    except (SpecdecError, RecursionError) as error:
        cause = str(error).partition(";")[0]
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
    """None leaves the conversation's own system message, and an empty text removes it."""
    if system is None:
        return list(messages)
    turns = messages[1:] if messages and messages[0]["role"] == "system" else messages
    return [*[{"role": "system", "content": system}] * bool(system), *turns]


def without_ending(messages: list[Message], ending: Sequence[Message]) -> list[Message]:
    return messages[: -len(ending)] if ending and messages[-len(ending) :] == list(ending) else messages


class SessionFile:
    """Several commands may go on with one file. Each adds its turns to whatever is there by then."""

    def __init__(self, path: Path) -> None:
        self.path, self._real = path, path.resolve()  # a link stays a link
        self.read()
        if not self._real.parent.is_dir():
            raise SpecdecError(f"{path} cannot be written, as its folder does not exist")
        with self._locked():  # an unwritable folder should show before the answer, not after it
            pass

    def read(self) -> list[Message]:
        return read_conversation(self.path) if self.path.exists() else []

    def add(self, turns: Sequence[Message], system: str | None, replacing: Sequence[Message] = ()) -> None:
        """The turns in `replacing` go, unless another command has added some after them."""
        with self._locked():
            messages = without_ending(self.read(), replacing)
            _write(self._real, with_system([*messages, *turns], system))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock

        with _explained(self.path), FileLock(self._real.with_name(f".{self._real.name}.lock")):
            yield


def _write(path: Path, messages: Sequence[Message]) -> None:
    with atomic_path(path) as temporary:
        # A lone surrogate, which JSON from elsewhere may hold, becomes its escape again.
        temporary.write_text(json.dumps(messages, ensure_ascii=False, indent=2), "utf-8", "backslashreplace")
        if path.exists():
            shutil.copymode(path, temporary)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecdecError(f"{path} cannot be written: {error.strerror}") from None
