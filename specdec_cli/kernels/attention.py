"""Attention with grouped queries, any mask, soft caps and sinks.

A query's result depends on the cells that it sees, but not on their order or on what lies between them.
Each score stands alone, and both the weights and the weighted values are added up as integers.

    queries [slice][head][token][key_size]    keys   [key head][cell][key_size]
    mask    [slice][1][token][column]         values [key head][cell][value_size]
    result  [slice][token][head][value_size]

A query is one token's vector for one head. `attention_tasks.py` divides the queries among the threads, and
`attention_spans.py` does the multiplying.
"""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .arithmetic import LOG2_E, exp2
from .attention_spans import Spans, cell_row
from .attention_tasks import TASK_QUERIES, tasks
from .cells import CELL_FORMATS
from .code import F16, F32, I32, I64, Records, Value, Variable, vector
from .ggml import F16_TYPE, F32_TYPE, I32_TYPE, Tensor
from .isa import InstructionSet
from .team import Team
from .visibility import CELLS, SPAN, TokenGroup, Visibility, shared_bytes
from .workspace import Scratch

_UNIT = float(1 << 30)  # Weights are totalled as integers, in which this stands for one.
# The level of a query's average weight on a typical cell. A higher one is more precise, but more weights then
# outgrow 16 bits. A query that sees few cells gets the levels of one that sees `_FEWEST_CELLS`.
_AVERAGE_LEVEL = 512.0
_FEWEST_CELLS = 32
_SMALLEST_SCALE = 2.0**-24


class _Scores(NamedTuple):
    """One query's scores, which turn into weights in place."""

    scores: Value
    biases: Value
    cells: Value  # how many
    scale: Value  # of the query's levels


class _Range(NamedTuple):
    """The scores of the cells that a query sees."""

    lowest: Value
    highest: Value
    cells: Value  # how many


