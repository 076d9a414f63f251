"""The edits that make llama.cpp's graph for a hybrid use our memory.

llama.cpp splits a hybrid's batch by sequence, and can keep no tree in a recurrent state. So it is shown every
batch as the start of one plain text. The nodes that would use its positions, masks, cells and states are
given ours instead, and the nodes that would move its states about are switched off.
"""

import ctypes
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.attention import Attention
from ...kernels.cells import CELL_FORMATS
from ...kernels.editing import Edit, Editing
from ...kernels.ggml import F16_TYPE, F32_TYPE, I32_TYPE, KernelsUnavailable, Tensor
from ...kernels.recurrence import Convolution, Delay, DeltaNet, Layer, Recurrence, Walks
from ...kernels.rows import CellStore, CopyRows, StoreRows

type Cells = NDArray[np.uint8]  # one layer's keys or values, with a row for each cell

_STATE_CACHES = ("cache_r_l", "cache_s_l", "cache_ple_r_l")  # llama.cpp's names, before the layer's number
_STATE_MOVES = ("FILL", "GET_ROWS", "CPY")
_RECURRENT_OPS = ("CONCAT", "SSM_CONV", "CONT", "GATED_DELTA_NET")
_MOST_CELLS_HINT = 4  # the index of an attention's parameter that bounds the cells which a sparse mask shows


class PassInputs(NamedTuple):
    positions: NDArray[np.int32]  # for each row
    cells: NDArray[np.int32]  # for each row
    mask: NDArray[np.float16]  # [row][cell], with 0 where the row sees the cell and minus infinity elsewhere
    window_mask: NDArray[np.float16] | None  # the same for sliding-window layers
    steps: NDArray[np.int64]  # [step][field of `recurrence.Step`]
    walk_bounds: NDArray[np.int64]


class _CellTensor(NamedTuple):
    """One layer's keys or values, as the op that writes them and the op that reads them see them."""

    cell_type: int
    row_bytes: int
    store: CellStore
    view: Tensor


