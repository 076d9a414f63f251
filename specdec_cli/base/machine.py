"""What this process may use of the machine."""

import contextlib
import math
import platform
import re
from functools import cache
from pathlib import Path
lazy import resource  # Windows does not have it.

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """How many cores' worth of time a container allows."""
    quotas = [read(folder / "cpu.max").split() for folder in _own_cgroups()]
    quotas.append([read(_CGROUPS / "cpu" / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")])
    shares = [int(each[0]) / int(each[1]) for each in quotas if each and each[0].isdigit()]
    return min(shares, default=math.inf)


def available_memory() -> int:
    """In a container, its limit less what it holds. Cached files do not count, as they make way."""
    groups = [(folder, "memory.max", "memory.current", "") for folder in _own_cgroups()]
    groups.append((_CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
    rooms = [psutil.virtual_memory().available]
    for folder, limit, usage, prefix in groups:
        if read(folder / limit).isdigit():
            cached = re.findall(
                rf"^{prefix}(?:in)?active_file (\d+)", read(folder / "memory.stat"), re.MULTILINE
            )
            rooms.append(int(read(folder / limit)) - int(read(folder / usage) or 0) + sum(map(int, cached)))
    return max(min(rooms), 0)


def peak_memory() -> int:
    """The most that this process has had resident, mapped weights included."""
    if platform.system() == "Windows":
        return int(getattr(psutil.Process().memory_info(), "peak_wset"))  # noqa: B009
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


@cache
def cpu_name() -> str:
    lines = read(Path("/proc/cpuinfo")).splitlines()
    named = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(named, "") or platform.processor() or platform.machine()


def readable_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{0 if size >= 1e7 else 1}f} MB"


def _own_cgroups() -> list[Path]:
    """This process's control group and those above it, any of which may set a limit."""
    unified = [line[4:] for line in read(Path("/proc/self/cgroup")).splitlines() if line.startswith("0::/")]
    return [_CGROUPS / folder for own in map(Path, unified) for folder in (own, *own.parents)]


def read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
