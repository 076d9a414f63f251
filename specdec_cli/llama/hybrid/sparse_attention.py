"""Qwen4's sparse attention, in which a token sees only the blocks of its text that an indexer scores best.

A block is a few neighbouring tokens. Its key is the mean of their indexer keys, normalised and rotated, and
is kept in the second half of its last token's indexer cell. Tokens after the last whole block are always
seen. llama.cpp forms blocks from its own memory, so they are formed and chosen here, in the middle of a pass.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.editing import CallPython, Edit, Editing, PythonOp
from ...kernels.ggml import F32_TYPE, Tensor
from ..binding.context import Row
from ..binding.model import Model
from .graph import PassInputs, unknown_node
from .memory import HybridMemory

type _Keys = NDArray[np.float16]  # with a row for each cell

# Queries are rounded to multiples of this. Their products with 16-bit keys then add up exactly in doubles,
# so that a score does not depend on the order in which BLAS adds them.
_QUERY_STEP = 2.0**-12


class _KeyTransform(NamedTuple):
    """One layer's RMS norm and RoPE."""

    epsilon: float
    gains: NDArray[np.float32]
    frequencies: NDArray[np.float64]  # radians for each position, for each rotated pair
    magnitude: float

    @staticmethod
    def of(rope: Tensor) -> _KeyTransform:
        scaled = rope.source(0).owner
        base, scale, yarn_blend, magnitude = rope.float_params()[5:9]
        if yarn_blend or rope.src[2] or scaled.source(1).type != F32_TYPE:
            raise unknown_node(rope)
        frequencies = scale * base ** -np.linspace(0, 1, rope.op_params[1] // 2, endpoint=False)
        epsilon = scaled.source(0).float_params()[0]
        return _KeyTransform(epsilon, scaled.source(1).floats().ravel(), frequencies, magnitude)

    def apply(self, keys: NDArray[np.float64], positions: NDArray[np.intp]) -> NDArray[np.float64]:
        keys = keys / np.sqrt(np.mean(keys**2, axis=1, keepdims=True) + self.epsilon) * self.gains
        pairs = len(self.frequencies)
        turns = self.magnitude * np.exp(1j * np.outer(positions, self.frequencies))
        rotated = (keys[:, :pairs] + 1j * keys[:, pairs : 2 * pairs]) * turns
        return np.hstack([rotated.real, rotated.imag, keys[:, 2 * pairs :]])


class SparseAttention:
    """An editor for the hook. It must come before `HybridGraph`, which edits the same kinds of node."""

    ops = ("ROPE", "SET_ROWS", "LIGHTNING_INDEXER")

    def __init__(self, model: Model, mask: Tensor) -> None:
        """Each layer's attention reads `mask`, which that layer's indexer has just filled."""
        self._block_size: int = max(model.setting("attention.compress_ratios"))
        self._most_blocks: int = model.setting("attention.indexer.top_k") // self._block_size
        self._mask_tensor = mask
        self._transforms: dict[int, _KeyTransform] = {}  # by layer
        self._python_ops: dict[int, PythonOp] = {}  # by layer

    def set_inputs(self, memory: HybridMemory, rows: Sequence[Row], inputs: PassInputs) -> None:
        self._cells = memory.cells
        self._paths = memory.paths(rows)
        self._mask = inputs.mask.copy()
        self._mask_tensor.point_to(self._mask)

    def edit(self, op: str, node: Tensor, editing: Editing) -> Edit | None:
        match op:
            case "ROPE" if (norm := node.source(0).owner.source(1).label).endswith("indexer.k_norm.weight"):
                self._transforms[int(norm.split(".")[1])] = _KeyTransform.of(node)
                return Edit.switching_off()
            case "SET_ROWS" if node.source(0).label.startswith("indexer_pool_k_new"):
                return Edit.switching_off()
            case "LIGHTNING_INDEXER":
                layer = int(node.label.rpartition("-")[2])
                if layer not in self._python_ops:
                    self._python_ops[layer] = PythonOp(editing.callback(partial(self._index, layer)))
                return editing.custom(CallPython(), self._python_ops[layer])
        return None

    def _index(self, layer: int, node: Tensor) -> None:
        node.floats().fill(0)  # llama.cpp goes on to sort these, for a mask that nothing reads.
        token_keys, block_keys = np.hsplit(self._cells[f"cache_idx_k_l{layer}"].view(np.float16), 2)
        self._form_blocks(token_keys, block_keys, self._transforms[layer])
        self._choose_blocks(node.source(0).floats(), block_keys)

    def _form_blocks(self, token_keys: _Keys, block_keys: _Keys, transform: _KeyTransform) -> None:
        """Store the key of each block that a row of this pass completes."""
        paths = [path for path in self._paths if len(path) % self._block_size == 0]
        if paths:
            blocks = np.array([path[-self._block_size :] for path in paths])
            first_positions = np.array([len(path) - self._block_size for path in paths])
            means = token_keys[blocks].astype(np.float64).mean(axis=1)
            block_keys[blocks[:, -1]] = transform.apply(means, first_positions)

    def _choose_blocks(self, queries: NDArray[np.float32], block_keys: _Keys) -> None:
        """Fill the mask of each row that has too many blocks to see. The queries are [row][head][size]."""
        size = self._block_size
        ends = {row: path[size - 1 :: size] for row, path in enumerate(self._paths)}
        ends = {row: cells for row, cells in ends.items() if len(cells) > self._most_blocks}
        if not ends:
            return
        # Rows share most of their blocks, so all the keys are gathered and scored together.
        is_wanted = np.zeros(self._mask.shape[1], bool)
        for cells in ends.values():
            is_wanted[cells] = True
        column_of = np.cumsum(is_wanted) - 1
        keys = block_keys[np.flatnonzero(is_wanted)].astype(np.float64)
        rounded = np.rint(queries.astype(np.float64) / _QUERY_STEP)
        scores = np.zeros((len(queries), len(keys)))
        for head in rounded.swapaxes(0, 1):
            scores += np.maximum(head @ keys.T, 0)
        for row, cells in ends.items():
            path = self._paths[row]
            whole = len(cells) * size
            chosen = _best(scores[row, column_of[cells]], self._most_blocks)
            self._mask[row] = -np.inf
            self._mask[row, path[:whole].reshape(-1, size)[chosen]] = 0
            self._mask[row, path[whole:]] = 0


def _best(scores: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """The indices of the highest scores. Of equal ones, the first win."""
    threshold = np.partition(scores, -count)[-count]
    return np.concatenate([np.flatnonzero(scores > threshold), np.flatnonzero(scores == threshold)])[:count]
