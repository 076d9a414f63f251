"""Piped input, which a user may not know that there is."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from .console import say

_PATIENCE = 1.0  # seconds


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


@contextlib.contextmanager
def announcing_a_wait(remedy: str) -> Iterator[None]:
    timer = threading.Timer(_PATIENCE, say, [f"Waiting for stdin to end; {remedy}."])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
