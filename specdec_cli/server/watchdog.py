"""The last resort for ending a server, when native code holds the GIL and so no signal handler can run.

Python's own C handler still writes each signal's number to a descriptor. A small child process reads that,
and kills the server if it has not ended soon after.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

_SECONDS = 8
_PROGRAM = f"""
import os, signal, sys

signal.signal(signal.SIGALRM, lambda *_: os.kill(int(sys.argv[1]), signal.SIGKILL))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
while numbers := os.read(0, 64):  # The pipe closes when the server ends.
    is_ending = signal.SIGTERM in numbers or signal.SIGINT in numbers
    if is_ending and not signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.alarm({_SECONDS})
"""


@contextlib.contextmanager
def watchdog() -> Iterator[None]:
    if sys.platform == "win32":  # There a process is ended from outside without its help.
        yield
        return
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(os.getpid())]
    silent = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, process_group=0
    ) as child:
        assert child.stdin
        os.set_blocking(child.stdin.fileno(), False)
        earlier = signal.set_wakeup_fd(child.stdin.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
