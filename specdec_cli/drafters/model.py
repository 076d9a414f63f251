"""Guesses from a smaller model, or from the target's own multi-token head."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter

import numpy as np

from ..engine.calibration import softmax
from ..engine.costs import Costs
from ..engine.drafter import CostlyDrafter, Place
from ..engine.prefill import prefill
from ..engine.protocols import Cache, Feed, Logits
from ..engine.sampling import top_tokens
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities, depth_first

DRAFT, HEAD = "draft", "head"
_CONSIDERED = 12
_ALLOWED = 2  # under a grammar, finding more tokens than this is not worth a long search
_TEMPERATURE = 0.95
_NOISE_WEIGHT = 0.6  # below 1, since top-p and min-p keep noise from lifting an unlikely token
_COVERED = 0.98  # how often the target's pick is among the tokens considered
_LEAST = 0.015


class ModelDrafter(CostlyDrafter):
    def __init__(
        self,
        source: str,
        cache: Cache,
        costs: Costs,
        acceptance_rate: float,
        vocabulary_size: int,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """The vocabulary is the target's."""
        self.source, self.acceptance_rate = source, acceptance_rate
        self._cache, self._costs, self._vocabulary_size, self._progress = (
            cache,
            costs,
            vocabulary_size,
            progress,
        )
        self._slots: dict[Sequence, int] = {}
        self._last_asked: dict[Sequence, Node] = {}  # in this round

    def step_seconds(self, nodes: int) -> float:
        return self._costs.seconds(nodes) + (self._costs.checkpoint or 0.0)

    def catch_up_seconds(self, sequence: Sequence) -> float:
        cache, tokens = self._cache, sequence.tokens
        if len(tokens) > cache.limit:
            return math.inf
        cached = cache.length(self._slots[sequence]) if sequence in self._slots else cache.reusable(tokens)
        return (len(tokens) - 1 - cached) * self._costs.per_token

    def catch_up(self, sequences: list[Sequence], wholly: bool) -> list[Sequence]:
        cache, slots = self._cache, self._slots
        for sequence in sequences:
            if sequence not in slots and len(slots) < cache.slots:
                slots[sequence] = cache.open(sequence.tokens[:-1])
        sequences = [each for each in sequences if each in slots]
        spare = sum(each.headroom(cache.slots) for each in slots)
        if not cache.reserve({slots[each]: len(each.tokens) for each in sequences}, spare):
            return []
        may_wait = 0 if wholly else cache.batch_rows // (2 * cache.slots)
        for sequence in sequences:
            uncached = len(sequence.tokens) - 1 - cache.length(slots[sequence])
            if uncached > min(may_wait, cache.chunk(slots[sequence], sequence.tokens) - 1):
                prefill(cache, slots[sequence], sequence.tokens[:-1], self._progress if wholly else None)
        return sequences

    def affordable(self, places: list[Place]) -> list[Place]:
        cache, taken, guesses = self._cache, list[Place](), Counter[Sequence]()
        tips, budget = dict(self._last_asked), cache.guess_budget()
        for sequence, node in places:
            room = min(cache.guess_room(self._slots[sequence]) - guesses[sequence], budget - guesses.total())
            extends_chain = node.parent is tips.get(sequence) and not (cache.stepwise and sequence in guesses)
            if (room > 0 or not node.parent) and (cache.takes_trees or extends_chain):
                taken.append(Place(sequence, node))
                guesses[sequence] += bool(node.parent)
                tips[sequence] = node
        return taken[: cache.batch_nodes]

    def propose(self, places: list[Place]) -> list[Probabilities]:
        cache, trees, feeds = self._cache, defaultdict[Sequence, list[Node]](list), []
        for sequence, node in places:
            trees[sequence].append(node)
        for sequence, nodes in trees.items():
            slot = self._slots[sequence]
            feeds.append(Feed(slot, sequence.tokens[cache.length(slot) : -1], depth_first(nodes)))
            self._last_asked[sequence] = nodes[-1]
        started = perf_counter()
        outputs = cache.evaluate(feeds)
        self._costs.observe(sum(len(feed.text) + len(feed.nodes) for feed in feeds), perf_counter() - started)
        rows = {node: row for feed, logits in zip(feeds, outputs) for node, row in zip(feed.nodes, logits)}
        return [self._proposal(sequence, node, rows[node]) for sequence, node in places]

    def commit(self, sequence: Sequence, accepted: list[int]) -> None:
        if self._last_asked.pop(sequence, None):
            self._cache.commit(self._slots[sequence], accepted)

    def forget(self, sequence: Sequence) -> None:
        self._last_asked.pop(sequence, None)
        if sequence in self._slots:
            self._cache.release(self._slots.pop(sequence))

    def _proposal(self, sequence: Sequence, node: Node, logits: Logits) -> Probabilities:
        """Rank tokens as the target will: same penalties, same constraint, same noise."""
        rule, size = sequence.rule, self._vocabulary_size
        if len(logits) < size:
            logits = np.pad(logits, (0, size - len(logits)), constant_values=-np.inf)
        logits = rule.adjusted(logits[:size], sequence.tokens, node.path, _ALLOWED)
        best = top_tokens(logits, _CONSIDERED)
        if not len(best) or not math.isfinite(logits[best[0]]):
            return {}
        tokens = np.array(list({*best.tolist(), *node.probabilities}))
        scores = logits[tokens]
        if rule.sampling.temp:
            scores += _NOISE_WEIGHT * rule.noise(len(sequence.tokens) + node.depth, tokens)
        pairs = softmax(tokens.tolist(), scores.tolist(), _TEMPERATURE, _COVERED).items()
        return {token: each for token, each in pairs if each >= _LEAST or token in node.probabilities}
