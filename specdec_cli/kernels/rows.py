"""Two small ops that move a batch's rows, for models whose memory is ours."""

import ctypes
from dataclasses import dataclass
from typing import Any

from .cells import CELL_FORMATS
from .code import F32, I32, I64, POINTER, vector
from .isa import InstructionSet
from .team import Team

LANES = 16  # A row's length must be a multiple of this.


class CellStore(ctypes.Structure):
    """The argument of `StoreRows`."""

    _fields_ = [("rows", ctypes.c_void_p), ("cells", ctypes.c_void_p)]  # The cells are 32-bit indices.


@dataclass(frozen=True)
class StoreRows:
    """Takes the place of ggml's SET_ROWS. It stores each row in its cell."""

    cell_type: int

    def emit(self, module: Any, isa: InstructionSet) -> None:
        team = Team(module)
        source = team.node.source(0)
        store = team.node.argument
        cells = CELL_FORMATS[self.cell_type]
        runs = source.size(0) // cells.run
        run_bytes = cells.format.row_bytes(cells.run)
        with team.tasks(source.size(1)) as row:
            cell = (store.field(CellStore.cells).load(POINTER) + row * 4).load(I32).to(I64)
            destination = store.field(CellStore.rows).load(POINTER) + cell * runs * run_bytes
            floats = source.data + row * source.stride(1)
            with team.code.loop(runs) as run:
                values = (floats + run * (4 * cells.run)).load(vector(F32, cells.run))
                cells.store(destination + run * run_bytes, values)


@dataclass(frozen=True)
class CopyRows:
    """Takes the place of the CONCAT that puts a convolution's old inputs before the transposed new ones.

    It only copies the new rows into the node, untransposed. ggml may reuse their memory after this op.
    """

    def emit(self, module: Any, isa: InstructionSet) -> None:
        team = Team(module)
        transposed = team.node.source(1)
        row_bytes = transposed.size(1) * 4
        with team.tasks(transposed.size(0)) as row:
            source = transposed.data + row * transposed.stride(0)
            team.code.copy(team.node.data + row * row_bytes, source, row_bytes, 4 * LANES)
