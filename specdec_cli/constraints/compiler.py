"""From a request's schema or grammar to the constraint on its reply."""

import json
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ..base.errors import SpecdecError
from ..engine.constraint import Matcher
from ..llama.tokenizer import Tokenizer
from .gbnf import Alphabet

if TYPE_CHECKING:
    from .json_matcher import Vocabulary


class Language(NamedTuple):
    """The answers that are allowed."""

    start: Matcher
    violation: Callable[[str], str | None] = lambda _: None  # what is wrong with a finished answer


class ConstraintCompiler:
    """Keeps the tables of one tokenizer. The libraries for schemas are imported only when one is given."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compile = lru_cache(maxsize=4)(self._compile_anew)

    def compile(self, schema: Any, grammar: str | None) -> Language:
        if not self._tokenizer.end_tokens:
            raise SpecdecError("the model has no end-of-text token, so it cannot finish a constrained answer")
        return self._compile(None if schema is None else _as_json(schema), grammar)

    def _compile_anew(self, schema: str | None, grammar: str | None) -> Language:
        if schema is None:
            return Language(self._alphabet.matcher(grammar or ""))
        from .schema import Schema

        checked = Schema(schema)
        return Language(self._vocabulary.matcher(checked.grammar), checked.violation)

    @cached_property
    def _alphabet(self) -> Alphabet:
        return Alphabet(self._tokenizer)

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from .json_matcher import Vocabulary

        return Vocabulary(self._tokenizer)


def _as_json(schema: Any) -> str:
    """From JSON text, a mapping or a pydantic class."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        return schema if isinstance(schema, str) else json.dumps(schema, default=dict)
    except (ValueError, TypeError, RecursionError) as error:
        raise SpecdecError(f"the schema is not a JSON object: {error}") from None
