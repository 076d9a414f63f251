"""Guesses from a grammar: the tokens of text that it leaves no choice about."""

from collections.abc import Sequence

from ..engine.constraint import Constraint
from ..engine.drafter import Drafter
from ..engine.tree import Chances, Node


class ForcedDrafter(Drafter):
    source = "grammar"

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint

    def propose(self, text: list[int], nodes: Sequence[Node]) -> list[Chances]:
        tokens = (self._constraint.at(node.path).forced() for node in nodes)
        return [{} if token is None else {token: 0.99} for token in tokens]
