"""Guesses from a grammar: the tokens of text that it leaves no choice about."""

from collections.abc import Sequence

from ..engine.drafter import Drafter
from ..engine.protocols import Constraint
from ..engine.tree import Chances, Node


class ForcedDrafter(Drafter):
    source = "grammar"

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint

    def propose(self, text: list[int], nodes: Sequence[Node]) -> list[Chances]:
        return [dict.fromkeys(self._constraint.forced(node.path)[:1], 0.99) for node in nodes]
