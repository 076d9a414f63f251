"""The cache folder: atomic writes, and entries that are read only if private and intact."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import platformdirs

SECTIONS = ("models", "kernels", "profiles", "drafts")
_OUR_NAMES = re.compile(r"[0-9a-f]{32}\.entry|specdec-\w+\.part|.+--.+\.v\d+\.gguf")
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_root() -> Path:
    return Path(os.environ.get("SPECDEC_CACHE") or platformdirs.user_cache_dir("specdec", appauthor=False))


def make_section(section: str) -> Path:
    folder = cache_root() / section
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def cached_files() -> list[Path]:
    """What we put in the cache, and nothing else that may share its folder."""
    paths = (path for section in SECTIONS for path in (cache_root() / section).glob("*"))
    return sorted(path for path in paths if _OUR_NAMES.fullmatch(path.name) and path.is_file())


@contextlib.contextmanager
def temporary_path(folder: Path) -> Iterator[Path]:
    handle, name = tempfile.mkstemp(dir=folder, prefix="specdec-", suffix=".part")
    os.close(handle)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `destination` only if the block completes."""
    with temporary_path(destination.parent) as temporary:
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        temporary.replace(destination)


def read_entry(section: str, key: str) -> bytes | None:
    """What `write_entry` stored under this key, or None if it is absent, damaged or not ours alone."""
    path = _entry_path(section, key)
    try:
        with path.open("rb") as file:
            if not (_is_private(path.parent.stat()) and _is_private(os.fstat(file.fileno()))):
                return None
            digest, payload = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return payload if digest == _digest(key, payload) else None


def write_entry(section: str, key: str, payload: bytes) -> None:
    """Store an entry if possible: a full or read-only disk only means computing it again next time."""
    with contextlib.suppress(OSError):
        make_section(section)
        with atomic_path(_entry_path(section, key)) as temporary:
            temporary.write_bytes(_digest(key, payload) + payload)


@cache
def source_version(package: str) -> str:
    """A digest of one of our packages, so that what it cached goes stale when its code changes."""
    sources = sorted((Path(__file__).parents[1] / package).glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _entry_path(section: str, key: str) -> Path:
    return cache_root() / section / f"{_digest(key, b'').hex()[:32]}.entry"


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(key) + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows guards the profile folder with access lists instead
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022
