"""Attention over a 16-bit cache, with grouped queries, any mask, soft caps and sinks.

A guess sees its ancestors with masked cells between them, where plain decoding has none. The result is
the same to the bit because each score stands alone, weights are totalled as integers, and values are added
cell by cell, where a masked cell adds an exact zero.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from .code import F16, F32, I16, I32, I64, POINTER, Code, Value, Variable, vector
from .float_tile import SIDE, FloatTile, Grid, once
from .formats import HALVES, f16
from .ggml import F16_TYPE, F32_TYPE, Tensor
from .isa import InstructionSet
from .team import Team
from .tensor import TensorValue
from .tile import CACHE_LINE
from .workspace import Scratch

CELLS = 16  # in a tile
TASK_QUERIES = 64  # queries that a task holds scores for
HEAD_QUERIES = 32  # of those, how many may share one head's keys
MASKED = -1024  # the bits of a 16-bit minus infinity
LOG2_E = math.log2(math.e)
UNIT = float(1 << 30)  # weights are totalled in multiples of its inverse


@dataclass(frozen=True)
class Attention:
    key_size: int
    value_size: int
    key_stride: int
    sharing: int  # query heads for each key head
    scale: float
    soft_cap: float
    sinks: bool

    @staticmethod
    def serving(node: Tensor) -> "Attention | None":
        """The kernel for this node, if all of it is understood. The batch's width plays no part."""
        queries, keys, values, mask, sinks, *others = node.sources()
        if not (queries and keys and values and mask) or any(others):
            return None
        scale, alibi, soft_cap = node.float_params()[:3]
        understood = (
            (queries.type, queries.nb[0], node.type) == (F32_TYPE, 4, F32_TYPE)
            and all((each.type, each.nb[0], each.ne[3]) == (F16_TYPE, 2, 1) for each in (keys, values, mask))
            and queries.ne[3] == mask.ne[2] == 1
            and keys.ne[0] % 16 == values.ne[0] % 16 == keys.ne[1] % 32 == queries.ne[2] % keys.ne[2] == 0
            and keys.ne[2] == values.ne[2]
            and not alibi
            and not any(node.op_params[4:])  # the fourth only asks for 32-bit sums
        )
        if not understood:
            return None
        sharing = queries.ne[2] // keys.ne[2]
        return Attention(keys.ne[0], values.ne[0], keys.nb[1], sharing, scale, soft_cap, bool(sinks))

    def scratch(self, isa: InstructionSet, node: Tensor) -> Scratch:
        cells = Tensor.from_address(node.src[1]).ne[1]
        return Scratch(0, 4 * TASK_QUERIES * (self.key_size + self.value_size + 1 + cells))

    def emit(self, module: Any, isa: InstructionSet) -> None:
        tile = FloatTile(isa, HALVES, self.key_size, CELLS)
        score, blend = tile.emit(module, self.key_stride), self._emit_blend(module, isa)
        team = Team(module)
        code, node, result_type = team.code, team.node, vector(F32, self.value_size)
        queries, keys, values, mask, sinks = (node.source(index) for index in range(5))
        records = team.private
        blended = records + 4 * TASK_QUERIES * self.key_size
        totals = blended + 4 * TASK_QUERIES * self.value_size
        scores = totals + 4 * TASK_QUERIES  # [tile of cells][query][cell]

        with _tasks(team, keys.size(2), queries.size(1), self.sharing) as task:
            start, end = _visible_cells(mask, *task.tokens)

            def scores_of(cell: Value, query: Value) -> Value:
                return scores + (cell - start) * task.size * 4 + query * tile.sum_bytes

            def blended_of(query: Value) -> Value:
                return blended + query * (4 * self.value_size)

            with code.loop(task.size) as query:
                place = query % task.each
                own = records + (query - place) * tile.token_bytes
                tile.store_input(queries.row(*task.locate(query)), own, place, task.each)
                blended_of(query).store(code.zeros(F32, self.value_size))
            with code.loop(end, start, CELLS) as cell, code.loop(task.heads) as head:
                rows, first = keys.row(cell, task.first_head + head), head * task.each
                own, gap = records + first * tile.token_bytes, tile.strand_rows * self.key_stride
                code.call(score, rows, own, task.each, scores_of(cell, first), gap)
            with code.loop(task.size) as query:
                token, head = task.locate(query)
                sink = (sinks.data + head * 4).load(F32) * LOG2_E if self.sinks else code.value(-1e30, F32)
                biases = mask.data + token * mask.stride(1)
                row = _Row(scores_of(start, query), task.size * 4, biases, start, end)
                (totals + query * 4).store(self._weigh(row, sink))
            with code.loop(end, start, CELLS) as cell, code.loop(task.heads) as head:
                rows, first = values.row(cell, task.first_head + head), head * task.each
                code.call(blend, rows, values.stride(1), scores_of(cell, first), task.each, blended_of(first))
            with code.loop(task.size) as query:
                token, head = task.locate(query)
                total = (totals + query * 4).load(F32)
                inverse = (total > 0.0).choose(total.like(1.0) / total, 0.0)
                result = blended_of(query).load(result_type) * inverse.splat(self.value_size)
                node.row(head, token).store(result)

    def _weigh(self, row: "_Row", sink: Value) -> Value:
        """Turn a query's scores into unnormalised softmax weights, and return their total."""
        code, floats = sink.code, vector(F32, CELLS)
        highest = Variable(sink.splat(CELLS))
        with code.loop(row.end, row.start, CELLS) as cell:
            score = row.at(cell).load(floats) * self.scale
            if self.soft_cap:
                growth = _exp2((score * (2 * LOG2_E / self.soft_cap)).min(60.0))
                score = (growth - 1.0) / (growth + 1.0) * self.soft_cap
            bias = (row.mask + cell * 2).load(vector(F16, CELLS)).to(F32)
            score = (bias > -math.inf).choose((score + bias) * LOG2_E, -math.inf)
            row.at(cell).store(score)
            highest.set(score.max(highest.get()))
        peak = highest.get().reduce("fmax")
        total = Variable(code.zeros(I64, CELLS))
        with code.loop(row.end, row.start, CELLS) as cell:
            weight = _exp2(row.at(cell).load(floats) - peak.splat(CELLS))
            row.at(cell).store(weight)
            total.set(total.get() + (weight * UNIT).to(I32).to(I64))
        result = total.get().reduce("add").to(F32) / UNIT
        return result + _exp2(sink - peak) if self.sinks else result

    def _emit_blend(self, module: Any, isa: InstructionSet) -> Any:
        """`blend(values, stride, weights, queries, blended)` adds a tile of cells to each result."""
        code = Code(module, "blend", [POINTER, I64, POINTER, I64, POINTER])
        values, stride, weights, queries, blended = code.arguments
        code.assume(queries > 0)
        floats, columns = vector(F32, isa.lanes), range(0, self.value_size, isa.lanes)
        for first in range(0, len(columns), SIDE):
            some = columns[first : first + SIDE]
            for group in code.groups(queries, Grid.height(isa)):
                results = [blended + query * (4 * self.value_size) for query in group]
                places = [[result + 4 * column for column in some] for result in results]
                grid = Grid([[place.load(floats) for place in row] for row in places])
                with code.loop(CELLS) as cell:
                    row = values + cell * stride
                    # Cells lie too far apart for the CPU to fetch the next ones unasked.
                    for line in range(2 * some.start, 2 * some.stop, CACHE_LINE):
                        code.prefetch(row + once(group, stride * CELLS) + line)
                    shares = [(weights + (query * CELLS + cell) * 4).load(F32) for query in group]
                    parts = (f16(row + 2 * column, isa.lanes) for column in some)
                    grid.add_products([share.splat(isa.lanes) for share in shares], parts)
                for place, result in zip(chain(*places), chain(*grid.get())):
                    place.store(result)
        return code.finish()


