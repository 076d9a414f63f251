"""ggml's tensor as generated code reads it."""

from .code import I64, POINTER, Value
from .ggml import Copy, CustomOp, Tensor


class TensorValue:
    """The fields of a `Tensor` that generated code has the address of."""

    def __init__(self, address: Value) -> None:
        self._address = address

    @property
    def data(self) -> Value:
        return self._address.field(Tensor.data).load(POINTER)

    @property
    def repacked_weights(self) -> Value:
        """The address of the copy of a matmul's weights, which the hook has put in its parameters."""
        copy = self._address.field(Tensor.op_params).field(CustomOp.copy).load(POINTER)
        return copy.field(Copy.weights).load(POINTER)

    @property
    def argument(self) -> Value:
        """The address that an edit gave to this custom op."""
        return self._address.field(Tensor.op_params).field(CustomOp.argument).load(POINTER)

    @property
    def viewed(self) -> TensorValue:
        """The tensor that this one is a view of."""
        return TensorValue(self._address.field(Tensor.view_src).load(POINTER))

    def size(self, axis: int) -> Value:
        return (self._address + (Tensor.ne.offset + 8 * axis)).load(I64)

    def stride(self, axis: int) -> Value:
        """The bytes from one index of this axis to the next."""
        return (self._address + (Tensor.nb.offset + 8 * axis)).load(I64)

    def source(self, index: int) -> TensorValue:
        return TensorValue((self._address + (Tensor.src.offset + 8 * index)).load(POINTER))

    def row(self, first: Value, second: Value) -> Value:
        """The address of the row at these indices of axes 1 and 2."""
        return self.data + first * self.stride(1) + second * self.stride(2)
