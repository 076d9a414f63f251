"""Files that are written under a temporary name, and the removal of those that a killed process left.

Beside each `.part` file is an empty `.part-lock` file, which its writer keeps open and locked. The lock is
not on the part file itself, since Windows could then not rename it, and SMB shares could not write to it.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
lazy import tempfile

from .locks import try_lock

_PART = ".part"
_LOCK = ".part-lock"
_OUR_NAMES = re.compile(r"specdec-[a-z0-9_]{8}\.part(-lock)?")


@contextlib.contextmanager
def temporary_path(folder: Path) -> Iterator[Path]:
    """Yield an empty file that only its owner can read. It is removed at the end of the block."""
    remove_abandoned_parts(folder)
    descriptor, lock = _new_lock(folder)
    part = lock.with_suffix(_PART)
    try:
        part.touch(0o600, exist_ok=False)
        yield part
    finally:
        os.close(descriptor)
        part.unlink(missing_ok=True)
        lock.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `destination` only if the block completes."""
    with temporary_path(destination.parent) as temporary:
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        temporary.replace(destination)


def remove_abandoned_parts(folder: Path) -> None:
    """This only tidies up, so whatever cannot be listed or removed stays without an error."""
    for path in folder.glob("specdec-*.part*"):
        if _OUR_NAMES.fullmatch(path.name) and path.is_file(follow_symlinks=False):
            with contextlib.suppress(OSError):
                if _remove_free_lock(path.with_suffix(_LOCK)):
                    path.with_suffix(_PART).unlink()


def is_being_written(path: Path) -> bool:
    """Whether this part file still has its lock. Ask after `remove_abandoned_parts`."""
    return path.suffix == _PART and path.with_suffix(_LOCK).exists()


def _new_lock(folder: Path) -> tuple[int, Path]:
    while True:
        descriptor, name = tempfile.mkstemp(dir=folder, prefix="specdec-", suffix=_LOCK)
        # In the moment before it is locked, another process may take it for abandoned.
        if try_lock(descriptor) is not False and Path(name).exists():
            return descriptor, Path(name)
        os.close(descriptor)


def _remove_free_lock(lock: Path) -> bool:
    """Remove a lock file unless its writer may be alive, and return whether it is gone."""
    with contextlib.suppress(FileNotFoundError):
        if sys.platform == "win32":
            lock.unlink()  # Windows refuses this while the writer has the file open.
        else:
            with lock.open("r+b") as file:
                if not try_lock(file.fileno()):
                    return False
                lock.unlink()
    return True
