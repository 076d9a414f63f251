"""Choosing and fetching files on the Hugging Face Hub."""

import contextlib
import io
import logging
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants
lazy from huggingface_hub import errors
lazy from tqdm import tqdm

from ..base import machine
from ..base.errors import SpecdecError
from ..base.reporting import Reporter
from .file import SHARD_NAME, shard_names

# People set a huge timeout to mean none, but the client's sockets overflow at 25 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)

_PREFERRED = ("Q4_K_M", "Q8_0", "Q4_0")
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}\b|_[A-Z0-9]{1,3}(?=_))*|B?FP?16|FP?32|MXFP[48]|NVFP4|FP8)"
)
_WIDTH = re.compile(r"\d+")
# What a suffix adds to the bits per weight that a quant's digit promises, roughly, with scales counted.
_EXTRA_BITS = {"K_S": 0.6, "K": 0.85, "K_M": 0.85, "K_L": 1.1, "K_XL": 1.2, "0": 0.5, "1": 1.0}
_EXTRA_BITS_OF_I_QUANTS = {"XXS": 0.1, "XS": 0.3, "S": 0.45, "NL": 0.5, "M": 0.7}
_SIDECAR = re.compile(r"mmproj|imatrix|(eagle3|dflash|dspark)[-.]", re.IGNORECASE)
_HEAD = re.compile(r"(?i:^mtp-)|mtp[-.]")  # in capitals, it usually marks a whole model that keeps its head
_FOR_CONVERSION = re.compile(
    r"(config|tokenizer|tokenizer_config|generation_config)\.json|chat_template\.jinja|model[\w-]*\.safetensors"
)


class Remote(NamedTuple):
    repo: str
    quant: str | None = None  # or a file's name
    revision: str | None = None  # None is the main branch


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)


def cached_gguf(remote: Remote) -> Path | None:
    """Find a whole set of shards that any program has downloaded. This makes no network call."""
    snapshots = []
    for folder in _repo_folders(remote.repo):
        snapshots += _snapshots(folder, remote.revision)
    snapshots.sort(key=lambda snapshot: snapshot.stat().st_mtime, reverse=True)
    for snapshot in snapshots:
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        whole = [name for name in names if names.issuperset(shard_names(name))]
        chosen = _choose_gguf(whole, remote.quant)
        if chosen:
            return snapshot / chosen
    return None


def spelt_as_cached(remote: Remote) -> Remote:
    """The Hub ignores letter case, but its client would fetch a repo again for each spelling."""
    folders = _repo_folders(remote.repo)
    if not folders:
        return remote
    return remote._replace(repo=folders[0].name.removeprefix("models--").replace("--", "/"))


def choose_files(remote: Remote) -> list[str]:
    """List the shards of the best GGUF or, if the repo has none, the files that a conversion needs."""
    repo, quant, revision = remote
    with _explained(repo):
        names = huggingface_hub.list_repo_files(repo, revision=revision)
    chosen = _choose_gguf(names, quant)
    if chosen:
        return shard_names(chosen)
    offered = sorted({_quant_of(name) for name in _first_shards(names) if not _is_sidecar(name)})
    if offered:
        raise SpecdecError(f"{repo} has no {quant}; it has {', '.join(offered)}")
    wanted = sorted(filter(_FOR_CONVERSION.fullmatch, names))
    if "config.json" not in wanted or not any(name.endswith(".safetensors") for name in wanted):
        cause = f"{repo} holds neither GGUF nor safetensors weights"
        raise SpecdecError(cause, "look for a repo whose name ends in -GGUF")
    return wanted


def download_size(remote: Remote, names: Iterable[str]) -> int:
    """Return how many bytes of these files are still to be fetched."""
    repo, _, revision = remote
    urls = [
        huggingface_hub.hf_hub_url(repo, name, revision=revision)
        for name in names
        if not isinstance(huggingface_hub.try_to_load_from_cache(repo, name, revision=revision), str)
    ]
    with _explained(repo):
        return sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls)


