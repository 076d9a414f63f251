"""What `--target` and `--draft` name: a path, or `owner/repo[:QUANT]` on the Hugging Face Hub."""

import re
from pathlib import Path

from ..base.errors import SpecdecError
from ..base.machine import readable_size
from ..base.reporting import Reporter
from . import converted, hub
from .file import ModelFile, read_model_file, typed_path

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"

_ON_HUB = re.compile(
    r"(?:hf\.co/)?(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<quant>[\w./-]+))?", re.ASCII
)


def resolve(reference: str, reporter: Reporter) -> ModelFile:
    path, remote = typed_path(reference), _parse(reference)
    if not remote:
        return read_model_file(path)
    return read_model_file(_cached(*remote) or _fetch(*remote, reporter))


def confirm_downloads(references: list[str], reporter: Reporter) -> None:
    """Ask before fetching models that the user did not name."""
    missing = [remote for remote in map(_parse, references) if remote and not _cached(*remote)]
    sizes = {repo: hub.download_size(repo, hub.choose_files(repo, quant)) for repo, quant in missing}
    if listed := " and ".join(f"{repo} ({readable_size(size)})" for repo, size in sizes.items() if size):
        reporter.notice(f"With no --target, specdec downloads {listed} from Hugging Face, once.")
        if not reporter.confirm("Download?"):
            raise SpecdecError("nothing was downloaded; name a model of your own with --target")


def _parse(reference: str) -> tuple[str, str | None] | None:
    remote = _ON_HUB.fullmatch(reference)
    # A mistyped path must not be sent to the Hub as the name of a repo.
    if not remote or remote["repo"].lower().endswith(".gguf") or Path(reference).exists():
        return None
    if Path(remote["owner"]).is_dir() and not remote["quant"]:
        return None
    return remote["repo"], remote["quant"]


def _cached(repo: str, quant: str | None) -> Path | None:
    return hub.cached_gguf(repo, quant) or converted.find(repo, quant)


def _fetch(repo: str, quant: str | None, reporter: Reporter) -> Path:
    names = hub.choose_files(repo, quant)
    if names[0].lower().endswith(".gguf"):
        return hub.download(repo, names, reporter)[0]
    return converted.create(repo, quant, names, reporter)
