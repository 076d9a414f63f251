"""The child process that measures a `Profile`."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...base.cores import Crowding, usable_cores
from ...base.errors import SpecdecError
from ...engine.prefill import logits_of
from ...engine.protocols import MAX_WIDTH, Feed, Logits
from ...engine.tree import Node, chain, depth_first
from ...kernels.ggml import KernelsUnavailable
from ..binding import hooking
from ..binding.model import STOCK, Model
from ..cache.model_cache import ModelCache, Sizing
from ..cache.rollback import CHAIN, CHECKPOINT, NONE, SNAPSHOTS, TREE, Rollback
from ..heads.head import new_head
from ..heads.headed_cache import HeadedCache
from .audit import audit_kernels
from .child import HEAD, KERNELS, MODEL, SHARING, Probe, answer_parent, enter
from .profile import Profile

_TEXT = (
    "To make a cup of tea, first bring some water to a boil. Then pour the water over the tea bag, let it "
    "steep for a few minutes, and add milk or sugar if you like. To make a cup of coffee, grind the beans."
)
_PROMPT, _COMPARED = 4, 12  # tokens before those whose logits are compared, and how many are
_MOST_ROUNDING = 0.3  # of the logits' spread
_TIMING_SECONDS = 2.5
_WORTH_SCHEDULING = 50_000_000  # bytes; a smaller model stays in the CPU's caches
_WORTH_REPACKING = 0.05  # of a pass


def measure(probe: Probe) -> Profile:
    own_head = probe.head_shards == probe.shards and HEAD not in probe.failed
    model = Model([Path(each) for each in probe.shards], probe.placement, with_head=own_head)
    tokens, repack_saving = _sample_tokens(model), 0.0
    if model.placement.kernels != STOCK:
        enter(KERNELS)
        if large := sum(Path(each).stat().st_size for each in probe.shards) >= _WORTH_SCHEDULING:
            model = _with_fastest_schedule(model, tokens)
        _check_kernels(model, tokens[:8])
        if large:
            model, repack_saving = _repacked_if_faster(model, tokens[:8])
    enter(MODEL)
    with _cached(model, NONE) as plain:
        [alone] = _walk(plain, [tokens], guessing=False)
        plain.forget()
        together = _evaluate_chain(plain, tokens[:_PROMPT], tokens[_PROMPT : _PROMPT + MAX_WIDTH - 1])
        declined = bool(plain.context.hook and plain.context.hook.declined)
    if not np.isfinite(alone.max()) or not np.ptp(alone):
        raise SpecdecError(f"{probe.shards[0]} gives no usable output, so it is damaged; download it again")
    rounding = _distance(together[:_COMPARED], alone)
    rollback, exact = NONE, True
    if _is_rounding(together[:_COMPARED], alone):
        rollback, exact = _find_rollback(model, probe, tokens, alone, rounding)
    width_invariant = exact and not rounding and not declined
    ours = model.placement.kernels != STOCK and SHARING not in probe.failed
    cell_invariant = ours and width_invariant and rollback is TREE and _shares_passes(model, tokens, alone)
    enter(MODEL)
    crowding = Crowding()
    with _cached(model, rollback) as cache:
        (seconds, novelty_seconds), checkpoint_seconds = _time_passes(cache, tokens), _time_checkpoint(cache)
        repeated = min(_time_pass(cache, tokens[:1], tokens[1:2]) for _ in range(4))
    # An RPC server may run on this very machine, where it would count as another program.
    disturbed = not probe.offload.rpc and crowding.free_cpus()[0] < min(probe.threads, usable_cores())
    head_seconds = []
    if probe.head_shards and HEAD not in probe.failed and rollback is not NONE:
        enter(HEAD)
        shards = [Path(each) for each in probe.head_shards]
        head_model = model if own_head else Model(shards, model.placement, with_head=True)
        head_seconds = _time_head(model, head_model, rollback, tokens)
    return Profile(
        kernels=model.placement.kernels,
        schedule=model.placement.schedule,
        repack_saving=repack_saving,
        rollback=rollback,
        width_invariant=width_invariant,
        cell_invariant=cell_invariant,
        rounding=rounding,
        seconds=seconds,
        checkpoint_seconds=checkpoint_seconds,
        rebuild_seconds=max(dict(seconds)[2] - repeated, 0.0),
        novelty_seconds=novelty_seconds,
        disturbed=disturbed,
        predictions=_predictions(model, tokens, together),
        head_seconds=head_seconds,
        failed=probe.failed,
    )


def _predictions(model: Model, tokens: list[int], logits: Logits) -> dict[str, str]:
    """The likeliest token after each start of the text, which its length without blanks stands for."""
    pieces = [model.tokenizer.piece(token) for token in tokens]
    starts = (b"".join(pieces[: _PROMPT + row]).replace(b" ", b"") for row in range(len(logits)))
    return {
        str(len(start)): model.tokenizer.piece(int(row.argmax())).decode("latin-1")
        for start, row in zip(starts, logits)
    }


def _with_fastest_schedule(model: Model, tokens: list[int]) -> Model:
    models = [model.placed(schedule=each) for each in hooking.host_schedules(model.placement.kernels)]
    return models[int(_relative_seconds(models, tokens[:1]).argmin())]


def _repacked_if_faster(model: Model, tokens: list[int]) -> tuple[Model, float]:
    """With the share of a pass that it saves."""
    repacker = hooking.start_repacking(repacked := model.placed(), 0.0)
    with _cached(repacked, NONE) as cache:
        before = _evaluate_chain(cache, tokens[:1], tokens[1:])
        repacker.finish()
        cache.forget()
        if _distance(_evaluate_chain(cache, tokens[:1], tokens[1:]), before):
            raise KernelsUnavailable("their logits change when the weights are repacked")
    saving = 1 - float(_relative_seconds([model, repacked], tokens)[1])
    return (repacked, saving) if saving >= _WORTH_REPACKING else (model, 0.0)


def _relative_seconds(models: list[Model], tokens: list[int]) -> NDArray[np.float64]:
    """Of a pass, against the first model's.

    They take turns, since the speed of memory drifts. The first turn compiles, and does not count.
    """
    with contextlib.ExitStack() as stack:
        caches = [stack.enter_context(_cached(each, CHAIN)) for each in models]
        turns, deadline = list[list[float]](), math.inf
        while len(turns) < 4 or (len(turns) < 12 and time.perf_counter() < deadline):
            turns.append([_time_pass(cache, tokens[:1], tokens[1:]) for cache in caches])
            deadline = min(deadline, time.perf_counter() + _TIMING_SECONDS / 2)
    seconds = np.array(turns[1:])
    return np.asarray(np.median(seconds / seconds[:, :1], axis=0))


def _check_kernels(model: Model, tokens: list[int]) -> None:
    """Each kernel alone, and then all of them through the hook."""
    stock = audit_kernels(model, tokens)
    with _cached(model, NONE) as hooked:
        ours = _evaluate_chain(hooked, tokens[:1], tokens[1:])
        if np.isfinite(stock.max()) and not _is_rounding(ours, stock):
            raise KernelsUnavailable("their logits are far from llama.cpp's")


def _find_rollback(
    model: Model, probe: Probe, tokens: list[int], alone: Logits, rounding: float
) -> tuple[Rollback, bool]:
    """The cheapest way that gives the logits of plain decoding, and whether it does so to the bit."""
    for rollback in (*((SNAPSHOTS,) if model.recurrent else (TREE, CHAIN)), CHECKPOINT):
        if rollback.name in probe.failed:
            continue
        enter(rollback.name)
        with _cached(model, rollback) as cache:
            logits_of(cache, tokens[:1], [Node(tokens[0])])
            if rollback.snapshots and not cache.context.snapshots:
                continue
            cache.forget()
            distance = _distance(_walk(cache, [tokens], guessing=True)[0], alone)
        if distance <= 3 * rounding:
            return rollback, not distance
    return NONE, True


def _shares_passes(model: Model, tokens: list[int], alone: Logits) -> bool:
    """Whether a sequence gets the same logits among another's cells, with accepted branches kept."""
    enter(SHARING)
    with contextlib.closing(ModelCache(model, TREE, Sizing(256, slots=2), cell_invariant=True)) as cache:
        return not _distance(_walk(cache, [tokens[:2] + tokens[:1:-1], tokens], guessing=True)[1], alone)


