"""Edits to llama.cpp's graph: a node is switched off, reads other tensors, or runs a kernel of ours.

The hook applies them while llama.cpp shows it the nodes, before any is computed. An editor is asked once for
each combination of an op, the names of a node and its sources, and where a source that is a view starts. So
its answer must not depend on a shape that changes from pass to pass.
"""

import ctypes
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .code import I32, I64, POINTER, Code
from .compiler import Program, entry_address
from .ggml import Ops, Tensor
from .isa import InstructionSet
from .tensor import TensorValue
from .workspace import Scratch, Workspace

SAME_OP = -1
NO_OP = 0  # ggml skips such a node.
EDITED_SOURCES = 6
NodeCallback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


class Edit(ctypes.Structure):
    _fields_ = [
        ("op", ctypes.c_int),
        ("function", ctypes.c_void_p),  # of a custom op
        ("argument", ctypes.c_void_p),  # for that function
        ("sources", ctypes.c_void_p * EDITED_SOURCES),  # Null leaves a source as it is.
    ]

    @staticmethod
    def switching_off() -> Edit:
        return Edit(NO_OP)

    @staticmethod
    def with_sources(sources: Mapping[int, Tensor]) -> Edit:
        """The editor must keep the tensors alive."""
        edit = Edit(SAME_OP)
        for index, tensor in sources.items():
            edit.sources[index] = ctypes.addressof(tensor)
        return edit


class PythonOp(ctypes.Structure):
    """The argument of `CallPython`."""

    _fields_ = [("callback", NodeCallback)]


@dataclass(frozen=True)
class CallPython:
    """A custom op that hands its node to Python on the first thread, while the others wait."""

    def emit(self, module: Any, isa: InstructionSet) -> None:
        code = Code(module, "entry", [POINTER, I32, I32, POINTER])
        node, thread, _, _ = code.arguments
        with code.when(thread.equals(0)):
            code.call_pointer(TensorValue(node).argument.field(PythonOp.callback).load(I64), I64, node)
        code.finish()


@dataclass
class Editing:
    """What the hook lends to its editors."""

    isa: InstructionSet
    ops: Ops
    workspace: Workspace
    error: Exception | None = None  # raised in a callback during this pass

    def callback(self, function: Callable[[Tensor], int | None]) -> Any:
        """Let generated code call this function with a node. An exception cannot pass through that code."""

        def call(address: int) -> int | None:
            try:
                return function(Tensor.from_address(address))
            except Exception as error:
                self.error = error
                return None

        return NodeCallback(call)

    def custom(
        self,
        kernel: Program,
        argument: ctypes.Structure | None = None,
        sources: Mapping[int, Tensor] | None = None,
    ) -> Edit:
        """Make a node run this kernel. The editor must keep the argument alive."""
        self.reserve(Scratch(0, 0))  # Every kernel needs the threads' counters.
        edit = Edit.with_sources(sources or {})
        edit.op = self.ops.custom
        edit.function = entry_address(kernel, self.isa)
        edit.argument = ctypes.addressof(argument) if argument else None
        return edit

    def reserve(self, scratch: Scratch) -> None:
        self.workspace.reserve(scratch)


class Editor(Protocol):
    @property
    def ops(self) -> Collection[str]:
        """ggml's names for the ops of the nodes that it wants to see."""

    def edit(self, op: str, node: Tensor, editing: Editing) -> Edit | None: ...
