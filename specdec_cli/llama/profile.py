"""What is known of one model on this machine. It is measured on first use, in a process of its own.

llama.cpp aborts on what it cannot do. In a child, that only tells us which feature to leave out.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..base import cores, machine, storage
from ..base.errors import OutOfMemory, SpecdecError
from ..engine.costs import Costs
from ..kernels.ggml import KernelsUnavailable
from ..kernels.schedule import Schedule
from . import hooking, library
from .model import STOCK, Placement
from .rollback import CHECKPOINT, ROLLBACKS, Rollback

_USUAL_AGREEMENT = 0.65
_SLOWEST_DRAFT = 0.7  # of the target's time for a pass
_STOPPED_FROM_OUTSIDE = (2, 9, 15)  # SIGINT, SIGKILL, SIGTERM
KERNELS, HEAD, MODEL, SHARING = "kernels", "head", "model", "sharing"
STAGES = {
    MODEL: "Measuring the cost of a pass",
    KERNELS: "Compiling and checking kernels",
    HEAD: "Trying the head",
}


@dataclass
class Probe:
    """What the child is to measure."""

    shards: list[str]
    head_shards: list[str]  # the same files, if the model has a head of its own; empty for no head
    threads: int
    gpu_layers: int
    kernels: str
    yields_cores: bool
    failed: dict[str, str] = field(default_factory=dict)  # features to leave out, and why

    @property
    def placement(self) -> Placement:
        return Placement(
            self.threads,
            self.gpu_layers,
            STOCK if KERNELS in self.failed else self.kernels,
            self.yields_cores,
        )


@dataclass
class ProbeReport:
    """A line of the child's output: the stage that it is in, and in the end how that went."""

    stage: str
    profile: dict[str, Any] | None = None  # a `Profile`, as it is stored
    error: str | None = None
    out_of_memory: bool = False


@dataclass
class Profile:
    kernels: str
    schedule: Schedule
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
    origin: str = ""  # the files, the CPU and the build: what the logits depend on

    @property
    def token_seconds(self) -> float:
        """Of a pass with no guesses."""
        return dict(self.seconds)[1]

    def costs(self, rollback: Rollback, adaptive: bool) -> Costs:
        checkpoint = self.checkpoint_seconds if rollback is CHECKPOINT else None
        return Costs(dict(self.seconds), checkpoint, self.rebuild_seconds, adaptive)

    def is_too_slow_for(self, target: "Profile") -> bool:
        return self.token_seconds > _SLOWEST_DRAFT * target.token_seconds

    def agreement(self, draft: "Profile") -> float:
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
    shards: Sequence[Path],
    head_shards: Sequence[Path],
    threads: int | None,
    gpu_layers: int,
    use_kernels: bool,
    announce: Callable[[str], None],
    remeasure: bool = False,
) -> Profile:
    yields_cores, threads = threads is None, threads or cores.usable_cores()
    probe = Probe([*map(str, shards)], [*map(str, head_shards)], threads, gpu_layers, STOCK, yields_cores)
    machine_code = ""
    if use_kernels and not gpu_layers:
        try:
            probe.kernels, machine_code = hooking.host_kernels()
        except KernelsUnavailable as reason:
            probe.failed[KERNELS] = str(reason)
    files = [
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
        for path in (*shards, *head_shards)
    ]
    build = (machine.cpu_name(), library.build_identity(), machine_code, storage.source_version("llama"))
    origin = repr((files, gpu_layers, probe.failed, build))
    key = repr((origin, threads))
    stored = None if remeasure else storage.read_entry("profiles", key)
    if stored is None or (json.loads(stored)["disturbed"] and _is_quiet_now(threads)):
        stored = _measure(probe, announce)
        storage.write_entry("profiles", key, stored)
    profile = Profile(**json.loads(stored))
    profile.rollback = ROLLBACKS[json.loads(stored)["rollback"]["name"]]
    profile.schedule, profile.origin = Schedule(*profile.schedule), origin
    return profile


def _is_quiet_now(threads: int) -> bool:
    crowding = cores.Crowding()
    time.sleep(0.1)
    return crowding.free_cpus()[0] >= min(threads, cores.usable_cores())


def _measure(probe: Probe, announce: Callable[[str], None]) -> bytes:
    """Try again without each feature that fails, until only the model itself is left to blame."""
    while True:
        report, last_words = _run_probe(probe, announce)
        if report.profile:
            return json.dumps(report.profile).encode()
        reason, stage = report.error or f"llama.cpp crashed on {probe.shards[0]}: {last_words}", report.stage
        if report.out_of_memory:
            raise OutOfMemory(reason)
        if stage == MODEL and not report.error and probe.placement.kernels != STOCK:
            stage = KERNELS
        if stage == MODEL or stage in probe.failed:
            raise SpecdecError(reason)
        probe.failed[stage] = reason


def _run_probe(probe: Probe, announce: Callable[[str], None]) -> tuple[ProbeReport, str]:
    """The child's last report, and the gist of what it wrote to stderr."""
    # -P keeps the current folder, which may hold anyone's modules, off the child's path.
    command = [sys.executable, "-P", "-m", f"{__package__}.probe", json.dumps(asdict(probe))]
    report = ProbeReport(MODEL)
    errors: list[bytes] = []
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        try:
            for line in child.stdout or ():
                if not line.startswith(b'{"'):
                    errors.append(line)
                elif (report := ProbeReport(**json.loads(line))) == ProbeReport(report.stage):
                    announce(STAGES.get(report.stage, "Checking that guesses roll back"))
        except BaseException:
            child.kill()
            raise
    if -child.returncode in _STOPPED_FROM_OUTSIDE:  # says nothing about the feature, so nothing may be stored
        raise SpecdecError(
            "the first-use check was killed, perhaps for lack of memory; close programs and retry"
        )
    gist = b" ".join(b" ".join(errors[-1:]).split()).decode(errors="replace")
    return report, gist[:200] or f"status {child.returncode}"
