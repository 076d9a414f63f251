"""Lists of prompts: plain text with a prompt a line, a table, JSON Lines, or a JSON array."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import BufferedReader
from pathlib import PurePath
from typing import Any, NamedTuple

from ..base.errors import SpecdecError
from ..base.json_text import from_json, json_values
from ..base.limits import MAX_INPUT_BYTES
from .messages import Message, checked_messages
from .reading import Line, located, read_lines
from .table import ID, read_rows, starts_a_table

_PROMPT = "prompt"
_MESSAGES = "messages"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_OBJECT_START = re.compile(r'\{\s*"')
_DOCUMENT_START = re.compile(r'\[\s*\{?$|\{$|\[\s*\{.*"(prompt|messages)"\s*:')
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, .ods and .numbers; .xls
_MOST_NAMES = 20  # in one message


class Entry(NamedTuple):
    line: int
    prompt: str | Sequence[Message] | SpecdecError
    fields: dict[str, Any]  # its other keys or columns
    item: int | None = None  # its position in a JSON array

    @property
    def id(self) -> Any:
        return self.fields.get(ID, self.item or self.line)

    @property
    def place(self) -> str:
        return f"line {self.line}, item {self.item}" if self.item else f"line {self.line}"


def read_entries(stream: BufferedReader, name: str, notice: Callable[[str], None]) -> Iterator[Entry]:
    """Yield an entry for each prompt, as it arrives. The name and the first line tell the format.

    `notice` is told of any text in a table that is neither a prompt nor a field.
    """
    if stream.peek(4).startswith(_WORKBOOK_STARTS):
        raise SpecdecError(f"{name} is a workbook or an archive, not text", "save the sheet as CSV in UTF-8")
    rest = read_lines(stream, name)
    first = next((line for line in rest if line.problem or line.text.strip()), None)
    if not first:
        return
    lines = itertools.chain([first], rest)
    start = first.text.strip()
    suffix = PurePath(name).suffix.lower()
    if _DOCUMENT_START.match(start) or (suffix == ".json" and start.startswith("[")):
        yield from _document_entries(lines, name, first.number)
    elif suffix in _JSON_SUFFIXES or _OBJECT_START.match(start):
        yield from _line_entries(lines, all_json=True)
    elif suffix in _TABLE_SUFFIXES or starts_a_table(first.text, _PROMPT):
        for line, cells, problem in read_rows(lines, name, _PROMPT, notice, tabs=suffix in (".tsv", ".tab")):
            prompt = cells.pop(_PROMPT) or SpecdecError("the cell for the prompt is empty")
            if cells.get(ID) == "":
                del cells[ID]
            yield Entry(line, problem or prompt, cells)
    else:
        yield from _line_entries(lines, all_json=False)


def listed(names: Iterable[str]) -> str:
    """Return the names of keys or columns as a short list for an error message."""
    quoted = [f"{name!r:.60}" for name in names]
    more = f" and {len(quoted) - _MOST_NAMES:,} more" if len(quoted) > _MOST_NAMES else ""
    return ", ".join(quoted[:_MOST_NAMES]) + more


def _line_entries(lines: Iterator[Line], all_json: bool) -> Iterator[Entry]:
    for number, text, problem in lines:
        if problem:
            yield Entry(number, problem, {})
        elif text.strip():
            read_line = _json_line if all_json else _text_line
            yield read_line(number, text.strip())


def _json_line(number: int, text: str) -> Entry:
    try:
        return _entry(number, from_json(text))
    except json.JSONDecodeError as error:
        return Entry(number, SpecdecError(f"not JSON ({error.msg})", "write one object a line"), {})
    except SpecdecError as error:
        return Entry(number, error, {})


def _text_line(number: int, text: str) -> Entry:
    """Read a line of a plain list. A JSON object there is itself the prompt, unless it holds one."""
    try:
        keys = from_json(text).keys() if _OBJECT_START.match(text) else ()
    except json.JSONDecodeError, SpecdecError:
        keys = ()
    return _json_line(number, text) if _PROMPT in keys or _MESSAGES in keys else Entry(number, text, {})


def _document_entries(lines: Iterator[Line], name: str, first_line: int) -> Iterator[Entry]:
    """Read an array, or objects that each take several lines. Only this format is read whole."""
    texts = ["\n" * (first_line - 1)]
    size = 0
    for number, text, problem in lines:
        size += len(text)
        if size > MAX_INPUT_BYTES:
            raise SpecdecError(
                f"{name} is longer than the limit of {MAX_INPUT_BYTES >> 20} MiB for a JSON document",
                "write one object a line, which has no such limit",
            )
        if problem:
            raise located(problem, f"{name}, line {number}")
        texts.append(text)
    try:
        values = list(json_values("".join(texts)))
    except json.JSONDecodeError as error:
        raise SpecdecError(f"{name}, line {error.lineno}: not JSON ({error.msg})") from None
    except SpecdecError as error:
        raise located(error, name) from None
    for number, value in values:
        if not isinstance(value, list):
            yield _entry(number, value)
            continue
        for position, item in enumerate(value, 1):
            entry = _entry(number, {_PROMPT: item} if isinstance(item, str) else item)
            yield entry._replace(item=position)


def _entry(number: int, value: object) -> Entry:
    members = value if isinstance(value, dict) else {}
    fields = {key: members[key] for key in members if key not in (_PROMPT, _MESSAGES)}
    try:
        return Entry(number, _prompt_of(members), fields)
    except SpecdecError as error:
        return Entry(number, error, fields)


def _prompt_of(members: dict[str, Any]) -> str | Sequence[Message]:
    prompt = members.get(_PROMPT)
    messages = members.get(_MESSAGES)
    if prompt is None and messages and isinstance(messages, list):
        return checked_messages(messages)
    if messages is None and isinstance(prompt, str) and prompt.strip():
        return prompt
    found = f" (its keys are {listed(members)})" if members else ""
    raise SpecdecError(
        'expected an object whose "prompt" is a non-empty string, '
        f'or with a list of "messages" instead{found}'
    )
