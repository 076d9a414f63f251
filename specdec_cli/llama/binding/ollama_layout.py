"""How the GGUFs that Ollama publishes differ from llama.cpp's.

Ollama translates such files as it loads them. We can correct metadata, but we cannot change tensors.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from .header import END_OF_TURN_IN_LLAMA3, Header

type Metadata = dict[str, Any]

_ARCHITECTURE = "general.architecture"
_PRE_TOKENIZER = "tokenizer.ggml.pre"
_END_OF_TEXT_IN_LLAMA3 = 128001
_SCALED_GEMMA3_CONTEXT = 131072  # The sizes that reach this stretch their positions eightfold.
_GEMMA3_MARKS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
# Gemma has no system role, so a system message is a turn of the user's.
_GEMMA3_TEMPLATE = (
    "{% for message in messages %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{{ message.content }}<end_of_turn>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)

# Ollama keeps these in the model's own file, where llama.cpp refuses any tensor that it does not use.
_PROJECTOR_TENSOR = re.compile(r"(v|a|s|mm|model\.vision_tower)\.")
_WITH_PROJECTORS = {
    *("gemma3", "gemma3n", "gemma4", "llama4", "mistral3", "deepseekocr", "glmocr", "nemotron_h_omni"),
    *("qwen25vl", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
}
# By architecture, a pattern for the tensors that llama.cpp knows under other names.
_MISNAMED_TENSORS = {
    "gemma4": r"\.per_expert_scale$",
    "glmocr": r"\.attn_out\.",
    "gptoss": r"\.attn_out\.|\.attn_sinks$|\.ffn_norm\.",
    "laguna": r"\.attn_g\.",
    "lfm2": r"^output_norm\.",
    "nemotron_h_moe": r"\.ffn_latent_(in|out)\.|^mtp\.",
    "qwen35": r"\.ssm_dt$|^mtp\.",
    "qwen35moe": r"\.ssm_dt$|^mtp\.",
    "qwen3next": r"\.ssm_dt$",
}
_OLLAMAS_OWN_ARCHITECTURES = {"deepseekocr", "glmocr", "gptoss", "mllama", "nemotron_h_omni", "qwen25vl"}


class Corrections(NamedTuple):
    metadata: Metadata  # keys to add or replace
    vocabulary_size: int  # tokens past this many are dropped


def obstacle(header: Header) -> str | None:
    """Say what keeps llama.cpp from loading a file in Ollama's layout, even with its metadata corrected."""
    architecture = _architecture(header)
    if architecture in _WITH_PROJECTORS and any(map(_PROJECTOR_TENSOR.match, header.tensor_bytes)):
        return "vision or audio tensors inside"
    if architecture in _OLLAMAS_OWN_ARCHITECTURES:
        return f"the architecture {architecture}"
    if architecture in _MISNAMED_TENSORS:
        for name in header.tensor_bytes:
            if re.search(_MISNAMED_TENSORS[architecture], name):
                return f"other names for tensors, such as {name}"
    if architecture == "gemma3n" and len(set(header.embedding_rows.values())) > 1:
        return "embedding tables of different lengths"
    return None


def corrections(header: Header) -> Corrections | None:
    """Return None for a file that llama.cpp reads rightly as it is."""
    correct = _CORRECTORS.get(_architecture(header))
    if not correct or header.metadata.get("split.count"):  # Ollama publishes no split files.
        return None
    changes = {
        key: value
        for key, value in correct(header).items()
        if value is not None and value != header.metadata.get(key)
    }
    size = header.vocabulary_size
    if correct is _gemma3:  # Its tokenizer may end in image tokens that have no embedding.
        size = min(size, header.embedding_rows.get("token_embd.weight", size))
    return Corrections(changes, size) if changes or size < header.vocabulary_size else None


def _gemma3(header: Header) -> Metadata:
    metadata = header.metadata
    epsilon = "gemma3.attention.layer_norm_rms_epsilon"
    if epsilon in metadata and not any(key in metadata for key in _GEMMA3_MARKS):
        return {}
    defaults = {
        epsilon: 1e-6,
        "gemma3.rope.freq_base": metadata.get("gemma3.rope.global.freq_base", 1e6),
        "gemma3.rope.freq_base_swa": metadata.get("gemma3.rope.local.freq_base", 1e4),
        "tokenizer.chat_template": _GEMMA3_TEMPLATE,
    }
    context = metadata.get("gemma3.context_length")
    if isinstance(context, int) and context >= _SCALED_GEMMA3_CONTEXT:
        defaults |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    return _absent(defaults, header)


