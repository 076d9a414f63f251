"""Settling how each model of a pair will run: where it fits, and what its first-use check found.

Child processes find all that out, so no weights are loaded in this one yet.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ..base.errors import CheckKilled, Fatal, OutOfMemory, ServerLost, SpecdecError
from ..base.machine import readable_size
from ..base.reporting import Reporter
from ..base.wording import Option
from ..drafters.draft_text import DraftText
from ..llama.first_use.child import COMPILING, HEAD_STAGE, KERNELS_STAGE
from ..llama.first_use.profile import Profile
from ..llama.first_use.race import load_fastest_profile
from ..models.choice import never_choose
from ..models.file import ModelFile
from .finding import Draft
from .fitting import Fit, Room, Setup, check_memory, fits, least_tokens, planned_tokens


class Prepared(NamedTuple):
    """A model that is ready to be loaded."""

    fit: Fit
    setup: Setup
    profile: Profile
    head: ModelFile | None = None  # The file that holds the head which it drafts with, if any.

    def room_left(self, room: Room) -> Room:
        """What remains of `room` for the other model of the pair."""
        if self.fit.devices:
            tokens = planned_tokens(self.fit.file, self.setup)
        else:
            tokens = least_tokens(self.fit.file, self.setup)
        return room.after(self.fit, tokens)

    def repacked_bytes(self, room: Room) -> int:
        """The size of the repacked copy of its weights, or 0 if none should be made.

        The copy cannot be paged out as the mapped file can, so it is made only with memory to spare.
        """
        weights = self.fit.footprint.weights[-1]
        spare = room.after(self.fit, planned_tokens(self.fit.file, self.setup)).ram
        if self.profile.repack_saving and spare >= 2 * weights:
            return weights
        return 0


def prepare(file: ModelFile, setup: Setup, room: Room, reporter: Reporter) -> Prepared:
    """Prepare a model on its own, without a head."""
    return _first_that_runs(fits(file, None, setup, room), setup, reporter)


def prepare_target(
    file: ModelFile, head: Draft | None, setup: Setup, room: Room, reporter: Reporter
) -> Prepared:
    """Prepare a target and its head, and tell the user of whatever it will have to do without."""
    head_file = head.file if head else None
    candidates = fits(file, head_file, setup, room)
    best = next(candidates)
    check_memory(best, setup, room, reporter)
    target = _first_that_runs(chain([best], candidates), setup, reporter)
    failed = target.profile.failed
    if reason := failed.get(KERNELS_STAGE):
        reporter.notice(f"Running on llama.cpp's kernels instead of ours: {reason}.")
    if reason := failed.get(HEAD_STAGE):
        reporter.notice(f"The draft head is not used: {reason}.")
        if head and head.chosen:
            never_choose(head.file)
    if target.profile.head_seconds:
        return target._replace(head=head_file)
    return target


def prepare_draft(draft: Draft, target: Prepared, room: Room, reporter: Reporter) -> Prepared | None:
    """Prepare a draft in the room that its target leaves. If it is left out, say why and return None."""
    setup = draft_setup(draft.file, target.setup)
    room = target.room_left(room)
    if setup.gpu_layers == 0:
        room = replace(room, devices=[])
    try:
        candidates = fits(draft.file, None, setup, room)
        best = next(candidates)
        weights = target.fit.footprint.weights[-1] + best.footprint.weights[-1]
        free = room.after(best, least_tokens(draft.file, setup)).ram
        if weights > free:
            missing = readable_size(weights - free)
            reporter.notice(f"Dropping the draft: the pair needs {missing} more memory than is free.")
            return None
        prepared = _first_that_runs(chain([best], candidates), setup, reporter)
    except SpecdecError as error:
        if not draft.chosen:
            raise
        _leave_out(draft.file, error, reporter)
        return None
    if prepared.profile.is_too_slow_for(target.profile):
        reporter.notice(
            "The draft did not help when measured, being about as slow as the target; it is left out."
        )
        return None
    return prepared


def draft_setup(draft: ModelFile, setup: Setup) -> Setup:
    """The target's setup, adapted to its draft.

    A draft sees only a window of the text, and is too small to be worth a trip over the network.
    """
    window = min(DraftText.MOST_CELLS, draft.trained_context)
    on_cpu = setup.rpc or setup.gpu_layers == 0
    ctx = min(setup.ctx or window, window)
    return replace(setup, ctx=ctx, cache_type="f16", rpc=(), gpu_layers=0 if on_cpu else None)


def _first_that_runs(candidates: Iterable[Fit], setup: Setup, reporter: Reporter) -> Prepared:
    """Try each fit in turn until one passes the first-use check.

    llama.cpp does not tell a lack of memory from other failures, so any failure leads to the next fit,
    which offloads less.
    """

    def announce(activity: str, share_done: float) -> None:
        if activity == COMPILING:
            reporter.long_progress(activity, share_done, 1)
        else:
            reporter.progress(activity, share_done, 1)

    failure = None
    for fit in candidates:
        if failure:
            reporter.notice(f"Trying less on the GPU, after this: {failure.worded(reporter.spell_option)}.")
        try:
            layers = fit.file.layers + 1
            profile = load_fastest_profile(fit.probe, fit.devices, layers, announce, setup.remeasure)
        except ServerLost:
            raise
        except SpecdecError as error:
            failure = error
        else:
            return Prepared(fit, setup, profile)
    raise failure or AssertionError("there is always a fit")


def _leave_out(draft: ModelFile, error: SpecdecError, reporter: Reporter) -> None:
    """Do without a draft that we chose ourselves. If it is to blame, it is not chosen again."""
    cause = error.worded(reporter.spell_option)
    if isinstance(error, CheckKilled | OutOfMemory | Fatal):  # These say nothing about the draft.
        reporter.notice(f"The draft is left out this time: {cause}.")
        return
    never_choose(draft)
    remeasure = Option("remeasure", True)
    words = t"The draft is left out, and will not be chosen again until {remeasure}: {cause}."
    reporter.notice(reporter.worded(words))
