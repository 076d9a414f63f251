"""The prompts that a benchmark or a verification runs on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..api.request import Request
from ..api.session import Session
from ..base.errors import SpecdecError
from ..base.limits import MAX_INPUT_BYTES
from ..text.messages import Message, text_of
from ..text.prompt_list import read_entries

SUITE = Path(__file__).with_name("suite.jsonl")
_UNGROUPED = "prompts"


class Case(NamedTuple):
    group: str
    prompt: str | Sequence[Message]
    place: str  # its file and line

    @property
    def characters(self) -> int:
        return sum(len(text_of(message)) for message in Request(self.prompt).messages)


def read_cases(*paths: Path) -> list[Case]:
    return [case for path in paths for case in _read(path)]


def check_cases(cases: list[Case], session: Session, request: Request) -> None:
    """Find a prompt that cannot run before minutes go into the others."""
    for case in cases:
        try:
            session.encode(replace(request, prompt=case.prompt))
        except SpecdecError as error:
            raise SpecdecError(f"{case.place}: {error}") from None


def _read(path: Path) -> list[Case]:
    cases, size = [], 0
    with path.open("rb") as file:
        for line, prompt, fields in read_entries(file, str(path)):
            if isinstance(prompt, SpecdecError):
                raise SpecdecError(f"{path}, line {line}: {prompt}")
            group = fields.get("group")
            cases.append(
                Case(_UNGROUPED if group in (None, "") else str(group), prompt, f"{path}, line {line}")
            )
            if (size := size + cases[-1].characters) > MAX_INPUT_BYTES:
                raise SpecdecError(
                    f"{path} is longer than the limit of {MAX_INPUT_BYTES >> 20} MiB; pass a part"
                )
    if not cases:
        raise SpecdecError(f"{path} holds no prompts")
    return cases
