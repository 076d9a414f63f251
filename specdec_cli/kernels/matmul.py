"""Matrix multiplication, plain and through a mixture of experts.

    weights [matrix][row][length]  x  inputs [outer][inner][length]  ->  node [outer][inner][row]

In a plain matmul, `inner` counts tokens. In a routed one, `outer` counts tokens and `inner` their experts.

A product takes one input row through one matrix to one output row. Products that use the same matrix form
groups. The threads first convert all inputs, and then share out tasks, each of which multiplies a few tiles
of a matrix's rows by one group.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from . import winograd
from .code import F32, I32, I64, POINTER, Code, Records, Value, Variable
from .float_tile import FloatTile
from .formats import FORMATS, BlockFormat, FloatFormat, Format
from .ggml import F32_TYPE, I32_TYPE, Tensor
from .integer_tile import BlockTile, IntegerTile, SuperBlockTile
from .isa import ArmMatrixProduct, InstructionSet
from .pages import touch_new_pages
from .paired_tile import PairedBlockTile, PairedSuperBlockTile
from .schedule import DEFAULT_SCHEDULE, Schedule
from .strands import TASK_ROWS, scatter, tasks
from .team import Team
from .tensor import TensorValue
from .tile import Tile
from .workspace import Scratch

_FORMATS_BY_TYPE = {format_.ggml_type: format_ for format_ in FORMATS.values()}


class _Product(ctypes.Structure):
    _fields_ = [("input", ctypes.c_void_p), ("output", ctypes.c_void_p), ("group", ctypes.c_int64)]


class _ProductGroup(ctypes.Structure):
    _fields_ = [("matrix", ctypes.c_void_p), ("first_product", ctypes.c_int64), ("size", ctypes.c_int64)]


@dataclass(frozen=True)
class Matmul:
    """A matmul kernel. Its fields are all that its machine code depends on.

    Shared scratch holds the converted inputs, group after group. Each thread's private scratch holds a task's
    sums, then room for one tile of weights, then tables of the products, the groups and the matrices.
    """

    format: str
    length: int  # weights in a row
    routed: bool = False  # whether a tensor of ids names each product's matrix
    schedule: Schedule = DEFAULT_SCHEDULE
    repacked: bool = False  # whether the node's parameters point to a copy of the weights from `repack.py`
    uses_winograd: bool = False  # whether to use Winograd's tile, if the instruction set has it

    @staticmethod
    def serving(node: Tensor, routed: bool, schedule: Schedule = DEFAULT_SCHEDULE) -> Matmul | None:
        """The kernel for this node, or None if any of it is not understood.

        The batch's width may choose between kernels, but only between those that give the same bits.
        """
        weights, inputs, ids, *others = node.sources()
        if not weights or not inputs or any(others) or weights.type not in _FORMATS_BY_TYPE:
            return None
        format_ = _FORMATS_BY_TYPE[weights.type]
        length = weights.ne[0]
        understood = (
            length % format_.block_weights == 0
            and weights.nb[1] == format_.row_bytes(length)
            and weights.nb[0] <= format_.block_bytes
            and inputs.has_rows_of(F32_TYPE)
            and node.has_rows_of(F32_TYPE)
            and weights.ne[3] == inputs.ne[3] == 1
            and (ids.has_rows_of(I32_TYPE) if ids else not routed)
            and not any(node.op_params[1:])  # the first only asks for 32-bit sums; the rest are hints
        )
        if not understood:
            return None
        uses_winograd = winograd.is_faster(format_, schedule, repacked=False, width=node.ne[1])
        return Matmul(format_.name, length, routed, schedule, uses_winograd=uses_winograd)

    @property
    def gains_by_repacking(self) -> bool:
        return not self.routed and not isinstance(self._format, FloatFormat)

    @property
    def on_copy(self) -> Matmul:
        """The kernel that takes over once the weights are repacked. It serves every width."""
        uses_winograd = winograd.is_faster(self._format, self.schedule, repacked=True)
        return replace(self, repacked=True, uses_winograd=uses_winograd)

    def scratch(self, isa: InstructionSet, node: Tensor) -> Scratch:
        return self.scratch_for(isa, products=node.ne[1] * node.ne[2], matrices=node.source(0).ne[2])

    def scratch_for(self, isa: InstructionSet, products: int, matrices: int = 1) -> Scratch:
        # The node may go over to a copy of its weights, whose tile needs at least as much room.
        tile = self.on_copy._tile(isa)
        table_bytes = products * (ctypes.sizeof(_Product) + ctypes.sizeof(_ProductGroup)) + 8 * matrices
        return Scratch(shared=products * tile.token_bytes, per_thread=self._tables_offset(tile) + table_bytes)

    def emit(self, module: Any, isa: InstructionSet) -> None:
        tile = self._tile(isa)
        row_bytes = self._format.row_bytes(self.length)
        multiply = tile.emit(module, row_bytes)
        team = Team(module)
        code = team.code
        node = team.node
        sums = team.private  # [tile][product][sum_bytes]
        padded_weights = team.private + self._sums_bytes(tile)
        most_products = node.size(1) * node.size(2)
        products = Records(team.private + self._tables_offset(tile), _Product)
        groups = Records(products[most_products], _ProductGroup)
        tallies = Records(groups[most_products], ctypes.c_int64)
        product_count, group_count = self._fill_tables(team, products, groups, tallies)

        with team.prepare(product_count) as product:
            group = products[product].field(_Product.group).load(I64)
            first, count = _products_of(groups, group)
            activations = team.shared + first * tile.token_bytes
            input_row = products[product].field(_Product.input).load(POINTER)
            tile.store_input(input_row, activations, product - first, count)

        matrix_rows = node.source(0).size(1)  # With a shortlist, these are fewer than the node has room for.
        with tasks(team, tile, matrix_rows, row_bytes, group_count) as task:
            first, count = _products_of(groups, task.group)
            matrix = groups[task.group].field(_ProductGroup.matrix).load(POINTER)
            if self.routed:
                with code.when(task.row.equals(0)):
                    touch_new_pages(
                        team, groups[task.group].field(_ProductGroup.matrix), matrix_rows * row_bytes
                    )
            weights = matrix + task.row * row_bytes
            activations = team.shared + first * tile.token_bytes
            rows_left = matrix_rows - task.row
            is_partial = rows_left < tile.rows
            if not self.repacked:  # a tile reads all its rows, which must not run past the matrix
                with code.when(is_partial):
                    code.copy(padded_weights, weights, rows_left * row_bytes, self._format.block_bytes)
                weights = is_partial.choose(padded_weights, weights)
            with code.loop(task.tiles) as index:
                rows = weights + index * (tile.strand_rows * row_bytes)
                results = sums + index * count * tile.sum_bytes
                code.call(multiply, rows, activations, count, results, task.gap * row_bytes)
            with code.loop(count) as index:
                output = products[first + index].field(_Product.output).load(POINTER) + task.row * 4
                results = sums + index * tile.sum_bytes
                with code.when(is_partial):
                    code.copy(output, results, rows_left * 4, 4)
                with code.when(~is_partial):
                    scatter(tile, task, results, count * tile.sum_bytes, output)

    def _fill_tables(
        self, team: Team, products: Records, groups: Records, tallies: Records
    ) -> tuple[Value, Value]:
        """List the products and their groups, matrix by matrix, and return how many there are of each.

        It is a counting sort. A matrix's tally first counts its products, and then says where the next goes.
        """
        code = team.code
        node = team.node
        weights = node.source(0)
        inputs = node.source(1)
        with code.loop(weights.size(2)) as matrix:
            tallies[matrix].store(0)
        with self._each_product(code, node) as (matrix, _, _):
            tallies[matrix].store(tallies[matrix].load(I64) + 1)

        data = node.repacked_weights if self.repacked else weights.data
        product_count = Variable(code.value(0))
        group_count = Variable(code.value(0))
        used_bytes = Variable(code.value(0))
        with code.loop(weights.size(2)) as matrix, code.when(tallies[matrix].load(I64) > 0):
            count = tallies[matrix].load(I64)
            start = product_count.get()
            end = start + count
            # Groups are of equal size, since a small last one would stream all the weights for little work.
            size = count.ceil_div(count.ceil_div(self.schedule.group_size))
            with code.loop(end, start, step=size) as first:
                group = group_count.get()
                group_end = (first + size).min(end)
                groups[group].field(_ProductGroup.matrix).store(data + matrix * weights.stride(2))
                groups[group].field(_ProductGroup.first_product).store(first)
                groups[group].field(_ProductGroup.size).store(group_end - first)
                with code.loop(group_end, first) as product:
                    products[product].field(_Product.group).store(group)
                group_count.set(group + 1)
            tallies[matrix].store(start)
            product_count.set(end)
            used_bytes.set(used_bytes.get() + weights.stride(2))

        with self._each_product(code, node) as (matrix, inner, outer):
            product = tallies[matrix].load(I64)
            products[product].field(_Product.input).store(inputs.row(inner % inputs.size(1), outer))
            products[product].field(_Product.output).store(node.row(inner, outer))
            tallies[matrix].store(product + 1)
        if self.routed:
            with code.when(team.thread.equals(0)):
                team.expert_bytes.store(team.expert_bytes.load(I64) + used_bytes.get())
                self._clear_unrouted(code, node)
        return product_count.get(), group_count.get()

    @contextlib.contextmanager
    def _each_product(self, code: Code, node: TensorValue) -> Iterator[tuple[Value, Value, Value]]:
        """Run the block for each output row that has a matrix, with that matrix and the row's two indices."""
        with code.loop(node.size(2)) as outer, code.loop(node.size(1)) as inner:
            matrix = self._matrix_of(node, inner, outer)
            with code.when(matrix > -1):
                yield matrix, inner, outer

    def _matrix_of(self, node: TensorValue, inner: Value, outer: Value) -> Value:
        """The index of the matrix that gives this output row."""
        if not self.routed:
            return outer // (node.size(2) // node.source(0).size(2))
        ids = node.source(2)
        return (ids.data + outer * ids.stride(1) + inner * 4).load(I32).to(I64)

    def _clear_unrouted(self, code: Code, node: TensorValue) -> None:
        """Write zeros to each output row whose expert has the id -1, as ggml does."""
        with (
            code.loop(node.size(2)) as outer,
            code.loop(node.size(1)) as inner,
            code.when(self._matrix_of(node, inner, outer) < 0),
            code.loop(node.size(0)) as row,
        ):
            (node.row(inner, outer) + row * 4).store(code.value(0.0, F32))

    @property
    def _format(self) -> Format:
        return FORMATS[self.format]

    def _tile(self, isa: InstructionSet) -> Tile:
        format_ = self._format
        if isinstance(format_, FloatFormat):
            return FloatTile(isa, format_, self.length)
        settings = (self.length, self.schedule.strands, self.repacked, winograd.largest_level(isa, format_))
        if isinstance(isa, ArmMatrixProduct) and self.schedule.pairs:
            paired = PairedBlockTile if isinstance(format_, BlockFormat) else PairedSuperBlockTile
            return paired(isa, format_, *settings)
        kind: type[IntegerTile]
        if isinstance(format_, BlockFormat):
            kind = BlockTile
        elif self.uses_winograd and winograd.runs_on(isa):
            kind = winograd.WinogradTile
        else:
            kind = SuperBlockTile
        return kind(isa, format_, *settings)

    def _tables_offset(self, tile: Tile) -> int:
        return self._sums_bytes(tile) + tile.rows * self._format.row_bytes(self.length)

    def _sums_bytes(self, tile: Tile) -> int:
        """Room for the sums of the largest task, and for the one more that a tile uses as a spare."""
        tiles = TASK_ROWS // tile.rows
        return (tiles * self.schedule.group_size + 1) * tile.sum_bytes


def _products_of(groups: Records, group: Value) -> tuple[Value, Value]:
    """The index of a group's first product, and how many it has."""
    first = groups[group].field(_ProductGroup.first_product).load(I64)
    count = groups[group].field(_ProductGroup.size).load(I64)
    return first, count
