"""Text from files, pipes and arguments: the one place where users' bytes are decoded."""

import io
import json
import os
from pathlib import Path
from typing import BinaryIO

from ..errors import SpecdecError
from ..limits import MAX_INPUT_BYTES


def read_stream(stream: BinaryIO, name: str) -> str:
    data = stream.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise SpecdecError(
            f"{name} is longer than the limit of {MAX_INPUT_BYTES >> 20} MiB; pass a part of it"
        )
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"byte 0x{error.object[error.start]:02X} on line {line} is not {error.encoding.upper()}"
        raise SpecdecError(
            f"{name}: {cause}, so it is binary or in a legacy code page; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise SpecdecError(
            f"{name} holds NUL bytes, so it is binary or UTF-16 with no byte-order mark; pass UTF-8 text"
        )
    return text


def read_file(path: Path) -> str:
    with path.open("rb") as file:
        return read_stream(file, str(path))


def read_argument(argument: str, name: str) -> str:
    return read_stream(io.BytesIO(os.fsencode(argument)), name)
