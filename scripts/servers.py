"""Running llama-server or ik_llama.cpp's server on loopback, for the scripts that race them."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

Complete = Callable[[dict[str, Any]], dict[str, Any]]
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Complete]:
    """Yield a function that posts to the server's /completion, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--cache-ram", "0", "--host", "127.0.0.1", "--port", str(port)]

    def complete(body: dict[str, Any]) -> dict[str, Any]:
        with _LOOPBACK.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as response:
            return dict(json.load(response))

    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    sys.exit(f"this did not start: {' '.join(words)}")
                time.sleep(0.05)
            yield complete
        finally:
            server.kill()


def _is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), _LOOPBACK.open(f"http://127.0.0.1:{port}/health"):
        return True
    return False
