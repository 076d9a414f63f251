"""Schemas and grammars."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import pytest
from tiny_models import END, END_THINK, THINK

from specdec_cli import open_session
from specdec_cli.constraints.compiler import ConstraintCompiler
from specdec_cli.engine.sampling import top_tokens
from specdec_cli.llama.binding.model import open_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "prénom": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["prénom", "age"],
    "additionalProperties": False,
}
GRAMMAR = (
    'root ::= list "\\n"\nlist ::= "(" (digit | list) ("," digit){2,5} ")"  # nested\ndigit ::= [0-9é]\n'
)


@pytest.fixture
def save(tmp_path):
    def saved(text, encoding="utf-8"):
        (tmp_path / encoding).write_text(text, encoding, newline="\n" if encoding == "utf-8" else "\r\n")
        return tmp_path / encoding

    return saved


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("draft_seed", [0, 1], ids=["good draft", "useless draft"])
def test_schema_output_is_valid_and_equals_plain(specdec, tiny, eager, save, seed, draft_seed):
    arguments = ("run", "-m", tiny(), "Who?", "--seed", seed, "--json", "--schema")
    fast = specdec(
        *arguments, save(json.dumps(SCHEMA, indent=2), "utf-16"), "-md", tiny(seed=draft_seed)
    ).json
    assert fast["token_ids"] == specdec(*arguments, save(json.dumps(SCHEMA)), "--plain").json["token_ids"]
    answer = json.loads(fast["text"])
    assert list(answer) == ["prénom", "age"] and len(answer["prénom"]) <= 12 and 0 <= answer["age"] <= 99


def test_forced_tokens_are_free_guesses(specdec, tiny, eager, save):
    record = specdec(
        "run", "-m", tiny(), "Who?", "--json", "--schema", save('{"const": {"always": "the same"}}')
    ).json
    assert record["text"] == '{"always": "the same"}' and record["rounds"] <= 3


@pytest.mark.parametrize("seed", range(4))
def test_grammar_output_is_in_its_language_and_equals_plain(specdec, tiny, eager, save, seed):
    arguments = ("run", "-m", tiny(), "List", "--seed", seed, "--grammar")
    fast = specdec(*arguments, save(GRAMMAR, "utf-8-sig"), "-md", tiny(seed=1)).out
    assert fast == specdec(*arguments, save(GRAMMAR), "--plain").out
    assert re.fullmatch(r"\(+[0-9é]((,[0-9é]){2,5}\))+\n", fast)


@pytest.mark.parametrize(
    ("option", "text", "cause"),
    [
        ("--schema", '{"type": "object",}', "line 1"),
        ("--schema", "", "not a JSON object"),
        ("--schema", '{"type": "text"}', "text"),
        ("--schema", '{"$ref": "#/nowhere"}', "nowhere"),
        ("--schema", '{"type": "integer", "minimum": 5, "maximum": 1}', "minimum"),
        ("--grammar", "root ::= missing", "missing"),
        ("--grammar", 'root ::= "a', "GBNF"),
        ("--grammar", "", "root"),
        ("--grammar", 'root ::= root "a" | "b"', "left recursion"),
        ("--schema", '{"$ref": "http://127.0.0.1:9/a.json"}', "127.0.0.1"),
        ("--schema", "[1]", "not a JSON object"),
    ],
)
def test_a_bad_constraint_gets_its_cause(specdec, tiny, save, option, text, cause):
    assert specdec("run", "-m", tiny(), "Hi", option, save(text)).fails_with(cause)


def test_output_cut_short_exits_non_zero_but_output_just_complete_does_not(specdec, tiny, save):
    arguments = ("run", "-m", tiny(), "Hi", "--grammar", save('root ::= "abcd"'), "-n")
    cut = specdec(*arguments, 3)
    whole = specdec(*arguments, 4)
    assert (cut.status, cut.out, whole.status, whole.out) == (1, "abc\n", 0, "abcd\n")
    assert "--max-tokens" in cut.err


@pytest.fixture(scope="module")
def accepts(tiny):
    """Whether decoding would let a model write this text, byte by byte, and then end."""
    with open_tokenizer([Path(tiny())]) as tokenizer:
        compiler = ConstraintCompiler(tokenizer)

        def check(text, schema=None, grammar=None):
            matcher = compiler.compile(schema, grammar).start
            logits = np.zeros(tokenizer.size, np.float32)
            for token in [*(text.encode() if isinstance(text, str) else text), END]:
                if matcher.restrict(logits, tokenizer.size)[token] == -np.inf:
                    return False
                matcher = matcher.after(token)
            return True

        yield check


YEAR = {"type": "object", "properties": {"year": {"type": "integer"}}, "required": ["year"]}
NAMED = {"name": "x", "strict": True, "schema": YEAR}


@pytest.mark.parametrize(
    "schema",
    [
        YEAR,
        {"properties": YEAR["properties"], "required": ["year"]},
        NAMED,
        {"type": "json_schema", "json_schema": NAMED},
        {"type": "json_schema", **NAMED},
        {"response_format": {"type": "json_schema", "json_schema": NAMED}},
        {"type": "function", "function": {"name": "x", "parameters": YEAR}},
        {"name": "x", "input_schema": YEAR},
        {
            "$ref": "#/definitions/x",
            "definitions": {"x": YEAR},
            "$schema": "http://json-schema.org/draft-07/schema#",
        },
        {"allOf": [{"$ref": "#/$defs/x"}], "$defs": {"x": YEAR}},
    ],
    ids=str,
)
def test_a_wrapped_schema_holds_and_its_object_is_closed(accepts, schema):
    assert accepts('{"year": 1}', schema)
    assert not any(accepts(text, schema) for text in ("{}", '{"year": "1"}', '{"year": 1, "more": 2}', "1"))


A = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
B = {"properties": {"b": {"type": "integer"}}, "required": ["b"]}


@pytest.mark.parametrize(
    ("schema", "closed"),
    [
        ({"allOf": [A, B]}, True),
        ({"$ref": "#/$defs/a", **B, "$defs": {"a": A}}, True),
        ({**A, "anyOf": [B, {"required": ["z"]}]}, True),
        ({**A, "required": ["a", "b"]}, True),
        ({**A, "additionalProperties": True}, False),
        ({**A, "additionalProperties": {"type": "integer"}}, False),
        ({**A, "patternProperties": {"^[bc]$": {}}}, False),
        ({"type": "object"}, False),
        ({"type": "json_object"}, False),
    ],
    ids=str,
)
def test_closing_an_object_keeps_every_key_that_the_schema_allows_by_name(accepts, schema, closed):
    assert accepts('{"a": 1, "b": 2}', schema) or accepts('{"b": 2, "a": 1}', schema)
    assert (
        any(accepts(f'{{{keys}, "c": 3}}', schema) for keys in ('"a": 1, "b": 2', '"b": 2, "a": 1')) != closed
    )


def test_keys_and_values_that_look_like_keywords_are_left_alone(accepts):
    schema = {"properties": {"schema": {"const": {"properties": {"a": 1}}}, "pattern": {"type": "null"}}}
    assert accepts('{"schema": {"properties": {"a": 1}}, "pattern": null}', schema)


def test_keys_from_an_enum_and_versioned_uuids_are_enforced(accepts):
    schema = pydantic.TypeAdapter(dict[Literal["a", "b"], pydantic.UUID4]).json_schema()
    text = '{"b": "12345678-1234-4234-8234-123456789abc"}'
    assert accepts(text, schema)
    assert not accepts(text.replace('"b"', '"c"'), schema) and not accepts(text.replace("-4", "-1"), schema)


def test_an_older_draft_need_not_say_so(accepts):
    schema = {"type": "array", "items": [{"type": "integer", "minimum": 0, "exclusiveMinimum": True}]}
    assert accepts("[1]", schema) and not accepts("[0]", schema)


def test_a_thousand_optional_properties_work(accepts):
    schema = {"type": "object", "properties": {f"key{n}": {"type": "boolean"} for n in range(1000)}}
    assert accepts('{"key3": true, "key999": false}', schema)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    price: Decimal = pydantic.Field(max_digits=4, decimal_places=2)


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    rooms: set[Literal["hall", "attic"]] = pydantic.Field(max_length=2)


def test_a_pydantic_class_gives_valid_output_or_says_that_it_is_not(tiny):
    with open_session(tiny()) as session:
        replies = [
            session.generate("Hi", schema=Home, seed=seed, temp=5, max_tokens=99).wait() for seed in range(30)
        ]
    valid = [reply for reply in replies if reply.complete]
    assert 5 < len(valid) < 30 and any("/rooms" in (reply.problem or "") for reply in replies)
    for reply in valid:
        rooms = json.loads(reply.text)["rooms"]
        assert len(set(rooms)) == len(rooms) and reply.problem is None


@pytest.mark.parametrize(
    "field",
    [
        {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True},
        {"type": "string", "pattern": "^(?!ab)ab$"},
        {"const": 1, "not": {"const": 1}},
    ],
    ids=str,
)
def test_what_decoding_cannot_enforce_fails_with_the_field(specdec, tiny, field):
    schema = json.dumps({"type": "object", "properties": {"tags": field}, "required": ["tags"]})
    result = specdec("run", "-m", tiny(), "Hi", "--schema", schema)
    assert result.status == 1 and "at /tags" in result.err.splitlines()[-1] and json.loads(result.out)


@pytest.mark.parametrize(
    ("grammar", "allowed", "refused"),
    [
        ('root ::= "Answer: " t "."\nt ::= [a-z .]+', "Answer: a. b.", "Answer: a"),
        ('root ::= (n "=" n ws "\\n")+\nn ::= [0-9]+ ws\nws ::= [ \\n]*', "1=3\n", "1=3"),
        ('root ::= . "\\n" .', "\n\né", "ab"),
        ('root ::= start\nstart ::= "a"', "a", "b"),
        ('root ::= <think> !</think>* </think> "."', [THINK, 104, END_THINK, 46], "<think>h</think>."),
        ("root ::= " + " | ".join(f'"w{n}x"' for n in range(3000)), "w2999x", "w3000x"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_grammar_allows_what_it_does_in_llama_cpp(accepts, grammar, allowed, refused):
    assert accepts(allowed, grammar=grammar) and not accepts(refused, grammar=grammar)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "yes" | "no"',
        "root ::= [^aé]+",
        "root ::= [^a-z]",
        "root ::= [à-ÿ]+",
        'root ::= [0-9 ]* "."',
        "root ::= !<[9]>",
    ],
)
@pytest.mark.parametrize("count", [1, 40])
def test_the_short_list_has_the_best_tokens_that_a_grammar_allows(real, grammar, count):
    with open_tokenizer([Path(real())]) as tokenizer:
        matcher = ConstraintCompiler(tokenizer).compile(None, grammar).start
        logits = np.random.default_rng(0).normal(size=tokenizer.size).astype(np.float32)
        masked = np.where(matcher.allows(range(tokenizer.size)), logits, -np.inf)
        assert (
            top_tokens(matcher.restrict(logits, count), count).tolist()
            == top_tokens(masked, count).tolist()
            != []
        )


def test_text_that_a_grammar_forces_is_guessed(specdec, tiny, eager):
    record = specdec(
        "run", "-m", tiny(), "Hi", "--json", "--grammar", 'root ::= "The answer is: " [0-9]'
    ).json
    assert record["text"][:-1] == "The answer is: " and record["rounds"] <= 4
