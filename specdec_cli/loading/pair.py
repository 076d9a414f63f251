"""Finding a target and its draft, and loading each with its profile."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..base.errors import ServerLost, SpecdecError
from ..base.machine import readable_size
from ..base.reporting import SILENT, Reporter
from ..drafters.view import View
from ..llama.cache import Sizing
from ..llama.child import HEAD, KERNELS
from ..llama.model import Model, Placement
from ..llama.profile import Profile, load_profile
from ..models.choice import choose_draft, is_worth_a_draft, never_choose
from ..models.discovery import name_of
from ..models.file import ModelFile
from ..models.pairing import unfit_as_draft, unfit_as_target
from ..models.reference import DEFAULT_DRAFT, DEFAULT_TARGET, confirm_downloads, resolve
from .fitting import Fit, Room, Setup, check_memory, fits, least_tokens, planned_tokens

Reference = str | os.PathLike[str]
NO_DRAFT = "none"


@dataclass
class Loaded:
    fit: Fit
    model: Model
    profile: Profile
    limit: int  # tokens of context
    affordable: int  # tokens of cache that memory holds
    head: Model | None = None  # the weights of its multi-token head, which may be `model` itself

    @property
    def file(self) -> ModelFile:
        return self.fit.file

    @property
    def shares_passes(self) -> bool:
        """Whether a reply comes out the same whatever runs beside or before it."""
        return self.profile.cell_invariant and self.sizing.portable

    @property
    def sizing(self) -> Sizing:
        return self.sizing_for(1)

    def sizing_for(self, slots: int, least_cells: int = 0) -> Sizing:
        footprint = self.fit.footprint  # several slots keep all the cells of sliding-window layers
        share = min(footprint.cell_bytes(long=True) / footprint.cell_bytes(long=False), 1) if slots > 1 else 1
        # LongRoPE rotates tokens differently in a context of another size.
        portable = "rope_factors_long.weight" not in self.file.tensor_bytes
        return Sizing(self.limit, int(self.affordable * share), portable, slots, least_cells)


class _Plan(NamedTuple):
    """How a model will run. Child processes settle that before any weights are loaded in this one."""

    fit: Fit
    setup: Setup
    profile: Profile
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


def run_command(target: ModelFile, *options: str, setup: Setup | None = None) -> str:
    """For a user to copy, and put a prompt after."""
    rpc = ("--rpc", ",".join(setup.rpc)) if setup and setup.rpc and "--gpu-layers" not in options else ()
    return shlex.join(["specdec", "run", "--target", name_of(target.path), *options, *rpc])


def check_draft(draft: ModelFile, target: ModelFile) -> None:
    if problem := unfit_as_draft(draft, target):
        raise SpecdecError(f"{draft.path} cannot draft: {problem}; see `specdec models --for {target.path}`")


@contextlib.contextmanager
def load_pair(
    target: ModelFile, draft: Draft | None, setup: Setup, reporter: Reporter, speculate: bool = True
) -> Iterator[tuple[Loaded, Loaded | None]]:
    if draft:
        check_draft(draft.file, target)
    head, room = target if speculate and target.has_head else None, Room.now(setup)
    draft, chosen = draft if speculate else None, bool(draft and draft.chosen)
    if draft and draft.file.is_head_only:
        head, draft = draft.file, None
    plan = _plan(target, setup, room, reporter, head, checked=True)
    if reason := plan.profile.failed.get(KERNELS):
        reporter.notice(f"Running on llama.cpp's kernels instead of ours: {reason}.")
    if reason := plan.profile.failed.get(HEAD):
        reporter.notice(f"The draft head is not used: {reason}.")
        if head and head is not target and chosen:
            never_choose(head)
    draft_plan = _plan_draft(draft, plan, room, reporter) if draft else None
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        drafter = None
        if draft_plan:
            loading = _load(draft_plan, _room_left(room, plan), SILENT)
            drafter, room, plan = (
                pool.submit(stack.enter_context, loading),
                _room_left(room, draft_plan),
                plan._replace(head=None),
            )
        yield stack.enter_context(_load(plan, room, reporter)), drafter.result() if drafter else None


def load(file: ModelFile, setup: Setup, reporter: Reporter) -> contextlib.AbstractContextManager[Loaded]:
    room = Room.now(setup)
    return _load(_plan(file, setup, room, reporter), room, reporter)


def draft_setup(draft: ModelFile, setup: Setup) -> Setup:
    """A draft sees only a window of the text, and is too small to be worth a trip over the network."""
    return replace(
        setup,
        ctx=min(setup.ctx or View.MOST_CELLS, View.MOST_CELLS, draft.trained_context),
        rpc=(),
        gpu_layers=0 if setup.rpc or setup.gpu_layers == 0 else None,
    )


def _plan(
    file: ModelFile,
    setup: Setup,
    room: Room,
    reporter: Reporter,
    head: ModelFile | None = None,
    checked: bool = False,
) -> _Plan:
    """llama.cpp does not tell a lack of memory from other failures, so after any, less is offloaded."""
    failure = None
    for fit in fits(file, head, setup, room):
        if failure:
            reporter.notice(f"Trying less on the GPU, after this: {failure}.")
        elif checked:
            check_memory(fit, setup, room, reporter)
        try:
            profile = load_profile(
                fit.probe, fit.devices, file.layers + 1, reporter.progress, setup.remeasure
            )
        except ServerLost:
            raise
        except SpecdecError as error:
            failure = error
        else:
            return _Plan(fit, setup, profile, head if profile.head_seconds else None)
    raise failure or AssertionError("there is always a fit")


def _room_left(room: Room, plan: _Plan) -> Room:
    tokens = planned_tokens if plan.fit.devices else least_tokens
    return room.after(plan.fit, tokens(plan.fit.file, plan.setup))


def _plan_draft(draft: Draft, target: _Plan, room: Room, reporter: Reporter) -> _Plan | None:
    setup, left = draft_setup(draft.file, target.setup), _room_left(room, target)
    left = replace(left, devices=[]) if setup.gpu_layers == 0 else left
    try:
        fit = next(fits(draft.file, None, setup, left))
        short = (
            target.fit.footprint.weights[-1]
            + fit.footprint.weights[-1]
            - left.after(fit, least_tokens(draft.file, setup)).ram
        )
        if short > 0:
            reporter.notice(
                f"Dropping the draft: the pair needs {readable_size(short)} more memory than is free."
            )
            return None
        plan = _plan(draft.file, setup, left, reporter)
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
def _load(plan: _Plan, room: Room, reporter: Reporter) -> Iterator[Loaded]:
    fit, setup, profile, head = plan
    file, placement = (
        fit.file,
        replace(fit.probe.placement, kernels=profile.kernels, schedule=profile.schedule),
    )
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(_weights(file, placement, head is file, reporter))
        head_model = model if head else None
        if head and head is not file:
            head_model = stack.enter_context(_weights(head, placement, True, reporter))
        affordable = room.affordable_tokens(fit)
        limit = setup.ctx or max(min(file.trained_context, affordable), 2)
        yield Loaded(fit, model, profile, limit, affordable, head_model)


def _weights(
    file: ModelFile, placement: Placement, head: bool, reporter: Reporter
) -> contextlib.closing[Model]:
    activity = f"Loading {file.path.name}"
    reporter.progress(activity)
    model = Model(file.shards, placement, head, lambda done: reporter.progress(activity, done, 1))
    return contextlib.closing(model)
