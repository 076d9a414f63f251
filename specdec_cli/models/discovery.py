"""The GGUF files that other tools, and we, keep on this machine."""

import os
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ..base import cores, storage
from ..base.errors import BadFile, SpecdecError
from ..llama.binding.architectures import is_known
from . import converted, hub, ollama
from .file import ModelFile, read_model_file, shard_names
from .folders import files_under, lm_studio_folders, ollama_folders
from .pairing import adapter_problem, same_tokenizer, unfit_as_draft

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
    manifest: ollama.Manifest | None = None

    def read(self) -> ModelFile:
        file = read_model_file(self.path)
        return replace(file, modelfile=self.manifest.read_modelfile()) if self.manifest else file


class Found(NamedTuple):
    store: str
    name: str
    path: Path
    file: ModelFile | None
    problem: str | None  # why it cannot be used


def places(*folders: Path) -> list[Place]:
    """Where there may be a model: in the known stores, and directly in these folders."""
    stored = _distinct(_stored())
    uses = Counter(place.name.lower() for place in stored)
    named = [
        place if place.manifest or uses[place.name.lower()] == 1 else place._replace(name=str(place.path))
        for place in stored
    ]
    beside = (path for folder in folders for path in _first_shards(folder.glob("*")))
    return _distinct([*named, *(Place("the target's folder", str(path), path) for path in beside)])


def places_named(name: str) -> list[Place]:
    """In any letter case, and with or without `.gguf` or Ollama's `:latest`."""
    stored = _stored()
    typed = name.lower()
    for wanted in (typed, f"{typed}:latest", f"{typed}.gguf"):
        if found := [place for place in stored if place.name.lower() == wanted]:
            return _distinct(found)
        # A blob's own name stands for the weights alone, since several Modelfiles may share them.
        if found := [place._replace(manifest=None) for place in stored if place.path.name.lower() == wanted]:
            return _distinct(found)
    return []


def ollama_places() -> list[Place]:
    """A name belongs to the first store that has it. In a later one, other weights go by their path."""
    named: dict[str, Place] = {}
    shadowed = []
    for folder in ollama_folders():
        for manifest in ollama.manifests(folder):
            blob = manifest.weights.blob
            first = named.setdefault(
                manifest.name.lower(), Place(ollama.STORE, manifest.name, blob, manifest)
            )
            if first.path.name != blob.name:
                shadowed.append(Place(ollama.STORE, str(blob), blob))
    return [*named.values(), *shadowed]


def name_of(model: ModelFile | Path) -> str:
    """The shortest way to name a model in a command. A path cannot tell which Modelfile was meant."""
    if isinstance(model, Path):
        path = model
        candidates = places()
    elif model.modelfile.name:
        return model.modelfile.name
    else:
        path = model.path
        candidates = [place for place in places() if not place.manifest]
    names = [place.name for place in candidates if place.path.resolve() == path.resolve()]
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
        chats = {bool(file.chat_template) for file in (each.file, target)}
        unlike = (1 if same_tokenizer(each.file, target) else _OTHER_TOKENIZER) * _OTHER_TRAINING ** (
            len(chats) - 1
        )
        return 0.0 if each.file.is_head_only else float(max(ratio, 1 / ratio) * unlike)

    others = [each for each in found if each.path.resolve() != target.path.resolve()]
    return sorted(map(judged, others), key=distance)


def _examine(place: Place) -> Found:
    file = None
    try:
        file = place.read()
        kind = file.other_kind()
        problem = f"it is {kind}" if kind else file.layout_problem() or adapter_problem(file)
    except BadFile as error:
        problem = f"it {error.problem}"
    except SpecdecError as error:
        problem = str(error)
    except OSError as error:
        problem = f"it cannot be read: {error.strerror}"
    return Found(place.store, place.name, place.path, file, problem)


def _distinct(candidates: list[Place]) -> list[Place]:
    """One place for each file, except that each of Ollama's names is a model of its own."""
    seen = set()
    kept = []
    for place in candidates:
        if place.manifest or place.path.resolve() not in seen:
            kept.append(place)
        seen.add(place.path.resolve())
    return kept


def _stored() -> list[Place]:
    llama_cpp = os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir(
        "llama.cpp", False, opinion=False
    )
    folders = [
        (converted.STORE, storage.cache_root() / "models"),
        ("Hugging Face", hub.cache_folder()),
        ("llama.cpp", Path(llama_cpp)),
        *(("LM Studio", folder) for folder in lm_studio_folders()),
    ]
    files = [
        Place(store, (store == converted.STORE and converted.reference_of(path)) or path.name, path)
        for store, folder in folders
        for path in _first_shards(files_under(folder))
    ]
    return files + ollama_places()


def _first_shards(paths: Iterable[Path]) -> list[Path]:
    return sorted(
        {path.with_name(shard_names(path.name)[0]) for path in paths if path.suffix.lower() == ".gguf"}
    )
