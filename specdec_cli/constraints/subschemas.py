"""Finding the subschemas of a JSON Schema, and what their references point at."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

type Json = dict[str, Any]

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# The subschemas under these keywords describe the same value as their parent, not a part of it.
IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
APPLICATORS = (
    *IN_PLACE,
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
    *("$defs", "definitions"),
)
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_ROOT_URI = "file:///schema"  # This is only a base for relative identifiers. Nothing is read from it.


def children(schema: Json, keywords: Iterable[str]) -> Iterator[Json]:
    """Yield the subschemas directly under these keywords, without the boolean ones."""
    for keyword in keywords:
        if keyword not in schema:
            continue
        value = schema[keyword]
        if keyword in _BY_NAME and isinstance(value, dict):
            value = list(value.values())
        elif not isinstance(value, list):
            value = [value]
        for child in value:
            if isinstance(child, dict):
                yield child


class Subschemas:
    """Every subschema of a document, including those that only a reference leads to."""

    def __init__(self, root: Json) -> None:
        self.all: list[Json] = []
        self._bases: dict[int, str] = {}
        self._named: dict[tuple[str, str], Json] = {(_ROOT_URI, ""): root}
        self._targets: dict[int, list[Json]] = {}
        self._add(root, _ROOT_URI)
        for schema in self.all:  # Resolving a reference may add to the list.
            references = [schema[key] for key in REFERENCES if isinstance(schema.get(key), str)]
            targets = [self._resolve(reference, self._bases[id(schema)]) for reference in references]
            self._targets[id(schema)] = [target for target in targets if target is not None]

    def targets(self, schema: Json) -> list[Json]:
        """Return what a schema's references point at. The validator reports one that points nowhere."""
        return self._targets[id(schema)]

    def _add(self, schema: Json, base: str) -> None:
        if id(schema) in self._bases:
            return
        identifier = schema.get("$id", schema.get("id"))
        if isinstance(identifier, str):
            base, anchor = _absolute(identifier, base)
            self._named.setdefault((base, anchor), schema)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(keyword), str):
                self._named.setdefault((base, schema[keyword]), schema)
        self._bases[id(schema)] = base
        self.all.append(schema)
        for child in children(schema, APPLICATORS):
            self._add(child, base)

    def _resolve(self, reference: str, base: str) -> Json | None:
        base, fragment = _absolute(reference, base)
        if not fragment.startswith("/"):
            return self._named.get((base, fragment))
        node: Any = self._named.get((base, ""))
        with contextlib.suppress(LookupError, TypeError, ValueError):
            for step in fragment.split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                node = node[int(name) if isinstance(node, list) else name]
            if isinstance(node, dict):
                self._add(node, base)
                return node
        return None


def _absolute(reference: str, base: str) -> tuple[str, str]:
    address, fragment = urldefrag(reference)
    return urljoin(base, address), unquote(fragment)
