"""The entry point. It imports next to nothing until its handler for Ctrl-C is in place."""

import gc
import os
import signal
import sys

from .interrupt import INTERRUPTED, exit_at_once
lazy from .status import run_command
lazy from .streams import prepare_streams


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, exit_at_once)
    if sys.getfilesystemencoding() != "utf-8" and not sys.flags.utf8_mode and os.name == "posix":
        _restart_in_utf8_mode()
    gc.set_threshold(50_000)  # imports make many objects and little garbage, so collect less often
    prepare_streams()
    status = run_command()
    if status == INTERRUPTED:
        exit_at_once()  # without waiting for a download's or the quantiser's threads
    sys.exit(status)


def _restart_in_utf8_mode() -> None:
    """Arguments, variables and paths are UTF-8 in every locale. Python fixes their encoding as it starts."""
    os.environ["PYTHONUTF8"] = "1"  # for the processes that we start
    os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