class HybridGraph:
    """An editor for the hook. Its sizes are known once llama.cpp has shown it a graph."""

    ops = (*_STATE_MOVES, *_RECURRENT_OPS, "ROPE", "SET_ROWS", "FLASH_ATTN_EXT")

    def __init__(self, windowed_layers: Collection[int]) -> None:
        self.state_bytes = 0
        self.record_bytes = 0
        self.sparse_mask = Tensor(type=F16_TYPE)  # `sparse_attention.py` fills it for one layer at a time.
        self._windowed_layers = windowed_layers
        self._layers: dict[str, Layer] = {}
        self._cell_tensors: dict[str, _CellTensor] = {}
        self._attentions: set[Attention] = set()
        self._walks = Walks()
        self._positions = Tensor(type=I32_TYPE)
        self._mask = Tensor(type=F16_TYPE)
        self._window_mask = Tensor(type=F16_TYPE)
        self._alive: object = None  # the arrays that the structures above point into

    @property
    def row_bytes(self) -> dict[str, int]:
        return {name: tensor.row_bytes for name, tensor in self._cell_tensors.items()}

    def set_inputs(self, inputs: PassInputs, cells: dict[str, Cells], editing: Editing) -> None:
        # Multimodal RoPE reads four positions for each row, of which text leaves the last at zero.
        positions = np.zeros((4, len(inputs.positions)), np.int32)
        positions[:3] = inputs.positions
        self._alive = (inputs, positions, list(cells.values()))
        self._positions.point_to(positions.ravel())
        self._mask.point_to(inputs.mask)
        if inputs.window_mask is not None:
            self._window_mask.point_to(inputs.window_mask)
        self._walks.count = len(inputs.walk_bounds) - 1
        self._walks.bounds = inputs.walk_bounds.ctypes.data
        self._walks.steps = inputs.steps.ctypes.data
        row_cells = inputs.cells.ctypes.data
        for name, tensor in self._cell_tensors.items():
            tensor.view.data = cells[name].ctypes.data
            tensor.store.rows = tensor.view.data
            tensor.store.cells = row_cells
        for attention in self._attentions:
            editing.reserve(attention.scratch_for(*inputs.mask.shape))

    def edit(self, op: str, node: Tensor, editing: Editing) -> Edit | None:
        match op:
            case "ROPE":
                return Edit.with_sources({1: self._positions})
            case "SET_ROWS" if node.owner.label.startswith("cache_"):
                cells = self._cell_tensor(node)
                return editing.custom(StoreRows(cells.cell_type), cells.store)
            case "FLASH_ATTN_EXT":
                return self._attention(node, editing)
            case "CONCAT" if _is_state(node.source(0).owner.source(0)):
                new_rows = node.source(1)
                _require(new_rows.type == F32_TYPE and new_rows.nb[1] == 4, node)
                return editing.custom(CopyRows())
            case "SSM_CONV":
                _require(_is_state(node.source(0).source(0).owner.source(0)), node)
                return self._recurrence(Convolution.serving(node), node.source(1).label, node, editing)
            case "CONT" if _is_state(node.source(0).owner.source(0).owner.source(0)):
                state_cache = node.source(0).owner.source(0).owner.source(0).owner
                name = f"{state_cache.label} from {node.source(0).view_offs}"
                return self._recurrence(Delay.serving(node), name, node, editing)
            case "GATED_DELTA_NET":
                state_cache = node.source(5).owner.source(0).owner
                return self._recurrence(DeltaNet.serving(node), state_cache.label, node, editing)
        if op in _STATE_MOVES and (_is_state(node) or _is_state(node.source(0))):
            return Edit.switching_off()
        return None

    def _cell_tensor(self, view: Tensor) -> _CellTensor:
        cache = view.owner
        cell_type = F16_TYPE if "_idx_" in cache.label else cache.type  # NumPy reads an indexer's keys.
        _require(cell_type in CELL_FORMATS and cache.ne[0] % CELL_FORMATS[cell_type].run == 0, cache)
        if cache.label not in self._cell_tensors:
            row_bytes = CELL_FORMATS[cell_type].format.row_bytes(cache.ne[0])
            self._cell_tensors[cache.label] = _CellTensor(cell_type, row_bytes, CellStore(), Tensor())
        return self._cell_tensors[cache.label]

    def _attention(self, node: Tensor, editing: Editing) -> Edit:
        without_hint = Tensor.from_buffer_copy(node)
        without_hint.op_params[_MOST_CELLS_HINT] = 0
        kernel = Attention.serving(without_hint)
        if not kernel:
            raise unknown_node(node)
        kernel = replace(kernel, listed=False)  # The columns of our masks are the cells themselves.
        self._attentions.add(kernel)
        editing.reserve(kernel.scratch_for(self._mask.ne[1], self._mask.ne[0]))
        sources = {3: self._mask_for(node)}
        for index in (1, 2):
            original = node.source(index)
            _require(original.view_offs == 0, node)
            sources[index] = view = self._cell_tensor(original).view
            view.type = original.type
            view.ne = original.ne
            view.nb = original.nb
        return editing.custom(kernel, sources=sources)

    def _mask_for(self, attention: Tensor) -> Tensor:
        if attention.source(3).label.startswith("kq_mask_qsa"):
            return self.sparse_mask
        layer = int(attention.source(1).owner.label.rpartition("_l")[2])
        return self._window_mask if layer in self._windowed_layers else self._mask

    def _recurrence(self, kernel: Recurrence | None, name: str, node: Tensor, editing: Editing) -> Edit:
        if not kernel:
            raise unknown_node(node)
        if name not in self._layers:
            self._layers[name] = Layer(ctypes.addressof(self._walks), self.state_bytes, self.record_bytes)
            self.state_bytes += kernel.parts * kernel.part_state_bytes
            self.record_bytes += kernel.parts * kernel.part_record_bytes
        editing.reserve(kernel.scratch(editing.isa))
        return editing.custom(kernel, self._layers[name])


def _is_state(tensor: Tensor) -> bool:
    """Whether this is one of llama.cpp's recurrent states, or a view of one."""
    return tensor.owner.label.startswith(_STATE_CACHES)


def _require(understood: bool, node: Tensor) -> None:
    if not understood:
        raise unknown_node(node)


def unknown_node(node: Tensor) -> KernelsUnavailable:
    return KernelsUnavailable(f"the node {node.label} has a form that they do not know")
