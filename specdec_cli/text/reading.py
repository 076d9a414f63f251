"""Text from files, pipes and arguments: the one place where users' bytes are decoded."""

import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from string.templatelib import Template
from typing import BinaryIO, NamedTuple

from ..base.errors import SpecdecError
from ..base.limits import MAX_INPUT_BYTES

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Bytes that cannot be decoded become these surrogates.


class Line(NamedTuple):
    number: int
    text: str  # If there is a problem, this is only what could be made of it.
    problem: SpecdecError | None


def located(error: SpecdecError, place: str) -> SpecdecError:
    """Return the error with its place in a file put first. Options in it stay options."""
    cause = Template(error.cause) if isinstance(error.cause, str) else error.cause
    return SpecdecError(t"{place}: " + cause, *error.remedies)


def read_stream(stream: BinaryIO, name: str, verbatim: bool = False) -> str:
    """Return all the text of a stream. Unless `verbatim`, every kind of line ending becomes a newline."""
    data = stream.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise SpecdecError(_too_long(name), "pass a part of it")
    decoder = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), newline="" if verbatim else None)
    try:
        text = decoder.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"byte 0x{error.object[error.start]:02X} on line {line} is not {error.encoding.upper()}"
        raise SpecdecError(
            f"{name}: {cause}, so it is binary or in a legacy code page", "save it as UTF-8"
        ) from None
    if "\0" in text:
        raise SpecdecError(
            f"{name} holds NUL bytes, so it is binary or UTF-16 with no byte-order mark", "pass UTF-8 text"
        )
    return text


def read_lines(stream: io.BufferedReader, name: str) -> Iterator[Line]:
    """Yield each line as it arrives, and close the stream at the end."""
    encoding = json.detect_encoding(stream.peek(4)[:4])
    number = 0
    try:
        with io.TextIOWrapper(stream, encoding, "surrogateescape") as decoder:
            while line := decoder.readline(MAX_INPUT_BYTES + 1):
                number += 1
                problem = None
                if len(line) > MAX_INPUT_BYTES:
                    problem = SpecdecError(_too_long("it"))
                    skipped = line
                    while skipped and not skipped.endswith("\n"):
                        skipped = decoder.readline(MAX_INPUT_BYTES)
                elif bad := _NOT_TEXT.search(line):
                    cause = f"byte 0x{ord(bad[0]) & 0xFF:02X} is not text in {encoding.upper()}"
                    problem = SpecdecError(cause, "save it as UTF-8")
                # Files that were joined have a byte-order mark at the start of each.
                yield Line(number, line.removeprefix("\ufeff"), problem)
    except UnicodeDecodeError as error:
        raise SpecdecError(f"{name} is damaged {error.encoding.upper()}", "save it as UTF-8") from None


def read_file(path: Path, verbatim: bool = False) -> str:
    with path.open("rb") as file:
        return read_stream(file, str(path), verbatim)


def read_argument(argument: str, name: str, verbatim: bool = False) -> str:
    return read_stream(io.BytesIO(os.fsencode(argument)), name, verbatim)


def joined(documents: Sequence[str], instruction: str, raw: bool) -> str:
    """Return one prompt with a blank line between its parts. A `raw` one begins and ends as given."""
    if not raw:
        parts = [*(document.strip("\n") for document in documents), instruction]
        return "\n\n".join(part for part in parts if part.strip())
    parts = [part for part in (*documents, instruction) if part]
    return "".join([*map(_ending_in_blank_line, parts[:-1]), *parts[-1:]])


def _ending_in_blank_line(text: str) -> str:
    return text if text.endswith("\n\n") else text.removesuffix("\n") + "\n\n"


def _too_long(name: str) -> str:
    return f"{name} is longer than the limit of {MAX_INPUT_BYTES >> 20} MiB"
