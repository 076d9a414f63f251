"""Schemas and grammars."""

import json
import re

import pytest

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
    ],
)
def test_a_bad_constraint_gets_its_cause(specdec, tiny, save, option, text, cause):
    assert specdec("run", "-m", tiny(), "Hi", option, save(text)).fails_with(cause)


def test_output_cut_short_exits_non_zero_but_output_just_complete_does_not(specdec, tiny, save):
    arguments = ("run", "-m", tiny(), "Hi", "--grammar", save('root ::= "abcd"'), "-n")
    cut, whole = specdec(*arguments, 3), specdec(*arguments, 4)
    assert (cut.status, cut.out, whole.status, whole.out) == (1, "abc\n", 0, "abcd\n")
    assert "--max-tokens" in cut.err
