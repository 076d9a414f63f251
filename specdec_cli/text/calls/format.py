"""The description of how one model writes its calls."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..messages import TAG, split_at
from ..probes import CALL_ID, INDEX, KEY, TOOL_NAME
from .variants import TYPES, type_of

ID_PATTERN = "[a-zA-Z0-9]{9}"  # Every template that writes the ids of calls takes these.
# The model may write anything that fits the pattern in the place of one of these words.
BLANKS = {CALL_ID: ID_PATTERN, INDEX: "[0-9]{1,4}", KEY: "[A-Za-z0-9_.$-]+"}


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON text


class Spelling(NamedTuple):
    """The text around a value of some types. `after` may repeat the value's `KEY`."""

    types: tuple[str, ...]
    before: str = ""
    after: str = ""
    is_raw: bool = False  # The value is a string that is written as it is. Any other is written as JSON.

    @property
    def is_quoted(self) -> bool:
        """Whether only a quote ends the string. A string may hold one, so what follows it must decide."""
        return self.is_raw and self.after in ("'", '"')


class Nesting(NamedTuple):
    """How objects and arrays are written, if their members are written as arguments are and not as JSON."""

    object_opening: str = ""
    object_closing: str = ""
    array_opening: str = ""
    array_separator: str = ""
    array_closing: str = ""
    item_key: str = ""  # With one, each item of an array is written as a member that has this key.


@dataclass(frozen=True)
class Notation:
    """The arguments of a call are `empty`, or else they are written like this:

    first KEY assign VALUE next KEY assign VALUE last
    """

    first: str
    assign: str
    next: str
    last: str
    empty: str
    spellings: tuple[Spelling, ...] = (Spelling(TYPES),)
    has_python_words: bool = False  # True, False and None
    nesting: Nesting | None = None

    @property
    def is_json(self) -> bool:
        return self in JSON_NOTATIONS

    @property
    def item_start(self) -> str:
        """The text before each item of an array, under a `nesting`."""
        return (
            self.next + self.nesting.item_key + self.assign if self.nesting and self.nesting.item_key else ""
        )

    def written(self, arguments: Mapping[str, Any]) -> str:
        if self.is_json:
            return json.dumps(arguments, ensure_ascii=False)
        members = []
        for key, value in arguments.items():
            spelling = next(spelling for spelling in self.spellings if type_of(value) in spelling.types)
            text = value if spelling.is_raw else json.dumps(value, ensure_ascii=False)
            members.append(key + self.assign + spelling.before + text + spelling.after.replace(KEY, key))
        return self.first + self.next.join(members) + self.last if members else self.empty


JSON = Notation('{"', '": ', ', "', "}", "{}")
JSON_NOTATIONS = (JSON, Notation('{"', '":', ',"', "}", "{}"))


class Heading(NamedTuple):
    """The text before and after the name of a reply's first call. `middle` may repeat the `TOOL_NAME`."""

    opening: str
    middle: str

    def naming(self, name: str) -> str:
        return self.opening + name + self.middle.replace(TOOL_NAME, name)


class CallStarts(NamedTuple):
    """The texts by which one can tell that the calls have begun."""

    at_start: tuple[str, ...] = ()  # They count only where an answer could begin.
    within: tuple[str, ...] = ()  # They count anywhere in an answer.


@dataclass(frozen=True)
class CallFormat:
    """The fixed text around a model's calls. It writes two of them like this:

        opening NAME middle ARGUMENTS between NAME middle ARGUMENTS closing

    Each part may hold the words of `BLANKS`.
    """

    opening: str
    middle: str
    between: str | None  # None if the model makes one call at a time
    closing: str
    triggers: tuple[str, ...]  # the start of an opening that shows a call to have begun
    notation: Notation = JSON
    in_content: bool = False  # The template writes no past calls, so they are given to it as text.
    replaces_header: bool = False  # Calls are no part of an answer, and stand where its header would.
    other_headings: tuple[Heading, ...] = ()  # The model also uses these, though its template does not.
    other_headers: tuple[str, ...] = ()  # It may use these for an answer that comes before calls.

    @property
    def is_tagged(self) -> bool:
        """Whether a call opens with a tag. One that does not can only be the whole answer."""
        return self.opening.startswith("<") or bool(TAG.search(self.opening))

    @property
    def has_ids(self) -> bool:
        return CALL_ID in self.fixed_text

    @property
    def headings(self) -> tuple[Heading, ...]:
        return (Heading(self.opening, self.middle), *self.other_headings)

    @property
    def fixed_text(self) -> str:
        """All the parts in one text, in which to look for a token's spelling."""
        notation = self.notation
        parts = [self.between or "", self.closing, notation.first, notation.assign, notation.next]
        parts += [notation.last, notation.empty, *(heading.naming(" ") for heading in self.headings)]
        parts += [f"{spelling.before} {spelling.after}" for spelling in notation.spellings]
        return " ".join(parts)

    def starts(self, names: Iterable[str], has_messages: bool) -> CallStarts:
        """`has_messages` says that a reply may be several messages, of which a call is one."""
        within = self.triggers if self.is_tagged and not has_messages else ()
        if not self.replaces_header:
            return CallStarts(self.triggers, within)
        # Such a call may begin as a header does, and differ only in the name.
        texts = [until_blank(heading.naming(name)).lstrip() for name in names for heading in self.headings]
        return CallStarts(tuple(dict.fromkeys(texts)), within)

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Return past calls as the model would have written them."""
        text = ""
        for index, call in enumerate(calls):
            function = call["function"]
            heading = Heading((self.between or "") if index else self.opening, self.middle)
            text += heading.naming(function["name"]).replace(INDEX, str(index))
            text += self.notation.written(function["arguments"])
        return text + self.closing

    def exits(self, start: str, names: Iterable[str]) -> dict[str, str | None]:
        """Return each text that can end a call, with the name of the call that it begins, if any.

        `start` is the end of the arguments, with which each of them begins.
        """
        exits: dict[str, str | None] = {start + self.closing: None}
        if self.between:
            exits |= {Heading(start + self.between, self.middle).naming(name): name for name in names}
        return exits


def until_blank(text: str) -> str:
    """Return the part of a fixed text that is always the same."""
    return split_at(text, BLANKS)[0]


def as_pattern(text: str) -> str:
    return "".join(BLANKS.get(part) or re.escape(part) for part in split_at(text, BLANKS))
