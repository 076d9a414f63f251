"""Choosing a draft for a target from the models that are already on this machine."""

import contextlib
import os
from pathlib import Path

from ..base import storage
from ..base.errors import SpecdecError
from .discovery import LARGEST_SHARE, examine, places, rank_drafts
from .file import ModelFile, read_model_file

_WORTH_A_HINT = 300_000_000  # bytes; no published model is small enough to draft for less


def choose_draft(target: ModelFile) -> ModelFile | None:
    """The choice is stored, so that headers are read again only when a file has come, gone or changed."""
    small = [
        each for each in places(target.path.parent) if _identity(each.path)[1] <= LARGEST_SHARE * target.size
    ]
    small = [each for each in small if not storage.read_entry("drafts", _failure_key(each.path))]
    if not small:
        return None
    key = repr(
        [storage.source_version("models"), *map(_identity, (target.path, *(each.path for each in small)))]
    )
    if (stored := storage.read_entry("drafts", key)) is None:
        usable = (each for each in rank_drafts(examine(small), target) if not each.problem)
        stored = next((os.fsencode(each.path.absolute()) for each in usable), b"")
        storage.write_entry("drafts", key, stored)
    with contextlib.suppress(SpecdecError, OSError):
        return read_model_file(Path(os.fsdecode(stored))) if stored else None
    return None


def never_choose(draft: ModelFile) -> None:
    """For a file that llama.cpp could not run."""
    storage.write_entry("drafts", _failure_key(draft.path), b"failed")


def forgive_drafts(target: ModelFile) -> None:
    """Let every file that failed be chosen for this target again."""
    for place in places(target.path.parent):
        if storage.read_entry("drafts", key := _failure_key(place.path)):
            storage.write_entry("drafts", key, b"")


def is_worth_a_draft(target: ModelFile) -> bool:
    return target.size >= _WORTH_A_HINT


def _failure_key(path: Path) -> str:
    return repr((_identity(path), storage.source_version("llama")))


def _identity(path: Path) -> tuple[str, int, int]:
    try:
        status = path.stat()
    except OSError:  # such as a link to nowhere
        return str(path), 0, 0
    return str(path.absolute()), status.st_size, status.st_mtime_ns
