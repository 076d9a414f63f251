"""Starting a child process of the first-use check, and reading its answer. `child.py` is the other side."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict

from ...base.errors import CheckKilled, gist
from ..binding.rpc import check_free
from .child import MODEL_STAGE, Probe, Report
from .portable_words import words_from_json

_STOPPED_FROM_OUTSIDE = (2, 9, 15)  # SIGINT, SIGKILL, SIGTERM

# It is told the activity, and the share of the check that is done.
type Announce = Callable[[str, float], None]


def ask_child(module: str, probe: Probe, announce: Announce) -> Report:
    """Run a module of this package on the probe."""
    for endpoint in probe.offload.rpc:
        check_free(endpoint)
    # -P keeps the current folder, which may hold anyone's modules, off the child's path.
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", json.dumps(asdict(probe))]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        assert child.stdout is not None
        try:
            report, last_log_line = _read_report(child.stdout, announce)
        except BaseException:
            child.kill()
            raise
    # These two failures say nothing about the model, so they are raised before anything can be stored.
    if -child.returncode in _STOPPED_FROM_OUTSIDE:
        raise CheckKilled(
            "the first-use check was killed, perhaps for lack of memory", "close programs and retry"
        )
    if report.server_lost:
        raise report.failure()
    if not report.result and not report.error:
        cause = gist(last_log_line) or _ending(child.returncode)
        report.error = f"llama.cpp crashed on {probe.shards[0]}: {cause}"
        report.crashed = True
    return report


def _ending(status: int) -> str:
    """A negative status is the signal that ended the process."""
    signal_name = signal.strsignal(-status) if status < 0 else None
    return signal_name or f"status {status}"


def _read_report(lines: Iterable[bytes], announce: Announce) -> tuple[Report, str]:
    """Return what the child reported, and the last other line that it printed, which may explain a crash."""
    report = Report(MODEL_STAGE)
    last_log_line = ""
    for line in lines:
        if not line.startswith(b'{"'):
            last_log_line = line.decode(errors="replace")
            continue
        match json.loads(line):
            case {"stage": stage}:
                report.stage = stage
            case {"activity": activity, "share_done": share_done}:
                announce(activity, share_done)
            case {"result": result}:
                report.result = result
            case {"error": cause, "remedies": remedies, "server_lost": server_lost}:
                report.error = words_from_json(cause)
                report.remedies = tuple(map(words_from_json, remedies))
                report.server_lost = server_lost
    return report, last_log_line
