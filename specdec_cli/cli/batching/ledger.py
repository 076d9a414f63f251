"""The hidden file beside an output, by which `--resume` knows that the options and the input are the same.

Its first line is JSON, with the format's version and the options. Each further line is the digest of an
entry of the input. All of those have one length, so a line that a kill cut short is simply written again.
"""

import json
import os
from pathlib import Path
from typing import BinaryIO, Self

from ...base.errors import SpecdecError
from ...base.json_text import to_json
from ...base.part_files import atomic_path
from ...text.prompt_list import Entry
from .fingerprint import Fingerprint, digest

START_AGAIN = "name another --output, or start again with --overwrite in place of --resume"
_VERSION = 1
_LINE_BYTES = len(digest("")) + 1


def ledger_path(output: Path) -> Path:
    real = output.resolve()
    return real.with_name(f".{real.name}.resume")


class Ledger:
    def __init__(self, output: Path) -> None:
        self._file: BinaryIO = ledger_path(output).open("r+b", buffering=0)
        try:
            self.options = _read_options(self._file, output)
        except BaseException:
            self.close()
            raise
        self._start = self._file.tell()
        self.count = (os.fstat(self._file.fileno()).st_size - self._start) // _LINE_BYTES

    @classmethod
    def create(cls, output: Path, options: Fingerprint) -> Self:
        with atomic_path(ledger_path(output)) as temporary:
            temporary.write_bytes(f"{to_json({'version': _VERSION, 'options': options})}\n".encode())
        return cls(output)

    def agrees(self, index: int, entry: Entry) -> bool:
        """Whether this entry is the one that was at this place before. If none was, it is noted."""
        line = f"{digest([entry.place, list(entry.saved.items())])}\n".encode()
        self._file.seek(self._start + index * _LINE_BYTES)
        if index < self.count:
            return self._file.read(_LINE_BYTES) == line
        while line:  # A disk that is nearly full takes a part, and refuses the rest.
            line = line[self._file.write(line) :]
        self.count = index + 1
        return True

    def close(self) -> None:
        self._file.close()


def _read_options(file: BinaryIO, output: Path) -> Fingerprint:
    try:
        head = json.loads(file.readline())
    except ValueError:
        head = None
    match head:
        case {"version": int(version)} if version > _VERSION:
            raise SpecdecError(f"{output} was begun by a newer specdec", "go on with that release")
        case {"version": int(), "options": dict(options)}:
            return options
    raise SpecdecError(f"{output} cannot be resumed, as {ledger_path(output)} is damaged", START_AGAIN)
