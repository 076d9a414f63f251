"""Small hybrids of every architecture that runs in our own memory. Their weights are random and dense."""

import gguf
import numpy as np
from tiny_heads import rename
from tiny_models import FFN, HEADS, KEY_HEADS, WIDTH

WINDOW = 24


def _with_experts(builder, layers=2):
    builder.settings |= {"expert_count": 4, "expert_used_count": 2}
    builder.settings |= {"expert_feed_forward_length": FFN, "expert_shared_feed_forward_length": FFN}
    for block in (f"blk.{layer}." for layer in range(layers)):
        for name in ("gate", "up", "down"):
            builder.tensors[f"{block}ffn_{name}_shexp.weight"] = builder.tensors.pop(
                f"{block}ffn_{name}.weight"
            )
        builder.feed_forward(block, 4)
        builder.matrix(f"{block}ffn_gate_inp.weight", 4, WIDTH)
        builder.matrix(f"{block}ffn_gate_inp_shexp.weight", WIDTH)


def qwen35moe(builder):
    rename(builder, "qwen35moe")
    _with_experts(builder)


def qwen3next(builder):
    rename(builder, "qwen3next")
    _with_experts(builder)
    halves = [builder.tensors.pop(f"blk.0.ssm_{name}.weight") for name in ("beta", "alpha")]
    builder.tensors["blk.0.ssm_ba.weight"] = np.vstack(halves)


STREAMS = 2  # of Qwen4's residual


def _mixer(builder, prefix, injects=True):
    builder.tensors[f"{prefix}_norm.weight"] = np.ones(STREAMS * WIDTH)
    builder.matrix(f"{prefix}_down.weight", 32, STREAMS * WIDTH)
    builder.matrix(f"{prefix}_up.weight", STREAMS * WIDTH, 32)
    if injects:
        builder.matrix(f"{prefix}_inject.weight", STREAMS, STREAMS * WIDTH)


def qwen4(builder, with_head=False):
    """It has an n-gram embedding, and attention that sees four blocks of four tokens."""
    layers = 3 if with_head else 2
    rename(builder, "qwen4exp")
    if with_head:
        builder.settings |= {"block_count": 3, "nextn_predict_layers": 1}
        builder.qwen35("blk.2.", 1)
        builder.norms("blk.2.", "nextn.enorm")
        builder.norms("blk.2.", "nextn.hnorm", size=STREAMS * WIDTH)
        builder.matrix("blk.2.nextn.eh_proj.weight", WIDTH, 2 * WIDTH)
        _mixer(builder, "blk.2.nextn.hc_head", injects=False)
    _with_experts(builder, layers)
    plain_norms = ("attn_norm.weight", "post_attention_norm.weight", "output_norm.weight")
    builder.tensors = {
        name: values for name, values in builder.tensors.items() if not name.endswith(plain_norms)
    }
    builder.settings |= {"hyper_connection.count": STREAMS, "hyper_connection.low_rank": 32}
    _mixer(builder, "output_hc", injects=False)
    for layer in range(layers):
        _mixer(builder, f"blk.{layer}.hc_attn")
        _mixer(builder, f"blk.{layer}.hc_ffn")
    _sparse_attention(builder, layers)
    _ngram_embedding(builder)


def _sparse_attention(builder, layers):
    builder.settings |= {"attention.indexer.head_count": 4, "attention.indexer.key_length": 64}
    builder.settings |= {"attention.indexer.top_k": 16, "attention.compress_ratios": [0, 4, 4][:layers]}
    for layer in range(1, layers):
        builder.matrix(f"blk.{layer}.indexer.q_proj.weight", 4 * 64, WIDTH)
        builder.matrix(f"blk.{layer}.indexer.k_proj.weight", 64, WIDTH)
        for name in ("q_norm", "k_norm"):
            builder.tensors[f"blk.{layer}.indexer.{name}.weight"] = builder.random.uniform(0.5, 1.5, 64)


def _ngram_embedding(builder):
    """The byte 7 stands in for the end of a text, so that random texts have some."""
    builder.settings |= {"ple.layers": [0], "ple.ngram_size": 3, "ple.heads_per_ngram": 2}
    builder.settings |= {"ple.conv_kernel": 4, "ple.eos_token_id": 7, "embedding_length_per_layer_input": 32}
    numbers = {
        "layer_multipliers": [2**63 + 12345, 2**47 + 977, 2**55 + 31],
        "head_offsets": [0, 53, 112, 173],
        "head_vocab_sizes": [53, 59, 61, 67],
    }
    for name, values in numbers.items():
        kinds = gguf.GGUFValueType
        builder.writer.add_key_value(f"qwen4exp.ple.{name}", values, kinds.ARRAY, kinds.UINT64)
    builder.matrix("per_layer_token_embd.weight", 240, 32, scale=6)
    builder.matrix("blk.0.ple_key.weight", STREAMS * WIDTH, WIDTH)
    builder.matrix("blk.0.ple_value.weight", WIDTH, WIDTH)
    builder.matrix("blk.0.ple_conv1d.weight", STREAMS * WIDTH, 4)
    builder.norms("blk.0.ple_", "norm_key", "norm_query", "norm_conv", size=STREAMS * WIDTH)


def two_recurrent_layers(builder):
    """Each layer must find its own part of a state."""
    builder.settings |= {"block_count": 3}
    builder.norms("blk.2.", "attn_norm")
    builder.qwen35("blk.2.", 0)


def lfm2_with_a_window(builder):
    builder.settings["attention.sliding_window"] = WINDOW


def lfm3(builder):
    """A convolution, a layer with a sliding window, and a layer that sees everything."""
    rename(builder, "lfm3")
    builder.norms("blk.2.", "attn_norm")
    builder.lfm2("blk.2.", 2)
    builder.tensors["output_norm.weight"] = builder.tensors.pop("token_embd_norm.weight")
    builder.settings |= {"block_count": 3, "attention.head_count_kv": [0, KEY_HEADS, KEY_HEADS]}
    builder.settings |= {"attention.sliding_window": WINDOW, "rope.freq_base_swa": 1000.0}
    builder.settings |= {"attention.sliding_window_pattern": [False, True, False]}
    builder.tensors["rope_freqs.weight"] = np.ones(16)
    for block in ("blk.1.", "blk.2."):
        builder.matrix(f"{block}attn_gate.weight", HEADS, WIDTH)


# The kind of model to start from, and what turns it into this one.
HYBRIDS = {
    "qwen35": ("qwen35", two_recurrent_layers),
    "qwen35moe": ("qwen35", qwen35moe),
    "qwen3next": ("qwen35", qwen3next),
    "qwen4": ("qwen35", qwen4),
    "lfm2": ("lfm2", lfm2_with_a_window),
    "lfm3": ("lfm2", lfm3),
}