def _gemma4(header: Header) -> Metadata:
    is_mislabelled = header.metadata.get("tokenizer.ggml.model") == "llama"
    return {"tokenizer.ggml.model": "gemma4"} if is_mislabelled else {}


def _llama(header: Header) -> Metadata:
    """Early Llama 3 files name no pre-tokenizer, and end a text where they should end a turn."""
    if header.token_sample.get(END_OF_TURN_IN_LLAMA3) != b"<|eot_id|>":
        return {}
    changes = _pre_tokenizer("llama-bpe", header)
    # A base model that llama.cpp converted also ends a text there, and is right to.
    if changes and header.metadata.get("tokenizer.ggml.eos_token_id") in (None, _END_OF_TEXT_IN_LLAMA3):
        changes["tokenizer.ggml.eos_token_id"] = END_OF_TURN_IN_LLAMA3
    return changes


def _mistral3(header: Header) -> Metadata:
    old_names = {
        "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
        "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
        "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
        "attention.temperature_scale": "rope.scaling_beta",
    }
    changes = _renamed_settings(old_names, header)
    if header.metadata.get("tokenizer.ggml.model") == "gpt2":
        changes |= _pre_tokenizer("tekken", header)
    return changes


def _laguna(header: Header) -> Metadata:
    old_names = {
        "rope.dimension_count_swa": "rope.swa.dimension_count",
        "rope.freq_base_swa": "rope.swa.freq_base",
    }
    return _renamed_settings(old_names, header)


def _qwen3vl(header: Header) -> Metadata:
    return _absent({f"{_architecture(header)}.rope.dimension_sections": [24, 20, 20, 0]}, header)


def _qwen35(header: Header) -> Metadata:
    key = f"{_architecture(header)}.rope.dimension_sections"
    match header.metadata.get(key):
        case [time, height, width]:
            return {key: [time, height, width, 0]}
    return {}


def _olmo3(header: Header) -> Metadata:
    return _as_architecture("olmo2", header)


def _glm4moelite(header: Header) -> Metadata:
    """This architecture is DeepSeek's latent attention, whose sizes llama.cpp gives for one shared head."""
    settings = _as_architecture("deepseek2", header)
    head_size = settings.get("deepseek2.attention.key_length")
    rank = settings.get("deepseek2.attention.kv_lora_rank")
    rotated = settings.get("deepseek2.rope.dimension_count")
    if not (isinstance(rank, int) and isinstance(rotated, int)):
        return {}
    end_tokens = header.metadata.get("tokenizer.ggml.eos_token_ids") or []
    other_ends = dict(zip(("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"), end_tokens[1:]))
    return {
        **settings,
        "deepseek2.attention.head_count_kv": 1,
        "deepseek2.attention.key_length": rank + rotated,
        "deepseek2.attention.value_length": rank,
        "deepseek2.attention.key_length_mla": head_size,
        "deepseek2.attention.value_length_mla": settings.get("deepseek2.attention.value_length", head_size),
        _PRE_TOKENIZER: "glm4",
        **_absent(other_ends, header),
    }


_CORRECTORS: dict[str, Callable[[Header], Metadata]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moelite": _glm4moelite,
    "laguna": _laguna,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo3": _olmo3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3vl": _qwen3vl,
    "qwen3vlmoe": _qwen3vl,
}


def _architecture(header: Header) -> str:
    return str(header.metadata.get(_ARCHITECTURE))


def _absent(defaults: Metadata, header: Header) -> Metadata:
    return {key: value for key, value in defaults.items() if key not in header.metadata}


def _pre_tokenizer(name: str, header: Header) -> Metadata:
    is_unnamed = header.metadata.get(_PRE_TOKENIZER) in (None, "", "default")
    return {_PRE_TOKENIZER: name} if is_unnamed else {}


def _renamed_settings(old_names: dict[str, str], header: Header) -> Metadata:
    prefix = _architecture(header)
    values = {f"{prefix}.{new}": header.metadata.get(f"{prefix}.{old}") for new, old in old_names.items()}
    return _absent(values, header)


def _as_architecture(name: str, header: Header) -> Metadata:
    settings: Metadata = {_ARCHITECTURE: name}
    for key, value in header.metadata.items():
        prefix, _, setting = key.partition(".")
        if prefix == _architecture(header):
            settings[f"{name}.{setting}"] = value
    return settings
