"""The GGUF files that other tools, and we, keep on this machine."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ..base import cores, storage
from ..base.errors import BadFile
from ..llama.architectures import is_known
from . import converted, hub
from .file import ModelFile, read_model_file, shard_names
from .pairing import same_tokenizer, unfit_as_draft

_BEST_SIZE_RATIO = 15  # target to draft: smaller drafts guess worse, and larger ones cost too much
LARGEST_SHARE = 0.5
_OTHER_TOKENIZER = (
    12  # each of these counts as much against a draft as being that many times off the best size
)
_OTHER_TRAINING = 3  # it has a chat template and the target none, or the reverse


class Place(NamedTuple):
    store: str
    name: str  # which `--target` takes
    path: Path


class Found(NamedTuple):
    store: str
    name: str
    path: Path
    file: ModelFile | None
    problem: str | None  # why it cannot be used


def places(*folders: Path) -> list[Place]:
    """Where there may be a model: in the known stores, and directly in these folders."""
    stored = _stored()
    uses = Counter(name for name, _ in {(each.name.lower(), each.path.resolve()) for each in stored})
    named = [each if uses[each.name.lower()] == 1 else each._replace(name=str(each.path)) for each in stored]
    beside = (path for folder in folders for path in _first_shards(folder.glob("*")))
    return _distinct([*named, *(Place("the target's folder", str(path), path) for path in beside)])


def places_named(name: str) -> list[Place]:
    """In any letter case, and with or without `.gguf` or Ollama's `:latest`."""
    stored, typed = _stored(), name.lower()
    for wanted in (typed, f"{typed}:latest", f"{typed}.gguf"):
        if found := [each for each in stored if wanted in (each.name.lower(), each.path.name.lower())]:
            return _distinct(found)
    return []


def name_of(path: Path) -> str:
    """The shortest way to name a file in a command."""
    names = [each.name for each in places() if each.path.resolve() == path.resolve()]
    return min([str(path), *names], key=len)


def examine(candidates: list[Place]) -> list[Found]:
    with ThreadPoolExecutor(cores.usable_cores()) as pool:
        found = list(pool.map(_examine, candidates))
    return [
        each._replace(problem=f"this llama.cpp lacks its architecture, {each.file.architecture}")
        if each.file and not each.problem and not is_known(each.file.architecture)
        else each
        for each in found
    ]


def rank_drafts(found: list[Found], target: ModelFile) -> list[Found]:
    """The other files, those likeliest to help first, and the rest with the reason why they would not."""

    def judged(each: Found) -> Found:
        problem = each.problem or (each.file and unfit_as_draft(each.file, target))
        if not problem and each.file and each.file.size > LARGEST_SHARE * target.size:
            problem = f"it is {each.file.size / target.size:.0%} of the target's size, too slow to help"
        return each._replace(problem=problem or None)

    def distance(each: Found) -> float:
        if each.problem or not each.file:
            return float("inf")
        ratio = each.file.size * _BEST_SIZE_RATIO / target.size
        chats = {"tokenizer.chat_template" in file.header.metadata for file in (each.file, target)}
        unlike = (1 if same_tokenizer(each.file, target) else _OTHER_TOKENIZER) * _OTHER_TRAINING ** (
            len(chats) - 1
        )
        return 0.0 if each.file.is_head_only else float(max(ratio, 1 / ratio) * unlike)

    others = [each for each in found if each.path.resolve() != target.path.resolve()]
    return sorted(map(judged, others), key=distance)


def _examine(place: Place) -> Found:
    store, name, path = place
    try:
        file = read_model_file(path)
    except BadFile as error:
        return Found(store, name, path, None, f"it {error.problem}")
    except OSError as error:
        return Found(store, name, path, None, f"it cannot be read: {error.strerror}")
    kind = file.other_kind()
    return Found(store, name, path, file, kind and f"it is {kind}")


def _distinct(candidates: list[Place]) -> list[Place]:
    first: dict[Path, Place] = {}
    for each in candidates:
        first.setdefault(each.path.resolve(), each)
    return list(first.values())


def _stored() -> list[Place]:
    home, setting = Path.home(), os.environ.get
    llama_cpp = setting("LLAMA_CACHE") or platformdirs.user_cache_dir("llama.cpp", False, opinion=False)
    folders = [
        (converted.STORE, storage.cache_root() / "models"),
        ("Hugging Face", hub.cache_folder()),
        ("llama.cpp", Path(llama_cpp)),
        ("LM Studio", home / ".lmstudio/models"),
        ("LM Studio", home / ".cache/lm-studio/models"),
    ]
    files = [
        Place(store, (store == converted.STORE and converted.reference_of(path)) or path.name, path)
        for store, folder in folders
        for path in _first_shards(_files_under(folder))
    ]
    ollamas = (
        Path(setting("OLLAMA_MODELS") or home / ".ollama/models"),
        Path("/usr/share/ollama/.ollama/models"),
    )
    return files + [each for folder in ollamas for each in _ollama_models(folder)]


def _first_shards(paths: Iterable[Path]) -> list[Path]:
    return sorted(
        {path.with_name(shard_names(path.name)[0]) for path in paths if path.suffix.lower() == ".gguf"}
    )


def _files_under(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        # Hugging Face's blobs have no names, and its data sets can have very many files.
        folders[:] = sorted(
            each for each in folders if not each.startswith(("blobs", "datasets--", ".locks"))
        )
        yield from (Path(root, name) for name in sorted(names))


def _ollama_models(folder: Path) -> Iterator[Place]:
    """Blobs are named by their hash. A manifest's path gives the name that `ollama list` prints."""
    for manifest in _files_under(folder / "manifests"):
        # Not every file there is a manifest.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            for layer in json.loads(manifest.read_bytes())["layers"]:
                if layer["mediaType"] == "application/vnd.ollama.image.model":
                    blob = folder / "blobs" / layer["digest"].replace(":", "-")
                    model = manifest.parent.relative_to(folder / "manifests").as_posix()
                    model = re.sub(r"^([^/]+/library/|registry\.ollama\.ai/)", "", model)
                    yield Place("Ollama", f"{model}:{manifest.name}", blob)
