"""Running a model outside the engine's steps."""

from collections.abc import Callable

from .protocols import Cache, Feed, Logits
from .tree import Node


def prefill(
    cache: Cache, slot: int, tokens: list[int], progress: Callable[[int, int], None] | None = None
) -> None:
    """Evaluate, in chunks, whatever the slot lacks of these tokens."""
    first = cache.length(slot)
    while (done := cache.length(slot)) < len(tokens):
        if progress:
            progress(done - first, len(tokens) - first)
        cache.evaluate([Feed(slot, tokens[done : done + cache.chunk(slot, tokens)])])


def logits_of(cache: Cache, tokens: list[int], nodes: list[Node]) -> Logits:
    """A row for each node of a tree whose root is the last of these tokens."""
    slot = cache.open(tokens)
    try:
        cache.reserve({slot: len(tokens) + len(nodes) - 1}, 0)
        uncached = len(tokens) - cache.length(slot)
        if uncached > min(cache.chunk(slot, tokens), cache.batch_rows - len(nodes) + 1):
            prefill(cache, slot, tokens[:-1])
        return cache.evaluate([Feed(slot, tokens[cache.length(slot) : -1], nodes)])[0].copy()
    finally:
        cache.release(slot)


def common_length(first: list[int], second: list[int]) -> int:
    """Of the longest prefix that both have."""
    differences = (index for index, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differences, min(len(first), len(second)))
