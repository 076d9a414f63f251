"""The functions of llama.cpp and ggml that llama-cpp-python does not bind, each with its signature.

They are looked up when this module is imported, so a build that lacks one is refused before a model loads.
`tests/test_symbols.py` compares the signatures with the C headers.
"""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
)
from typing import Any

from ...base.errors import SpecdecError
from .library import api, bind


class GgufInitParams(Structure):
    _fields_ = [("no_alloc", c_bool), ("context", c_void_p)]


class DeviceProperties(Structure):
    """ggml's `ggml_backend_dev_props`."""

    _fields_ = [
        ("name", c_char_p),
        ("description", c_char_p),
        ("free_bytes", c_size_t),
        ("total_bytes", c_size_t),
        ("kind", c_int),
        ("id", c_char_p),
        ("abilities", c_char * 64),  # These are not read, so ggml is simply given ample room for them.
    ]


class CppMap(Structure):
    """The bytes of a C++ `std::map`, which `breakdown.py` reads."""

    _fields_ = [("words", c_size_t * 6)]


AbortCallback = CFUNCTYPE(None, c_char_p)


def _optional(name: str, result: Any, *arguments: Any) -> Any:
    """Return None if this build lacks the function."""
    try:
        return bind(name, result, *arguments)
    except SpecdecError:
        return None


# Reading a GGUF header
gguf_init_from_file = bind("gguf_init_from_file", c_void_p, c_char_p, GgufInitParams)
gguf_free = bind("gguf_free", None, c_void_p)
gguf_find_key = bind("gguf_find_key", c_int64, c_void_p, c_char_p)
gguf_get_n_kv = bind("gguf_get_n_kv", c_int64, c_void_p)
gguf_get_key = bind("gguf_get_key", c_char_p, c_void_p, c_int64)
gguf_get_kv_type = bind("gguf_get_kv_type", c_int, c_void_p, c_int64)
gguf_get_val_str = bind("gguf_get_val_str", c_char_p, c_void_p, c_int64)
gguf_get_val_data = bind("gguf_get_val_data", c_void_p, c_void_p, c_int64)
gguf_get_arr_type = bind("gguf_get_arr_type", c_int, c_void_p, c_int64)
gguf_get_arr_n = bind("gguf_get_arr_n", c_size_t, c_void_p, c_int64)
gguf_get_arr_data = bind("gguf_get_arr_data", c_void_p, c_void_p, c_int64)
gguf_get_arr_str = bind("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)
gguf_get_n_tensors = bind("gguf_get_n_tensors", c_int64, c_void_p)
gguf_get_data_offset = bind("gguf_get_data_offset", c_size_t, c_void_p)
gguf_get_tensor_name = bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
gguf_get_tensor_size = bind("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
gguf_get_tensor_offset = bind("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
gguf_get_tensor_ne = bind("gguf_get_tensor_ne", POINTER(c_int64), c_void_p, c_int64)

# Writing a GGUF header
gguf_init_empty = bind("gguf_init_empty", c_void_p)
gguf_set_kv = bind("gguf_set_kv", None, c_void_p, c_void_p)
gguf_set_val_bool = bind("gguf_set_val_bool", None, c_void_p, c_char_p, c_bool)
gguf_set_val_u32 = bind("gguf_set_val_u32", None, c_void_p, c_char_p, c_uint32)
gguf_set_val_f32 = bind("gguf_set_val_f32", None, c_void_p, c_char_p, c_float)
gguf_set_val_str = bind("gguf_set_val_str", None, c_void_p, c_char_p, c_char_p)
gguf_set_arr_data = bind("gguf_set_arr_data", None, c_void_p, c_char_p, c_int, c_void_p, c_size_t)
gguf_set_arr_str = bind("gguf_set_arr_str", None, c_void_p, c_char_p, c_void_p, c_size_t)
gguf_write_to_file = bind("gguf_write_to_file", c_bool, c_void_p, c_char_p, c_bool)

# Devices and their back ends
ggml_backend_dev_count = bind("ggml_backend_dev_count", c_size_t)
ggml_backend_dev_get = bind("ggml_backend_dev_get", c_void_p, c_size_t)
ggml_backend_dev_type = bind("ggml_backend_dev_type", c_int, c_void_p)
ggml_backend_dev_get_props = bind("ggml_backend_dev_get_props", None, c_void_p, POINTER(DeviceProperties))
ggml_backend_dev_backend_reg = bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
ggml_backend_reg_dev_count = bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
ggml_backend_reg_dev_get = bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
ggml_backend_register = bind("ggml_backend_register", None, c_void_p)
ggml_backend_unload = bind("ggml_backend_unload", None, c_void_p)
ggml_op_name = bind("ggml_op_name", c_char_p, c_int)
ggml_set_abort_callback = bind("ggml_set_abort_callback", c_void_p, AbortCallback)

# Buffers and their types
ggml_backend_cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", c_void_p)
ggml_backend_dev_buffer_type = bind("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
ggml_backend_buft_name = bind("ggml_backend_buft_name", c_char_p, c_void_p)
ggml_backend_buft_get_device = bind("ggml_backend_buft_get_device", c_void_p, c_void_p)
ggml_backend_buft_is_host = bind("ggml_backend_buft_is_host", c_bool, c_void_p)
ggml_backend_buffer_name = bind("ggml_backend_buffer_name", c_char_p, c_void_p)
ggml_backend_buffer_is_host = bind("ggml_backend_buffer_is_host", c_bool, c_void_p)
ggml_backend_buffer_get_usage = bind("ggml_backend_buffer_get_usage", c_int, c_void_p)

# Loading a model from metadata alone
llama_model_init_from_user = bind(
    "llama_model_init_from_user", c_void_p, c_void_p, c_void_p, c_void_p, api.llama_model_params
)

# Only a build with RPC has this one.
ggml_backend_rpc_add_server = _optional("ggml_backend_rpc_add_server", c_void_p, c_char_p)
# This is a C++ function, under the name that GCC and Clang give it. Microsoft's compiler gives it another.
llama_get_memory_breakdown = _optional("_Z26llama_get_memory_breakdownPK13llama_context", CppMap, c_void_p)
