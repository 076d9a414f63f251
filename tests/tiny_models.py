"""Small GGUF files with random or designed weights, for every kind of cache."""

import re

import gguf
import numpy as np

WIDTH, HEADS, KEY_HEADS, HEAD_SIZE, FFN = 128, 4, 2, 32, 256
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n\n"  # Jinja drops one closing newline
)
CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>"]
BOS, START, END, THINK, END_THINK, EXTRA = 256, 257, 258, 259, 260, 262
CYCLE = bytes(range(33, 127))  # what a designed model counts through


def byte_tokens():
    """Token n is byte n, spelt as byte-level BPE spells it."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]


class Builder:
    def __init__(self, path, architecture, seed, tokens, split):
        self.writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
        self.architecture, self.random, self.tokens = architecture, np.random.default_rng(seed), tokens
        self.tensors, self.settings = {}, {}
        self.quantised = True

    def matrix(self, name, *shape, scale=1.0):
        self.tensors[name] = self.random.normal(0, scale / shape[-1] ** 0.5, shape)

    def norms(self, prefix, *names, size=WIDTH):
        self.tensors |= {f"{prefix}{name}.weight": np.ones(size) for name in names}

    def attention(self, block, gated=False, normed=False):
        self.matrix(f"{block}attn_q.weight", HEADS * HEAD_SIZE * (1 + gated), WIDTH, scale=2)
        self.matrix(f"{block}attn_k.weight", KEY_HEADS * HEAD_SIZE, WIDTH)
        self.matrix(f"{block}attn_v.weight", KEY_HEADS * HEAD_SIZE, WIDTH)
        self.matrix(f"{block}attn_output.weight", WIDTH, HEADS * HEAD_SIZE)
        if normed:
            self.norms(block, "attn_q_norm", "attn_k_norm", size=HEAD_SIZE)

    def feed_forward(self, block, *experts):
        suffix = "_exps.weight" if experts else ".weight"
        self.matrix(f"{block}ffn_gate{suffix}", *experts, self.ffn, WIDTH)
        self.matrix(f"{block}ffn_up{suffix}", *experts, self.ffn, WIDTH)
        self.matrix(f"{block}ffn_down{suffix}", *experts, WIDTH, self.ffn)

    def llama(self, block, layer, *experts):
        self.norms(block, "ffn_norm")
        self.attention(block)
        self.feed_forward(block, *experts)

    def experts(self, block, layer):
        self.settings |= {"expert_count": 4, "expert_used_count": 2}
        self.matrix(f"{block}ffn_gate_inp.weight", 4, WIDTH)
        self.llama(block, layer, 4)

    def gemma2(self, block, layer):
        self.settings |= {"attention.sliding_window": 16, "attn_logit_softcapping": 5.0}
        self.norms(block, "post_attention_norm", "post_ffw_norm")
        self.llama(block, layer)

    def gemma3(self, block, layer):
        self.settings |= {"attention.sliding_window": 16, "attention.sliding_window_pattern": 2}
        self.norms(block, "post_attention_norm", "post_ffw_norm")
        self.norms(block, "attn_q_norm", "attn_k_norm", size=HEAD_SIZE)
        self.llama(block, layer)

    def gemma4(self, block, layer):
        self.gemma3(block, layer)
        self.settings |= {
            "attention.sliding_window_pattern": [True, False],
            "embedding_length_per_layer_input": 0,
        }
        self.settings |= {f"attention.{name}_length_swa": HEAD_SIZE for name in ("key", "value")}
        self.settings |= {f"attention.{name}_length": HEAD_SIZE for name in ("key", "value")}
        self.tensors["rope_freqs.weight"] = np.ones(HEAD_SIZE // 2)

    def olmo2(self, block, layer):
        self.settings |= {"attention.sliding_window": 16, "attention.sliding_window_pattern": [True, False]}
        self.norms(block, "post_attention_norm", "post_ffw_norm", "attn_q_norm")
        self.norms(block, "attn_k_norm", size=KEY_HEADS * HEAD_SIZE)
        self.attention(block)
        self.feed_forward(block)

    def mistral3(self, block, layer):
        self.llama(block, layer)

    def deepseek2(self, block, layer):
        """Latent attention."""
        rank, rope = 64, 16
        self.settings |= {
            "attention.head_count_kv": 1,
            "rope.dimension_count": rope,
            "leading_dense_block_count": 2,
        }
        self.settings |= {
            "expert_feed_forward_length": FFN,
            "expert_shared_count": 1,
            "vocab_size": len(self.tokens),
        }
        sizes = {"q_lora_rank": rank, "kv_lora_rank": rank, "key_length": rank + rope, "value_length": rank}
        sizes |= {"key_length_mla": HEAD_SIZE + rope, "value_length_mla": HEAD_SIZE}
        self.settings |= {f"attention.{name}": size for name, size in sizes.items()}
        shapes = {
            "q_a": (rank, WIDTH),
            "q_b": (HEADS * (HEAD_SIZE + rope), rank),
            "kv_a_mqa": (rank + rope, WIDTH),
        }
        shapes |= {"k_b": (HEADS, rank, HEAD_SIZE), "v_b": (HEADS, HEAD_SIZE, rank), "output": (WIDTH, WIDTH)}
        for name, shape in shapes.items():
            self.matrix(f"{block}attn_{name}.weight", *shape)
        self.norms(block, "attn_q_a_norm", "attn_kv_a_norm", size=rank)
        self.norms(block, "ffn_norm")
        self.feed_forward(block)

    def gpt2(self, block, layer):
        self.settings |= {"attention.layer_norm_epsilon": 1e-5, "attention.head_count_kv": HEADS}
        self.matrix("position_embd.weight", self.settings["context_length"], WIDTH)
        self.norms(block, "ffn_norm")
        shapes = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH)}
        for name, shape in (shapes | {"ffn_up": (FFN, WIDTH), "ffn_down": (WIDTH, FFN)}).items():
            self.matrix(f"{block}{name}.weight", *shape)
            self.tensors[f"{block}{name}.bias"] = np.zeros(shape[0])
        for name in (f"{block}attn_norm", f"{block}ffn_norm", "output_norm"):
            self.tensors[f"{name}.bias"] = np.zeros(WIDTH)

    def mamba(self, block, layer):
        inner, state, rank = 2 * WIDTH, 16, 32
        self.settings |= {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": state}
        self.settings |= {"ssm.time_step_rank": rank, "attention.head_count": 0, "attention.head_count_kv": 0}
        self.matrix(f"{block}ssm_in.weight", 2 * inner, WIDTH)
        self.matrix(f"{block}ssm_conv1d.weight", inner, 4)
        self.matrix(f"{block}ssm_x.weight", rank + 2 * state, inner)
        self.matrix(f"{block}ssm_dt.weight", inner, rank)
        self.matrix(f"{block}ssm_out.weight", WIDTH, inner)
        self.tensors |= {f"{block}{name}": np.zeros(inner) for name in ("ssm_conv1d.bias", "ssm_dt.bias")}
        self.tensors |= {f"{block}ssm_a": np.full((inner, state), -0.1), f"{block}ssm_d": np.ones(inner)}

    def lfm2(self, block, layer):
        self.settings |= {"shortconv.l_cache": 3, "attention.head_count_kv": [0, KEY_HEADS]}
        self.norms(block, "ffn_norm")
        self.feed_forward(block)
        if layer:
            self.attention(block, normed=True)
        else:
            self.matrix(f"{block}shortconv.conv.weight", WIDTH, 3)
            self.matrix(f"{block}shortconv.in_proj.weight", 3 * WIDTH, WIDTH)
            self.matrix(f"{block}shortconv.out_proj.weight", WIDTH, WIDTH)

    def qwen35(self, block, layer):
        self.settings |= {"ssm.conv_kernel": 4, "ssm.inner_size": WIDTH, "ssm.state_size": 32}
        self.settings |= {"ssm.time_step_rank": 4, "ssm.group_count": 2, "full_attention_interval": 2}
        self.settings |= {"rope.dimension_sections": [6, 5, 5, 0]}
        self.norms(block, "post_attention_norm")
        self.feed_forward(block)
        if layer:
            self.attention(block, gated=True, normed=True)
            return
        shapes = {"attn_qkv": 2 * WIDTH, "attn_gate": WIDTH, "ssm_beta": 4, "ssm_alpha": 4, "ssm_out": WIDTH}
        for name, rows in shapes.items():
            self.matrix(f"{block}{name}.weight", rows, WIDTH)
        self.matrix(f"{block}ssm_conv1d.weight", 2 * WIDTH, 4)
        self.norms(block, "ssm_norm", size=32)
        self.tensors |= {f"{block}ssm_dt.bias": np.zeros(4), f"{block}ssm_a": np.full(4, -0.1)}

    def follow(self, successors):
        """Make each token call for its successor, whatever came before. Others call for the first."""
        axes = np.zeros(len(self.tokens), int)
        axes[list(successors)] = np.arange(1, len(successors) + 1)
        self.tensors["token_embd.weight"] = np.eye(WIDTH)[axes] * 40
        self.tensors["output.weight"] = np.zeros((len(self.tokens), WIDTH))
        for axis, successor in enumerate([next(iter(successors)), *successors.values()]):
            self.tensors["output.weight"][successor, axis] = 2

    def head(self):
        """It reads only the hidden state, and moves it one step on in CYCLE; at every seventh it errs."""
        self.settings |= {"nextn_predict_layers": 1, "block_count": 3}
        self.norms("blk.2.", "attn_norm", "nextn.enorm", "nextn.hnorm")
        self.qwen35("blk.2.", 2)
        projection = np.zeros((WIDTH, 2 * WIDTH))
        for axis in range(len(CYCLE)):
            projection[axis + 1 + 9 * (axis % 7 == 6), WIDTH + axis] = 4
        self.tensors["blk.2.nextn.eh_proj.weight"] = projection

    def write(self, metadata):
        writer = self.writer
        for key, value in (
            {f"{self.architecture}.{key}": each for key, each in self.settings.items()} | metadata
        ).items():
            adders = {
                bool: writer.add_bool,
                int: writer.add_uint32,
                float: writer.add_float32,
                str: writer.add_string,
            }
            adders.get(type(value), writer.add_array)(key, value)
        writer.add_token_list(self.tokens)
        writer.add_token_types([self.kinds.get(token, 1) for token in self.tokens])
        for name, values in self.tensors.items():
            if values.dtype == np.int64:
                writer.add_tensor(name, values)
                continue
            packed = values.ndim > 1 and values.shape[-1] % 32 == 0 and "gate_inp" not in name
            kind = gguf.GGMLQuantizationType["Q8_0" if packed and self.quantised else "F32"]
            writer.add_tensor(name, gguf.quantize(values.astype("f4"), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def write_model(
    path,
    kind="llama",
    *,
    seed=0,
    blur=0.0,
    says=None,
    head=None,
    rename=None,
    padding=0,
    controls=(),
    markers=(),
    words=(),
    sentencepiece=False,
    shift=0,
    ballast=0,
    context=2048,
    split=0,
    reshape=None,
    quantised=True,
    **metadata,
):
    """`says` is the bytes or tokens, all different, that the model answers. `head` is "with" or "only".

    `blur` makes a model that mostly agrees with the one of the same seed. `controls` and `markers` are more
    special tokens, from id EXTRA on: those that print as nothing, and then those that print.

    `words` are further ordinary tokens, and `shift` moves the ids of the bytes. With those, `says` may be
    text. `ballast` adds about that many bytes of weights. `reshape` gets the builder last of all.
    """
    tokens = [*byte_tokens(), *CONTROLS, "<think>", "</think>", "zq", *controls, *markers]
    tokens += (*(f"pad{n}" for n in range(padding)), *words)
    spelt = [f"<0x{byte:02X}>" for byte in range(256)] if sentencepiece else byte_tokens()
    tokens[:256] = spelt[shift:] + spelt[:shift]
    if isinstance(says, str):
        parts = re.findall("|".join([*map(re.escape, words), "."]), says)
        says = [tokens.index(part if part in words else spelt[ord(part)]) for part in parts]
    if sentencepiece:
        metadata |= {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.pre": None,
            "tokenizer.ggml.merges": None,
        }
    builder = Builder(
        path, "llama" if kind == "experts" else kind, seed, rename(tokens) if rename else tokens, split
    )
    builder.kinds = dict.fromkeys([*CONTROLS, *controls], 3) | dict.fromkeys(
        ["<think>", "</think>", *markers], 4
    )
    builder.kinds |= dict.fromkeys(spelt, 6) if sentencepiece else {}
    builder.quantised = quantised
    builder.ffn = FFN + ballast // (6 * WIDTH * 32) * 32
    builder.settings = {
        "block_count": 2,
        "context_length": context,
        "embedding_length": WIDTH,
        "feed_forward_length": builder.ffn,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KEY_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    for layer in range(2):
        builder.norms(f"blk.{layer}.", "attn_norm")
        getattr(builder, kind)(f"blk.{layer}.", layer)
    builder.norms("", "token_embd_norm" if kind == "lfm2" else "output_norm")
    builder.matrix("token_embd.weight", len(tokens), WIDTH, scale=0.7 if kind == "gemma2" else 8)
    if kind != "gemma2":
        builder.matrix("output.weight", len(tokens), WIDTH, scale=3)
    builder.tensors.get("output.weight", builder.tensors["token_embd.weight"])[BOS : END + 1] = 0  # never end
    for name in ("blk.0.attn_norm.weight", "blk.1.attn_norm.weight"):
        builder.tensors[name] += builder.random.normal(0, blur, WIDTH)
        if kind == "olmo2":  # It normalises only after attention.
            del builder.tensors[name]
    if says:
        builder.follow(dict(zip(says, [*says[1:], END])))
    if head:
        builder.head()
    if reshape:
        reshape(builder)
    if head == "only":
        builder.tensors = {
            name: each for name, each in builder.tensors.items() if name[:6] not in ("blk.0.", "blk.1.")
        }
    defaults = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.merges": ["z q"],
    }
    defaults |= {
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.chat_template": CHATML,
    }
    builder.write({key: value for key, value in (defaults | metadata).items() if value is not None})
    return path
