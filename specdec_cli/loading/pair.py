"""Loading a target and its draft, each where it fits and with its profile."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..base.errors import CheckKilled, Fatal, OutOfMemory, ServerLost, SpecdecError
from ..base.machine import readable_size
from ..base.reporting import SILENT, Reporter
from ..drafters.draft_text import DraftText
from ..llama.binding import hooking
from ..llama.binding.model import Model, Placement
from ..llama.cache.sizing import Sizing
from ..llama.first_use.child import HEAD_STAGE, KERNELS_STAGE
from ..llama.first_use.profile import Profile, load_profile
from ..models.choice import never_choose
from ..models.file import ModelFile
from .finding import Draft, check_draft
from .fitting import Fit, Room, Setup, check_memory, fits, least_tokens, planned_tokens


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


@contextlib.contextmanager
def load_pair(
    target: ModelFile, draft: Draft | None, setup: Setup, reporter: Reporter, speculate: bool = True
) -> Iterator[tuple[Loaded, Loaded | None]]:
    setup = setup.with_defaults(target)
    if draft:
        check_draft(draft.file, target)
    head, room = target if speculate and target.has_head else None, Room.now(setup)
    draft, chosen = draft if speculate else None, bool(draft and draft.chosen)
    if draft and draft.file.is_head_only:
        head, draft = draft.file, None
    plan = _plan(target, setup, room, reporter, head, checked=True)
    if reason := plan.profile.failed.get(KERNELS_STAGE):
        reporter.notice(f"Running on llama.cpp's kernels instead of ours: {reason}.")
    if reason := plan.profile.failed.get(HEAD_STAGE):
        reporter.notice(f"The draft head is not used: {reason}.")
        if head and head is not target and chosen:
            never_choose(head)
    draft_plan = _plan_draft(draft, plan, room, reporter) if draft else None
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        drafter = None
        if draft_plan:
            drafts_room = _room_left(room, plan).less(_copy_bytes(plan, room))
            drafter = pool.submit(stack.enter_context, _load(draft_plan, drafts_room, SILENT))
            room = _room_left(room, draft_plan).less(_copy_bytes(draft_plan, drafts_room))
            plan = plan._replace(head=None)
        yield stack.enter_context(_load(plan, room, reporter)), drafter.result() if drafter else None


def load(file: ModelFile, setup: Setup, reporter: Reporter) -> contextlib.AbstractContextManager[Loaded]:
    setup = setup.with_defaults(file)
    room = Room.now(setup)
    return _load(_plan(file, setup, room, reporter), room, reporter)


def draft_setup(draft: ModelFile, setup: Setup) -> Setup:
    """A draft sees only a window of the text, and is too small to be worth a trip over the network."""
    return replace(
        setup,
        ctx=min(setup.ctx or DraftText.MOST_CELLS, DraftText.MOST_CELLS, draft.trained_context),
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


def _copy_bytes(plan: _Plan, room: Room) -> int:
    """Of repacked weights. They cannot be paged as their file can, so they need memory to spare."""
    spare, weights = (
        room.after(plan.fit, planned_tokens(plan.fit.file, plan.setup)).ram,
        plan.fit.footprint.weights[-1],
    )
    return weights if plan.profile.repack_saving and spare >= 2 * weights else 0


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
        if isinstance(error, CheckKilled | OutOfMemory | Fatal):  # These say nothing about the draft.
            reporter.notice(f"The draft is left out this time: {error}.")
        else:
            never_choose(draft.file)
            reporter.notice(
                "The draft is left out, and will not be chosen again "
                f"until `specdec inspect --remeasure`: {error}."
            )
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
    file = fit.file
    placement = replace(fit.probe.placement, kernels=profile.kernels, schedule=profile.schedule)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(_weights(file, placement, head is file, reporter))
        head_model = model if head else None
        if head and head is not file:
            head_model = stack.enter_context(_weights(head, placement, True, reporter))
        if copy_bytes := _copy_bytes(plan, room):
            hooking.start_repacking(model, profile.repack_saving)
        affordable = room.less(copy_bytes).affordable_tokens(fit)
        limit = setup.ctx or max(min(file.trained_context, affordable), 2)
        yield Loaded(fit, model, profile, limit, affordable, head_model)


def _weights(
    file: ModelFile, placement: Placement, head: bool, reporter: Reporter
) -> contextlib.closing[Model]:
    activity = f"Loading {file.path.name}"
    reporter.progress(activity)
    model = Model(
        file.shards, placement, head, lambda done: reporter.progress(activity, done, 1), header=file.header
    )
    return contextlib.closing(model)
