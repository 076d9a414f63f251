"""Room for llguidance's compiler, which recurses over a schema. macOS gives a thread only 512 KB of stack."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

STACK_BYTES = 64 << 20
_STACK_SIZE_LOCK = threading.Lock()  # The size for new threads is one setting for the whole process.


def on_large_stack[T](work: Callable[[], T], size: int = STACK_BYTES) -> T:
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(size)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()
