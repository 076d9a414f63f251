"""Choosing and fetching files on the Hugging Face Hub."""

import contextlib
import io
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants

from ..base.errors import SpecdecError
from ..base.reporting import Reporter
from .file import SHARD_NAME, shard_names

_PREFERRED = ("Q4_K_M", "Q8_0", "Q4_0")
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}\b|_[A-Z0-9]{1,3}(?=_))*|B?FP?16|FP?32|MXFP4)"
)
_COMPANION = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)-", re.IGNORECASE)
_FOR_CONVERSION = re.compile(
    r"(config|tokenizer|tokenizer_config|generation_config)\.json|chat_template\.jinja|model[\w-]*\.safetensors"
)


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)


def cached_gguf(repo: str, quant: str | None) -> Path | None:
    """A whole set from an earlier download, by anyone, with no call to the network."""
    snapshots = (cache_folder() / f"models--{repo.replace('/', '--')}").glob("snapshots/*")
    for snapshot in sorted(snapshots, key=lambda each: -each.stat().st_mtime):
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        if chosen := _choose_gguf([name for name in names if names.issuperset(shard_names(name))], quant):
            return snapshot / chosen
    return None


def choose_files(repo: str, quant: str | None) -> list[str]:
    """The shards of a GGUF or, if the repo has none, what a conversion needs."""
    with _explained(repo):
        names = huggingface_hub.list_repo_files(repo)
    if chosen := _choose_gguf(names, quant):
        return shard_names(chosen)
    if offered := sorted({_quant_of(name) for name in _first_shards(names) if not _COMPANION.search(name)}):
        raise SpecdecError(f"{repo} has no {quant}; it has {', '.join(offered)}")
    wanted = sorted(filter(_FOR_CONVERSION.fullmatch, names))
    if "config.json" not in wanted or not any(name.endswith(".safetensors") for name in wanted):
        raise SpecdecError(
            f"{repo} holds neither GGUF nor safetensors weights; look for a repo whose name ends in -GGUF"
        )
    return wanted


def download_size(repo: str, names: Iterable[str]) -> int:
    """Bytes still to fetch."""
    missing = [
        name for name in names if not isinstance(huggingface_hub.try_to_load_from_cache(repo, name), str)
    ]
    with _explained(repo):
        return sum(
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repo, name)).size or 0
            for name in missing
        )


def download(repo: str, names: Iterable[str], reporter: Reporter) -> list[Path]:
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            reporter.progress(f"Downloading {repo}", self.n, self.total or 0)

    with _explained(repo):
        return [Path(huggingface_hub.hf_hub_download(repo, name, tqdm_class=Progress)) for name in names]


def _choose_gguf(names: Iterable[str], quant: str | None) -> str | None:
    """`quant` may also be a file's name, which is the only way to choose a projector or a head."""
    files = _first_shards(names)
    models = [name for name in files if not _COMPANION.search(name)]
    if quant:
        named = [name for name in files if quant.lower() in (name.lower(), Path(name).name.lower())]
        matches = named or [name for name in models if _quant_of(name).upper() == quant.upper()]
    else:
        matches = [name for each in _PREFERRED for name in models if _quant_of(name) == each] or models
    return matches[0] if matches else None


def _first_shards(names: Iterable[str]) -> list[str]:
    firsts = {shard_names(name)[0] for name in names if name.lower().endswith(".gguf")}
    return sorted(firsts, key=lambda name: (len(name), name))


def _quant_of(name: str) -> str:
    shard = SHARD_NAME.fullmatch(name)
    found = _QUANT.findall((shard["stem"] if shard else name).upper())
    return str(found[-1]) if found else name


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        yield
    except errors.GatedRepoError:
        remedy = f"accept its terms at {constants.ENDPOINT}/{repo}, then run `hf auth login`"
        raise SpecdecError(f"{repo} is gated; {remedy}") from None
    except errors.RepositoryNotFoundError:
        raise SpecdecError(
            f"{repo} is neither a file nor a repo that you can see; check it, or run `hf auth login`"
        ) from None
    except Exception as error:  # the client's errors, its transport's and the disk's have no common base
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SpecdecError(
            f"cannot fetch {repo} ({cause}); check the network and the free space in {cache_folder()}"
        ) from None
