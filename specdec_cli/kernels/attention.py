"""Attention over a 16-bit cache, with grouped queries, any mask, soft caps and sinks.

A query's result depends on the cells that it sees, but not on their order or on what lies between them.
Each score stands alone, weights are totalled as integers, and `_emit_blend` adds values in fixed point.
"""

import contextlib
import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from .arithmetic import LOG2_E, exp2
from .code import F16, F32, F64, I32, I64, POINTER, Code, Records, Value, Variable, vector
from .float_tile import SIDE, Grid, dot_products
from .formats import HALVES, f16
from .ggml import F16_TYPE, F32_TYPE, I32_TYPE, Tensor
from .isa import InstructionSet
from .team import Team
from .tile import CACHE_LINE
from .visibility import CELLS, Group, Visibility, shared_bytes
from .workspace import Scratch

TASK_QUERIES = 64  # queries that a task holds scores for
HEAD_QUERIES = 32  # of those, how many may share one head's keys
UNIT = float(1 << 30)  # weights are totalled in multiples of its inverse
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
        """The kernel for this node, if all of it is understood. The batch's width plays no part."""
        queries, keys, values, mask, sinks, cell_ids, *others = node.sources()
        if not (queries and keys and values and mask) or any(others):
            return None
        scale, alibi, soft_cap = node.float_params()[:3]
        understood = (
            (queries.type, queries.nb[0], node.type) == (F32_TYPE, 4, F32_TYPE)
            and all((each.type, each.nb[0]) == (F16_TYPE, 2) for each in (keys, values, mask))
            and keys.ne[3] == values.ne[3] == mask.ne[2] == 1
            and (mask.ne[1], mask.ne[3]) == (queries.ne[1], queries.ne[3])
            and (mask.ne[3] == 1 or mask.nb[3] == mask.ne[1] * mask.nb[1])
            and (not cell_ids or (cell_ids.type, cell_ids.nb[0]) == (I32_TYPE, 4))
            and keys.ne[0] % 16 == values.ne[0] % 16 == mask.ne[0] % CELLS == queries.ne[2] % keys.ne[2] == 0
            and keys.ne[2] == values.ne[2]
            and not alibi
            and not any(node.op_params[4:])  # the fourth only asks for 32-bit sums
        )
        if not understood:
            return None
        sharing = queries.ne[2] // keys.ne[2]
        return Attention(keys.ne[0], values.ne[0], sharing, scale, soft_cap, bool(sinks), bool(cell_ids))

    def scratch(self, isa: InstructionSet, node: Tensor) -> Scratch:
        mask = Tensor.from_address(node.src[3])
        return self.scratch_for(tokens=mask.ne[1] * mask.ne[3], columns=mask.ne[0])

    def scratch_for(self, tokens: int, columns: int) -> Scratch:
        """The scratch that a mask of [token][column] needs. `emit` shows how it is laid out."""
        input_bytes = 4 * self.key_size
        sum_bytes = 8 * self.value_size
        weight_bytes = 8 * CELLS
        total_bytes = 8
        score_bytes = 4 * (columns + 2 * CELLS)
        query_bytes = input_bytes + sum_bytes + weight_bytes + total_bytes + score_bytes
        table_bytes = (tokens + 1) * ctypes.sizeof(Group)
        return Scratch(shared_bytes(tokens, columns), per_thread=TASK_QUERIES * query_bytes + table_bytes)

    def emit(self, module: Any, isa: InstructionSet) -> None:
        score, blend = self._emit_score(module, isa), self._emit_blend(module, isa)
        team = Team(module)
        code, node, sums_type = team.code, team.node, vector(F64, self.value_size)
        queries, keys, values, mask, sinks, cell_ids = (node.source(index) for index in range(6))
        visibility = Visibility(team, mask, cell_ids if self.listed else None)
        inputs = team.private  # [query][key_size]
        sums = inputs + 4 * TASK_QUERIES * self.key_size  # [query][value_size]
        wide_weights = sums + 8 * TASK_QUERIES * self.value_size  # [query][cell of a tile]
        totals = wide_weights + 8 * TASK_QUERIES * CELLS
        scores = totals + 8 * TASK_QUERIES  # [query][cell]
        groups = Records(scores + (mask.size(0) + 2 * CELLS) * (4 * TASK_QUERIES), Group)

        with _tasks(team, visibility, groups, keys.size(2), self.sharing) as task:
            cells, count = visibility.cells(task.group), visibility.cell_count(task.group)
            pitch = (count | CELLS) * 4  # an odd number of cache lines spreads rows over the cache's sets

            def scores_of(index: Value, query: Value) -> Value:
                return scores + query * pitch + index * 4

            def sums_of(query: Value) -> Value:
                return sums + query * (8 * self.value_size)

            with code.loop(task.size) as query:
                token, head = task.locate(query)
                source = queries.row(token % queries.size(1), head) + token // queries.size(
                    1
                ) * queries.stride(3)
                (inputs + query * (4 * self.key_size)).store(source.load(vector(F32, self.key_size)))
            with code.loop(count, step=CELLS) as index, code.loop(task.heads) as head:
                first, rows = head * task.each, keys.row(code.value(0), task.first_head + head)
                own = inputs + first * (4 * self.key_size)
                code.call(
                    score,
                    rows,
                    keys.stride(1),
                    cells + index * 4,
                    own,
                    task.each,
                    scores_of(index, first),
                    pitch,
                )
            with code.loop(task.size) as query:
                token, head = task.locate(query)
                sink = (sinks.data + head * 4).load(F32) * LOG2_E if self.sinks else code.value(-1e30, F32)
                row = _Row(scores_of(code.value(0), query), visibility.biases(token), count)
                (totals + query * 4).store(total := self._weigh(row, sink))
                sums_of(query).store(_anchor(total).splat(self.value_size))
            with code.loop(count, step=CELLS) as index, code.loop(task.heads) as head:
                first, rows = head * task.each, values.row(code.value(0), task.first_head + head)
                tile = (rows, values.stride(1), cells + index * 4)
                code.call(
                    blend, *tile, scores_of(index, first), pitch, wide_weights, task.each, sums_of(first)
                )
            with code.loop(task.size) as query:
                token, head = task.locate(query)
                total = (totals + query * 4).load(F32)
                inverse = (total > 0.0).choose(total.like(1.0) / total, 0.0)
                blended = (sums_of(query).load(sums_type) - _anchor(total).splat(self.value_size)).to(F32)
                node.row(head, token).store(blended * inverse.splat(self.value_size))

    def _weigh(self, row: _Row, sink: Value) -> Value:
        """Turn a query's scores into unnormalised softmax weights, and return their total."""
        code, floats = sink.code, vector(F32, CELLS)
        highest = Variable(sink.splat(CELLS))
        with code.loop(row.cells, step=CELLS) as cell:
            score = row.at(cell).load(floats) * self.scale
            if self.soft_cap:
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
        """`score(keys, stride, cells, inputs, queries, scores, pitch)` scores a tile for each query."""
        code = Code(module, "score", [POINTER, I64, POINTER, POINTER, I64, POINTER, I64])
        keys, stride, cells, inputs, queries, scores, pitch = code.arguments
        code.assume(queries > 0)
        with code.loop(CELLS, step=SIDE) as first:
            rows, upcoming = (
                [_cell(keys, stride, cells, first + ahead + each) for each in range(SIDE)]
                for ahead in (0, CELLS)
            )
            for query, products in dot_products(isa, HALVES, self.key_size, rows, upcoming, inputs, queries):
                (scores + query * pitch + first * 4).store(products)
        return code.finish()

    def _emit_blend(self, module: Any, isa: InstructionSet) -> Any:
        """`blend(values, stride, cells, weights, pitch, scratch, queries, sums)` adds a tile to each sum.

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
        doubles, columns = vector(F64, lanes), range(0, self.value_size, lanes)
        # With few queries, each takes more columns at a time, so that a row is looked up less often.
        for group in code.bundles(queries, Grid.height(isa)):
            side = SIDE * (Grid.height(isa) // len(group))
            for first in range(0, len(columns), side):
                some = columns[first : first + side]
                places = [
                    [sums + (query * self.value_size + column) * 8 for column in some] for query in group
                ]
                grid = Grid([[place.load(doubles) for place in row] for row in places])
                # Cells lie too far apart for the CPU to fetch the next ones unasked. Once is enough.
                ahead = group[0].equals(0).choose(code.value(CELLS), 0)
                with code.loop(CELLS) as index:
                    for column in some:
                        if 2 * column % CACHE_LINE == 0:
                            code.prefetch(_cell(values, stride, cells, index + ahead) + 2 * column)
                    row = _cell(values, stride, cells, index)
                    shares = [(wide_weights + (query * CELLS + index) * 8).load(F64) for query in group]
                    parts = (f16(row + 2 * column, lanes).to(F64) for column in some)
                    grid.add_products([share.splat(lanes) for share in shares], parts)
                for place, result in zip(chain(*places), chain(*grid.get())):
                    place.store(result)
        return code.finish()


@dataclass
class _Task:
    """The same queries of one group on each of some neighbouring key heads, whose cells lie side by side."""

    group: Value
    first_head: Value
    heads: Value
    first_query: Value  # of a key head's, which count token by token through the batch
    each: Value
    sharing: int

    @property
    def size(self) -> Value:
        return self.heads * self.each

    def locate(self, query: Value) -> tuple[Value, Value]:
        """The token and the query head of one of this task's queries."""
        place, key_head = self.first_query + query % self.each, self.first_head + query // self.each
        return place // self.sharing, key_head * self.sharing + place % self.sharing


