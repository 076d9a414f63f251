"""A tile: a few rows of weights times any number of tokens, each of which gets the same arithmetic.

Inputs are stored as records, [block of the row][token], which is the order in which a tile reads them.
"""

from abc import ABC, abstractmethod
from typing import Any

from .code import F32, I64, POINTER, Code, Value, vector
from .isa import InstructionSet

CACHE_LINE = 64


class Tile(ABC):
    rows: int
    block_weights: int
    record_bytes: int
    sum_vectors = 1  # for each token; the first holds the results

    def __init__(self, isa: InstructionSet, length: int) -> None:
        self.isa, self.blocks = isa, length // self.block_weights
        self.token_bytes = self.blocks * self.record_bytes
        self.sum_bytes = 4 * self.rows * self.sum_vectors
        self._floats = vector(F32, isa.lanes)

    def store_input(self, source: Value, records: Value, token: Value, tokens: Value) -> None:
        """Write one token's row of floats into records that hold `tokens` of them."""
        with source.code.loop(self.blocks) as block:
            values = source + block * (4 * self.block_weights)
            self._store_record(values, records + (block * tokens + token) * self.record_bytes)

    def emit(self, module: Any, row_bytes: int) -> Any:
        """`tile(weights, records, tokens, sums, upcoming)` fills `sums[token][row]`.

        `upcoming` is the next tile's weights, which it fetches meanwhile.
        """
        code = Code(module, "tile", [POINTER, POINTER, I64, POINTER, POINTER])
        weights, records, tokens, sums, upcoming = code.arguments
        code.assume(tokens > 0)
        with code.loop(tokens) as token:
            (sums + token * self.sum_bytes).store(code.value(0.0, vector(F32, self.rows)))
        with code.loop(self.blocks) as block:
            first_record = records + block * tokens * self.record_bytes
            self._add_block(block, weights, row_bytes, first_record, tokens, sums, upcoming)
        return code.finish()

    @abstractmethod
    def _store_record(self, values: Value, record: Value) -> None:
        """Turn the block of floats at `values` into a record."""

    @abstractmethod
    def _add_block(
        self,
        block: Value,
        weights: Value,
        row_bytes: int,
        records: Value,
        tokens: Value,
        sums: Value,
        upcoming: Value,
    ) -> None:
        """Add to the sums the products of this block of each row with the tokens' records of it."""
