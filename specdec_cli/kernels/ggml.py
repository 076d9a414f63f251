"""The memory that ggml and the kernels share, and the check that ggml lays it out as we think."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

F32_TYPE = 0
F16_TYPE = 1
I32_TYPE = 26
_ELEMENT_BYTES = {F32_TYPE: 4, F16_TYPE: 2, I32_TYPE: 4}
ALL_THREADS = -1


class KernelsUnavailable(Exception):
    """Our kernels cannot run here, so llama.cpp's are used instead. The message says why."""


class Tensor(ctypes.Structure):
    """The first fields of `ggml_tensor`, under ggml's names. Axis 0 runs along a row."""

    data: Any
    _fields_ = [
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),  # the number of elements along each axis
        ("nb", c_size_t * 4),  # the stride of each axis, in bytes
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),  # the tensors that the op reads
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),
    ]

    @property
    def label(self) -> str:
        return str(self.name.decode(errors="replace"))

    @property
    def owner(self) -> Tensor:
        """The tensor whose data this one is a view of, or else this one."""
        return Tensor.from_address(self.view_src) if self.view_src else self

    def source(self, index: int) -> Tensor:
        """An absent source reads as a blank tensor."""
        return Tensor.from_address(self.src[index]) if self.src[index] else Tensor()

    def point_to(self, array: NDArray[Any]) -> None:
        """Describe an array, which the caller must keep alive. ggml lists axes from the innermost out."""
        padding = 4 - array.ndim
        self.ne[:] = [*reversed(array.shape), *[1] * padding]
        self.nb[:] = [*reversed(array.strides), *[array.nbytes] * padding]
        self.data = array.ctypes.data

    def row_bytes(self) -> NDArray[np.uint8]:
        """View a matrix's data as [row][byte]."""
        return np.asarray((ctypes.c_uint8 * self.nb[1] * self.ne[1]).from_address(self.data))

    def floats(self) -> NDArray[np.float32]:
        """View a contiguous tensor of floats as [axis 2][axis 1][axis 0]."""
        return np.asarray((c_float * self.ne[0] * self.ne[1] * self.ne[2]).from_address(self.data))

    def sources(self) -> list[Tensor | None]:
        return [Tensor.from_address(address) if address else None for address in self.src]

    def has_rows_of(self, type_: int) -> bool:
        """Whether the elements are of this type, and lie side by side in each row."""
        return bool(self.type == type_ and self.nb[0] == _ELEMENT_BYTES[type_])

    def float_params(self) -> list[float]:
        return list((c_float * 16).from_buffer_copy(self.op_params))


class CustomOp(ctypes.Structure):
    """The `op_params` of a custom op. ggml reads the first three, and leaves the rest alone."""

    _fields_ = [
        ("function", c_void_p),
        ("threads", c_int),
        ("workspace", c_void_p),
        ("copy", c_void_p),
        ("argument", c_void_p),
    ]


class Copy(ctypes.Structure):
    """A repacked copy of a matrix, and the kernel that reads it, which is null until the copy is whole."""

    _fields_ = [("weights", c_void_p), ("kernel", c_void_p)]


class Ops(NamedTuple):
    """The numbers that this build of ggml gives to the ops that we deal with."""

    matmul: int
    expert_matmul: int
    attention: int
    custom: int


class _InitParams(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


type Binder = Callable[..., Any]  # takes (name, result type, *argument types), and returns ggml's function


def confirm_layout(bind: Binder) -> Ops:
    """Build nodes with ggml's public constructors, check every field that we rely on, and learn the ops."""
    context = bind("ggml_init", c_void_p, _InitParams)(_InitParams(1 << 20, None, False))

    def make(name: str, *arguments: Any) -> Tensor:
        values = [_as_argument(argument) for argument in arguments]
        constructor = bind(name, c_void_p, c_void_p, *map(type, values))
        return Tensor.from_address(constructor(context, *values))

    def new(type_: int, *shape: int) -> Tensor:
        return make(f"ggml_new_tensor_{len(shape)}d", c_int(type_), *map(c_int64, shape))

    try:
        keys = new(F16_TYPE, 32, 4, 2)
        queries = new(F32_TYPE, 32, 3, 2)
        mask = new(F16_TYPE, 4, 3)
        ids = new(I32_TYPE, 3, 2)
        sinks = new(F32_TYPE, 2)
        bind("ggml_set_name", c_void_p, c_void_p, c_char_p)(ctypes.byref(keys), b"keys")
        matmul = make("ggml_mul_mat", keys, queries)
        experts = make("ggml_mul_mat_id", keys, queries, ids)
        attention = make("ggml_flash_attn_ext", queries, keys, keys, mask, *map(c_float, (0.5, 2, 30)))
        add_sinks = bind("ggml_flash_attn_ext_add_sinks", None, c_void_p, c_void_p)
        add_sinks(ctypes.byref(attention), ctypes.byref(sinks))
        shape = [c_int64(1)] * 4
        no_sources = (c_void_p(), c_int(0))
        callback = (c_void_p(16), c_int(ALL_THREADS), c_void_p(32))  # made-up addresses; the op never runs
        custom = make("ggml_custom_4d", c_int(F32_TYPE), *shape, *no_sources, *callback)
        params = CustomOp.from_buffer_copy(custom.op_params)
        ops = Ops(matmul.op, experts.op, attention.op, custom.op)
        names = [bind("ggml_op_name", c_char_p, c_int)(op) for op in ops]
        confirmed = (
            (keys.type, list(keys.ne), list(keys.nb)) == (F16_TYPE, [32, 4, 2, 1], [2, 64, 256, 512])
            and keys.data == bind("ggml_get_data", c_void_p, c_void_p)(ctypes.byref(keys))
            and keys.label == "keys"
            and _reads(matmul, keys, queries)
            and _reads(experts, keys, queries, ids)
            and _reads(attention, queries, keys, keys, mask, sinks)
            and attention.float_params()[:3] == [0.5, 2, 30]
            and (params.function, params.threads, params.workspace) == (16, ALL_THREADS, 32)
            and names == [b"MUL_MAT", b"MUL_MAT_ID", b"FLASH_ATTN_EXT", b"CUSTOM"]
        )
    finally:
        bind("ggml_free", None, c_void_p)(context)
    if not confirmed:
        raise KernelsUnavailable("this ggml lays out its tensors in an unknown way")
    return ops


def _as_argument(value: Any) -> Any:
    return c_void_p(ctypes.addressof(value)) if isinstance(value, Tensor) else value


def _reads(node: Tensor, *sources: Tensor) -> bool:
    """Whether the node has exactly these sources, in this order."""
    return [address for address in node.src if address] == list(map(ctypes.addressof, sources))
