"""Our cache of models converted from safetensors."""

import contextlib
import hashlib
import json
import re
from pathlib import Path

lazy from filelock import FileLock

from ..base import storage
from ..base.errors import SpecdecError
from ..base.reporting import Reporter
from ..llama.binding.quantise import QUANTS, quantise
from . import hub
lazy from .conversion import Conversion

STORE = "specdec"
_VERSION = 1  # raise it when a conversion would come out differently
_DEFAULT_QUANT = "Q8_0"
_UNQUANTISED = ("F16", "BF16", "F32")


def find(remote: hub.Remote) -> Path | None:
    wanted = _path(remote)
    paths = (path for path in wanted.parent.glob("*") if path.name.lower() == wanted.name.lower())
    return next(filter(_is_intact, paths), None)


def reference_of(path: Path) -> str | None:
    """Return the Hub name that a converted file was made for."""
    found = re.fullmatch(rf"(.+?)--([^@]+)-(\w+)\.v{_VERSION}\.gguf", path.name)
    if not found:
        return None
    owner, model, quant = found.groups()
    return f"{owner}/{model}:{quant}"


def create(remote: hub.Remote, names: list[str], reporter: Reporter) -> Path:
    """Download these files of a repo, convert them to a GGUF in the cache, and return its path."""
    repo = remote.repo
    path = _path(remote)
    quant = _quant_of(remote)
    known_quants = (*QUANTS, *_UNQUANTISED)
    if quant not in known_quants:
        raise SpecdecError(f"{repo} cannot be converted to {quant}", f"choose from {', '.join(known_quants)}")
    # The small files decide whether the large ones are worth fetching.
    weights = [name for name in names if name.endswith(".safetensors")]
    small_files = hub.download(remote, [name for name in names if name not in weights], reporter)
    conversion = Conversion(repo, small_files[0].parent)
    sources = hub.download(remote, weights, reporter)
    reporter.long_progress(f"Converting {repo} to {quant}")
    try:
        with FileLock(storage.make_section("models") / "conversion.lock"):
            if not _is_intact(path):
                _write(conversion, sources, path, quant)
                _stamp(path, _digest(path))
    except OSError as error:
        cause = f"cannot write to {path.parent} ({error.strerror or error})"
        raise SpecdecError(cause, "free space or set SPECDEC_CACHE") from None
    return path


def _write(conversion: Conversion, sources: list[Path], destination: Path, quant: str) -> None:
    with storage.atomic_path(destination) as result:
        if quant in _UNQUANTISED:
            conversion.write(sources, result, quant)
        else:
            with storage.temporary_path(destination.parent) as unquantised:
                conversion.write(sources, unquantised, "F16")
                quantise(unquantised, result, quant)


def _quant_of(remote: hub.Remote) -> str:
    return (remote.quant or _DEFAULT_QUANT).upper()


def _path(remote: hub.Remote) -> Path:
    repo = f"{remote.repo}@{remote.revision}" if remote.revision else remote.repo
    name = f"{repo}-{_quant_of(remote)}.v{_VERSION}.gguf"
    return storage.cache_root() / "models" / name.replace("/", "--")


def _is_intact(path: Path) -> bool:
    """Return whether the file is as we wrote it. Hashing is slow, so only a touched file is hashed again."""
    stamp = storage.read_entry("models", path.name)
    with contextlib.suppress(OSError):
        if stamp:
            digest, *status = json.loads(stamp)
            if status == _status(path):
                return True
            if digest == _digest(path):
                _stamp(path, digest)
                return True
    return False


def _stamp(path: Path, digest: str) -> None:
    storage.write_entry("models", path.name, json.dumps([digest, *_status(path)]).encode())


def _status(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
