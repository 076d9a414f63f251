"""GBNF means what it means in llama.cpp, and no grammar takes long."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest
from tiny_models import END, END_THINK, THINK

from specdec_cli import SpecdecError
from specdec_cli.constraints import gbnf_automaton
from specdec_cli.constraints.compiler import ConstraintCompiler
from specdec_cli.llama.binding.library import api
from specdec_cli.llama.binding.model import open_tokenizer
from specdec_cli.llama.binding.sampler import apply_sampler

ATOMS = ['"a"', '"ab"', '"é"', r'"\x62\n"', "[a-c]", "[^a]", "[à-ÿb-]", r"[\]\u20ac]", ".", "other", '""']
ATOMS += ["<think>", "!</think>", "<[97-98,100]>", '"(" root ")"']
REPEATS = ["", "", "", "*", "+", "?", "{2}", "{1,}", "{ 0, 2 }", " # note\n"]
UNITS = [*(list(text.encode()) for text in "abcd()-]\né€"), [THINK], [END_THINK]]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    with open_tokenizer([Path(tiny())]) as opened:
        yield opened


def start_of(tokenizer, grammar):
    return ConstraintCompiler(tokenizer).compile(None, grammar).start


def after(matcher, tokens):
    """None if the tokens are not allowed."""
    for token in tokens:
        if not matcher.allows([token])[0]:
            return None
        matcher = matcher.after(token)
    return matcher


def llama_cpp_allows(sampler, tokens):
    with contextlib.ExitStack() as cleanup:
        copy = api.llama_sampler_clone(sampler)
        cleanup.callback(api.llama_sampler_free, copy)
        for token in tokens:
            if apply_sampler(copy, np.array([token]), np.zeros(1, np.float32))["logit"][0]:
                return False
            api.llama_sampler_accept(copy, token)
    return True


def random_alternatives(rng, depth):
    def item():
        nested = depth and rng.random() < 0.3
        atom = f"({random_alternatives(rng, depth - 1)})" if nested else rng.choice(ATOMS)
        return atom + rng.choice(REPEATS)

    return " | ".join(" ".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3)))


@pytest.mark.parametrize("remembered", [10**6, 50], ids=["remembering", "forgetting"])
def test_random_grammars_allow_what_they_allow_in_llama_cpp(tokenizer, monkeypatch, remembered):
    monkeypatch.setattr(gbnf_automaton, "_MAX_REMEMBERED", remembered)
    rng = random.Random(remembered)
    compared = 0
    for _ in range(120):
        grammar = f'root ::= ({random_alternatives(rng, 1)})\r\nother ::=\n "c" other |\n "d"'
        sampler = api.llama_sampler_init_grammar(tokenizer.handle, grammar.encode(), b"root")
        if not sampler:
            continue
        # Whether a token rule may take a part of a character is not compared.
        units = [unit for unit in UNITS if len(unit) == 1 or "!" not in grammar]
        matcher = start_of(tokenizer, grammar)
        text = []
        for _ in range(6):
            allowed = [unit for unit in (*units, [END]) if after(matcher, unit)]
            expected = [unit for unit in (*units, [END]) if llama_cpp_allows(sampler, text + unit)]
            assert allowed == expected, (grammar, text)
            kept = matcher.restrict(np.zeros(tokenizer.size, np.float32), tokenizer.size) == 0
            assert kept.tolist() == matcher.allows(range(tokenizer.size)).tolist()
            compared += 1
            if not (onward := [unit for unit in allowed if unit != [END]]):
                break
            unit = rng.choice(onward)
            text += unit
            matcher = after(matcher, unit)
        api.llama_sampler_free(sampler)
    assert compared > 200


def rule_chain(length, body):
    rules = [f"r{n} ::= {body.replace('NEXT', f'r{n + 1}')}" for n in range(length)]
    return "\n".join(["root ::= r0", *rules, f'r{length} ::= "a"'])


REFUSED = {
    "parentheses": ("root ::= " + "(" * 9000 + '"a"' + ")" * 9000, "limit of 256"),
    "rule chain": (rule_chain(3000, "NEXT"), "limit of 256"),
    "stacked repeats": ('root ::= "a"' + "?" * 9000, "limit of 256"),
    "fan-out": (rule_chain(40, 'NEXT "x" | (NEXT) "y"'), "300,000 steps"),
    "empty repeats": ('root ::= ("a"?){999999999999}', "300,000 steps"),
    "long": ('root ::= "' + "a" * 500_000 + '"', "500,000 characters"),
    "hidden left recursion": ('root ::= a root "x" | "y"\na ::= b\nb ::= ""', "root has left recursion"),
    "unknown token": ("root ::= <nothing>", "not one token"),
    "falling count": ('root ::= "a"{3,2}', "3 or more"),
    "escape": ('root ::= "a"\nb ::= "\\q\x1b[2J"', r"line 2 .*\\x1b"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_grammar_is_refused_with_its_cause_and_nothing_is_printed(tokenizer, capfd, case):
    grammar, cause = REFUSED[case]
    with pytest.raises(SpecdecError, match=cause):
        start_of(tokenizer, grammar)
    assert capfd.readouterr().err == ""


WORDS = "|".join(f'"w{n}x"' for n in range(20_000))
FITTING = {
    "nested counts": ('root ::= (("a"{1,1000} "b"){1,1000} "c"){1,1000}', b"aabc", b"aac"),
    "large count": ('root ::= "a"{0,2500}', b"a" * 2500, b"a" * 2501),
    "ambiguous": ("root ::= (((([^s]+)+)+)+)+", b"a" * 99, b"a" * 99 + b"s"),
    "parentheses": ("root ::= " + "(" * 250 + '"a"' + ")" * 250, b"a", b"b"),
    "long chain": (rule_chain(3000, '"b" NEXT'), b"b" * 3000 + b"a", b"ba"),
    "deep answer": ('root ::= "(" root? ")"', b"(" * 9000 + b")" * 9000, b"(()"),
    "many words": (f"root ::= ({WORDS})+", b"w19999xw1x", b"w20000x"),
    "only UTF-8": ("root ::= .", "\U0010ffff".encode(), b"\xed\xa0\x80"),
}


@pytest.mark.parametrize("case", FITTING)
def test_a_large_grammar_is_exact(tokenizer, case):
    grammar, allowed, refused = FITTING[case]
    start = start_of(tokenizer, grammar)
    assert after(start, [*allowed, END]) and not after(start, [*refused, END])


def test_a_grammar_that_explodes_in_the_answer_allows_nothing_more_and_spoils_no_other_answer(tokenizer):
    start = start_of(tokenizer, 'root ::= [a] root "b" | [ab] root "c" | [ac] root "d" | "."')
    assert after(start, b"a" * 40) is None
    assert after(start, [*b"aa.bd", END])


def test_a_long_list_of_words_can_be_asked_about_a_whole_vocabulary(real):
    with open_tokenizer([Path(real())]) as tokenizer:
        spaced = [
            token for token, piece in enumerate(tokenizer.pieces) if piece[:1] == b" " and piece[1:].isalpha()
        ]
        listed = spaced[:10_000]
        words = "|".join(f'"{tokenizer.spelling(token)}"' for token in listed)
        allowed = start_of(tokenizer, f"root ::= ({words})+").allows(range(tokenizer.size))
    assert len(listed) == 10_000 and allowed[listed].all()
