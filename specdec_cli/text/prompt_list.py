"""Lists of prompts: plain text with a prompt a line, a table, JSON Lines, or a JSON array."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from io import BufferedReader
from pathlib import PurePath
from types import MappingProxyType
from typing import Any, NamedTuple

from ..base.errors import SpecdecError
from ..base.json_text import from_json, json_values
from ..base.limits import MAX_INPUT_BYTES
from .messages import Message, checked_messages
from .reading import Line, located, read_lines
from .table import ID, OTHER_FIELD, Column, Row, read_rows, starts_a_table

CUSTOM_ID = "custom_id"
_CALL_KEYS = (CUSTOM_ID, "method", "url", "body")  # of a line for OpenAI's Batch API
_PROMPT = "prompt"
_MESSAGES = "messages"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_OBJECT_START = re.compile(r'\{\s*"')
_DOCUMENT_START = re.compile(r'\[\s*\{?$|\{$|\[\s*\{.*"(prompt|messages|body)"\s*:')
_ARRAY_OF_OBJECTS = re.compile(r'\[\s*\{\s*"')
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, .ods and .numbers; .xls
_MOST_NAMES = 20  # in one message
_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class Entry(NamedTuple):
    line: int
    prompt: str | Sequence[Message] | SpecdecError
    fields: dict[str, Any]  # its other keys or columns
    item: int | None = None  # its position in a JSON array
    saved: Mapping[Column, Any] = _NOTHING  # all its keys or columns, exactly as the input has them
    delimiter: str = ""  # that of its table, if it is a row
    is_object: bool = False  # whether it is JSON
    call: Mapping[str, Any] = _NOTHING  # the whole line, if it is one for OpenAI's Batch API

    @property
    def id(self) -> Any:
        return self.fields.get(ID, self.call.get(CUSTOM_ID, self.item or self.line))

    @property
    def place(self) -> str:
        return f"line {self.line}, item {self.item}" if self.item else f"line {self.line}"


def read_entries(
    stream: BufferedReader, name: str, notice: Callable[[str], None], field: str | None = None
) -> Iterator[Entry]:
    """Yield an entry for each prompt, as it arrives. The name and the first line tell the format.

    `notice` is told of any text in a table that is neither a prompt nor a field. `field` names the key or
    column of the prompts, and then the input cannot be a plain list.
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
    is_array = (suffix == ".json" and start.startswith("[")) or (field and _ARRAY_OF_OBJECTS.match(start))
    if is_array or _DOCUMENT_START.match(start):
        yield from _document_entries(lines, name, first.number, field)
    elif suffix in _JSON_SUFFIXES or _OBJECT_START.match(start):
        yield from _line_entries(lines, partial(_json_line, field=field))
    elif field or suffix in _TABLE_SUFFIXES or starts_a_table(first.text, _PROMPT):
        column = (field or _PROMPT).strip().casefold()
        for row in read_rows(
            lines, name, column, notice, suffix in (".tsv", ".tab"), is_required=bool(field)
        ):
            yield _row_entry(row, column)
    else:
        yield from _line_entries(lines, _text_line)


def listed(names: Iterable[str]) -> str:
    """Return the names of keys or columns as a short list for an error message."""
    quoted = [f"{name!r:.60}" for name in names]
    more = f" and {len(quoted) - _MOST_NAMES:,} more" if len(quoted) > _MOST_NAMES else ""
    return ", ".join(quoted[:_MOST_NAMES]) + more


def _row_entry(row: Row, column: str) -> Entry:
    prompt = row.cells[column] or SpecdecError("the cell for the prompt is empty")
    fields = {name: cell for name, cell in row.cells.items() if name != column and (cell or name != ID)}
    return Entry(row.line, row.problem or prompt, fields, saved=row.saved, delimiter=row.delimiter)


def _line_entries(lines: Iterator[Line], read_line: Callable[[int, str], Entry]) -> Iterator[Entry]:
    for number, text, problem in lines:
        if problem:
            yield Entry(number, problem, {})
        elif text.strip():
            yield read_line(number, text.strip())


def _json_line(number: int, text: str, field: str | None = None) -> Entry:
    try:
        return _entry(number, from_json(text), field)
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
    if _PROMPT in keys or _MESSAGES in keys:
        return _json_line(number, text)
    return Entry(number, text, {}, saved={Column(_PROMPT): text})


def _document_entries(
    lines: Iterator[Line], name: str, first_line: int, field: str | None
) -> Iterator[Entry]:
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
            yield _entry(number, value, field)
            continue
        for position, item in enumerate(value, 1):
            entry = _entry(number, {_PROMPT: item} if isinstance(item, str) else item, field)
            yield entry._replace(item=position)


def _entry(number: int, value: object, field: str | None) -> Entry:
    members = value if isinstance(value, dict) else {}
    prompt: str | Sequence[Message] | SpecdecError
    call = {}
    used_keys: Sequence[str] = [field] if field else [_PROMPT, _MESSAGES]
    if not field and _is_a_call(members):
        call = members
        used_keys = _CALL_KEYS
        prompt = SpecdecError("it is a line for OpenAI's Batch API, which only `specdec batch` takes")
    else:
        try:
            prompt = _prompt_in_field(members, field) if field else _prompt_of(members)
        except SpecdecError as error:
            prompt = error
    fields = {key: members[key] for key in members if key not in used_keys}
    saved = {Column(key): members[key] for key in members}
    return Entry(number, prompt, fields, saved=saved, is_object=True, call=call)


def _is_a_call(members: dict[str, Any]) -> bool:
    has_envelope = CUSTOM_ID in members or "url" in members
    has_prompt = _PROMPT in members or _MESSAGES in members
    return has_envelope and not has_prompt and isinstance(members.get("body"), dict)


def _prompt_in_field(members: dict[str, Any], field: str) -> str | Sequence[Message]:
    value = members.get(field)
    if isinstance(value, str) and value.strip():
        return value
    if value and isinstance(value, list):
        return checked_messages(value)
    expected = f"expected an object whose {field!r:.60} is a non-empty string or a list of messages"
    raise SpecdecError(expected + _keys_of(members))


def _prompt_of(members: dict[str, Any]) -> str | Sequence[Message]:
    prompt = members.get(_PROMPT)
    messages = members.get(_MESSAGES)
    if prompt is None and messages and isinstance(messages, list):
        return checked_messages(messages)
    if messages is None and isinstance(prompt, str) and prompt.strip():
        return prompt
    has_other_keys_only = members and not members.keys() & {_PROMPT, _MESSAGES}
    raise SpecdecError(
        'expected an object whose "prompt" is a non-empty string, '
        f'or with a list of "messages" instead{_keys_of(members)}',
        *([OTHER_FIELD] if has_other_keys_only else []),
    )


def _keys_of(members: dict[str, Any]) -> str:
    return f" (its keys are {listed(members)})" if members else ""
