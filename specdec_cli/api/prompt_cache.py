"""`--prompt-cache`: starting a prompt from a stored state, and storing one for the prompts to come."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..base.reporting import Reporter
from ..engine.prefill import common_length, prefill
from ..engine.sequence import Sequence
from ..llama.binding.model import STOCK
from ..llama.cache.model_cache import ModelCache
from ..llama.cache.state_file import StoredState, open_state, write_state
from ..loading.pair import Loaded

_VERSION = 1
_WORTH_SAVING = 64  # new tokens, and a tenth of the prompt: writing all of it takes about as long as that


class PromptCache:
    def __init__(
        self, path: Path, target: Loaded, documents_end: Callable[[], int], reporter: Reporter
    ) -> None:
        """`documents_end` counts the tokens that come before the prompt's question."""
        self._path = path
        self._target = target
        self._documents_end = documents_end
        self._reporter = reporter

    def prepare(self, cache: ModelCache, sequence: Sequence, progress: Callable[[int, int], None]) -> None:
        """Leave the start of the prompt in the model's cache, where the engine will find it."""
        tokens = sequence.tokens
        slot = cache.open(tokens)
        try:
            if not cache.reserve({slot: len(tokens)}, sequence.headroom(cache.slots)):
                return  # The engine will find the same, and end the reply with that error.
            maker = self._maker(cache)
            with open_state(self._path, maker) as stored:
                shared = self._whole(cache, common_length(stored.tokens, tokens[:-1])) if stored else 0
                usable = stored and self._restore(cache, slot, stored, shared, len(tokens))
            worth = self._whole(cache, self._worth_keeping(cache, tokens, shared))
            start = cache.length(slot)
            if start <= worth and worth and (not usable or worth - shared >= max(_WORTH_SAVING, worth // 10)):
                prefill(cache, slot, tokens[:worth], progress)
                sequence.prefilled = worth - start
                self._save(cache, slot, maker)
        finally:
            cache.release(slot)

    def _restore(self, cache: ModelCache, slot: int, stored: StoredState, shared: int, length: int) -> bool:
        """False if it is of no use for this prompt."""
        if not shared or (shared < len(stored.tokens) and not self._can_go_back(cache, len(stored.tokens))):
            return False
        if shared <= cache.length(slot):
            return True
        if len(stored.tokens) > cache.limit or not stored.is_intact():
            return False
        cache.reserve({slot: max(length, len(stored.tokens))}, 0)
        loaded = cache.load(slot, self._path, stored.tokens) and stored.is_in_place()
        cache.rewind(slot, shared if loaded else 0)
        return loaded and cache.length(slot) == shared

    def _worth_keeping(self, cache: ModelCache, tokens: list[int], shared: int) -> int:
        """A state that cannot be cut short must end where the next prompt is likely to part from this one."""
        if self._can_go_back(cache, len(tokens)):
            return len(tokens) - 1
        return max(self._documents_end(), shared) if 2 * shared < len(tokens) else shared

    def _can_go_back(self, cache: ModelCache, length: int) -> bool:
        """A recurrent state cannot, and of a sliding window llama.cpp stores only the last."""
        model = self._target.model
        return cache.rollback.truncates and not model.recurrent and not 0 < model.window < length

    def _save(self, cache: ModelCache, slot: int, maker: str) -> None:
        try:
            write_state(self._path, maker, partial(cache.save, slot))
        except OSError as error:
            self._reporter.notice(f"The prompt cache {self._path} is not written: {error.strerror}.")

    def _maker(self, cache: ModelCache) -> str:
        target = self._target
        cells = None if target.sizing.portable else cache.context.size.cells
        return repr((_VERSION, target.profile.origin, target.profile.kernels, cells))

    def _whole(self, cache: ModelCache, tokens: int) -> int:
        """Where a batch's size changes its rounding, only whole batches give the same text."""
        profile = self._target.profile
        if profile.kernels != STOCK and profile.width_invariant:
            return tokens
        return tokens - tokens % cache.batch_rows
