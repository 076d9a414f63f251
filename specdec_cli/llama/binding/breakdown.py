"""What a context and its model take on each device, by llama.cpp's own account.

llama.cpp returns it as a C++ `std::map`, which is a tree of nodes that are read here by their addresses.
A C++ library with another layout would crash the process, so outside tests only a child process calls this.
"""

import sys
from collections.abc import Iterator, Sequence
from ctypes import Structure, c_size_t, c_void_p
from typing import NamedTuple

from . import symbols
from .context import Context
from .devices import Device

# Which machine word of the map points to its root, and which words of a node point to its children.
if sys.platform == "darwin":  # Apple's C++ library differs from GNU's.
    _ROOT_WORD = 1
    _CHILD_WORDS = (0, 1)
else:
    _ROOT_WORD = 2
    _CHILD_WORDS = (2, 3)


class Usage(NamedTuple):
    weights: int
    state: int  # caches, recurrent states and the buffers of a pass


class _MapNode(Structure):
    """The tree's own links, then the key, and then llama.cpp's `llama_memory_breakdown_data`."""

    _fields_ = [
        ("words", c_size_t * 4),
        ("buffer_type", c_void_p),
        ("weight_bytes", c_size_t),
        ("cache_bytes", c_size_t),
        ("compute_bytes", c_size_t),
    ]


def memory_breakdown(context: Context, devices: Sequence[Device]) -> list[Usage]:
    """Return the bytes in use on each device, and last those in RAM."""
    handles = [device.handle for device in devices]
    usages = [Usage(0, 0)] * (len(devices) + 1)
    by_buffer_type = symbols.llama_get_memory_breakdown(context.handle)
    for node in _nodes(by_buffer_type.words[_ROOT_WORD]):
        device = symbols.ggml_backend_buft_get_device(node.buffer_type)
        in_ram = symbols.ggml_backend_buft_is_host(node.buffer_type) or device not in handles
        index = -1 if in_ram else handles.index(device)
        weights, state = usages[index]
        usages[index] = Usage(weights + node.weight_bytes, state + node.cache_bytes + node.compute_bytes)
    return usages


def _nodes(address: int) -> Iterator[_MapNode]:
    """Yield the node at this address and all those below it."""
    if address:
        node = _MapNode.from_address(address)
        yield node
        for word in _CHILD_WORDS:
            yield from _nodes(node.words[word])
