"""Locks on open files. The system releases them however a process ends, so they show who is still alive."""

import sys

if sys.platform != "win32":
    import fcntl


def try_lock(descriptor: int, shared: bool = False) -> bool | None:
    """Return whether the lock was taken, or None if this system or disk has no such locks. It never waits."""
    if sys.platform == "win32":
        return None
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
