"""llama.cpp's RPC server on loopback, from the library that we load, with as much memory as it is told.

python rpc_server.py PORT FREE_BYTES [LARGEST_BUFFER]
"""

import contextlib
import socket
import subprocess
import sys
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_size_t, c_void_p, cast

lazy from processes import wait_for

from specdec_cli.llama.binding import symbols
from specdec_cli.llama.binding.library import api, bind

HAS_RPC = api.llama_supports_rpc()


@contextlib.contextmanager
def rpc_server(free_bytes=1 << 32, largest_buffer=1 << 40):
    """Yield its endpoint, and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, __file__, *map(str, (port, free_bytes, largest_buffer))]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(listens)
            yield f"127.0.0.1:{port}", process
        finally:
            process.kill()


@contextlib.contextmanager
def two_servers():
    """Yield their endpoints as `--rpc` takes them."""
    with rpc_server() as (first, _), rpc_server() as (second, _):
        yield f"{first},{second}"


def serve(port, free_bytes, largest_buffer):
    """A device and a buffer type each begin with their table of functions, in which some are replaced."""
    device = c_void_p(bind("ggml_backend_dev_by_type", c_void_p, c_size_t)(0))
    buffer_type = cast(symbols.ggml_backend_cpu_buffer_type(), POINTER(c_void_p))
    Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
    allocate = Allocate(buffer_type[1])

    @CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
    def memory(_, free, total):
        free[0] = total[0] = free_bytes

    @Allocate
    def allocate_up_to_the_limit(kind, size):
        return allocate(kind, size) if size <= largest_buffer else None

    cast(device, POINTER(c_void_p))[2] = cast(memory, c_void_p)
    buffer_type[1] = cast(allocate_up_to_the_limit, c_void_p)
    start = bind("ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
    start(f"127.0.0.1:{port}".encode(), None, 1, 1, byref(device))


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
