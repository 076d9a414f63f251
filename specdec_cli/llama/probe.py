"""The child process that measures a `Profile`. It reports on stdout, one JSON object a line."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ..base.errors import SpecdecError
from ..base.machine import Crowding
from ..engine.protocols import MAX_WIDTH, Logits
from ..engine.tree import Node, chain, likeliest_line_first
from ..kernels.ggml import KernelsUnavailable
from .audit import audit_kernels
from .cache import CachedModel, Rollback, Sizing
from .heads import Head, HeadedModel
from .model import STOCK, Model
from .profile import HEAD, KERNELS, MODEL, Profile, Request

_TEXT = (
    "To make a cup of tea, first bring some water to a boil. Then pour the water over the tea bag, let it "
    "steep for a few minutes, and add milk or sugar if you like. To make a cup of coffee, grind the beans."
)
_PROMPT, _COMPARED = 4, 12  # tokens before those whose logits are compared, and how many are
_MOST_ROUNDING = 0.3  # of the logits' spread
_TIMING_SECONDS = 2.5


def measure(request: Request) -> Profile:
    own_head = request.head_shards == request.shards and HEAD not in request.failed
    model = Model([Path(each) for each in request.shards], request.placement, with_head=own_head)
    tokens = _sample_tokens(model)
    if model.placement.kernels != STOCK:
        _report(stage=KERNELS)
        _check_kernels(model, tokens[:8])
    _report(stage=MODEL)
    with _cached(model, Rollback.NONE) as plain:
        text = tokens[:_PROMPT]
        plain.read(text)
        alone = np.stack([_step(plain, text, token) for token in tokens[_PROMPT : _PROMPT + _COMPARED]])
        plain.forget()
        together = _evaluate_chain(plain, tokens[:_PROMPT], tokens[_PROMPT : _PROMPT + MAX_WIDTH - 1]).copy()
        declined = bool(plain.context.hook and plain.context.hook.declined)
    if not np.isfinite(alone.max()) or not np.ptp(alone):
        raise SpecdecError(f"{request.shards[0]} gives no usable output, so it is damaged; download it again")
    rounding = _distance(together[:_COMPARED], alone)
    rollback, exact = Rollback.NONE, True
    if _is_rounding(together[:_COMPARED], alone):
        rollback, exact = _find_rollback(model, request, tokens, alone, rounding)
    _report(stage=MODEL)
    crowding = Crowding()
    with _cached(model, rollback) as cache:
        seconds, checkpoint_seconds = _time_passes(cache, tokens), _time_checkpoint(cache)
        repeated = min(_time_pass(cache, tokens[:1], tokens[1:2]) for _ in range(4))
    disturbed, head_seconds = crowding.exceeds(request.threads), []
    if request.head_shards and HEAD not in request.failed and rollback is not Rollback.NONE:
        _report(stage=HEAD)
        shards = [Path(each) for each in request.head_shards]
        head_model = model if own_head else Model(shards, model.placement, with_head=True)
        head_seconds = _time_head(model, head_model, rollback, tokens)
    return Profile(
        kernels=model.placement.kernels,
        rollback=rollback,
        width_invariant=exact and not rounding and not declined,
        rounding=rounding,
        seconds=seconds,
        checkpoint_seconds=checkpoint_seconds,
        rebuild_seconds=max(dict(seconds)[2] - repeated, 0.0),
        disturbed=disturbed,
        predictions=together.argmax(axis=1).tolist(),
        head_seconds=head_seconds,
        failed=request.failed,
    )


def _check_kernels(model: Model, tokens: list[int]) -> None:
    """Each kernel alone, and then all of them through the hook."""
    stock = audit_kernels(model, tokens)
    with _cached(model, Rollback.NONE) as hooked:
        ours = _evaluate_chain(hooked, tokens[:1], tokens[1:])
        if np.isfinite(stock.max()) and not _is_rounding(ours, stock):
            raise KernelsUnavailable("their logits are far from llama.cpp's")


def _find_rollback(
    model: Model, request: Request, tokens: list[int], alone: Logits, rounding: float
) -> tuple[Rollback, bool]:
    """The cheapest way that gives the logits of plain decoding, and whether it does so to the bit."""
    ways = (Rollback.SNAPSHOTS,) if model.recurrent else (Rollback.TREE, Rollback.CHAIN)
    for way in (*ways, Rollback.CHECKPOINT):
        if way in request.failed:
            continue
        _report(stage=way)
        with _cached(model, way) as cache:
            cache.read(tokens[:_PROMPT])
            if way is Rollback.SNAPSHOTS and not cache.context.snapshots:
                continue
            distance = _distance(_speculate(cache, tokens), alone)
        if distance <= 3 * rounding:
            return way, not distance
    return Rollback.NONE, True


def _speculate(cache: CachedModel, tokens: list[int]) -> Logits:
    """Walk the text in rounds of two right guesses and some wrong ones, and gather the right logits."""
    text, rows = tokens[:_PROMPT], list[Logits]()
    cache.read(text)
    while len(rows) < _COMPARED:
        first, second, third = tokens[len(text) : len(text) + 3]
        root, *guesses = chain(text[-1], [first, second, int(not third), first])
        # Every other round, the right line is not the one that stays cached.
        rival = [root.child(int(not first))] if cache.branches and len(rows) % 2 else []
        nodes = likeliest_line_first([root, *rival, *guesses])
        logits = cache.evaluate(text, nodes)
        rows += (logits[nodes.index(node)].copy() for node in (root, *guesses[:2]))
        text += (first, second, third)
    return np.stack(rows)


def _time_passes(cache: CachedModel, tokens: list[int]) -> list[tuple[int, float]]:
    """The best of several passes at each width. llama.cpp's curves have steps, so they get more widths."""
    ours = cache.model.placement.kernels != STOCK
    widths = [1, 2, 3, 4, 6, 8, 12, 16] if ours else [*range(1, 9), 12, 16]
    best = dict.fromkeys(widths, np.inf)
    deadline = time.perf_counter() + _TIMING_SECONDS
    for repeat in range(8):
        if repeat >= 2 and time.perf_counter() > deadline:
            break
        for width in widths:
            best[width] = min(best[width], _time_pass(cache, tokens[:1], tokens[1:width]))
    # Noise only adds time, and on our kernels a narrower pass never costs more than a wider one.
    for width in widths if ours else [1]:
        best[width] = min(seconds for other, seconds in best.items() if other >= width)
    best[MAX_WIDTH] = best[16] + 2 * max(best[16] - best[8], 0.0)  # from there on the curve is a line
    return list(best.items())


