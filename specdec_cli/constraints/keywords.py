"""Making every keyword count, whichever draft it is from.

A validator ignores the keywords that its draft lacks. So older spellings are brought up to date, and a
keyword that looks like a rule but would have no effect is refused.
"""

import difflib
from functools import lru_cache

from ..base.errors import SpecdecError
from .subschemas import APPLICATORS, REFERENCES, Json

RULES = {
    *APPLICATORS,
    *REFERENCES,
    *("type", "enum", "const", "format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("required", "dependentRequired", "minProperties", "maxProperties"),
    *("contentEncoding", "contentMediaType", "nullable"),
}
_NOTES = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$comment"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
}
_PYDANTIC_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_UNSUPPORTED = {
    *("divisibleBy", "disallow", "extends", "patternRequired", "propertyDependencies", "regex", "min", "max"),
    *("formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum"),
    *_PYDANTIC_BOUNDS,
}
_BY_LOWER_CASE = {keyword.lower(): keyword for keyword in RULES}
_TYPO_SIMILARITY = 0.87


def check_is_schema(root: Json) -> None:
    """Refuse an example of an answer, such as {"city": "string"}. As a schema it would allow anything."""
    if root and not root.keys() & (RULES | _NOTES):
        raise SpecdecError(
            f"the schema has no JSON Schema keyword, only keys such as {next(iter(root))!r:.40}; "
            'list the keys of an answer under "properties"'
        )


def modernise(schema: Json) -> None:
    """Respell one subschema's keywords from older drafts, OpenAPI and pydantic, and refuse stray ones."""
    schema.pop("$schema", None)
    if isinstance(schema.get("id"), str) and "$id" not in schema and _is_address(schema["id"]):
        schema["$id"] = schema.pop("id")
    if isinstance(schema.get("$id"), str) and "#" in schema["$id"]:
        address, _, anchor = schema.pop("$id").partition("#")
        if address:
            schema["$id"] = address
        if anchor and not anchor.startswith("/"):
            schema.setdefault("$anchor", anchor)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if bound in schema and isinstance(schema.get(exclusive), bool):
            is_exclusive = schema.pop(exclusive)
            if is_exclusive:
                schema[exclusive] = schema.pop(bound)
    for short, keyword in _PYDANTIC_BOUNDS.items():
        if isinstance(schema.get(short), int | float) and keyword not in schema:
            schema[keyword] = schema.pop(short)
    if schema.get("nullable") is True:
        _allow_null(schema)
    for keyword in schema:
        if keyword not in RULES and keyword not in _NOTES:
            _check_extension(keyword)


def _allow_null(schema: Json) -> None:
    """Widen every keyword that would rule null out."""
    types = schema.get("type")
    if isinstance(types, str):
        types = [types]
    if isinstance(types, list) and "null" not in types:
        schema["type"] = [*types, "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    combining = {
        key: schema.pop(key) for key in ("$ref", "allOf", "anyOf", "oneOf", "const") if key in schema
    }
    if combining:
        schema["anyOf"] = [combining, {"type": "null"}]


def needs_2019_draft(schemas: list[Json]) -> bool:
    """Whether a schema has a list under `items`, or `$recursiveRef`. Draft 2020-12 lacks only these."""
    older = any(isinstance(schema.get("items"), list) or "$recursiveRef" in schema for schema in schemas)
    if older and any(schema.keys() & {"prefixItems", "$dynamicRef"} for schema in schemas):
        raise SpecdecError(
            "the schema mixes prefixItems or $dynamicRef with the older list under items or $recursiveRef; "
            "keep to one draft"
        )
    if any("prefixItems" in schema and "additionalItems" in schema for schema in schemas):
        raise SpecdecError("the schema's additionalItems has no effect beside prefixItems; call it items")
    return older


def _is_address(identifier: str) -> bool:
    """Draft 4 spells $id as id, but tools also use that key for plain labels."""
    return any(mark in identifier for mark in "#/:.")


@lru_cache(maxsize=1024)
def _check_extension(keyword: str) -> None:
    """Refuse an unknown keyword that looks like a rule. Others pass, since tools may add notes."""
    if keyword in _UNSUPPORTED:
        raise SpecdecError(f"the schema's keyword {keyword} is not supported")
    if keyword.startswith("x-"):
        return
    plain = keyword.lower().replace("_", "").replace("-", "").strip()
    if close := difflib.get_close_matches(plain, _BY_LOWER_CASE, 1, _TYPO_SIMILARITY):
        raise SpecdecError(
            f"the schema's keyword {keyword!r} is unknown; write {_BY_LOWER_CASE[close[0]]}, "
            "or put x- before it if it is only a note"
        )
