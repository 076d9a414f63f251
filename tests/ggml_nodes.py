"""ggml nodes over NumPy arrays, to run a kernel with no llama.cpp around it."""

import ctypes
import mmap
import sys
import threading

import numpy as np

from specdec_cli.kernels.compiler import entry_address
from specdec_cli.kernels.ggml import Tensor
from specdec_cli.kernels.workspace import CURSOR_BYTES, Layout

EXAMPLES = 10  # for each property
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, np.dtype(np.int32): 26}


def guarded(array):
    """A copy that ends at a page that faults when touched."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    if sys.platform != "win32":
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def tensor(array, *sources, params=()):
    """A tensor over the array. Its `alive` keeps the array and the sources from being freed."""
    node = Tensor(type=_TYPES.get(array.dtype, -1), data=array.ctypes.data)
    node.ne[:] = [*array.shape[::-1], 1, 1, 1][:4]
    node.nb[:] = [*array.strides[::-1], *[array.nbytes] * 3][:4]
    node.src[: len(sources)] = [ctypes.addressof(source) if source else None for source in sources]
    node.op_params[: len(params)] = np.array(params, np.float32).view(np.int32).tolist()
    node.alive = (array, sources)
    return node


def weight_tensor(blocks, format_):
    node = tensor(blocks)
    node.type = format_.ggml_type
    node.nb[0] = min(format_.block_bytes, 2)
    node.ne[0] = blocks.shape[-1] // format_.block_bytes * format_.block_weights
    return node


def run(kernel, isa, node, threads=1):
    """Run twice, since the counters must be back at zero, with exactly the scratch that was asked for."""
    need = kernel.scratch(isa, node)
    stride = -(-(CURSOR_BYTES + need.per_thread) // 8) * 8
    shared = guarded(np.zeros(need.shared + 1, np.uint8))
    private = guarded(np.zeros(threads * stride, np.uint8))
    layout = Layout(shared.ctypes.data + 1, private.ctypes.data, stride)
    entry = _Run(entry_address(kernel, isa))
    for _ in range(2):
        node.alive[0][...] = np.nan
        team = []
        for index in range(threads):
            arguments = (ctypes.addressof(node), index, threads, ctypes.addressof(layout))
            team.append(threading.Thread(target=entry, args=arguments))
        for thread in team:
            thread.start()
        for thread in team:
            thread.join()
    return node.alive[0]
