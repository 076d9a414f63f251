"""Asking llama.cpp from a process of its own. There, an abort only tells us what it cannot do."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ...base import machine, storage
from ...base.errors import CheckKilled, ServerLost, SpecdecError, gist
from ...kernels.ggml import KernelsUnavailable
from ..binding import library
from ..binding.devices import Offload
from ..binding.model import STOCK, Placement
from ..binding.rpc import check_free

KERNELS_STAGE = "kernels"
HEAD_STAGE = "head"
MODEL_STAGE = "model"
SHARING_STAGE = "sharing"
_STOPPED_FROM_OUTSIDE = (2, 9, 15)  # SIGINT, SIGKILL, SIGTERM


@dataclass
class Probe:
    """What a child is to measure."""

    shards: list[str]
    head_shards: list[str]  # the same files, if the model has a head of its own; empty for no head
    threads: int
    offload: Offload
    kernels: str
    yields_cores: bool
    failed: dict[str, str] = field(default_factory=dict)  # features to leave out, and why

    @property
    def placement(self) -> Placement:
        return Placement(
            self.threads,
            self.offload,
            STOCK if KERNELS_STAGE in self.failed else self.kernels,
            self.yields_cores,
        )

    @property
    def identity(self) -> str:
        """Changes with the files, the CPU or the build."""
        paths = map(Path, (*self.shards, *self.head_shards))
        files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return repr((files, machine.cpu_name(), library.build_identity(), storage.source_version("llama")))


@dataclass
class Report:
    """A line of the child's output: the stage that it is in, and in the end how that went."""

    stage: str
    result: dict[str, Any] | None = None
    error: str | None = None
    server_lost: bool = False
    crashed: bool = False


def ask_child(module: str, probe: Probe, announce: Callable[[str], None]) -> Report:
    """Its last report. `announce` is told each stage."""
    for endpoint in probe.offload.rpc:
        check_free(endpoint)
    # -P keeps the current folder, which may hold anyone's modules, off the child's path.
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", json.dumps(asdict(probe))]
    report, last_words = Report(MODEL_STAGE), b""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        try:
            for line in child.stdout or ():
                if not line.startswith(b'{"'):
                    last_words = line
                elif (report := Report(**json.loads(line))) == Report(report.stage):
                    announce(report.stage)
        except BaseException:
            child.kill()
            raise
    # Neither says anything about a feature, so nothing may be stored.
    if -child.returncode in _STOPPED_FROM_OUTSIDE:
        raise CheckKilled(
            "the first-use check was killed, perhaps for lack of memory", "close programs and retry"
        )
    if report.server_lost:
        raise ServerLost(str(report.error))
    if not (report.result or report.error):
        cause = gist(last_words.decode(errors="replace")) or f"status {child.returncode}"
        report.error, report.crashed = f"llama.cpp crashed on {probe.shards[0]}: {cause}", True
    return report


_stages = [MODEL_STAGE]


def enter(stage: str) -> None:
    """In the child."""
    _stages.append(stage)
    _send(Report(stage))


def answer_parent(measure: Callable[[Probe], Any]) -> NoReturn:
    """The child's whole life. `measure` returns a dataclass."""
    os.environ["GGML_NO_BACKTRACE"] = "1"  # or ggml starts a debugger when it aborts
    asked = json.loads(sys.argv[1])
    asked["offload"] = Offload(**{name: tuple(value) for name, value in asked["offload"].items()})
    try:
        _send(Report(MODEL_STAGE, asdict(measure(Probe(**asked)))))
    except (SpecdecError, KernelsUnavailable) as error:
        _send(Report(_stages[-1], error=str(error), server_lost=isinstance(error, ServerLost)))
    os._exit(0)  # freeing a GPU's buffers at exit can crash, and gains nothing


def _send(report: Report) -> None:
    print(json.dumps(asdict(report)), flush=True)
