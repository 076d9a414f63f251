"""Choosing the kind of cache for a model."""

from .binding.model import STOCK, Model
from .cache.decoder import Follower
from .cache.llama_cache import LlamaCache
from .cache.model_cache import ModelCache
from .cache.rollback import REPLAY, Rollback
from .cache.sizing import Sizing
lazy from .hybrid.cache import HybridCache

# In these, `hybrid/graph.py` knows every node that depends on a row's place in its sequence.
_HYBRIDS = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp", "lfm2", "lfm2moe", "lfm3")


def can_replay(model: Model) -> bool:
    """Whether the model can run with a memory of our own. The first-use check then tests that it does."""
    return model.placement.kernels != STOCK and model.architecture in _HYBRIDS


def new_cache(
    model: Model,
    rollback: Rollback,
    sizing: Sizing,
    cell_invariant: bool = False,
    follower: Follower | None = None,
) -> ModelCache:
    if rollback is REPLAY:
        return HybridCache(model, sizing, follower)
    return LlamaCache(model, rollback, sizing, cell_invariant, follower=follower)
