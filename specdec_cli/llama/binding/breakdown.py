"""What a context and its model take on each device, by llama.cpp's own account.

The function returns a C++ `std::map`, a tree whose nodes are read here. Only a child process may call it.
"""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_size_t, c_void_p
from typing import NamedTuple

from .context import Context
from .devices import Device
from .library import bind

_SYMBOL = "_Z26llama_get_memory_breakdownPK13llama_context"
# In words: where the map has its root, and a node its children. Apple's C++ library differs from GNU's.
_ROOT, _CHILDREN = (1, (0, 1)) if sys.platform == "darwin" else (2, (2, 3))
_ENTRY = 4


class Usage(NamedTuple):
    weights: int
    state: int  # caches, recurrent states and the buffers of a pass


class _Map(ctypes.Structure):
    _fields_ = [("words", c_size_t * 6)]


def memory_breakdown(context: Context, devices: Sequence[Device]) -> list[Usage]:
    """For each device, and last for the RAM."""
    usages, handles = [Usage(0, 0)] * (len(devices) + 1), [each.handle for each in devices]
    for buffer_type, weights, cache, compute in _entries(
        bind(_SYMBOL, _Map, c_void_p)(context.handle).words[_ROOT]
    ):
        device = bind("ggml_backend_buft_get_device", c_void_p, c_void_p)(buffer_type)
        in_ram = bind("ggml_backend_buft_is_host", c_bool, c_void_p)(buffer_type) or device not in handles
        index = -1 if in_ram else handles.index(device)
        usages[index] = Usage(usages[index].weights + weights, usages[index].state + cache + compute)
    return usages


def _entries(node: int) -> Iterator[list[int]]:
    if node:
        words = (c_size_t * (_ENTRY + 4)).from_address(node)
        yield words[_ENTRY:]
        for child in _CHILDREN:
            yield from _entries(words[child])
