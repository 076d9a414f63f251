"""Which cells of the cache each token of a batch attends to.

Neighbouring tokens that see mostly the same cells form a group. A group gets a list of just those cells and
a mask over that list, so a sequence pays for its own cells only, wherever they lie.

Shared scratch has one record for each token, of `room = columns + 2 * SPAN` places:

    length (8 bytes) | cell ids (4 * room) | biases (2 * room)

Record g holds the length and the cell ids of group g, and the biases, or mask values, of token g.
"""

import ctypes

from .code import I16, I32, I64, Records, Value, Variable, vector
from .team import Team
from .tensor import TensorValue

CELLS = 16  # columns of a mask that are read at a time
SPAN = 64  # cells that are multiplied at a time; a list is padded to whole spans, and one to prefetch
_MASKED = -1024  # the bits of a 16-bit minus infinity
# Neighbours part when the cells that only one sees exceed a quarter of those that both see by this many.
_TOLERATED = 32


class TokenGroup(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("first_token", "tokens", "first_task")]


def shared_bytes(tokens: int, columns: int) -> int:
    """The size of all tokens' records."""
    return tokens * (8 + 6 * (columns + 2 * SPAN))


class Visibility:
    """Emits the code that forms groups and lists their cells, from a mask of [slice][token][column].

    llama.cpp may cut a batch into equal slices, each with `cell_ids` that name the mask's columns.
    """

    def __init__(self, team: Team, mask: TensorValue, cell_ids: TensorValue | None) -> None:
        self._team = team
        self._mask = mask
        self._cell_ids = cell_ids
        self._room = mask.size(0) + 2 * SPAN
        self.tokens = mask.size(1) * mask.size(3)

    def cell_count(self, group: Value) -> Value:
        """The length of the group's list, padded to whole spans."""
        return self._record(group).load(I64)

    def cells(self, group: Value) -> Value:
        """The address of the group's list, of 32-bit cell ids."""
        return self._record(group) + 8

    def biases(self, token: Value) -> Value:
        """The address of the token's 16-bit mask over its group's list."""
        return self.cells(token) + self._room * 4

    def form_groups(self, groups: Records, most_tokens: int) -> Value:
        """Fill in each group's tokens, and return how many groups there are."""
        code = self._team.code
        count = Variable(code.value(0))
        size = Variable(code.value(most_tokens))  # as if a group were full, so the first token starts one
        with code.loop(self.tokens) as token:
            joins = Variable((size.get() < most_tokens) & (token % self._mask.size(1) > 0))
            with code.when(joins.get()):
                joins.set(self._overlaps_previous(token))
            with code.when(~joins.get()):
                groups[count.get()].field(TokenGroup.first_token).store(token)
                count.set(count.get() + 1)
                size.set(0)
            size.set(size.get() + 1)
            groups[count.get() - 1].field(TokenGroup.tokens).store(size.get())
        return count.get()

    def list_cells(self, group: Value, first: Value, tokens: Value) -> None:
        """Write the list and the biases of a group, which has so many tokens from `first` on."""
        code = group.code
        cells = self.cells(group)
        count = Variable(group.like(0))
        with code.loop(self._mask.size(0), step=CELLS) as start:
            seen = self._seen_by_any(first, tokens, start)
            is_whole = seen.view(I16).equals(-1)
            with code.when(is_whole):
                lanes = code.value(list(range(CELLS)), vector(I32, CELLS))
                self._list(cells, count, start.to(I32).splat(CELLS) + lanes, first, tokens)
            with code.when(~is_whole), code.true_lanes(seen) as lane:
                self._list(cells, count, (start + lane).to(I32).splat(1), first, tokens)
        padded = count.get().ceil_div(SPAN) * SPAN
        with code.loop(first + tokens, start=first) as token:
            (self.biases(token) + count.get() * 2).store(code.value(_MASKED, I16).splat(SPAN))
        if self._cell_ids is not None:  # the list holds columns so far, which now become cell ids
            ids = self._cell_ids.data + first // self._mask.size(1) * self._cell_ids.stride(1)
            with code.loop(count.get() * 4, step=4) as offset:
                destination = cells + offset
                column = (cells + offset).load(I32).to(I64)
                destination.store((ids + column * 4).load(I32))
        # The padding is masked but still read, so it repeats a cell that holds real values.
        padding = cells + count.get() * 4
        filler = (count.get() > 0).choose(cells.load(I32), 0)
        padding.store(filler.splat(2 * SPAN))
        self._record(group).store(padded)

    def _list(self, cells: Value, count: Variable, columns: Value, first: Value, tokens: Value) -> None:
        """Add neighbouring columns to a list, and their biases to those of each of its tokens."""
        (cells + count.get() * 4).store(columns)
        offset = columns.lane(0).to(I64) * 2
        with first.code.loop(first + tokens, start=first) as token:
            biases = (self._mask_row(token) + offset).load(vector(I16, columns.lanes))
            (self.biases(token) + count.get() * 2).store(biases)
        count.set(count.get() + columns.lanes)

    def _seen_by_any(self, first: Value, tokens: Value, column: Value) -> Value:
        seen = Variable(self._seen(first, column))
        with first.code.loop(first + tokens, start=first + 1) as token:
            seen.set(seen.get() | self._seen(token, column))
        return seen.get()

    def _overlaps_previous(self, token: Value) -> Value:
        """Whether this token and the one before it see mostly the same cells."""
        code = token.code
        balance = Variable(code.zeros(I32, CELLS))
        with code.loop(self._mask.size(0), step=CELLS) as start:
            this = self._seen(token, start)
            previous = self._seen(token - 1, start)
            both_see = this & previous
            reward = balance.get().like(1)
            penalty = (this ^ previous).choose(balance.get().like(-4), 0)
            score = both_see.choose(reward, penalty)
            balance.set(balance.get() + score)
        return balance.get().reduce("add") > -4 * _TOLERATED

    def _seen(self, token: Value, column: Value) -> Value:
        """For each of the columns that start here, whether the token sees it."""
        return (self._mask_row(token) + column * 2).load(vector(I16, CELLS)).differs(_MASKED)

    def _mask_row(self, token: Value) -> Value:
        return self._mask.data + token * self._mask.stride(1)

    def _record(self, index: Value) -> Value:
        return self._team.shared + index * (self._room * 6 + 8)
