"""The files of a Hub repo that has a small model as safetensors."""

import json

import numpy as np
from tiny_models import CHATML, CONTROLS, byte_tokens

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 260,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 512,
}


def safetensors_file():
    shapes = {"embed_tokens": (260, 64), "norm": (64,)}
    shapes |= {f"layers.0.{name}_layernorm": (64,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.mlp.{name}_proj": (64, 64) for name in ("up", "gate", "down")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (32 if name in "kv" else 64, 64) for name in "qkvo"}
    header = {}
    data = b""
    for name, shape in shapes.items():
        # Every value of a row tells its index, so that the order of rows can be read back.
        values = ((np.indices(shape)[0] + 1) / 64).astype("f2").tobytes()
        offsets = [len(data), len(data + values)]
        header[f"model.{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
        data += values
    head = json.dumps(header).encode()
    return len(head).to_bytes(8, "little") + head + data


def safetensors_repo(**changes):
    ids = {text: n for n, text in enumerate([*byte_tokens(), *CONTROLS, "zq"])}
    tokenizer = {
        "model": {"type": "BPE", "vocab": ids, "merges": ["z q"]},
        "added_tokens": [{"id": ids[text], "content": text, "special": True} for text in CONTROLS],
        "pre_tokenizer": {"type": "ByteLevel"},
    }
    files = {
        "config.json": CONFIG | changes,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"chat_template": CHATML, "eos_token": "<|im_end|>"},
    }
    encoded = {name: json.dumps(content).encode() for name, content in files.items()}
    return encoded | {"model.safetensors": safetensors_file()}
