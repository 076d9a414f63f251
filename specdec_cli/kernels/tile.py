"""A tile: a few rows of weights times any number of tokens, each of which gets the same arithmetic.

Activations (the inputs) are first converted and stored as [block of the row][token], as a tile reads them.

A tile's rows come from several strands of the matrix that lie far apart, and the next tile takes up each
strand where this one left it. A core may read several long streams much faster than one.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from .code import F32, I64, POINTER, Code, Value
from .isa import InstructionSet

CACHE_LINE = 64
AHEAD = 768  # bytes of a row to fetch ahead; left to itself, a CPU gives up on so many streams at times


class TileArguments(NamedTuple):
    """The arguments of a tile's function."""

    weights: Value  # the first row of the first strand
    activations: Value  # [block][token]
    tokens: Value  # how many
    sums: Value  # the result, [token][row], with spare room for one more token
    gap: Value  # bytes from one strand to the next


class Tile(ABC):
    rows: int
    block_weights: int  # weights of a row that `_add_block` takes at a time
    input_block_bytes: int  # the size of one token's activations for such a block
    sum_vectors = 1  # for each token; the first holds the results

    def __init__(self, isa: InstructionSet, length: int, strands: int) -> None:
        self.isa = isa
        self.strands = strands
        self.blocks = length // self.block_weights
        self.token_bytes = self.blocks * self.input_block_bytes  # the size of one token's activations
        self.sum_bytes = 4 * self.rows * self.sum_vectors  # the size of one token's sums

    @property
    def strand_rows(self) -> int:
        """How many of the tile's rows come from each strand."""
        return self.rows // self.strands

    def store_input(self, source: Value, activations: Value, token: Value, tokens: Value) -> None:
        """Write one token's row of floats into its place among the activations of `tokens` tokens."""
        with source.code.loop(self.blocks) as block:
            values = source + block * (4 * self.block_weights)
            self._store_block(values, activations + (block * tokens + token) * self.input_block_bytes)

    def emit(self, module: Any, row_bytes: int) -> Any:
        """Add the tile's function, which takes `TileArguments`, to the module, and return it."""
        code = Code(module, type(self).__name__, [POINTER, POINTER, I64, POINTER, I64])
        call = TileArguments(*code.arguments)
        code.assume(call.tokens > 0)
        with code.loop(call.tokens) as token:
            (call.sums + token * self.sum_bytes).store(code.zeros(F32, self.rows))
        with code.loop(self.blocks) as block:
            activations = call.activations + block * call.tokens * self.input_block_bytes
            self._add_block(block, call._replace(activations=activations), row_bytes)
        return code.finish()

    def _row(self, call: TileArguments, row: Value, row_bytes: int) -> Value:
        """The address of one of the tile's rows of weights."""
        return call.weights + row // self.strand_rows * call.gap + row % self.strand_rows * row_bytes

    @abstractmethod
    def _store_block(self, values: Value, input_block: Value) -> None:
        """Convert the block of floats at `values`, and store it."""

    @abstractmethod
    def _add_block(self, block: Value, call: TileArguments, row_bytes: int) -> None:
        """Add to the sums the products of this block of each row with that of each token."""
