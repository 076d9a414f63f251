"""The prompts that a benchmark or a verification runs on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..api.request import Request
from ..api.session import Session
from ..base.errors import SpecdecError
from ..base.limits import MAX_INPUT_BYTES
from ..base.reporting import SILENT
from ..text.messages import Message, text_of
from ..text.prompt_list import listed, read_entries
from ..text.reading import located

SUITE = Path(__file__).with_name("suite.jsonl")
_GROUP = "group"
_UNGROUPED = "prompts"


class Case(NamedTuple):
    group: str
    prompt: str | Sequence[Message]
    place: str  # The prompt's file and line.

    @property
    def characters(self) -> int:
        return sum(len(text_of(message)) for message in Request(self.prompt).messages)


def read_cases(*paths: Path, notice: Callable[[str], None] = SILENT.notice) -> list[Case]:
    """Read lists of prompts. `notice` is told of whatever the files hold that is not used."""
    return [case for path in paths for case in _read(path, notice)]


def check_cases(cases: list[Case], session: Session, request: Request) -> None:
    """Find a prompt that cannot run before minutes go into the others."""
    for case in cases:
        try:
            session.encode(replace(request, prompt=case.prompt))
        except SpecdecError as error:
            raise located(error, case.place) from None


def _read(path: Path, notice: Callable[[str], None]) -> list[Case]:
    cases = []
    size = 0
    unused: set[str] = set()
    with path.open("rb") as file:
        for entry in read_entries(file, str(path), notice):
            place = f"{path}, {entry.place}"
            if isinstance(entry.prompt, SpecdecError):
                raise located(entry.prompt, place)
            group = entry.fields.get(_GROUP)
            cases.append(Case(_UNGROUPED if group in (None, "") else str(group), entry.prompt, place))
            unused |= entry.fields.keys() - {_GROUP}
            size += cases[-1].characters
            if size > MAX_INPUT_BYTES:
                cause = f"{path} is longer than the limit of {MAX_INPUT_BYTES >> 20} MiB"
                raise SpecdecError(cause, "pass a part")
    if not cases:
        raise SpecdecError(f"{path} holds no prompts")
    if unused:
        notice(f"Only the prompts of {path} and their groups are used, not {listed(sorted(unused))}.")
    return cases
