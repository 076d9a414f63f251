"""The callback through which llama.cpp shows us each node, and where ours become custom ops.

Python decides which kernel serves a node. It is far too slow to ask for each of a thousand nodes in every
pass, so generated code remembers its answers under a hash of everything that they depend on.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .attention import Attention
from .code import BOOL, I8, I32, I64, POINTER, Code, Records, Value, Variable
from .compiler import entry_address
from .ggml import ALL_THREADS, CustomOp, Ops, Tensor
from .isa import InstructionSet
from .matmul import Matmul
from .schedule import Schedule
from .workspace import Workspace

Kernel = Matmul | Attention
_ANSWERS = 4096
_Ask = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)


class _Answer(ctypes.Structure):
    _fields_ = [("node_hash", ctypes.c_uint64), ("kernel", ctypes.c_uint64)]  # its address, or zero


class _State(ctypes.Structure):
    _fields_ = [
        ("ask", _Ask),
        ("workspace", ctypes.c_void_p),
        ("answers", _Answer * _ANSWERS),
    ]


@dataclass(frozen=True)
class _Retagger:
    ops: Ops

    def emit(self, module: Any, isa: InstructionSet) -> None:
        code = Code(module, "entry", [POINTER, BOOL, POINTER], I8)
        node, _, state = code.arguments
        op = node.field(Tensor.op).load(I32)
        is_matmul = op.equals(self.ops.matmul) | op.equals(self.ops.expert_matmul)
        with code.when(is_matmul | op.equals(self.ops.attention)):
            key = _hash_node(code, node)
            answer = Records(state.field(_State.answers), _Answer)[key % _ANSWERS]
            with code.when(answer.field(_Answer.node_hash).load(I64).differs(key)):
                answer.field(_Answer.kernel).store(
                    code.call_pointer(state.field(_State.ask).load(I64), I64, node)
                )
                answer.field(_Answer.node_hash).store(key)
            kernel, params = answer.field(_Answer.kernel).load(I64), node.field(Tensor.op_params)
            with code.when(kernel.differs(0)):
                node.field(Tensor.op).store(op.like(self.ops.custom))
                params.field(CustomOp.function).store(kernel)
                params.field(CustomOp.threads).store(op.like(ALL_THREADS))
                params.field(CustomOp.workspace).store(state.field(_State.workspace).load(I64))
        code.finish(code.value(0, I8))  # "we do not need this node's data": the graph runs in one piece


def _hash_node(code: Code, node: Value) -> Value:
    """Mix the type, buffer, shape, strides, op and parameters of a node and of each of its sources."""
    state = Variable(code.value(1))

    def mix(tensor: Value, end: int) -> None:
        with code.loop(end, step=8) as offset:
            mixed = (state.get() ^ (tensor + offset).load(I64)) * 0x2545F4914F6CDD1D
            state.set(mixed ^ mixed.shift_in_zeros(29))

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
    ) -> None:
        self.isa, self._schedule, self.ops, self._is_weight = isa, schedule, ops, is_weight
        self.declined = False  # whether a matmul or attention was left to llama.cpp
        self.error: Exception | None = None  # raised inside the callback, where it could not propagate
        self._workspace = Workspace(threads)
        self._state = _State(_Ask(self._answer), self._workspace.address)
        self.callback = entry_address(_Retagger(ops), isa)
        self.user_data = ctypes.addressof(self._state)

    def kernel_for(self, node: Tensor) -> Kernel | None:
        if node.op == self.ops.attention:
            return Attention.serving(node)
        if node.op in (self.ops.matmul, self.ops.expert_matmul) and self._reads_weights(node):
            return Matmul.serving(node, node.op == self.ops.expert_matmul, self._schedule)
        return None

    def run_alone(self, kernel: Kernel, node: Tensor) -> None:
        """Compute a node on the calling thread, outside any graph."""
        _Run(self._prepare(kernel, node))(ctypes.addressof(node), 0, 1, self._workspace.address)

    def _reads_weights(self, node: Tensor) -> bool:
        # Other left operands change length with the context, and each length would be compiled anew.
        return self._is_weight(Tensor.from_address(node.src[0]))

    def _prepare(self, kernel: Kernel, node: Tensor) -> int:
        self._workspace.reserve(kernel.scratch(self.isa, node))
        return entry_address(kernel, self.isa)

    def _answer(self, address: int) -> int | None:
        node = Tensor.from_address(address)
        if not all(node.ne):  # a chunk of a prompt asks for no logits
            return None
        try:
            if kernel := self.kernel_for(node):
                return self._prepare(kernel, node)
        except Exception as error:
            self.error = error
        self.declined = True
        return None
