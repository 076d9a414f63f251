"""How many threads to run: what the machine has, and what other programs leave of it from moment to moment.

ggml's threads spin while they wait for each other. So one thread too many, which has to take turns with
another program, makes a pass many times slower than one too few.
"""

import contextlib
import math
import os
import platform
import subprocess
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from time import perf_counter, process_time, sleep
from typing import NamedTuple

import psutil

from . import machine

_CPUS = Path("/sys/devices/system/cpu")
_TOLERATED_CORES = 0.35  # of other programs' use, before it costs a thread
_WINDOW = 0.08  # seconds; the system counts time in hundredths
_PAUSE = 0.25  # seconds without a pass, after which what was seen in them may be over
_FIRST_RETRY = 2.0  # seconds
_EFFICIENT = 0.75  # a core with less than this share of the best one's capacity is an efficiency core


def usable_cores() -> int:
    """Physical performance cores within the affinity mask and the quota. Hyperthreads add no bandwidth."""
    cores = _apple_performance_cores() or psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if allowed := _allowed_cpus():
        siblings = (
            machine.read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu
            for cpu in _fastest(allowed)
        )
        cores = min(cores, len(set(siblings)))
    return max(1, math.floor(min(cores, machine.cpu_quota())))


class _Usage(NamedTuple):
    """Seconds since some moment: on the clock, and of CPU time for other programs."""

    clock: float
    others: float
    niced: float  # the part of `others` that ran at low priority


class Crowding:
    """Watches, from now on, how many CPUs other programs leave free."""

    def __init__(self) -> None:
        self._cpus = _allowed_cpus() or list(range(psutil.cpu_count() or 1))
        self.start = self._usage()

    def free_cpus(self) -> tuple[int, int]:
        """Since the last call: counting all other programs, and counting only those of normal priority."""
        start, self.start = self.start, self._usage()
        elapsed, others, niced = (now - then for now, then in zip(self.start, start))
        free = (len(self._cpus) - used / elapsed + _TOLERATED_CORES for used in (others, others - niced))
        strict, lenient = (max(math.floor(each), 1) for each in free)
        return strict, lenient

    def _usage(self) -> _Usage:
        times = [each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        ours, niced = process_time() + sum(os.times()[2:4]), sum(getattr(each, "nice", 0.0) for each in times)
        busy = niced + sum(each.user + each.system for each in times)
        return _Usage(perf_counter(), busy - ours, 0.0 if psutil.Process().nice() > 0 else niced)


class Governor:
    """Says how many threads the next pass should have."""

    def __init__(self) -> None:
        self._crowding, self._lock = Crowding(), threading.Lock()
        self._free = self._passes = 0
        self._last_pass = -math.inf
        self._trying, self._retry_at, self._retry_after = False, 0.0, _FIRST_RETRY

    @contextlib.contextmanager
    def threads(self, most: int) -> Iterator[int]:
        """Surround a pass. Passes on other threads of this process take their share too."""
        with self._lock:
            if (now := perf_counter()) - self._crowding.start.clock >= _WINDOW:
                self._adjust(now, most)
                if self._free < most and not self._passes and now - self._last_pass > _PAUSE:
                    sleep(_WINDOW / 2)  # far less than a prompt's pass on too few threads would lose
                    self._adjust(now, most)
            self._passes += 1
            count = max(min(most, (self._free or most) // self._passes), 1)
        try:
            yield count
        finally:
            with self._lock:
                self._passes, self._last_pass = self._passes - 1, perf_counter()

    def _adjust(self, now: float, most: int) -> None:
        """A program of low priority may step aside if we take its core. Only trying shows whether it does."""
        strict, lenient = self._crowding.free_cpus()
        if self._trying and strict < min(self._free, most):
            self._retry_at, self._retry_after = now + self._retry_after, self._retry_after * 2
        self._trying = now >= self._retry_at and strict < min(lenient, most)
        self._free = lenient if self._trying else strict


def _allowed_cpus() -> list[int]:
    return (psutil.Process().cpu_affinity() or []) if hasattr(psutil.Process, "cpu_affinity") else []


def _fastest(cpus: list[int]) -> list[int]:
    """Linux lists Intel's performance cores, and gives each Arm core a capacity."""
    spans = (span.split("-") for span in machine.read(Path("/sys/devices/cpu_core/cpus")).split(",") if span)
    listed = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    capacities = {
        cpu: int(machine.read(_CPUS / f"cpu{cpu}/cpu_capacity") or 1) for cpu in listed & {*cpus} or cpus
    }
    return [cpu for cpu, each in capacities.items() if each >= _EFFICIENT * max(capacities.values())]


@cache
def _apple_performance_cores() -> int:
    if platform.system() != "Darwin":
        return 0
    asked = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
    return int(asked.stdout.strip() or 0)


governor = Governor()  # it watches from the import on, so that the first pass already knows the machine
