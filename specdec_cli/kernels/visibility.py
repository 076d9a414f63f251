"""Which cells of the cache each token of a batch attends to.

Neighbouring tokens that see mostly the same cells form a group. A group gets a list of just those cells and
a mask over that list, so a sequence pays for its own cells only, wherever they lie.
"""

import contextlib
import ctypes
from collections.abc import Iterator

from .code import F16, I16, I32, I64, Records, Value, Variable, vector
from .team import Team
from .tensor import TensorValue

CELLS = 16  # in a tile; a list is padded to whole tiles, and one more that may be prefetched
_MASKED = -1024  # the bits of a 16-bit minus infinity
_TOLERATED = 32  # cells that only one of two neighbours sees, beyond a quarter of those that both see


class Group(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("first_token", "tokens", "first_task")]


def shared_bytes(tokens: int, columns: int) -> int:
    """For each token, room for a list with its length, and a row of the mask."""
    return tokens * (8 + 6 * (columns + 2 * CELLS))


class Visibility:
    """llama.cpp may cut a batch into equal slices, each with `cell_ids` that name the mask's columns."""

    def __init__(self, team: Team, mask: TensorValue, cell_ids: TensorValue | None) -> None:
        self._team, self._mask, self._cell_ids = team, mask, cell_ids
        self._room = mask.size(0) + 2 * CELLS
        self.tokens = mask.size(1) * mask.size(3)

    def cell_count(self, group: Value) -> Value:
        """A whole number of tiles."""
        return self._part(group).load(I64)

    def cells(self, group: Value) -> Value:
        """The address of the group's list, of 32-bit cell ids."""
        return self._part(group) + 8

    def biases(self, token: Value) -> Value:
        """The address of the token's 16-bit mask over its group's list."""
        return self.cells(token) + self._room * 4

    def form_groups(self, groups: Records, most_tokens: int) -> Value:
        """Fill in each group's tokens, and return how many groups there are."""
        code = self._team.code
        count, size = Variable(code.value(0)), Variable(code.value(most_tokens))
        with code.loop(self.tokens) as token:
            joins = Variable((size.get() < most_tokens) & (token % self._mask.size(1) > 0))
            with code.when(joins.get()):
                joins.set(self._sees_much_of_what_the_last_saw(token))
            with code.when(~joins.get()):
                groups[count.get()].field(Group.first_token).store(token)
                count.set(count.get() + 1)
                size.set(0)
            size.set(size.get() + 1)
            groups[count.get() - 1].field(Group.tokens).store(size.get())
        return count.get()

    def list_cells(self, group: Value, first: Value, tokens: Value) -> None:
        code, cells, count = group.code, self.cells(group), Variable(group.like(0))
        with self._visible_columns(first, tokens) as (column, visible):
            (cells + count.get() * 4).store(column.to(I32))
            count.set(count.get() + visible)
        padded = count.get().ceil_div(CELLS) * CELLS
        with code.loop(first + tokens, first) as token:
            source, biases = self._mask_row(token), self.biases(token)
            with code.loop(count.get()) as index:
                (biases + index * 2).store((source + (cells + index * 4).load(I32).to(I64) * 2).load(F16))
            (biases + count.get() * 2).store(code.value(_MASKED, I16).splat(CELLS))
        if self._cell_ids is not None:
            ids = self._cell_ids.data + first // self._mask.size(1) * self._cell_ids.stride(1)
            with code.loop(count.get() * 4, step=4) as offset:
                (cells + offset).store((ids + (cells + offset).load(I32).to(I64) * 4).load(I32))
        (cells + count.get() * 4).store((count.get() > 0).choose(cells.load(I32), 0).splat(2 * CELLS))
        self._part(group).store(padded)

    @contextlib.contextmanager
    def _visible_columns(self, first: Value, tokens: Value) -> Iterator[tuple[Value, Value]]:
        """Each column of a tile that these tokens see some of, with 1 if they see that column, else 0."""
        code = first.code
        with code.loop(self._mask.size(0), step=CELLS) as start:
            seen = Variable(self._seen(first, start))
            with code.loop(first + tokens, first + 1) as token:
                seen.set(seen.get() | self._seen(token, start))
            bits = seen.get().view(I16).to(I64)
            with code.when(bits.differs(0)), code.loop(CELLS) as lane:
                yield start + lane, bits >> lane & 1

    def _sees_much_of_what_the_last_saw(self, token: Value) -> Value:
        code = token.code
        balance = Variable(code.zeros(I32, CELLS))
        with code.loop(self._mask.size(0), step=CELLS) as start:
            this, last = self._seen(token, start), self._seen(token - 1, start)
            score = (this & last).choose(
                balance.get().like(1), (this ^ last).choose(balance.get().like(-4), 0)
            )
            balance.set(balance.get() + score)
        return balance.get().reduce("add") > -4 * _TOLERATED

    def _seen(self, token: Value, column: Value) -> Value:
        return (self._mask_row(token) + column * 2).load(vector(I16, CELLS)).differs(_MASKED)

    def _mask_row(self, token: Value) -> Value:
        return self._mask.data + token * self._mask.stride(1)

    def _part(self, index: Value) -> Value:
        return self._team.shared + index * (self._room * 6 + 8)
