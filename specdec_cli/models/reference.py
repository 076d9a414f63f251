"""A reference names a target or a draft: by its path, by its name on this machine, or by its Hub repo."""

import difflib
import re
from pathlib import Path
from urllib.parse import unquote

from ..base.errors import SpecdecError
from ..base.machine import readable_size
from ..base.reporting import Reporter
from ..base.wording import Option
from . import converted, hub
from .discovery import Place, ollama_places, places, places_named
from .file import ModelFile, read_model_file, typed_path
from .hub import Remote

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"

_ON_HUB = re.compile(
    r"""(?P<site> (https?://)? (www\.)? (hf|huggingface)\.co/ | hf:// )?
    (?P<repo> (?P<owner> \w[\w.-]* ) / \w[\w.-]* )
    ( : (?P<quant> [\w./-]+ )
    | (?(site) ( /(blob|resolve|tree)/ (?P<revision> [^/?\#]+ ) )? ( / (?P<file> [^?\#]* ) )? ([?\#].*)? ) )
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)


def resolve(reference: str, reporter: Reporter) -> ModelFile:
    """Return the model that a reference names, and download it first if it is not on this machine."""
    local = find_locally(reference)
    if isinstance(local, Path):
        return read_model_file(local)
    if local:
        return local.read()
    remote = _parse(reference)
    if remote:
        return read_model_file(_fetch(remote, reporter))
    if "/" in reference or reference.lower().endswith(".gguf"):
        return read_model_file(typed_path(reference))  # to say what is wrong with the path
    similar = difflib.get_close_matches(reference.lower(), [place.name for place in places()], n=1)
    remedy = f"did you mean {similar[0]}?" if similar else "`specdec models` lists those that are"
    raise SpecdecError(f"{reference} does not exist as a file, and is no model on this machine", remedy)


def find_locally(reference: str) -> Path | Place | None:
    """Find a model that is already on this machine. This makes no network call."""
    path = typed_path(reference)
    remote = _parse(reference)
    # A Modelfile is often kept in a folder that has the model's name.
    if path.exists() and not (path.is_dir() and places_named(reference)):
        return path
    if remote:  # Ollama's name for a model from the Hub is also a Hub name.
        for place in ollama_places():
            if place.name.lower() == reference.lower():
                return place
        cached = hub.cached_gguf(remote) or converted.find(remote)
        if cached:
            return cached
    named = places_named(reference)
    if remote:
        # An intact converted model was found above. One that is only found by name must be made again.
        named = [place for place in named if place.store != converted.STORE]
    if len(named) > 1:
        paths = " and ".join(str(place.path) for place in named[:2])
        raise SpecdecError(f"{reference} names several files, such as {paths}", "give the path")
    return named[0] if named else None


def confirm_downloads(references: list[str], reporter: Reporter) -> None:
    """Ask before fetching models that the user did not name."""
    downloads: dict[str, int] = {}
    for reference in references:
        remote = _parse(reference)
        if remote and not find_locally(reference):
            downloads[remote.repo] = hub.download_size(remote, hub.choose_files(remote))
    listed = " and ".join(f"{repo} ({readable_size(size)})" for repo, size in downloads.items() if size)
    if listed:
        reporter.notice(f"With no target named, specdec downloads {listed} from Hugging Face, once.")
        if not reporter.confirm("Download?"):
            raise SpecdecError("nothing was downloaded", t"name a model of your own with {Option('target')}")


def _parse(reference: str) -> Remote | None:
    found = _ON_HUB.fullmatch(reference)
    # A mistyped path must not be sent to the Hub as the name of a repo.
    if not found or (found["repo"].lower().endswith(".gguf") and not found["site"]):
        return None
    if Path(found["owner"]).is_dir() and not (found["quant"] or found["site"]):
        return None
    wanted = found["quant"] or unquote(found["file"] or "")
    revision = unquote(found["revision"] or "main")
    return Remote(
        found["repo"],
        None if wanted in ("", "latest") else wanted,
        None if revision.lower() == "main" else revision,
    )


def _fetch(remote: Remote, reporter: Reporter) -> Path:
    remote = hub.spelt_as_cached(remote)
    names = hub.choose_files(remote)
    if names[0].lower().endswith(".gguf"):
        return hub.download(remote, names, reporter)[0]
    return converted.create(remote, names, reporter)
