"""Small hybrids of every architecture that runs in our own memory. Their weights are random and dense."""

import numpy as np
from tiny_heads import rename
from tiny_models import FFN, HEADS, KEY_HEADS, WIDTH

WINDOW = 24


def _with_experts(builder):
    builder.settings |= {"expert_count": 4, "expert_used_count": 2}
    builder.settings |= {"expert_feed_forward_length": FFN, "expert_shared_feed_forward_length": FFN}
    for block in ("blk.0.", "blk.1."):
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
    "lfm2": ("lfm2", lfm2_with_a_window),
    "lfm3": ("lfm2", lfm3),
}
