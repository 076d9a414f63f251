"""A JSON Schema as its author's tools wrote it: unwrapped, held to the limits, and able to check an answer.

This runs in the process of `checker_process`.
"""

import base64
import json
import re
from collections import Counter
from functools import partial
from typing import Any

import jsonschema_rs

from ..base.errors import SpecdecError, gist
from . import keywords, schema_limits
from .subschemas import Json, Subschemas

_WRAPPED_UNDER = ("response_format", "json_schema", "function", "schema", "parameters", "input_schema")
_STRUCTURE = {"properties", "items", "$ref", "enum", "const", "anyOf", "oneOf", "allOf"}
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


class Schema:
    def __init__(self, source: str) -> None:
        self.document = _parsed(source)
        schema_limits.check_nesting(self.document)
        keywords.check_is_schema(self.document)
        subschemas = Subschemas(self.document)
        schema_limits.check_references(subschemas)
        for schema in subschemas.all:
            keywords.modernise(schema)
        subschemas = Subschemas(self.document)  # Modernising may have added some.
        self._draft: Any = jsonschema_rs.Draft202012Validator
        if keywords.needs_2019_draft(subschemas.all):
            self._draft = jsonschema_rs.Draft201909Validator
        self._validator = self._validator_for(self.document)
        schema_limits.check_required_length(subschemas)

    def violation(self, text: str) -> str | None:
        """Say where and how the text breaks the schema, if it does. Decoding cannot enforce everything."""
        try:
            self._validator.validate(json.loads(text))
        except (ValueError, RecursionError) as error:
            return _described(error)
        return None

    def _validator_for(self, schema: Json) -> Any:
        content = {"contentEncoding": _Content, "contentMediaType": partial(_Content, check=self._check_json)}
        try:
            return self._draft(
                schema, validate_formats=True, formats=_FORMATS, keywords=content, offline=True
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise SpecdecError(f"the schema cannot be used: {_described(error)}") from None

    def _check_json(self, schema: Json, text: str) -> None:
        if schema["contentMediaType"] != "application/json":
            return
        value = json.loads(base64.b64decode(text) if schema.get("contentEncoding") == "base64" else text)
        if "contentSchema" in schema:
            shared = {key: self.document[key] for key in ("$defs", "definitions") if key in self.document}
            self._validator_for(shared | {"allOf": [schema["contentSchema"]]}).validate(value)


def _check_base64(schema: Json, text: str) -> None:
    if schema["contentEncoding"] == "base64":
        base64.b64decode(text, validate=True)


class _Content:
    """A keyword about what a string holds. Since draft 2019-09, validators only take note of these."""

    def __init__(self, schema: Json, _value: Any, _path: Any, check: Any = _check_base64) -> None:
        self._check = partial(check, schema)

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str):
            self._check(instance)


def uuid_pattern(version: str) -> str:
    groups = ("X{8}", "X{4}", version + "X{3}", "[89ab]X{3}", "X{12}")
    return f"^{'-'.join(groups)}$".replace("X", "[0-9a-f]")


def _is_uuid(version: str, text: str) -> bool:
    return bool(re.fullmatch(uuid_pattern(version), text, re.IGNORECASE))


_FORMATS = {f"uuid{version}": partial(_is_uuid, version) for version in "12345678"}  # pydantic's names


def _parsed(source: str) -> Json:
    try:
        schema = _unwrapped(json.loads(source, object_pairs_hook=_without_repeats))
    except RecursionError:
        raise schema_limits.too_deep() from None
    except ValueError as error:
        raise SpecdecError(f"the schema is not a JSON object: {error}") from None
    if not isinstance(schema, dict):
        raise SpecdecError(f"the schema is not a JSON object: it is {gist(source)[:40]}")
    return schema


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise SpecdecError(f"the schema has the key {key!r:.40} twice in one object; keep one")
    return mapping


def _described(error: Exception) -> str:
    path = getattr(error, "instance_path", None)
    place = "" if path is None else f"at /{gist('/'.join(map(str, path)))}: "
    return place + gist(str(getattr(error, "message", error)))


def _unwrapped(value: Any) -> Any:
    """Return the schema inside a response format or a tool, as OpenAI's and Anthropic's clients send it."""
    if value is True:
        return {}
    if not isinstance(value, dict) or value.keys() & _STRUCTURE or value.get("type") in _TYPES:
        return value
    wrapper = next((key for key in _WRAPPED_UNDER if key in value), None)
    if wrapper is None:
        return value | {"type": "object"} if value.get("type") == "json_object" else value
    if stray := sorted(value.keys() & keywords.RULES - {"type"}):
        raise SpecdecError(f"the schema's keyword {stray[0]} stands beside {wrapper}; move it inside")
    return _unwrapped(value[wrapper])
