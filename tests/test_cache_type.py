"""`--cache-type q8_0`."""

import pytest
from tiny_hybrids import HYBRIDS

from specdec_cli import open_session

PROMPTS = ["abc de " * length for length in (1, 45, 20)]
OPTIONS = {"max_tokens": 50, "seed": 1, "temp": 2}


@pytest.mark.parametrize("name", ["llama", "gemma3", *HYBRIDS])
def test_speculation_and_shared_passes_keep_the_text_of_plain(tiny, eager, name):
    kind, reshape = HYBRIDS.get(name, (name, None))
    target = tiny(kind, reshape=reshape)
    with open_session(target, plain=True, cache_type="q8_0") as session:
        expected = [session.generate(prompt, **OPTIONS).wait().token_ids for prompt in PROMPTS]
    with open_session(target, tiny(kind, reshape=reshape, blur=0.1), cache_type="q8_0") as session:
        assert session.target.profile.kernels != "stock" and session.target.profile.rollback.takes_trees
        replies = list(session.batch(PROMPTS, parallel=3, **OPTIONS))
        assert session.engines.cache.slots == 3
    assert [reply.token_ids for reply in replies] == expected
    assert all(reply.statistics.drafted > reply.statistics.accepted > 0 for reply in replies)


def test_a_real_models_cache_takes_about_half_the_memory(real):
    cell_bytes = {}
    for cache_type in ("f16", "q8_0"):
        with open_session(real(), "none", cache_type=cache_type) as session:
            assert session.target.profile.width_invariant and session.target.profile.cell_invariant
            assert "Paris" in session.generate("What is the capital of France?", temp=0).wait().text
            cell_bytes[cache_type] = session.target.fit.footprint.cell_bytes(long=False)
    assert 0.5 < cell_bytes["q8_0"] / cell_bytes["f16"] < 0.6


def test_a_model_whose_heads_are_too_small_for_it_is_refused_with_the_way_out(tiny, specdec, monkeypatch):
    monkeypatch.setattr("tiny_models.HEAD_SIZE", 16)
    monkeypatch.setattr("tiny_models.HEADS", 8)
    result = specdec("run", "-m", tiny(context=777), "--cache-type", "q8_0", "Go")
    assert result.status == 1 and "--cache-type f16" in result.err
