"""GGUFs as Ollama publishes them: each runs like its twin in llama.cpp's layout, or says why it cannot."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from model_stores import use_private_home
from tiny_models import WIDTH

from specdec_cli import open_session
from specdec_cli.llama.binding.model import open_tokenizer

GEMMA_PROMPT = (
    "<start_of_turn>user\nBe brief<end_of_turn>\n<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
)
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 16}
_RESHAPES = []


def changed(architecture=None, settings=None, without=(), tensors=(), tokens=()):
    """Arguments for `tiny` that alter a model last of all."""

    def reshape(builder):
        builder.settings |= settings or {}
        for name in without:
            del builder.settings[name]
        builder.tensors |= {name: np.ones(WIDTH) for name in tensors}
        builder.tokens += tokens
        if architecture:
            builder.architecture = architecture
            builder.writer.kv_data[0]["general.architecture"].value = architecture

    _RESHAPES.append(reshape)  # `tiny` tells functions apart by their address, which must not be reused.
    return {"reshape": reshape}


def log_probabilities(path):
    with open_session(path, plain=True, ctx=256) as session:
        reply = session.generate("Tell me more. " * 5, raw=True, temp=0, max_tokens=4, logprobs=0).wait()
    return reply.logprobs


def published_gemma3(tiny):
    traits = changed(
        settings={"rope.local.freq_base": 500.0, "rope.global.freq_base": 2e5},
        without=["attention.layer_norm_rms_epsilon"],
        tokens=["<image_soft_token>"],
    )
    return tiny("gemma3", context=131072, **traits, **{"tokenizer.chat_template": None})


def test_gemma3_gets_its_epsilon_rope_and_vocabulary(tiny):
    settings = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 2e5, "rope.freq_base_swa": 500.0}
    scaling = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    unscaled = tiny("gemma3", context=131072, **changed(settings=settings))
    twin = tiny("gemma3", context=131072, **changed(settings=settings | scaling))
    assert log_probabilities(published_gemma3(tiny)) == log_probabilities(twin) != log_probabilities(unscaled)


def test_gemma3_gets_a_template(specdec, tiny):
    result = specdec("run", "-m", published_gemma3(tiny), "--system", "Be brief", "Hi", "--show-prompt")
    assert result.out == GEMMA_PROMPT


@pytest.mark.parametrize(
    ("kind", "published", "twin"),
    [
        ("olmo2", changed("olmo3"), {}),
        (
            "deepseek2",
            changed(
                "glm4moelite",
                {"attention.head_count_kv": 4, "attention.key_length": 48, "attention.value_length": 32},
                without=["attention.key_length_mla", "attention.value_length_mla"],
            ),
            {"tokenizer.ggml.pre": "glm4"},
        ),
        (
            "mistral3",
            changed(settings=YARN | {"rope.scaling_beta": 0.5, "rope.scaling.beta_fast": 2.0}),
            changed(settings=YARN | {"attention.temperature_scale": 0.5, "rope.scaling.yarn_beta_fast": 2.0}),
        ),
        ("qwen35", changed(settings={"rope.dimension_sections": [6, 5, 5]}), {}),
    ],
)
def test_other_names_for_metadata_give_the_same_logits(tiny, kind, published, twin):
    assert log_probabilities(tiny(kind, **published)) == log_probabilities(tiny(kind, **twin))


def test_llama3_without_a_pre_tokenizer_gets_its_own(tiny):
    def tokenised(pre_tokenizer):
        padding = [f"pad{number}" for number in range(128009 - 264)]
        metadata = {"tokenizer.ggml.pre": pre_tokenizer, "tokenizer.ggml.eos_token_id": 128001}
        path = tiny(**changed(tokens=["Hello", "123", *padding, "<|eot_id|>"]), **metadata)
        with open_tokenizer([Path(path)]) as tokenizer:
            return tokenizer.encode("Hello1234", control=False), tokenizer.eos

    tokens, end = tokenised(None)
    assert tokens == tokenised("llama-bpe")[0] != tokenised("gpt-2")[0] and end == 128009


@pytest.mark.parametrize(
    ("traits", "phrases"),
    [
        (
            changed("gemma3", {"block_count": 48}, tensors=["v.post_layernorm.weight"]),
            ["vision", "ggml-org/gemma-3-12b-it-GGUF"],
        ),
        (changed("gptoss", {"block_count": 24}), ["gptoss", "ggml-org/gpt-oss-20b-GGUF"]),
        (changed("llama4", tensors=["mm.linear_1.weight"]), ["vision", "fetch"]),
        (changed("gemma4", tensors=["a.conv.weight"]), ["audio", "fetch"]),
        (changed("qwen3next", tensors=["blk.0.ssm_dt"]), ["blk.0.ssm_dt", "fetch"]),
        (changed("lfm2"), ["output_norm.weight", "fetch"]),
        (changed("gemma3n", tensors=["per_layer_token_embd.weight"]), ["different lengths", "fetch"]),
        (changed("gemma3", tensors=["dense.0.weight"]), ["embedding model"]),
    ],
)
def test_what_cannot_load_says_why_and_what_to_fetch(specdec, tiny, tmp_path, monkeypatch, traits, phrases):
    use_private_home(tmp_path, monkeypatch)
    (tmp_path / "llama").mkdir()
    path = shutil.copy(tiny(**traits), tmp_path / "llama/published.gguf")
    problems = {model["name"]: model["problem"] for model in specdec("models", "--json").json["models"]}
    assert all(phrase in problems["published.gguf"] for phrase in phrases)
    assert specdec("run", "-m", path, "Hi").fails_with(*phrases)
    assert specdec("run", "-m", tiny(), "-md", path, "Hi").fails_with(*phrases)
