"""Mending the slips that are common in the schemas of tools, where it is plain what their author meant.

An agent passes on schemas that others wrote, so its user cannot correct them. Templates break on these slips
too, which is why they are mended before the prompt is made.
"""

from typing import Any

from .subschemas import APPLICATORS, Json, children

_MAY_BE_NULL = ("const", "default", "example")  # For any other keyword, null means that it is not given.
_NEVER_AN_EMPTY_LIST = ("items", "enum", "anyOf", "oneOf", "allOf", "$defs", "definitions")
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def tidy(root: Json) -> None:
    """Mend a schema and all its subschemas in place."""
    unvisited = [root]
    while unvisited:
        schema = unvisited.pop()
        for keyword, value in list(schema.items()):
            is_unset = value is None and keyword not in _MAY_BE_NULL
            if is_unset or (value == [] and keyword in _NEVER_AN_EMPTY_LIST):
                del schema[keyword]
        if schema.get("properties") == []:  # PHP writes an empty object in this way.
            schema["properties"] = {}
        if "type" in schema:
            schema["type"] = _usual_type(schema["type"])
        _gather_required(schema)
        unvisited += children(schema, APPLICATORS)


def _usual_type(given: Any) -> Any:
    """Google's clients write types in capitals, and some tools use Python's names."""
    if isinstance(given, list):
        return [_usual_type(name) for name in given]
    if isinstance(given, str):
        return _PYTHON_TYPES.get(given.lower(), given.lower())
    return given


def _gather_required(schema: Json) -> None:
    """Turn `"required": true` on a property, as draft 3 had it, into an entry in its object's list."""
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return
    for key, described in properties.items():
        if isinstance(described, dict) and described.get("required") is True and key not in required:
            required = [*required, key]
            schema["required"] = required
