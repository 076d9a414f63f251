"""The command line in a process of its own."""

import subprocess
import sys
import time

from conftest import Result

COMMAND = [sys.executable, "-m", "specdec_cli"]


def start(*arguments, **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **streams | options)


def finish(process):
    out, err = process.communicate(timeout=120)
    return Result(process.returncode, out.decode(), err.decode())


def run(*arguments, **options):
    return finish(start(*arguments, **options))


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError
