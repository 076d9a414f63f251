"""Running a model outside the engine's steps."""

from collections.abc import Callable

from .protocols import Cache, Feed, Logits
from .tree import Node

_COMPARED_AT_ONCE = 256  # tokens; Python compares two lists far faster than it loops over them


def prefill(
    cache: Cache, slot: int, tokens: list[int], progress: Callable[[int, int], None] | None = None
) -> None:
    """Evaluate, in chunks, whatever the slot lacks of these tokens."""
    cached = cache.length(slot)
    done = cached
    while done < len(tokens):
        if progress:
            progress(done - cached, len(tokens) - cached)
        chunk = tokens[done : done + cache.chunk(slot, tokens)]
        cache.evaluate([Feed(slot, chunk)])
        done = cache.length(slot)


def logits_of(cache: Cache, tokens: list[int], nodes: list[Node]) -> Logits:
    """Return a row of logits for each node of a tree whose root is the last of these tokens."""
    slot = cache.open(tokens)
    try:
        cache.reserve({slot: len(tokens) + len(nodes) - 1}, 0)
        uncached = len(tokens) - cache.length(slot)
        room_beside_guesses = min(cache.chunk(slot, tokens), cache.batch_rows - len(nodes) + 1)
        if uncached > room_beside_guesses:
            prefill(cache, slot, tokens[:-1])
        text = tokens[cache.length(slot) : -1]
        [logits] = cache.evaluate([Feed(slot, text, nodes)])
        return logits.copy()
    finally:
        cache.release(slot)


def common_length(first: list[int], second: list[int]) -> int:
    """Return the length of the longest prefix that both lists have."""
    length = min(len(first), len(second))
    for start in range(0, length, _COMPARED_AT_ONCE):
        end = min(start + _COMPARED_AT_ONCE, length)
        if first[start:end] != second[start:end]:
            return next(index for index in range(start, end) if first[index] != second[index])
    return length
