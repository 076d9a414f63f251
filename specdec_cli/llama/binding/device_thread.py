"""The thread that calls llama.cpp for offloaded models.

llama.cpp aborts the process when an RPC server goes away, or when CUDA fails within a pass. Its hook for that
must not return. So the thread that meets the failure stays in the hook for good, and the caller, which is
another thread, gets an exception.
"""

import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache, partial
from typing import Any

from ...base.errors import DeviceLost, ServerLost, gist
from ...base.signals import holding
from ...base.wording import Option
from . import symbols
from .library import log

_PATIENCE = 2.0  # seconds that Ctrl-C waits for a call, which may hang on the network


class _DeviceThread:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lost: Future[DeviceLost] = Future()
        self._thread = threading.Thread(target=self._serve, name="devices", daemon=True)
        self._hook = symbols.AbortCallback(self._on_abort)
        symbols.ggml_set_abort_callback(self._hook)
        self._thread.start()

    def call[Result](self, function: Callable[[], Result]) -> Result:
        outcome: Future[Result] = Future()
        awaited: list[Future[Any]] = [outcome, self._lost]
        with holding() as hold:
            if not self._lost.done():
                self._calls.put((outcome, function))
            while not wait(awaited, _PATIENCE, "FIRST_COMPLETED").done:
                if hold.pending and not wait(awaited, _PATIENCE, "FIRST_COMPLETED").done:
                    self._lose(DeviceLost("a call to a device was given up", "start the program again"))
        if self._lost.done():
            raise self._lost.result()
        return outcome.result()

    def _serve(self) -> None:
        while True:
            outcome, function = self._calls.get()
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

    def _on_abort(self, words: bytes) -> None:
        message = words.decode(errors="replace")
        if "RPC" in message:
            self._lose(ServerLost("an RPC server stopped answering", "restart it, and then this command"))
        elif threading.current_thread() is self._thread:
            _, _, detail = message.partition(": ")  # The message starts with a source file and a line.
            cause = f"{gist(detail)}: {log.reason()}"
            self._lose(
                DeviceLost(f"the GPU failed ({cause})", t"lower {Option('gpu_layers')} or {Option('ctx')}")
            )
        else:
            print(message, file=sys.stderr)  # ggml would print this too, before it aborts.
            return
        while True:  # If the hook returned, ggml would abort the process.
            time.sleep(3600)

    def _lose(self, error: DeviceLost) -> None:
        if not self._lost.done():
            self._lost.set_result(error)


def on_device_thread[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call the function there and wait for it. After a `DeviceLost`, every later call raises it too."""
    return _device_thread().call(partial(function, *arguments))


def directly[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call the function on this thread, which will do for a model that is wholly on the CPU."""
    return function(*arguments)


@cache
def _device_thread() -> _DeviceThread:
    return _DeviceThread()
