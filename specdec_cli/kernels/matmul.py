"""Matrix multiplication, plain and through a mixture of experts.

A slot is one input row with its output row. Slots that use the same matrix form groups, and a task
multiplies a few tiles of rows by one group.
"""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

from . import winograd
from .code import F32, I32, I64, POINTER, Code, Records, Value, Variable
from .float_tile import FloatTile
from .formats import FORMATS, BlockFormat, FloatFormat
from .ggml import F32_TYPE, I32_TYPE, Tensor
from .integer_tile import BlockTile, IntegerTile, SuperBlockTile
from .isa import InstructionSet
from .schedule import DEFAULT_SCHEDULE, Schedule
from .strands import TASK_ROWS, scatter, tasks
from .team import Team
from .tensor import TensorValue
from .tile import Tile
from .workspace import Scratch

_FORMAT_NAMES = {each.ggml_type: each.name for each in FORMATS.values()}


class _Slot(ctypes.Structure):
    _fields_ = [("input", ctypes.c_void_p), ("output", ctypes.c_void_p), ("group", ctypes.c_int64)]


class _Group(ctypes.Structure):
    _fields_ = [("matrix", ctypes.c_void_p), ("first_slot", ctypes.c_int64), ("slots", ctypes.c_int64)]


@dataclass(frozen=True)
class Matmul:
    format: str
    length: int
    routed: bool = False  # whether a tensor of ids names each slot's matrix
    schedule: Schedule = DEFAULT_SCHEDULE
    repacked: bool = False  # whether the node's parameters point to a copy of the weights from `repack.py`
    narrow: bool = False  # too few tokens for Winograd's tile to pay on weights that must be transposed

    @staticmethod
    def serving(node: Tensor, routed: bool, schedule: Schedule = DEFAULT_SCHEDULE) -> Matmul | None:
        """The kernel for this node, if all of it is understood. The batch's width changes no bit."""
        weights, inputs, ids, *others = node.sources()
        if not weights or not inputs or any(others) or weights.type not in _FORMAT_NAMES:
            return None
        format_, length = FORMATS[_FORMAT_NAMES[weights.type]], weights.ne[0]
        understood = (
            length % format_.block_weights == 0
            and weights.nb[1] == format_.row_bytes(length)
            and weights.nb[0] <= format_.block_bytes
            and (inputs.type, inputs.nb[0], node.type, node.nb[0]) == (F32_TYPE, 4, F32_TYPE, 4)
            and weights.ne[3] == inputs.ne[3] == 1
            and ((ids.type, ids.nb[0]) == (I32_TYPE, 4) if ids else not routed)
            and not any(node.op_params[1:])  # the first only asks for 32-bit sums; the rest are hints
        )
        narrow = schedule.winograd and format_ is winograd.FORMAT and node.ne[1] <= winograd.NARROW
        return Matmul(format_.name, length, routed, schedule, narrow=narrow) if understood else None

    @property
    def on_copy(self) -> Matmul:
        """The kernel that takes over once the weights are repacked."""
        return replace(self, repacked=True, narrow=False)

    def scratch(self, isa: InstructionSet, node: Tensor) -> Scratch:
        slots, tile = node.ne[1] * node.ne[2], self.on_copy._tile(isa)  # which needs no less
        return Scratch(
            slots * tile.token_bytes,
            self._tables_offset(tile) + slots * (ctypes.sizeof(_Slot) + ctypes.sizeof(_Group)),
        )

    def emit(self, module: Any, isa: InstructionSet) -> None:
        tile = self._tile(isa)
        format_ = FORMATS[self.format]
        row_bytes = format_.row_bytes(self.length)
        multiply = tile.emit(module, row_bytes)
        team = Team(module)
        code, node = team.code, team.node
        sums, padded = team.private, team.private + self._sums_bytes(tile)
        slot_count = node.size(1) * node.size(2)
        slots = Records(team.private + self._tables_offset(tile), _Slot)
        groups = Records(slots[slot_count], _Group)
        slot_count, group_count = self._gather(code, node, slots, groups)
        if self.routed:
            with code.when(team.thread.equals(0)):
                self._clear_unrouted(code, node)

        with team.prepare(slot_count) as slot:
            group = slots[slot].field(_Slot.group).load(I64)
            first, count = (
                groups[group].field(_Group.first_slot).load(I64),
                groups[group].field(_Group.slots).load(I64),
            )
            activations = team.shared + first * tile.token_bytes
            tile.store_input(slots[slot].field(_Slot.input).load(POINTER), activations, slot - first, count)

        with tasks(team, tile, node.size(0), row_bytes, group_count) as task:
            first, count = (
                groups[task.group].field(_Group.first_slot).load(I64),
                groups[task.group].field(_Group.slots).load(I64),
            )
            weights = groups[task.group].field(_Group.matrix).load(POINTER) + task.row * row_bytes
            activations, remaining = team.shared + first * tile.token_bytes, node.size(0) - task.row
            partial = remaining < tile.rows
            if not self.repacked:  # a tile reads all its rows, which must not run past the matrix
                with code.when(partial):
                    code.copy(padded, weights, remaining * row_bytes, format_.block_bytes)
                weights = partial.choose(padded, weights)
            with code.loop(task.tiles) as index:
                rows = weights + index * (tile.strand_rows * row_bytes)
                results = sums + index * count * tile.sum_bytes
                code.call(multiply, rows, activations, count, results, task.gap * row_bytes)
            with code.loop(count) as token:
                output = slots[first + token].field(_Slot.output).load(POINTER) + task.row * 4
                results = sums + token * tile.sum_bytes
                with code.when(partial):
                    code.copy(output, results, remaining * 4, 4)
                with code.when(~partial):
                    scatter(tile, task, results, count * tile.sum_bytes, output)

    def _gather(self, code: Code, node: TensorValue, slots: Records, groups: Records) -> tuple[Value, Value]:
        """Fill the tables, matrix by matrix, and return their lengths."""
        weights, inputs = node.source(0), node.source(1)
        data = node.repacked_weights if self.repacked else weights.data
        slot_count, group_count = Variable(code.value(0)), Variable(code.value(0))
        # Groups are of equal size, since a small last one would stream all the weights for little work.
        group_slots = node.size(1).ceil_div(node.size(1).ceil_div(self.schedule.group_slots))
        with code.loop(weights.size(2)) as matrix:
            filled = Variable(code.value(0))
            with (
                code.loop(node.size(2)) as outer,
                code.loop(node.size(1)) as inner,
                code.when(self._matrix_of(node, inner, outer).equals(matrix)),
            ):
                slot, place = (
                    slot_count.get(),
                    filled.get() % (self.schedule.group_slots if self.routed else group_slots),
                )
                group = place.equals(0).choose(group_count.get(), group_count.get() - 1)
                slots[slot].field(_Slot.input).store(inputs.row(inner % inputs.size(1), outer))
                slots[slot].field(_Slot.output).store(node.row(inner, outer))
                slots[slot].field(_Slot.group).store(group)
                groups[group].field(_Group.matrix).store(data + matrix * weights.stride(2))
                groups[group].field(_Group.first_slot).store(slot - place)
                groups[group].field(_Group.slots).store(place + 1)
                slot_count.set(slot + 1)
                group_count.set(group + 1)
                filled.set(place + 1)
        return slot_count.get(), group_count.get()

    def _matrix_of(self, node: TensorValue, inner: Value, outer: Value) -> Value:
        if not self.routed:
            return outer // (node.size(2) // node.source(0).size(2))
        ids = node.source(2)
        return (ids.data + outer * ids.stride(1) + inner * 4).load(I32).to(I64)

    def _clear_unrouted(self, code: Code, node: TensorValue) -> None:
        """ggml gives zeros for the id -1."""
        with (
            code.loop(node.size(2)) as outer,
            code.loop(node.size(1)) as inner,
            code.when(self._matrix_of(node, inner, outer) < 0),
            code.loop(node.size(0)) as row,
        ):
            (node.row(inner, outer) + row * 4).store(code.value(0.0, F32))

    def _tile(self, isa: InstructionSet) -> Tile:
        format_ = FORMATS[self.format]
        if isinstance(format_, FloatFormat):
            return FloatTile(isa, format_, self.length)
        kind: type[IntegerTile] = BlockTile if isinstance(format_, BlockFormat) else SuperBlockTile
        largest_level = 127
        if winograd.can_fold(isa, format_):  # either tile rounds alike, as a schedule must not change a bit
            kind, largest_level = (
                winograd.WinogradTile if self.schedule.winograd and not self.narrow else kind,
                winograd.LARGEST_LEVEL,
            )
        return kind(isa, format_, self.length, self.schedule.strands, self.repacked, largest_level)

    def _tables_offset(self, tile: Tile) -> int:
        return self._sums_bytes(tile) + tile.rows * FORMATS[self.format].row_bytes(self.length)

    def _sums_bytes(self, tile: Tile) -> int:
        return (TASK_ROWS // tile.rows * self.schedule.group_slots + 1) * tile.sum_bytes
