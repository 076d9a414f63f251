"""Designed heads for the model that counts through CYCLE. They read only its hidden states, never a token.

That model has each token on an axis of its own. `mirrored` turns the axis round between its two layers, so
a head that is fed the wrong layer, or the wrong position, guesses nothing.
"""

import numpy as np
from tiny_models import CYCLE, END, FFN, HEAD_SIZE, HEADS, WIDTH

BLOCK, MASK = 4, 261
SAME = np.eye(WIDTH)


def ahead(steps):
    """Moves a state on in CYCLE. At every seventh place it errs."""
    matrix = np.zeros((WIDTH, WIDTH))
    for axis in range(len(CYCLE)):
        matrix[axis + steps + 9 * (axis % 7 == 6), axis] = 1
    return matrix


def mapping(builder, block, matrix, sign=1):
    """Make a layer turn a state of 40 on one axis, with this sign, into `matrix` times that."""
    wide = np.eye(FFN, WIDTH)
    builder.tensors |= {f"{block}ffn_{name}.weight": wide * sign for name in ("gate", "up")}
    builder.tensors[f"{block}ffn_down.weight"] = (matrix - SAME) @ wide.T * sign * 40 / WIDTH
    builder.tensors[f"{block}attn_output.weight"] *= 0


def mirrored(builder):
    mapping(builder, "blk.0.", -SAME)
    mapping(builder, "blk.1.", -SAME, sign=-1)


def rename(builder, architecture):
    builder.architecture = builder.writer.arch = architecture
    builder.writer.kv_data[0].pop("general.architecture")
    builder.writer.add_architecture()


def become(builder, architecture, layers):
    """Keep one layer, and neither embeddings nor an output matrix."""
    builder.tensors = {
        name: each for name, each in builder.tensors.items() if name.startswith(("blk.0.", "output_norm"))
    }
    rename(builder, architecture)
    builder.settings |= {"block_count": 1, "target_layers": layers}
    builder.tensors["fc.weight"] = np.hstack([-SAME * (index == 1) for index in range(len(layers))])


def eagle(builder, layers=(0, 1, 0)):
    become(builder, "eagle3", list(layers))
    builder.settings["target_hidden_size"] = WIDTH
    builder.norms("blk.0.", "attn_norm_2")
    for name in "qkv":
        builder.matrix(
            f"blk.0.attn_{name}.weight", len(builder.tensors[f"blk.0.attn_{name}.weight"]), 2 * WIDTH
        )
    mapping(builder, "blk.0.", ahead(1))


def eagle_with_few_tokens(builder):
    embeddings, output = builder.tensors["token_embd.weight"], builder.tensors["output.weight"]
    eagle(builder)
    tokens = np.array([END, *CYCLE[::-1]], np.int64)
    builder.tensors |= {"d2t": tokens, "output.weight": output[tokens], "token_embd.weight": embeddings}


def dflash(builder, layers=(0, 1)):
    """Each row of the block attends to the state BLOCK positions before it, and moves that on."""
    become(builder, "dflash", list(layers))
    builder.settings |= {"block_size": BLOCK, "attention.head_count_kv": HEADS}
    builder.writer.add_mask_token_id(MASK)
    builder.norms("", "enc.output_norm")
    builder.norms("blk.0.", "attn_k_norm", size=HEAD_SIZE)
    mapping(builder, "blk.0.", SAME)
    angles = 10000.0 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
    for name, turn in (("q", -BLOCK), ("k", 0)):
        direction = np.tile([*np.cos(angles * turn), *np.sin(angles * turn)], HEADS)
        builder.tensors[f"blk.0.attn_{name}.weight"] = np.outer(direction, np.ones(WIDTH))
    builder.tensors |= {"blk.0.attn_q_norm.weight": np.full(HEAD_SIZE, 40.0), "blk.0.attn_v.weight": SAME}
    builder.tensors["blk.0.attn_output.weight"] = 20 * ahead(BLOCK - 1)


def two_heads(builder):
    """A model with two multi-token heads. The first turns the state round, which only the second expects."""
    rename(builder, "mimo2")
    builder.settings |= {"block_count": 4, "nextn_predict_layers": 2, "expert_feed_forward_length": FFN}
    builder.settings |= {"attention.sliding_window": 64, "attention.sliding_window_pattern": [1, 0, 1, 1]}
    for block, sign in (("blk.2.", -1), ("blk.3.", 1)):
        builder.llama(block, 0)
        builder.norms(block, "attn_norm", "nextn.enorm", "nextn.hnorm")
        builder.tensors[f"{block}attn_qkv.weight"] = np.vstack(
            [builder.tensors.pop(f"{block}attn_{name}.weight") for name in "qkv"]
        )
        builder.tensors[f"{block}nextn.eh_proj.weight"] = np.hstack([0 * SAME, 4 * sign * ahead(1)])
        builder.tensors[f"{block}nextn.shared_head_head.weight"] = -builder.tensors["output.weight"]


def assistant(builder, designed=True):
    """Gemma 4's assistant. It is narrower than its target, and has neither keys nor values of its own."""
    width = WIDTH - 16
    narrowed = np.eye(width, WIDTH)
    target_output = builder.tensors["output.weight"]
    rename(builder, "gemma4-assistant")
    builder.settings |= {"embedding_length": width, "embedding_length_out": WIDTH, "nextn_predict_layers": 2}
    builder.tensors = {"rope_freqs.weight": builder.tensors["rope_freqs.weight"]}
    builder.norms("", "output_norm", size=width)
    builder.matrix("token_embd.weight", len(builder.tokens), width, scale=3)
    builder.matrix("nextn.pre_projection.weight", width, 2 * WIDTH, scale=0.1)
    builder.matrix("nextn.post_projection.weight", WIDTH, width)
    shapes = {"attn_q": (WIDTH, width), "attn_output": (width, WIDTH), "ffn_down": (width, FFN)}
    shapes |= {"ffn_gate": (FFN, width), "ffn_up": (FFN, width)}
    for block in ("blk.0.", "blk.1."):
        builder.norms(block, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", size=width)
        builder.norms(block, "attn_q_norm", size=HEAD_SIZE)
        builder.norms(block, "layer_output_scale", size=1)
        for name, shape in shapes.items():
            builder.matrix(f"{block}{name}.weight", *shape)
    if designed:
        builder.tensors["nextn.pre_projection.weight"] = np.hstack([0 * narrowed, 40 * narrowed @ ahead(1)])
        builder.tensors["nextn.post_projection.weight"] = narrowed.T
        builder.tensors["token_embd.weight"] = target_output @ narrowed.T
