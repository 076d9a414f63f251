"""Lists of prompts: JSON Lines with `prompt` or `messages`, or plain text with a prompt a line."""

import json
import re
from collections.abc import Iterator, Sequence
from io import BufferedReader
from typing import Any, NamedTuple

from ..base.errors import SpecdecError
from .messages import Message, checked_messages
from .reading import read_lines

_JSON_NAME = re.compile(r"(?i).*\.(jsonl?|ndjson)")
_JSON_START = re.compile(r'\{\s*"')


class Entry(NamedTuple):
    line: int
    prompt: str | Sequence[Message] | SpecdecError
    fields: dict[str, Any]  # of its JSON object


def read_entries(stream: BufferedReader, name: str) -> Iterator[Entry]:
    """One for each line that is not blank, as it arrives. The name or first line tells if all are JSON."""
    all_json = True if _JSON_NAME.fullmatch(name) else None
    for number, line in enumerate(read_lines(stream, name), 1):
        if isinstance(line, SpecdecError):
            yield Entry(number, line, {})
        elif text := line.strip():
            looks_like_json = bool(_JSON_START.match(text))
            all_json = looks_like_json if all_json is None else all_json
            entry = _parsed(number, text) if all_json or looks_like_json else None
            if entry and (all_json or entry.fields.keys() & {"prompt", "messages"}):
                yield entry
            else:
                yield Entry(number, text, {})


def _parsed(number: int, text: str) -> Entry:
    try:
        record = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError) as error:
        return Entry(
            number, SpecdecError(f"not JSON ({getattr(error, 'msg', error)}); write one object a line"), {}
        )
    fields = record if isinstance(record, dict) else {}
    try:
        return Entry(number, _prompt_of(fields), fields)
    except SpecdecError as error:
        return Entry(number, error, fields)


def _prompt_of(fields: dict[str, Any]) -> str | Sequence[Message]:
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if prompt is None and messages and isinstance(messages, list):
        return checked_messages(messages)
    if messages is None and isinstance(prompt, str) and prompt.strip():
        return prompt
    raise SpecdecError(
        'expected an object whose "prompt" is a non-empty string, or with a list of "messages" instead'
    )
