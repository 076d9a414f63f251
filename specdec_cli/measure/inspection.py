"""`specdec inspect`: will this pair work here?"""

from dataclasses import dataclass

from ..base import machine
from ..base.reporting import Reporter
from ..llama.profile import KERNELS
from ..loading.fitting import WORKING_BYTES, Setup, memory_needed
from ..loading.pair import Draft, load_pair
from ..models.file import ModelFile
from ..models.pairing import same_tokenizer, unfit_as_draft
from .environment import Curve, backend_name, cost_ms


@dataclass
class FileFacts:
    path: str
    architecture: str
    bytes: int
    vocabulary: int

    @staticmethod
    def of(file: ModelFile) -> "FileFacts":
        return FileFacts(str(file.path), file.architecture, file.size, file.header.vocabulary_size)


@dataclass
class Inspection:
    compatible: bool
    problem: str | None
    same_tokenizer: bool | None
    target: FileFacts
    draft: FileFacts | None
    memory_needed_bytes: int
    memory_free_bytes: int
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


def inspect_pair(target: ModelFile, draft: Draft | None, setup: Setup, reporter: Reporter) -> Inspection:
    problem = unfit_as_draft(draft.file, target) if draft else None
    usable, free = None if problem else draft, machine.available_memory()
    with load_pair(target, usable, setup, reporter) as (loaded, drafter):
        profile = loaded.profile
        return Inspection(
            compatible=not problem,
            problem=problem,
            same_tokenizer=same_tokenizer(draft.file, target) if draft else None,
            target=FileFacts.of(target),
            draft=FileFacts.of(draft.file) if draft else None,
            memory_needed_bytes=WORKING_BYTES
            + sum(memory_needed(each, setup) for each in (target, usable and usable.file) if each),
            memory_free_bytes=free,
            context=loaded.limit,
            backend=backend_name(loaded),
            threads=loaded.model.placement.threads,
            kernels=profile.kernels,
            kernels_declined=profile.failed.get(KERNELS),
            rollback=profile.rollback.name,
            head=bool(loaded.head),
            width_invariant=profile.width_invariant,
            shares_passes=loaded.shares_passes,
            rounding=profile.rounding,
            cost_ms=cost_ms(loaded),
            draft_cost_ms=cost_ms(drafter) if drafter else None,
            draft_rollback=drafter.profile.rollback.name if drafter else None,
            draft_agreement=profile.agreement(drafter.profile) if drafter else None,
        )
