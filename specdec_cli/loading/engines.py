"""Putting an engine together from loaded models: their caches, the drafters and the policy."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..drafters import free_drafters
from ..drafters.head import head_drafter
from ..drafters.model import ModelDrafter
from ..drafters.reply_memory import ReplyMemory
from ..drafters.translation import SameVocabulary, Translation
from ..engine.costs import Costs
from ..engine.drafter import CostlyDrafter, Drafter
from ..engine.engine import Engine
from ..engine.policy import Policy
from ..engine.protocols import MAX_WIDTH
from ..engine.sequence import Sequence
from ..llama import caches
from ..llama.binding.shortlist import with_shortlist
from ..llama.cache.model_cache import ModelCache
from ..llama.cache.rollback import CHAIN, CHECKPOINT, NO_ROLLBACK, SNAPSHOTS, Rollback, without_guesses
from ..llama.heads.kinds import AnyHead, new_head
from ..models.pairing import same_tokenizer
from .pair import Loaded

Tester = Callable[[Sequence], Drafter]  # one more drafter, whose guesses are verified whether they pay or not
_NEARLY_FREE = {1: 1.0, MAX_WIDTH: 2.0}  # seconds of a pass, by width
_GOOD_ENOUGH = 1.05  # times the least cost of a row


class EngineOptions(NamedTuple):
    slots: int = 1
    relaxed: bool = False
    kept_cells: int = 0  # room in which sequences that have ended stay cached
    tester: Tester | None = None
    shows_progress: bool = False  # while a long prompt is read


class _Caches(NamedTuple):
    target: ModelCache
    draft: ModelCache | None = None
    head: AnyHead | None = None

    def close(self) -> None:
        if self.draft:
            self.draft.close()
        if self.head:
            self.head.close()
        self.target.close()


class Engines:
    """Makes one engine at a time. The caches carry over to the next, while the number of slots stays."""

    def __init__(self, target: Loaded, draft: Loaded | None, plain: bool) -> None:
        self._target = target
        self._draft = draft
        self._plain = plain
        self._caches = self._new_caches(1)
        self._memory = ReplyMemory()
        self._vocabulary = SameVocabulary(target.model.tokenizer.size)
        if draft and not same_tokenizer(draft.file, target.file):
            self._vocabulary = Translation(target.model.tokenizer, draft.model.tokenizer)

    @property
    def cache(self) -> ModelCache:
        """The target's cache."""
        return self._caches.target

    @property
    def translates(self) -> bool:
        """Whether the draft has another vocabulary, and so needs a prompt of its own."""
        return self._vocabulary.differs

    def paying_slots(self) -> int:
        """The fewest sequences in a pass that make a row about as cheap as it gets."""
        costs = self._target.profile.costs(CHAIN, adaptive=False)
        good_enough = _GOOD_ENOUGH * costs.seconds(MAX_WIDTH) / MAX_WIDTH
        return next(slots for slots in range(1, MAX_WIDTH + 1) if costs.seconds(slots) / slots <= good_enough)

    def empty_caches(self, slots: int = 1, kept_cells: int = 0) -> None:
        """Earlier replies are forgotten too. The last engine cannot be used after this."""
        self._memory = ReplyMemory()
        self.close()
        self._caches = self._new_caches(slots, kept_cells)

    def new(self, options: EngineOptions, progress: Callable[[int, int], None]) -> Engine:
        """`progress` is told how far a draft has read a prompt."""
        if options.kept_cells or options.slots != self.cache.slots:
            self.empty_caches(options.slots, options.kept_cells)
        profile = self._target.profile
        # Where the tree's shape can change the text, timing must not shape it, or a command would not repeat.
        adaptive = profile.width_invariant and not options.relaxed
        costs = Costs(_NEARLY_FREE) if options.tester else profile.costs(self.cache.rollback, adaptive)
        if self._plain:
            return Engine(self.cache, Policy(self.cache, costs))

        # Nor must earlier replies shape it then, unless its neighbours in a pass already do.
        memory = self._memory if (adaptive or options.slots > 1) and not options.tester else None

        def make_drafters(sequence: Sequence) -> list[Drafter]:
            drafters = free_drafters(sequence, memory)
            if options.tester:
                drafters.append(options.tester(sequence))
            return drafters

        draft = self._costly_drafter(adaptive, progress)
        return Engine(self.cache, Policy(self.cache, costs, make_drafters, draft))

    def close(self) -> None:
        self._caches.close()

    def _costly_drafter(self, adaptive: bool, progress: Callable[[int, int], None]) -> CostlyDrafter | None:
        profile = self._target.profile
        if self._caches.head:
            costs = Costs(dict(profile.head_seconds), adaptive=adaptive)
            return head_drafter(self._caches.head, self.cache, costs, self._vocabulary, progress)
        if not (self._draft and self._caches.draft):
            return None
        costs = self._draft.profile.costs(self._caches.draft.rollback, adaptive)
        acceptance_rate = profile.agreement(self._draft.profile)
        cache = self._caches.draft
        return ModelDrafter(cache, costs, acceptance_rate, self._vocabulary, progress, cache.model.shortlist)

    def _new_caches(self, slots: int, kept_cells: int = 0) -> _Caches:
        target = self._target
        draft = self._draft
        rollback = target.profile.rollback

        def cache_for(loaded: Loaded, rollback: Rollback, head: AnyHead | None = None) -> ModelCache:
            sizing = loaded.sizing_for(slots, kept_cells)
            return caches.new_cache(
                loaded.model, rollback, sizing, loaded.profile.cell_invariant, follower=head
            )

        if self._plain:
            return _Caches(cache_for(target, without_guesses(rollback)))
        if target.head and not draft:
            head = new_head(target.head, target.model, rollback, target.sizing_for(slots, kept_cells))
            return _Caches(cache_for(target, rollback, head), head=head)
        if (
            not draft
            or draft.profile.rollback is NO_ROLLBACK
            or (slots > 1 and not draft.profile.rollback.takes_trees)
        ):
            return _Caches(cache_for(target, rollback))
        # Snapshots can undo only part of one batch, and a draft takes several steps in a round.
        draft_rollback = CHECKPOINT if draft.profile.rollback is SNAPSHOTS else draft.profile.rollback
        draft = replace(draft, model=with_shortlist(draft.model))
        return _Caches(cache_for(target, rollback), draft=cache_for(draft, draft_rollback))
