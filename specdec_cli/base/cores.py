"""How many threads to run: what the machine has, and what other programs leave of it from moment to moment.

ggml's threads spin while they wait for each other. So one thread too many, which has to take turns with
another program, makes a pass many times slower than one too few.
"""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from itertools import accumulate
from time import perf_counter, process_time, sleep
from typing import NamedTuple

import psutil

from . import machine
from .core_kinds import cores_of_each_kind

_TOLERATED_CORES = 0.35  # of other programs' use, before it costs a thread
_WINDOW = 0.08  # seconds; the system counts time in hundredths
_PAUSE = 0.25  # seconds without a pass, after which what was seen in them may be over
_FIRST_RETRY = 2.0  # seconds


def usable_cores() -> int:
    """Count the physical performance cores that this process may use. Hyperthreads add no bandwidth."""
    return thread_choices()[0]


def thread_choices() -> list[int]:
    """Return a thread for each of the fastest cores, and then the totals as each slower kind is added."""
    physical_cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    most = max(math.floor(min(physical_cores, machine.cpu_quota())), 1)
    totals = accumulate(cores_of_each_kind(_allowed_cpus()) or [physical_cores])
    return sorted({min(total, most) for total in totals})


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
        """Return how many CPUs were free since the last call.

        The first number counts all other programs, and the second only those of normal priority.
        """
        before = self.start
        self.start = self._usage()
        elapsed = self.start.clock - before.clock
        others = self.start.others - before.others
        niced = self.start.niced - before.niced
        return self._free_beside(others / elapsed), self._free_beside((others - niced) / elapsed)

    def _free_beside(self, busy_cpus: float) -> int:
        return max(math.floor(len(self._cpus) - busy_cpus + _TOLERATED_CORES), 1)

    def _usage(self) -> _Usage:
        per_cpu = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        niced = sum(getattr(times, "nice", 0.0) for times in per_cpu)
        busy = niced + sum(times.user + times.system for times in per_cpu)
        own_times = os.times()
        ours = process_time() + own_times.children_user + own_times.children_system
        if psutil.Process().nice() > 0:  # No program would step aside for one of low priority itself.
            niced = 0.0
        return _Usage(perf_counter(), busy - ours, niced)


class Governor:
    """Says how many threads the next pass should have."""

    def __init__(self) -> None:
        self._crowding = Crowding()
        self._lock = threading.Lock()
        self._free = 0  # CPUs; 0 until they have been measured
        self._passes = 0  # those that are running now
        self._last_pass = -math.inf
        self._trying = False  # whether we are using the cores of programs of low priority
        self._retry_at = 0.0
        self._retry_after = _FIRST_RETRY

    @contextlib.contextmanager
    def threads(self, most: int) -> Iterator[int]:
        """Surround a pass. Passes on other threads of this process take their share too."""
        with self._lock:
            now = perf_counter()
            if now - self._crowding.start.clock >= _WINDOW:
                self._adjust(now, most)
                if self._free < most and not self._passes and now - self._last_pass > _PAUSE:
                    # The load may be over, so look again. A prompt on too few threads would lose far more.
                    sleep(_WINDOW / 2)
                    self._adjust(now, most)
            self._passes += 1
            share = (self._free or most) // self._passes
            count = max(min(most, share), 1)
        try:
            yield count
        finally:
            with self._lock:
                self._passes -= 1
                self._last_pass = perf_counter()

    def _adjust(self, now: float, most: int) -> None:
        """A program of low priority may step aside if we take its core. Only trying shows whether it does."""
        strict, lenient = self._crowding.free_cpus()
        if self._trying and strict < min(self._free, most):
            self._retry_at = now + self._retry_after
            self._retry_after *= 2
        self._trying = now >= self._retry_at and strict < min(lenient, most)
        self._free = lenient if self._trying else strict


def _allowed_cpus() -> list[int]:
    if not hasattr(psutil.Process, "cpu_affinity"):
        return []
    return psutil.Process().cpu_affinity() or []


governor = Governor()  # it watches from the import on, so that the first pass already knows the machine
