"""What is known of one model on this machine. It is measured on first use, by `probe` in a child process."""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...base import cores, storage
from ...base.errors import SpecdecError
from ...engine.costs import Costs
from ...kernels.ggml import KernelsUnavailable
from ...kernels.schedule import Schedule
from ..binding import hooking
from ..binding.devices import Device
from ..binding.model import STOCK
from ..cache.rollback import CHECKPOINT, ROLLBACKS, Rollback
from .child import HEAD_STAGE, KERNELS_STAGE, MODEL_STAGE, Probe, ask_child

_USUAL_AGREEMENT = 0.65
_SLOWEST_DRAFT = 0.7  # of the target's time for a pass
_FAILURE_SECONDS = 24 * 3600  # for which a feature that failed twice running is not tried again
_NEARBY = 0.02  # seconds to ask a server something, connecting included
STAGES = {
    MODEL_STAGE: "Measuring the cost of a pass",
    KERNELS_STAGE: "Compiling and checking kernels",
    HEAD_STAGE: "Trying the head",
}


@dataclass
class Profile:
    kernels: str
    schedule: Schedule
    repack_saving: float  # the share of a pass that repacked weights save, or 0 if they are not worth it
    rollback: Rollback
    width_invariant: bool
    cell_invariant: bool  # logits do not depend on which cells a sequence got, or on its neighbours
    rounding: float  # the largest change of a logit that came from the batch's width alone
    seconds: list[tuple[int, float]]  # of one pass, by width
    checkpoint_seconds: float
    rebuild_seconds: float  # what a change of width costs; on a GPU, much of a pass
    disturbed: bool  # other programs were busy during the timing, so it is repeated at a quiet moment
    predictions: dict[str, str]  # after each start of a built-in text; a draft that shares none is useless
    head_seconds: list[tuple[int, float]]
    failed: dict[str, str]
    expires: float = math.inf
    origin: str = ""  # the files, the devices and the build: what the logits depend on

    @property
    def token_seconds(self) -> float:
        """Of a pass with no guesses."""
        return dict(self.seconds)[1]

    def costs(self, rollback: Rollback, adaptive: bool) -> Costs:
        checkpoint = self.checkpoint_seconds if rollback is CHECKPOINT else None
        return Costs(dict(self.seconds), checkpoint, self.rebuild_seconds, adaptive)

    def is_too_slow_for(self, target: Profile) -> bool:
        return self.token_seconds > _SLOWEST_DRAFT * target.token_seconds

    def agreement(self, draft: Profile) -> float:
        """A first estimate of how often a draft is right. A short text cannot rule a real draft out."""
        pairs = [
            sorted((ours, draft.predictions[at]))
            for at, ours in self.predictions.items()
            if at in draft.predictions
        ]
        # With other vocabularies, one's token may be just the start of the other's.
        same = sum(longer.startswith(shorter) and bool(shorter.strip()) for shorter, longer in pairs) / max(
            len(pairs), 1
        )
        return min(2 * same, (same + _USUAL_AGREEMENT) / 2)


def load_profile(
    probe: Probe,
    devices: Sequence[Device],
    layers: int,
    announce: Callable[[str], None],
    remeasure: bool = False,
) -> Profile:
    """The probe's kernels are `STOCK`, or anything else for the best of ours."""
    machine_code, probe = "", replace(probe, failed={})
    if probe.kernels != STOCK:
        try:
            probe.kernels, machine_code = hooking.host_kernels()
        except KernelsUnavailable as reason:
            probe.kernels, probe.failed[KERNELS_STAGE] = STOCK, str(reason)
    origin = repr((probe.identity, machine_code, probe.failed, [each.name for each in devices]))
    key, known = repr((origin, probe.threads, _likeness(probe, devices, layers))), dict(probe.failed)
    stored = json.loads(storage.read_entry("profiles", key) or "{}")
    stale = not stored or time.time() >= stored["expires"]
    if remeasure or stale or (stored["disturbed"] and _is_quiet_now(probe.threads)):
        before, stored = stored.get("failed", {}), _measure(probe, announce)
        if stored["failed"] != known:  # it may have been a passing failure, so the next run tries again
            stored["expires"] = time.time() + _FAILURE_SECONDS * (stored["failed"].keys() == before.keys())
        storage.write_entry("profiles", key, json.dumps(stored).encode())
    stored |= {"rollback": ROLLBACKS[stored["rollback"]["name"]], "schedule": Schedule(*stored["schedule"])}
    return Profile(**stored | {"origin": origin + repr(probe.offload)})


def _likeness(probe: Probe, devices: Sequence[Device], layers: int) -> tuple[Any, ...]:
    """Placements of about the same cost share a profile, which so outlasts small changes in free memory."""
    eighths = [
        math.floor(8 * count / layers)
        for count in (probe.placement.gpu_layers, len(probe.offload.cpu_experts))
    ]
    return eighths, [int(math.log(max(each.round_trip / _NEARBY, 1), 3)) for each in devices]


def _is_quiet_now(threads: int) -> bool:
    crowding = cores.Crowding()
    time.sleep(0.1)
    return crowding.free_cpus()[0] >= min(threads, cores.usable_cores())


def _measure(probe: Probe, announce: Callable[[str], None]) -> dict[str, Any]:
    """Try again without each feature that fails, until only the model itself is left to blame."""
    while True:
        report = ask_child(
            "probe", probe, lambda stage: announce(STAGES.get(stage, "Checking that guesses roll back"))
        )
        if report.result:
            return report.result
        stage, reason = report.stage, str(report.error)
        if stage == MODEL_STAGE and report.crashed and probe.placement.kernels != STOCK:
            stage = KERNELS_STAGE
        if stage == MODEL_STAGE or stage in probe.failed:
            raise SpecdecError(reason)
        if stage == HEAD_STAGE and report.crashed:
            reason = f"llama.cpp cannot pass this target's hidden states to it ({reason.rpartition(': ')[2]})"
        probe.failed[stage] = reason
