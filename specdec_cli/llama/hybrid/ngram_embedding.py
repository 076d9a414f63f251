"""Qwen4's second embedding, which is looked up by hashes of the last few tokens.

llama.cpp would take those tokens from its own memory, so the table's rows are chosen here instead.
"""

from collections.abc import Sequence

import numpy as np

from ...kernels.editing import Edit, Editing
from ...kernels.ggml import I32_TYPE, Tensor
from ..binding.context import Row
from ..binding.model import Model
from .graph import PassInputs
from .memory import HybridMemory


class NgramEmbedding:
    """An editor for the hook. Each length of n-gram from two up has several heads, each with its own rows."""

    ops = ("GET_ROWS",)

    def __init__(self, model: Model) -> None:
        self._longest: int = model.setting("ple.ngram_size")
        self._heads_per_length: int = model.setting("ple.heads_per_ngram")
        self._separator: int = model.setting("ple.eos_token_id")
        heads = (self._longest - 1) * self._heads_per_length
        self._multipliers = np.array(model.setting("ple.layer_multipliers")[: self._longest], np.uint64)
        self._first_rows = np.array(model.setting("ple.head_offsets")[:heads], np.uint64)
        self._row_counts = np.array(model.setting("ple.head_vocab_sizes")[:heads], np.uint64)
        self._table_rows = np.zeros(heads, np.int32)
        self._tensor = Tensor(type=I32_TYPE)
        self._tensor.point_to(self._table_rows)

    def set_inputs(self, memory: HybridMemory, rows: Sequence[Row], inputs: PassInputs) -> None:
        ngrams = np.full((len(rows), self._longest), self._separator, np.uint64)  # the newest token first
        for ngram, path in zip(ngrams, memory.paths(rows)):
            tokens = memory.tokens[path[::-1][: self._longest]]
            ngram[: len(tokens)] = tokens
        earlier = ngrams[:, 1:]
        earlier[np.logical_or.accumulate(earlier == self._separator, axis=1)] = self._separator
        hashes = np.bitwise_xor.accumulate(ngrams * self._multipliers, axis=1)[:, 1:]
        by_head = hashes.repeat(self._heads_per_length, axis=1)
        self._table_rows = (by_head % self._row_counts + self._first_rows).astype(np.int32).ravel()
        self._tensor.point_to(self._table_rows)

    def edit(self, op: str, node: Tensor, editing: Editing) -> Edit | None:
        if node.source(0).label != "per_layer_token_embd.weight":
            return None
        return Edit.with_sources({1: self._tensor})
