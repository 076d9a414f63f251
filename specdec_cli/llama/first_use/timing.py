"""What a model's passes cost on this machine, and which way of running our kernels is the fastest."""

import contextlib
import math
from collections.abc import Callable
from time import perf_counter

import numpy as np

from ...base.errors import SpecdecError
from ...engine.protocols import MAX_WIDTH, Feed, Logits
from ...engine.tree import Node, chain
from ..binding import hooking
from ..binding.context import Row
from ..binding.model import STOCK, Model
from ..cache.model_cache import ModelCache
from ..cache.rollback import CHAIN, CHECKPOINT, SNAPSHOTS, Rollback
from ..caches import new_cache
from ..heads.assistant import Assistant
from ..heads.block_decoder import BlockDecoder
from ..heads.kinds import AnyHead, new_head
from .trials import SMALL, small_cache

_TIMING_SECONDS = 2.5
_OUR_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_STOCK_WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)  # llama.cpp's curves have steps, so they get more points.


def with_fastest_schedule(model: Model, tokens: list[int]) -> Model:
    models = [model.placed(schedule=schedule) for schedule in hooking.host_schedules(model.placement.kernels)]
    seconds = relative_seconds(models, tokens[:1])
    return models[seconds.index(min(seconds))]


def relative_seconds(models: list[Model], tokens: list[int]) -> list[float]:
    """The time of each model's pass over these tokens, as a multiple of the first model's.

    They take turns, since the speed of memory drifts. The first turn compiles, and does not count.
    """
    with contextlib.ExitStack() as stack:
        caches = [stack.enter_context(small_cache(model, CHAIN)) for model in models]
        turns: list[list[float]] = []
        deadline = math.inf
        while len(turns) < 4 or (len(turns) < 12 and perf_counter() < deadline):
            turns.append([time_pass(cache, tokens) for cache in caches])
            deadline = min(deadline, perf_counter() + _TIMING_SECONDS / 2)
    seconds = np.array(turns[1:])
    return [float(ratio) for ratio in np.median(seconds / seconds[:, :1], axis=0)]


def time_widths(cache: ModelCache, tokens: list[int]) -> dict[int, float]:
    """The seconds of the fastest of several passes at each width."""
    has_our_kernels = cache.model.placement.kernels != STOCK
    widths = _OUR_WIDTHS if has_our_kernels else _STOCK_WIDTHS
    best = dict.fromkeys(widths, math.inf)
    deadline = perf_counter() + _TIMING_SECONDS
    for repeat in range(8):
        if repeat >= 2 and perf_counter() > deadline:
            break
        for width in widths:
            best[width] = min(best[width], time_pass(cache, tokens[:width]))
    # Noise only adds time, and on our kernels a narrower pass never costs more than a wider one.
    for width in widths if has_our_kernels else [1]:
        best[width] = min(seconds for other, seconds in best.items() if other >= width)
    best[MAX_WIDTH] = best[16] + 2 * max(best[16] - best[8], 0.0)  # From width 8 on, the curve is a line.
    return best


def time_pass(cache: ModelCache, tokens: list[int]) -> float:
    """Time one pass over a root and a chain of guesses, in an empty cache."""
    root, *guesses = tokens
    cache.forget()
    slot = cache.open([root])
    cache.reserve({slot: MAX_WIDTH}, 0)
    started = perf_counter()
    cache.evaluate([Feed(slot, [], chain(root, guesses))])
    seconds = perf_counter() - started
    cache.commit(slot, guesses)
    cache.release(slot)
    return seconds


def time_checkpoint(cache: ModelCache) -> float:
    if cache.rollback not in (SNAPSHOTS, CHECKPOINT):
        return 0.0
    memory = cache.context.memory
    started = perf_counter()
    memory.restore(memory.save(0), 0)
    return perf_counter() - started


def time_head(model: Model, head_model: Model, rollback: Rollback, tokens: list[int]) -> dict[int, float]:
    """The seconds of a step of the head with one row, and with as many as a pass can have."""
    head = new_head(head_model, model, rollback, SMALL)
    target = new_cache(model, rollback, SMALL, follower=head)
    text = tokens[:2]
    slot = target.open(text)
    target.reserve({slot: len(text) + 2 * MAX_WIDTH}, 0)
    target.evaluate([Feed(slot, text[:1])])
    best = {1: math.inf, MAX_WIDTH: math.inf}
    for width in [*best] * 3:
        step = _head_step(head, slot, tokens[: width + 1])
        started = perf_counter()
        logits = step()
        best[width] = min(best[width], perf_counter() - started)
        if not np.isfinite(logits.max()):
            raise SpecdecError("its output is not a number, so it is damaged")
    return best


def _head_step(head: AnyHead, slot: int, text: list[int]) -> Callable[[], Logits]:
    """Return a step over all but the first token. Its states are made up, as any take the same time."""
    if isinstance(head, Assistant):
        rows = [Row(token, 1, [slot]) for token in text[1:]]
        return lambda: head.guess(rows, np.array([head.states.at(slot, 0)] * len(rows)))[0]
    head.cache.commit(slot, [])
    head.cache.rewind(slot, 1)
    head.read(slot, text[:1])
    head.cache.reserve({slot: len(text) + MAX_WIDTH}, 0)
    decoder = head.decoder
    if isinstance(decoder, BlockDecoder):

        def read_and_guess() -> Logits:
            head.read(slot, text[:-1])
            return decoder.guess_blocks({slot: text})[0]

        return read_and_guess
    return lambda: head.cache.evaluate([Feed(slot, text[1:-1], [Node(text[-1])])])[0]
