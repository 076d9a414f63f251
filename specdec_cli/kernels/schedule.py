"""How a kernel orders its work. That decides its speed on a given CPU, and never a bit of its result."""

from typing import NamedTuple


class Schedule(NamedTuple):
    strands: int = 8  # far-apart parts of a matrix that are read side by side
    group_slots: int = 48  # tokens that share one unpacking of the weights; their inputs must fit in L2
    winograd: bool = False  # whether to trade multiplications for additions, where a format allows


DEFAULT_SCHEDULE = Schedule()


def schedules_for(isa: str, cpu: str) -> list[Schedule]:
    """Those worth timing. Some cores read many streams faster than a few, and others the reverse."""
    has_large_l2, has_spare_adders = isa.startswith("avx512"), cpu == "znver5"  # LLVM's name for Zen 5
    group_slots = 96 if has_large_l2 else DEFAULT_SCHEDULE.group_slots
    return [Schedule(strands, group_slots, has_spare_adders) for strands in (8, 2)]