@contextlib.contextmanager
def _tasks(
    team: Team, visibility: Visibility, groups: Records, key_heads: Value, sharing: int
) -> Iterator[_Task]:
    """Divide each group by key heads and, where those are too few for the threads, by their queries too."""
    code, group_count = team.code, visibility.form_groups(groups, max(HEAD_QUERIES // sharing, 1))

    def tokens_of(group: Value) -> tuple[Value, Value]:
        return groups[group].field(Group.first_token).load(I64), groups[group].field(Group.tokens).load(I64)

    def first_task(group: Value) -> Value:
        return groups[group].field(Group.first_task)

    def division(group: Value) -> tuple[Value, Value, Value]:
        """The queries of a key head, and the queries and the heads that a task takes."""
        queries = tokens_of(group)[1] * sharing
        each = queries.ceil_div(
            queries.ceil_div(HEAD_QUERIES).max(team.threads.ceil_div(key_heads * group_count))
        )
        # More heads in a task read the cache in longer stretches, but among many cores some are slower.
        shares = (team.threads > 2).choose(team.threads * 2, team.threads)
        return queries, each, (key_heads // shares).min(each.like(TASK_QUERIES) // each).max(1)

    first_task(code.value(0)).store(0)
    with code.loop(group_count) as group:
        queries, each, heads = division(group)
        first_task(group + 1).store(
            first_task(group).load(I64) + key_heads.ceil_div(heads) * queries.ceil_div(each)
        )
    with team.prepare(group_count) as group:
        visibility.list_cells(group, *tokens_of(group))
    with team.tasks(first_task(group_count).load(I64)) as task:
        found = Variable(code.value(0))
        with code.repeat(lambda: first_task(found.get() + 1).load(I64), task + 1):
            found.set(found.get() + 1)
        group = found.get()
        (queries, each, heads), index = division(group), task - first_task(group).load(I64)
        head, query = index // queries.ceil_div(each) * heads, index % queries.ceil_div(each) * each
        first_query = tokens_of(group)[0] * sharing + query
        yield _Task(group, head, heads.min(key_heads - head), first_query, each.min(queries - query), sharing)


@dataclass
class _Row:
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
    """The middle of a range between powers of two that no sum of 16-bit values with these weights leaves."""
    return (total.view(I32) & _EXPONENT_BITS).view(F32).to(F64) * (1.5 * 2**19)
