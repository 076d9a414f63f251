"""Noticing that a loaded model's file has been overwritten or cut short.

llama.cpp maps the file, so a pass reads whatever the file holds at that moment. A download or a `cp` onto
the same name would give wrong text, and reading past a new end would kill the process with SIGBUS.
Renaming or deleting the file is harmless, since the mapping keeps the old content.
"""

import ctypes
import mmap
import os
import signal
import sys
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ...base import machine
from ...base.errors import ModelChanged

_MAP_FIXED = 0x10  # Python's mmap module does not export it.
_SignalHandler = ctypes.CFUNCTYPE(None, ctypes.c_int)


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        self.blanked = False
        self._first_version = self._version()

    @property
    def has_changed(self) -> bool:
        return self.blanked or self._version() != self._first_version

    def error(self) -> ModelChanged:
        return ModelChanged(f"{self.path} changed while it was loaded", "start again once it is complete")

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


_open_files: list[_File] = []
_blanking = threading.Lock()


class WatchedFiles:
    """Create this before the files are mapped, and call `check` around each pass."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [_File(path) for path in paths]
        _open_files.extend(self._files)
        if sys.platform != "win32":  # Windows lets nobody cut a mapped file short.
            _catch_bus_errors()

    @property
    def statuses(self) -> list[os.stat_result]:
        """Those of the files that were opened, even if others have since taken their names."""
        return [os.fstat(file.descriptor) for file in self._files]

    def check(self) -> None:
        for file in self._files:
            if file.has_changed:
                raise file.error()

    def close(self) -> None:
        while self._files:
            file = self._files.pop()
            _open_files.remove(file)
            os.close(file.descriptor)


@cache
def _catch_bus_errors() -> object:
    """Install the handler once. The cache keeps it alive.

    Python's own signal module cannot serve, as its handlers run only after the faulting code has gone on.
    """
    install = ctypes.CDLL(None).signal
    install.restype = ctypes.c_void_p

    def on_bus_error(number: int) -> None:
        changed = [file for file in _open_files if file.has_changed]
        if not changed:  # The fault is not ours. It happens again on return, for the earlier handler.
            install(number, ctypes.c_void_p(earlier_handler))
        for file in changed:
            if not _blank(file):
                os.write(2, os.fsencode(f"specdec: {file.error()}\n"))
                os._exit(1)

    handler = _SignalHandler(on_bus_error)
    earlier_handler = install(signal.SIGBUS, handler)
    return handler


def _blank(file: _File) -> bool:
    """Map zeros in the file's place, so that the pass can end and `check` can raise.

    This fails on any system but Linux, since only that one lists a process's mappings in a file.
    """
    with _blanking:
        name = os.path.realpath(f"/proc/self/fd/{file.descriptor}")
        for mapping in machine.read(Path("/proc/self/maps")).splitlines():
            if mapping.endswith(f" {name}"):
                start, end = (int(address, 16) for address in mapping.split()[0].split("-"))
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
                region = (ctypes.c_void_p(start), ctypes.c_size_t(end - start))
                ctypes.CDLL(None).mmap(*region, mmap.PROT_READ, flags, -1, ctypes.c_long(0))
                file.blanked = True
        return file.blanked
