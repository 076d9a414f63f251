"""Choosing a draft for a target from the models that are already on this machine."""

import os
from pathlib import Path

from ..base import storage
from ..base.errors import SpecdecError
from .discovery import LARGEST_SHARE, Place, examine, places, rank_drafts
from .file import ModelFile, read_model_file

_WORTH_A_HINT = 300_000_000  # bytes; no published model is small enough to draft for less


def choose_draft(target: ModelFile) -> ModelFile | None:
    """Return the best draft on this machine for a target, if there is one.

    The choice is stored, so that headers are read again only when a file has come, gone or changed.
    """
    candidates = [place for place in places(target.path.parent) if _may_draft(place.path, target)]
    if not candidates:
        return None
    identities = [_identity(place.path) for place in candidates]
    key = repr([storage.source_version("models"), _identity(target.path), *identities])
    chosen = storage.read_entry("drafts", key)
    if chosen is None:
        chosen = _best_path(candidates, target)
        storage.write_entry("drafts", key, chosen)
    if not chosen:
        return None
    try:
        return read_model_file(Path(os.fsdecode(chosen)))
    except SpecdecError, OSError:
        return None


def never_choose(draft: ModelFile) -> None:
    """Remember that llama.cpp could not run this file, so that it is not chosen again."""
    storage.write_entry("drafts", _failure_key(draft.path), b"failed")


def forgive_drafts(target: ModelFile) -> None:
    """Let every file that failed be chosen for this target again."""
    for place in places(target.path.parent):
        key = _failure_key(place.path)
        if storage.read_entry("drafts", key):
            storage.write_entry("drafts", key, b"")


def is_worth_a_draft(target: ModelFile) -> bool:
    return target.size >= _WORTH_A_HINT


def _may_draft(path: Path, target: ModelFile) -> bool:
    """Return whether a file is small enough and has not failed before, without reading it."""
    _, size, _ = _identity(path)
    return size <= LARGEST_SHARE * target.size and not storage.read_entry("drafts", _failure_key(path))


def _best_path(candidates: list[Place], target: ModelFile) -> bytes:
    """Return the path of the best usable candidate as it is stored, or no bytes if there is none."""
    for found in rank_drafts(examine(candidates), target):
        if not found.problem:
            return os.fsencode(found.path.absolute())
    return b""


def _failure_key(path: Path) -> str:
    return repr((_identity(path), storage.source_version("llama")))


def _identity(path: Path) -> tuple[str, int, int]:
    try:
        status = path.stat()
    except OSError:  # such as a link to nowhere
        return str(path), 0, 0
    return str(path.absolute()), status.st_size, status.st_mtime_ns
