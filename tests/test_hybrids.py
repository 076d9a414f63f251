"""Hybrids in our own memory: trees, shared passes and resumed prompts give the logits of plain decoding."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from tiny_hybrids import HYBRIDS

from specdec_cli import open_session
from specdec_cli.engine.prefill import logits_of
from specdec_cli.engine.tree import chain
from specdec_cli.kernels.compiler import host_instruction_set
from specdec_cli.llama.binding.model import Model, Placement
from specdec_cli.llama.cache.rollback import NO_ROLLBACK, REPLAY
from specdec_cli.llama.cache.sizing import Sizing
from specdec_cli.llama.caches import new_cache

DOCUMENT = "".join(np.random.default_rng(0).choice([*"abc de"], 300))
OPTIONS = {"max_tokens": 60, "seed": 1, "temp": 2}


@pytest.fixture(params=HYBRIDS)
def hybrid(request, tiny):
    kind, reshape = HYBRIDS[request.param]
    return lambda **options: tiny(kind, reshape=reshape, **options)


def plain_tokens(path, prompts):
    """Each prompt is answered in a cache that has held nothing else."""
    answers = []
    with open_session(path, plain=True) as session:
        for prompt in prompts:
            session.engines.empty_caches()
            answers.append(session.generate(prompt, **OPTIONS).wait().token_ids)
    return answers


def test_our_memory_gives_the_logits_of_llama_cpps(hybrid):
    """The text is longer than a batch and than a window. Quantising would magnify the rounding."""
    tokens = np.random.default_rng(0).integers(0, 250, 330).tolist()
    logits = {}
    placement = Placement(2, kernels=host_instruction_set().name)
    with contextlib.closing(Model([Path(hybrid(quantised=False))], placement)) as model:
        for rollback in (REPLAY, NO_ROLLBACK):
            with contextlib.closing(new_cache(model, rollback, Sizing(1024))) as cache:
                logits[rollback] = logits_of(cache, tokens[:300], chain(tokens[299], tokens[300:]))
    errors = np.std(logits[REPLAY] - logits[NO_ROLLBACK], axis=1)
    assert np.median(errors) < 0.002 * np.std(logits[NO_ROLLBACK])


def test_trees_and_shared_passes_keep_the_text(hybrid, eager):
    prompts = [DOCUMENT[:length] + "?" for length in (5, 300, 120, 290, 121)]
    with open_session(hybrid(), hybrid(blur=0.1)) as session:
        assert session.target.profile.rollback is REPLAY and session.target.shares_passes
        alone = session.generate(prompts[0], **OPTIONS)
        trees = [round_.round.guesses for round_ in alone.rounds()]
        together = list(session.batch(prompts, parallel=3, **OPTIONS))
    assert any(sum(guess.depth == 1 for guess in guesses) > 1 for guesses in trees)
    assert all(reply.statistics.drafted > reply.statistics.accepted > 0 for reply in together)
    assert [reply.token_ids for reply in [alone, *together]] == plain_tokens(hybrid(), prompts[:1] + prompts)


def test_a_batch_reads_a_common_start_twice_at_most(tiny):
    prompts = [f"{DOCUMENT} Question {letter * 40}" for letter in "fghijk"]
    with open_session(tiny("qwen35"), "none") as session:
        replies = list(session.batch(prompts, parallel=4, **OPTIONS))
    assert [reply.cached_tokens > len(DOCUMENT) for reply in replies] == [
        False,
        False,
        True,
        True,
        True,
        True,
    ]
    assert [reply.token_ids for reply in replies] == plain_tokens(tiny("qwen35"), prompts)


def test_a_prompt_cache_resumes_with_the_same_text(hybrid, tmp_path):
    prompts = [f"{DOCUMENT}\n\n{question}" for question in ("Who?", "Where?")]
    replies = []
    for prompt in prompts:
        with open_session(hybrid(), "none") as session:
            replies.append(session.generate(prompt, prompt_cache=tmp_path / "state", **OPTIONS).wait())
    assert replies[1].cached_tokens >= len(DOCUMENT)
    assert [reply.token_ids for reply in replies] == plain_tokens(hybrid(), prompts)


def test_states_do_not_pile_up_over_many_turns(tiny):
    messages = []
    with open_session(tiny("qwen35"), "none") as session:
        for turn in range(12):
            messages.append({"role": "user", "content": f"This is turn number {turn}."})
            reply = session.generate(messages, max_tokens=5, seed=1).wait()
            messages.append({"role": "assistant", "content": "A rewritten answer."})
        assert reply.cached_tokens > reply.prompt_tokens - 100
        assert len(session.engines.cache._hybrid.memory._states.stored) <= 7
