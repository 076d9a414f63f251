"""Locks on open files. The system releases them however a process ends, so they show who is still alive."""

import sys

if sys.platform != "win32":
    import fcntl


def try_lock(descriptor: int, shared: bool = False) -> bool | None:
    """Whether the lock was taken, without waiting. None means that this system or disk has no such locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
