"""A byte-level BPE tokenizer, from `tokenizer.json` into a GGUF."""

import logging
from pathlib import Path
from typing import Any

import gguf

_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows ways of splitting text by name only. A wrong name gives wrong tokens, so we never guess.
_PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_LLAMA3_SPLIT, "bytes"): "llama-bpe",
}


def pre_tokenizer_name(tokenizer: dict[str, Any], architecture: str) -> str | None:
    """Return llama.cpp's name for the way in which a tokenizer splits text, or None if we know of none."""
    model = tokenizer.get("model", {})
    splitter = tokenizer.get("pre_tokenizer") or {}
    if model.get("type") != "BPE" or model.get("byte_fallback") or tokenizer.get("normalizer"):
        return None
    steps = splitter.get("pretokenizers", [splitter])
    name = _PRE_TOKENIZERS.get(tuple(_describe(step) for step in steps))
    # SmolLM3 splits text as Llama 3 does but has no BOS, and llama.cpp has another name for that.
    if name == "llama-bpe" and architecture == "smollm3":
        return "smaug-bpe"
    return name


def write_vocabulary(writer: Any, folder: Path, tokenizer: dict[str, Any], size: int) -> None:
    kind = gguf.TokenType
    entries = {token: (text, kind.NORMAL) for text, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", []):
        text = added["content"]
        control = added["special"] or (text.startswith("<|") and text.endswith("|>"))
        entries[added["id"]] = text, kind.CONTROL if control else kind.USER_DEFINED
    texts, kinds = zip(*(entries.get(token, (f"[PAD{token}]", kind.UNUSED)) for token in range(size)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_name(tokenizer, writer.arch))
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    logging.getLogger("gguf").setLevel(logging.ERROR)
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=size).add_to_gguf(writer, quiet=True)


def _describe(step: dict[str, Any]) -> str:
    if step.get("type") == "ByteLevel" and not step.get("add_prefix_space"):
        return "words" if step.get("use_regex", True) else "bytes"
    if step.get("type") == "Digits" and step.get("individual_digits"):
        return "digits"
    return str(step.get("pattern", {}).get("Regex"))
