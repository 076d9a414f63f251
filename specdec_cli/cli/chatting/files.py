"""The files that a chat's commands name."""

import contextlib
import io
import shlex
from pathlib import Path
from typing import NamedTuple

from ...base.errors import SpecdecError
from ...models.file import typed_path
from ...text.reading import read_file


class Attachment(NamedTuple):
    path: Path
    text: str


def named_path(argument: str) -> Path:
    return typed_path(argument.strip("'\""))


def read_attachment(argument: str) -> tuple[Attachment, str]:
    """Read the file of `/file ARGUMENT`, and return it with any message that follows its name."""
    path, message = _path_and_message(argument)
    try:
        text = read_file(path)
    except OSError as error:
        raise SpecdecError(f"{path} cannot be read: {error.strerror}.") from None
    if not text.strip():
        raise SpecdecError(f"{path} is empty.")
    return Attachment(path, text), message


def _path_and_message(argument: str) -> tuple[Path, str]:
    """A name may have blanks as they are, or quoted as a terminal does for a file that is dropped on it."""
    whole = named_path(argument)
    if whole.exists():
        return whole, ""
    unread = io.StringIO(argument)
    words = shlex.shlex(unread, posix=True)
    words.whitespace_split = True
    words.commenters = ""
    with contextlib.suppress(ValueError):  # A quote is not closed.
        first = typed_path(words.get_token() or "")
        if first.is_file():
            return first, unread.read().strip()
    return whole, ""
