"""Compiling many programs at once. llvmlite works on one thread, so other processes fill the cache too."""

import contextlib
import pickle
import subprocess
import sys
from collections.abc import Iterable

from .compiler import Program, entry_address, stored_code
from .isa import InstructionSet


def precompile(programs: Iterable[Program], isa: InstructionSet, cores: int) -> None:
    """If another process fails, nothing is lost: its programs are compiled when they are needed."""
    missing = [program for program in dict.fromkeys(programs) if stored_code(program, isa) is None]
    processes = max(min(cores, len(missing)), 1)
    with contextlib.ExitStack() as others:
        for index in range(1, processes):
            command = [
                sys.executable,
                "-P",
                "-m",
                __name__,
                pickle.dumps((missing[index::processes], isa)).hex(),
            ]
            others.enter_context(
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
        _compile(missing[::processes], isa)


def _compile(programs: list[Program], isa: InstructionSet) -> None:
    for program in programs:
        entry_address(program, isa)


if __name__ == "__main__":
    _compile(*pickle.loads(bytes.fromhex(sys.argv[1])))
