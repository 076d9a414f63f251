"""The schema that steers decoding: the user's, with its objects closed and its patterns made regular.

JSON Schema lets an object hold any key that it does not list, and a model left so invents keys without end.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from .schema import uuid_pattern
from .schema_grammar import takes_pattern
from .subschemas import Json

_MAPS = {"properties", "patternProperties", "$defs", "definitions"}  # each of their values is a schema
_CHOICES = {"anyOf", "oneOf"}
_CHILDREN = {*_CHOICES, "allOf", "items", "prefixItems", "additionalItems", "additionalProperties"}
_OPENERS = ("additionalProperties", "patternProperties", "unevaluatedProperties")
_PATTERN_PARTS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def for_decoding(valid_schema: Json) -> Json:
    root = copy.deepcopy(valid_schema)
    schemas = list(_schemas(root))
    # These describe an object together with others, which may list more keys. The whole is closed instead.
    partial = {id(part) for schema in schemas if _is_composed(schema) for part in _parts(schema, root)}
    closed = []
    for schema in schemas:
        _make_enforceable(schema, root)
        target = _target(schema.get("$ref", ""), root)
        whole = "properties" in schema or _is_composed(schema) or id(target) in partial
        if whole and id(schema) not in partial:
            closed.append((schema, _only_keys([schema, *_parts(schema, root)])))
    for schema, keys in closed:
        if keys:
            if "properties" in schema:  # by the letter a string would fit too, but nobody means that
                schema.setdefault("type", "object")
            listed = schema.get("properties", {})
            schema |= {
                "properties": {key: listed.get(key, True) for key in keys},
                "additionalProperties": False,
            }
    return root


def _make_enforceable(schema: Json, root: Json) -> None:
    """Say in other keywords what the matcher would otherwise ignore or refuse."""
    if isinstance(pattern := schema.get("pattern"), str) and not takes_pattern(pattern):
        looser = _without_lookarounds(schema.pop("pattern"))
        schema |= {"pattern": looser} if takes_pattern(looser) else {}
    if uuid := re.fullmatch(r"uuid([1-8])", schema.get("format", "")):  # as pydantic names them
        schema.setdefault("pattern", uuid_pattern(uuid[1]))
    names = schema.get("propertyNames")
    if isinstance(names, dict) and not schema.keys() & {"properties", "patternProperties"}:
        keys = next((part["enum"] for part in (names, *_parts(names, root)) if "enum" in part), None)
        if keys and not names.keys() & _CHOICES:
            schema["properties"] = dict.fromkeys(map(str, keys), schema.pop("additionalProperties", True))
            schema["additionalProperties"] = False


def _only_keys(parts: list[Json]) -> list[str]:
    """The keys that these schemas name, unless they allow or demand others."""
    if not any(part.get("properties") for part in parts):
        return []
    if any(part.get(opener, False) is not False for part in parts for opener in _OPENERS):
        return []
    named = [key for field in ("properties", "required") for part in parts for key in part.get(field, ())]
    keys = list(dict.fromkeys(named))
    return keys if all(part.get("minProperties", 0) <= len(keys) for part in parts) else []


def _is_composed(schema: Json) -> bool:
    own = bool(schema.keys() & {"properties", "required"})
    return own + len(schema.keys() & {*_CHOICES, "$ref"}) + len(schema.get("allOf", ())) > 1


def _parts(schema: Json, root: Json) -> list[Json]:
    """The other schemas that describe the same value."""
    found, seen = [schema], {id(schema)}
    for each in found:
        listed = (part for key in ("allOf", *sorted(_CHOICES)) for part in each.get(key, ()))
        for part in (_target(each.get("$ref", ""), root), *listed):
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found[1:]


def _target(reference: str, root: Json) -> Any:
    if not re.match("#(/|$)", reference):
        return None
    node: Any = root
    for name in reference.split("/")[1:]:
        node = (
            node.get(unquote(name).replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        )
    return node


def _schemas(schema: Any) -> Iterator[Json]:
    if isinstance(schema, list):
        for each in schema:
            yield from _schemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _MAPS and isinstance(value, dict):
                yield from _schemas(list(value.values()))
            elif key in _CHILDREN:
                yield from _schemas(value)


def _without_lookarounds(pattern: str) -> str:
    """A pattern that matches all that this one does, and more."""
    kept, depth = [], 0
    for part in _PATTERN_PARTS.findall(pattern):
        if part.startswith("(?") or (depth and part == "("):
            depth += 1
        elif depth:
            depth -= part == ")"
        else:
            kept.append(part)
    return "".join(kept)
