"""Guesses from a smaller model, or from the target's own multi-token head."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter

import numpy as np

from ..base.errors import OutOfMemory
from ..engine.calibration import softmax
from ..engine.costs import Costs
from ..engine.drafter import CostlyDrafter, Place
from ..engine.prefill import prefill
from ..engine.protocols import Cache, Feed, Logits
from ..engine.sampling import top_tokens
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities, depth_first
from ..engine.tuning import TUNING
from .translation import SameVocabulary
from .view import View

DRAFT, HEAD = "draft", "head"
_CONSIDERED = 12
_ALLOWED = 2  # under a grammar, finding more tokens than this is not worth a long search


class ModelDrafter(CostlyDrafter):
    _windowed = True

    def __init__(
        self,
        source: str,
        cache: Cache,
        costs: Costs,
        acceptance_rate: float,
        vocabulary: SameVocabulary,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self.source, self.acceptance_rate = source, acceptance_rate
        self._cache, self._costs, self._vocabulary, self._progress = cache, costs, vocabulary, progress
        self._views: dict[Sequence, View] = {}

    def step_seconds(self, nodes: int) -> float:
        return self._costs.seconds(nodes) + (self._costs.checkpoint or 0.0)

    def catch_up_seconds(self, sequence: Sequence) -> float:
        cache, view = self._cache, self._view(sequence)
        if len(view.tokens) > cache.limit:
            return math.inf
        cached = cache.reusable(view.tokens) if view.slot is None else cache.length(view.slot)
        return (len(view.tokens) - 1 - cached) * self._costs.per_token

    def catch_up(self, sequences: list[Sequence], wholly: bool) -> list[Sequence]:
        cache, texts = self._cache, dict[int, list[int]]()
        for view in map(self._view, sequences):
            if (
                view.slot is None
                and sum(each.slot is not None for each in self._views.values()) < cache.slots
            ):
                view.slot = cache.open(view.tokens[:-1])
            if view.slot is not None:
                texts[view.slot] = view.tokens
        spare = sum(min(each.headroom(cache.slots), View.MOST_GROWTH) for each in self._views)
        try:
            if not cache.reserve({slot: len(tokens) for slot, tokens in texts.items()}, spare):
                return []
        except OutOfMemory:  # the reply goes on without it
            return []
        may_wait = 0 if wholly else cache.batch_rows // (2 * cache.slots)
        for slot, tokens in texts.items():
            if len(tokens) - 1 - cache.length(slot) > min(may_wait, cache.chunk(slot, tokens) - 1):
                prefill(cache, slot, tokens[:-1], self._progress if wholly else None)
        return [each for each in sequences if self._views[each].slot is not None]

    def affordable(self, places: list[Place]) -> list[Place]:
        cache, taken, rows = self._cache, list[Place](), Counter[Sequence]()
        budget, tips = min(cache.guess_budget(), cache.batch_nodes), dict[Sequence, Node | None]()
        for sequence, node in places:
            view, size = self._views[sequence], len(self._vocabulary.spell(node.token)) if node.parent else 0
            assert view.slot is not None, "catch_up() comes first"
            fits = size <= min(
                cache.guess_room(view.slot) - rows[sequence], budget - len(taken) - rows.total()
            )
            tip = tips.get(sequence) or next(reversed(view.nodes), None)
            in_this_step = not cache.stepwise and node.parent and Place(sequence, node.parent) in taken
            follows = node.parent is None or node.parent in view.nodes or in_this_step
            extends_chain = node.parent is tip and not (cache.stepwise and sequence in tips)
            if (fits or not node.parent) and (follows if cache.takes_trees else extends_chain):
                taken.append(Place(sequence, node))
                rows[sequence], tips[sequence] = rows[sequence] + size, node
        return taken

    def propose(self, places: list[Place]) -> list[Probabilities]:
        cache, trees, feeds = self._cache, defaultdict[View, list[Node]](list), []
        for sequence, node in places:
            trees[self._views[sequence]] += self._views[sequence].mirror(node)
        for view, nodes in trees.items():
            assert view.slot is not None, "catch_up() comes first"
            feeds.append(Feed(view.slot, view.tokens[cache.length(view.slot) : -1], depth_first(nodes)))
        started = perf_counter()
        outputs = cache.evaluate(feeds)
        self._costs.observe(sum(len(feed.text) + len(feed.nodes) for feed in feeds), perf_counter() - started)
        rows = {node: row for feed, logits in zip(feeds, outputs) for node, row in zip(feed.nodes, logits)}
        return [
            self._proposal(*place, rows[self._views[place.sequence].nodes[place.node]]) for place in places
        ]

    def commit(self, sequence: Sequence, accepted: list[int]) -> None:
        if (view := self._views.get(sequence)) and view.nodes and view.slot is not None:
            self._cache.commit(
                view.slot, [each for token in accepted for each in self._vocabulary.spell(token)]
            )
            view.nodes = {}

    def forget(self, sequence: Sequence) -> None:
        if view := self._views.pop(sequence, None):
            self._release(view)

    def _view(self, sequence: Sequence) -> View:
        if sequence not in self._views:
            self._views[sequence] = View(sequence, self._vocabulary, self._windowed)
        if self._views[sequence].update():
            self._release(self._views[sequence])
        return self._views[sequence]

    def _release(self, view: View) -> None:
        if view.slot is not None:
            self._cache.release(view.slot)
        view.slot = None

    def _proposal(self, sequence: Sequence, node: Node, logits: Logits) -> Probabilities:
        """Rank tokens as the target will: same penalties, same constraint, same noise."""
        rule, logits = sequence.rule, self._vocabulary.target_logits(logits, self._views[sequence].seen)
        logits = rule.adjusted(logits, sequence.tokens, node.path, _ALLOWED)
        best = top_tokens(logits, _CONSIDERED)
        if not len(best) or not math.isfinite(logits[best[0]]):
            return {}
        tokens = np.array(list({*best.tolist(), *node.probabilities}))
        scores = logits[tokens]
        if rule.sampling.temp:
            scores += TUNING.draft_noise_weight * rule.noise(len(sequence.tokens) + node.depth, tokens)
        pairs = softmax(
            tokens.tolist(), scores.tolist(), TUNING.draft_temperature, 1 - 2 * TUNING.least_doubt
        ).items()
        return {
            token: each for token, each in pairs if each >= TUNING.draft_least or token in node.probabilities
        }
