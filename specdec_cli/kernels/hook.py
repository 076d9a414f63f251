"""The callback through which llama.cpp shows us each node, and where ours become custom ops.

Python decides which kernel serves a node. It is far too slow to ask for each of a thousand nodes in every
pass, so generated code remembers its answers under a hash of everything that they depend on.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .attention import Attention
from .code import BOOL, I8, I32, I64, POINTER, Code, Records, Value, Variable
from .compiler import entry_address
from .editing import EDITED_SOURCES, NO_OP, SAME_OP, Edit, Editing, Editor, NodeCallback
from .ggml import ALL_THREADS, Copy, CustomOp, Ops, Tensor
from .isa import InstructionSet
from .matmul import Matmul
from .repack import Repacker
from .schedule import Schedule
from .workspace import Workspace

type Kernel = Matmul | Attention

_REMEMBERED_ANSWERS = 1 << 15  # Two keys that share a place would both be asked about in every pass.
_MOST_OPS = 256
_HADAMARD_HINT = 1  # ggml's GGML_HINT_SRC0_IS_HADAMARD
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)


class _Answer(ctypes.Structure):
    _fields_ = [("key", ctypes.c_uint64), ("address", ctypes.c_uint64)]  # An address of zero means none.


class _Question(ctypes.Structure):
    _fields_ = [("ask", NodeCallback), ("answers", _Answer * _REMEMBERED_ANSWERS)]


class _State(ctypes.Structure):
    _fields_ = [
        ("workspace", ctypes.c_void_p),
        ("kernel", _Question),  # Which kernel serves this matmul or attention?
        ("copy", _Question),  # Where will the repacked copy of these weights be announced?
        ("edit", _Question),  # How is this node to be edited?
        ("edited_ops", ctypes.c_int8 * _MOST_OPS),  # For each op, whether any editor wants to see it.
        ("ends_at_attention", ctypes.c_int8),  # See `Hook.ending_at_attention`.
        ("has_ended", ctypes.c_int8),
    ]


@dataclass(frozen=True)
class _Callback:
    ops: Ops

    def emit(self, module: Any, isa: InstructionSet) -> None:
        code = Code(module, "entry", [POINTER, BOOL, POINTER], I8)
        node, _, state = code.arguments
        self._skip_if_ended(code, node, state)
        self._apply_edit(code, node, state)
        self._choose_kernel(code, node, state)
        self._switch_to_copy(code, node, state)
        # Returning zero says that we need no node's data, so the graph runs in one piece.
        code.finish(code.value(0, I8))

    def _skip_if_ended(self, code: Code, node: Value, state: Value) -> None:
        has_ended = state.field(_State.has_ended)
        with code.when(node.field(Tensor.op).load(I32).equals(self.ops.attention)):
            has_ended.store(state.field(_State.ends_at_attention).load(I8))
        with code.when(has_ended.load(I8).differs(0)):
            node.field(Tensor.op).store(code.value(NO_OP, I32))

    def _apply_edit(self, code: Code, node: Value, state: Value) -> None:
        op = node.field(Tensor.op).load(I32).to(I64)
        with code.when((state.field(_State.edited_ops) + op).load(I8).differs(0)):
            answer = _answer(state.field(_State.edit), node, _hash_names(code, node))
            with code.when(answer.load(I64).differs(0)):
                edit = answer.load(POINTER)
                with code.loop(8 * EDITED_SOURCES, step=8) as offset:
                    source = (edit.field(Edit.sources) + offset).load(I64)
                    with code.when(source.differs(0)):
                        (node.field(Tensor.src) + offset).store(source)
                new_op = edit.field(Edit.op).load(I32)
                with code.when(new_op.differs(SAME_OP)):
                    node.field(Tensor.op).store(new_op)
                with code.when(new_op.equals(self.ops.custom)):
                    self._make_custom(node, state, edit.field(Edit.function).load(I64), code.value(0))
                    node.field(Tensor.op_params).field(CustomOp.argument).store(
                        edit.field(Edit.argument).load(I64)
                    )

    def _choose_kernel(self, code: Code, node: Value, state: Value) -> None:
        op = node.field(Tensor.op).load(I32)
        is_matmul = op.equals(self.ops.matmul) | op.equals(self.ops.expert_matmul)
        with code.when(is_matmul | op.equals(self.ops.attention)):
            kernel = _answer(state.field(_State.kernel), node, _hash_shapes(code, node)).load(I64)
            with code.when(kernel.differs(0)):
                copy = Variable(code.value(0))
                with code.when(is_matmul):
                    weights = _mixed(code.value(0), node.field(Tensor.src).load(I64))
                    copy.set(_answer(state.field(_State.copy), node, weights).load(I64))
                self._make_custom(node, state, kernel, copy.get())

    def _switch_to_copy(self, code: Code, node: Value, state: Value) -> None:
        """A graph may serve many passes, between which a copy of its weights can become ready."""
        params = node.field(Tensor.op_params)
        is_custom = node.field(Tensor.op).load(I32).equals(self.ops.custom)
        is_ours = params.field(CustomOp.workspace).load(I64).equals(state.field(_State.workspace).load(I64))
        with code.when(is_custom & is_ours & params.field(CustomOp.copy).load(I64).differs(0)):
            kernel = code.load_shared(params.field(CustomOp.copy).load(POINTER).field(Copy.kernel))
            with code.when(kernel.differs(0)):
                params.field(CustomOp.function).store(kernel)

    def _make_custom(self, node: Value, state: Value, function: Value, copy: Value) -> None:
        params = node.field(Tensor.op_params)
        node.field(Tensor.op).store(node.code.value(self.ops.custom, I32))
        params.field(CustomOp.function).store(function)
        params.field(CustomOp.threads).store(node.code.value(ALL_THREADS, I32))
        params.field(CustomOp.workspace).store(state.field(_State.workspace).load(I64))
        params.field(CustomOp.copy).store(copy)


def _answer(question: Value, node: Value, key: Value) -> Value:
    """Return where Python's answer for this key is. Python is asked about the node if none is remembered."""
    answer = Records(question.field(_Question.answers), _Answer)[key % _REMEMBERED_ANSWERS]
    with key.code.when(answer.field(_Answer.key).load(I64).differs(key)):
        ask = question.field(_Question.ask).load(I64)
        answer.field(_Answer.address).store(key.code.call_pointer(ask, I64, node))
        answer.field(_Answer.key).store(key)
    return answer.field(_Answer.address)


