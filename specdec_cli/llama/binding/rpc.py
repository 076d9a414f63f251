"""llama.cpp's RPC servers, which lend their devices over a network to one client at a time."""

import re
import socket
from collections.abc import Iterable
from ctypes import c_char_p, c_size_t, c_void_p

from ...base.errors import ServerLost, SpecdecError
from .device_thread import on_device_thread
from .library import RELEASE, bind

_SECONDS = 5.0
_registered: dict[str, list[int]] = {}


def checked_endpoints(typed: object) -> tuple[str, ...]:
    parts = typed.split(",") if isinstance(typed, str) else typed or ()
    endpoints = tuple(str(each).strip() for each in parts) if isinstance(parts, Iterable) else (str(typed),)
    for each in filter(None, endpoints):
        if not (found := re.fullmatch(r"[\w.-]+:(\d{1,5})", each, re.ASCII)) or not 0 < int(found[1]) < 65536:
            raise SpecdecError(f"rpc takes HOST:PORT, or several with commas between, not {each!r:.60}")
    return tuple(dict.fromkeys(filter(None, endpoints)))


def server_devices(endpoint: str) -> list[int]:
    if endpoint not in _registered:
        try:
            add_server = bind("ggml_backend_rpc_add_server", c_void_p, c_char_p)
        except SpecdecError:
            rebuild = f"pip install --force-reinstall --no-cache-dir llama-cpp-python=={RELEASE}"
            raise SpecdecError(
                f"this llama.cpp was built without RPC; run `CMAKE_ARGS=-DGGML_RPC=on {rebuild}`"
            ) from None
        check_free(endpoint)
        if not (backend := on_device_thread(add_server, endpoint.encode())):
            raise ServerLost(
                f"{endpoint} is no RPC server of this llama.cpp's version; build both from one source"
            )
        count = bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)(backend)
        device = bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
        _registered[endpoint] = [device(backend, index) for index in range(count)]
    return _registered[endpoint]


def check_free(endpoint: str) -> None:
    """llama.cpp would wait for ever behind another client. A free server hangs up on a silent one."""
    host, _, port = endpoint.partition(":")
    try:
        connection = socket.create_connection((host, int(port)), _SECONDS)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ServerLost(
            f"cannot reach the RPC server {endpoint} ({cause}); start ggml-rpc-server there"
        ) from None
    try:
        with connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
    except TimeoutError:
        raise ServerLost(
            f"the RPC server {endpoint} does not answer; it takes one client at a time, so end the other"
        ) from None
    except OSError:  # a reset is a hang-up too
        pass
