"""The rules for one tool's arguments, which may come in any order and each at most once."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..text.calls.format import BLANKS, Nesting, Notation, Spelling
from ..text.calls.variants import Json, Variants, item_schema, listed_keys, member_schema
from ..text.probes import KEY
from .call_exits import Exits
from .lark import Rules, one_of, quoted
from .raw_strings import string_conditions
from .standalone import Cutter

_MOST_TRACKED_KEYS = 64  # llguidance gives a rule one parameter of 64 bits, and each key takes one.
_JSON_KEY = r'/[^"\\\x00-\x1f]*/'
_PYTHON_WORDS = {"boolean": (True, False), "null": (None,)}


class Endings(NamedTuple):
    """What follows an object that has no members, and one that has some."""

    without_any: str
    after_last: str


class ArgumentGrammar:
    """`text/calls/reader.py` reads what these rules allow."""

    def __init__(
        self, rules: Rules, notation: Notation, document: Variants, cutter: Cutter, exits: Exits
    ) -> None:
        self._rules = rules
        self._notation = notation
        self._document = document
        self._cutter = cutter
        self._exits = exits
        self._repeats_keys = any(KEY in spelling.after for spelling in self._notation.spellings)
        self._values: dict[tuple[int, str], str] = {}

    def as_json(self, schema: Json) -> str:
        notation = self._notation
        style = self._document.root["x-guidance"]
        if notation.is_json:
            style = style | {
                "item_separator": notation.next.strip('"'),
                "key_separator": notation.assign.strip('"'),
            }
        return self._rules.named(f"%json {json.dumps(schema | {'x-guidance': style})}")

    def members(self, variant: Json, endings: Endings) -> str:
        """Return the rule for an object. The parameter of its rules has a bit for each key that has come."""
        rules = self._rules
        notation = self._notation
        schemas = {key: member_schema(variant, key) for key in listed_keys(variant)}
        schemas = {key: schema for key, schema in schemas.items() if self._document.of(schema)}
        unlisted = member_schema(variant, None)
        is_open = bool(self._document.of(unlisted))
        if not (schemas or is_open):
            return endings.without_any
        required = min(len(schemas.keys() & set(variant.get("required", ()))), _MOST_TRACKED_KEYS)
        if_complete = f"%if is_ones([0:{required}])" if required else ""
        has_limit = not is_open and len(schemas) <= _MOST_TRACKED_KEYS
        if_any_left = f"%if not(is_ones([0:{len(schemas)}]))" if has_limit else ""

        member = rules.new_name()
        more = rules.new_name()
        # For each key, this is the rule for all that follows it, and the condition under which it may come.
        steps = {}
        names = {key: rules.new_name() for key in schemas}
        for bit, (key, name) in enumerate(names.items()):
            is_tracked = bit < _MOST_TRACKED_KEYS
            steps[key] = f"{name}::set_bit({bit}) %if bit_clear({bit})" if is_tracked else f"{name}::_"
        for key, name in names.items():
            value = self._value(schemas[key], key, looks_ahead=has_limit)
            choices = [f"{value} {more}::_"] if value else []
            if has_limit:
                choices += self._quoted_strings(schemas[key], steps, if_complete)
            rules.define(f"{name}::_", choices)
        choices = [f"{self._key(key)} {step}" for key, step in steps.items()]
        if is_open:
            choices.append(f"{self._unlisted_key(list(schemas))} {self._value(unlisted, KEY)} {more}::_")
        rules.define(f"{member}::_", choices)
        next_member = f"{rules.fixed(notation.next)} {member}::_ {if_any_left}"
        rules.define(f"{more}::_", [next_member, f"{endings.after_last} {if_complete}"])
        some = f"{rules.fixed(notation.first)} {member}::0x0"
        return rules.named(some if required else f"{some} | {endings.without_any}")

    def _key(self, key: str) -> str:
        text = quoted(key)[1:-1] if self._notation.is_json else key
        return f"{quoted(text)} {self._rules.fixed(self._notation.assign)}"

    def _unlisted_key(self, listed: Sequence[str]) -> str:
        pattern = _JSON_KEY if self._notation.is_json else f"/{BLANKS[KEY]}/"
        if listed:
            pattern += f" & ~{one_of(map(quoted, listed))}"
        return f"{self._rules.named(pattern, is_terminal=True)} {self._rules.fixed(self._notation.assign)}"

    def _quoted_strings(self, schema: Any, steps: Mapping[str, str], if_complete: str) -> list[str]:
        """Return the rules for a string that a quote ends only if another key or the call's end follows."""
        rules = self._rules
        notation = self._notation
        choices = []
        for spelling in notation.spellings:
            for variant in self._document.of(schema):
                if not (spelling.is_quoted and variant["type"] == "string" and "enum" not in variant):
                    continue
                followers = {notation.next + key + notation.assign: step for key, step in steps.items()}
                conditions = string_conditions(variant)
                ends = [
                    f"{rules.text_until(spelling.after + text, conditions)} {rest}"
                    for text, rest in followers.items()
                ]
                ends.append(f"{self._exits.after_string(spelling.after, conditions)} {if_complete}")
                name = rules.named("\n  | ".join(ends), "::_")
                choices.append(f"{rules.fixed(spelling.before)} {name}::_")
        return choices

    def _value(self, schema: Any, key: str, looks_ahead: bool = False) -> str:
        """Return the rule for a value with its spelling. With `looks_ahead`, quoted strings are left out."""
        variants = self._document.of(schema)
        identity = (id(variants), key if self._repeats_keys else "")
        if self._notation.nesting:  # A schema may hold itself, so the rule gets its name before its body.
            if identity in self._values:
                return self._values[identity]
            self._values[identity] = self._rules.new_name()
        choices = []
        for spelling in self._notation.spellings:
            spelt = [variant for variant in variants if variant["type"] in spelling.types]
            spelling = spelling._replace(after=spelling.after.replace(KEY, key))
            if spelling.is_raw:
                bodies = self._raw_strings(spelt, spelling, looks_ahead)
            else:
                bodies = self._other_values(spelt, spelling, schema if spelt == variants else None)
            if bodies:
                choices.append(f"{self._rules.fixed(spelling.before)} {one_of(bodies)}")
        if self._notation.nesting:
            self._rules.define(self._values[identity], choices)
            return self._values[identity]
        return self._rules.named(one_of(choices)) if choices else ""

    def _raw_strings(self, variants: list[Json], spelling: Spelling, looks_ahead: bool) -> list[str]:
        bodies = []
        for variant in variants:
            if "enum" in variant:
                bodies += [f"{quoted(text)} {self._rules.fixed(spelling.after)}" for text in variant["enum"]]
            elif not (looks_ahead and spelling.is_quoted):
                bodies.append(self._rules.text_until(spelling.after, string_conditions(variant)))
        return bodies

    def _other_values(self, variants: list[Json], spelling: Spelling, whole: Any) -> list[str]:
        """`whole` is the schema that the variants come from, if they are all that it has."""
        nesting = self._notation.nesting
        after = self._rules.fixed(spelling.after)
        bodies = []
        in_json = []
        for variant in variants:
            if nesting and variant["type"] == "object":
                ending = self._rules.fixed(nesting.object_closing + spelling.after)
                members = self.members(variant, Endings(ending, ending))
                bodies.append(f"{self._rules.fixed(nesting.object_opening)} {members}")
            elif nesting and variant["type"] == "array":
                bodies.append(self._array(variant, nesting, spelling.after))
            else:
                in_json.append(variant)
            if self._notation.has_python_words:
                words = _PYTHON_WORDS.get(variant["type"], ())
                bodies += [f'"{word}" {after}' for word in words if word in variant.get("enum", words)]
        if in_json:
            schema = whole if whole is not None and in_json == variants else {"anyOf": in_json}
            bodies.append(f"{self.as_json(self._cutter.standalone(schema, self._document.root))} {after}")
        return bodies

    def _array(self, variant: Json, nesting: Nesting, after: str) -> str:
        rules = self._rules
        opening = rules.fixed(nesting.array_opening)
        ending = rules.fixed(nesting.array_closing + after)
        items = item_schema(variant)
        if variant.get("maxItems") == 0 or not self._document.of(items):
            return f"{opening} {ending}"
        item = f"{rules.fixed(self._notation.item_start)} {self._value(items, nesting.item_key)}"
        least = int(variant.get("minItems", 0))
        most_further = int(variant["maxItems"]) - 1 if "maxItems" in variant else ""
        if most_further != 0:
            item += f" ({rules.fixed(nesting.array_separator)} {item}){{{max(least - 1, 0)},{most_further}}}"
        return f"{opening} ({item}){'' if least else '?'} {ending}"
