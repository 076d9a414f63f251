"""Guesses from a known answer, some wrong on purpose, so that `verify` sees every way a round can end."""

from ..engine.drafter import Drafter
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities

# The probabilities that it gives the right token and a wrong one. The pattern repeats along the answer.
_PATTERN = ((0.9, 0.05), (0.6, 0.3), (0.9, 0.0), (0.0, 0.9), (0.9, 0.0), (0.3, 0.6), (0.9, 0.0))


class ScriptedDrafter(Drafter):
    source = "script"

    def __init__(self, answer: list[int], vocabulary_size: int, sequence: Sequence) -> None:
        super().__init__(sequence)
        self._answer = answer
        self._vocabulary_size = vocabulary_size

    def propose(self, node: Node) -> Probabilities:
        index = len(self.sequence.tokens) + node.depth - self.sequence.rule.prompt_tokens
        if index >= len(self._answer):
            return {}
        right = self._answer[index]
        wrong = (right + 1) % self._vocabulary_size
        probabilities = _PATTERN[index % len(_PATTERN)]
        return {
            token: probability for token, probability in zip((right, wrong), probabilities) if probability
        }
