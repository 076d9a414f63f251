"""What is known of one model on this machine. It is measured on first use, by `probe` in a child process."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...base import cores, storage
from ...base.errors import SpecdecError
from ...base.wording import Option
from ...engine.costs import Costs
from ...engine.expert_costs import ExpertCosts
from ...kernels.ggml import KernelsUnavailable
from ...kernels.schedule import Schedule
from ..binding import hooking
from ..binding.devices import Device
from ..binding.model import STOCK
from ..cache.rollback import CHECKPOINT, ROLLBACKS, Rollback
from .child import HEAD_STAGE, KERNELS_STAGE, MODEL_STAGE, Probe
from .parent import Announce, ask_child

_USUAL_AGREEMENT = 0.65  # how often a typical draft's first choice is its target's
_SLOWEST_DRAFT = 0.7  # A draft's pass may take at most this share of the target's.
_FAILURE_SECONDS = 24 * 3600  # A feature that failed twice running is not tried again for this long.
_NEARBY_SECONDS = 0.02  # An RPC server that answers within this time, connecting included, counts as near.
_WINNING_LEAD = 1.1  # llama.cpp's kernels must be this much faster, since only ours keep the text exact.


class Race(NamedTuple):
    """The tokens a second that our kernels and llama.cpp's should each give. See `race.py`."""

    instruction_set: str
    ours: float
    stock: float
    disturbed: bool

    @property
    def ours_won(self) -> bool:
        return self.stock < _WINNING_LEAD * self.ours


@dataclass
class Profile:
    kernels: str
    threads: int
    schedule: Schedule
    repack_saving: float  # the share of a pass that repacked weights save, or 0 if they are not worth it
    rollback: Rollback
    width_invariant: bool
    cell_invariant: bool  # logits do not depend on which cells a sequence got, or on its neighbours
    shares_passes: bool  # it is cell-invariant, or sharing adds only rounding to what is inexact anyway
    rounding: float  # the largest change of a logit that came from the batch's width alone
    seconds: list[tuple[int, float]]  # the time of one pass, by width
    expert_bytes: list[tuple[int, float]]  # the size of the distinct experts in those passes
    expert_byte_seconds: float
    checkpoint_seconds: float
    rebuild_seconds: float  # what a change of width costs; on a GPU, much of a pass
    disturbed: bool  # other programs were busy during the timing, so it is repeated at a quiet moment
    predictions: dict[str, str]  # the likeliest token after each start of a built-in text
    head_seconds: list[tuple[int, float]]
    failed: dict[str, str]  # the features that do not work, and why
    expires: float = math.inf  # the time from which the model is measured again
    origin: str = ""  # the files, the devices and the build: what the logits depend on
    race: Race | None = None  # the race that chose these kernels, if there was one

    @property
    def token_seconds(self) -> float:
        """The time of a pass with no guesses."""
        return dict(self.seconds)[1]

    def costs(self, rollback: Rollback, adaptive: bool) -> Costs:
        checkpoint = self.checkpoint_seconds if rollback is CHECKPOINT else None
        experts = None
        if self.expert_byte_seconds:
            experts = ExpertCosts(dict(self.expert_bytes), self.expert_byte_seconds)
        return Costs(dict(self.seconds), checkpoint, self.rebuild_seconds, adaptive, experts)

    def is_too_slow_for(self, target: Profile) -> bool:
        return self.token_seconds > _SLOWEST_DRAFT * target.token_seconds

    def agreement(self, draft: Profile) -> float:
        """Return a first estimate of how often the draft is right."""
        starts = self.predictions.keys() & draft.predictions.keys()
        agreed = [start for start in starts if _agree(self.predictions[start], draft.predictions[start])]
        share = len(agreed) / max(len(starts), 1)
        # The text is short, so the share is drawn towards the usual one, unless it is close to nothing.
        return min(2 * share, (share + _USUAL_AGREEMENT) / 2)


