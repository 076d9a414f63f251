"""Guesses from a known answer, some wrong on purpose, so that `verify` sees every way a round can end."""

from ..engine.drafter import Drafter
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities

# The odds that it gives the right token and a wrong one, by place in the answer, over and over.
_ODDS = ((0.9, 0.05), (0.6, 0.3), (0.9, 0.0), (0.0, 0.9), (0.9, 0.0), (0.3, 0.6), (0.9, 0.0))


class ScriptedDrafter(Drafter):
    source = "script"

    def __init__(self, answer: list[int], vocabulary_size: int, sequence: Sequence) -> None:
        super().__init__(sequence)
        self._answer, self._size = answer, vocabulary_size

    def propose(self, node: Node) -> Probabilities:
        index = len(self.sequence.tokens) + node.depth - self.sequence.rule.prompt_tokens
        if index >= len(self._answer):
            return {}
        tokens = self._answer[index], (self._answer[index] + 1) % self._size
        return {token: odds for token, odds in zip(tokens, _ODDS[index % len(_ODDS)]) if odds}
