"""`specdec inspect`: will this pair work here?"""

import math
from dataclasses import dataclass

from ..base import machine
from ..base.reporting import Reporter
from ..drafters.head import HEAD_ACCEPTANCE_RATE
from ..engine.costs import Costs
from ..llama.first_use.child import KERNELS_STAGE
from ..loading.finding import Draft, run_command
from ..loading.fitting import WORKING_BYTES, Setup, least_tokens, planned_tokens
from ..loading.pair import Loaded, load_pair
from ..models.discovery import name_of
from ..models.file import ModelFile
from ..models.pairing import same_tokenizer, unfit_as_draft
from .environment import Curve, backend_name, cost_ms

_OVERHEAD = 1.15  # of a round, over its passes with an empty cache
_FREE_TOKENS = 0.17  # that lookup and recycling add to a round, for each doubling of their guesses


@dataclass
class FileFacts:
    path: str
    architecture: str
    bytes: int
    vocabulary: int
    name: str

    @staticmethod
    def of(file: ModelFile) -> FileFacts:
        return FileFacts(
            str(file.path), file.architecture, file.size, file.header.vocabulary_size, name_of(file)
        )


@dataclass
class DeviceMemory:
    name: str
    layers: int
    needed_bytes: int
    free_bytes: int


@dataclass
class Inspection:
    compatible: bool
    problem: str | None
    same_tokenizer: bool | None
    target: FileFacts
    draft: FileFacts | None
    memory_needed_bytes: int
    memory_free_bytes: int
    device_memory: list[DeviceMemory]
    cpu_expert_layers: int
    context: int
    backend: str
    threads: int
    kernels: str
    kernels_declined: str | None
    rollback: str
    head: bool
    width_invariant: bool
    shares_passes: bool
    rounding: float
    cost_ms: Curve
    draft_cost_ms: Curve | None
    draft_rollback: str | None
    draft_agreement: float | None
    plain_tokens_per_second: float
    expected_tokens_per_second: float
    command: str


def inspect_pair(target: ModelFile, draft: Draft | None, setup: Setup, reporter: Reporter) -> Inspection:
    setup = setup.with_defaults(target)
    problem = unfit_as_draft(draft.file, target) if draft else None
    usable, free = None if problem else draft, machine.available_memory()
    with load_pair(target, usable, setup, reporter) as (loaded, drafter):
        profile, fit = loaded.profile, loaded.fit
        return Inspection(
            compatible=not problem,
            problem=problem,
            same_tokenizer=same_tokenizer(draft.file, target) if draft else None,
            target=FileFacts.of(target),
            draft=FileFacts.of(draft.file) if draft else None,
            memory_needed_bytes=WORKING_BYTES
            + sum(
                each.fit.bytes_at(min(least_tokens(each.file, setup), each.limit))[-1]
                for each in (loaded, drafter)
                if each
            ),
            device_memory=[
                DeviceMemory(device.name, layers, need, device.free_bytes)
                for device, layers, need in zip(
                    fit.devices, fit.probe.offload.layers, fit.bytes_at(planned_tokens(target, setup))
                )
            ],
            cpu_expert_layers=len(fit.probe.offload.cpu_experts),
            memory_free_bytes=free,
            context=loaded.limit,
            backend=backend_name(loaded),
            threads=loaded.model.placement.threads,
            kernels=profile.kernels,
            kernels_declined=profile.failed.get(KERNELS_STAGE),
            rollback=profile.rollback.name,
            head=bool(loaded.head),
            width_invariant=profile.width_invariant,
            shares_passes=loaded.shares_passes,
            rounding=profile.rounding,
            cost_ms=cost_ms(loaded),
            draft_cost_ms=cost_ms(drafter) if drafter else None,
            draft_rollback=drafter.profile.rollback.name if drafter else None,
            draft_agreement=profile.agreement(drafter.profile) if drafter else None,
            plain_tokens_per_second=1 / profile.token_seconds,
            expected_tokens_per_second=_expected_speed(loaded, drafter),
            command=run_command(
                target, *(("--draft", name_of(usable.file.path)) if usable else ()), setup=setup
            ),
        )


def _expected_speed(target: Loaded, draft: Loaded | None) -> float:
    """For ordinary prose: that of the best tree of a regular shape, by the measured cost of a pass."""
    profile = target.profile
    costs, steps, rate = profile.costs(profile.rollback, adaptive=False), None, HEAD_ACCEPTANCE_RATE
    if draft:
        steps, rate = Costs(dict(draft.profile.seconds)), profile.agreement(draft.profile)
    elif target.head:
        steps = Costs(dict(profile.head_seconds))

    def speed(guesses: int, depth: int) -> float:
        breadth = guesses / depth if depth and profile.rollback.takes_trees else 1
        hit = 1 - (1 - rate) / math.sqrt(breadth)
        tokens = sum(hit**level for level in range(depth + 1)) + _FREE_TOKENS * math.log2(1 + guesses - depth)
        return (
            tokens
            / (costs.seconds(1 + guesses) + (depth * steps.seconds(2) if steps else 0.0))
            / (_OVERHEAD if guesses else 1)
        )

    most = profile.rollback.most_guesses
    return max(
        speed(guesses, depth) for guesses in range(most + 1) for depth in range(guesses + 1 if steps else 1)
    )
