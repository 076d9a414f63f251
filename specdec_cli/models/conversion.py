"""Safetensors of the Llama and SmolLM3 architectures to GGUF, a tensor at a time and without PyTorch."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray

from ..base.errors import SpecdecError
from .vocabulary import pre_tokenizer_name, write_vocabulary

Floats = NDArray[np.float32]
_Kind = gguf.GGMLQuantizationType
_ARCHITECTURES = {"LlamaForCausalLM": "llama", "SmolLM3ForCausalLM": "smollm3"}
_SAMPLING_NAMES = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class Conversion:
    def __init__(self, repo: str, folder: Path) -> None:
        """Refuse, from the folder's small files alone, what would not convert faithfully."""
        self._repo = repo
        self._folder = folder
        config = self._read("config.json")
        self._config = config
        self._tokenizer = self._read("tokenizer.json")
        self._rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self._rope_kind = self._rope.get("rope_type") or self._rope.get("type") or "default"
        declared = ", ".join(config.get("architectures") or ["unknown"])
        if declared not in _ARCHITECTURES:
            raise self._refusal(f"the architecture {declared}")
        self._architecture = _ARCHITECTURES[declared]
        if self._architecture == "smollm3" and not self._has_smollm3_layers():
            raise self._refusal("sliding windows, or layers without RoPE other than every fourth")
        if config.get("quantization_config") or config.get("hidden_act", "silu") != "silu":
            raise self._refusal("quantised weights or an unusual activation")
        if self._rope_kind not in ("default", "llama3"):
            raise self._refusal(f"{self._rope_kind} RoPE scaling")
        if not pre_tokenizer_name(self._tokenizer, self._architecture):
            raise self._refusal("a kind of tokenizer")
        self._heads = config["num_attention_heads"]
        self._key_heads = config.get("num_key_value_heads") or self._heads
        self._head_size = config.get("head_dim") or config["hidden_size"] // self._heads
        self._rope_base = self._rope.get("rope_theta") or config.get("rope_theta", 10000.0)

    def write(self, sources: list[Path], destination: Path, precision: str) -> None:
        writer = gguf.GGUFWriter(destination, self._architecture)
        self._write_settings(writer, precision)
        write_vocabulary(writer, self._folder, self._tokenizer, self._config["vocab_size"])
        tensors = self._tensors(sources)
        kinds = {}
        for name, tensor in tensors.items():
            is_matrix = len(tensor.shape) > 1
            kinds[name] = _Kind[precision] if is_matrix else _Kind.F32
            size = int(np.prod(tensor.shape)) * gguf.GGML_QUANT_SIZES[kinds[name]][1]
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kinds[name])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in tensors.items():
                writer.write_tensor_data(gguf.quantize(self._values(name, tensor), kinds[name]))
        finally:
            writer.close()

    def _has_smollm3_layers(self) -> bool:
        """Return whether the layers are as llama.cpp takes SmolLM3's to be, whatever a GGUF says."""
        config = self._config
        if config.get("use_sliding_window"):
            return False
        if not config.get("no_rope_layers"):
            return bool(config.get("no_rope_layer_interval", 4) == 4)
        # Despite its name, the list has a 1 for each layer that has RoPE.
        usual = [0 if layer % 4 == 3 else 1 for layer in range(config["num_hidden_layers"])]
        return bool(config["no_rope_layers"] == usual)

    def _tensors(self, sources: list[Path]) -> dict[str, Any]:
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        tensors: dict[str, Any] = {}
        if self._rope_kind == "llama3":
            tensors["rope_freqs.weight"] = self._llama3_factors()
        for source in sources:
            try:
                stored = SafetensorsLocal(source).tensors
            except ValueError as error:
                raise _damaged(source, error) from None
            for name, tensor in stored.items():
                if name.endswith("rotary_emb.inv_freq"):
                    continue
                renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
                if not renamed or tensor.dtype not in ("F32", "F16", "BF16"):
                    raise self._refusal(f"the {tensor.dtype} tensor {name}")
                tensors[renamed] = tensor
        return tensors

    def _values(self, name: str, tensor: Any) -> Floats:
        if isinstance(tensor, np.ndarray):
            return tensor
        values: Floats = gguf.dequantize(tensor.mmap_bytes(), _Kind[tensor.dtype]).reshape(tensor.shape)
        role = name.split(".")[-2]
        if role in ("attn_q", "attn_k"):
            heads = self._heads if role == "attn_q" else self._key_heads
            # Transformers rotates a head's first half against its second; llama.cpp rotates neighbours.
            return values.reshape(heads, 2, self._head_size // 2, -1).swapaxes(1, 2).reshape(values.shape)
        return values

    def _llama3_factors(self) -> Floats:
        """Slow rotations are stretched by the whole factor, fast ones not at all, the rest in part."""
        rope = self._rope
        size = self._head_size
        wavelengths = 2 * np.pi * self._rope_base ** (np.arange(0, size, 2) / size)
        turns = rope["original_max_position_embeddings"] / wavelengths
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)

    def _write_settings(self, writer: Any, precision: str) -> None:
        config = self._config
        writer.add_name(self._repo.partition("/")[2])
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if precision == "F32" else f"MOSTLY_{precision}"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._key_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._rope_base)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_vocab_size(config["vocab_size"])
        generation = self._read("generation_config.json")
        for key, name in _SAMPLING_NAMES.items():
            if generation.get(key) is not None:
                getattr(writer, f"add_sampling_{name}")(generation[key])

    def _read(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except ValueError as error:
            raise _damaged(path, error) from None

    def _refusal(self, feature: str) -> SpecdecError:
        return SpecdecError(
            f"{self._repo} has no GGUF and has {feature}, which specdec does not convert",
            "use a GGUF repo of it",
            "convert it with llama.cpp's convert_hf_to_gguf.py",
        )


def _damaged(path: Path, error: ValueError) -> SpecdecError:
    return SpecdecError(f"{path} is damaged ({error})", "delete it to fetch it again")
