"""From a request's schema or grammar to the constraint on its reply."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from ..base.errors import SpecdecError
from ..engine.constraint import Matcher
from ..llama.binding.tokenizer import Tokenizer
from ..text.calls import CallFormat
from ..text.tools import Tool, name_of
from .calls import UntilTrigger, call_grammar
from .marker import Marker
lazy from . import checker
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


class Calling(NamedTuple):
    """The tool calls that are allowed."""

    start: Matcher
    form: CallFormat
    violations: dict[str, Check]  # for the arguments of each tool, by its name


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

    def compile_calls(
        self, form: CallFormat, tools: Sequence[Tool], several: bool, after_text: bool
    ) -> Calling:
        """Constrain calls of these tools. With `after_text`, the answer is free until a call begins."""
        self._check_ending()
        schemas = tuple((name_of(tool), _arguments_schema(tool)) for tool in tools)
        return self._compile_calls(form, schemas, several, after_text)

    def _check_ending(self) -> None:
        if not self._tokenizer.end_tokens:
            raise SpecdecError("the model has no end-of-text token, so it cannot finish a constrained answer")

    def _compile_calls_anew(
        self, form: CallFormat, sources: tuple[tuple[str, str], ...], several: bool, after_text: bool
    ) -> Calling:
        schemas = dict(sources)
        for name, source in sources:
            if schemas[name] != source:
                raise SpecdecError(f"tools: two are named {name}, with different parameters", "rename one")
        labelled = {f"tools: for {name}, ": source for name, source in schemas.items()}
        rules = dict(zip(schemas, checker.schema_rules(labelled), strict=True))
        opening = form.opening.removeprefix(form.trigger) if after_text else form.opening
        grammar = call_grammar(form, opening, rules, several, self._tokenizer)
        start: Matcher = self._vocabulary.matcher(grammar)
        if after_text:
            start = UntilTrigger(Marker(form.trigger, self._tokenizer), anywhere=form.is_tagged, then=start)
        violations: dict[str, Check] = {}
        for name, source in schemas.items():
            violations[name] = partial(checker.violation, source)
        return Calling(start, form, violations)

    def _compile_anew(self, schema: str | None, grammar: str | None) -> Language:
        if schema is None:
            return Language(self._alphabet.matcher(grammar or ""))
        [rule] = checker.schema_rules({"": schema})
        return Language(self._vocabulary.matcher(f"start: {rule}"), partial(checker.violation, schema))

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
