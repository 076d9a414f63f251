"""A CPU's fast and slow cores, as each system tells them apart."""

import ctypes
import platform
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from . import machine

_CPUS = Path("/sys/devices/system/cpu")
_ALIKE = 0.75  # Cores are of one kind if each has at least this share of the speed of the best.
# Of Windows' SYSTEM_CPU_SET_INFORMATION: its size, the group, the CPU and the core in that, and its class.
_CPU_SET = struct.Struct("<I8xHBB2xB")


class _Cpu(NamedTuple):
    core: object  # The hyperthreads of one core have this in common.
    speed: float  # It only compares with the others.


def cores_of_each_kind(allowed: list[int]) -> list[int]:
    """Count the physical cores of each kind among these CPUs, from the fastest down. It may be empty."""
    if platform.system() == "Darwin":
        levels = range(machine.sysctl("hw.nperflevels"))
        return [machine.sysctl(f"hw.perflevel{level}.physicalcpu") for level in levels]
    cpus = _windows_cpus(_cpu_sets(), allowed) if platform.system() == "Windows" else _linux_cpus(allowed)
    fastest_last = sorted(cpus, key=lambda cpu: cpu.speed)
    speeds = sorted(dict(fastest_last).values(), reverse=True)
    counts = []
    while speeds:
        counts.append(len([speed for speed in speeds if speed >= _ALIKE * speeds[0]]))
        del speeds[: counts[-1]]
    return counts


def _linux_cpus(allowed: list[int]) -> list[_Cpu]:
    """Linux gives each Arm core a capacity, and lists Intel's performance cores."""
    performance_cpus = _intel_performance_cpus()
    cpus = []
    for number in allowed:
        core = machine.read(_CPUS / f"cpu{number}/topology/thread_siblings_list") or number
        capacity = int(machine.read(_CPUS / f"cpu{number}/cpu_capacity") or 1)
        cpus.append(_Cpu(core, 2 * capacity if number in performance_cpus else capacity))
    return cpus


def _intel_performance_cpus() -> set[int]:
    """Read Linux's list of them, which looks like `0-9,12`."""
    cpus: set[int] = set()
    for span in machine.read(Path("/sys/devices/cpu_core/cpus")).split(","):
        if span:
            first, _, last = span.partition("-")
            cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _windows_cpus(cpu_sets: bytes, allowed: list[int]) -> list[_Cpu]:
    """Windows gives each core a class, which is higher for a faster one."""
    cpus = []
    offset = 0
    while offset < len(cpu_sets):
        size, group, number, core, speed_class = _CPU_SET.unpack_from(cpu_sets, offset)
        if number in allowed:
            cpus.append(_Cpu((group, core), 2**speed_class))
        offset += size
    return cpus


def _cpu_sets() -> bytes:
    """Return Windows' records of the CPUs. The first call only asks for their size."""
    if sys.platform != "win32":
        return b""
    ask = ctypes.WinDLL("kernel32").GetSystemCpuSetInformation
    size = ctypes.c_ulong()
    ask(None, 0, ctypes.byref(size), None, 0)
    records = ctypes.create_string_buffer(size.value)
    return records.raw if ask(records, size, ctypes.byref(size), None, 0) else b""