def _agree(first: str, second: str) -> bool:
    """With different vocabularies, one model's token may be just the start of the other's."""
    shorter, longer = sorted((first, second), key=len)
    return longer.startswith(shorter) and bool(shorter.strip())


def load_profile(
    probe: Probe,
    devices: Sequence[Device],
    layers: int,
    announce: Announce,
    remeasure: bool = False,
) -> Profile:
    """Return the stored profile, after measuring it if need be.

    If the probe's kernels are not `STOCK`, the best of ours for this machine are used.
    """
    probe = replace(probe, failed={})
    machine_code = ""
    if probe.kernels != STOCK:
        try:
            probe.kernels, machine_code = hooking.host_kernels()
        except KernelsUnavailable as reason:
            probe.kernels = STOCK
            probe.failed[KERNELS_STAGE] = str(reason)
    origin = repr((probe.identity, machine_code, probe.failed, [device.name for device in devices]))
    key = repr((origin, probe.threads, _rough_placement(probe, devices, layers)))

    fields = json.loads(storage.read_entry("profiles", key) or "{}")
    if remeasure or _is_stale(fields, probe.threads):
        failed_last_time = fields.get("failed", {})
        ruled_out = dict(probe.failed)
        fields = _measure(probe, announce)
        if fields["failed"] != ruled_out:
            # A first failure may be a passing one, so the next run tries again.
            failed_twice = fields["failed"].keys() == failed_last_time.keys()
            fields["expires"] = time.time() + (_FAILURE_SECONDS if failed_twice else 0)
        storage.write_entry("profiles", key, json.dumps(fields).encode())
    if crash := fields["failed"].get(MODEL_STAGE):
        raise SpecdecError(crash, t"update the GPU's driver, and then use {Option('remeasure', True)}")

    fields["rollback"] = ROLLBACKS[fields["rollback"]["name"]]
    fields["schedule"] = Schedule(*fields["schedule"])
    fields["origin"] = origin + repr(probe.offload)
    return Profile(**fields)


def _is_stale(fields: dict[str, Any], threads: int) -> bool:
    if not fields or time.time() >= fields["expires"]:
        return True
    return bool(fields["disturbed"]) and is_quiet_now(threads)


def _rough_placement(probe: Probe, devices: Sequence[Device], layers: int) -> tuple[list[int], list[int]]:
    """Round a placement off, so that one profile still serves after a small change in free memory.

    Counts of layers become eighths of the model, and the delays of servers become powers of three.
    """
    counts = (probe.placement.gpu_layers, len(probe.offload.cpu_experts))
    eighths = [8 * count // layers for count in counts]
    delays = [int(math.log(max(device.round_trip / _NEARBY_SECONDS, 1), 3)) for device in devices]
    return eighths, delays


def is_quiet_now(threads: int) -> bool:
    crowding = cores.Crowding()
    time.sleep(0.1)
    return crowding.free_cpus()[0] >= min(threads, cores.usable_cores())


def _measure(probe: Probe, announce: Announce) -> dict[str, Any]:
    """Try again without each feature that fails, until only the model itself is left to blame."""
    while True:
        report = ask_child("probe", probe, announce)
        if report.result:
            return report.result
        stage = report.stage
        if stage == MODEL_STAGE and report.crashed and probe.placement.kernels != STOCK:
            stage = KERNELS_STAGE
        if stage == MODEL_STAGE and report.crashed and probe.placement.gpu_layers:
            # This is stored like a profile, or a faulty driver would delay every command.
            return {"failed": {MODEL_STAGE: str(report.failure())}, "disturbed": False}
        if stage == MODEL_STAGE or stage in probe.failed:
            raise report.failure()
        reason = str(report.failure())
        if stage == HEAD_STAGE and report.crashed:
            detail = reason.rpartition(": ")[2]
            reason = f"llama.cpp cannot pass this target's hidden states to it ({detail})"
        probe.failed[stage] = reason
