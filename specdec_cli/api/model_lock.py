"""All work on a session's models happens under this lock: on one thread at a time, and safe from signals."""

import contextlib
import threading
from collections.abc import Iterator

from ..base.errors import SpecdecError
from ..base.signals import holding


class ModelLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._closed = False

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """A second thread is refused, since waiting would only let it end the first one's reply."""
        with self._held(wait=False):
            if self._closed:
                raise SpecdecError("the session is closed", "use it inside its `with` block")
            yield

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Wait for the work of another thread, and allow none after this."""
        is_held_here = self._holder == threading.get_ident()  # Waiting for this thread would never end.
        with self._held(wait=not is_held_here):
            self._closed = True
            yield

    @contextlib.contextmanager
    def _held(self, wait: bool) -> Iterator[None]:
        with holding():
            if not self._lock.acquire(blocking=wait):
                raise SpecdecError("the session is busy with another call", "give each thread its own")
            try:
                self._holder = threading.get_ident()
                yield
            finally:
                self._holder = None
                self._lock.release()
