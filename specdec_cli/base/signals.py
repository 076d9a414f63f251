"""Keeping the exceptions of signal handlers away from code that they would break.

Python runs a handler between any two instructions of the main thread. If that is inside a callback from
llama.cpp, its exception is lost and the callback returns garbage. So while a thread is `holding`, each
handler runs behind a stand-in that keeps its exception, which is raised later at a safe point.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_SIGNALS = tuple(signal.valid_signals())
_Handler = Callable[[int, FrameType | None], object]


class Hold:
    """Keeps the first exception that a signal handler raises in a `holding` block."""

    def __init__(self) -> None:
        self.pending: BaseException | None = None

    def keep(self, error: BaseException) -> None:
        if self.pending is None:
            self.pending = error

    def raise_pending(self) -> None:
        """Call this where the work can be given up."""
        error = self.pending
        self.pending = None
        if error is not None:
            raise error


class _Thread(threading.local):
    hold: Hold | None = None


_thread = _Thread()


class _StandIn:
    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        call_held(self.handler, number, frame)
        if _thread.hold:
            _install_stand_ins()  # the handler may have set another


@contextlib.contextmanager
def holding() -> Iterator[Hold]:
    """No signal raises inside this block. Blocks nest, and the outermost raises what is still pending."""
    if _thread.hold:
        yield _thread.hold
        return
    hold = Hold()
    handles_signals = threading.current_thread() is threading.main_thread()
    try:
        if handles_signals:
            _install_stand_ins()
        _thread.hold = hold
        yield hold
    finally:
        _thread.hold = None
        if handles_signals:
            _remove_stand_ins()
        hold.raise_pending()


def call_held(function: Callable[..., object], *arguments: object) -> None:
    """Call someone else's code from a callback. If this thread is holding, keep what it raises."""
    try:
        function(*arguments)
    except BaseException as error:
        if not _thread.hold:
            raise
        _thread.hold.keep(error)


def _install_stand_ins() -> None:
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        if callable(handler) and not isinstance(handler, _StandIn):
            signal.signal(number, _StandIn(handler))


def _remove_stand_ins() -> None:
    """If a signal cuts this short, those that remain only pass their calls on."""
    for number in _SIGNALS:
        installed = signal.getsignal(number)
        if isinstance(installed, _StandIn):
            signal.signal(number, installed.handler)
