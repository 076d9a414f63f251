"""A file that holds the model's state after a prompt, so that a later process need not evaluate it again."""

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
# The file is rewritten only for this many new tokens, and only if they are a tenth of it. Writing a whole
# state takes about as long as evaluating a tenth of its tokens.
_LEAST_NEW_TOKENS = 64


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
        slot = cache.open(tokens, sequence.owner)
        try:
            if not cache.reserve({slot: len(tokens)}, sequence.headroom(cache.slots)):
                return  # The engine will find the same, and end the reply with that error.
            origin = self._origin(cache)
            shared = 0
            restored = False
            with open_state(self._path, origin) as stored:
                if stored:
                    shared = self._exact_length(cache, common_length(stored.tokens, tokens[:-1]))
                    restored = self._restore(cache, slot, stored, shared, len(tokens))
            length = self._exact_length(cache, self._length_to_store(cache, tokens, shared))
            if restored and length - shared < max(_LEAST_NEW_TOKENS, length // 10):
                return
            cached = cache.length(slot)
            if length == 0 or cached > length:
                return
            prefill(cache, slot, tokens[:length], progress)
            sequence.prefilled = length - cached
            self._save(cache, slot, origin)
        finally:
            cache.release(slot)

    def _restore(
        self, cache: ModelCache, slot: int, stored: StoredState, shared: int, prompt_length: int
    ) -> bool:
        """Put the first `shared` tokens of the stored state into the slot, and return whether that worked."""
        stored_length = len(stored.tokens)
        if shared == 0:
            return False
        if shared < stored_length and not self._can_rewind(cache, stored_length):
            return False
        if shared <= cache.length(slot):  # An earlier prompt has left them there.
            return True
        if stored_length > cache.limit or not stored.is_intact():
            return False
        cache.reserve({slot: max(prompt_length, stored_length)}, 0)
        loaded = cache.load(slot, self._path, stored.tokens) and stored.is_in_place()
        cache.rewind(slot, shared if loaded else 0)
        return loaded and cache.length(slot) == shared

    def _length_to_store(self, cache: ModelCache, tokens: list[int], shared: int) -> int:
        """Return how many of the prompt's tokens the file should hold.

        A state that cannot be rewound must end where the next prompt is likely to differ from this one.
        """
        if self._can_rewind(cache, len(tokens)):
            return len(tokens) - 1
        if shared >= len(tokens) / 2:  # This prompt differed from the last one there, so the next may too.
            return shared
        return max(self._documents_end(), shared)

    def _can_rewind(self, cache: ModelCache, length: int) -> bool:
        """Return whether a stored state of this many tokens can be cut back to fewer."""
        model = self._target.model
        if model.recurrent or not cache.rollback.truncates:
            return False
        # With a sliding window, llama.cpp stores only the tokens of the last window.
        outgrows_window = 0 < model.window < length
        return not outgrows_window

    def _save(self, cache: ModelCache, slot: int, origin: str) -> None:
        try:
            write_state(self._path, origin, partial(cache.save, slot))
        except OSError as error:
            self._reporter.notice(f"The prompt cache {self._path} is not written: {error.strerror}.")

    def _origin(self, cache: ModelCache) -> str:
        """Describe all that a state depends on. A file with another description is not used."""
        target = self._target
        cells = None if target.sizing.survives_resizing else cache.context.size.cells
        return repr((_VERSION, target.profile.origin, target.profile.kernels, cells))

    def _exact_length(self, cache: ModelCache, length: int) -> int:
        """Return the most tokens, up to `length`, that can be reused without changing the text.

        Where the width of a batch changes its rounding, that is a whole number of batches.
        """
        profile = self._target.profile
        if profile.kernels != STOCK and profile.width_invariant:
            return length
        return length - length % cache.batch_rows
