"""Lists of prompts: JSON Lines with `prompt` and an optional `group`, or plain text with a prompt a line."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..api.request import Request
from ..api.session import Session
from ..base.errors import SpecdecError
from ..text.reading import read_file

SUITE = Path(__file__).with_name("suite.jsonl")
_UNGROUPED = "prompts"


class Case(NamedTuple):
    group: str
    prompt: str
    place: str  # its file and line


def read_cases(*paths: Path) -> list[Case]:
    return [case for path in paths for case in _read(path)]


def _read(path: Path) -> list[Case]:
    numbered = enumerate(map(str.strip, read_file(path).split("\n")), 1)
    lines = [(f"{path}, line {number}", line) for number, line in numbered if line]
    if not lines:
        raise SpecdecError(f"{path} holds no prompts")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\{ *"', lines[0][1])
    return [_parse(line, place) if is_json else Case(_UNGROUPED, line, place) for place, line in lines]


def check_cases(cases: list[Case], session: Session, request: Request) -> None:
    """Find a prompt that cannot run before minutes go into the others."""
    for case in cases:
        try:
            session.encode(replace(request, prompt=case.prompt))
        except SpecdecError as error:
            raise SpecdecError(f"{case.place}: {error}") from None


def _parse(line: str, place: str) -> Case:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise SpecdecError(
            f"{place}: not JSON ({getattr(error, 'msg', error)}); write one object a line"
        ) from None
    prompt = record.get("prompt") if isinstance(record, dict) else None
    if not isinstance(prompt, str) or not prompt.strip():
        raise SpecdecError(f'{place}: expected an object whose "prompt" is a non-empty string')
    group = record.get("group")
    return Case(_UNGROUPED if group in (None, "") else str(group), prompt, place)
