"""From a request's schema or grammar to the constraint on its reply."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ..base.errors import SpecdecError
from ..engine.constraint import Matcher
from ..llama.tokenizer import Tokenizer
from ..text.calls import CallFormat
from ..text.tools import Tool, name_of
from .calls import Trigger, UntilTrigger, call_grammar
from .gbnf import Alphabet

if TYPE_CHECKING:
    from .json_matcher import Vocabulary


class Language(NamedTuple):
    """The answers that are allowed."""

    start: Matcher
    violation: Callable[[str], str | None] = lambda _: None  # what is wrong with a finished answer


class Calling(NamedTuple):
    """The tool calls that are allowed."""

    start: Matcher
    form: CallFormat
    violations: dict[str, Callable[[str], str | None]]  # for each tool, what is wrong with its arguments


class ConstraintCompiler:
    """Keeps the tables of one tokenizer. The libraries for schemas are imported only when one is given."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compile = lru_cache(maxsize=4)(self._compile_anew)
        self._compile_calls = lru_cache(maxsize=4)(self._compile_calls_anew)

    def compile(self, schema: Any, grammar: str | None) -> Language:
        self._check_ending()
        return self._compile(None if schema is None else _as_json(schema), grammar)

    def compile_calls(
        self, form: CallFormat, tools: Sequence[Tool], several: bool, after_text: bool
    ) -> Calling:
        """With `after_text`, the answer is free until the model begins a call."""
        self._check_ending()
        schemas = tuple((name_of(tool), _arguments_schema(tool)) for tool in tools)
        return self._compile_calls(form, schemas, several, after_text)

    def _check_ending(self) -> None:
        if not self._tokenizer.end_tokens:
            raise SpecdecError("the model has no end-of-text token, so it cannot finish a constrained answer")

    def _compile_calls_anew(
        self, form: CallFormat, sources: tuple[tuple[str, str], ...], several: bool, after_text: bool
    ) -> Calling:
        from .schema import Schema

        schemas = {}
        for name, source in sources:
            try:
                schemas[name] = Schema(source)
            except SpecdecError as error:
                raise SpecdecError(f"tools: for {name}, {error}") from None
        opening = form.opening.removeprefix(form.trigger * after_text)
        rules = {name: schema.rule for name, schema in schemas.items()}
        start: Matcher = self._vocabulary.matcher(
            call_grammar(form, opening, rules, several, self._tokenizer)
        )
        if after_text:
            start = UntilTrigger(Trigger(form, start, self._tokenizer))
        return Calling(start, form, {name: schema.violation for name, schema in schemas.items()})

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


def _arguments_schema(tool: Tool) -> str:
    """A tool that lists no parameters takes none."""
    schema = {"type": "object"} | tool["function"]["parameters"]
    lists_none = not schema.get("properties") and not schema.keys() - {
        "type",
        "properties",
        "required",
        "title",
        "description",
    }
    return json.dumps(
        schema | ({"additionalProperties": False} if lists_none and not schema.get("required") else {})
    )


def _as_json(schema: Any) -> str:
    """From JSON text, a mapping or a pydantic class."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        return schema if isinstance(schema, str) else json.dumps(schema, default=dict)
    except (ValueError, TypeError, RecursionError) as error:
        raise SpecdecError(f"the schema is not a JSON object: {error}") from None
