"""`--prompt-cache`: starting a prompt from a stored state, and storing one for the prompts to come."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..base.reporting import Reporter
from ..engine.prefill import common_length, prefill
from ..engine.sequence import Sequence
from ..llama.cache import ModelCache
from ..llama.model import STOCK
from ..llama.state_file import StoredState, open_state, write_state
from ..loading.pair import Loaded

_VERSION = 1
_WORTH_SAVING = 64  # new tokens, and a tenth of the prompt: writing all of it takes about as long as that


class PromptCache:
    def __init__(self, path: Path, target: Loaded, cache: ModelCache, reporter: Reporter) -> None:
        self._path, self._target, self._cache, self._reporter = path, target, cache, reporter
        exact = target.profile.kernels != STOCK and target.profile.width_invariant
        # Elsewhere a batch's size changes its rounding, so only whole batches give the same text.
        self._unit = 1 if exact else cache.batch_rows

    def prepare(
        self, sequence: Sequence, documents_end: Callable[[], int], progress: Callable[[int, int], None]
    ) -> None:
        """Leave the start of the prompt in the model's cache, where the engine will find it."""
        cache, tokens = self._cache, sequence.tokens
        slot = cache.open(tokens)
        try:
            cache.reserve({slot: len(tokens)}, sequence.headroom(cache.slots))
            maker = self._maker()
            with open_state(self._path, maker) as stored:
                shared = self._whole(common_length(stored.tokens, tokens[:-1])) if stored else 0
                usable = stored and self._restore(slot, stored, shared, len(tokens))
            worth = self._whole(self._worth_keeping(tokens, shared, documents_end))
            start = cache.length(slot)
            if start <= worth and worth and (not usable or worth - shared >= max(_WORTH_SAVING, worth // 10)):
                prefill(cache, slot, tokens[:worth], progress)
                sequence.prefilled = worth - start
                self._save(slot, maker)
        finally:
            cache.release(slot)

    def _restore(self, slot: int, stored: StoredState, shared: int, length: int) -> bool:
        """False if it is of no use for this prompt."""
        cache = self._cache
        if not shared or (shared < len(stored.tokens) and not self._can_go_back(len(stored.tokens))):
            return False
        if shared <= cache.length(slot):
            return True
        if len(stored.tokens) > cache.limit or not stored.is_intact():
            return False
        cache.reserve({slot: max(length, len(stored.tokens))}, 0)
        loaded = cache.load(slot, self._path, stored.tokens) and stored.is_in_place()
        cache.rewind(slot, shared * loaded)
        return loaded and cache.length(slot) == shared

    def _worth_keeping(self, tokens: list[int], shared: int, documents_end: Callable[[], int]) -> int:
        """A state that cannot be cut short must end where the next prompt is likely to part from this one."""
        if self._can_go_back(len(tokens)):
            return len(tokens) - 1
        return max(documents_end(), shared) if 2 * shared < len(tokens) else shared

    def _can_go_back(self, length: int) -> bool:
        """A recurrent state cannot, and of a sliding window llama.cpp stores only the last."""
        model = self._target.model
        return self._cache.rollback.truncates and not model.recurrent and not 0 < model.window < length

    def _save(self, slot: int, maker: str) -> None:
        try:
            write_state(self._path, maker, partial(self._cache.save, slot))
        except OSError as error:
            self._reporter.notice(f"The prompt cache {self._path} is not written: {error.strerror}.")

    def _maker(self) -> str:
        target = self._target
        cells = None if target.sizing.portable else self._cache.context.shape.cells
        return repr((_VERSION, target.profile.origin, target.profile.kernels, cells))

    def _whole(self, tokens: int) -> int:
        return tokens // self._unit * self._unit
