"""Finding a target and its draft, and loading each with its profile."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..base.cores import usable_cores
from ..base.errors import OutOfMemory, SpecdecError
from ..base.reporting import SILENT, Reporter
from ..llama.cache import Sizing
from ..llama.model import Model, Placement
from ..llama.profile import HEAD, KERNELS, Profile, load_profile
from ..models.choice import choose_draft, is_worth_a_draft, never_choose
from ..models.discovery import name_of
from ..models.file import ModelFile
from ..models.pairing import unfit_as_draft, unfit_as_target
from ..models.reference import DEFAULT_DRAFT, DEFAULT_TARGET, confirm_downloads, resolve
from .fitting import Setup, affordable_tokens, draft_within_memory, fitting_gpu_layers

Reference = str | os.PathLike[str]
NO_DRAFT = "none"


@dataclass
class Loaded:
    file: ModelFile
    model: Model
    profile: Profile
    limit: int  # tokens of context
    affordable: int  # tokens of cache that memory holds
    head: Model | None = None  # the weights of its multi-token head, which may be `model` itself

    @property
    def shares_passes(self) -> bool:
        """Whether a reply comes out the same whatever runs beside or before it."""
        return self.profile.cell_invariant and self.sizing.portable

    @property
    def sizing(self) -> Sizing:
        # LongRoPE rotates tokens differently in a context of another size.
        return Sizing(
            self.limit, self.affordable, portable="rope_factors_long.weight" not in self.file.tensor_bytes
        )


class _Plan(NamedTuple):
    """How a model will run. The first-use check settles that without its weights in this process."""

    file: ModelFile
    setup: Setup
    profile: Profile
    placement: Placement
    head: ModelFile | None


class Draft(NamedTuple):
    file: ModelFile
    chosen: bool = False  # by us, so that its failure is no error


def find_files(
    target: Reference | None, drafts: Sequence[Reference], reporter: Reporter, speculate: bool = True
) -> tuple[ModelFile, list[ModelFile]]:
    """With no target, the default pair."""
    for reference in (target, *drafts):
        if not isinstance(reference, str | os.PathLike | None):
            raise SpecdecError(f"a model is named by a path or a Hub repo, not by {reference!r:.40}")
    named = [str(draft) for draft in drafts if draft != NO_DRAFT]
    if target is None:
        target, named = DEFAULT_TARGET, named if drafts else [DEFAULT_DRAFT] * speculate
        confirm_downloads([target, *named], reporter)
    target_file = resolve(str(target), reporter)
    if problem := unfit_as_target(target_file):
        raise SpecdecError(f"{target_file.path} cannot be the target: {problem}")
    return target_file, [resolve(draft, reporter) for draft in named]


def find_drafts(
    target: Reference | None, drafts: Sequence[Reference], reporter: Reporter, speculate: bool = True
) -> tuple[ModelFile, list[Draft]]:
    """With none named, and no head of the target's own, the likeliest draft on this machine."""
    target_file, files = find_files(target, drafts, reporter, speculate)
    if files or drafts or not speculate or target_file.has_head:
        return target_file, [Draft(file) for file in files]
    if file := choose_draft(target_file):
        reporter.remark(f"Drafting with {name_of(file.path)}; --draft none does without.")
        return target_file, [Draft(file, chosen=True)]
    if is_worth_a_draft(target_file):
        reporter.remark(
            f"No draft model is on this machine. For more speed, fetch one with --draft {DEFAULT_DRAFT}"
        )
    return target_file, []


def find_pair(
    target: Reference | None, draft: Reference | None, reporter: Reporter, speculate: bool = True
) -> tuple[ModelFile, Draft | None]:
    target_file, drafts = find_drafts(target, [] if draft is None else [draft], reporter, speculate)
    return target_file, drafts[0] if drafts else None


def run_command(target: ModelFile, *options: str) -> str:
    """For a user to copy, and put a prompt after."""
    return shlex.join(["specdec", "run", "--target", name_of(target.path), *options])


def check_draft(draft: ModelFile, target: ModelFile) -> None:
    if problem := unfit_as_draft(draft, target):
        raise SpecdecError(f"{draft.path} cannot draft: {problem}; see `specdec models --for {target.path}`")


