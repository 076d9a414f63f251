"""The cache folder, whose entries are read only if they are private and intact."""

import contextlib
import hashlib
import os
import re
from functools import cache
from pathlib import Path

import platformdirs

from .part_files import atomic_path as atomic_path
from .part_files import is_being_written, remove_abandoned_parts
from .part_files import temporary_path as temporary_path

SECTIONS = ("models", "kernels", "profiles", "drafts", "repacked")
_OUR_NAMES = re.compile(r"[0-9a-f]{32}\.(entry|weights)|specdec-\w+\.part|.+--.+\.v\d+\.gguf")
_PACKAGES = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_root() -> Path:
    return Path(os.environ.get("SPECDEC_CACHE") or platformdirs.user_cache_dir("specdec", appauthor=False))


def make_section(section: str) -> Path:
    folder = cache_root() / section
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def cached_files() -> list[Path]:
    """List the finished files that we put in the cache, and nothing else that may share its folder."""
    _tidy(cache_root())
    paths = (path for section in SECTIONS for path in (cache_root() / section).glob("*"))
    ours = (path for path in paths if _OUR_NAMES.fullmatch(path.name) and path.is_file())
    return sorted(path for path in ours if not is_being_written(path))


def read_entry(section: str, key: str) -> bytes | None:
    """Return what `write_entry` stored under this key, or None if it is absent, damaged or not ours alone."""
    _tidy_once(cache_root())
    path = entry_path(section, key)
    try:
        with path.open("rb") as file:
            if not (is_private(path.parent.stat()) and is_private(os.fstat(file.fileno()))):
                return None
            digest = file.read(_DIGEST_BYTES)
            payload = file.read()
    except OSError:
        return None
    return payload if digest == _digest(key, payload) else None


def write_entry(section: str, key: str, payload: bytes) -> None:
    """Store an entry if possible: a full or read-only disk only means computing it again next time."""
    with contextlib.suppress(OSError):
        make_section(section)
        with atomic_path(entry_path(section, key)) as temporary:
            temporary.write_bytes(_digest(key, payload) + payload)


@cache
def source_version(package: str) -> str:
    """Return a digest of one of our packages, so that what it cached goes stale when its code changes."""
    folder = _PACKAGES / package
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        digest.update(_digest(path.relative_to(folder).as_posix(), path.read_bytes()))
    return digest.hexdigest()


def _tidy(root: Path) -> None:
    for section in SECTIONS:
        remove_abandoned_parts(root / section)


_tidy_once = cache(_tidy)


def entry_path(section: str, key: str) -> Path:
    return cache_root() / section / f"{_digest(key, b'').hex()[:32]}.entry"


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(key) + payload).digest()


def is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows guards the profile folder with access lists instead
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022
