"""The memory that ggml and the kernels share, and the check that ggml lays it out as we think."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

F32_TYPE, F16_TYPE, I32_TYPE = 0, 1, 26
ALL_THREADS = -1


class KernelsUnavailable(Exception):
    """Why our kernels cannot run here; llama.cpp's are used instead."""


class Tensor(ctypes.Structure):
    """The head of `ggml_tensor`."""

    _fields_ = [
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
    ]

    def sources(self) -> list[Tensor | None]:
        return [Tensor.from_address(address) if address else None for address in self.src]

    def float_params(self) -> list[float]:
        return list((c_float * 16).from_buffer_copy(self.op_params))


class CustomOp(ctypes.Structure):
    """The `op_params` of a custom op. ggml reads the first three, and leaves the rest alone."""

    _fields_ = [("function", c_void_p), ("threads", c_int), ("workspace", c_void_p), ("copy", c_void_p)]


class Copy(ctypes.Structure):
    """A repacked copy of a matrix, and the kernel that reads it. That is null until the copy is whole."""

    _fields_ = [("weights", c_void_p), ("kernel", c_void_p)]


class Ops(NamedTuple):
    matmul: int
    expert_matmul: int
    attention: int
    custom: int


class _InitParams(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


Binder = Callable[..., Any]  # (name, result type, *argument types) to one of ggml's functions


def confirm_layout(bind: Binder) -> Ops:
    """Build nodes with ggml's public constructors, check every field that we rely on, and learn the ops."""
    context = bind("ggml_init", c_void_p, _InitParams)(_InitParams(1 << 20, None, False))

    def make(name: str, *arguments: Any) -> Tensor:
        values = [
            c_void_p(ctypes.addressof(each)) if isinstance(each, Tensor) else each for each in arguments
        ]
        return Tensor.from_address(bind(name, c_void_p, c_void_p, *map(type, values))(context, *values))

    def new(type_: int, *shape: int) -> Tensor:
        return make(f"ggml_new_tensor_{len(shape)}d", c_int(type_), *map(c_int64, shape))

    def reads(node: Tensor, *sources: Tensor) -> bool:
        return [address for address in node.src if address] == [ctypes.addressof(each) for each in sources]

    try:
        keys, queries = new(F16_TYPE, 32, 4, 2), new(F32_TYPE, 32, 3, 2)
        mask, ids, sinks = new(F16_TYPE, 4, 3), new(I32_TYPE, 3, 2), new(F32_TYPE, 2)
        matmul = make("ggml_mul_mat", keys, queries)
        experts = make("ggml_mul_mat_id", keys, queries, ids)
        attention = make("ggml_flash_attn_ext", queries, keys, keys, mask, *map(c_float, (0.5, 2, 30)))
        add_sinks = bind("ggml_flash_attn_ext_add_sinks", None, c_void_p, c_void_p)
        add_sinks(ctypes.byref(attention), ctypes.byref(sinks))
        no_sources, callback = (c_void_p(), c_int(0)), (c_void_p(16), c_int(ALL_THREADS), c_void_p(32))
        custom = make("ggml_custom_4d", c_int(F32_TYPE), *[c_int64(1)] * 4, *no_sources, *callback)
        params = CustomOp.from_buffer_copy(custom.op_params)
        ops = Ops(matmul.op, experts.op, attention.op, custom.op)
        names = [bind("ggml_op_name", c_char_p, c_int)(op) for op in ops]
        confirmed = (
            (keys.type, list(keys.ne), list(keys.nb)) == (F16_TYPE, [32, 4, 2, 1], [2, 64, 256, 512])
            and keys.data == bind("ggml_get_data", c_void_p, c_void_p)(ctypes.byref(keys))
            and reads(matmul, keys, queries)
            and reads(experts, keys, queries, ids)
            and reads(attention, queries, keys, keys, mask, sinks)
            and attention.float_params()[:3] == [0.5, 2, 30]
            and (params.function, params.threads, params.workspace) == (16, ALL_THREADS, 32)
            and names == [b"MUL_MAT", b"MUL_MAT_ID", b"FLASH_ATTN_EXT", b"CUSTOM"]
        )
    finally:
        bind("ggml_free", None, c_void_p)(context)
    if not confirmed:
        raise KernelsUnavailable("this ggml lays out its tensors in an unknown way")
    return ops
