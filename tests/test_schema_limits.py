"""Schemas that ask for endless work are refused, real ones are not, and no keyword goes unheeded."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from tiny_models import END

from specdec_cli import SpecdecError
from specdec_cli.constraints import checker
from specdec_cli.constraints.compiler import ConstraintCompiler
from specdec_cli.llama.binding.model import open_tokenizer

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.fixture(scope="module")
def compiler(tiny):
    with open_tokenizer([Path(tiny())]) as tokenizer:
        yield ConstraintCompiler(tokenizer)


def on_a_small_stack(function, *arguments):
    """macOS gives a thread 512 KB."""
    usual = threading.stack_size(512 << 10)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments).result()
    finally:
        threading.stack_size(usual)


def passes(compiler, schema, text):
    """Whether the text can be decoded, and then passes the check."""
    language = compiler.compile(schema, None)
    matcher = language.start
    for token in [*text.encode(), END]:
        if not matcher.allows([token])[0]:
            return False
        matcher = matcher.after(token)
    return language.violation(text) is None


def chain(length, link, under="$defs"):
    """Definitions that each use the next one, as `link` says."""
    definitions = {f"d{n}": link({"$ref": f"#/{under}/d{n + 1}"}) for n in range(length)}
    return {"$ref": f"#/{under}/d0", under: definitions | {f"d{length}": {"type": "integer"}}}


def named_chain(name_key, name, reference_key, reference):
    links = {f"d{n}": {name_key: name % n, reference_key: reference % (n + 1)} for n in range(3000)}
    return {reference_key: reference % 0, "$defs": links | {"last": {name_key: name % 3000}}}


def nested(depth, wrap):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def pair_of(part):
    return {"type": "object", "properties": {"a": part, "b": part}, "required": ["a", "b"]}


REFUSED = {
    "$defs": (chain(3000, dict), "limit of 100"),
    "definitions": (chain(3000, dict, "definitions"), "limit of 100"),
    "a key of its own": (chain(3000, dict, "components"), "limit of 100"),
    "$anchor": (named_chain("$anchor", "a%d", "$ref", "#a%d"), "limit of 100"),
    "$id": (named_chain("$id", "urn:a:%d", "$ref", "urn:a:%d"), "limit of 100"),
    "relative $id": (named_chain("$id", "a%d.json", "$ref", "a%d.json"), "limit of 100"),
    "$dynamicRef": (named_chain("$dynamicAnchor", "a%d", "$dynamicRef", "#a%d"), "limit of 100"),
    "circle": ({"$ref": "#"}, "circle"),
    "circle by anyOf": ({"anyOf": [{"type": "null"}, {"$ref": "#"}]}, "circle"),
    "nested not": (nested(500, lambda part: {"not": part}), "100 levels"),
    "nested const": ({"const": nested(500, lambda part: [part])}, "100 levels"),
    "nested text": ('{"items":' * 90_000 + "{}" + "}" * 90_000, "100 levels"),
    "allOf twice": (chain(40, lambda part: {"allOf": [part, part]}), "20,000"),
    "anyOf twice": (chain(40, lambda part: {"anyOf": [part, part]}), "20,000"),
    "oneOf twice": (chain(40, lambda part: {"oneOf": [part, {"not": part}]}), "20,000"),
    "if and then": (chain(40, lambda part: {"if": part, "then": part}), "20,000"),
    "dependentSchemas": (chain(40, lambda part: {"dependentSchemas": {"a": part, "b": part}}), "20,000"),
    "huge enum": ({"enum": list(range(300_000))}, "1,000,000"),
    "huge pattern": ({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}, "schema"),
    "minItems": ({"type": "array", "items": {"const": 1}, "minItems": 10**30}, "20,000 characters"),
    "minLength": ({"type": "string", "pattern": "^a*$", "minLength": 10**9}, "20,000 characters"),
    "nested minItems": (
        nested(9, lambda part: {"type": "array", "items": part, "minItems": 9}),
        "20,000 characters",
    ),
    "required twice": (chain(40, pair_of), "20,000 characters"),
    "requires itself": (pair_of({"$ref": "#"}), "never ends"),
    "misspelt": ({"type": "string", "maxlength": 3}, "write maxLength"),
    "snake case": ({"items": {"min_items": 3}}, "write minItems"),
    "typo": ({"type": "object", "requird": ["a"]}, "write required"),
    "draft 3": ({"type": "integer", "divisibleBy": 3}, "divisibleBy"),
    "an example": ({"city": "string"}, "city"),
    "beside a wrapper": ({"schema": {"type": "object"}, "required": ["a"]}, "required stands beside"),
    "repeated key": ('{"minimum": 1, "minimum": 2}', "twice"),
    "two drafts": ({"items": [{"prefixItems": [{}]}]}, "one draft"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_schema_is_refused_with_its_cause(compiler, case):
    schema, cause = REFUSED[case]
    with pytest.raises(SpecdecError, match=cause):
        on_a_small_stack(compiler.compile, schema, None)


def test_an_error_names_the_tool():
    with pytest.raises(SpecdecError, match=r"for b, .* limit of 100"):
        checker.decoding_schemas({"for a, ": "{}", "for b, ": json.dumps(chain(3000, dict))})


class Sum(pydantic.BaseModel):
    terms: list[Sum | Product | int]
    op: Literal["+"]


class Product(pydantic.BaseModel):
    terms: list[Sum | Product | int]
    op: Literal["*"]


SHARED = {
    "properties": {f"k{n}": {"$ref": "#/$defs/a"} for n in range(2000)},
    "$defs": {"a": {"enum": [f"value {n}" for n in range(500)]}},
}
FITTING = {
    "long chain": (chain(50, dict), "1"),
    "deep": (nested(45, lambda part: {"properties": {"a": part}}), '{"a": {}}'),
    "deep items": (nested(98, lambda part: {"type": "array", "items": part}), "[[]]"),
    "deep by reference": (chain(60, lambda part: {"properties": {"a": part}}), '{"a": {}}'),
    "chain of items": (chain(3000, lambda part: {"type": "array", "items": part}), "[[]]"),
    "recursive model": (Sum, '{"terms": [' * 8 + "1" + '], "op": "+"}' * 8),
    "shared definition": (SHARED, '{"k7": "value 499"}'),
    "large enum": ({"enum": [f"value {n}" for n in range(10_000)]}, '"value 9999"'),
    "huge maxLength": ({"type": "string", "maxLength": 2**31 - 1}, '"abc"'),
    "huge maxItems": ({"type": "array", "maxItems": 2**31 - 1}, "[1, 2]"),
    "notes": ({"type": "integer", "x-minimum": 5, "example": 1, "enumNames": [], "format": "int32"}, "1"),
    "nullable": ({"type": "integer", "nullable": True}, "null"),
    "draft 4 anchor": ({"$schema": DRAFT_4, "id": "urn:a:b#", "type": "integer"}, "1"),
    "deep answer": ({"type": "json_object"}, '{"a": ' * 200 + "1" + "}" * 200),
}


@pytest.mark.parametrize("case", FITTING)
def test_large_real_schemas_are_inside_the_limits(compiler, case):
    assert on_a_small_stack(passes, compiler, *FITTING[case])


def test_five_hundred_tools_are_inside_the_limits():
    schemas = {str(n): json.dumps(Sum.model_json_schema() | {"title": str(n)}) for n in range(500)}
    assert len(checker.decoding_schemas(schemas)) == 500


def test_a_check_that_overruns_fails_alone():
    twice = {"allOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}, "minItems": 0}]}
    slow = json.dumps(twice | {"unevaluatedItems": False})
    with ThreadPoolExecutor(4) as threads:
        overrun = threads.submit(checker.violation, slow, "[" * 90 + "]" * 90)
        others = list(threads.map(checker.violation, ['{"maximum": 4}'] * 9, map(str, range(9))))
    assert "3 seconds" in overrun.result()
    assert [problem is None for problem in others] == [n <= 4 for n in range(9)]
    assert checker.violation(slow, "[[]]") is None


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"items": {"$ref": "#"}, "maxLength": 0}, "[" * 200_000 + '"a"' + "]" * 200_000),
        ({"pattern": r"^(?=a)(a+)+\1b$"}, json.dumps("a" * 200)),
    ],
    ids=["deep answer", "backtracking"],
)
def test_an_answer_that_cannot_be_checked_does_not_pass(schema, text):
    assert on_a_small_stack(checker.violation, json.dumps(schema), text)


UUID_1 = '"12345678-1234-1234-8234-123456789abc"'
NUMBER = {"$defs": {"n": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$schema": DRAFT_7, "dependentRequired": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}'),
        ({"$schema": DRAFT_7, "$ref": "#/$defs/n", "not": {"const": 1}, **NUMBER}, "2", "1"),
        ({"$schema": DRAFT_4, "contains": {"const": 1}}, "[1]", "[2]"),
        ({"minimum": 0, "exclusiveMinimum": True, "if": {"const": 1}, "then": False}, "2", "1"),
        ({"minimum": 0, "exclusiveMinimum": True}, "1", "0"),
        ({"items": [{}], "unevaluatedItems": False}, "[1]", "[1, 2]"),
        ({"items": [{}], "additionalItems": False}, "[1]", "[1, 2]"),
        ({"dependencies": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}'),
        ({"items": {"$recursiveRef": "#"}, "type": "array"}, "[[]]", "[1]"),
        ({"items": {"$ref": "#n"}, "definitions": {"n": {"$id": "#n", "const": 1}}}, "[1]", "[2]"),
        ({"type": "json_object", "required": ["a"]}, '{"a": 1}', "{}"),
        ({"format": "uuid4", "pattern": "^1"}, UUID_1.replace("-1234-8", "-4234-8"), UUID_1),
        ({"type": "integer", "ge": 3}, "3", "2"),
        ({"contentEncoding": "base64"}, '"YQ=="', '"a!"'),
        (pydantic.TypeAdapter(pydantic.Json[list[Sum]]).json_schema(), '"[]"', '"[1]"'),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_keyword_is_checked_whichever_draft_it_is_from(schema, good, bad):
    assert checker.violation(json.dumps(schema), good) is None
    assert checker.violation(json.dumps(schema), bad).startswith("at /")
