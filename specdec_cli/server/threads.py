"""Work that may take long, such as a template or a validation, off the event loop and the engine's thread."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from ..api.failures import InternalError


class SideThreads:
    """Each piece of work gets a thread of its own, so that none waits for another.

    The limit on replies bounds their number. Unlike an executor's threads, they never keep the process alive.
    """

    def __init__(self) -> None:
        self._threads: set[threading.Thread] = set()

    async def run[T](self, work: Callable[[], T]) -> T:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def settle() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                # asyncio would end the loop on SystemExit, and cannot pass a StopIteration on.
                if isinstance(error, Exception) and not isinstance(error, StopIteration):
                    future.set_exception(error)
                else:
                    future.set_exception(InternalError(error))

        thread = threading.Thread(target=settle, name="request", daemon=True)
        thread.start()
        self._threads = {other for other in self._threads if other.is_alive()}
        self._threads.add(thread)
        return await asyncio.wrap_future(future)

    def join(self, seconds: float) -> bool:
        """Wait for all the work to end, and return whether it did within this time."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)
