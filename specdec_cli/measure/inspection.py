"""`specdec inspect`: whether a pair works on this machine, and how fast it should be."""

import math
from dataclasses import dataclass

from ..base import machine
from ..base.reporting import Reporter
from ..drafters.stepping import HEAD_ACCEPTANCE_RATE
from ..engine.costs import Costs
from ..llama.first_use.child import KERNELS_STAGE
from ..loading.finding import Draft, run_command
from ..loading.fitting import WORKING_BYTES, Setup, least_tokens, planned_tokens
from ..loading.pair import Loaded, load_pair
from ..models.discovery import name_of
from ..models.file import ModelFile
from ..models.pairing import same_tokenizer, unfit_as_draft
from .environment import Curve, backend_name, cost_ms

_OVERHEAD = 1.15  # A round takes this many times as long as its passes do with an empty cache.
_FREE_TOKENS = 0.17  # What lookup and recycling add to a round each time that their guesses double.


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
class KernelRace:
    """What the first-use check expected of each, with usual drafters."""

    winner: str
    instruction_set: str
    our_tokens_per_second: float
    stock_tokens_per_second: float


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
    kernel_race: KernelRace | None
    rollback: str
    head: bool
    width_invariant: bool
    shares_passes: bool
    shares_exactly: bool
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
    usable = None if problem else draft
    options = ["--draft", name_of(usable.file.path)] if usable else []
    free = machine.available_memory()
    with load_pair(target, usable, setup, reporter) as (loaded, loaded_draft):
        profile = loaded.profile
        race = profile.race
        return Inspection(
            compatible=not problem,
            problem=problem,
            same_tokenizer=same_tokenizer(draft.file, target) if draft else None,
            target=FileFacts.of(target),
            draft=FileFacts.of(draft.file) if draft else None,
            memory_needed_bytes=_memory_needed(loaded, loaded_draft, setup),
            device_memory=_device_memory(loaded, setup),
            cpu_expert_layers=len(loaded.fit.probe.offload.cpu_experts),
            memory_free_bytes=free,
            context=loaded.limit,
            backend=backend_name(loaded),
            threads=loaded.model.placement.threads,
            kernels=profile.kernels,
            kernels_declined=profile.failed.get(KERNELS_STAGE),
            kernel_race=KernelRace(profile.kernels, race.instruction_set, race.ours, race.stock)
            if race
            else None,
            rollback=profile.rollback.name,
            head=bool(loaded.head),
            width_invariant=profile.width_invariant,
            shares_passes=loaded.shares_passes,
            shares_exactly=loaded.shares_exactly,
            rounding=profile.rounding,
            cost_ms=cost_ms(loaded),
            draft_cost_ms=cost_ms(loaded_draft) if loaded_draft else None,
            draft_rollback=loaded_draft.profile.rollback.name if loaded_draft else None,
            draft_agreement=profile.agreement(loaded_draft.profile) if loaded_draft else None,
            plain_tokens_per_second=1 / profile.token_seconds,
            expected_tokens_per_second=_expected_speed(loaded, loaded_draft),
            command=run_command(target, *options, setup=setup),
        )


def _memory_needed(target: Loaded, draft: Loaded | None, setup: Setup) -> int:
    """The bytes of RAM that the pair needs for a short text."""
    needed = WORKING_BYTES
    for loaded in (target, draft):
        if loaded:
            tokens = min(least_tokens(loaded.file, setup), loaded.limit)
            needed += loaded.fit.bytes_at(tokens)[-1]
    return needed


def _device_memory(target: Loaded, setup: Setup) -> list[DeviceMemory]:
    fit = target.fit
    needs = fit.bytes_at(planned_tokens(target.file, setup))
    return [
        DeviceMemory(device.name, layers, needed, device.free_bytes)
        for device, layers, needed in zip(fit.devices, fit.probe.offload.layers, needs)
    ]


def _expected_speed(target: Loaded, draft: Loaded | None) -> float:
    """Estimate the tokens a second on ordinary prose, from the measured cost of a pass.

    It is the speed of the best tree that has equally many guesses at each depth.
    """
    profile = target.profile
    pass_costs = profile.costs(profile.rollback, adaptive=False)
    draft_costs = None
    acceptance_rate = HEAD_ACCEPTANCE_RATE
    if draft:
        draft_costs = Costs(dict(draft.profile.seconds))
        acceptance_rate = profile.agreement(draft.profile)
    elif target.head:
        draft_costs = Costs(dict(profile.head_seconds))

    def speed(guesses: int, depth: int) -> float:
        breadth = guesses / depth if depth and profile.rollback.takes_trees else 1
        hit_rate = 1 - (1 - acceptance_rate) / math.sqrt(breadth)  # How often a level has the right guess.
        tokens = sum(hit_rate**level for level in range(depth + 1))
        tokens += _FREE_TOKENS * math.log2(1 + guesses - depth)
        seconds = pass_costs.seconds(1 + guesses)
        if draft_costs:
            seconds += depth * draft_costs.seconds(2)
        if guesses:
            seconds *= _OVERHEAD
        return tokens / seconds

    speeds = []
    for guesses in range(profile.rollback.most_guesses + 1):
        deepest = guesses if draft_costs else 0
        speeds += [speed(guesses, depth) for depth in range(deepest + 1)]
    return max(speeds)
