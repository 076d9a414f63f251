"""`specdec inspect`: will this pair work here?"""

from typing import Any

from ..base import machine
from ..base.reporting import Reporter
from ..llama.profile import KERNELS
from ..loading.fitting import WORKING_BYTES, Setup, memory_needed
from ..loading.pair import load_pair
from ..models.file import ModelFile
from ..models.pairing import unfit_as_draft
from .environment import backend_name, cost_ms


def inspect_pair(
    target: ModelFile, draft: ModelFile | None, setup: Setup, reporter: Reporter
) -> dict[str, Any]:
    problem = draft and unfit_as_draft(draft, target)
    usable, free = None if problem else draft, machine.available_memory()
    with load_pair(target, usable, setup, reporter) as (loaded, drafter):
        profile = loaded.profile
        return {
            "compatible": not problem,
            "problem": problem,
            "target": _describe(target),
            "draft": draft and _describe(draft),
            "memory_needed_bytes": WORKING_BYTES
            + sum(memory_needed(each, setup) for each in (target, usable) if each),
            "memory_free_bytes": free,
            "context": loaded.limit,
            "backend": backend_name(loaded),
            "threads": loaded.model.placement.threads,
            "kernels": profile.kernels,
            "kernels_declined": profile.failed.get(KERNELS),
            "rollback": profile.rollback,
            "head": bool(loaded.head),
            "width_invariant": profile.width_invariant,
            "rounding": profile.rounding,
            "cost_ms": cost_ms(loaded),
            "draft_cost_ms": drafter and cost_ms(drafter),
            "draft_rollback": drafter and drafter.profile.rollback,
            "draft_agreement": drafter and profile.agreement(drafter.profile),
        }


def _describe(file: ModelFile) -> dict[str, Any]:
    return {
        "path": str(file.path),
        "architecture": file.architecture,
        "bytes": file.size,
        "vocabulary": file.header.vocabulary_size,
    }
