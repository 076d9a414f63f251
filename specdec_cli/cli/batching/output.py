"""The file that `--output` names. It is only ever added to, so any stop leaves the start of a whole run's."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...base.errors import SpecdecError
from ...base.lines import open_private, write_whole
from ...base.locks import try_lock
from ...text.prompt_list import Entry
from ..streams import is_same_file
from ..terminal.summary import plural
from .fingerprint import Fingerprint, differences
from .layouts import JsonLines, Layout
from .ledger import START_AGAIN, Ledger, ledger_path
from .records import Record, make_repeatable
from .source import Source
from .table_layout import InputColumns, TableLayout

_TABLE_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


class Destination(NamedTuple):
    path: Path
    resume: bool
    overwrite: bool

    def check(self) -> None:
        """Refuse what can be refused without a model."""
        path = self.path
        if path.suffix.lower() in _WORKBOOK_SUFFIXES:
            raise SpecdecError(
                f"specdec writes no {path.suffix} files", "name a .csv file, which spreadsheets open"
            )
        if not path.resolve().parent.is_dir():
            raise SpecdecError(f"{path} cannot be written, as its folder does not exist")
        if not path.exists():
            return
        if not path.is_file():
            raise SpecdecError(
                f"{path} is a folder or device", "name a file", "leave out --output to use stdout"
            )
        if is_same_file(sys.stderr, path.stat()):
            raise SpecdecError(
                f"stderr goes to {path} too, and would mix with the records", "name another file"
            )
        if self.overwrite or path.stat().st_size == 0:
            return
        if not self.resume:
            remedies = ("go on with it by --resume", "replace it by --overwrite", "name another file")
            raise SpecdecError(f"{path} exists already", *remedies)
        if not ledger_path(path).exists():
            cause = f"{path} cannot be resumed, as {ledger_path(path).name} with its options is missing"
            raise SpecdecError(cause, "put that file beside it", START_AGAIN)


@contextlib.contextmanager
def open_output(destination: Destination, options: Fingerprint) -> Iterator[OutputFile]:
    path = destination.path
    with contextlib.ExitStack() as opened:
        with _explained(path):
            file = opened.enter_context(io.FileIO(path, "a+", opener=open_private))
            if try_lock(file.fileno()) is False:
                raise SpecdecError(f"another batch is writing {path}", "wait for it", "name another file")
            destination.check()  # Loading the model took a while.
            is_new = not destination.resume or os.fstat(file.fileno()).st_size == 0
            if is_new:
                file.truncate(0)
            ledger = Ledger.create(path, options) if is_new else Ledger(path)
            opened.callback(ledger.close)
        if changes := differences(ledger.options, options):
            cause = f"{path} was begun with other options: {', '.join(changes)}"
            raise SpecdecError(cause, "use the earlier ones", START_AGAIN)
        yield OutputFile(path, file, ledger)


class OutputFile:
    """Call `preview` for the entries that are known ahead, then `skip_answered`, and then `write`."""

    def __init__(self, path: Path, file: io.FileIO, ledger: Ledger) -> None:
        self.path = path
        self.is_table = path.suffix.lower() in _TABLE_SUFFIXES
        self._file = file
        self._ledger = ledger
        self._columns = InputColumns()
        self._layout: Layout = JsonLines()
        self._records = 0

    def preview(self, index: int, entry: Entry) -> None:
        self._columns.add(entry)
        with _explained(self.path):
            self._check_entry(index, entry)

    def skip_answered(self, source: Source, entries: Iterator[Entry], schema: str | None) -> Iterator[bool]:
        """Take from `entries` those that the file has records for, and yield whether each of them failed."""
        if source.is_known_ahead:
            self.check_length(source.total or 0)
        if self.is_table:
            tabs = self.path.suffix.lower() == ".tsv"
            self._layout = TableLayout(self._columns, source.is_known_ahead, schema, tabs)
        layout = self._layout
        end = 0
        with self.path.open("rb") as file:
            # After a power cut, a file can end in zeros.
            if not layout.opening.startswith(file.read(len(layout.opening)).rstrip(b"\0")):
                raise self._changed("its first line is not what this command writes")
            file.seek(len(layout.header))
            for written in layout.split(file):
                yield self._check_record(written, next(entries, None))
                self._records += 1
                end = file.tell()
        self._file.truncate(end)  # This removes a record that was cut short.

    def write(self, entry: Entry, record: Record) -> None:
        make_repeatable(record)
        header = b"" if self._records else self._layout.header
        self._check_entry(self._records, entry)
        write_whole(self._file.fileno(), header + self._layout.spell(entry, record))
        self._records += 1

    def finish(self) -> None:
        self.check_length(self._records)
        with _explained(self.path):
            os.fsync(self._file.fileno())

    def check_length(self, count: int) -> None:
        if count < self._ledger.count:
            raise self._other_input(
                f"it had at least {plural(self._ledger.count, 'prompt')}, and this has {count:,}"
            )

    def _check_entry(self, index: int, entry: Entry) -> None:
        if not self._ledger.agrees(index, entry):
            raise self._other_input(f"{entry.place} differs")

    def _check_record(self, written: bytes, entry: Entry | None) -> bool:
        if entry is None:
            self.check_length(self._records)
            raise self._changed("it has more records than the input has prompts")
        self._check_entry(self._records, entry)
        try:
            return self._layout.has_failed(entry, written)
        except ValueError:
            raise self._changed(f"its record {self._records + 1:,} is not that of {entry.place}") from None

    def _other_input(self, difference: str) -> SpecdecError:
        return SpecdecError(
            f"{self.path} was begun with other input: {difference}", "use the earlier input", START_AGAIN
        )

    def _changed(self, sign: str) -> SpecdecError:
        return SpecdecError(f"{self.path} cannot be resumed: {sign}", START_AGAIN)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecdecError(f"{path} cannot be written: {error.strerror}") from None