def _mixed(state: Value, word: Value) -> Value:
    """One step of a hash. From one state, no two words give the same result."""
    mixed = (state ^ word) * 0x2545F4914F6CDD1D
    return mixed ^ mixed.shift_in_zeros(29)


def _hash_shapes(code: Code, node: Value) -> Value:
    """Mix the type, buffer, shape and strides of a node and its sources, and the node's op and parameters."""
    return _hash(code, node, code.value(1), range(Tensor.src.offset), range(Tensor.op.offset))


def _hash_names(code: Code, node: Value) -> Value:
    """Mix the op of a node with its name, and with the names and view offsets of its sources."""
    name = range(Tensor.name.offset, Tensor.name.offset + Tensor.name.size)
    view_offset = range(Tensor.view_offs.offset, Tensor.data.offset)
    return _hash(code, node, node.field(Tensor.op).load(I32).to(I64), name, name, view_offset)


def _hash(code: Code, node: Value, seed: Value, node_bytes: range, *source_bytes: range) -> Value:
    state = Variable(seed)

    def mix(tensor: Value, span: range) -> None:
        with code.loop(span.stop, span.start, 8) as offset:
            state.set(_mixed(state.get(), (tensor + offset).load(I64)))

    mix(node, node_bytes)
    with code.loop(Tensor.view_src.offset, Tensor.src.offset, 8) as offset:
        state.set(state.get() + offset)
        with code.when((node + offset).load(I64).differs(0)):
            for span in source_bytes:
                mix((node + offset).load(POINTER), span)
    return state.get()


class Ggml(Protocol):
    """What the hook has to ask the ggml library."""

    @property
    def ops(self) -> Ops: ...

    def op_named(self, name: str) -> int: ...

    def is_weight(self, tensor: Tensor) -> bool: ...

    def is_mapped(self, tensor: Tensor) -> bool:
        """Whether its data is the model's file. Only then can its memory be given back once it has a copy."""


