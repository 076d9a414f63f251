"""Putting an engine together from loaded models: their caches, the drafters and the policy."""

from collections.abc import Callable
from typing import NamedTuple

from ..base.limits import LIMITS
from ..drafters import free_drafters
from ..drafters.head import BlockDrafter, HeadDrafter
from ..drafters.model import DRAFT, HEAD, ModelDrafter
from ..drafters.translation import SameVocabulary, Translation
from ..engine.costs import Costs
from ..engine.drafter import Drafter
from ..engine.engine import Engine
from ..engine.policy import Policy
from ..engine.protocols import MAX_WIDTH
from ..engine.sequence import Sequence
from ..llama.cache.model_cache import ModelCache
from ..llama.cache.rollback import CHAIN, CHECKPOINT, NONE, TREE, Rollback
from ..llama.heads.head import BlockHead, new_head
from ..llama.heads.headed_cache import HeadedCache
from ..models.pairing import same_tokenizer
from .pair import Loaded

Tester = Callable[[Sequence], Drafter]  # one more drafter, whose guesses are verified whether they pay or not
HEAD_ACCEPTANCE_RATE = 0.7
_NEARLY_FREE = {1: 1.0, MAX_WIDTH: 2.0}  # seconds of a pass, by width
_GOOD_ENOUGH = 1.05  # times the least cost of a row


class EngineOptions(NamedTuple):
    slots: int = 1
    relaxed: bool = False
    kept_cells: int = 0  # room in which sequences that have ended stay cached
    tester: Tester | None = None
    shows_progress: bool = False  # while a long prompt is read


class Engines:
    """Makes one engine at a time. The caches carry over to the next, while the number of slots stays."""

    def __init__(self, target: Loaded, draft: Loaded | None, plain: bool) -> None:
        self._target = target
        self._draft = draft
        self._plain = plain
        self.cache, self._draft_cache = self._new_caches(1)
        self._vocabulary = SameVocabulary(target.model.tokenizer.size)
        if draft and not same_tokenizer(draft.file, target.file):
            self._vocabulary = Translation(target.model.tokenizer, draft.model.tokenizer)

    @property
    def translates(self) -> bool:
        """Whether the draft has another vocabulary, and so needs a prompt of its own."""
        return self._vocabulary.differs

    def paying_slots(self) -> int:
        """The fewest sequences in a pass that make a row about as cheap as it gets."""
        costs, most = self._target.profile.costs(CHAIN, adaptive=False), int(LIMITS["parallel"].highest)
        cheapest = costs.seconds(most) / most
        return next(
            slots for slots in range(1, most + 1) if costs.seconds(slots) / slots <= _GOOD_ENOUGH * cheapest
        )

    def empty_caches(self, slots: int = 1, kept_cells: int = 0) -> None:
        """The last engine cannot be used after this."""
        self.close()
        self.cache, self._draft_cache = self._new_caches(slots, kept_cells)

    def new(self, options: EngineOptions, progress: Callable[[int, int], None]) -> Engine:
        """`progress` is for the draft's prefill."""
        if options.kept_cells or options.slots != self.cache.slots:
            self.empty_caches(options.slots, options.kept_cells)
        tester = options.tester
        profile = self._target.profile
        # Where the tree's shape can change the text, timing must not shape it, or a command would not repeat.
        adaptive = profile.width_invariant and not options.relaxed
        costs = Costs(_NEARLY_FREE) if tester else profile.costs(self.cache.rollback, adaptive)

        def make_drafters(sequence: Sequence) -> list[Drafter]:
            return free_drafters(sequence) + ([tester(sequence)] if tester else [])

        policy = Policy(
            self.cache, costs, None if self._plain else make_drafters, self._drafter(adaptive, progress)
        )
        return Engine(self.cache, policy)

    def close(self) -> None:
        for cache in filter(None, (self._draft_cache, self.cache)):
            cache.close()

    def _drafter(self, adaptive: bool, progress: Callable[[int, int], None]) -> ModelDrafter | None:
        cache, profile = self._draft_cache, self._target.profile
        if not cache:
            return None
        if self._draft:
            source, rate = DRAFT, profile.agreement(self._draft.profile)
            costs = self._draft.profile.costs(cache.rollback, adaptive)
        else:
            source, rate = HEAD, HEAD_ACCEPTANCE_RATE
            costs = Costs(dict(profile.head_seconds), adaptive=adaptive)
        kind = ModelDrafter if self._draft else BlockDrafter if isinstance(cache, BlockHead) else HeadDrafter
        return kind(source, cache, costs, rate, self._vocabulary, progress)

    def _new_caches(self, slots: int, kept_cells: int = 0) -> tuple[ModelCache, ModelCache | None]:
        """The target's, and that of the model or head that drafts."""
        target, draft, rollback = self._target, self._draft, self._target.profile.rollback

        def new_cache(loaded: Loaded, rollback: Rollback) -> ModelCache:
            return ModelCache(
                loaded.model, rollback, loaded.sizing_for(slots, kept_cells), loaded.profile.cell_invariant
            )

        if self._plain:  # it needs no branches or snapshots, which are not free
            return new_cache(target, CHAIN if rollback in (TREE, CHAIN) else NONE), None
        if target.head and not draft:
            sizing = target.sizing_for(slots, kept_cells)
            head = new_head(target.head, target.model, rollback, sizing)
            return HeadedCache(target.model, rollback, sizing, head, target.profile.cell_invariant), head
        cache = new_cache(target, rollback)
        if not draft or draft.profile.rollback is NONE or (slots > 1 and draft.profile.rollback is not TREE):
            return cache, None
        # Snapshots undo part of one batch, and a draft takes several steps.
        return cache, new_cache(draft, CHECKPOINT if draft.model.recurrent else draft.profile.rollback)
