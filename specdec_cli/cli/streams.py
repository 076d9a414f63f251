"""The standard streams, however a shell left them: closed, or with a reader that goes away."""

import errno
import io
import os
import stat
import sys
from typing import Any


class _Expendable(io.FileIO):
    """A file that ignores failed writes, so that losing stderr does not cost the answer."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


class _WindowsPipe(io.FileIO):
    """Windows calls a pipe whose reader has gone an invalid argument. This raises what other systems do."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno == errno.EINVAL:
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise


def prepare_streams() -> None:
    # Fill closed descriptors, or a file that we open would get one, and with it what native code prints.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    if not (sys.stderr and sys.stderr.isatty()):
        buffered = io.BufferedWriter(_Expendable(2, "w", closefd=False))
        sys.stderr = io.TextIOWrapper(buffered, line_buffering=True)
    if sys.platform == "win32" and sys.stdout and stat.S_ISFIFO(os.fstat(1).st_mode):
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(_WindowsPipe(1, "w", closefd=False)))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


def is_same_file(stream: Any, status: os.stat_result) -> bool:
    try:
        return stream is not None and os.path.samestat(os.fstat(stream.fileno()), status)
    except OSError:  # It has no descriptor.
        return False
