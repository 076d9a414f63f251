"""The child process that measures a `Profile`. It names each stage, so that a crash rules out only that."""

from pathlib import Path

import numpy as np

from ...base.cores import Crowding, thread_choices, usable_cores
from ...base.errors import SpecdecError
from ...engine.protocols import MAX_WIDTH, Logits
from ..binding.model import STOCK, Model
from ..cache.rollback import CHAIN, CHECKPOINT, NO_ROLLBACK, REPLAY, SNAPSHOTS, TREE, Rollback
from ..caches import can_replay
from . import checks, timing
from .child import (
    COMPILING,
    HEAD_STAGE,
    KERNELS_STAGE,
    MODEL_STAGE,
    SHARING_STAGE,
    Probe,
    answer_parent,
    enter,
    show,
)
from .profile import Profile
from .trials import PROMPT_TOKENS, REPACKING_WIDTH, chain_logits, sample_tokens, small_cache
lazy from .kernel_tuning import tune_kernels

_WORTH_TUNING = 50_000_000  # bytes; a smaller model stays in the CPU's caches


def measure(probe: Probe) -> Profile:
    show("Loading the model for its first-use check", 0.0)
    has_own_head = probe.head_shards == probe.shards and HEAD_STAGE not in probe.failed
    model = Model([Path(shard) for shard in probe.shards], probe.placement, with_head=has_own_head)
    tokens = sample_tokens(model)
    has_our_kernels = model.placement.kernels != STOCK
    candidates = _rollbacks_to_try(model, probe)
    tuned = None
    if has_our_kernels:
        enter(KERNELS_STAGE)
        show(COMPILING, 0.1)
        if sum(Path(shard).stat().st_size for shard in probe.shards) >= _WORTH_TUNING:
            tuned = tune_kernels(model)
            model = tuned.model
        show(COMPILING, 0.45)
        checks.check_kernels(model, tokens[:8], own_memory=REPLAY in candidates)

    enter(MODEL_STAGE)
    show("Checking that guesses roll back", 0.55)
    with small_cache(model, REPLAY if REPLAY in candidates else NO_ROLLBACK) as cache:
        plain = checks.plain_logits(cache, tokens)
        cache.forget()
        batched = chain_logits(cache, tokens[:PROMPT_TOKENS], tokens[PROMPT_TOKENS:][: MAX_WIDTH - 1])
        left_to_llama_cpp = bool(cache.context.hook and cache.context.hook.declined)
    if not np.isfinite(plain.max()) or not np.ptp(plain):
        raise SpecdecError(f"{probe.shards[0]} gives no usable output, so it is damaged", "download it again")
    rounding = checks.distance(batched[: len(plain)], plain)
    if checks.is_only_rounding(batched[: len(plain)], plain):
        rollback, is_exact = checks.find_rollback(model, candidates, tokens, plain, rounding)
    else:
        rollback, is_exact = NO_ROLLBACK, True
    width_invariant = is_exact and not rounding and not left_to_llama_cpp
    show("Checking that guesses roll back", 0.7)
    shares_passes = False
    cell_invariant = False
    may_be_exact = has_our_kernels and width_invariant and rollback.takes_trees
    # Where the text is not promised to be that of `--plain`, a little more rounding takes nothing away.
    may_round = model.placement.gpu_layers > 0 or not width_invariant
    if (may_be_exact or may_round) and rollback is not NO_ROLLBACK and SHARING_STAGE not in probe.failed:
        shared = checks.logits_beside_another(model, rollback, tokens, keep_branches=may_be_exact)
        cell_invariant = may_be_exact and checks.distance(shared, plain) == 0
        shares_passes = cell_invariant or (may_round and checks.is_only_rounding(shared, plain))

    enter(MODEL_STAGE)
    show("Measuring the cost of a pass", 0.8)
    crowding = Crowding()
    if tuned and probe.yields_cores:
        model = timing.on_fastest_threads(model, rollback, tokens, thread_choices())
    with small_cache(model, rollback) as cache:
        seconds, expert_bytes, expert_byte_seconds = timing.time_widths(cache, tokens)
        checkpoint_seconds = timing.time_checkpoint(cache)
        at_same_width = min(timing.time_pass(cache, tokens[:2]) for _ in range(3))
    # An RPC server may run on this very machine, where it would count as another program.
    disturbed = not probe.offload.rpc and crowding.free_cpus()[0] < min(probe.threads, usable_cores())

    return Profile(
        kernels=model.placement.kernels,
        threads=model.placement.threads,
        schedule=model.placement.schedule,
        repack_saving=tuned.saving_of_a_pass(expert_bytes[REPACKING_WIDTH]) if tuned else 0.0,
        rollback=rollback,
        width_invariant=width_invariant,
        cell_invariant=cell_invariant,
        shares_passes=shares_passes,
        rounding=rounding,
        seconds=timing.with_host_work(seconds, model),
        expert_bytes=list(expert_bytes.items()),
        expert_byte_seconds=expert_byte_seconds,
        checkpoint_seconds=checkpoint_seconds,
        rebuild_seconds=max(seconds[2] - at_same_width, 0.0),
        disturbed=disturbed,
        predictions=_predictions(model, tokens, batched),
        head_seconds=_try_head(model, probe, rollback, tokens),
        failed=probe.failed,
    )


def _rollbacks_to_try(model: Model, probe: Probe) -> list[Rollback]:
    """The cheapest comes first. Those that have crashed are left out."""
    if can_replay(model) and REPLAY.name not in probe.failed:
        return [REPLAY]
    kinds = [SNAPSHOTS, CHECKPOINT] if model.recurrent else [TREE, CHAIN, CHECKPOINT]
    return [rollback for rollback in kinds if rollback.name not in probe.failed]


def _try_head(model: Model, probe: Probe, rollback: Rollback, tokens: list[int]) -> list[tuple[int, float]]:
    """Return the seconds of the head's step by width, or nothing if there is no head to use."""
    if not probe.head_shards or HEAD_STAGE in probe.failed or rollback is NO_ROLLBACK:
        return []
    enter(HEAD_STAGE)
    show("Trying the head", 0.95)
    head_model = model
    if probe.head_shards != probe.shards:
        head_model = Model([Path(shard) for shard in probe.head_shards], model.placement, with_head=True)
    return timing.with_host_work(timing.time_head(model, head_model, rollback, tokens), model)


def _predictions(model: Model, tokens: list[int], logits: Logits) -> dict[str, str]:
    """The likeliest token after each start of the sample text.

    The key is that start's length in bytes without blanks, so that models with other tokenizers compare.
    """
    pieces = [model.tokenizer.piece(token) for token in tokens]
    predictions = {}
    for length, row in enumerate(logits, PROMPT_TOKENS):
        start = b"".join(pieces[:length]).replace(b" ", b"")
        predictions[str(len(start))] = model.tokenizer.piece(int(row.argmax())).decode("latin-1")
    return predictions


if __name__ == "__main__":
    answer_parent(measure)