def download(remote: Remote, names: Iterable[str], reporter: Reporter) -> list[Path]:
    repo, _, revision = remote

    class Progress(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            reporter.long_progress(f"Downloading {repo}", self.n, self.total or 0)

    with _explained(repo):
        return [
            Path(huggingface_hub.hf_hub_download(repo, name, revision=revision, tqdm_class=Progress))
            for name in names
        ]


def _repo_folders(repo: str) -> list[Path]:
    name = f"models--{repo.replace('/', '--')}".lower()
    return sorted(folder for folder in cache_folder().glob("models--*") if folder.name.lower() == name)


def _snapshots(folder: Path, revision: str | None) -> list[Path]:
    snapshots = list(folder.glob("snapshots/*"))
    if not revision:
        return snapshots
    commit = machine.read(folder / "refs" / revision) or revision
    return [snapshot for snapshot in snapshots if snapshot.name.startswith(commit)]


def _choose_gguf(names: Iterable[str], quant: str | None) -> str | None:
    """Choose a GGUF by its quant. `quant` may be a file's name, which is the only way to get a sidecar."""
    files = _first_shards(names)
    file_name = shard_names(quant or "")[0].lower()
    models = [name for name in files if not _is_sidecar(name)]
    matches = [name for name in files if name.lower() == file_name]
    matches += (name for name in files if Path(name).name.lower() == file_name)
    tags = (quant,) if quant else _PREFERRED
    for tag in tags:
        matches += (name for name in models if _quant_of(name).upper() == tag.upper())
        # Like llama.cpp, take any whole word: Q4_K_XL finds UD-Q4_K_XL, and F16 does not find BF16.
        whole_word = re.compile(rf"(^|[-./]){re.escape(tag)}[-./]", re.IGNORECASE)
        matches += (name for name in models if whole_word.search(name))
    if not quant:
        matches += sorted(models, key=_distance_from_preferred)
    return next(iter(matches), None)


def _distance_from_preferred(name: str) -> float:
    """Return the distance in bits per weight. It is infinite for a file whose name gives no quant."""
    return abs(_bits_per_weight(name) - _bits_per_weight(_PREFERRED[0]))


def _bits_per_weight(name: str) -> float:
    quant = _quant_of(name).removeprefix("UD-")
    width = _WIDTH.search(quant)
    if not (width and _QUANT.fullmatch(quant)):
        return math.inf
    suffix = quant[width.end() :].removeprefix("_")
    extra = _EXTRA_BITS_OF_I_QUANTS if quant.startswith("I") else _EXTRA_BITS
    return int(width[0]) + extra.get(suffix, 0.5)


def _is_sidecar(path: str) -> bool:
    """Return whether a file only goes with a model, as a projector or a head does."""
    name = Path(path).name
    if _quant_of(name) != name:  # Some whole models have imatrix in their name, beside their quant.
        name = re.sub("(?i)(?<=.)imatrix", "", name)
    return bool(_SIDECAR.search(name) or _HEAD.search(name))


def _first_shards(names: Iterable[str]) -> list[str]:
    firsts = {shard_names(name)[0] for name in names if name.lower().endswith(".gguf")}
    return sorted(firsts, key=lambda name: (len(name), name))


def _quant_of(name: str) -> str:
    """Return the quant in a file's name, or the whole name if it has none."""
    shard = SHARD_NAME.fullmatch(name)
    found = _QUANT.findall((shard["stem"] if shard else name).upper())
    return str(found[-1]) if found else name


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    """Turn whatever the Hub's client raises into an error that says what to do."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        yield
    except errors.GatedRepoError:
        remedy = f"accept its terms at {constants.ENDPOINT}/{repo}, then run `hf auth login`"
        raise SpecdecError(f"{repo} is gated", remedy) from None
    except errors.RepositoryNotFoundError:
        cause = f"{repo} is neither a file nor a repo that you can see"
        raise SpecdecError(cause, "check it", "run `hf auth login`") from None
    except Exception as error:  # the client's errors, its transport's and the disk's have no common base
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        remedy = f"check the network and the free space in {cache_folder()}"
        raise SpecdecError(f"cannot fetch {repo} ({cause})", remedy) from None
