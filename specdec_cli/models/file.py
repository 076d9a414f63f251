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
_PROJECTOR = "a vision or audio projector"
ASSISTANT = "gemma4-assistant"
_TRAINED_HEADS = {"eagle3": "an EAGLE-3", "dflash": "a DFlash", ASSISTANT: "a Gemma 4 assistant"}
# Heads that share DFlash's architecture, each with a tensor or a setting that only it has.
_DFLASH_VARIANTS = {
    "markov_w1.weight": "a DSpark",
    "selector_hidden.weight": "a DFlash2",
    "lilicorr.hidden_size": "a LiliCorr",
    "dflash.hyper_connection.count": "a DeepSeek V4",
    "dflash.attention.kv_lora_rank": "a Mistral Large 4",
}
_OTHER_TYPES = {
    "mmproj": _PROJECTOR,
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
        """The metadata that llama.cpp gets, which includes our corrections for a file in Ollama's layout."""
        corrections = ollama_layout.corrections(self.header)
        return self.header.metadata | corrections.metadata if corrections else self.header.metadata

    @property
    def chat_template(self) -> str:
        """The Jinja template, or an empty string if the file has none."""
        return str(self.metadata.get("tokenizer.chat_template") or self.tool_template)

    @property
    def tool_template(self) -> str:
        """The template that the file has for conversations with tools, or an empty string."""
        return str(self.metadata.get("tokenizer.chat_template.tool_use") or "")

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
        asked = int(self.modelfile.setup_options.get("ctx", self.trained_context))
        return min(asked, self.trained_context)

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
        """The kind of head, such as "an EAGLE-3", if the file is only a head for some other model."""
        if self.architecture in _TRAINED_HEADS:
            return _TRAINED_HEADS[self.architecture]
        has_first_layer = any(name.startswith("blk.0.") for name in self.tensor_bytes)
        if self.has_head and not has_first_layer:
            return "a multi-token"
        return None

    def setting(self, name: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{name}")

    def number(self, name: str) -> int:
        """Return an integer setting, or 0 if it is absent. Of one that is given by layer, return the most."""
        value = self.setting(name)
        if isinstance(value, list):
            return int(max(value))
        return int(value) if isinstance(value, int) else 0

    def other_kind(self) -> str | None:
        """Say what the file is, unless it is a model or a head that we can generate with."""
        if self.architecture == "clip":
            return _PROJECTOR
        declared = str(self.header.metadata.get("general.type"))
        if declared in _OTHER_TYPES:
            return _OTHER_TYPES[declared]
        if self.architecture in _TRAINED_HEADS:
            return self._unusable_head_kind()
        pools = self.number("pooling_type") in _POOLINGS or "dense.0.weight" in self.tensor_bytes
        if pools or self.setting("attention.causal") is False:
            return "an embedding model, or another that reads its text both ways"
        if not (self.tensor_bytes and self.layers and self.trained_context):
            return "a GGUF without a language model's weights"
        return None

    def _unusable_head_kind(self) -> str | None:
        if self.architecture == "dflash":
            for name in (*self.tensor_bytes, *self.header.metadata):
                if name in _DFLASH_VARIANTS:
                    return f"{_DFLASH_VARIANTS[name]} draft head, which specdec cannot run"
        if self.architecture != ASSISTANT and not isinstance(self.setting("target_layers"), list):
            return f"{self.head_kind} draft head that names no layers to read"
        return None

    def layout_problem(self) -> str | None:
        """If llama.cpp cannot load this file of Ollama's, say why, and what to fetch instead."""
        obstacle = ollama_layout.obstacle(self.header)
        if not obstacle:
            return None
        repo = _REPLACEMENTS.get((self.architecture, self.layers))
        example = f"such as {repo}" if repo else "by naming its Hugging Face repo as owner/repo"
        return (
            f"it is in Ollama's own layout, with {obstacle}, which llama.cpp cannot load; "
            f"fetch a GGUF of the model that was made for llama.cpp, {example}"
        )


def read_model_file(path: Path) -> ModelFile:
    """Read and check a GGUF's headers. Any shard stands for its whole set."""
    header = _checked_header(path)
    count = header.metadata.get("split.count", 0)
    if not isinstance(count, int) or count <= 1:
        return ModelFile([path], header, header.tensor_bytes)
    if not SHARD_NAME.fullmatch(path.name):
        first_name = f"NAME-00001-of-{count:05}.gguf"
        raise BadFile(path, f"is one of {count} shards; give them back their names, {first_name}")
    shards = [path.with_name(name) for name in shard_names(path.name)]
    for shard in shards:
        if not shard.exists():
            raise BadFile(path, f"needs the shard {shard}, which is missing; put all {count} in one folder")
    headers = [header if shard == path else _checked_header(shard) for shard in shards]
    tensor_bytes: dict[str, int] = {}
    for shard_header in headers:
        tensor_bytes |= shard_header.tensor_bytes
    return ModelFile(shards, headers[0], tensor_bytes)


def typed_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111, since Path's own raises on an unknown user


def shard_names(name: str) -> list[str]:
    """List the whole set that a file belongs to, in order."""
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
    header = read_header(path)
    size = path.stat().st_size
    if size < header.expected_size:
        missing = f"{size:,} of {header.expected_size:,} bytes"
        raise BadFile(path, f"is cut off at {missing}; download it again")
    return header
