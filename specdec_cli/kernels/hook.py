"""The callback through which llama.cpp shows us each node, and where ours become custom ops.

Python decides which kernel serves a node. It is far too slow to ask for each of a thousand nodes in every
pass, so generated code remembers its answers under a hash of everything that they depend on.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .attention import Attention
from .code import BOOL, I8, I32, I64, POINTER, Code, Records, Value, Variable
from .compiler import entry_address
from .ggml import ALL_THREADS, Copy, CustomOp, Ops, Tensor
from .isa import InstructionSet
from .matmul import Matmul
from .repack import Repacker
from .schedule import Schedule
from .workspace import Workspace

Kernel = Matmul | Attention
_ANSWERS = 4096
_Ask = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)


class _Answer(ctypes.Structure):
    _fields_ = [("key", ctypes.c_uint64), ("address", ctypes.c_uint64)]  # zero for none


class _Question(ctypes.Structure):
    _fields_ = [("ask", _Ask), ("answers", _Answer * _ANSWERS)]


class _State(ctypes.Structure):
    _fields_ = [("workspace", ctypes.c_void_p), ("kernel", _Question), ("copy", _Question)]


@dataclass(frozen=True)
class _Retagger:
    ops: Ops

    def emit(self, module: Any, isa: InstructionSet) -> None:
        code = Code(module, "entry", [POINTER, BOOL, POINTER], I8)
        node, _, state = code.arguments
        op, params = node.field(Tensor.op), node.field(Tensor.op_params)
        workspace, was = state.field(_State.workspace).load(I64), op.load(I32)
        is_matmul = was.equals(self.ops.matmul) | was.equals(self.ops.expert_matmul)
        with code.when(is_matmul | was.equals(self.ops.attention)):
            kernel = _answer(state.field(_State.kernel), node, _hash_node(code, node))
            with code.when(kernel.differs(0)):
                matrix = _mixed(code.value(0), node.field(Tensor.src).load(I64))
                copy = Variable(code.value(0))
                with code.when(is_matmul):
                    copy.set(_answer(state.field(_State.copy), node, matrix))
                op.store(was.like(self.ops.custom))
                params.field(CustomOp.function).store(kernel)
                params.field(CustomOp.threads).store(was.like(ALL_THREADS))
                params.field(CustomOp.workspace).store(workspace)
                params.field(CustomOp.copy).store(copy.get())
        # A graph may serve many passes, between which a copy of its weights can become ready.
        is_ours = op.load(I32).equals(self.ops.custom) & params.field(CustomOp.workspace).load(I64).equals(
            workspace
        )
        with code.when(is_ours & params.field(CustomOp.copy).load(I64).differs(0)):
            kernel = code.load_shared(params.field(CustomOp.copy).load(POINTER).field(Copy.kernel))
            with code.when(kernel.differs(0)):
                params.field(CustomOp.function).store(kernel)
        code.finish(code.value(0, I8))  # "we do not need this node's data": the graph runs in one piece


def _answer(question: Value, node: Value, key: Value) -> Value:
    """What Python last said for this key. It is asked about the node if that is not remembered."""
    answer = Records(question.field(_Question.answers), _Answer)[key % _ANSWERS]
    with key.code.when(answer.field(_Answer.key).load(I64).differs(key)):
        ask = question.field(_Question.ask).load(I64)
        answer.field(_Answer.address).store(key.code.call_pointer(ask, I64, node))
        answer.field(_Answer.key).store(key)
    return answer.field(_Answer.address).load(I64)


def _mixed(state: Value, word: Value) -> Value:
    """From one state, no two words give the same result."""
    mixed = (state ^ word) * 0x2545F4914F6CDD1D
    return mixed ^ mixed.shift_in_zeros(29)


def _hash_node(code: Code, node: Value) -> Value:
    """Mix the type, buffer, shape, strides, op and parameters of a node and of each of its sources."""
    state = Variable(code.value(1))

    def mix(tensor: Value, end: int) -> None:
        with code.loop(end, step=8) as offset:
            state.set(_mixed(state.get(), (tensor + offset).load(I64)))

    mix(node, Tensor.src.offset)
    with code.loop(Tensor.view_src.offset, Tensor.src.offset, 8) as offset:
        state.set(state.get() + offset)
        with code.when((node + offset).load(I64).differs(0)):
            mix((node + offset).load(POINTER), Tensor.op.offset)
    return state.get()


class Hook:
    """Pass `callback` and `user_data` to one context as its `cb_eval`, and keep this object alive."""

    def __init__(
        self,
        isa: InstructionSet,
        schedule: Schedule,
        ops: Ops,
        threads: int,
        is_weight: Callable[[Tensor], bool],
        is_mapped: Callable[[Tensor], bool],
        repacker: Repacker | None,
    ) -> None:
        self._is_mapped, self._repacker = is_mapped, repacker
        self.isa, self._schedule, self.ops, self._is_weight = isa, schedule, ops, is_weight
        self.declined = False  # whether a matmul or attention was left to llama.cpp
        self._error: Exception | None = None  # raised inside the callback, where it could not propagate
        self._workspace = Workspace(threads)
        questions = (_Question(_Ask(partial(self._answer, each))) for each in (self._entry, self._copy))
        self._state = _State(self._workspace.address, *questions)
        self.callback = entry_address(_Retagger(ops), isa)
        self.user_data = ctypes.addressof(self._state)

    def kernel_for(self, node: Tensor) -> Kernel | None:
        if node.op == self.ops.attention:
            return Attention.serving(node)
        if node.op in (self.ops.matmul, self.ops.expert_matmul) and self._reads_weights(node):
            return Matmul.serving(node, node.op == self.ops.expert_matmul, self._schedule)
        return None

    def take_error(self) -> Exception | None:
        """What went wrong in the last pass, if anything. The next pass then decides about each node anew."""
        error = self._error
        self._error = None
        if error:
            for question in (self._state.kernel, self._state.copy):
                ctypes.memset(question.answers, 0, ctypes.sizeof(question.answers))
        return error

    def run_alone(self, kernel: Kernel, node: Tensor) -> None:
        """Compute a node on the calling thread, outside any graph."""
        _Run(self._prepare(kernel, node))(ctypes.addressof(node), 0, 1, self._workspace.address)

    def _reads_weights(self, node: Tensor) -> bool:
        # Other left operands change length with the context, and each length would be compiled anew.
        return self._is_weight(Tensor.from_address(node.src[0]))

    def _prepare(self, kernel: Kernel, node: Tensor) -> int:
        self._workspace.reserve(kernel.scratch(self.isa, node))
        return entry_address(kernel, self.isa)

    def _answer(self, find: Callable[[Tensor], int | None], address: int) -> int | None:
        try:
            return find(Tensor.from_address(address))
        except Exception as error:
            self._error = error
            return None

    def _entry(self, node: Tensor) -> int | None:
        if not all(node.ne):  # a chunk of a prompt asks for no logits
            return None
        if kernel := self.kernel_for(node):
            return self._prepare(kernel, node)
        self.declined = True
        return None

    def _copy(self, node: Tensor) -> int | None:
        weights = Tensor.from_address(node.src[0])
        # A view belongs to one graph, and the next may put another at its address.
        if not self._repacker or weights.view_src or not self._is_mapped(weights):
            return None
        kernel = self.kernel_for(node)
        copy = self._repacker.enrol(weights, kernel) if isinstance(kernel, Matmul) else None
        return ctypes.addressof(copy) if copy else None
