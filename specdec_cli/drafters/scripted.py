"""Guesses from a known answer, some wrong on purpose, so that `verify` sees every way a round can end."""

from collections.abc import Sequence

from ..engine.drafter import Drafter
from ..engine.tree import Chances, Node

# The odds that it gives the right token and a wrong one, by place in the answer, over and over.
_ODDS = ((0.9, 0.05), (0.6, 0.3), (0.9, 0.0), (0.0, 0.9), (0.9, 0.0), (0.3, 0.6), (0.9, 0.0))


class ScriptedDrafter(Drafter):
    source = "script"

    def __init__(self, answer: list[int], prompt_tokens: int, vocabulary_size: int) -> None:
        self._answer, self._start, self._size = answer, prompt_tokens, vocabulary_size

    def propose(self, text: list[int], nodes: Sequence[Node]) -> list[Chances]:
        return [self._guess(len(text) + node.depth - self._start) for node in nodes]

    def _guess(self, index: int) -> Chances:
        if index >= len(self._answer):
            return {}
        tokens = self._answer[index], (self._answer[index] + 1) % self._size
        return {token: odds for token, odds in zip(tokens, _ODDS[index % len(_ODDS)]) if odds}
