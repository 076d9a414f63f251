"""A JSON Schema as its author's tools wrote it: unwrapped, made fit for decoding, and checked afterwards."""

import json
from typing import Any

import jsonschema_rs

from ..base.errors import SpecdecError, gist
from .json_matcher import compile_schema, schema_rule
from .rewriting import for_decoding

_WRAPPED_UNDER = ("response_format", "json_schema", "function", "schema", "parameters", "input_schema")
_STRUCTURE = {"properties", "items", "$ref", "enum", "const", "anyOf", "oneOf", "allOf"}
_VALIDATORS: Any = (jsonschema_rs.validator_for, jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator)
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


class Schema:
    def __init__(self, source: str) -> None:
        try:
            schema = _unwrapped(json.loads(source))
            if not isinstance(schema, dict):
                raise ValueError(f"it is {schema!r:.40}")
        except (ValueError, RecursionError) as error:
            raise SpecdecError(f"the schema is not a JSON object: {error}") from None
        self._validator = _validator_for(schema)
        decoding = for_decoding(schema)
        self.grammar, self.rule = compile_schema(decoding), schema_rule(decoding)

    def violation(self, text: str) -> str | None:
        """Where and how the text breaks the schema, if it does. Decoding cannot enforce every keyword."""
        try:
            self._validator.validate(json.loads(text))
        except (ValueError, RecursionError) as error:
            return _described(error)
        return None


def _validator_for(schema: dict[str, Any]) -> Any:
    """Tools often write an older draft, such as OpenAPI's, without saying which."""
    errors = []
    for make in _VALIDATORS:
        try:
            return make(schema, validate_formats=True, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            errors.append(error)
    raise SpecdecError(f"the schema cannot be used: {_described(errors[0])}")


def _described(error: Exception) -> str:
    path = getattr(error, "instance_path", None)
    place = "" if path is None else f"at /{'/'.join(map(str, path))}: "
    return place + gist(str(getattr(error, "message", error)))


def _unwrapped(value: Any) -> Any:
    """The schema inside a response format or a tool, as OpenAI's and Anthropic's clients write them."""
    if value is True:
        return {}
    if not isinstance(value, dict) or value.keys() & _STRUCTURE or value.get("type") in _TYPES:
        return value
    if wrapper := next((key for key in _WRAPPED_UNDER if key in value), None):
        return _unwrapped(value[wrapper])
    return {"type": "object"} if value.get("type") == "json_object" else value
