"""Guesses from a smaller model, or from the target's own multi-token head."""

import math
from collections.abc import Sequence
from time import perf_counter

import numpy as np

from ..engine.costs import Costs
from ..engine.drafter import Drafter
from ..engine.odds import softened
from ..engine.protocols import LanguageModel, Logits, Progress
from ..engine.rule import TokenRule
from ..engine.sampling import top_tokens
from ..engine.tree import Chances, Node

_CONSIDERED = 12
_ALLOWED = 2  # under a grammar, finding more tokens than this is not worth a long search
_SPREAD = 0.95  # how far, in logits, the target typically departs from the draft
_NOISE_WEIGHT = 0.6  # below 1, since top-p and min-p keep noise from lifting an unlikely token
_COVERED = 0.98  # how often the target's pick is among the tokens considered
_LEAST = 0.015


class ModelDrafter(Drafter):
    free = False

    def __init__(
        self, source: str, model: LanguageModel, costs: Costs, skill: float, rule: TokenRule, vocabulary: int
    ) -> None:
        self.source, self.skill = source, skill
        self._model, self._costs, self._rule, self._vocabulary = model, costs, rule, vocabulary
        self._started = False
        self._asked: list[Node] = []  # in this round

    def affordable(self, text: list[int], nodes: Sequence[Node]) -> list[Node]:
        if nodes and not nodes[0].parent:
            self._asked = []
        room = max(self._model.room(text) + 1 - len(self._asked), 0)
        if self._model.branches:
            return list(nodes[:room])
        line, tip = [], self._asked[-1] if self._asked else None
        for node in nodes:
            if node.parent is tip:
                line.append(tip := node)
        return line[: min(room, 1) if self._model.stepwise else room]

    def seconds(self, nodes: int) -> float:
        return self._costs.seconds(nodes) + (self._costs.checkpoint or 0.0)

    def catch_up_seconds(self, text: list[int]) -> float:
        if self._model.room(text) < 0:
            return np.inf  # the text has outgrown the draft's context
        return self._model.backlog(text) * self._costs.per_token

    def catch_up(self, text: list[int], progress: Progress | None) -> None:
        self._model.read(text[:-1], progress, whole=True)
        self._started = True

    def propose(self, text: list[int], nodes: Sequence[Node]) -> list[Chances]:
        if not self._started:
            self.catch_up(text, None)
        self._asked += nodes
        started, width = perf_counter(), self._model.backlog(text) + len(nodes)
        rows = self._model.evaluate(text, nodes)
        self._costs.observe(width, perf_counter() - started)
        return [self._chances(text, node, row) for node, row in zip(nodes, rows)]

    def _chances(self, text: list[int], node: Node, logits: Logits) -> Chances:
        """Rank tokens as the target will: same penalties, same constraint, same noise."""
        if len(logits) < self._vocabulary:
            logits = np.pad(logits, (0, self._vocabulary - len(logits)), constant_values=-np.inf)
        logits = self._rule.adjusted(logits[: self._vocabulary], text, node.path, _ALLOWED)
        best = top_tokens(logits, _CONSIDERED)
        if not len(best) or not math.isfinite(logits[best[0]]):
            return {}
        tokens = np.array(list({*best.tolist(), *node.chances}))
        scores = logits[tokens]
        if self._rule.sampling.temp:
            scores += _NOISE_WEIGHT * self._rule.noise(len(text) + node.depth, tokens)
        pairs = softened(tokens.tolist(), scores.tolist(), _SPREAD, _COVERED).items()
        return {token: weight for token, weight in pairs if weight >= _LEAST or token in node.chances}
