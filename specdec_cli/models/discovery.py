"""The GGUF files that other tools, and we, keep on this machine."""

import math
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
# Each of these counts as much against a draft as being that many times off the best size.
_OTHER_TOKENIZER = 12
_OTHER_TRAINING = 3  # It has a chat template and the target has none, or the reverse.


class Place(NamedTuple):
    """A file that may be a model, before it is read."""

    store: str
    name: str  # what a user can call it as a target or a draft
    path: Path
    manifest: ollama.Manifest | None = None

    def read(self) -> ModelFile:
        file = read_model_file(self.path)
        return replace(file, modelfile=self.manifest.read_modelfile()) if self.manifest else file


class Found(NamedTuple):
    """A place after its file has been examined."""

    store: str
    name: str
    path: Path
    file: ModelFile | None
    problem: str | None  # why it cannot be used


def places(*folders: Path) -> list[Place]:
    """List where there may be a model: in the known stores, and directly in these folders."""
    stored = _distinct(_stored())
    uses = Counter(place.name.lower() for place in stored)
    listed = []
    for place in stored:
        is_ambiguous = not place.manifest and uses[place.name.lower()] > 1
        listed.append(place._replace(name=str(place.path)) if is_ambiguous else place)
    for folder in folders:
        listed += [Place("the target's folder", str(path), path) for path in _first_shards(folder.glob("*"))]
    return _distinct(listed)


def places_named(name: str) -> list[Place]:
    """List the places with this name, in any letter case and with or without `.gguf` or `:latest`."""
    stored = _stored()
    typed = name.lower()
    for wanted in (typed, f"{typed}:latest", f"{typed}.gguf"):
        found = [place for place in stored if place.name.lower() == wanted]
        if not found:
            # A blob's own name stands for the weights alone, since several Modelfiles may share them.
            found = [place._replace(manifest=None) for place in stored if place.path.name.lower() == wanted]
        if found:
            return _distinct(found)
    return []


def ollama_places() -> list[Place]:
    """A name belongs to the first store that has it. In a later one, other weights go by their path."""
    named: dict[str, Place] = {}
    shadowed = []
    for folder in ollama_folders():
        for manifest in ollama.manifests(folder):
            blob = manifest.weights.blob
            place = Place(ollama.STORE, manifest.name, blob, manifest)
            first = named.setdefault(manifest.name.lower(), place)
            if first.path.name != blob.name:
                shadowed.append(Place(ollama.STORE, str(blob), blob))
    return [*named.values(), *shadowed]


def name_of(model: ModelFile | Path) -> str:
    """Return the shortest name that finds this model. A path cannot tell which Modelfile was meant."""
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
        examined = list(pool.map(_examine, candidates))
    return [_with_architecture_checked(found) for found in examined]


def rank_drafts(examined: list[Found], target: ModelFile) -> list[Found]:
    """Sort the other files so that the likeliest to help come first. Those that cannot get a problem."""
    others = [found for found in examined if found.path.resolve() != target.path.resolve()]
    judged = [found._replace(problem=_problem_as_draft(found, target)) for found in others]
    return sorted(judged, key=lambda found: _distance_from_best_draft(found, target))


def _problem_as_draft(found: Found, target: ModelFile) -> str | None:
    if found.problem or not found.file:
        return found.problem
    problem = unfit_as_draft(found.file, target)
    if problem:
        return problem
    if found.file.size > LARGEST_SHARE * target.size:
        return f"it is {found.file.size / target.size:.0%} of the target's size, too slow to help"
    return None


def _distance_from_best_draft(found: Found, target: ModelFile) -> float:
    """Return how many times off the best size a draft is, with penalties. A head beats every model."""
    draft = found.file
    if found.problem or not draft:
        return math.inf
    if draft.is_head_only:
        return 0.0
    ratio = draft.size * _BEST_SIZE_RATIO / target.size
    distance = max(ratio, 1 / ratio)
    if not same_tokenizer(draft, target):
        distance *= _OTHER_TOKENIZER
    if bool(draft.chat_template) != bool(target.chat_template):
        distance *= _OTHER_TRAINING
    return distance


def _with_architecture_checked(found: Found) -> Found:
    if found.problem or not found.file or is_known(found.file.architecture):
        return found
    return found._replace(problem=f"this llama.cpp lacks its architecture, {found.file.architecture}")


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
    """Keep one place for each file, except that each of Ollama's names is a model of its own."""
    seen = set()
    kept = []
    for place in candidates:
        if place.manifest or place.path.resolve() not in seen:
            kept.append(place)
        seen.add(place.path.resolve())
    return kept


def _stored() -> list[Place]:
    default_cache = platformdirs.user_cache_dir("llama.cpp", appauthor=False, opinion=False)
    llama_cpp = os.environ.get("LLAMA_CACHE") or default_cache
    folders = [
        (converted.STORE, storage.cache_root() / "models"),
        ("Hugging Face", hub.cache_folder()),
        ("llama.cpp", Path(llama_cpp)),
        *(("LM Studio", folder) for folder in lm_studio_folders()),
    ]
    stored = []
    for store, folder in folders:
        for path in _first_shards(files_under(folder)):
            hub_name = converted.reference_of(path) if store == converted.STORE else None
            stored.append(Place(store, hub_name or path.name, path))
    return stored + ollama_places()


def _first_shards(paths: Iterable[Path]) -> list[Path]:
    ggufs = [path for path in paths if path.suffix.lower() == ".gguf"]
    return sorted({path.with_name(shard_names(path.name)[0]) for path in ggufs})
