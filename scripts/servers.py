"""Running a server on loopback, ours or a peer's, for the scripts that measure them."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

SPECDEC = (sys.executable, "-m", "specdec_cli")
SPECDEC_SERVE = (*SPECDEC, "serve")
Complete = Callable[[dict[str, Any]], dict[str, Any]]
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def listening(
    *command: object, stdout: Any = subprocess.DEVNULL, stderr: Any = subprocess.DEVNULL
) -> Iterator[tuple[int, subprocess.Popen[bytes]]]:
    """Start a server on a free port. Once it is ready, yield the port and the process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=stdout, stderr=stderr) as server:
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    sys.exit(f"this did not start: {' '.join(words)}\n{_written_to(stderr)}")
                time.sleep(0.05)
            yield port, server
        finally:
            server.kill()


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Complete]:
    """Yield a function that posts to a peer's /completion."""
    with listening(*command, "--cache-ram", "0") as (port, _):
        yield partial(post, port, "/completion")


def post(port: int, path: str, body: dict[str, Any]) -> dict[str, Any]:
    with _LOOPBACK.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()) as response:
        return dict(json.load(response))


def _written_to(stream: Any) -> str:
    if stream == subprocess.DEVNULL:
        return ""
    stream.seek(0)
    return str(stream.read())


def _is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), _LOOPBACK.open(f"http://127.0.0.1:{port}/health"):
        return True
    return False
