"""Reading piped input, and saying so if it keeps the user waiting."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from .console import remark

_SECONDS_BEFORE_ANNOUNCING = 1.0


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


@contextlib.contextmanager
def announcing_a_wait(message: str) -> Iterator[None]:
    timer = threading.Timer(_SECONDS_BEFORE_ANNOUNCING, remark, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
