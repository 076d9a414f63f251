"""The part of the vocabulary that a draft or a head scores.

Most of a small model's bytes are its output matrix, which has a row for each token. A drafter only has to
find likely tokens, so it multiplies by a copy of some of those rows, and every other token gets minus
infinity. The list starts with the lowest ids, which tokenizers give to common tokens, and then follows the
text and the target's favourites. The target itself always scores every token.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...engine.protocols import MOST_NODES, Logits
from ...engine.sampling import Tokens
from ...kernels.ggml import Tensor
from .model import STOCK, Model
lazy from ...kernels.editing import Edit, Editing
lazy from ...kernels.matmul import Matmul

_FEWEST_TOKENS = 16_384
_MOST_TOKENS = 32_768
_OUTPUT_MATRICES = ("output.weight", "token_embd.weight")
_OWN_OUTPUT_MATRIX = ".shared_head_head.weight"  # that of a multi-token layer


def with_shortlist(model: Model) -> Model:
    """Return a model that shares these weights, and scores only a shortlist if that saves much."""
    vocabulary = model.tokenizer.size
    size = min(max(vocabulary // 4 // 1024 * 1024, _FEWEST_TOKENS), _MOST_TOKENS)
    has_bias = "output.bias" in model.header.tensor_bytes  # It would be added to the wrong tokens.
    if model.placement.kernels == STOCK or vocabulary < 1.5 * size or has_bias:
        return model
    drafter = model.placed()
    drafter.shortlist = Shortlist(model, size)
    return drafter


class _Matrix(NamedTuple):
    all_rows: NDArray[np.uint8]
    listed_rows: NDArray[np.uint8]
    tensor: Tensor  # which describes the listed rows


class Shortlist:
    """An editor for the hook. The listed tokens' logits then stand at the start of each row."""

    ops = ("MUL_MAT",)

    def __init__(self, model: Model, size: int) -> None:
        self._model = model
        self._vocabulary = model.tokenizer.size
        self._tokens = np.arange(size)  # at each place of the list
        self._places = np.full(self._vocabulary, -1)  # of each token, or -1
        self._places[:size] = self._tokens
        self._last_wanted = -np.arange(size)  # for each place; at first, high ids count as the oldest
        self._clock = 0
        self._matrices: dict[int, _Matrix] = {}  # by the address of their weights

    def lacks(self, tokens: Tokens) -> bool:
        return bool((self._places[tokens[tokens < self._vocabulary]] < 0).any())

    def include(self, tokens: Tokens) -> None:
        """List these tokens, in the places of those that were wanted longest ago. Call it between passes."""
        distinct = dict.fromkeys(tokens[tokens < self._vocabulary].tolist())
        tokens = np.array(list(distinct), np.intp)[: len(self._tokens) // 2]
        places = self._places[tokens]
        self._clock += 1
        self._last_wanted[places[places >= 0]] = self._clock
        new_tokens = tokens[places < 0]
        if not len(new_tokens):
            return
        places = np.argpartition(self._last_wanted, len(new_tokens))[: len(new_tokens)]
        self._places[self._tokens[places]] = -1
        self._places[new_tokens] = places
        self._tokens[places] = new_tokens
        self._last_wanted[places] = self._clock
        for matrix in self._matrices.values():
            matrix.listed_rows[places] = matrix.all_rows[new_tokens]
            self._release_pages(matrix)

    def expanded(self, logits: Logits) -> Logits:
        """Move each listed token's logit to the token's own column."""
        if not self._matrices:  # The model's output is of a kind that could not be edited.
            return logits
        result = np.full_like(logits, -np.inf)
        for row, listed in zip(result, logits):
            row[self._tokens] = listed[: len(self._tokens)]
        return result

    def edit(self, op: str, node: Tensor, editing: Editing) -> Edit | None:
        weights = node.source(0)
        is_output = weights.label in _OUTPUT_MATRICES or weights.label.endswith(_OWN_OUTPUT_MATRIX)
        if not is_output or weights.ne[1] != self._vocabulary or weights.ne[2] != 1:
            return None
        kernel = Matmul.serving(node, routed=False, schedule=self._model.placement.schedule)
        if not kernel:
            return None
        editing.reserve(kernel.scratch_for(editing.isa, MOST_NODES))
        return editing.custom(kernel, sources={0: self._matrix(weights).tensor})

    def _matrix(self, weights: Tensor) -> _Matrix:
        if weights.data not in self._matrices:
            all_rows = weights.row_bytes()
            listed_rows = all_rows.take(self._tokens, axis=0)
            tensor = Tensor(type=weights.type)
            tensor.point_to(listed_rows)
            self._matrices[weights.data] = _Matrix(all_rows, listed_rows, tensor)
            self._release_pages(self._matrices[weights.data])
        return self._matrices[weights.data]

    def _release_pages(self, matrix: _Matrix) -> None:
        """Reading a row brings the file's pages back into memory, where a repacked model needs none."""
        if self._model.repacker:
            self._model.repacker.release_if_copied(matrix.all_rows)
