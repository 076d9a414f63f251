"""How large a cache may become, and the size of the context that holds a given number of cells."""

import math
from dataclasses import dataclass

from ...engine.protocols import MOST_NODES
from ..binding.context import ContextSize
from ..binding.model import Model
from .rollback import Rollback

CELL_BLOCK = 256  # llama.cpp rounds a context up to a multiple of this.


@dataclass(frozen=True)
class Sizing:
    limit: int  # tokens in one sequence
    affordable: int = 0  # cells that memory holds, or 0 if that is not known
    survives_resizing: bool = True  # whether cached tokens stay valid in a context of another size
    slots: int = 1
    least_cells: int = 0  # room in which sequences that have ended stay cached

    @property
    def most_cells(self) -> int:
        if self.slots == 1:
            return self.limit
        longest_sequence = min(self.limit, self.affordable or self.limit)
        return max(longest_sequence, self.affordable // 2)

    @property
    def comfortable_cells(self) -> int:
        """New sequences start only up to here, which leaves them room to grow and memory for others."""
        return self.affordable // 4

    def can_copy(self, cells: int) -> bool:
        """Whether a cache that grows to this size can take its content along."""
        return self.survives_resizing and 2 * cells <= self.affordable


def longest_full_window(model: Model) -> float:
    """Up to this many cells, sliding-window layers keep them all. That costs little, and allows trees."""
    return max(4096, 2 * model.window) if model.window else math.inf


def context_size(model: Model, rollback: Rollback, cells: int, slots: int = 1) -> ContextSize:
    compact = slots == 1 and cells > longest_full_window(model)
    # Each branch of a tree would need a window of its own, so a compact cache takes only chains.
    branch_ids = MOST_NODES - 1 if rollback.takes_trees and not compact else 0
    return ContextSize(max(cells, CELL_BLOCK), slots + branch_ids, rollback.snapshots, MOST_NODES, compact)
