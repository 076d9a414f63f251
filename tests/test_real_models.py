"""The real 135M model: same tokens as plain decoding, and kernels as good as llama.cpp's."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from real_models import SMALL_REAL_MODEL

from specdec_cli import open_session
from specdec_cli.api.session import Session
from specdec_cli.engine.prefill import logits_of
from specdec_cli.engine.sampling import log_probabilities
from specdec_cli.engine.tree import chain
from specdec_cli.kernels import compiler, formats
from specdec_cli.kernels.ggml import KernelsUnavailable
from specdec_cli.llama.binding.model import Model, Placement
from specdec_cli.llama.first_use.audit import audit_kernels
from specdec_cli.measure.prompts import SUITE, read_cases

PROMPTS = [case.prompt for case in read_cases(SUITE)]


@pytest.mark.parametrize(("quant", "draft"), [("Q8_0", "Q4_K_M"), ("Q4_K_M", "Q8_0"), ("Q8_0", None)])
@pytest.mark.parametrize("temp", [0, 0.8])
def test_speculation_changes_no_token(real, eager, quant, draft, temp):
    with open_session(real(quant), draft and real(draft)) as session:
        assert session.target.profile.kernels != "stock" and session.target.profile.width_invariant
        with contextlib.closing(Session(session.target, None, plain=True)) as plain:
            for prompt in PROMPTS[1:3]:
                fast = session.generate(prompt, temp=temp, seed=5, max_tokens=40).wait()
                slow = plain.generate(prompt, temp=temp, seed=5, max_tokens=40).wait()
                assert fast.token_ids == slow.token_ids
                assert fast.statistics.drafted > fast.statistics.accepted > slow.statistics.drafted


def test_threads_change_no_token(real):
    texts = set()
    for threads in (1, 3):
        with open_session(real(), threads=threads) as session:
            texts.add(session.generate(PROMPTS[0], seed=1, max_tokens=12).wait().text)
    assert len(texts) == 1


def log_distributions(path, kernels):
    with open_session(path, plain=True, kernels=kernels) as session:
        rows = []
        for prompt in PROMPTS:
            tokens = session.tokenizer.encode(prompt, control=False)
            for start in range(1, len(tokens), 32):
                nodes = chain(tokens[start - 1], tokens[start : start + 31])
                rows += map(log_probabilities, logits_of(session.engines.cache, tokens[:start], nodes))
        return np.stack(rows)


def test_our_kernels_are_as_close_to_f16_as_llama_cpps(real):
    exact = log_distributions(real("F16"), "stock")

    def divergence(quant, kernels):
        return (np.exp(exact) * (exact - log_distributions(real(quant), kernels))).sum()

    # Without a byte dot product, the inputs to 8-bit weights are rounded a little more coarsely.
    most = 1.2 if compiler.host_instruction_set().saturates else 1.1
    for quant in ("Q8_0", "Q4_K_M"):
        assert 0 < divergence(quant, "auto") <= most * divergence(quant, "stock")


def test_a_wrong_kernel_fails_the_first_use_check(real, monkeypatch, tmp_path):
    with contextlib.closing(
        Model([Path(real())], Placement(2, kernels=compiler.host_instruction_set().name))
    ) as model:
        audit_kernels(model, list(range(1000, 1008)))

        def last_words_swapped(panel):
            block = formats.q8_0(panel)
            return block._replace(words=[*block.words[:6], *block.words[:5:-1]])

        monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path))
        monkeypatch.setitem(formats.FORMATS["Q8_0"].__dict__, "unpack", last_words_swapped)
        compiler.entry_address.cache_clear()
        try:
            with pytest.raises(KernelsUnavailable, match=r"Q8_0.*differs"):
                audit_kernels(model, list(range(1000, 1008)))
        finally:
            compiler.entry_address.cache_clear()


def test_the_converted_model_has_the_hubs_tokens_and_talks_sense(real):
    ids = json.loads(Path(hf_hub_download(SMALL_REAL_MODEL, "tokenizer.json")).read_bytes())["model"]["vocab"]
    with open_session(real("F16")) as session:
        pieces = ["It", "'s", "ĠParis", "Ġ", "1", "9", "Ċ"]
        assert session.tokenizer.encode("It's Paris 19\n", control=False) == [ids[piece] for piece in pieces]
        reply = session.generate("What is the capital of France?", temp=0, max_tokens=12)
        assert "Paris" in reply.wait().text
