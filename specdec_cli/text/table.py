"""CSV and TSV as spreadsheets save them, read one row at a time."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..base.errors import SpecdecError
from ..base.limits import LARGEST_COUNT, MAX_INPUT_BYTES
from .reading import Line, located

ID = "id"
OTHER_FIELD = "say which holds the prompts with `batch --field NAME`"
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # Text never holds it, so a table with one column keeps its commas.
_DECLARATION = re.compile(r'(?i)"?sep=([^"\n])"?[,;\t]*\s*')  # Excel's way to state the delimiter.
_QUOTED = re.compile(r'"[^"]*(?:"|$)')
_LINES_SEARCHED = 20  # for a header below a title
_LONGEST_HEADER = 100_000  # characters
_WORDS_IN_A_NAME = 4


class Column(NamedTuple):
    heading: str
    repeat: int = 0  # how many earlier columns have the same heading


class Row(NamedTuple):
    line: int  # where it starts
    cells: dict[str, str]  # by column name; the column that was asked for has the name that was asked for
    problem: SpecdecError | None
    saved: dict[Column, str]  # the cells and their headings exactly as the file has them
    delimiter: str


class _Record(NamedTuple):
    line: int
    cells: list[str]
    problem: SpecdecError | None
    saved: list[str]  # A row that cannot be split is one cell here.


def starts_a_table(line: str, column: str) -> bool:
    """Whether a first line is clearly a table's, for input whose name does not say so."""
    if _DECLARATION.fullmatch(line):
        return True
    delimiter = _delimiter_of_header(line, _DELIMITERS, column)
    if not delimiter:
        return False
    cells = _split(line, delimiter)
    # Prose such as "Define quick, prompt, fast" has a blank after each comma, and no id.
    return f"{delimiter} " not in line or ID in map(_folded, cells)


def read_rows(
    lines: Iterator[Line],
    name: str,
    column: str,
    notice: Callable[[str], None],
    tabs: bool = False,
    is_required: bool = False,
) -> Iterator[Row]:
    """Yield the rows with content. Unless `column` is required, a table's only column may stand for it."""
    allow_long_cells()
    lines, delimiter = _from_header(lines, name, column, notice, tabs)
    records: Iterator[_Record] = (
        record for record in _records(lines, name, delimiter) if record.problem or _filled(record.cells)
    )
    header = next(records, None)
    if not header:
        return
    if header.problem:
        raise _stopped(name, header.line, header.problem)
    names = _column_names(header.cells, name, column)
    columns = _columns(header.saved)
    if column not in names.values():
        if is_required:
            raise _missing_column(_filled(header.cells), name, column)
        index = _only_column(header.cells, name, column)
        names = {index: column}
        width = index + 1
        heading = header.cells[index].strip()
        if _is_a_sentence(heading):
            notice(f"{name} seems to have no header, so its first row is a {column} too.")
            records = itertools.chain([header], records)
            columns[index] = Column(column)
        else:
            notice(f"The first row of {name}, {heading!r}, is read as its header, not as a {column}.")
    else:
        width = len(header.cells)  # A column without a name, such as pandas' index, may hold something too.
    for record in records:
        repeats_header = len(names) > 1 and record.cells == header.cells  # as in files that were joined
        if not repeats_header:
            cells, problem = _named_cells(record, names, width)
            yield Row(record.line, cells, problem, _saved_cells(record, columns), delimiter)


def allow_long_cells() -> None:
    csv.field_size_limit(LARGEST_COUNT)  # Our own limit is on the whole row.


def _from_header(
    lines: Iterator[Line], name: str, column: str, notice: Callable[[str], None], tabs: bool
) -> tuple[Iterator[Line], str]:
    """Return the lines from the header on, and their delimiter."""
    delimiters = "\t" + _DELIMITERS if tabs else _DELIMITERS
    seen: list[Line] = []
    for line in lines:
        if not seen and _is_empty(line):
            continue
        declared = None if seen else _DECLARATION.fullmatch(line.text)
        if declared:
            delimiters = declared[1]
            continue
        delimiter = _delimiter_of_header(line.text, delimiters, column)
        if delimiter and _is_a_title(seen, len(_split(line.text, delimiter)), delimiter):
            for title in itertools.filterfalse(_is_empty, seen):
                text = title.text.strip(_DELIMITERS + " \n")
                notice(f"Line {title.number} of {name}, {text!r:.60}, is above the header and is not used.")
            return itertools.chain([line], lines), delimiter
        seen.append(line)
        if len(seen) == _LINES_SEARCHED or len(line.text) > _LONGEST_HEADER:
            break
    first_row = _QUOTED.sub("", "".join(line.text for line in seen)).partition("\n")[0]
    commonest = max(delimiters, key=first_row.count)
    if commonest in first_row:
        return itertools.chain(seen, lines), commonest
    if header := _header_below_a_title(seen, delimiters):
        raise _missing_column(header, name, column)
    return itertools.chain(seen, lines), _NO_DELIMITER


def _header_below_a_title(lines: list[Line], delimiters: str) -> list[str]:
    """Return the headings, if one line is followed by an empty one and then by cells."""
    if len(lines) < 3 or not _is_empty(lines[1]) or '"' in lines[0].text:
        return []
    text = lines[2].text
    delimiter = max(delimiters, key=text.count)
    headings = _filled(_split(text[:_LONGEST_HEADER], delimiter))
    return headings if len(headings) > 1 and f"{delimiter} " not in text else []


