"""Touching a matrix's pages before a tile first reads them.

A CPU ignores prefetches into a page that the process has not used yet, so each such page would stall the
tile. In a short command, most experts are read for the first time, and that halves their speed. Reading one
byte of every page in a burst takes a fraction of the time.
"""

from .code import I8, I64, POINTER, Value, Variable
from .team import Team
from .workspace import PAGE, TOUCHED_BITS

_SCATTERING = 0x2545F4914F6CDD1D  # A product with this has top bits that depend on all of an address.


def touch_new_pages(team: Team, pointer: Value, size: Value) -> None:
    """`pointer` is where the matrix's address is stored. A collision or a race here only costs some time."""
    code = team.code
    key = (pointer.load(I64) * _SCATTERING).shift_in_zeros(64 - TOUCHED_BITS)
    word = team.touched + (key >> 6) * 8
    bit = code.value(1) << (key & 63)
    with code.when((word.load(I64) & bit).equals(0)):
        word.store(word.load(I64) | bit)
        mixed = Variable(code.value(0, I8))
        with code.loop(size, step=PAGE) as offset:
            mixed.set(mixed.get() ^ (pointer.load(POINTER) + offset).load(I8))
        team.private.store(mixed.get())  # Otherwise LLVM would drop the reads.
