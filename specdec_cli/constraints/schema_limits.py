"""Limits on a schema's shape. A few kilobytes can otherwise ask for endless work, or an endless answer."""

import graphlib
import math
from typing import Any

from ..base.errors import SpecdecError
from .subschemas import IN_PLACE, Json, Subschemas, children

MAX_NESTING = 100
MAX_CHAIN = 100
MAX_FAN_OUT = 20_000
MAX_REQUIRED_LENGTH = 20_000


def check_nesting(document: Any) -> None:
    level = [document]
    for _ in range(MAX_NESTING):
        inside = [value.values() if isinstance(value, dict) else value for value in level]
        level = [value for values in inside for value in values if isinstance(value, dict | list)]
    if level:
        raise too_deep()


def too_deep() -> SpecdecError:
    return SpecdecError(f"the schema's JSON is nested deeper than the limit of {MAX_NESTING} levels")


def check_references(subschemas: Subschemas) -> None:
    """Bound the subschemas that apply to one value, counted as a validator visits them."""
    applied = {
        id(schema): [id(part) for part in (*subschemas.targets(schema), *children(schema, IN_PLACE))]
        for schema in subschemas.all
    }
    try:
        order = list(graphlib.TopologicalSorter(applied).static_order())
    except graphlib.CycleError:
        raise SpecdecError(
            "the schema's references go round in a circle that enters no property or item"
        ) from None
    chain: dict[int, int] = {}
    fan_out: dict[int, int] = {}
    for node in order:
        chain[node] = max((1 + chain[part] for part in applied[node]), default=0)
        fan_out[node] = sum(1 + fan_out[part] for part in applied[node])
        if chain[node] > MAX_CHAIN:
            raise SpecdecError(
                f"the schema chains more references and combinations than the limit of {MAX_CHAIN}"
            )
        if fan_out[node] > MAX_FAN_OUT:
            raise SpecdecError(
                f"the schema applies more subschemas to one value than the limit of {MAX_FAN_OUT:,}"
            )


def check_required_length(subschemas: Subschemas) -> None:
    """llguidance spells out all the text that a schema forces in one go, so that text must be short.

    The schema must be valid. Lengths start as infinite and fall until they settle, which handles recursion.
    """
    lengths = {id(schema): math.inf for schema in subschemas.all}
    users: dict[int, list[Json]] = {node: [] for node in lengths}
    for schema in subschemas.all:
        parts = children(schema, ("allOf", "anyOf", "oneOf", "properties", "items", "prefixItems"))
        for part in (*subschemas.targets(schema), *parts):
            users[id(part)].append(schema)
    pending = subschemas.all[::-1]
    while pending:
        affected: dict[int, Json] = {}
        for schema in pending:
            length = _least_length(schema, subschemas, lengths)
            if length < lengths[id(schema)]:
                lengths[id(schema)] = length
                affected |= {id(user): user for user in users[id(schema)]}
        pending = list(affected.values())
    if max(lengths.values()) > MAX_REQUIRED_LENGTH:
        raise SpecdecError(
            "the schema requires a value that never ends, "
            f"or is longer than the limit of {MAX_REQUIRED_LENGTH:,} characters"
        )


def _least_length(schema: Json, subschemas: Subschemas, lengths: dict[int, float]) -> float:
    """Return a low estimate of the characters in the shortest value that fits."""

    def length(part: Any) -> float:
        return lengths.get(id(part), 1)

    def count(keyword: str) -> int:
        return int(min(schema.get(keyword, 0), MAX_REQUIRED_LENGTH + 1))

    properties = schema.get("properties", {})
    leading = schema.get("prefixItems", schema.get("items"))
    leading = leading[: count("minItems")] if isinstance(leading, list) else []
    further = count("minItems") - len(leading)
    array_length = sum(map(length, leading))
    if further:
        array_length += further * (1 + length(schema.get("items")))
    by_type = {
        "object": sum(len(key) + 1 + length(properties.get(key)) for key in schema.get("required", ())),
        "array": array_length,
        "string": count("minLength"),
    }
    types = schema.get("type")
    if types is None:
        demands = [max(by_type.values())]
    else:
        names = [types] if isinstance(types, str) else types
        demands = [min(by_type.get(name, 1) for name in names)]
    if "const" in schema:
        demands.append(len(str(schema["const"])))
    if schema.get("enum"):
        demands.append(min(len(str(value)) for value in schema["enum"]))
    demands += map(length, (*subschemas.targets(schema), *schema.get("allOf", ())))
    demands += (min(map(length, schema[keyword])) for keyword in ("anyOf", "oneOf") if schema.get(keyword))
    return max(1, *demands)
