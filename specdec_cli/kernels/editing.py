"""Edits to llama.cpp's graph: a node is switched off, reads other tensors, or runs a kernel of ours.

The hook applies them while llama.cpp shows it the nodes, before any is computed. An editor is asked once for
each combination of an op and the names of a node and its sources. So its answer must not depend on a shape
that changes from pass to pass.
"""

import ctypes
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from .compiler import Program, entry_address
from .ggml import Ops, Tensor
from .isa import InstructionSet
from .workspace import Scratch, Workspace

SAME_OP = -1
NO_OP = 0  # ggml skips such a node.
EDITED_SOURCES = 6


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


@dataclass
class Editing:
    """What the hook lends to its editors."""

    isa: InstructionSet
    ops: Ops
    workspace: Workspace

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
