"""How a kernel orders its work. That decides its speed on a given CPU, and never a bit of its result."""

from typing import NamedTuple


class Schedule(NamedTuple):
    strands: int = 8  # far-apart parts of a matrix that are read side by side
    group_size: int = 48  # input rows that share one unpacking of the weights; they must fit in the L2 cache
    winograd: bool = False  # whether to trade multiplications for additions, where a format allows
    pairs: bool = True  # whether to take two tokens at a time, where the instruction set can


DEFAULT_SCHEDULE = Schedule()


def schedules_for(isa: str, cpu: str) -> list[Schedule]:
    """The schedules that are worth timing on this CPU.

    Some cores read many streams of memory faster than a few, and others the reverse.
    """
    has_large_l2 = isa.startswith("avx512")
    has_spare_adders = cpu == "znver5"  # LLVM's name for Zen 5
    group_size = 96 if has_large_l2 else DEFAULT_SCHEDULE.group_size
    return [Schedule(strands, group_size, winograd=has_spare_adders) for strands in (8, 2)]
