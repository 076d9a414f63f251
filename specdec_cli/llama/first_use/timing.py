"""What a model's passes cost on this machine."""

import contextlib
import math
from collections.abc import Callable
from itertools import combinations
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...base.errors import SpecdecError
from ...engine.protocols import MAX_WIDTH, Feed, Logits
from ...engine.tree import Node, chain
from ..binding.context import Row
from ..binding.model import STOCK, Model
from ..cache.model_cache import ModelCache
from ..cache.rollback import CHECKPOINT, SNAPSHOTS, Rollback
from ..caches import new_cache
from ..heads.assistant import Assistant
from ..heads.block_decoder import BlockDecoder
from ..heads.kinds import AnyHead, new_head
from .trials import REPACKING_WIDTH, SMALL, small_cache

_TIMING_SECONDS = 2.5
_WORTH_MORE_THREADS = 0.9  # Slow cores join only if a pass then takes less than this share of the time.
_NARROW_WIDTHS = (1, 2, 3, 4)
_OUR_WIDTHS = (*_NARROW_WIDTHS, 6, 8, 16)
_STOCK_WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)  # llama.cpp's curves have steps, so they get more points.
# Python's work around a pass, in seconds: once, for each row, and for each logit that it scans in a row.
_HOST_PASS_SECONDS = 400e-6
_HOST_ROW_SECONDS = 60e-6
_HOST_LOGIT_SECONDS = 0.8e-9


class PassCosts(NamedTuple):
    seconds: dict[int, float]  # by width
    expert_bytes: dict[int, float]  # by width
    expert_byte_seconds: float


def on_fastest_threads(model: Model, rollback: Rollback, tokens: list[int], choices: list[int]) -> Model:
    """Return the model on the best of these numbers of threads, which are in rising order.

    Our kernels let fast cores take over the tasks of slow ones, so slow ones help unless memory is the limit.
    """
    if len(choices) == 1:
        return model
    seconds = dict.fromkeys(choices, math.inf)
    with contextlib.ExitStack() as stack:
        rivals = [model.placed(threads=threads, yields_cores=False) for threads in choices]
        caches = [stack.enter_context(small_cache(rival, rollback)) for rival in rivals]
        for threads, cache in [*zip(choices, caches)] * 5:
            seconds[threads] = min(seconds[threads], time_pass(cache, tokens[:REPACKING_WIDTH]))
    best = choices[0]
    for threads in choices:
        if seconds[threads] < _WORTH_MORE_THREADS * seconds[best]:
            best = threads
    return model.placed(threads=best)


def time_widths(cache: ModelCache, tokens: list[int]) -> PassCosts:
    """Time the fastest of several passes at each width. A slow model repeats only the narrow ones."""
    has_our_kernels = cache.model.placement.kernels != STOCK
    widths = _OUR_WIDTHS if has_our_kernels else _STOCK_WIDTHS
    best = dict.fromkeys(widths, math.inf)
    expert_bytes: dict[int, float] = {}
    if cache.model.placement.gpu_layers:
        # A GPU compiles or loads the programs of each width at its first use, which can take seconds.
        for width in widths:
            time_pass(cache, tokens[:width])
    deadline = perf_counter() + _TIMING_SECONDS
    for repeat in range(8):
        is_late = repeat > 0 and perf_counter() > deadline
        for width in _NARROW_WIDTHS if is_late else widths:
            best[width] = min(best[width], time_pass(cache, tokens[:width]))
            expert_bytes[width] = cache.expert_bytes
        if is_late:
            break
    # Noise only adds time, and on our kernels a narrower pass never costs more than a wider one.
    for width in widths if has_our_kernels else [1]:
        best[width] = min(seconds for other, seconds in best.items() if other >= width)
    byte_seconds = _time_expert_byte(cache, tokens) if expert_bytes[1] else 0.0
    if has_our_kernels:
        # Apart from its experts, a further row never costs less than the one before it.
        of_experts = {width: size * byte_seconds for width, size in expert_bytes.items()}
        rest = _lower_hull({width: best[width] - of_experts[width] for width in widths})
        best = {width: rest[width] + of_experts[width] for width in widths}
    for curve in (best, expert_bytes):
        curve[MAX_WIDTH] = curve[16] + 2 * max(curve[16] - curve[8], 0.0)  # From width 8 on, it is a line.
    return PassCosts(best, expert_bytes, byte_seconds)


def with_host_work(seconds: dict[int, float], model: Model) -> list[tuple[int, float]]:
    """Add Python's work to a device's times. On a fast GPU, it can cost more than a guess is worth."""
    if not model.placement.gpu_layers:
        return list(seconds.items())
    row_seconds = _HOST_ROW_SECONDS + _HOST_LOGIT_SECONDS * model.tokenizer.size
    return [(width, alone + _HOST_PASS_SECONDS + width * row_seconds) for width, alone in seconds.items()]


def _lower_hull(curve: dict[int, float]) -> dict[int, float]:
    """Lower each point that lies above the straight line between two others, as only noise put it there."""
    hull = dict(curve)
    for left, middle, right in combinations(sorted(curve), 3):
        on_line = np.interp(middle, (left, right), (curve[left], curve[right]))
        hull[middle] = min(hull[middle], float(on_line))
    return hull


def _time_expert_byte(cache: ModelCache, tokens: list[int]) -> float:
    """The seconds that a further byte of experts adds. Rows of one token share most of their experts."""
    varied = tokens[:8]
    alike = tokens[7:8] * 8
    ratios = []
    for _ in range(3):
        added_seconds = time_pass(cache, varied)
        added_bytes = cache.expert_bytes
        added_seconds -= time_pass(cache, alike)
        added_bytes -= cache.expert_bytes
        ratios.append(added_seconds / added_bytes if added_bytes > 0 else 0.0)
    return max(float(np.median(ratios)), 0.0)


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
