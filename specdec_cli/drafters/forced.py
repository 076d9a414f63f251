"""Guesses from a grammar: the tokens of text that it leaves no choice about."""

from ..engine.drafter import Drafter
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities

_PROBABILITY = 0.99  # The text is certain, but the target may spell it with other tokens.


class ForcedDrafter(Drafter):
    source = "grammar"

    @staticmethod
    def serves(sequence: Sequence) -> bool:
        return sequence.rule.constraint is not None

    def propose(self, node: Node) -> Probabilities:
        constraint = self.sequence.rule.constraint
        token = constraint.at(node.path).forced() if constraint else None
        return {} if token is None else {token: _PROBABILITY}
