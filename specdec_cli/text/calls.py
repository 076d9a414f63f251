"""Tool calls as a model writes them. The format is learnt from its template, and must have JSON arguments."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .messages import TAG
from .probes import ARGUMENTS, CALL_ID, TOOL_NAME

ID_PATTERN = "[a-zA-Z0-9]{9}"  # Every template that writes the ids of calls takes these.
# This finds an instruction such as: <tool_call>{"name": <name>, "arguments": <object>}</tool_call>
_DESCRIPTION = re.compile(
    r'(?P<open_tag><\w+>\s*)\{"name": [^,{}]+, "(?P<arguments_key>\w+)": [^{}]+\}(?P<close_tag>\s*</\w+>)'
)


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class CallFormat:
    """The fixed text around a model's calls. It writes two of them like this:

        opening NAME middle ARGUMENTS between NAME middle ARGUMENTS closing

    Each part may hold `CALL_ID` in the place of an id.
    """

    opening: str
    middle: str
    between: str | None  # None if the model makes one call at a time
    closing: str
    in_content: bool = False  # The template only describes calls, so past ones are written as text.

    @property
    def is_tagged(self) -> bool:
        """Whether a call opens with a tag. One that does not can only be the whole answer."""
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
        """Return past calls as the model would have written them."""
        texts = []
        for call in calls:
            function = call["function"]
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            texts.append(function["name"] + self.middle + arguments)
        return self.opening + (self.between or "").join(texts) + self.closing

    def parse(self, text: str, names: Sequence[str]) -> list[tuple[str, str]]:
        """Return the name and the arguments of each call in this text, which may end within the last."""
        any_name = "|".join(map(re.escape, names))
        calls: list[tuple[str, str]] = []
        position = 0
        before_name = self.opening
        while True:
            call_start = re.compile(f"{_pattern(before_name)}({any_name}){_pattern(self.middle)}")
            found = call_start.match(text, position)
            if not found:
                return calls
            try:
                _, position = json.JSONDecoder().raw_decode(text, found.end())
            except ValueError, RecursionError:
                position = len(text)
            calls.append((found[1], text[found.end() : position]))
            before_name = self.between or self.closing


def format_from_samples(one_call: str, two_calls: str, cut_at_end: Callable[[str], str]) -> CallFormat | None:
    """Learn the format from how a template writes a reply with one probe call, and a reply with two.

    `cut_at_end` cuts a text at the first token that ends a reply. A model cannot write past such a token.
    """
    arguments = json.dumps(ARGUMENTS)
    name_or_arguments = re.compile(f"{re.escape(TOOL_NAME)}|{re.escape(arguments)}")
    if name_or_arguments.findall(one_call) != [TOOL_NAME, arguments]:
        return None
    opening, middle, closing = name_or_arguments.split(one_call)
    if not opening.strip() or not middle or cut_at_end(opening + middle) != opening + middle:
        return None
    pieces = name_or_arguments.split(two_calls)  # opening, middle, between, middle and closing
    between = None
    if pieces[1::2] == [middle, middle] and pieces[2] and cut_at_end(pieces[2]) == pieces[2]:
        between = pieces[2]
    return CallFormat(opening.lstrip(), middle, between, cut_at_end(closing).rstrip())


def format_from_description(prompt: str) -> CallFormat | None:
    """Learn the format from a prompt that offers a tool and tells the model how to call it."""
    description = _DESCRIPTION.search(prompt)
    if not description:
        return None
    opening = description["open_tag"] + '{"name": "'
    middle = f'", "{description["arguments_key"]}": '
    closing = "}" + description["close_tag"]
    return CallFormat(opening, middle, f"{closing}\n{opening}", closing, in_content=True)


def _pattern(part: str) -> str:
    return re.escape(part).replace(CALL_ID, ID_PATTERN)
