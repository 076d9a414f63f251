"""Cutting a subschema out of its document, so that llguidance can compile one argument at a time."""

import json
from typing import Any

from ..text.calls.variants import Json, target_of
from .subschemas import APPLICATORS, children

# These say nothing about a value. Without them more subschemas are equal, and equal ones are compiled once.
_LEFT_OUT = (
    *("description", "title", "default", "examples", "x-guidance"),
    *("$defs", "definitions", "$id", "$anchor", "$dynamicRef", "$recursiveRef"),
)
_MOST_CHARACTERS = 1_000_000


class Cutter:
    """Each part gets its own copy of what it refers to, so the copies of one request have a budget."""

    def __init__(self) -> None:
        self._characters_left = _MOST_CHARACTERS

    @property
    def is_spent(self) -> bool:
        return self._characters_left < 0

    def standalone(self, schema: Any, root: Json) -> Json:
        """Return a copy with its own definitions. Past the budget, references are left out."""
        if not isinstance(schema, dict):
            return {}
        result: Json = json.loads(json.dumps(schema))
        definitions: Json = {}
        names: dict[int, str] = {}
        unvisited = [result]
        while unvisited:
            part = unvisited.pop()
            target = target_of(part, root)
            for keyword in (*_LEFT_OUT, "$ref"):
                part.pop(keyword, None)
            unvisited += children(part, APPLICATORS)
            if target is not None and id(target) not in names and not self.is_spent:
                source = json.dumps(target)
                self._characters_left -= len(source)
                name = f"d{len(names)}"
                names[id(target)] = name
                definitions[name] = json.loads(source)
                unvisited.append(definitions[name])
            if id(target) in names:
                part["$ref"] = f"#/$defs/{names[id(target)]}"
        return result | {"$defs": definitions} if definitions else result
