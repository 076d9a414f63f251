"""How the cache stores the keys or the values of a cell."""

from abc import ABC, abstractmethod

from .code import F16, F32, I8, I32, Value, vector
from .formats import F16_FORMAT, FORMATS, Format, f16


class CellFormat(ABC):
    format: Format
    run: int  # A head's size must be a multiple of this many numbers.

    def load(self, row: Value, size: int) -> list[Value]:
        """A row of `size` numbers, as vectors of floats that all have one length."""
        length = 32 if size % 32 == 0 else self.run
        return [self._load(row + self.format.row_bytes(start), length) for start in range(0, size, length)]

    @abstractmethod
    def store(self, address: Value, floats: Value) -> None:
        """Store one run."""

    @abstractmethod
    def _load(self, address: Value, length: int) -> Value: ...


class _HalfFloats(CellFormat):
    format = F16_FORMAT
    run = 16

    def store(self, address: Value, floats: Value) -> None:
        address.store(floats.to(F16))

    def _load(self, address: Value, length: int) -> Value:
        return f16(address, length)


class _ScaledBytes(CellFormat):
    """A run is a 16-bit scale, and then 32 signed bytes."""

    format = FORMATS["Q8_0"]
    run = 32

    def store(self, address: Value, floats: Value) -> None:
        scale = floats.abs().reduce("fmax") / 127.0
        inverse = (scale > 1e-30).choose(scale.like(1.0) / scale, 0.0)
        address.store(scale.to(F16))
        (address + 2).store((floats * inverse.splat(self.run)).rounded().to(I32).to(I8))

    def _load(self, address: Value, length: int) -> Value:
        levels = (address + 2).load(vector(I8, length)).to(I32).to(F32)
        return levels * address.load(F16).to(F32).splat(length)


CELL_FORMATS = {cells.format.ggml_type: cells for cells in (_HalfFloats(), _ScaledBytes())}
