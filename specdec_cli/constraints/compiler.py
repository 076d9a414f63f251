"""From a request's schema or grammar to the constraint on its reply."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from ..base.errors import SpecdecError
from ..engine.constraint import Matcher
from ..llama.binding.tokenizer import Tokenizer
from ..text.calls.format import CallFormat
from ..text.calls.variants import Variants
from ..text.tools import Tool, name_of
from .calls import UntilTrigger
from .marker import Marker
lazy from . import checker
lazy from .call_grammar import call_grammar
lazy from .gbnf import Alphabet
lazy from .json_matcher import Vocabulary
lazy from .schema_limits import too_deep

type Check = Callable[[str], str | None]  # It says what is wrong with a finished text, if anything is.

# A tool's schema that has only these keywords can allow a parameter only by listing it.
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description"}


class Language(NamedTuple):
    """The answers that are allowed."""

    start: Matcher
    violation: Check = lambda answer: None


@dataclass
class Calling:
    """The tool calls that are allowed. A matcher is compiled when it is first asked for."""

    form: CallFormat
    schemas: dict[str, Variants]  # for the arguments of each tool, by its name
    violations: dict[str, Check]  # likewise
    tokenizer: Tokenizer
    vocabulary: Vocabulary

    @cached_property
    def at_once(self) -> Matcher:
        return self._matcher(begun="")

    @cached_property
    def after_text(self) -> Matcher:
        """The answer is free until a call begins."""
        triggers = {Marker(text, self.tokenizer): self._matcher(text) for text in self.form.triggers}
        return UntilTrigger(triggers, anywhere=self.form.is_tagged)

    def _matcher(self, begun: str) -> Matcher:
        return self.vocabulary.matcher(call_grammar(self.form, self.schemas, self.tokenizer, begun))


class ConstraintCompiler:
    """Keeps the tables of one tokenizer. Several threads may compile, and check answers, at once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compile = lru_cache(maxsize=4)(self._compile_anew)
        self._compile_calls = lru_cache(maxsize=4)(self._compile_calls_anew)

    def compile(self, schema: Any, grammar: str | None) -> Language:
        self._check_ending()
        source = None if schema is None else _as_json(schema)
        return self._compile(source, grammar)

    def compile_calls(self, form: CallFormat, tools: Sequence[Tool], several: bool) -> Calling:
        self._check_ending()
        sources = tuple((name_of(tool), _arguments_schema(tool)) for tool in tools)
        return self._compile_calls(form if several else replace(form, between=None), sources)

    def _check_ending(self) -> None:
        if not self._tokenizer.end_tokens:
            raise SpecdecError("the model has no end-of-text token, so it cannot finish a constrained answer")

    def _compile_calls_anew(self, form: CallFormat, sources: tuple[tuple[str, str], ...]) -> Calling:
        prepared = checker.decoding_schemas({f"tools: for {name}, ": source for name, source in sources})
        schemas = {}
        violations: dict[str, Check] = {}
        for (name, source), decoding_schema in zip(sources, prepared, strict=True):
            schemas[name] = Variants(json.loads(decoding_schema))
            violations[name] = partial(checker.violation, source)
        return Calling(form, schemas, violations, self._tokenizer, self._vocabulary)

    def _compile_anew(self, schema: str | None, grammar: str | None) -> Language:
        if schema is None:
            return Language(self._alphabet.matcher(grammar or ""))
        [prepared] = checker.decoding_schemas({"": schema})
        return Language(
            self._vocabulary.matcher(f"start: %json {prepared}"), partial(checker.violation, schema)
        )

    @cached_property
    def _alphabet(self) -> Alphabet:
        return Alphabet(self._tokenizer)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)


def _arguments_schema(tool: Tool) -> str:
    """Return the schema of a tool's arguments as JSON. An empty list of parameters allows none.

    A bare {"type": "object"} has no such list, and allows any.
    """
    schema = {"type": "object"} | tool["function"]["parameters"]
    lists_parameters = schema.get("properties") or schema.get("required")
    if "properties" in schema and not lists_parameters and schema.keys() <= _PLAIN_KEYWORDS:
        schema["additionalProperties"] = False
    return _as_json(schema)


def _as_json(schema: Any) -> str:
    """Return a schema as JSON text. It may be that already, or a mapping, or a pydantic class."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        return schema if isinstance(schema, str) else json.dumps(schema, default=dict, ensure_ascii=False)
    except RecursionError:
        raise too_deep() from None
    except (ValueError, TypeError) as error:
        raise SpecdecError(f"the schema is not a JSON object: {error}") from None
