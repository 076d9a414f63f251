"""How a kernel orders its work. That decides its speed on a given CPU, and never a bit of its result."""

from typing import NamedTuple


class Schedule(NamedTuple):
    strands: int = 8  # far-apart parts of a matrix that are read side by side
    group_slots: int = 48  # tokens that share one unpacking of the weights


# The first is the default. Some cores read many streams faster than a few, and others the reverse.
SCHEDULES = (Schedule(), Schedule(strands=2))
