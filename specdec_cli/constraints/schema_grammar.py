"""A JSON Schema as a grammar for llguidance. This runs in the process of `checker_process`."""

import json
from typing import Any

import llguidance

from ..base.errors import SpecdecError, gist
from .subschemas import Json

# Fixed spacing cannot trap a model in endless blanks, and makes punctuation and keys free guesses.
_STYLE: Any = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LEFT_TO_THE_VALIDATOR: Any = {"lenient": True, "coerce_one_of": True}


def checked_source(schema: Json) -> str:
    """Return the schema as JSON with llguidance's options, after compiling it once to see that it works."""
    options = _STYLE | schema.get("x-guidance", {}) | _LEFT_TO_THE_VALIDATOR
    source = json.dumps(schema | {"x-guidance": options})
    grammar = llguidance.LLMatcher.grammar_from_json_schema(source)
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise SpecdecError(f"the schema cannot be used: {gist(messages[0])}")
    return source


def takes_pattern(pattern: str) -> bool:
    """Whether llguidance can enforce this regular expression."""
    grammar = llguidance.LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    failed, _ = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    return not failed
