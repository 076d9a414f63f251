"""Recurrent layers for trees of guesses and for many sequences at once, with no state stored for a guess.

A layer's state falls into independent strips that fit in a core's cache. A *walk* takes one sequence's rows
through one strip, and each of its *steps* reads a state and writes the next. Rows of text update the
sequence's stored state. Guesses write to scratch *levels* that last only for the walk, and leave a *record*
of their small inputs. If they are accepted, the next pass replays those records onto the stored state.

A row gets the same arithmetic whether it is text, a guess or a replay, so the logits never depend on that.
"""

import ctypes
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from .arithmetic import LOG2_E, exp2
from .code import F32, I64, POINTER, Code, Records, Value, Variable, vector
from .ggml import F32_TYPE, Tensor
from .isa import InstructionSet
from .team import Team
from .tensor import TensorValue
from .workspace import Scratch

LEVELS = 64  # A step's source or target is a scratch level if it is below this, and an address otherwise.
REPLAY = -1  # in place of a row
_CHANNEL_LANES = 16


class Step(ctypes.Structure):
    _fields_ = [
        ("row", ctypes.c_int64),  # of the batch, or REPLAY to take the inputs from the record
        ("record", ctypes.c_int64),  # its address, or 0 for a row of text
        ("source", ctypes.c_int64),
        ("target", ctypes.c_int64),
    ]


class Walks(ctypes.Structure):
    """What every recurrent layer does in the next pass."""

    _fields_ = [
        ("count", ctypes.c_int64),
        ("bounds", ctypes.c_void_p),  # 64-bit indices; walk n has the steps from bound n to bound n + 1
        ("steps", ctypes.c_void_p),
    ]


class Layer(ctypes.Structure):
    """A node's argument. A state or a record holds all layers, and this says where in it this one's is."""

    _fields_ = [
        ("walks", ctypes.c_void_p),
        ("state_offset", ctypes.c_int64),
        ("record_offset", ctypes.c_int64),
    ]