def _time_pass(cache: CachedModel, text: list[int], guesses: list[int]) -> float:
    cache.forget()
    started = time.perf_counter()
    _evaluate_chain(cache, text, guesses)
    return time.perf_counter() - started


def _time_checkpoint(cache: CachedModel) -> float:
    if not (cache.recurrent or cache.rollback is Rollback.CHECKPOINT):
        return 0.0
    started = time.perf_counter()
    cache.context.restore(cache.context.save(partial=True), partial=True)
    return time.perf_counter() - started


def _time_head(
    model: Model, head_model: Model, rollback: Rollback, tokens: list[int]
) -> list[tuple[int, float]]:
    if head_model.hidden_size != model.hidden_size:
        raise SpecdecError("it was made for a model of another width")
    head = Head(head_model, Sizing(256))
    _evaluate_chain(HeadedModel(model, rollback, Sizing(256), head), tokens[:MAX_WIDTH], [])
    best = {1: np.inf, MAX_WIDTH: np.inf}
    for width in [*best] * 3:
        best[width] = min(best[width], _time_pass(head, tokens[:width], []))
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
def _cached(model: Model, rollback: Rollback) -> Iterator[CachedModel]:
    with contextlib.closing(CachedModel(model, rollback, Sizing(256))) as cache:
        yield cache


def _step(cache: CachedModel, text: list[int], then: int) -> Logits:
    logits: Logits = cache.evaluate(text, [Node(text[-1])])[0].copy()
    text.append(then)
    return logits


def _evaluate_chain(cache: CachedModel, text: list[int], guesses: list[int]) -> Logits:
    cache.read(text)
    return cache.evaluate(text, chain(text[-1], guesses))


def _is_rounding(first: Logits, second: Logits) -> bool:
    """False where llama.cpp computes something else for a batch than for single tokens."""
    usable = np.isfinite(second)
    return bool(np.std(first[usable] - second[usable]) <= _MOST_ROUNDING * np.std(second[usable]))


def _distance(first: Logits, second: Logits) -> float:
    """The largest difference, leaving out the tokens that a model always rules out."""
    return float(np.abs(np.subtract(first, second, where=first != second, out=np.zeros_like(first))).max())


def _report(**message: object) -> None:
    print(json.dumps(message), flush=True)


if __name__ == "__main__":
    os.environ["GGML_NO_BACKTRACE"] = "1"  # or ggml starts a debugger when it aborts
    try:
        _report(profile=asdict(measure(Request(**json.loads(sys.argv[1])))))
    except (SpecdecError, KernelsUnavailable) as error:
        _report(error=str(error))
    os._exit(0)  # freeing a GPU's buffers at exit can crash, and gains nothing
