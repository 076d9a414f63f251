"""The kinds of value that a JSON Schema allows.

Most formats write the string "7" and the number 7 alike, so reading and steering both need to know which of
them a schema means. Where this is not exact it allows too much, and the validator has the last word.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

type Json = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
ANYTHING: Json = {}
_BY_CLASS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    Mapping: "object",
}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "const", "$defs", "definitions")
_MOST_VARIANTS = 1024


def type_of(value: Any) -> str:
    return next((name for kind, name in _BY_CLASS.items() if isinstance(value, kind)), "null")


def target_of(schema: Json, root: Json) -> Json | None:
    """Return the schema that `$ref` points at, if it is a path from the root, such as #/$defs/a."""
    start, *steps = schema.get("$ref", "").split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, dict):
            return None
        node = node.get(unquote(step).replace("~1", "/").replace("~0", "~"))
    return node if isinstance(node, dict) else None


def member_schema(variant: Json, key: str | None) -> Any:
    """Return the schema of an object's member. With no key, it is that of the members that are not listed."""
    if key in variant.get("properties", ()):
        return variant["properties"][key]
    return ANYTHING if "patternProperties" in variant else variant.get("additionalProperties", ANYTHING)


def listed_keys(variant: Json) -> list[str]:
    """Return the keys that an object's schema names, with the required ones first."""
    return list(dict.fromkeys([*variant.get("required", ()), *variant.get("properties", ())]))


class Variants:
    """Splits the subschemas of one valid document, whose references must not go round in a circle."""

    def __init__(self, root: Json) -> None:
        self.root = root
        # Each entry also holds its schema, so that no other object can get the same id.
        self._untyped: dict[int, tuple[Json, list[Json]]] = {}
        self._typed: dict[int, tuple[Any, list[Json]]] = {}

    def of(self, schema: Any) -> list[Json]:
        """Return schemas that each have one type and no references or combinations at their top."""
        if id(schema) not in self._typed:
            variants = [typed for flat in self._flattened(schema) for typed in _by_type(flat)]
            self._typed[id(schema)] = (schema, variants)
        return self._typed[id(schema)][1]

    def _flattened(self, schema: Any) -> list[Json]:
        if not isinstance(schema, dict):
            return [] if schema is False else [ANYTHING]
        if id(schema) not in self._untyped:
            own = {keyword: value for keyword, value in schema.items() if keyword not in _COMBINING}
            if "const" in schema:
                own["enum"] = [schema["const"]]
            results = [own]
            for choices in self._conditions(schema):
                if len(results) * len(choices) <= _MOST_VARIANTS:
                    results = [_merged(result, choice) for result in results for choice in choices]
            self._untyped[id(schema)] = (schema, results)
        return self._untyped[id(schema)][1]

    def _conditions(self, schema: Json) -> Iterator[list[Json]]:
        """Yield lists of schemas. A value must fit one of each list."""
        for part in (target_of(schema, self.root), *schema.get("allOf", ())):
            if part is not None:
                yield self._flattened(part)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                yield [flat for choice in schema[keyword] for flat in self._flattened(choice)]


def item_schema(variant: Json) -> Any:
    """Return one schema for all the items of an array, even if each place has its own."""
    items = variant.get("items", ANYTHING)
    leading = items if isinstance(items, list) else variant.get("prefixItems")
    if not leading:
        return items
    further = [items] if "items" in variant and not isinstance(items, list) else []
    return {"anyOf": [*leading, *further]}


def _types(schema: Json) -> Iterable[str]:
    given = schema.get("type", TYPES)
    names = [given] if isinstance(given, str) else given
    return [name for name in TYPES if name in names or (name == "integer" and "number" in names)]


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    merged["type"] = [name for name in _types(first) if name in _types(second)]
    if "required" in merged:
        merged["required"] = list(dict.fromkeys([*first.get("required", ()), *second.get("required", ())]))
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | second["properties"]
        for key in first["properties"].keys() & second["properties"].keys():
            merged["properties"][key] = {"allOf": [first["properties"][key], second["properties"][key]]}
    return merged


def _by_type(schema: Json) -> Iterator[Json]:
    types = _types(schema)
    for name in types:
        if "enum" in schema:
            values = [value for value in schema["enum"] if type_of(value) == name]
            if values:
                yield schema | {"type": name, "enum": values}
        elif not (name == "integer" and "number" in types):
            yield schema | {"type": name}
