"""How a kernel orders its work. That decides its speed on a given CPU, and never a bit of its result."""

from typing import NamedTuple


class Schedule(NamedTuple):
    strands: int = 8  # far-apart parts of a matrix that are read side by side
    group_slots: int = (
        48  # tokens that share one unpacking of the weights; their inputs must fit the L2 cache
    )


DEFAULT_SCHEDULE = Schedule()


def schedules_for(isa: str) -> list[Schedule]:
    """Those worth timing. Some cores read many streams faster than a few, and others the reverse."""
    group_slots = (
        128 if isa.startswith("avx512") else DEFAULT_SCHEDULE.group_slots
    )  # those have a larger L2 cache
    return [Schedule(strands, group_slots) for strands in (8, 2)]
