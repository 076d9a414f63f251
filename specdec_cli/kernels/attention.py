"""Attention over a 16-bit cache, with grouped queries, any mask, soft caps and sinks.

A query's result depends on the cells that it sees, but not on their order or on what lies between them.
Each score stands alone, weights are totalled as integers, and `_emit_blend` adds values in fixed point.

    queries [slice][head][token][key_size]    keys   [key head][cell][key_size]
    mask    [slice][1][token][column]         values [key head][cell][value_size]
    result  [slice][token][head][value_size]

A query is one token's vector for one head. `attention_tasks.py` divides the queries among the threads.
"""

import ctypes
import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

from .arithmetic import LOG2_E, exp2
from .attention_tasks import TASK_QUERIES, tasks
from .code import F16, F32, F64, I32, I64, POINTER, Code, Records, Value, Variable, vector
from .float_tile import SIDE, Grid, dot_products
from .formats import F16_FORMAT, f16
from .ggml import F16_TYPE, F32_TYPE, I32_TYPE, Tensor
from .isa import InstructionSet
from .team import Team
from .tile import CACHE_LINE
from .visibility import CELLS, TokenGroup, Visibility, shared_bytes
from .workspace import Scratch

UNIT = float(1 << 30)  # weights are totalled as integers, in which this stands for one
_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class Attention:
    key_size: int
    value_size: int
    sharing: int  # query heads for each key head
    scale: float
    soft_cap: float
    sinks: bool
    listed: bool  # whether a tensor of cell ids says what the mask's columns stand for

    @staticmethod
    def serving(node: Tensor) -> Attention | None:
        """The kernel for this node, or None if any of it is not understood. Its width plays no part."""
        queries, keys, values, mask, sinks, cell_ids, *others = node.sources()
        if not (queries and keys and values and mask) or any(others):
            return None
        scale, alibi, soft_cap = node.float_params()[:3]
        understood = (
            queries.has_rows_of(F32_TYPE)
            and node.type == F32_TYPE
            and all(source.has_rows_of(F16_TYPE) for source in (keys, values, mask))
            and keys.ne[3] == values.ne[3] == mask.ne[2] == 1
            and (mask.ne[1], mask.ne[3]) == (queries.ne[1], queries.ne[3])
            and (mask.ne[3] == 1 or mask.nb[3] == mask.ne[1] * mask.nb[1])
            and (not cell_ids or cell_ids.has_rows_of(I32_TYPE))
            and keys.ne[0] % 16 == 0
            and values.ne[0] % 16 == 0
            and mask.ne[0] % CELLS == 0
            and queries.ne[2] % keys.ne[2] == 0
            and keys.ne[2] == values.ne[2]
            and not alibi
            and not any(node.op_params[4:])  # the fourth only asks for 32-bit sums
        )
        if not understood:
            return None
        sharing = queries.ne[2] // keys.ne[2]
        return Attention(keys.ne[0], values.ne[0], sharing, scale, soft_cap, bool(sinks), bool(cell_ids))

    def scratch(self, isa: InstructionSet, node: Tensor) -> Scratch:
        mask = node.source(3)
        return self.scratch_for(tokens=mask.ne[1] * mask.ne[3], columns=mask.ne[0])

    def scratch_for(self, tokens: int, columns: int) -> Scratch:
        """The scratch that a mask of [token][column] needs. `emit` shows how it is laid out."""
        input_bytes = 4 * self.key_size
        sum_bytes = 8 * self.value_size
        weight_bytes = 8 * CELLS
        total_bytes = 8
        score_bytes = 4 * (columns + 2 * CELLS)
        query_bytes = input_bytes + sum_bytes + weight_bytes + total_bytes + score_bytes
        table_bytes = (tokens + 1) * ctypes.sizeof(TokenGroup)
        return Scratch(shared_bytes(tokens, columns), per_thread=TASK_QUERIES * query_bytes + table_bytes)

    def emit(self, module: Any, isa: InstructionSet) -> None:
        score = self._emit_score(module, isa)
        blend = self._emit_blend(module, isa)
        team = Team(module)
        code = team.code
        node = team.node
        queries, keys, values, mask, sinks, cell_ids = (node.source(index) for index in range(6))
        visibility = Visibility(team, mask, cell_ids if self.listed else None)
        inputs = team.private  # [query][key_size], floats
        sums = inputs + 4 * TASK_QUERIES * self.key_size  # [query][value_size], doubles
        wide_weights = sums + 8 * TASK_QUERIES * self.value_size  # [query][cell of a span], doubles
        totals = wide_weights + 8 * TASK_QUERIES * CELLS  # [query], floats
        scores = totals + 8 * TASK_QUERIES  # [query][cell], floats; they turn into weights in place
        groups = Records(scores + (mask.size(0) + 2 * CELLS) * (4 * TASK_QUERIES), TokenGroup)

        with tasks(team, visibility, groups, keys.size(2), self.sharing) as task:
            cells = visibility.cells(task.group)
            cell_count = visibility.cell_count(task.group)
            # The bytes from one query's scores to the next's are an odd number of cache lines, which spreads
            # them over the CPU cache's sets.
            pitch = (cell_count | CELLS) * 4

            def inputs_of(query: Value) -> Value:
                return inputs + query * (4 * self.key_size)

            def scores_of(index: Value, query: Value) -> Value:
                return scores + query * pitch + index * 4

            def sums_of(query: Value) -> Value:
                return sums + query * (8 * self.value_size)

            # Gather the task's queries side by side.
            with code.loop(task.size) as query:
                token, head = task.locate(query)
                source = queries.row(token % queries.size(1), head)
                source += token // queries.size(1) * queries.stride(3)
                inputs_of(query).store(source.load(vector(F32, self.key_size)))

            # Score them against the keys, a span of cells at a time.
            with code.loop(cell_count, step=CELLS) as index, code.loop(task.heads) as head:
                first = head * task.head_queries
                rows = keys.row(code.value(0), task.first_head + head)
                head_inputs = inputs_of(first)
                span = (rows, keys.stride(1), cells + index * 4)
                code.call(score, *span, head_inputs, task.head_queries, scores_of(index, first), pitch)

            # Turn the scores into weights, and start each sum at its anchor.
            with code.loop(task.size) as query:
                token, head = task.locate(query)
                sink = (sinks.data + head * 4).load(F32) * LOG2_E if self.sinks else code.value(-1e30, F32)
                row = _ScoreRow(scores_of(code.value(0), query), visibility.biases(token), cell_count)
                total_address = totals + query * 4
                total = self._weigh(row, sink)
                total_address.store(total)
                sums_of(query).store(_anchor(total).splat(self.value_size))

            # Add up the weighted values.
            with code.loop(cell_count, step=CELLS) as index, code.loop(task.heads) as head:
                first = head * task.head_queries
                rows = values.row(code.value(0), task.first_head + head)
                span = (rows, values.stride(1), cells + index * 4)
                weights = scores_of(index, first)
                code.call(blend, *span, weights, pitch, wide_weights, task.head_queries, sums_of(first))

            # Take the anchors away, and divide by the total weights.
            with code.loop(task.size) as query:
                token, head = task.locate(query)
                total = (totals + query * 4).load(F32)
                inverse = (total > 0.0).choose(total.like(1.0) / total, 0.0)
                anchored = sums_of(query).load(vector(F64, self.value_size))
                blended = (anchored - _anchor(total).splat(self.value_size)).to(F32)
                node.row(head, token).store(blended * inverse.splat(self.value_size))

    def _weigh(self, row: _ScoreRow, sink: Value) -> Value:
        """Turn a query's scores into unnormalised softmax weights, and return their total."""
        code = sink.code
        floats = vector(F32, CELLS)
        highest = Variable(sink.splat(CELLS))
        with code.loop(row.cells, step=CELLS) as cell:
            score = row.at(cell).load(floats) * self.scale
            if self.soft_cap:  # soft_cap * tanh(score / soft_cap)
                growth = exp2((score * (2 * LOG2_E / self.soft_cap)).min(60.0))
                score = (growth - 1.0) / (growth + 1.0) * self.soft_cap
            bias = (row.biases + cell * 2).load(vector(F16, CELLS)).to(F32)
            score = (bias > -math.inf).choose((score + bias) * LOG2_E, -math.inf)
            row.at(cell).store(score)
            highest.set(score.max(highest.get()))
        peak = highest.get().reduce("fmax")
        total = Variable(code.zeros(I64, CELLS))
        with code.loop(row.cells, step=CELLS) as cell:
            weight = exp2(row.at(cell).load(floats) - peak.splat(CELLS))
            row.at(cell).store(weight)
            total.set(total.get() + (weight * UNIT).to(I32).to(I64))
        result = total.get().reduce("add").to(F32) / UNIT
        return result + exp2(sink - peak) if self.sinks else result

    def _emit_score(self, module: Any, isa: InstructionSet) -> Any:
        """`score(keys, stride, cells, inputs, queries, scores, pitch)` scores a span for each query."""
        code = Code(module, "score", [POINTER, I64, POINTER, POINTER, I64, POINTER, I64])
        keys, stride, cells, inputs, queries, scores, pitch = code.arguments
        code.assume(queries > 0)

        def key_rows(first: Value, ahead: int) -> list[Value]:
            return [_cell(keys, stride, cells, first + ahead + row) for row in range(SIDE)]

        with code.loop(CELLS, step=SIDE) as first:
            rows = key_rows(first, ahead=0)
            upcoming = key_rows(first, ahead=CELLS)
            results = dot_products(isa, F16_FORMAT, self.key_size, rows, upcoming, inputs, queries)
            for query, products in results:
                (scores + query * pitch + first * 4).store(products)
        return code.finish()

    def _emit_blend(self, module: Any, isa: InstructionSet) -> Any:
        """`blend(values, stride, cells, weights, pitch, scratch, queries, sums)` adds a span to each sum.

        A sum starts at an anchor so large that its exponent never changes, so each product is rounded to the
        same grid whenever it comes. Only an exact tie would depend on the sum so far, and a weight with its
        lowest bits set makes none. Sums are doubles, as one grid must hold any 16-bit value and yet be fine.
        """
        code = Code(module, "blend", [POINTER, I64, POINTER, POINTER, I64, POINTER, I64, POINTER])
        values, stride, cells, weights, pitch, wide_weights, queries, sums = code.arguments
        code.assume(queries > 0)
        with code.loop(queries) as query:
            wide = (weights + query * pitch).load(vector(F32, CELLS)).to(F64)
            (wide_weights + query * (8 * CELLS)).store(wide * (1 + 2.0**-52))
        lanes = isa.lanes // 2
        doubles = vector(F64, lanes)
        all_columns = range(0, self.value_size, lanes)  # the first of each vector

        def sums_of(query: Value, columns: range) -> list[Value]:
            return [sums + (query * self.value_size + column) * 8 for column in columns]

        # With few queries, each takes more columns at a time, so that a row is looked up less often.
        for bundle in code.bundles(queries, Grid.height(isa)):
            side = SIDE * (Grid.height(isa) // len(bundle))
            for first in range(0, len(all_columns), side):
                columns = all_columns[first : first + side]
                places = [sums_of(query, columns) for query in bundle]
                grid = Grid([[place.load(doubles) for place in row] for row in places])
                # Cells lie too far apart for the CPU to fetch the next ones unasked. The first bundle asks.
                ahead = bundle[0].equals(0).choose(code.value(CELLS), 0)
                with code.loop(CELLS) as index:
                    for column in columns:
                        if 2 * column % CACHE_LINE == 0:
                            code.prefetch(_cell(values, stride, cells, index + ahead) + 2 * column)
                    row = _cell(values, stride, cells, index)
                    shares = [(wide_weights + (query * CELLS + index) * 8).load(F64) for query in bundle]
                    parts = (f16(row + 2 * column, lanes).to(F64) for column in columns)
                    grid.add_products([share.splat(lanes) for share in shares], parts)
                for place, result in zip(chain(*places), chain(*grid.get())):
                    place.store(result)
        return code.finish()


@dataclass
class _ScoreRow:
    """One query's scores and mask."""

    scores: Value
    biases: Value
    cells: Value  # how many

    def at(self, cell: Value) -> Value:
        return self.scores + cell * 4


def _cell(rows: Value, stride: Value, cells: Value, index: Value) -> Value:
    """The address of the row of the cell at this index of a list."""
    return rows + (cells + index * 4).load(I32).to(I64) * stride


def _anchor(total: Value) -> Value:
    """The number at which a sum starts, if its weights have this total.

    It lies midway between two powers of two, which are so far apart that no 16-bit values reach either.
    """
    return (total.view(I32) & _EXPONENT_BITS).view(F32).to(F64) * (1.5 * 2**19)