@dataclass(frozen=True)
class Attention:
    key_size: int
    value_size: int
    sharing: int  # query heads for each key head
    scale: float
    soft_cap: float
    sinks: bool
    listed: bool  # whether a tensor of cell ids says what the mask's columns stand for
    cell_type: int  # ggml's number for the format of the keys and values

    @staticmethod
    def serving(node: Tensor) -> Attention | None:
        """The kernel for this node, or None if any of it is not understood. Its width plays no part."""
        queries, keys, values, mask, sinks, cell_ids, *others = node.sources()
        if not (queries and keys and values and mask) or any(others) or keys.type not in CELL_FORMATS:
            return None
        cells = CELL_FORMATS[keys.type]
        scale, alibi, soft_cap = node.float_params()[:3]
        understood = (
            queries.has_rows_of(F32_TYPE)
            and node.type == F32_TYPE
            and mask.has_rows_of(F16_TYPE)
            and values.type == keys.type
            and max(keys.nb[0], values.nb[0]) <= cells.format.block_bytes
            and keys.ne[3] == values.ne[3] == mask.ne[2] == 1
            and (mask.ne[1], mask.ne[3]) == (queries.ne[1], queries.ne[3])
            and (mask.ne[3] == 1 or mask.nb[3] == mask.ne[1] * mask.nb[1])
            and (not cell_ids or cell_ids.has_rows_of(I32_TYPE))
            and keys.ne[0] % cells.run == 0
            and values.ne[0] % cells.run == 0
            and mask.ne[0] % CELLS == 0
            and queries.ne[2] % keys.ne[2] == 0
            and keys.ne[2] == values.ne[2]
            and not alibi
            and not any(node.op_params[4:])  # the fourth only asks for 32-bit sums
        )
        if not understood:
            return None
        sharing = queries.ne[2] // keys.ne[2]
        sizes = (keys.ne[0], values.ne[0])
        return Attention(*sizes, sharing, scale, soft_cap, bool(sinks), bool(cell_ids), keys.type)

    def scratch(self, isa: InstructionSet, node: Tensor) -> Scratch:
        mask = node.source(3)
        return self.scratch_for(tokens=mask.ne[1] * mask.ne[3], columns=mask.ne[0])

    def scratch_for(self, tokens: int, columns: int) -> Scratch:
        """The scratch that a mask of [token][column] needs. `emit` shows how it is laid out."""
        query_bytes = 2 * self.key_size + 8 * self.value_size + 3 * 4 + 4 * (columns + 2 * SPAN)
        table_bytes = (tokens + 1) * ctypes.sizeof(TokenGroup)
        per_thread = self._span_bytes + TASK_QUERIES * query_bytes + table_bytes
        return Scratch(shared_bytes(tokens, columns), per_thread)

    def emit(self, module: Any, isa: InstructionSet) -> None:
        spans = Spans(isa, CELL_FORMATS[self.cell_type], self.key_size, self.value_size)
        score = spans.emit_score(module)
        blend = spans.emit_blend(module)
        team = Team(module)
        code = team.code
        node = team.node
        queries, keys, values, mask, sinks, cell_ids = (node.source(index) for index in range(6))
        visibility = Visibility(team, mask, cell_ids if self.listed else None)
        inputs = team.private + self._span_bytes  # [query][key_size], levels
        sums = inputs + 2 * TASK_QUERIES * self.key_size  # [query][value_size], 64-bit integers
        # These three have a float for each query.
        query_scales = sums + 8 * TASK_QUERIES * self.value_size
        gains = query_scales + 4 * TASK_QUERIES
        sum_scales = gains + 4 * TASK_QUERIES
        scores = sum_scales + 4 * TASK_QUERIES  # [query][cell], floats
        groups = Records(scores + (mask.size(0) + 2 * SPAN) * (4 * TASK_QUERIES), TokenGroup)

        with tasks(team, visibility, groups, keys.size(2), self.sharing) as task:
            cells = visibility.cells(task.group)
            cell_count = visibility.cell_count(task.group)
            # The bytes from one query's scores to the next's are an odd number of cache lines, which spreads
            # them over the CPU cache's sets.
            pitch = (cell_count + CELLS) * 4

            def inputs_of(query: Value) -> Value:
                return inputs + query * (2 * self.key_size)

            def scores_of(index: Value, query: Value) -> Value:
                return scores + query * pitch + index * 4

            def sums_of(query: Value) -> Value:
                return sums + query * (8 * self.value_size)

            # Gather the task's queries side by side.
            with code.loop(task.size) as query:
                token, head = task.locate(query)
                source = queries.row(token % queries.size(1), head)
                source += token // queries.size(1) * queries.stride(3)
                (query_scales + query * 4).store(spans.store_query(source, inputs_of(query)))

            # Score them against the keys, a span of cells at a time.
            with code.loop(cell_count, step=SPAN) as index, code.loop(task.heads) as head:
                first = head * task.head_queries
                rows = keys.row(code.value(0), task.first_head + head)
                span = (rows, keys.stride(1), cells + index * 4, head, task.heads, team.private)
                code.call(score, *span, inputs_of(first), task.head_queries, scores_of(index, first), pitch)

            # Turn the scores into weights.
            with code.loop(task.size) as query:
                token, head = task.locate(query)
                rows = values.row(code.value(0), head // self.sharing)
                sink = (sinks.data + head * 4).load(F32) * LOG2_E if self.sinks else code.value(-1e30, F32)
                query_scale = (query_scales + query * 4).load(F32)
                row = _Scores(scores + query * pitch, visibility.biases(token), cell_count, query_scale)
                gain, total = self._weigh(
                    row, sink, lambda index: spans.value_scale(cell_row(rows, values.stride(1), cells, index))
                )
                (gains + query * 4).store(gain)
                (sum_scales + query * 4).store((gain > 0.0).choose(gain.like(1.0) / (gain * total), 0.0))
                sums_of(query).store(code.zeros(I64, self.value_size))

            # Add up the weighted values.
            with code.loop(cell_count, step=SPAN) as index, code.loop(task.heads) as head:
                first = head * task.head_queries
                rows = values.row(code.value(0), task.first_head + head)
                span = (rows, values.stride(1), cells + index * 4, head, task.heads, team.private)
                weights = (scores_of(index, first), pitch, gains + first * 4)
                code.call(blend, *span, *weights, task.head_queries, sums_of(first))

            with code.loop(task.size) as query, code.loop(self.value_size, step=CELLS) as column:
                token, head = task.locate(query)
                blended = (sums_of(query) + column * 8).load(vector(I64, CELLS)).to(F32)
                sum_scale = (sum_scales + query * 4).load(F32)
                (node.row(head, token) + column * 4).store(blended * sum_scale.splat(CELLS))

    @property
    def _span_bytes(self) -> int:
        return Spans.scratch_bytes(self.key_size, self.value_size, TASK_QUERIES)

    def _weigh(self, row: _Scores, sink: Value, value_scale: Callable[[Value], Value]) -> tuple[Value, Value]:
        """Turn a query's scores into softmax weights, and return their gain and their total.

        The gain needs the scale of a typical cell's values, and reading all the cells for that would be slow.
        So it takes the larger of two that no order can change: the cells of the highest and the lowest score.
        """
        code = sink.code
        seen = self._finish_scores(row)
        peak = seen.highest.max(sink)
        typical_scale = Variable(sink.like(_SMALLEST_SCALE))
        integer_total = Variable(code.zeros(I64, CELLS))
        with code.loop(row.cells, step=CELLS) as first:
            place = row.scores + first * 4
            score = place.load(vector(F32, CELLS))
            weight = exp2(score - peak.splat(CELLS))
            place.store(weight)
            integer_total.set(integer_total.get() + (weight * _UNIT).to(I32).to(I64))
            is_extreme = score.equals(seen.highest.splat(CELLS)) | score.equals(seen.lowest.splat(CELLS))
            with code.true_lanes(is_extreme) as lane:
                typical_scale.set(value_scale(first + lane).max(typical_scale.get()))
        total = integer_total.get().reduce("add").to(F32) / _UNIT
        levels = seen.cells.max(_FEWEST_CELLS).to(F32) * _AVERAGE_LEVEL
        gain = (total > 0.0).choose(levels / (total * typical_scale.get()), 0.0)
        return gain, total + exp2(sink - peak) if self.sinks else total

    def _finish_scores(self, row: _Scores) -> _Range:
        """Apply the scales, the soft cap and the mask, and make each score a power of two's exponent."""
        code = row.scale.code
        floats = vector(F32, CELLS)
        lowest = Variable(code.value(1e30, floats))
        highest = Variable(code.value(-1e30, floats))
        count = Variable(code.zeros(I32, CELLS))
        scale = (row.scale * self.scale).splat(CELLS)
        with code.loop(row.cells, step=CELLS) as first:
            place = row.scores + first * 4
            score = place.load(floats) * scale
            if self.soft_cap:  # soft_cap * tanh(score / soft_cap)
                growth = exp2((score * (2 * LOG2_E / self.soft_cap)).min(60.0))
                score = (growth - 1.0) / (growth + 1.0) * self.soft_cap
            bias = (row.biases + first * 2).load(vector(F16, CELLS)).to(F32)
            is_seen = bias > -math.inf
            score = is_seen.choose((score + bias) * LOG2_E, -math.inf)
            place.store(score)
            lowest.set(is_seen.choose(score.min(lowest.get()), lowest.get()))
            highest.set(score.max(highest.get()))
            count.set(count.get() + is_seen.to(I32))
        return _Range(lowest.get().reduce("fmin"), highest.get().reduce("fmax"), count.get().reduce("add"))