@dataclass
class _Task:
    """The same run of queries on each of some neighbouring key heads, whose cells lie side by side."""

    first_head: Value
    heads: Value
    first_query: Value  # of a key head's, which count token by token
    each: Value
    sharing: int

    @property
    def size(self) -> Value:
        return self.heads * self.each

    @property
    def tokens(self) -> tuple[Value, Value]:
        return self.first_query // self.sharing, (self.first_query + self.each).ceil_div(self.sharing)

    def locate(self, query: Value) -> tuple[Value, Value]:
        """The token and the query head of one of this task's queries."""
        place, key_head = self.first_query + query % self.each, self.first_head + query // self.each
        return place // self.sharing, key_head * self.sharing + place % self.sharing


@contextlib.contextmanager
def _tasks(team: Team, key_heads: Value, tokens: Value, sharing: int) -> Iterator[_Task]:
    """Divide by key heads and, where those are too few for the threads, by their queries too."""
    queries = tokens * sharing
    runs = queries.ceil_div(HEAD_QUERIES).max(team.threads.ceil_div(key_heads))
    each = queries.ceil_div(runs)
    # More heads in a task read the cache in longer stretches, but among many cores some are slower.
    shares = (team.threads > 2).choose(team.threads * 2, team.threads)
    heads = (key_heads // shares).min(each.like(TASK_QUERIES) // each).max(1)
    runs = queries.ceil_div(each)
    with team.tasks(key_heads.ceil_div(heads) * runs) as task:
        head, query = task // runs * heads, task % runs * each
        yield _Task(head, heads.min(key_heads - head), query, each.min(queries - query), sharing)


@dataclass
class _Row:
    """One query's scores and mask, over the cells from `start` to `end`."""

    scores: Value
    bytes_per_cell: Value
    mask: Value
    start: Value
    end: Value

    def at(self, cell: Value) -> Value:
        return self.scores + (cell - self.start) * self.bytes_per_cell


def _visible_cells(mask: TensorValue, first: Value, last: Value) -> tuple[Value, Value]:
    """The range of whole tiles outside which the tokens from `first` until `last` see nothing."""
    code = first.code
    start, end = Variable(mask.size(0)), Variable(code.value(0))
    with code.loop(last, first) as token, code.loop(mask.size(0), step=CELLS) as cell:
        biases = (mask.data + token * mask.stride(1) + cell * 2).load(vector(I16, CELLS))
        with code.when(biases.differs(MASKED).reduce("or")):
            start.set(start.get().min(cell))
            end.set(end.get().max(cell + CELLS))
    return start.get(), end.get()


def _exp2(power: Value) -> Value:
    """Two to a power of at most 60, and exactly zero far below one, where denormals would be slow."""
    bounded = power.max(-61.0)
    whole = bounded.rounded()
    result = power.like(0.0)
    for order in range(6, -1, -1):
        result = result.fma(bounded - whole, math.log(2) ** order / math.factorial(order))
    exponent = whole.to(I32) << 23
    return (power < -60.0).choose(power.like(0.0), (result.view(exponent.type) + exponent).view(power.type))
