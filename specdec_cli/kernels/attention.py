"""Attention over a 16-bit cache, with grouped queries, any mask, soft caps and sinks.

A guess sees its ancestors with masked cells between them, where plain decoding has none. The result is
the same to the bit because each score stands alone, weights are totalled as integers, and values are added
cell by cell, where a masked cell adds an exact zero.
"""

import math
from dataclasses import dataclass
from typing import Any

from .code import F16, F32, I16, I32, I64, POINTER, Code, Value, Variable, vector
from .formats import FORMATS
from .ggml import F16_TYPE, F32_TYPE, Tensor
from .isa import InstructionSet
from .panel import as_float
from .team import Team
from .tensor import TensorValue
from .tile import CACHE_LINE, tile_for
from .workspace import Scratch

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

    @property
    def _capacity(self) -> int:
        return max(TASK_QUERIES, self.sharing)

    def scratch(self, isa: InstructionSet, node: Tensor) -> Scratch:
        cells = Tensor.from_address(node.src[1]).ne[1]
        return Scratch(0, 4 * self._capacity * (self.key_size + self.value_size + 1 + cells))

    def emit(self, module: Any, isa: InstructionSet) -> None:
        tile = tile_for(isa, FORMATS["F16"], self.key_size)
        score = tile.emit(module, self.key_stride, streaming=False)
        blend = self._emit_blend(module, isa)
        team = Team(module)
        code, node = team.code, team.node
        queries, keys, values, mask, sinks = (node.source(index) for index in range(5))
        records = team.private
        blended = records + 4 * self._capacity * self.key_size
        totals = blended + 4 * self._capacity * self.value_size
        scores = totals + 4 * self._capacity  # [tile of cells][query][cell]

        # A task is some tokens on some neighbouring heads, whose cells lie side by side in the cache.
        task_tokens = queries.size(1).min(max(1, HEAD_QUERIES // self.sharing))
        task_heads = (keys.size(2) // (team.threads * 2)).min(
            code.value(TASK_QUERIES) // (task_tokens * self.sharing)
        )
        task_heads = task_heads.max(1)
        token_blocks = queries.size(1).ceil_div(task_tokens)
        with team.tasks(keys.size(2).ceil_div(task_heads) * token_blocks) as task:
            first_token, first_head = task % token_blocks * task_tokens, task // token_blocks * task_heads
            tokens = task_tokens.min(queries.size(1) - first_token)
            heads = task_heads.min(keys.size(2) - first_head)
            each = tokens * self.sharing  # queries on one key head
            count = heads * each
            start, end = _visible_cells(isa, mask, first_token, tokens)

            def locate(query: Value) -> tuple[Value, Value]:
                head = (first_head + query // each) * self.sharing + query % self.sharing
                return first_token + query % each // self.sharing, head

            def scores_of(cell: Value, query: Value) -> Value:
                return scores + (cell - start) * count * 4 + query * tile.sum_bytes

            with code.loop(count) as query:
                place = query % each
                own = records + (query - place) * tile.token_bytes
                tile.store_input(queries.row(*locate(query)), own, place, each)
                (blended + query * (4 * self.value_size)).store(code.value(0.0, vector(F32, self.value_size)))
            with code.loop(end, start, isa.rows) as cell, code.loop(heads) as head:
                rows = _fetch_ahead(isa, keys, cell, first_head + head, self.key_size)
                code.call(
                    score, rows, records + head * each * tile.token_bytes, each, scores_of(cell, head * each)
                )
            with code.loop(count) as query:
                token, head = locate(query)
                sink = (sinks.data + head * 4).load(F32) * LOG2_E if self.sinks else code.value(-1e30, F32)
                row = _Row(scores_of(start, query), count * 4, mask.data + token * mask.stride(1), start, end)
                (totals + query * 4).store(self._weigh(isa, row, sink))
            with code.loop(end, start, isa.rows) as cell, code.loop(heads) as head:
                rows = _fetch_ahead(isa, values, cell, first_head + head, self.value_size)
                own = blended + head * each * (4 * self.value_size)
                code.call(blend, rows, values.stride(1), scores_of(cell, head * each), each, own)
            with code.loop(count) as query:
                token, head = locate(query)
                result = (blended + query * (4 * self.value_size)).load(vector(F32, self.value_size))
                total = (totals + query * 4).load(F32)
                inverse = (total > 0.0).choose(total.like(1.0) / total, 0.0)
                node.row(head, token).store(result * inverse.splat(self.value_size))

    def _weigh(self, isa: InstructionSet, row: "_Row", sink: Value) -> Value:
        """Turn a query's scores into unnormalised softmax weights, and return their total."""
        code, floats = sink.code, vector(F32, isa.rows)
        highest = Variable(sink.splat(isa.rows))
        with code.loop(row.end, row.start, isa.rows) as cell:
            score = row.at(cell).load(floats) * self.scale
            if self.soft_cap:
                growth = _exp2((score * (2 * LOG2_E / self.soft_cap)).min(60.0))
                score = (growth - 1.0) / (growth + 1.0) * self.soft_cap
            bias = (row.mask + cell * 2).load(vector(F16, isa.rows)).to(F32)
            score = (bias > -math.inf).choose((score + bias) * LOG2_E, -math.inf)
            row.at(cell).store(score)
            highest.set(score.max(highest.get()))
        peak = highest.get().reduce("fmax")
        total = Variable(code.value(0, vector(I64, isa.rows)))
        with code.loop(row.end, row.start, isa.rows) as cell:
            weight = _exp2(row.at(cell).load(floats) - peak.splat(isa.rows))
            row.at(cell).store(weight)
            total.set(total.get() + (weight * UNIT).to(I32).to(I64))
        result = total.get().reduce("add").to(F32) / UNIT
        return result + _exp2(sink - peak) if self.sinks else result

    def _emit_blend(self, module: Any, isa: InstructionSet) -> Any:
        """`blend(values, stride, weights, queries, blended)` adds a tile of cells to each result."""
        code = Code(module, "blend", [POINTER, I64, POINTER, I64, POINTER])
        values, stride, weights, queries, blended = code.arguments
        code.assume(queries > 0)
        columns, at_once = range(0, self.value_size, isa.lanes), 2 * isa.panels
        with code.loop(isa.rows, step=4) as cell:
            rows = [values + (cell + step) * stride for step in range(4)]
            for first in range(0, len(columns), at_once):
                held = {
                    column: [(row + 2 * column).load(vector(F16, isa.lanes)).to(F32) for row in rows]
                    for column in columns[first : first + at_once]
                }
                with code.loop(queries) as query:
                    shares = [
                        as_float(word) for word in isa.spread(weights + (query * isa.rows + cell) * 4, 4)
                    ]
                    for column, cells in held.items():
                        place = blended + query * (4 * self.value_size) + 4 * column
                        result = place.load(vector(F32, isa.lanes))
                        for share, value in zip(shares, cells):
                            result = share.fma(value, result)
                        place.store(result)
        return code.finish()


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


def _visible_cells(
    isa: InstructionSet, mask: TensorValue, first: Value, tokens: Value
) -> tuple[Value, Value]:
    """The range of whole tiles outside which these tokens see nothing."""
    code = first.code
    start, end = Variable(mask.size(0)), Variable(code.value(0))
    with code.loop(first + tokens, first) as token, code.loop(mask.size(0), step=isa.rows) as cell:
        biases = (mask.data + token * mask.stride(1) + cell * 2).load(vector(I16, isa.rows))
        with code.when(biases.differs(MASKED).reduce("or")):
            start.set(start.get().min(cell))
            end.set(end.get().max(cell + isa.rows))
    return start.get(), end.get()


def _fetch_ahead(isa: InstructionSet, cache: TensorValue, cell: Value, head: Value, size: int) -> Value:
    """The address of a head's cell. Cells lie too far apart for the CPU to fetch the next ones unasked."""
    rows = cache.row(cell, head)
    with cell.code.loop(2 * isa.rows, isa.rows) as ahead:
        for line in range(0, 2 * size, CACHE_LINE):
            cell.code.prefetch(rows + ahead * cache.stride(1) + line)
    return rows


def _exp2(power: Value) -> Value:
    """Two to a power of at most 60, and exactly zero far below one, where denormals would be slow."""
    bounded = power.max(-61.0)
    whole = bounded.rounded()
    result = power.like(0.0)
    for order in range(6, -1, -1):
        result = result.fma(bounded - whole, math.log(2) ** order / math.factorial(order))
    exponent = whole.to(I32) << 23
    return (power < -60.0).choose(power.like(0.0), (result.view(exponent.type) + exponent).view(power.type))
