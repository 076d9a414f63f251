"""What the checks and the timings of the first-use check have in common."""

import contextlib

from ...base.errors import SpecdecError
from ...engine.prefill import logits_of
from ...engine.protocols import MAX_WIDTH, Logits
from ...engine.tree import chain
from ..binding.model import Model
from ..cache.model_cache import ModelCache
from ..cache.rollback import Rollback
from ..cache.sizing import Sizing
from ..caches import new_cache

SMALL = Sizing(limit=256)
PROMPT_TOKENS = 4  # The sample's first tokens stand for a prompt, and logits are compared after them.
REPACKING_WIDTH = 4  # What repacking saves is measured at this width, which is a usual one.
_SAMPLE = (
    "To make a cup of tea, first bring some water to a boil. Then pour the water over the tea bag, let it "
    "steep for a few minutes, and add milk or sugar if you like. To make a cup of coffee, grind the beans."
)


def sample_tokens(model: Model) -> list[int]:
    """A built-in text, with enough tokens for a prompt and the widest pass."""
    tokenizer = model.tokenizer
    tokens = tokenizer.encode(_SAMPLE, control=False)
    if tokenizer.wants_bos:
        tokens.insert(0, tokenizer.bos or 0)
    if len(tokens) < 2:
        raise SpecdecError(
            "the model's tokenizer cannot spell plain text, so the file is damaged", "download it again"
        )
    return tokens * (1 + (PROMPT_TOKENS + MAX_WIDTH) // len(tokens))


def small_cache(model: Model, rollback: Rollback) -> contextlib.closing[ModelCache]:
    return contextlib.closing(new_cache(model, rollback, SMALL))


def chain_logits(cache: ModelCache, text: list[int], guesses: list[int]) -> Logits:
    """The logits after the text and after each guess, from one pass."""
    return logits_of(cache, text, chain(text[-1], guesses))
