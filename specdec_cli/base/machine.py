"""What this process may use of the machine."""

import contextlib
import ctypes
import math
import platform
import re
import sys
from functools import cache
from pathlib import Path

import psutil

if sys.platform != "win32":
    import resource

_CGROUPS = Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """Return how many cores' worth of time a container allows, which is infinite without a limit."""
    # A setting is a quota and its period. Version 1 of control groups keeps the two in separate files.
    settings = [read(folder / "cpu.max").split() for folder in _own_cgroups()]
    settings.append([read(_CGROUPS / "cpu/cpu.cfs_quota_us"), read(_CGROUPS / "cpu/cpu.cfs_period_us")])
    cores = math.inf
    for setting in settings:
        if setting and setting[0].isdigit():
            cores = min(cores, int(setting[0]) / int(setting[1]))
    return cores


def available_memory() -> int:
    """Return the bytes that are free, on the machine and under the limits of any container."""
    rooms = [_room_in(folder, "memory.max", "memory.current", "") for folder in _own_cgroups()]
    rooms.append(_room_in(_CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
    limited = [room for room in rooms if room is not None]
    return max(min([psutil.virtual_memory().available, *limited]), 0)


def _room_in(cgroup: Path, limit_file: str, usage_file: str, stat_prefix: str) -> int | None:
    """Return the bytes left under a control group's limit, if it has one. Cached files count as free."""
    limit = read(cgroup / limit_file)
    if not limit.isdigit():
        return None
    usage = int(read(cgroup / usage_file) or 0)
    statistics = read(cgroup / "memory.stat")
    cached = re.findall(rf"^{stat_prefix}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
    return int(limit) - usage + sum(map(int, cached))


def peak_memory() -> int:
    """Return the most bytes that this process has had resident, mapped weights included."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if platform.system() == "Darwin" else peak * 1024  # Linux counts in KiB.


@cache
def cpu_name() -> str:
    lines = read(Path("/proc/cpuinfo")).splitlines()
    named = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(named, "") or platform.processor() or platform.machine()


def is_apple_silicon() -> bool:
    return platform.system() == "Darwin" and platform.machine() == "arm64"


def sysctl(key: str) -> int:
    """Return a number that macOS keeps about the machine, or 0 if it has none under this key."""
    value = ctypes.c_uint64()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    no_new_value = (None, ctypes.c_size_t(0))
    ctypes.CDLL(None).sysctlbyname(key.encode(), ctypes.byref(value), ctypes.byref(size), *no_new_value)
    return value.value


def readable_size(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    if size >= 1e7:
        return f"{size / 1e6:.0f} MB"
    return f"{size / 1e6:.1f} MB"


def _own_cgroups() -> list[Path]:
    """Return this process's control group and those above it, any of which may set a limit."""
    folders: list[Path] = []
    for line in read(Path("/proc/self/cgroup")).splitlines():
        if line.startswith("0::/"):
            own = Path(line.removeprefix("0::/"))
            folders += [_CGROUPS / folder for folder in (own, *own.parents)]
    return folders


def read(path: Path) -> str:
    """Return the text of a small file, or an empty string if it cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
