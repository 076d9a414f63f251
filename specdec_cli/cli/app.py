"""The entry point. It imports next to nothing until Ctrl-C is in hand."""

import gc
import os
import signal
import sys

INTERRUPTED = 130


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, exit_at_once)
    gc.set_threshold(50_000)  # imports make many objects and little garbage, so collect less often
    from .status import exit_status
    from .streams import prepare_streams

    prepare_streams()
    status = exit_status()
    if status == INTERRUPTED:
        exit_at_once()  # without waiting for a download's or the quantiser's threads
    sys.exit(status)


def exit_at_once(*_: object) -> None:
    """Ctrl-C's handler while there is nothing to clean up. An import would garble or swallow an exception."""
    os._exit(INTERRUPTED)
