"""The command line in a process of its own."""

import atexit
import subprocess
import sys
import time

from conftest import Result

COMMAND = [sys.executable, "-m", "specdec_cli"]


def start(*arguments, **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], **streams | options)
    atexit.register(_end, process)
    return process


def _end(process):
    """A test that fails, or that only waits for the status, leaves its process or its pipes behind."""
    with process:
        process.kill()


def finish(process, input=None):
    out, err = process.communicate(input, timeout=120)
    return Result(process.returncode, out.decode(), err.decode())


def run(*arguments, input=None, **options):
    """`input` comes through a pipe."""
    if input is not None:
        options["stdin"] = subprocess.PIPE
    return finish(start(*arguments, **options), input)


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError
