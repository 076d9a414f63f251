"""Records as the rows of a table: the input's columns, and then those of the answer."""

import codecs
import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ...base.errors import SpecdecError
from ...base.json_text import from_json, to_json
from ...text.calls.variants import Variants
from ...text.prompt_list import Entry
from ...text.table import Column, allow_long_cells
from .records import ERROR, EXTRA, Record
lazy from ...constraints import checker

_ANSWER = "answer"
_FINISH_REASON = "finish_reason"
_MOST_COLUMNS = 1000  # Of JSON's keys, only this many get a column.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[=+\-@]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_ANY_DELIMITER = re.compile(r"[,;\t|]")


@dataclass
class InputColumns:
    """The columns of the entries that were seen before the header is written."""

    has_text: dict[Column, bool] = field(default_factory=dict)  # whether the heading is text, and no table's
    delimiter: str = ""
    has_objects: bool = False
    has_calls: bool = False
    has_more: bool = False  # whether there may be keys without a column

    def add(self, entry: Entry) -> None:
        self.delimiter = self.delimiter or entry.delimiter
        self.has_objects = self.has_objects or entry.is_object
        self.has_calls = self.has_calls or bool(entry.call)
        for column in entry.saved:
            if entry.delimiter or column in self.has_text or len(self.has_text) < _MOST_COLUMNS:
                self.has_text.setdefault(column, not entry.delimiter)
            else:
                self.has_more = True


class TableLayout:
    def __init__(self, seen: InputColumns, saw_all: bool, schema: str | None, tabs: bool) -> None:
        allow_long_cells()
        # A spreadsheet that saves with semicolons also expects them, since its commas are in numbers.
        self._delimiter = ";" if seen.delimiter == ";" else ","
        if tabs:
            self._delimiter = "\t"
        self._columns = list(seen.has_text)
        self._properties, is_open = _properties_of(schema)
        may_get_new_keys = seen.has_more or (seen.has_objects and not saw_all)
        may_get_other_answers = bool(self._properties) and (is_open or seen.has_calls)
        self._has_extra = may_get_new_keys or may_get_other_answers
        headings = [
            _inert(column.heading) if is_text else column.heading for column, is_text in seen.has_text.items()
        ]
        added = [*(self._properties or [_ANSWER]), _FINISH_REASON, ERROR]
        self._error_index = len(headings) + len(added) - 1
        for name in [*added, EXTRA] if self._has_extra else added:
            headings.append(_unused(_inert(name), headings))
        self.header = codecs.BOM_UTF8 + self._row(headings)  # Without the mark, Excel garbles accents.
        self.opening = self.header

    def spell(self, entry: Entry, record: Record) -> bytes:
        answers, unplaced = self._answer_values(record)
        error = record.get(ERROR, "")
        if error and _ANSWER in unplaced:
            error += f". The answer was: {unplaced.pop(_ANSWER)}"
        added = [*answers, record.get(_FINISH_REASON), error]
        for column in sorted(entry.saved.keys() - self._columns):
            unplaced[_unused(column.heading, list(unplaced))] = entry.saved[column]
        if unplaced or self._has_extra:
            added.append(unplaced or None)
        return self._row([*self._input_cells(entry), *map(_cell, added)])

    def split(self, file: BinaryIO) -> Iterator[bytes]:
        lines = []
        quotes = 0
        for line in file:
            lines.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):  # After an odd number, the line ends inside a cell.
                yield b"".join(lines)
                lines = []

    def has_failed(self, entry: Entry, written: bytes) -> bool:
        try:
            [cells] = csv.reader([written.decode()], delimiter=self._delimiter)
        except csv.Error as error:
            raise ValueError("the row is damaged") from error
        expected = [_encoded(cell).decode() for cell in self._input_cells(entry)]
        if cells[: len(expected)] != expected or len(cells) <= self._error_index:
            raise ValueError("the row has other cells")
        return bool(cells[self._error_index])

    def _input_cells(self, entry: Entry) -> list[str]:
        """A table's own cells stay as they are, with any formulas. Other text must not become one."""
        if entry.delimiter:
            return [entry.saved.get(column, "") for column in self._columns]
        return [_cell(entry.saved.get(column)) for column in self._columns]

    def _answer_values(self, record: Record) -> tuple[list[Any], dict[str, Any]]:
        """Return the values for the answer's columns, and what none of them can hold."""
        answer = record.get("text", "")
        if "tool_calls" in record:
            answer = f"{answer}\n{to_json(record['tool_calls'])}".lstrip()
        if not self._properties:
            return [answer], {}
        members = None if ERROR in record else _as_object(answer)
        if members is None:
            return [None for _ in self._properties], {_ANSWER: answer} if answer else {}
        return [members.pop(name, None) for name in self._properties], members

    def _row(self, cells: list[str]) -> bytes:
        # Some spreadsheets split at several delimiters at once, which could start a cell with a formula.
        has_other_delimiter = set(_ANY_DELIMITER.findall("".join(cells))) - {self._delimiter}
        quoting: Any = csv.QUOTE_ALL if has_other_delimiter else csv.QUOTE_MINIMAL
        row = io.StringIO()
        csv.writer(row, delimiter=self._delimiter, quoting=quoting).writerow(cells)
        return _encoded(row.getvalue())


def _properties_of(schema: str | None) -> tuple[list[str], bool]:
    """Return the properties that a schema names at its top, and whether an answer may hold anything else."""
    if schema is None:
        return [], False
    [prepared] = checker.decoding_schemas({"": schema})
    document = json.loads(prepared)
    variants = Variants(document).of(document)
    names = [
        name for variant in variants if variant["type"] == "object" for name in variant.get("properties", ())
    ]
    is_open = any(
        variant["type"] != "object"
        or variant.get("additionalProperties") is not False
        or "patternProperties" in variant
        for variant in variants
    )
    return list(dict.fromkeys(names)), is_open


def _as_object(answer: str) -> dict[str, Any] | None:
    try:
        value = from_json(answer)
    except json.JSONDecodeError, SpecdecError:
        return None
    return value if isinstance(value, dict) else None


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return _inert(value if isinstance(value, str) else to_json(value, escaped=False))


def _inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    # Some spreadsheets take the wide forms of these characters too.
    is_formula = _FORMULA.match(unicodedata.normalize("NFKC", text)) and not _NEGATIVE_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _unused(name: str, headings: list[str]) -> str:
    """Return the name, with a number after it if a column has it already."""
    taken = {heading.strip().casefold() for heading in headings}
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate.casefold() not in taken)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # A bad line may hold bytes that are no text.
