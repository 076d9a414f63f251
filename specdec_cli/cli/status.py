"""Running a command: its exit status, and its failure as one line."""

import contextlib
import os
import sys

import typer

from ..base.errors import SpecdecError
from .error_wording import error_message
from .interrupt import INTERRUPTED
from .program import program
from .terminal.safe import one_line

FAILURE = 1


def run_command() -> int:
    if sys.stdout is None:
        return _fail("stdout is closed, so the output would be lost; redirect it to a file or /dev/null")
    try:
        try:
            # On Windows, Typer would expand `$`, `%`, `~` and `*` in a prompt.
            return int(program(prog_name="specdec", standalone_mode=False, windows_expand_args=False) or 0)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt, typer.Abort:
        return INTERRUPTED
    except BrokenPipeError:  # It is stdout's pipe, since stderr and traces deal with their own.
        _discard_stdout()
        return 0
    except SystemExit as ending:
        if isinstance(ending.__context__, BrokenPipeError):  # Typer and Rich catch it first
            _discard_stdout()
            return 0
        raise
    except typer.TyperException as error:
        if len(sys.argv) > 1:
            message = error.format_message().rstrip(".")
            advice = " See --help." if message.endswith("?") else "; see --help"
            return _fail(message + advice, error.exit_code)
        print(error.format_message(), file=sys.stderr)
        return int(error.exit_code)
    except SpecdecError as error:
        return _fail(error_message(error))
    except MemoryError:
        return _fail("out of memory; lower --ctx or choose a smaller model")
    except OSError as error:
        _discard_stdout()
        return _fail(f"{error.filename or 'input or output failed'}: {error.strerror or error}")


def _fail(message: str, status: int = FAILURE) -> int:
    print(f"specdec: {one_line(message)}", file=sys.stderr, flush=True)
    return status


def _discard_stdout() -> None:
    """Otherwise Python would try to flush it at exit, and complain."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
