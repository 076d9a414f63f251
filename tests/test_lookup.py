"""Lookup's index, its memory of earlier replies, and what it gains by them."""

from collections import Counter

import fakes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec_cli.drafters import reply_memory
from specdec_cli.drafters.lookup import LookupDrafter
from specdec_cli.drafters.reply_memory import ReplyMemory
from specdec_cli.drafters.text_index import MATCH_LENGTHS, TextIndex
from specdec_cli.engine.sampling import Sampling

RANDOM = Sampling(temp=2.0, top_k=0, top_p=1.0, min_p=0.0)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 999), period=st.integers(1, 40))
def test_a_growing_index_finds_what_a_scan_finds(seed, period):
    random = np.random.default_rng(seed)
    text = np.resize(random.integers(0, 4, period), 400)
    text[random.integers(0, 400, 12)] = 4
    text = text.tolist()
    index = TextIndex()
    for end in range(20, 400, 20):
        index.extend(text[end - 20 : end])
        expected = []
        for length in MATCH_LENGTHS:
            places = [at for at in range(length, end) if text[at - length : at] == text[end - length : end]]
            if places:
                expected.append((len(places), Counter(text[at] for at in places)))
        found = index.matches(text[max(end - 96, 0) : end])
        assert [(match.sightings, dict(match.followers)) for match in found] == expected


def answer(memory, owner="", prediction=(), may_be_remembered=True):
    sequence = fakes.sequence(RANDOM, tokens=300)
    sequence.owner = owner
    sequence.prediction = list(prediction)
    sequence.may_be_remembered = may_be_remembered
    [rounds] = fakes.run(fakes.FakeModel(0), [sequence], [lambda own: LookupDrafter(own, memory)])
    return fakes.picked(rounds), len(rounds)


def test_a_reply_that_was_given_before_takes_few_passes_for_its_owner_alone():
    memory = ReplyMemory()
    tokens, passes = answer(memory, "first")
    assert answer(memory, "second") == (tokens, passes)
    again, fewer = answer(memory, "first")
    assert again == tokens and fewer < passes / 5


def test_a_reply_that_may_not_be_remembered_is_not():
    memory = ReplyMemory()
    assert answer(memory, may_be_remembered=False) == answer(memory)


@pytest.mark.parametrize("wrong_every", [1000, 50])
def test_a_prediction_saves_passes_and_changes_nothing(wrong_every):
    tokens, passes = answer(None)
    prediction = [token for place, token in enumerate(tokens, 1) if place % wrong_every]
    again, fewer = answer(None, prediction=prediction)
    assert again == tokens and fewer < passes / 3


@pytest.mark.parametrize(("owners", "length"), [(1, 3000), (2000, 1), (7, 200_000)])
def test_the_memory_is_bounded_and_keeps_the_latest(owners, length):
    memory = ReplyMemory()
    for number in range(max(owners, 300_000 // length) if length > 1 else owners):
        sequence = fakes.sequence(RANDOM)
        sequence.owner = str(number % owners)
        sequence.tokens += [number] * length
        memory.remember(sequence)
    kept = [index for owner in range(owners) for index in memory.indexes(str(owner))]
    assert sum(map(len, kept)) <= reply_memory.MOST_TOKENS and len(kept) <= 512
    latest = memory.indexes(sequence.owner)[0].matches(sequence.tokens[-97:-1])
    assert number in dict(latest[-1].followers)
