"""llama.cpp's RPC servers, which lend their devices over a network to one client at a time."""

import re
import socket
from collections.abc import Iterable

from ...base.errors import ServerLost, SpecdecError
from . import symbols
from .device_thread import on_device_thread
from .library import RELEASE

_TIMEOUT_SECONDS = 5.0
_ENDPOINT = re.compile(r"[\w.-]+:(?P<port>\d{1,5})", re.ASCII)
_devices_by_endpoint: dict[str, list[int]] = {}


def checked_endpoints(typed: object) -> tuple[str, ...]:
    """Return the distinct endpoints in a list, or in a string with commas between them."""
    if not typed:
        return ()
    if isinstance(typed, str):
        parts = typed.split(",")
    elif isinstance(typed, Iterable):
        parts = [str(part) for part in typed]
    else:
        parts = [str(typed)]
    endpoints = [part.strip() for part in parts if part.strip()]
    for endpoint in endpoints:
        found = _ENDPOINT.fullmatch(endpoint)
        if not found or not 0 < int(found["port"]) < 65536:
            raise SpecdecError(f"rpc takes HOST:PORT, or several with commas between, not {endpoint!r:.60}")
    return tuple(dict.fromkeys(endpoints))


def server_devices(endpoint: str) -> list[int]:
    """Return the handles of a server's devices. The first call registers the server with ggml."""
    if endpoint not in _devices_by_endpoint:
        _devices_by_endpoint[endpoint] = _register(endpoint)
    return _devices_by_endpoint[endpoint]


def _register(endpoint: str) -> list[int]:
    if symbols.ggml_backend_rpc_add_server is None:
        rebuild = f"pip install --force-reinstall --no-cache-dir llama-cpp-python=={RELEASE}"
        raise SpecdecError(
            "this llama.cpp was built without RPC", f"run `CMAKE_ARGS=-DGGML_RPC=on {rebuild}`"
        )
    check_free(endpoint)
    backend = on_device_thread(symbols.ggml_backend_rpc_add_server, endpoint.encode())
    if not backend:
        raise ServerLost(
            f"{endpoint} is no RPC server of this llama.cpp's version", "build both from one source"
        )
    count = symbols.ggml_backend_reg_dev_count(backend)
    return [symbols.ggml_backend_reg_dev_get(backend, index) for index in range(count)]


def check_free(endpoint: str) -> None:
    """Raise `ServerLost` unless the server is free, as llama.cpp would wait for ever behind another client.

    A free server shows itself by hanging up on a client that sends nothing.
    """
    host, _, port = endpoint.partition(":")
    try:
        connection = socket.create_connection((host, int(port)), _TIMEOUT_SECONDS)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ServerLost(
            f"cannot reach the RPC server {endpoint} ({cause})", "start ggml-rpc-server there"
        ) from None
    try:
        with connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
    except TimeoutError:
        raise ServerLost(
            f"the RPC server {endpoint} does not answer; it takes one client at a time, so end the other"
        ) from None
    except OSError:  # A reset is a hang-up too.
        pass
