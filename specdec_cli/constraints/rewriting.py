"""The schema that steers decoding: the user's, with its objects closed and its patterns made regular.

JSON Schema lets an object hold any key that it does not list, and a model left so invents keys without end.
To close an object is to allow only the keys that its schema names.
"""

import copy
import re
from collections.abc import Iterator

from ..text.calls.variants import target_of
from .schema import uuid_pattern
from .schema_grammar import takes_pattern
from .subschemas import Json, children

_CHOICES = ("anyOf", "oneOf")
# The subschemas under these keywords are rewritten. Narrowing one under `not` or `if` would change its sense.
_REWRITTEN_UNDER = (
    *("allOf", "anyOf", "oneOf", "$defs", "definitions"),
    *("properties", "patternProperties", "additionalProperties"),
    *("items", "prefixItems", "additionalItems"),
)
_ALLOWING_OTHER_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties")
# A piece of a pattern is an escape, a class of characters, the start of a lookaround, or one character.
PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def for_decoding(valid_schema: Json) -> Json:
    root = copy.deepcopy(valid_schema)
    schemas = list(_schemas_to_rewrite(root))
    # A part describes an object together with others, which may name more keys. The whole is closed instead.
    part_ids: set[int] = set()
    for schema in filter(_is_composed, schemas):
        part_ids.update(id(part) for part in _parts(schema, root))
    to_close = []
    for schema in schemas:
        _make_enforceable(schema, root)
        refers_to_part = id(target_of(schema, root)) in part_ids
        may_name_keys = "properties" in schema or _is_composed(schema) or refers_to_part
        if may_name_keys and id(schema) not in part_ids:
            to_close.append((schema, _only_keys([schema, *_parts(schema, root)])))
    # Closing comes last, so that it cannot affect which keys another schema is found to name.
    for schema, keys in to_close:
        if keys:
            _close(schema, keys)
    return root


def _close(schema: Json, keys: list[str]) -> None:
    if "properties" in schema:  # By the letter a string would fit too, but nobody means that.
        schema.setdefault("type", "object")
    listed = schema.get("properties", {})
    schema["properties"] = {key: listed.get(key, True) for key in keys}
    schema["additionalProperties"] = False


def _make_enforceable(schema: Json, root: Json) -> None:
    """Say in other keywords what the matcher would otherwise ignore or refuse."""
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and not takes_pattern(pattern):
        del schema["pattern"]
        looser = _without_lookarounds(pattern)
        if takes_pattern(looser):
            schema["pattern"] = looser
    uuid_format = re.fullmatch(r"uuid([1-8])", schema.get("format", ""))  # These are pydantic's names.
    if uuid_format:
        schema.setdefault("pattern", uuid_pattern(uuid_format[1]))
    keys = _enumerated_keys(schema, root)
    if keys:
        schema["properties"] = dict.fromkeys(keys, schema.pop("additionalProperties", True))
        schema["additionalProperties"] = False


def _enumerated_keys(schema: Json, root: Json) -> list[str]:
    """Return the keys of an object that names them only by an enum under `propertyNames`."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict) or names.keys() & _CHOICES:
        return []
    if schema.keys() & {"properties", "patternProperties"}:
        return []
    for part in (names, *_parts(names, root)):
        if "enum" in part:
            return [str(key) for key in part["enum"]]
    return []


def _only_keys(parts: list[Json]) -> list[str]:
    """Return the keys that these schemas name, or none if they allow or demand others."""
    if not any(part.get("properties") for part in parts):
        return []
    for part in parts:
        if any(part.get(keyword, False) is not False for keyword in _ALLOWING_OTHER_KEYS):
            return []
    listed = [key for part in parts for key in part.get("properties", ())]
    required = [key for part in parts for key in part.get("required", ())]
    keys = list(dict.fromkeys(listed + required))
    if any(part.get("minProperties", 0) > len(keys) for part in parts):
        return []
    return keys


def _is_composed(schema: Json) -> bool:
    """Whether the schema describes its value in more than one place, such as two items of `allOf`."""
    places = len(schema.get("allOf", ())) + len(schema.keys() & {*_CHOICES, "$ref"})
    if "properties" in schema or "required" in schema:
        places += 1
    return places > 1


def _parts(schema: Json, root: Json) -> list[Json]:
    """Return the other schemas that describe the same value."""
    found = [schema]
    seen = {id(schema)}
    for whole in found:  # The list grows as it is read.
        for part in (target_of(whole, root), *children(whole, ("allOf", *_CHOICES))):
            if part is not None and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found[1:]


def _schemas_to_rewrite(schema: Json) -> Iterator[Json]:
    yield schema
    keywords = [keyword for keyword in schema if keyword in _REWRITTEN_UNDER]
    for child in children(schema, keywords):
        yield from _schemas_to_rewrite(child)


def _without_lookarounds(pattern: str) -> str:
    """Return a pattern that matches all that this one does, and perhaps more."""
    kept = []
    depth = 0  # of the parentheses of the lookaround that is being skipped
    for piece in PATTERN_PIECE.findall(pattern):
        if piece.startswith("(?") or (depth > 0 and piece == "("):
            depth += 1
        elif depth == 0:
            kept.append(piece)
        elif piece == ")":
            depth -= 1
    return "".join(kept)