def _walk(cache: ModelCache, texts: list[list[int]], guessing: bool) -> list[Logits]:
    """Each text's logits after its prompt: token by token, or in rounds of right and wrong guesses."""
    slots, rows, stride = [], [list[Logits]() for _ in texts], 3 if guessing else 1
    for text in texts:
        slots.append(slot := cache.open(text[:_PROMPT]))
        cache.reserve({slot: _PROMPT + _COMPARED + MAX_WIDTH}, 0)
    for length in range(_PROMPT, _PROMPT + _COMPARED, stride):
        feeds, paths = [], []
        for slot, text in zip(slots, texts):
            first, second, third = text[length : length + 3]
            root, *guesses = chain(text[length - 1], [first, second, int(not third), first] * guessing)
            # Every other round, the right path is not the trunk.
            rival = [root.child(int(not first))] if cache.takes_trees and length % 2 else []
            feeds.append(
                Feed(slot, text[cache.length(slot) : length - 1], depth_first([root, *rival, *guesses]))
            )
            paths.append([root, *guesses[:2]])
        for feed, path, logits, own in zip(feeds, paths, cache.evaluate(feeds), rows):
            own += (logits[feed.nodes.index(node)].copy() for node in path)
            cache.commit(feed.slot, [node.token for node in path[1:]])
    for slot in slots:
        cache.release(slot)
    return [np.stack(each) for each in rows]


