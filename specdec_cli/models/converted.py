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
    """The Hub name that a converted file was made for."""
    found = re.fullmatch(rf"(.+?)--([^@]+)-(\w+)\.v{_VERSION}\.gguf", path.name)
    return found and "{}/{}:{}".format(*found.groups())


def create(remote: hub.Remote, names: list[str], reporter: Reporter) -> Path:
    repo, path, quant = remote.repo, _path(remote), (remote.quant or _DEFAULT_QUANT).upper()
    if quant not in (*QUANTS, *_UNQUANTISED):
        raise SpecdecError(
            f"{repo} cannot be converted to {quant}; choose from {', '.join((*QUANTS, *_UNQUANTISED))}"
        )
    # The small files decide whether the large ones are worth fetching.
    weights = [name for name in names if name.endswith(".safetensors")]
    small_files = hub.download(remote, [name for name in names if name not in weights], reporter)
    conversion = Conversion(repo, small_files[0].parent)
    sources = hub.download(remote, weights, reporter)
    reporter.progress(f"Converting {repo} to {quant}")
    try:
        with FileLock(storage.make_section("models") / "conversion.lock"):
            if not _is_intact(path):
                with storage.atomic_path(path) as result:
                    if quant in _UNQUANTISED:
                        conversion.write(sources, result, quant)
                    else:
                        with storage.temporary_path(path.parent) as unquantised:
                            conversion.write(sources, unquantised, "F16")
                            quantise(unquantised, result, quant)
                _stamp(path, _digest(path))
    except OSError as error:
        raise SpecdecError(
            f"cannot write to {path.parent} ({error.strerror or error}); free space or set SPECDEC_CACHE"
        ) from None
    return path


def _path(remote: hub.Remote) -> Path:
    repo = "@".join(filter(None, (remote.repo, remote.revision)))
    name = f"{repo}-{(remote.quant or _DEFAULT_QUANT).upper()}.v{_VERSION}.gguf"
    return storage.cache_root() / "models" / name.replace("/", "--")


def _is_intact(path: Path) -> bool:
    """Hashing takes seconds, so it is repeated only for a file that was touched since."""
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