@contextlib.contextmanager
def load_pair(
    target: ModelFile, draft: Draft | None, setup: Setup, reporter: Reporter, speculate: bool = True
) -> Iterator[tuple[Loaded, Loaded | None]]:
    if draft:
        check_draft(draft.file, target)
    if not draft_within_memory(target, draft.file if draft and speculate else None, setup, reporter):
        draft = None
    head = target if speculate and target.has_head else None
    if draft and draft.file.is_head_only:
        head, draft = draft.file, None
    plan = _plan(target, setup, reporter, head)
    if reason := plan.profile.failed.get(KERNELS):
        reporter.notice(f"Running on llama.cpp's kernels instead of ours: {reason}.")
    if reason := plan.profile.failed.get(HEAD):
        reporter.notice(f"The multi-token head is not used: {reason}.")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        # On a GPU, the draft gets the memory that the target leaves. Otherwise they load side by side.
        loaded = stack.enter_context(_load(plan, reporter)) if plan.placement.gpu_layers else None
        draft_plan = _plan_draft(draft, plan, reporter) if draft else None
        drafter = pool.submit(stack.enter_context, _load(draft_plan, SILENT)) if draft_plan else None
        loaded = loaded or stack.enter_context(_load(plan._replace(head=None) if drafter else plan, reporter))
        yield loaded, drafter.result() if drafter else None


def load(file: ModelFile, setup: Setup, reporter: Reporter) -> contextlib.AbstractContextManager[Loaded]:
    return _load(_plan(file, setup, reporter), reporter)


def draft_setup(draft: ModelFile, setup: Setup) -> Setup:
    """A draft drops out at the end of what it was trained on, even where --ctx takes the target further."""
    return replace(setup, ctx=setup.ctx and min(setup.ctx, draft.trained_context))


def _plan(file: ModelFile, setup: Setup, reporter: Reporter, head: ModelFile | None = None) -> _Plan:
    gpu_layers = fitting_gpu_layers(file, setup)
    head_shards, use_kernels = head.shards if head else [], setup.kernels == "auto"
    while True:
        try:
            profile = load_profile(
                file.shards,
                head_shards,
                setup.threads,
                gpu_layers,
                use_kernels,
                reporter.progress,
                setup.remeasure,
            )
        except OutOfMemory:
            if not gpu_layers or setup.gpu_layers is not None:
                raise
            gpu_layers = gpu_layers * 3 // 4
            reporter.notice(f"The GPU is short of memory; trying {gpu_layers} layers on it.")
        else:
            placement = Placement(
                setup.threads or usable_cores(),
                gpu_layers,
                profile.kernels,
                not setup.threads,
                profile.schedule,
            )
            return _Plan(file, setup, profile, placement, head if profile.head_seconds else None)


def _plan_draft(draft: Draft, target: _Plan, reporter: Reporter) -> _Plan | None:
    try:
        plan = _plan(draft.file, draft_setup(draft.file, target.setup), reporter)
    except SpecdecError as error:
        if not draft.chosen:
            raise
        never_choose(draft.file)
        reporter.notice(f"The draft is left out, and will not be chosen again: {error}.")
        return None
    if not plan.profile.is_too_slow_for(target.profile):
        return plan
    reporter.notice(
        "The draft did not help when measured, being about as slow as the target; it is left out."
    )
    return None


@contextlib.contextmanager
def _load(plan: _Plan, reporter: Reporter) -> Iterator[Loaded]:
    file, setup, profile, placement, head = plan
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(_weights(file, placement, head is file, reporter))
        head_model = model if head else None
        if head and head is not file:
            head_model = stack.enter_context(_weights(head, placement, True, reporter))
        affordable = affordable_tokens(file, setup)
        limit = setup.ctx or max(min(file.trained_context, affordable), 2)
        yield Loaded(file, model, profile, limit, affordable, head_model)


def _weights(
    file: ModelFile, placement: Placement, head: bool, reporter: Reporter
) -> contextlib.closing[Model]:
    activity = f"Loading {file.path.name}"
    reporter.progress(activity)
    model = Model(file.shards, placement, head, lambda done: reporter.progress(activity, done, 1))
    return contextlib.closing(model)
