"""A model's repacked weights in the cache folder, so that even a short command has them from its first pass.

The file is too large to checksum at each start. A small entry beside it lists its matrices, and holds its
size and times, so a file that anything has changed is written again.
"""

import contextlib
import json
import mmap
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..base import storage
from .binding.context import Context, ContextSize
from .binding.model import Model

SECTION = "repacked"
_UNUSED_SECONDS = 7 * 24 * 3600  # Only a copy this idle makes way, so two models cannot push each other out.
_SPARE_DISK_BYTES = 10_000_000_000


class StoredCopy:
    def __init__(self, model: Model) -> None:
        """The model must have a repacker."""
        self._model = model
        assert model.repacker
        self._repacker = model.repacker
        self._key = repr(([str(path.resolve()) for path in model.shards], model.placement.kernels))
        self._listing = storage.entry_path(SECTION, self._key)
        self._path = self._listing.with_suffix(".weights")

    def use(self) -> bool:
        """Have the model read the copy, if there is a sound one."""
        listing = json.loads(storage.read_entry(SECTION, self._key) or "{}")
        try:
            with self._path.open("rb") as file:
                if listing.get("origin") != self._origin(os.fstat(file.fileno())):
                    return False
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError:
            return False
        with contextlib.suppress(OSError):
            self._listing.touch()  # Its time says when the copy was last used.
        self._repacker.use_stored(np.frombuffer(memory, np.uint8), listing["offsets"])
        return True

    def write(self, most_bytes: float, progress: Callable[[float, float], None]) -> int:
        """Return the size of the new copy, or 0 if the disk or `most_bytes` for all copies leaves no room."""
        with contextlib.closing(Context(self._model, ContextSize(256))) as context:
            context.show_graph()  # The repacker learns of each matrix from that.
        size = self._repacker.bytes_to_write
        try:
            storage.make_section(SECTION)
            self._path.unlink(missing_ok=True)
            if not (size and self._make_room(size, most_bytes)):
                return 0
            with storage.atomic_path(self._path) as temporary, temporary.open("wb") as file:
                offsets = self._repacker.write(file, lambda done: progress(done, size))
                self._model.files.check()
            listing = {"origin": self._origin(self._path.stat()), "offsets": offsets}
        except OSError:
            return 0
        storage.write_entry(SECTION, self._key, json.dumps(listing).encode())
        return size

    def _make_room(self, size: int, most_bytes: float) -> bool:
        folder = self._path.parent
        copies = sorted(folder.glob("*.weights"), key=_last_use)
        excess = size + sum(path.stat().st_size for path in copies) - most_bytes
        idle = [path for path in copies if time.time() - _last_use(path) > _UNUSED_SECONDS]
        if excess > sum(path.stat().st_size for path in idle):
            return False
        for path in idle:
            if excess > 0:
                excess -= path.stat().st_size
                path.unlink()
        return shutil.disk_usage(folder).free - size >= _SPARE_DISK_BYTES

    def _origin(self, copy: os.stat_result) -> str:
        """All that the copy's bytes depend on."""
        files = [copy, *self._model.files.statuses]
        stamps = [(file.st_size, file.st_mtime_ns, file.st_ino) for file in files]
        return repr((stamps, storage.is_private(copy), storage.source_version("kernels")))


def _last_use(copy: Path) -> float:
    listing = copy.with_suffix(".entry")
    return listing.stat().st_mtime if listing.exists() else 0.0
