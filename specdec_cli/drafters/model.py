"""Guesses from a smaller model, which takes one step for each depth of the tree."""

import math
from collections import Counter
from collections.abc import Callable
from time import perf_counter

from ..base.errors import OutOfMemory
from ..engine.costs import Costs
from ..engine.drafter import Answers, Question
from ..engine.prefill import prefill
from ..engine.protocols import Cache, Feed, Logits
from ..engine.sequence import Sequence
from ..engine.tree import Node, depth_first
from ..llama.binding.shortlist import Shortlist
from .draft_text import DraftText
from .shortlist_keeper import ShortlistKeeper
from .stepping import paying_questions, proposal_from
from .translation import SameVocabulary

_WORTH_SHORTENING = 0.6  # the most of its unread tokens that a shortened text may have


class ModelDrafter:
    """`CostlyDrafter` says what each public method promises."""

    source = "draft"
    depths_a_step = 1

    def __init__(
        self,
        cache: Cache,
        costs: Costs,
        acceptance_rate: float,
        vocabulary: SameVocabulary,
        progress: Callable[[int, int], None] | None = None,
        shortlist: Shortlist | None = None,
    ) -> None:
        """`progress` is told how far the reading of a prompt has got."""
        self.acceptance_rate = acceptance_rate
        self._cache = cache
        self._costs = costs
        self._vocabulary = vocabulary
        self._progress = progress
        self._keeper = ShortlistKeeper(shortlist, vocabulary)
        self._texts: dict[Sequence, DraftText] = {}
        self._ready: dict[Sequence, int] = {}  # the slots of the sequences that have room in this round

    def step_seconds(self, nodes: int) -> float:
        return self._costs.seconds(nodes) + (self._costs.checkpoint or 0.0)

    def catch_up_seconds(self, sequence: Sequence) -> float:
        text = self._text(sequence)
        if len(text.tokens) > self._cache.limit:
            return math.inf
        return self._unread(text) * self._costs.per_token

    def limit_catch_up(self, sequence: Sequence, seconds: float) -> bool:
        text = self._text(sequence)
        # A shortened text has to be read from its start, so that must be much less work.
        worthwhile = _WORTH_SHORTENING * self._unread(text)
        if text.nodes or worthwhile <= text.SHORTEST or worthwhile * self._costs.per_token <= seconds:
            return False
        if not text.shorten(int(seconds / self._costs.per_token)):
            return False
        self._release(text)
        return True

    def catch_up(self, sequences: list[Sequence]) -> None:
        if sequences and not self._is_in_round():
            self._prepare(sequences, 0, self._progress)

    def propose(self, questions: list[Question]) -> Answers:
        cache = self._cache
        if questions and not self._is_in_round():
            sequences = list(dict.fromkeys(question.sequence for question in questions))
            self._prepare(sequences, cache.batch_rows // (2 * cache.slots))
        questions = paying_questions(self._answerable(questions), self.step_seconds)
        if not questions:
            return Answers({}, 0.0)
        expected_seconds = self.step_seconds(len(questions))

        trees: dict[Sequence, list[Node]] = {}
        for sequence, node, _ in questions:
            trees.setdefault(sequence, []).extend(self._texts[sequence].mirror(node))
        feeds = []
        for sequence, nodes in trees.items():
            slot = self._ready[sequence]
            feeds.append(
                Feed(slot, self._texts[sequence].tokens[cache.length(slot) : -1], depth_first(nodes))
            )
        started = perf_counter()
        outputs = cache.evaluate(feeds)
        seconds = perf_counter() - started
        width = sum(len(feed.text) + len(feed.nodes) for feed in feeds)
        self._costs.observe(width, seconds, attention_seconds=cache.attention_seconds)

        row_of = {node: row for feed, logits in zip(feeds, outputs) for node, row in zip(feed.nodes, logits)}
        proposals = {}
        for question in questions:
            text = self._texts[question.sequence]
            logits = self._vocabulary.target_logits(row_of[text.nodes[question.node]], text.seen)
            proposals[question] = proposal_from(logits, question)
        return Answers(proposals, expected_seconds)

    def observe(self, sequence: Sequence, logits: Logits) -> None:
        self._keeper.observe(sequence, logits)

    def forget(self, sequence: Sequence) -> None:
        self._keeper.forget(sequence)
        if text := self._texts.pop(sequence, None):
            self._release(text)

    def _new_text(self, sequence: Sequence) -> DraftText:
        return DraftText(sequence, self._vocabulary, windowed=True)

    def _open(self, text: DraftText) -> None:
        """Give the text a slot, if one is free."""
        taken = sum(other.slot is not None for other in self._texts.values())
        if text.slot is None and taken < self._cache.slots:
            text.slot = self._cache.open(text.tokens[:-1], text.owner)

    def _unread(self, text: DraftText) -> int:
        if text.slot is None:
            return len(text.tokens) - 1 - self._cache.reusable(text.tokens, text.owner)
        return len(text.tokens) - 1 - self._cache.length(text.slot)

    def _release(self, text: DraftText) -> None:
        if text.slot is not None:
            self._cache.release(text.slot)
        text.slot = None

    def _text(self, sequence: Sequence) -> DraftText:
        """Return the sequence's text, brought up to date. If the sequence has moved on, its round is over."""
        if sequence not in self._texts:
            self._texts[sequence] = self._new_text(sequence)
        text = self._texts[sequence]
        if (picked := text.picked_since_update) and text.nodes and text.slot is not None:
            accepted = [part for token in picked[:-1] for part in self._vocabulary.spell(token)]
            self._cache.commit(text.slot, accepted)
            text.nodes = {}
        if text.update():
            self._release(text)
        return text

    def _is_in_round(self) -> bool:
        texts = [self._text(sequence) for sequence in self._texts]
        return any(text.nodes for text in texts)

    def _prepare(
        self, sequences: list[Sequence], may_wait: int, progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Make room for a round, and read each text unless `may_wait` tokens or fewer are left of it."""
        cache = self._cache
        self._ready = {}
        slots = {}
        for sequence in sequences:
            text = self._text(sequence)
            self._open(text)
            if text.slot is not None:
                slots[sequence] = text.slot
        tokens_of = {slot: self._texts[sequence].tokens for sequence, slot in slots.items()}
        spare = sum(min(sequence.headroom(cache.slots), DraftText.MOST_GROWTH) for sequence in self._texts)
        try:
            if not cache.reserve({slot: len(tokens) for slot, tokens in tokens_of.items()}, spare):
                return
        except OutOfMemory:  # The replies go on without the draft.
            return
        for slot, tokens in tokens_of.items():
            unread = len(tokens) - 1 - cache.length(slot)
            if unread > min(may_wait, cache.chunk(slot, tokens) - 1):
                prefill(cache, slot, tokens[:-1], progress)
        self._ready = slots

    def _answerable(self, questions: list[Question]) -> list[Question]:
        """Return the questions that the cache has rows for, and whose parents it has or gets in this step."""
        cache = self._cache
        budget = min(cache.guess_budget(), cache.batch_nodes)
        taken: dict[Node | None, Question] = {}
        guess_rows = Counter[Sequence]()
        latest: dict[Sequence, Node] = {}  # the last node taken for each sequence
        for question in questions:
            sequence, node, _ = question
            if sequence not in self._ready:
                continue
            known = self._texts[sequence].nodes
            rows = len(self._vocabulary.spell(node.token)) if node.parent else 0
            own_room = cache.guess_room(self._ready[sequence]) - guess_rows[sequence]
            fits = not node.parent or rows <= min(own_room, budget - len(taken) - guess_rows.total())
            if cache.takes_trees:
                follows = (
                    not node.parent or node.parent in known or (node.parent in taken and not cache.stepwise)
                )
            else:
                tip = latest.get(sequence) or next(reversed(known), None)
                follows = node.parent is tip and not (cache.stepwise and sequence in latest)
            if fits and follows:
                taken[node] = question
                guess_rows[sequence] += rows
                latest[sequence] = node
        return list(taken.values())
