"""Loading the weights of a target and its draft, and sharing out the memory between them."""

import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from ..base.machine import readable_size
from ..base.reporting import SILENT, Reporter
from ..base.wording import Option
from ..llama.binding import hooking
from ..llama.binding.model import Model, Placement
from ..llama.cache.rollback import REPLAY
from ..llama.cache.sizing import Sizing
from ..llama.first_use.profile import Profile
from ..llama.stored_copy import StoredCopy
from ..models.file import ModelFile
from .finding import Draft, check_draft
from .fitting import Fit, Room, Setup, planned_tokens
from .preparing import Prepared, prepare, prepare_draft, prepare_target

_WORTH_MENTIONING = 200_000_000  # bytes of disk


@dataclass
class Loaded:
    """A model whose weights are loaded, with what is known about running it on this machine."""

    fit: Fit
    model: Model
    profile: Profile
    limit: int  # The most tokens in one sequence.
    affordable: int  # How many tokens of cache the memory holds.
    head: Model | None = None  # The weights of its head, which may be `model` itself.
    most_slots: float = math.inf  # How many sequences llama.cpp has room to keep recurrent states for.

    @property
    def file(self) -> ModelFile:
        return self.fit.file

    @property
    def shares_passes(self) -> bool:
        """Whether several replies can run in the same passes."""
        return self.profile.shares_passes and self.sizing.survives_resizing

    @property
    def shares_exactly(self) -> bool:
        """Whether a reply comes out the same whatever runs beside or before it."""
        return self.shares_passes and self.profile.cell_invariant

    @property
    def sizing(self) -> Sizing:
        return self.sizing_for(1)

    def sizing_for(self, slots: int, least_cells: int = 0) -> Sizing:
        share = 1.0
        if slots > 1:  # Several slots keep all the cells of sliding-window layers, so fewer tokens fit.
            footprint = self.fit.footprint
            share = min(footprint.cell_bytes(long=True) / footprint.cell_bytes(long=False), 1)
        # LongRoPE rotates tokens differently in a context of another size.
        survives_resizing = "rope_factors_long.weight" not in self.file.tensor_bytes
        return Sizing(self.limit, int(self.affordable * share), survives_resizing, slots, least_cells)


@contextlib.contextmanager
def load_pair(
    target: ModelFile, draft: Draft | None, setup: Setup, reporter: Reporter, speculate: bool = True
) -> Iterator[tuple[Loaded, Loaded | None]]:
    """Yield the target and its draft. The draft is None if there is none, or if it was left out."""
    setup = setup.with_defaults(target)
    if draft:
        check_draft(draft.file, target)
    head = Draft(target) if target.has_head else None
    if not speculate:
        head = None
        draft = None
    elif draft and draft.file.is_head_only:
        head = draft
        draft = None
    room = Room.now(setup)
    prepared_target = prepare_target(target, head, setup, room, reporter)
    prepared_draft = prepare_draft(draft, prepared_target, room, reporter) if draft else None
    if prepared_draft:
        with _load_both(prepared_target, prepared_draft, room, reporter) as pair:
            yield pair
    else:
        with _load(prepared_target, room, reporter) as loaded:
            yield loaded, None


def load(file: ModelFile, setup: Setup, reporter: Reporter) -> contextlib.AbstractContextManager[Loaded]:
    """Load one model on its own, without a head."""
    setup = setup.with_defaults(file)
    room = Room.now(setup)
    return _load(prepare(file, setup, room, reporter), room, reporter)


@contextlib.contextmanager
def _load_both(
    target: Prepared, draft: Prepared, room: Room, reporter: Reporter
) -> Iterator[tuple[Loaded, Loaded]]:
    """Load the two at the same time, each in the room that the other and its repacked copy leave."""
    target = target._replace(head=None)  # The draft takes the head's place.
    # The two take turns on one team of threads, which would otherwise be rebuilt for every pass.
    draft = draft._replace(profile=replace(draft.profile, threads=target.profile.threads))
    drafts_room = target.room_left(room).less(target.repacked_bytes(room))
    targets_room = draft.room_left(room).less(draft.repacked_bytes(drafts_room))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        loading_draft = pool.submit(stack.enter_context, _load(draft, drafts_room, SILENT))
        loaded = stack.enter_context(_load(target, targets_room, reporter))
        yield loaded, loading_draft.result()


@contextlib.contextmanager
def _load(prepared: Prepared, room: Room, reporter: Reporter) -> Iterator[Loaded]:
    fit, setup, profile, head = prepared
    file = fit.file
    placement = replace(
        fit.probe.placement, kernels=profile.kernels, threads=profile.threads, schedule=profile.schedule
    )
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(_load_weights(file, placement, reporter, with_head=head is file))
        head_model = None
        if head is file:
            head_model = model
        elif head:
            head_model = stack.enter_context(_load_weights(head, placement, reporter, with_head=True))
        repacked_bytes = prepared.repacked_bytes(room)
        if repacked_bytes:
            hooking.start_repacking(model, profile.repack_saving)
            _use_stored_copy(model, setup, reporter)
        affordable = room.less(repacked_bytes).affordable_tokens(fit)
        limit = setup.ctx or max(min(file.trained_context, affordable), 2)
        loaded = Loaded(fit, model, profile, limit, affordable, head_model)
        if model.recurrent and profile.rollback is not REPLAY:
            loaded.most_slots = room.affordable_states(fit, planned_tokens(file, setup))
        yield loaded


def _use_stored_copy(model: Model, setup: Setup, reporter: Reporter) -> None:
    copy = StoredCopy(model)
    if not setup.repack_cache or copy.use():
        return
    name = model.shards[0].name
    size = copy.write(setup.repack_cache * 1e9, partial(reporter.progress, f"Repacking {name}"))
    if size and copy.use() and size >= _WORTH_MENTIONING:
        kept = t"A repacked copy of {name} ({readable_size(size)}) is kept in the cache folder, for speed"
        reporter.remark(reporter.worded(kept + t". {Option('repack_cache', 0)} does without."))


def _load_weights(
    file: ModelFile, placement: Placement, reporter: Reporter, with_head: bool
) -> contextlib.closing[Model]:
    activity = f"Loading {file.path.name}"

    def report(share_done: float) -> None:
        reporter.progress(activity, share_done, 1)

    reporter.progress(activity)
    return contextlib.closing(Model(file.shards, placement, with_head, report, header=file.header))
