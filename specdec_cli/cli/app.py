"""The entry point: streams, exit statuses, and failures as one line."""

import contextlib
import gc
import io
import os
import sys
from typing import NoReturn

import typer

from ..errors import SpecdecError
from .commands import app
from .safe import one_line

FAILURE, INTERRUPTED = 1, 130


def main() -> NoReturn:
    gc.set_threshold(50_000)  # imports make many objects and little garbage, so collect less often
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    status = exit_status()
    if status == INTERRUPTED:
        os._exit(status)  # without waiting for a download's or the quantiser's threads
    sys.exit(status)


def exit_status() -> int:
    try:
        try:
            return int(app(prog_name="specdec", standalone_mode=False) or 0)
        finally:
            sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        _discard_stdout()
        return 0
    except SystemExit as ending:
        if isinstance(ending.__context__, BrokenPipeError):  # Typer and Rich catch it first
            return 0
        raise
    except typer.TyperException as error:
        if len(sys.argv) > 1:
            return _fail(f"{error.format_message().rstrip('.')}; see --help", error.exit_code)
        print(error.format_message(), file=sys.stderr)
        return int(error.exit_code)
    except SpecdecError as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory; lower --ctx or choose a smaller model")
    except OSError as error:
        _discard_stdout()
        return _fail(f"{error.filename or 'input or output failed'}: {error.strerror or error}")


def _fail(message: str, status: int = FAILURE) -> int:
    print(f"specdec: {one_line(message)}", file=sys.stderr, flush=True)
    return status


def _discard_stdout() -> None:
    """Or Python would try to flush it at exit, and complain."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
