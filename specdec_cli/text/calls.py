"""Tool calls as a model writes them. The format is learnt from its template, and must have JSON arguments."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .messages import TAG, Message

NAME, CALL_ID = "nvxn", "Ivxi01234"  # Mistral's templates take only ids of nine letters and digits
ID_PATTERN = "[a-zA-Z0-9]{9}"
ARGUMENTS = {"kvxk": "Vvxv"}
_DESCRIBED = re.compile(r'(<\w+>\s*)\{"name": [^,{}]+, "(\w+)": [^{}]+\}(\s*</\w+>)')


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening`, a name, `middle` and arguments; `between` and the same again; and `closing`.

    Each part may hold `CALL_ID` in the place of an id.
    """

    opening: str
    middle: str
    between: str | None  # None if the model makes one call at a time
    closing: str
    in_content: bool = False  # the template only describes calls, so past ones are written as text

    @property
    def is_tagged(self) -> bool:
        """If not, a call can only be the whole answer."""
        return bool(TAG.match(self.opening))

    @property
    def has_ids(self) -> bool:
        return any(CALL_ID in part for part in (self.opening, self.middle, self.between or "", self.closing))

    @property
    def trigger(self) -> str:
        """The start of `opening` that shows a call to have begun."""
        found = TAG.match(self.opening) or re.match(r"\W*\w*", self.opening)
        return found[0] if found else self.opening

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        parts = (
            each["name"] + self.middle + json.dumps(each["arguments"], ensure_ascii=False)
            for each in functions
        )
        return self.opening + (self.between or "").join(parts) + self.closing

    def parse(self, text: str, names: Sequence[str]) -> list[tuple[str, str]]:
        """The name and the arguments of each call in this text, which may end within the last."""
        calls, position, before = [], 0, self.opening
        name = "|".join(map(re.escape, names))
        while head := re.compile(f"{_pattern(before)}({name}){_pattern(self.middle)}").match(text, position):
            try:
                position = json.JSONDecoder().raw_decode(text, head.end())[1]
            except ValueError, RecursionError:
                position = len(text)
            calls.append((head[1], text[head.end() : position]))
            before = self.between or self.closing
        return calls


def sample_calls(count: int) -> Message:
    function = {"name": NAME, "arguments": ARGUMENTS}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": CALL_ID, "type": "function", "function": function}] * count,
    }


def learn_call_format(offer: str, one: str, two: str, before_end: Callable[[str], str]) -> CallFormat | None:
    """From a prompt that offers a tool, and replies with `sample_calls`, up to the end of generation."""
    parts = f"{re.escape(NAME)}|{re.escape(json.dumps(ARGUMENTS))}"
    if re.findall(parts, one) == [NAME, json.dumps(ARGUMENTS)]:
        opening, middle, closing = re.split(parts, one)
        pieces = re.split(parts, two)
        between = pieces[2] if pieces[1::2] == [middle, middle] else None
        between = between if between and before_end(between) == between else None
        usable = opening.strip() and middle and before_end(opening + middle) == opening + middle
        return CallFormat(opening.lstrip(), middle, between, before_end(closing).rstrip()) if usable else None
    if NAME not in one and (described := _DESCRIBED.search(offer)):
        opening, closing = described[1] + '{"name": "', "}" + described[3]
        return CallFormat(
            opening, f'", "{described[2]}": ', f"{closing}\n{opening}", closing, in_content=True
        )
    return None


def _pattern(part: str) -> str:
    return re.escape(part).replace(CALL_ID, ID_PATTERN)
