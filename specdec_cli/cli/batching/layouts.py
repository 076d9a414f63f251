"""How records stand in an output file, and the layout of JSON Lines."""

import json
from collections.abc import Iterator
from typing import BinaryIO, Protocol

from ...base.json_text import to_json
from ...text.prompt_list import Entry
from ...text.table import ID
from .records import ERROR, Record


class Layout(Protocol):
    header: bytes
    opening: bytes  # Every file with a record begins with this.

    def spell(self, entry: Entry, record: Record) -> bytes:
        """Return a record as it is written, with its line ending."""

    def split(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the whole records that follow the header. One that was cut short is left out."""

    def has_failed(self, entry: Entry, written: bytes) -> bool:
        """Whether a written record has an error. Raises `ValueError` if it is not one for this entry."""


class JsonLines:
    header = b""
    opening = f'{{"{ID}": '.encode()

    def spell(self, entry: Entry, record: Record) -> bytes:
        return f"{to_json(record)}\n".encode()

    def split(self, file: BinaryIO) -> Iterator[bytes]:
        return (line for line in file if line.endswith(b"\n"))

    def has_failed(self, entry: Entry, written: bytes) -> bool:
        if not written.startswith(self.opening + f"{to_json(entry.id)},".encode()):
            raise ValueError("the record has another id")
        return ERROR in json.loads(written, parse_int=str)  # An id may have more digits than an int takes.
