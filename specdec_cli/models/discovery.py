"""The GGUF files that other tools, and we, keep on this machine."""

import contextlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ..base import machine, storage
from ..base.errors import BadFile
from . import hub
from .file import ModelFile, read_model_file, shard_names
from .pairing import unfit_as_draft

_BEST_SIZE_RATIO = 15  # target to draft: smaller drafts guess worse, and larger ones cost too much
_LARGEST_SHARE = 0.5


class Found(NamedTuple):
    store: str
    name: str
    path: Path
    file: ModelFile | None
    problem: str | None  # why it cannot be used


def find_models() -> list[Found]:
    places = {path.resolve(): (store, name, path) for store, name, path in _candidates()}
    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        return list(pool.map(lambda place: _examine(*place), places.values()))


def rank_drafts(found: list[Found], target: ModelFile) -> list[Found]:
    """The other files, those likeliest to help first, and the rest with the reason why they would not."""

    def judged(each: Found) -> Found:
        problem = each.problem or (each.file and unfit_as_draft(each.file, target))
        if not problem and each.file and each.file.size > _LARGEST_SHARE * target.size:
            problem = f"it is {each.file.size / target.size:.0%} of the target's size, too slow to help"
        return each._replace(problem=problem or None)

    def distance(each: Found) -> float:
        if each.problem or not each.file:
            return float("inf")
        ratio = each.file.size * _BEST_SIZE_RATIO / target.size
        return 0.0 if each.file.is_head_only else max(ratio, 1 / ratio)

    others = [each for each in found if each.path.resolve() != target.path.resolve()]
    return sorted(map(judged, others), key=distance)


def _examine(store: str, name: str, path: Path) -> Found:
    try:
        file = read_model_file(path)
    except BadFile as error:
        return Found(store, name, path, None, f"it {error.problem}")
    except OSError as error:
        return Found(store, name, path, None, f"it cannot be read: {error.strerror}")
    kind = file.other_kind()
    return Found(store, name, path, file, kind and f"it is {kind}")


def _candidates() -> Iterator[tuple[str, str, Path]]:
    home, setting = Path.home(), os.environ.get
    llama_cpp = setting("LLAMA_CACHE") or platformdirs.user_cache_dir("llama.cpp", False, opinion=False)
    folders = [
        ("specdec", storage.cache_root() / "models"),
        ("Hugging Face", hub.cache_folder()),
        ("llama.cpp", Path(llama_cpp)),
        ("LM Studio", home / ".lmstudio/models"),
        ("LM Studio", home / ".cache/lm-studio/models"),
    ]
    for store, folder in folders:
        paths = {path.with_name(shard_names(path.name)[0]) for path in _files_under(folder)}
        yield from ((store, path.name, path) for path in sorted(paths) if path.suffix.lower() == ".gguf")
    yield from _ollama_models(Path(setting("OLLAMA_MODELS") or home / ".ollama/models"))
    yield from _ollama_models(Path("/usr/share/ollama/.ollama/models"))


def _files_under(folder: Path) -> list[Path]:
    return sorted(Path(root, name) for root, _, names in os.walk(folder) for name in names)


def _ollama_models(folder: Path) -> Iterator[tuple[str, str, Path]]:
    """Blobs are named by their hash; a manifest's path gives the model's name."""
    for manifest in _files_under(folder / "manifests"):
        # Not every file there is a manifest.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            for layer in json.loads(manifest.read_bytes())["layers"]:
                if layer["mediaType"] == "application/vnd.ollama.image.model":
                    blob = folder / "blobs" / layer["digest"].replace(":", "-")
                    yield "Ollama", f"{manifest.parent.name}:{manifest.name}", blob
