"""A drafter scores only a shortlist of the vocabulary, which follows the text."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from specdec_cli import open_session
from specdec_cli.engine.prefill import logits_of
from specdec_cli.engine.tree import chain
from specdec_cli.kernels.compiler import host_instruction_set
from specdec_cli.llama.binding import shortlist
from specdec_cli.llama.binding.model import Model, Placement
from specdec_cli.llama.cache.rollback import TREE
from specdec_cli.llama.cache.sizing import Sizing
from specdec_cli.llama.caches import new_cache


def logits_after_a_text(model):
    with contextlib.closing(new_cache(model, TREE, Sizing(256))) as cache:
        return logits_of(cache, [1000, 2000, 40000], chain(40000, [300, 45000]))


def test_listed_tokens_get_their_own_logits_and_the_others_none(real):
    placement = Placement(2, kernels=host_instruction_set().name)
    with contextlib.closing(Model([Path(real())], placement)) as model:
        whole = logits_after_a_text(model)
        drafter = shortlist.with_shortlist(model)
        at_first = logits_after_a_text(drafter)
        rare = np.arange(30_000, 49_000, 7)
        drafter.shortlist.include(rare)
        later = logits_after_a_text(drafter)
    assert np.isinf(at_first[:, rare]).all()
    assert np.isfinite(later[:, rare]).all()
    for logits in (at_first, later):
        listed = np.isfinite(logits)
        assert listed.sum(axis=1).tolist() == [16_384] * 3
        assert np.array_equal(logits[listed], whole[listed])


@pytest.mark.parametrize(
    "prompt",
    ["Write a Python function that parses an ISO date.", "Продолжи рассказ: Жил-был у моря старый рыбак, и"],  # noqa: RUF001
    ids=["code", "Cyrillic"],
)
def test_a_shortlist_keeps_most_of_a_drafts_right_guesses(real, eager, monkeypatch, prompt):
    def tokens_and_rounds():
        with open_session(real(), real()) as session:
            reply = session.generate(prompt, temp=0, max_tokens=48).wait()
        return reply.token_ids, reply.statistics.rounds

    tokens, rounds = tokens_and_rounds()
    monkeypatch.setattr(shortlist, "_FEWEST_TOKENS", 1 << 20)
    monkeypatch.setattr(shortlist, "_MOST_TOKENS", 1 << 20)
    tokens_without, rounds_without = tokens_and_rounds()
    assert tokens == tokens_without
    assert rounds <= rounds_without + 3
