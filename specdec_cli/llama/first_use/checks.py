"""Which ways of running a model give the right logits. Plain decoding, a token at a time, is the standard."""

import contextlib
from dataclasses import replace

import numpy as np

from ...engine.protocols import MAX_WIDTH, Feed, Logits
from ...engine.tree import Node, chain, depth_first
from ...kernels.ggml import KernelsUnavailable
from ..binding.model import Model
from ..cache.model_cache import ModelCache
from ..cache.rollback import NO_ROLLBACK, REPLAY, Rollback
from ..caches import new_cache
from .audit import audit_kernels
from .child import SHARING_STAGE, enter
from .trials import PROMPT_TOKENS, SMALL, chain_logits, small_cache

COMPARED_TOKENS = 9  # in three rounds of guesses
_MOST_REROUTED_ROWS = 2  # A faulty rollback spoils at least a round, which is three rows.
_MOST_ROUNDING = 0.3  # as a share of the logits' spread


def check_kernels(model: Model, tokens: list[int], own_memory: bool) -> None:
    """Compare our kernels with llama.cpp's, first one at a time and then all together through the hook."""
    stock = audit_kernels(model, tokens)
    if own_memory:
        enter(REPLAY.name)
    with small_cache(model, REPLAY if own_memory else NO_ROLLBACK) as cache:
        ours = chain_logits(cache, tokens[:1], tokens[1:])
    if np.isfinite(stock.max()) and not is_only_rounding(ours, stock):
        raise KernelsUnavailable("their logits are far from llama.cpp's")


def plain_logits(cache: ModelCache, tokens: list[int]) -> Logits:
    [logits] = _decode(cache, [tokens], guessing=False)
    return logits


def find_rollback(
    model: Model, candidates: list[Rollback], tokens: list[int], plain: Logits, rounding: float
) -> tuple[Rollback, bool]:
    """Return the cheapest rollback that gives the plain logits, and whether it does so to the bit."""
    for rollback in candidates:
        enter(rollback.name)
        with small_cache(model, rollback) as cache:
            cache.reserve({0: 1}, 0)
            cache.release(0)
            if rollback.snapshots and not cache.context.snapshots:
                continue
            [logits] = _decode(cache, [tokens], guessing=True)
        if is_within_rounding(logits, plain, rounding, has_experts=bool(model.setting("expert_count"))):
            return rollback, distance(logits, plain) == 0
        if rollback is REPLAY:  # The plain logits were from our memory too, so the check must start again.
            raise KernelsUnavailable("their recurrent layers give other logits after guesses")
    return NO_ROLLBACK, True


def logits_beside_another(model: Model, rollback: Rollback, tokens: list[int], keep_branches: bool) -> Logits:
    """What becomes of `plain_logits` in passes that are shared with another sequence."""
    enter(SHARING_STAGE)
    neighbour = tokens[:2] + tokens[:1:-1]  # It starts alike, and then runs backwards.
    sizing = replace(SMALL, slots=2)
    with contextlib.closing(new_cache(model, rollback, sizing, cell_invariant=keep_branches)) as cache:
        _, logits = _decode(cache, [neighbour, tokens], guessing=True)
    return logits


def is_within_rounding(logits: Logits, plain: Logits, rounding: float, has_experts: bool) -> bool:
    """Whether the logits moved about as little as `rounding`, which is how far a wider batch moves them."""
    distances = sorted(map(distance, logits, plain, strict=True))
    if has_experts and rounding and is_only_rounding(logits, plain):
        # Rounding can send a token to another expert, which moves that row much further than the rest.
        del distances[-_MOST_REROUTED_ROWS:]
    return all(moved <= 3 * rounding for moved in distances)


def is_only_rounding(first: Logits, second: Logits) -> bool:
    """This is False where llama.cpp computes something else for a batch than for single tokens."""
    usable = np.isfinite(second)
    return bool(np.std(first[usable] - second[usable]) <= _MOST_ROUNDING * np.std(second[usable]))


def distance(first: Logits, second: Logits) -> float:
    """The largest difference. A token that both rule out, with minus infinity, has none."""
    differences = np.subtract(first, second, where=first != second, out=np.zeros_like(first))
    return float(np.abs(differences).max())


def _decode(cache: ModelCache, texts: list[list[int]], guessing: bool) -> list[Logits]:
    """Return each text's logits after its prompt, got token by token or in rounds of guesses."""
    slots = []
    for text in texts:
        slots.append(cache.open(text[:PROMPT_TOKENS]))
        cache.reserve({slots[-1]: PROMPT_TOKENS + COMPARED_TOKENS + MAX_WIDTH}, 0)
    rows: list[list[Logits]] = [[] for _ in texts]
    for length in range(PROMPT_TOKENS, PROMPT_TOKENS + COMPARED_TOKENS, 3 if guessing else 1):
        feeds = []
        right_paths = []
        for slot, text in zip(slots, texts):
            if guessing:
                nodes, right_path = _tree_after(
                    text, length, with_rival=cache.takes_trees and length % 2 == 1
                )
            else:
                nodes = right_path = [Node(text[length - 1])]
            feeds.append(Feed(slot, text[cache.length(slot) : length - 1], nodes))
            right_paths.append(right_path)
        for feed, right_path, logits, own_rows in zip(feeds, right_paths, cache.evaluate(feeds), rows):
            own_rows += [logits[feed.nodes.index(node)].copy() for node in right_path]
            cache.commit(feed.slot, [node.token for node in right_path[1:]])
    for slot in slots:
        cache.release(slot)
    return [np.stack(own_rows) for own_rows in rows]


def _tree_after(text: list[int], length: int, with_rival: bool) -> tuple[list[Node], list[Node]]:
    """Return a root with two right guesses and two wrong ones below them, and the right path.

    A rival is one more wrong guess that comes first, so that the right path is not the trunk.
    """
    first, second, third = text[length : length + 3]
    root, *guesses = chain(text[length - 1], [first, second, _other_than(third), first])
    rivals = [root.child(_other_than(first))] if with_rival else []
    return depth_first([root, *rivals, *guesses]), [root, *guesses[:2]]


def _other_than(token: int) -> int:
    return 1 if token == 0 else 0