class Recurrence(ABC):
    """A task takes one walk through one part of the layer, such as a head, a strip at a time."""

    @property
    @abstractmethod
    def parts(self) -> int: ...

    @property
    @abstractmethod
    def part_state_bytes(self) -> int: ...

    @property
    @abstractmethod
    def part_record_bytes(self) -> int: ...

    def scratch(self, isa: InstructionSet) -> Scratch:
        """The levels, and after them room for the output of a replay, which nobody reads."""
        return Scratch(0, (LEVELS + 1) * self._strip_bytes(isa))

    def emit(self, module: Any, isa: InstructionSet) -> None:
        team = Team(module)
        code = team.code
        layer = team.node.argument
        walks = layer.field(Layer.walks).load(POINTER)
        steps = Records(walks.field(Walks.steps).load(POINTER), Step)
        strip_bytes = self._strip_bytes(isa)
        with team.tasks(walks.field(Walks.count).load(I64) * self.parts) as task:
            part = task % self.parts
            bound = walks.field(Walks.bounds).load(POINTER) + task // self.parts * 8
            state_offset = layer.field(Layer.state_offset).load(I64) + part * self.part_state_bytes
            record_offset = layer.field(Layer.record_offset).load(I64) + part * self.part_record_bytes
            with (
                code.loop(self.part_state_bytes // strip_bytes) as strip,
                code.loop((bound + 8).load(I64), start=bound.load(I64)) as index,
            ):
                step = steps[index]

                def state(field: Any) -> Value:
                    level = step.field(field).load(I64)
                    stored = step.field(field).load(POINTER) + state_offset + strip * strip_bytes
                    return (level < LEVELS).choose(team.private + level * strip_bytes, stored)

                row = step.field(Step.row).load(I64)
                operands = _Operands(
                    node=team.node,
                    part=part,
                    strip=strip,
                    row=row.max(0),
                    is_replay=row.equals(REPLAY),
                    is_guess=row.differs(REPLAY) & step.field(Step.record).load(I64).differs(0),
                    record=step.field(Step.record).load(POINTER) + record_offset,
                    source=state(Step.source),
                    target=state(Step.target),
                    discarded=team.private + LEVELS * strip_bytes,
                )
                self._step(code, isa, operands)

    @abstractmethod
    def _strip_bytes(self, isa: InstructionSet) -> int: ...

    @abstractmethod
    def _step(self, code: Code, isa: InstructionSet, operands: _Operands) -> None: ...


@dataclass
class _Operands:
    """What one step of one strip works on."""

    node: TensorValue
    part: Value
    strip: Value
    row: Value
    is_replay: Value
    is_guess: Value
    record: Value
    source: Value
    target: Value
    discarded: Value

    def recorded(self, address: Value, offset: int, size: int) -> Value:
        """Return the address of one of the step's inputs. A guess copies it to the record, for a replay."""
        code = address.code
        with code.when(self.is_guess & self.strip.equals(0)):
            code.copy(self.record + offset, address, code.value(size), math.gcd(size, 64))
        return self.is_replay.choose(self.record + offset, address)

    def output(self, address: Value) -> Value:
        return self.is_replay.choose(self.discarded, address)


@dataclass(frozen=True)
class DeltaNet(Recurrence):
    """The gated delta rule. Each head's state is a matrix S, with a row for each dimension of a key:

        S = decay * S
        S = S + outer(key, beta * (value - key @ S))
        output = query @ S / sqrt(size)

    Its columns are independent, so a strip is some of the columns of every row.
    """

    size: int  # of keys and values
    heads: int

    @staticmethod
    def serving(node: Tensor) -> DeltaNet | None:
        queries, keys, values, gates, betas, *_ = node.sources()
        if not (queries and keys and values and gates and betas):
            return None
        size, heads, _, sequences = values.ne
        understood = sequences == 1 and size % 16 == 0 and keys.ne[0] == size and gates.ne[0] == 1
        return DeltaNet(size, heads) if understood else None

    @property
    def parts(self) -> int:
        return self.heads

    @property
    def part_state_bytes(self) -> int:
        return 4 * self.size * self.size

    @property
    def part_record_bytes(self) -> int:
        return 8 * self.size + 64  # a key, a value, and a cache line for the gate and beta

    def _columns(self, isa: InstructionSet) -> int:
        return math.gcd(self.size, 4 * isa.lanes)

    def _strip_bytes(self, isa: InstructionSet) -> int:
        return 4 * self.size * self._columns(isa)

    def _step(self, code: Code, isa: InstructionSet, operands: _Operands) -> None:
        queries, keys, values, gates, betas = (operands.node.source(index) for index in range(5))
        head = operands.part
        row = operands.row
        vector_bytes = 4 * self.size
        query = queries.row(head % queries.size(1), row)
        key = operands.recorded(keys.row(head % keys.size(1), row), 0, vector_bytes)
        value = operands.recorded(values.row(head, row), vector_bytes, vector_bytes)
        gate = operands.recorded(gates.row(head, row), 2 * vector_bytes, 4).load(F32)
        beta = operands.recorded(betas.row(head, row), 2 * vector_bytes + 4, 4).load(F32)

        columns = self._columns(isa)
        floats = vector(F32, columns)
        first_column = operands.strip * (4 * columns)
        decay = exp2((gate * LOG2_E).min(60.0)).splat(columns)

        # Even and odd rows have sums of their own, so that one addition need not wait for the last.
        recalled = [Variable(code.zeros(F32, columns)) for _ in range(2)]
        with code.loop(self.size, step=2) as first:
            for index, total in zip((first, first + 1), recalled):
                state = (operands.source + index * (4 * columns)).load(floats)
                total.set(state.fma((key + index * 4).load(F32).splat(columns), total.get()))
        remembered = (recalled[0].get() + recalled[1].get()) * decay
        correction = ((value + first_column).load(floats) - remembered) * beta.splat(columns)

        output = Variable(code.zeros(F32, columns))
        with code.loop(self.size) as index:
            decayed = (operands.source + index * (4 * columns)).load(floats) * decay
            state = correction.fma((key + index * 4).load(F32).splat(columns), decayed)
            (operands.target + index * (4 * columns)).store(state)
            output.set(state.fma((query + index * 4).load(F32).splat(columns), output.get()))
        destination = operands.node.data + (row * self.heads + head) * vector_bytes + first_column
        operands.output(destination).store(output.get() * (1 / math.sqrt(self.size)))


@dataclass(frozen=True)
class _Window(Recurrence):
    """A layer whose output for each channel depends on its last few inputs, which are its state.

    The batch's rows must lie one after another, as `rows.CopyRows` leaves them.
    """

    length: int  # how many inputs it sees, the newest included
    channels: int

    @property
    def _part_channels(self) -> int:
        return math.gcd(self.channels, 512)

    @property
    def parts(self) -> int:
        return self.channels // self._part_channels

    @property
    def part_state_bytes(self) -> int:
        return (self.length - 1) * self.part_record_bytes

    @property
    def part_record_bytes(self) -> int:
        return 4 * self._part_channels

    def _strip_bytes(self, isa: InstructionSet) -> int:
        return self.part_state_bytes

    def _step(self, code: Code, isa: InstructionSet, operands: _Operands) -> None:
        part_bytes = self.part_record_bytes
        first_byte = operands.part * part_bytes
        place = operands.row * (4 * self.channels) + first_byte
        newest = operands.recorded(self._rows(operands.node) + place, 0, part_bytes)
        output = operands.output(operands.node.data + place)
        floats = vector(F32, _CHANNEL_LANES)
        with code.loop(part_bytes, step=4 * _CHANNEL_LANES) as offset:
            older = [operands.source + offset + age * part_bytes for age in range(self.length - 1)]
            window = [address.load(floats) for address in (*older, newest + offset)]
            (output + offset).store(self._output(operands.node, first_byte + offset, window))
            for age, inputs in enumerate(window[1:]):
                (operands.target + offset + age * part_bytes).store(inputs)

    @abstractmethod
    def _rows(self, node: TensorValue) -> Value:
        """The address of the batch's inputs."""

    @abstractmethod
    def _output(self, node: TensorValue, channel_byte: Value, window: list[Value]) -> Value:
        """The output of some channels, from their inputs with the oldest first."""


@dataclass(frozen=True)
class Convolution(_Window):
    """A short causal convolution of each channel."""

    @staticmethod
    def serving(node: Tensor) -> Convolution | None:
        inputs, weights, *others = node.sources()
        if not (inputs and weights) or any(others):
            return None
        taps, channels, _, _ = weights.ne
        understood = (
            (weights.type, weights.nb[1], inputs.ne[2]) == (F32_TYPE, 4 * taps, 1)
            and taps > 1
            and channels % _CHANNEL_LANES == 0
            and not any(node.op_params)
        )
        return Convolution(taps, channels) if understood else None

    def _rows(self, node: TensorValue) -> Value:
        return node.source(0).data

    def _output(self, node: TensorValue, channel_byte: Value, window: list[Value]) -> Value:
        taps = self.length
        weights = (node.source(1).data + channel_byte * taps).load(vector(F32, taps * _CHANNEL_LANES))
        total = window[0].like(0.0)
        for tap, inputs in enumerate(window):
            total = inputs.fma(weights.shuffle(range(tap, weights.lanes, taps)), total)
        return total


@dataclass(frozen=True)
class Delay(_Window):
    """Each channel's input of some tokens ago. Qwen4 builds a convolution with gaps from several of these."""

    tokens: int

    @staticmethod
    def serving(node: Tensor) -> Delay | None:
        """The node copies a view into the old and new inputs, which starts further in for a shorter delay."""
        view = node.source(0)
        channels = node.ne[0]
        tokens = view.owner.source(0).ne[0] - view.view_offs // 4
        understood = node.type == F32_TYPE and channels % _CHANNEL_LANES == 0 and tokens >= 0
        # A state is never empty, so even a delay of nothing keeps one input.
        return Delay(max(tokens, 1) + 1, channels, tokens) if understood else None

    def _rows(self, node: TensorValue) -> Value:
        return node.source(0).viewed.data

    def _output(self, node: TensorValue, channel_byte: Value, window: list[Value]) -> Value:
        return window[-1 - self.tokens]
