"""A GGUF on disk, with all its shards, as far as headers can tell."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..base.errors import BadFile
from ..llama.binding import ollama_layout
from ..llama.binding.header import Header, read_header
from .modelfile import Modelfile

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.IGNORECASE)

_POOLINGS = range(1, 16)  # 0 is none, and "unspecified" is stored as -1 or as 2**32 - 1
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model; run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, not the model; download the file itself",
    rb'(?s).{8}\{\s*"': (
        "a safetensors file; name its Hub repo, or convert it with llama.cpp's convert_hf_to_gguf.py"
    ),
    rb"lmgg|fmgg|tjgg": "in the old GGML format; fetch a GGUF of the model",
    rb"\x00*\Z": "empty or all zeros, as a failed download is; download it again",
}
_OTHER_ARCHITECTURES = {
    "clip": "a vision or audio projector",
    "gemma4-assistant": "a Gemma 4 assistant draft head, which specdec cannot run",
}
_TRAINED_HEADS = {"eagle3": "an EAGLE-3", "dflash": "a DFlash"}
# Heads that share DFlash's architecture, each with a tensor or a setting that only it has.
_DFLASH_VARIANTS = {
    "markov_w1.weight": "a DSpark",
    "selector_hidden.weight": "a DFlash2",
    "lilicorr.hidden_size": "a LiliCorr",
    "dflash.hyper_connection.count": "a DeepSeek V4",
    "dflash.attention.kv_lora_rank": "a Mistral Large 4",
}
_OTHER_TYPES = {
    "mmproj": _OTHER_ARCHITECTURES["clip"],
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
}
# Hub repos with GGUFs that llama.cpp reads, by Ollama's architecture and the number of layers.
_REPLACEMENTS = {
    ("gemma3", 34): "ggml-org/gemma-3-4b-it-GGUF",
    ("gemma3", 48): "ggml-org/gemma-3-12b-it-GGUF",
    ("gemma3", 62): "ggml-org/gemma-3-27b-it-GGUF",
    ("gptoss", 24): "ggml-org/gpt-oss-20b-GGUF",
    ("gptoss", 36): "ggml-org/gpt-oss-120b-GGUF",
}


@dataclass
class ModelFile:
    shards: list[Path]
    header: Header  # the first shard's, as it is on disk
    tensor_bytes: dict[str, int]  # of all shards
    modelfile: Modelfile = field(default_factory=Modelfile)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """As llama.cpp gets it, which is with corrections for a file in Ollama's layout."""
        corrections = ollama_layout.corrections(self.header)
        return self.header.metadata | corrections.metadata if corrections else self.header.metadata

    @property
    def chat_template(self) -> str:
        """Empty if it has none."""
        key = "tokenizer.chat_template"
        return str(self.metadata.get(key) or self.metadata.get(f"{key}.tool_use") or "")

    @property
    def path(self) -> Path:
        return self.shards[0]

    @property
    def size(self) -> int:
        return sum(self.tensor_bytes.values())

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def layers(self) -> int:
        return self.number("block_count")

    @property
    def trained_context(self) -> int:
        return self.number("context_length")

    @property
    def default_context(self) -> int:
        """Like Ollama, we hold a Modelfile's context to what the model was trained on."""
        return min(int(self.modelfile.setup_options.get("ctx", self.trained_context)), self.trained_context)

    @property
    def has_head(self) -> bool:
        """Whether it holds multi-token-prediction layers. The metadata may say so when it does not."""
        first = self.layers - self.number("nextn_predict_layers")
        return f"blk.{first}.nextn.eh_proj.weight" in self.tensor_bytes

    @property
    def is_head_only(self) -> bool:
        return self.head_kind is not None

    @property
    def head_kind(self) -> str | None:
        """With its article, if the file is only a head for some other model."""
        trunkless = self.has_head and not any(name.startswith("blk.0.") for name in self.tensor_bytes)
        return _TRAINED_HEADS.get(self.architecture) or ("a multi-token" if trunkless else None)

    @property
    def cache_bytes_per_token(self) -> int:
        """An estimate: 16-bit keys and values in each layer that has attention."""
        heads = self.number("attention.head_count")
        size = self.number("embedding_length") // max(heads, 1)
        pair = (self.number("attention.key_length") or size) + (self.number("attention.value_length") or size)
        recurrent = {
            name.split(".")[1] for name in self.tensor_bytes if re.search(r"\.(ssm_|shortconv)", name)
        }
        attending = self.layers - sum(
            f"blk.{layer}.attn_output.weight" not in self.tensor_bytes for layer in recurrent
        )
        return 2 * pair * (self.number("attention.head_count_kv") or heads) * attending

    def setting(self, name: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{name}")

    def number(self, name: str) -> int:
        """An integer setting: 0 if absent, and the largest if it is given by layer."""
        value = self.setting(name)
        return int(max(value) if isinstance(value, list) else value if isinstance(value, int) else 0)

    def other_kind(self) -> str | None:
        """What the file is, if not a model or a head that we can generate with."""
        declared = str(self.header.metadata.get("general.type"))
        if kind := _OTHER_ARCHITECTURES.get(self.architecture) or _OTHER_TYPES.get(declared):
            return kind
        marks = (*self.tensor_bytes, *self.header.metadata) if self.architecture == "dflash" else ()
        if variant := next(filter(None, map(_DFLASH_VARIANTS.get, marks)), None):
            return f"{variant} draft head, which specdec cannot run"
        if self.architecture in _TRAINED_HEADS:
            layers = self.setting("target_layers")
            return (
                None
                if isinstance(layers, list)
                else f"{self.head_kind} draft head that names no layers to read"
            )
        pools = self.number("pooling_type") in _POOLINGS or "dense.0.weight" in self.tensor_bytes
        if pools or self.setting("attention.causal") is False:
            return "an embedding model, or another that reads its text both ways"
        if not (self.tensor_bytes and self.layers and self.trained_context):
            return "a GGUF without a language model's weights"
        return None

    def layout_problem(self) -> str | None:
        """Why llama.cpp cannot load this file of Ollama's, and what to fetch instead."""
        if not (obstacle := ollama_layout.obstacle(self.header)):
            return None
        repo = _REPLACEMENTS.get((self.architecture, self.layers))
        example = f"such as {repo}" if repo else "by naming its Hugging Face repo as owner/repo"
        return (
            f"it is in Ollama's own layout, with {obstacle}, which llama.cpp cannot load; "
            f"fetch a GGUF of the model that was made for llama.cpp, {example}"
        )


def read_model_file(path: Path) -> ModelFile:
    """Any shard stands for its whole set."""
    header = _checked_header(path)
    count, named = header.metadata.get("split.count", 0), SHARD_NAME.fullmatch(path.name)
    if not isinstance(count, int) or count <= 1:
        return ModelFile([path], header, header.tensor_bytes)
    if not named:
        raise BadFile(
            path, f"is one of {count} shards; give them back their names, NAME-00001-of-{count:05}.gguf"
        )
    shards = [path.with_name(name) for name in shard_names(path.name)]
    for shard in shards:
        if not shard.exists():
            raise BadFile(path, f"needs the shard {shard}, which is missing; put all {count} in one folder")
    headers = [header if shard == path else _checked_header(shard) for shard in shards]
    tensor_bytes = {name: size for each in headers for name, size in each.tensor_bytes.items()}
    return ModelFile(shards, headers[0], tensor_bytes)


def typed_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111, since Path's own raises on an unknown user


def shard_names(name: str) -> list[str]:
    """The whole set that a file belongs to, in order."""
    shard = SHARD_NAME.fullmatch(name)
    if not shard or not int(shard["count"]):
        return [name]
    start, end = shard.span("number")
    return [f"{name[:start]}{number:05}{name[end:]}" for number in range(1, int(shard["count"]) + 1)]


def _checked_header(path: Path) -> Header:
    if not path.exists():
        raise BadFile(path, "does not exist; check the path")
    if not path.is_file():
        raise BadFile(path, "is a folder or device; name a GGUF file")
    with path.open("rb") as file:
        start = file.read(256)
    if not start.startswith(b"GGUF"):
        kinds = (kind for pattern, kind in _IMPOSTORS.items() if re.match(pattern, start))
        raise BadFile(path, f"is {next(kinds, 'not a GGUF file; name a .gguf model')}")
    header, size = read_header(path), path.stat().st_size
    if size < header.expected_size:
        missing = f"{size:,} of {header.expected_size:,} bytes"
        raise BadFile(path, f"is cut off at {missing}; download it again")
    return header