def _delimiter_of_header(line: str, delimiters: str, column: str) -> str | None:
    """Return the delimiter with which one of this line's cells is `column`, if there is one."""
    if len(line) > _LONGEST_HEADER:
        return None
    for delimiter in _NO_DELIMITER + delimiters:
        if column in map(_folded, _split(line, delimiter)):
            return delimiter
    return None


def _is_a_title(lines: list[Line], header_width: int, delimiter: str) -> bool:
    """Whether these lines are a title: set off by an empty line, or narrower than the table."""
    if sum(line.text.count('"') for line in lines) % 2:  # They end inside a cell.
        return False
    if not lines or _is_empty(lines[-1]):
        return True
    return all(len(_filled(_split(line.text, delimiter))) < header_width for line in lines)


def _records(lines: Iterator[Line], name: str, delimiter: str) -> Iterator[_Record]:
    feed = _Feed(lines, name)
    reader = csv.reader(feed, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True)
    while True:
        feed.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            remedy = "close it, or put the whole cell in quotes and double those inside it"
            problem = SpecdecError("a quote that opens a cell is not closed at the cell's end", remedy)
            if feed.last_line > feed.first_line:  # There is no telling where the next row starts.
                raise _stopped(name, feed.first_line, problem) from None
            yield _Record(feed.first_line, [], problem, ["".join(feed.texts).rstrip("\n")])
        else:
            yield _Record(feed.first_line, cells, feed.problem, _with_blanks(cells, feed.texts, delimiter))


def _with_blanks(cells: list[str], texts: list[str], delimiter: str) -> list[str]:
    """Give the cells back their leading blanks, which the reader skips in order to find a quote."""
    exact = next(csv.reader(texts, delimiter=delimiter), [])
    if len(exact) != len(cells):
        return cells
    return [whole if whole.lstrip(" ") == cell else cell for whole, cell in zip(exact, cells)]


class _Feed:
    """Gives lines to the CSV reader, and keeps track of those that make up the current row."""

    def __init__(self, lines: Iterator[Line], name: str) -> None:
        self._lines = lines
        self._name = name
        self.start_row()

    def start_row(self) -> None:
        self.first_line = 0
        self.last_line = 0
        self.problem: SpecdecError | None = None
        self.texts: list[str] = []
        self._size = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.first_line = self.first_line or line.number
            self.last_line = line.number
            self.problem = self.problem or line.problem
            self._size += len(line.text)
            if self._size > MAX_INPUT_BYTES:
                cause = f"the row is longer than the limit of {MAX_INPUT_BYTES >> 20} MiB"
                problem = SpecdecError(cause, "shorten it", "close a quote that is left open")
                raise _stopped(self._name, self.first_line, problem)
            self.texts.append(line.text)
            yield line.text


def _column_names(header: list[str], name: str, column: str) -> dict[int, str]:
    """Return the name of each column that has one, by its index. No two are the same."""
    names = {}
    taken = set()
    for index, cell in enumerate(header):
        heading = _folded(cell) if _folded(cell) in (column, ID) else cell.strip()
        if heading in taken and heading in (column, ID):
            raise SpecdecError(f"{name} has more than one column named {heading!r}", "rename all but one")
        if heading:
            names[index] = f"{heading} (column {index + 1})" if heading in taken else heading
            taken.add(heading)
    return names


def _columns(headings: list[str]) -> list[Column]:
    seen: Counter[str] = Counter()
    columns = []
    for heading in headings:
        columns.append(Column(heading, seen[heading]))
        seen[heading] += 1
    return columns


def _saved_cells(record: _Record, columns: list[Column]) -> dict[Column, str]:
    saved = dict.fromkeys(columns, "") | dict(zip(columns, record.saved))
    for index in range(len(columns), len(record.saved)):
        if record.saved[index].strip():
            saved[Column(_unnamed(index))] = record.saved[index]
    return saved


def _unnamed(index: int) -> str:
    return f"column {index + 1}"


def _only_column(header: list[str], name: str, column: str) -> int:
    headings = _filled(header)
    if len(headings) > 1:
        raise _missing_column(headings, name, column)
    return header.index(headings[0])


def _missing_column(headings: list[str], name: str, column: str) -> SpecdecError:
    listed = ", ".join(f"{heading.strip()!r:.60}" for heading in headings)
    cause = f"{name} has no column named {column!r}: its columns are {listed:.1000}"
    return SpecdecError(cause, f"name one {column!r} in the header", OTHER_FIELD)


def _named_cells(
    record: _Record, names: dict[int, str], width: int
) -> tuple[dict[str, str], SpecdecError | None]:
    cells = dict.fromkeys(names.values(), "")
    problem = record.problem
    for index, cell in enumerate(record.cells):
        if not cell.strip():
            continue
        if index >= width and not problem:
            problem = SpecdecError(
                f"column {index + 1} holds {cell!r:.40}, but the header has no such column",
                "name the column",
                "put quotes around a cell that holds the delimiter",
            )
        # Blanks around one line are padding, as in a list of prompts. Several lines may be indented code.
        cells[names.get(index, _unnamed(index))] = cell if "\n" in cell else cell.strip()
    return cells, problem


def _stopped(name: str, line: int, problem: SpecdecError) -> SpecdecError:
    return located(problem, f"{name} cannot be read from line {line} on")


def _is_a_sentence(text: str) -> bool:
    return len(text.split()) > _WORDS_IN_A_NAME or text.endswith(tuple(".?!\u3002\uff1f\uff01"))


def _is_empty(line: Line) -> bool:
    return not line.text.strip(_DELIMITERS + '" \n')


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _folded(heading: str) -> str:
    return heading.strip().casefold()