def _time_passes(cache: ModelCache, tokens: list[int]) -> tuple[list[tuple[int, float]], float]:
    """The best of several passes at each width, and what the first pass of a width costs more.

    llama.cpp's curves have steps, so they get more widths.
    """
    ours = cache.model.placement.kernels != STOCK
    widths = [1, 2, 3, 4, 6, 8, 12, 16] if ours else [*range(1, 9), 12, 16]
    best, first = dict.fromkeys(widths, np.inf), dict[int, float]()
    deadline = time.perf_counter() + _TIMING_SECONDS
    for repeat in range(8):
        if repeat >= 2 and time.perf_counter() > deadline:
            break
        for width in widths:
            best[width] = min(best[width], _time_pass(cache, tokens[:1], tokens[1:width]))
        first = first or dict(best)
    # A server is asked about each new shape. Elsewhere the difference is only noise.
    novelty = float(np.median([first[each] - best[each] for each in widths])) * bool(
        cache.model.placement.offload.rpc
    )
    # Noise only adds time, and on our kernels a narrower pass never costs more than a wider one.
    for width in widths if ours else [1]:
        best[width] = min(seconds for other, seconds in best.items() if other >= width)
    best[MAX_WIDTH] = best[16] + 2 * max(best[16] - best[8], 0.0)  # from there on the curve is a line
    return list(best.items()), novelty


def _time_pass(cache: ModelCache, text: list[int], guesses: list[int]) -> float:
    cache.forget()
    cache.reserve({(slot := cache.open(text)): MAX_WIDTH}, 0)
    started = time.perf_counter()
    cache.evaluate([Feed(slot, text[:-1], chain(text[-1], guesses))])
    seconds = time.perf_counter() - started
    cache.commit(slot, guesses)
    cache.release(slot)
    return seconds


def _time_checkpoint(cache: ModelCache) -> float:
    if not (cache.recurrent or cache.rollback is CHECKPOINT):
        return 0.0
    started = time.perf_counter()
    cache.context.restore(cache.context.save(0), 0)
    return time.perf_counter() - started


def _time_head(
    model: Model, head_model: Model, rollback: Rollback, tokens: list[int]
) -> list[tuple[int, float]]:
    head = new_head(head_model, model, rollback, Sizing(256))
    target, best = HeadedCache(model, rollback, Sizing(256), head), {1: np.inf, MAX_WIDTH: np.inf}
    for width in [*best] * 3:
        text = tokens[: width + 1]
        target.forget()
        target.reserve({(slot := target.open(text)): len(text)}, 0)
        target.evaluate([Feed(slot, text[:-1])])
        head.follow(slot, text[:1])
        head.reserve({slot: len(text)}, MAX_WIDTH)
        started = time.perf_counter()
        [logits] = head.evaluate([Feed(slot, text[head.length(slot) : -1], [Node(text[-1])])])
        best[width] = min(best[width], time.perf_counter() - started)
        if not np.isfinite(logits.max()):
            raise SpecdecError("its output is not a number, so it is damaged")
        target.release(slot)
    return list(best.items())


def _sample_tokens(model: Model) -> list[int]:
    tokenizer = model.tokenizer
    tokens = [tokenizer.bos or 0] * tokenizer.wants_bos + tokenizer.encode(_TEXT, control=False)
    if len(tokens) < 2:
        raise SpecdecError(
            "the model's tokenizer cannot spell plain text, so the file is damaged; download it again"
        )
    return tokens * (1 + (_PROMPT + MAX_WIDTH) // len(tokens))


@contextlib.contextmanager
def _cached(model: Model, rollback: Rollback) -> Iterator[ModelCache]:
    with contextlib.closing(ModelCache(model, rollback, Sizing(256))) as cache:
        yield cache


def _evaluate_chain(cache: ModelCache, text: list[int], guesses: list[int]) -> Logits:
    return logits_of(cache, text, chain(text[-1], guesses))


def _is_rounding(first: Logits, second: Logits) -> bool:
    """False where llama.cpp computes something else for a batch than for single tokens."""
    usable = np.isfinite(second)
    return bool(np.std(first[usable] - second[usable]) <= _MOST_ROUNDING * np.std(second[usable]))


def _distance(first: Logits, second: Logits) -> float:
    """The largest difference, leaving out the tokens that a model always rules out."""
    return float(np.abs(np.subtract(first, second, where=first != second, out=np.zeros_like(first))).max())


if __name__ == "__main__":
    answer_parent(measure)
