"""From a model's text to calls with JSON arguments, as the text comes.

Each character is read once, and the arguments only ever grow, so they can be streamed.
"""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..probes import KEY, TOOL_NAME
from .cursor import Cursor, Steps
from .format import CallFormat, Heading, Nesting, as_pattern, until_blank
from .variants import Json, Variants, item_schema, listed_keys, member_schema, type_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_IN_A_NAME = r"\w.:-"
_LONGEST_WORD = len("false")
_EMPTY_VALUES = {"null": "null", "array": "[]", "object": "{}"}


class CallReader:
    def __init__(self, call_format: CallFormat, schemas: Mapping[str, Variants]) -> None:
        """`schemas` has the parameters of each tool, by its name."""
        self.names: list[str] = []
        self.arguments: list[str] = []  # as JSON, for each of the names
        self._format = call_format
        self._notation = call_format.notation
        self._schemas = schemas
        self._cursor = Cursor()
        self._steps = self._read_calls()

    def feed(self, text: str, is_last: bool = False) -> None:
        self._cursor.unread += text
        self._cursor.has_ended = is_last
        next(self._steps, None)

    def _emit(self, text: str) -> None:
        self.arguments[-1] += text

    def _emit_in_string(self, text: str) -> None:
        self._emit(_as_json(text)[1:-1])

    def _read_calls(self) -> Steps[None]:
        call_format = self._format
        notation = self._notation
        yield from self._read_name(
            Heading(opening.lstrip(), middle) for opening, middle in call_format.headings
        )
        while True:
            if notation.is_json:
                yield from self._cursor.literal(self._emit)
            else:
                yield from self._read_listed_arguments()
            if not call_format.between:
                return
            yield from self._read_name([Heading(call_format.between, call_format.middle)])

    def _read_name(self, headings: Iterable[Heading]) -> Steps[None]:
        patterns = []
        for number, (opening, middle) in enumerate(headings, 1):
            # With nothing after it, a name is whole only once the next character is no part of one.
            after_name = as_pattern(middle).replace(TOOL_NAME, f"(?P=name{number})") or f"(?=[^{_IN_A_NAME}])"
            patterns.append(f"{as_pattern(opening)}(?P<name{number}>[{_IN_A_NAME}]+?){after_name}")
        found = yield from self._cursor.match(re.compile("|".join(patterns), re.ASCII))
        name = next(filter(None, found.groups()))
        while name not in self._schemas:  # Nothing more can be read.
            yield
        self.names.append(name)
        self.arguments.append("")

    def _read_listed_arguments(self) -> Steps[None]:
        notation = self._notation
        variants = self._variants([self._schemas[self.names[-1]].root])
        ends = [self._format.closing, *filter(None, [self._format.between])]
        endings = [until_blank(notation.last + end) for end in ends]
        without_any = [until_blank(notation.empty + end) for end in ends]
        has_members = yield from self._read_members(variants, without_any, endings)
        yield from self._cursor.expect(notation.last if has_members else notation.empty)

    def _read_members(self, variants: list[Json], without_any: list[str], endings: list[str]) -> Steps[bool]:
        """Read an object up to one of its endings, and return whether it had members."""
        notation = self._notation
        cursor = self._cursor
        objects = [variant for variant in variants if variant["type"] == "object"] or [{}]
        unused = dict.fromkeys(key for variant in objects for key in listed_keys(variant))
        has_members = False
        self._emit("{")
        while True:
            lead = notation.next if has_members else notation.first
            found = yield from cursor.peek([lead, *(endings if has_members else without_any)])
            if found is None:
                yield from cursor.expect(lead)  # The text was cut short here.
            if found != lead:
                self._emit("}")
                return has_members
            cursor.take(len(lead))
            key = yield from self._read_key(unused)
            unused.pop(key, None)
            self._emit(f"{', ' if has_members else ''}{_as_json(key)}: ")
            has_members = True
            schemas = [member_schema(variant, key) for variant in objects]
            yield from self._read_value(self._variants(schemas), key, self._followers(objects, unused))

    def _read_key(self, known: Iterable[str]) -> Steps[str]:
        assign = self._notation.assign
        found = yield from self._cursor.skip(*(key + assign for key in known))
        if found is not None:
            return found.removesuffix(assign)
        pieces: list[str] = []
        yield from self._cursor.until([assign], pieces.append)
        self._cursor.take(len(assign))
        return "".join(pieces)

    def _followers(self, objects: list[Json], unused: Collection[str]) -> list[str]:
        """Return the texts that show a quote to be the end of a string. The grammar has the same rule."""
        notation = self._notation
        is_open = any(member_schema(variant, None) is not False for variant in objects)
        if is_open or not any(spelling.is_quoted for spelling in notation.spellings):
            return [""]
        followers = [notation.next + key + notation.assign for key in unused]
        if any(all(key not in unused for key in variant.get("required", ())) for variant in objects):
            followers += map(until_blank, self._format.exits(notation.last, self._schemas))
        return followers

    def _read_value(self, variants: list[Json], key: str, followers: list[str]) -> Steps[None]:
        cursor = self._cursor
        spellings = self._notation.spellings
        before = yield from cursor.skip(*(spelling.before for spelling in spellings))
        fitting = [spelling for spelling in spellings if spelling.before == before] or spellings
        spelt_types = {name for spelling in fitting for name in spelling.types}
        types = (spelt_types & {variant["type"] for variant in variants}) or spelt_types
        raw = next((spelling for spelling in fitting if spelling.is_raw and "string" in types), None)
        after = (raw or fitting[-1]).after.replace(KEY, key)
        nesting = self._notation.nesting
        container = (yield from self._container_ahead(nesting, types, after)) if nesting else None
        if nesting and container == "object":
            yield from cursor.expect(nesting.object_opening)
            ending = [nesting.object_closing + after]
            yield from self._read_members(variants, ending, ending)
            yield from cursor.expect(nesting.object_closing)
        elif nesting and container == "array":
            yield from self._read_items(nesting, variants, after)
        elif raw:
            endings = [after + follower for follower in followers] if raw.is_quoted else [after]
            yield from self._read_raw(variants, types, endings)
        else:
            pieces: list[str] = []
            yield from cursor.literal(pieces.append)
            text = "".join(pieces)
            self._emit(_typed(text, types) or _as_json(text))
        yield from cursor.expect(after)

    def _container_ahead(self, nesting: Nesting, types: set[str], after: str) -> Steps[str | None]:
        notation = self._notation
        starts = {
            "object": nesting.object_opening + notation.first,
            "array": nesting.array_opening + notation.item_start,
        }
        kinds = {start: kind for kind, start in starts.items() if kind in types}
        found = yield from self._cursor.peek([after, *kinds])
        return kinds.get(found or "")

    def _read_items(self, nesting: Nesting, variants: list[Json], after: str) -> Steps[None]:
        cursor = self._cursor
        items = self._variants([item_schema(variant) for variant in variants if variant["type"] == "array"])
        ending = nesting.array_closing + after
        lead = self._notation.item_start
        separator = ""
        yield from cursor.expect(nesting.array_opening)
        self._emit("[")
        while (yield from cursor.peek([lead, ending])) != ending:
            yield from cursor.expect(lead)
            self._emit(separator)
            yield from self._read_value(items, nesting.item_key, [""])
            lead = nesting.array_separator + self._notation.item_start
            separator = ", "
        self._emit("]")
        cursor.take(len(nesting.array_closing))

    def _read_raw(self, variants: list[Json], types: set[str], endings: list[str]) -> Steps[None]:
        """Read a string. It is held back for as long as it could be a value of one of the other types."""
        others = types - {"string"}
        held = ""
        is_streaming = False

        def take(text: str) -> None:
            nonlocal held, is_streaming
            held += text
            if not is_streaming and not _may_be_one_of(held, others):
                is_streaming = True
                self._emit('"')
            if is_streaming:
                self._emit_in_string(held)
                held = ""

        yield from self._cursor.until(endings, take)
        if is_streaming:
            self._emit('"')
            return
        is_listed = any(held in variant.get("enum", ()) for variant in variants)
        value = _typed(held, others) if held and not is_listed else None
        self._emit(value or _as_json(held))

    def _variants(self, schemas: Iterable[Any]) -> list[Json]:
        document = self._schemas[self.names[-1]]
        return [variant for schema in schemas for variant in document.of(schema)]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _may_be_one_of(text: str, types: set[str]) -> bool:
    if not types:
        return False
    return len(text) <= _LONGEST_WORD or (text[0] in "[{-0123456789" and not types <= {"null", "boolean"})


def _typed(text: str, types: set[str]) -> str | None:
    """Return the JSON of a value that is written in JSON or Python, if it has one of these types."""
    if not text:  # Formats without brackets write nothing for these.
        return next((value for kind, value in _EMPTY_VALUES.items() if kind in types), None)
    text = _PYTHON_WORDS.get(text, text)
    try:
        try:
            value = json.loads(text)
            _as_json(value)  # This refuses NaN, which Python's parser takes.
        except ValueError:
            if not text.startswith(("[", "{")):
                return None
            with warnings.catch_warnings(action="ignore"):  # A warning about an escape would quote the text.
                text = _as_json(ast.literal_eval(text))
            value = json.loads(text)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return None
    kind = type_of(value)
    numbers = {"integer", "number"}
    return text if kind in types or (kind in numbers and types & numbers) else None