class Hook:
    """Pass `callback` and `user_data` to one context as its `cb_eval`, and keep this object alive."""

    def __init__(
        self,
        isa: InstructionSet,
        schedule: Schedule,
        ggml: Ggml,
        threads: int,
        repacker: Repacker | None,
        editors: Sequence[Editor] = (),
    ) -> None:
        self.isa = isa
        self.ops = ggml.ops
        self.declined = False  # whether a matmul or attention was left to llama.cpp
        self._schedule = schedule
        self._ggml = ggml
        self._repacker = repacker
        self._editors = editors
        self._edits: dict[bytes, Edit] = {}  # Generated code points to these. Equal ones are kept once.
        self._workspace = Workspace(threads)
        self.editing = Editing(isa, self.ops, self._workspace)

        self._state = _State(self._workspace.address)
        self._state.kernel.ask = self.editing.callback(self._kernel_address)
        self._state.copy.ask = self.editing.callback(self._copy_address)
        self._state.edit.ask = self.editing.callback(self._edit_address)
        self._op_names = {ggml.op_named(name): name for editor in editors for name in editor.ops}
        for op in self._op_names:
            self._state.edited_ops[op] = 1
        self.callback = entry_address(_Callback(self.ops), isa)
        self.user_data = ctypes.addressof(self._state)

    def kernel_for(self, node: Tensor) -> Kernel | None:
        if node.op == self.ops.attention:
            return Attention.serving(node)
        # A left operand that is no weight changes length with the context, and each would be compiled anew.
        if node.op in (self.ops.matmul, self.ops.expert_matmul) and self._ggml.is_weight(node.source(0)):
            return Matmul.serving(node, node.op == self.ops.expert_matmul, self._schedule)
        return None

    def take_error(self) -> Exception | None:
        """What went wrong in the last pass, if anything. The next pass then decides about each node anew."""
        error = self.editing.error
        self.editing.error = None
        if error:
            for question in (self._state.kernel, self._state.copy, self._state.edit):
                ctypes.memset(question.answers, 0, ctypes.sizeof(question.answers))
        return error

    @contextlib.contextmanager
    def ending_at_attention(self) -> Iterator[None]:
        """Compute nothing from the first attention on. By then that layer has stored its keys and values.

        llama.cpp may use the graph again, so all passes without logits must run like this, or none.
        """
        self._state.ends_at_attention = 1
        try:
            yield
        finally:
            self._state.ends_at_attention = 0
            self._state.has_ended = 0

    def take_expert_bytes(self) -> int:
        """How many bytes of experts have been read since the last call."""
        count: int = self._workspace.layout.expert_bytes
        self._workspace.layout.expert_bytes = 0
        return count

    def take_attention_seconds(self) -> float:
        """How long attention has taken since the last call."""
        nanoseconds: int = self._workspace.layout.attention_nanoseconds
        self._workspace.layout.attention_nanoseconds = 0
        return nanoseconds / 1e9

    def run_alone(self, kernel: Kernel, node: Tensor) -> None:
        """Compute a node on the calling thread, outside any graph."""
        _Run(self._prepare(kernel, node))(ctypes.addressof(node), 0, 1, self._workspace.address)

    def _prepare(self, kernel: Kernel, node: Tensor) -> int:
        self._workspace.reserve(kernel.scratch(self.isa, node))
        return entry_address(kernel, self.isa)

    def _kernel_address(self, node: Tensor) -> int | None:
        if not all(node.ne):  # A chunk of a prompt asks for no logits, so its last nodes are empty.
            return None
        if kernel := self.kernel_for(node):
            return self._prepare(kernel, node)
        # llama.cpp rotates a quantised cache's rows one by one, so the width plays no part in that.
        self.declined |= node.op != self.ops.matmul or node.op_params[1] != _HADAMARD_HINT
        return None

    def _copy_address(self, node: Tensor) -> int | None:
        weights = node.source(0)
        # A view belongs to one graph, and the next may put another at its address.
        if not self._repacker or weights.view_src or not self._ggml.is_mapped(weights):
            return None
        kernel = self.kernel_for(node)
        copy = self._repacker.enrol(weights, kernel) if isinstance(kernel, Matmul) else None
        return ctypes.addressof(copy) if copy else None

    def _edit_address(self, node: Tensor) -> int | None:
        op = self._op_names[node.op]
        for editor in self._editors:
            if op in editor.ops and (edit := editor.edit(op, node, self.editing)):
                return ctypes.addressof(self._edits.setdefault(bytes(edit), edit))
        return None
