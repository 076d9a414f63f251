"""Piped input, which a user may not know that there is."""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Iterator

from .console import remark

_PATIENCE = 1.0  # seconds


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def detached() -> io.BufferedReader:
    """Stdin for a background thread. Python would abort at exit if that were waiting inside `sys.stdin`."""
    return os.fdopen(os.dup(sys.stdin.fileno()), "rb")


@contextlib.contextmanager
def announcing_a_wait(message: str) -> Iterator[None]:
    timer = threading.Timer(_PATIENCE, remark, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
