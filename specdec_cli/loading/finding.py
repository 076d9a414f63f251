"""Finding the files of a target and its draft, from what a user named or left out."""

import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from ..base.errors import SpecdecError
from ..base.reporting import Reporter
from ..base.wording import Option
from ..models.choice import choose_draft, forgive_drafts, is_worth_a_draft
from ..models.discovery import name_of
from ..models.file import ModelFile
from ..models.pairing import check_target, unfit_as_draft
from ..models.reference import DEFAULT_DRAFT, DEFAULT_TARGET, confirm_downloads, resolve
from .fitting import Setup
from .modelfile_notices import unused_parts

type Reference = str | os.PathLike[str]
NO_DRAFT = "none"


class Draft(NamedTuple):
    file: ModelFile
    chosen: bool = False  # Whether we chose it unasked. If so, its failure is only a notice.


def find_files(
    target: Reference | None, drafts: Sequence[Reference], reporter: Reporter, speculate: bool = True
) -> tuple[ModelFile, list[ModelFile]]:
    """The files that were named, downloaded if need be. If no target is named, it is the default pair."""
    for reference in (target, *drafts):
        if not isinstance(reference, str | os.PathLike | None):
            raise SpecdecError(f"a model is named by a path or a Hub repo, not by {reference!r:.40}")
    named = [str(draft) for draft in drafts if draft != NO_DRAFT]
    if target is None:
        target = DEFAULT_TARGET
        if speculate and not drafts:
            named = [DEFAULT_DRAFT]
        confirm_downloads([target, *named], reporter)
    target_file = resolve(str(target), reporter)
    check_target(target_file)
    for notice in unused_parts(target_file):
        reporter.notice(notice)
    return target_file, [resolve(draft, reporter) for draft in named]


def find_drafts(
    target: Reference | None,
    drafts: Sequence[Reference],
    reporter: Reporter,
    speculate: bool = True,
    remeasure: bool = False,
) -> tuple[ModelFile, list[Draft]]:
    """Like `find_files`, but choose a draft on this machine if none is named and the target has no head."""
    target_file, files = find_files(target, drafts, reporter, speculate)
    if remeasure:
        forgive_drafts(target_file)
    if files or drafts or not speculate or target_file.has_head:
        return target_file, [Draft(file) for file in files]
    if file := choose_draft(target_file):
        no_draft = Option("draft", NO_DRAFT)
        reporter.remark(reporter.worded(t"Drafting with {name_of(file.path)}; {no_draft} does without."))
        return target_file, [Draft(file, chosen=True)]
    if is_worth_a_draft(target_file):
        default_draft = Option("draft", DEFAULT_DRAFT)
        words = t"No draft model is on this machine. For more speed, fetch one with {default_draft}"
        reporter.remark(reporter.worded(words))
    return target_file, []


def find_pair(
    target: Reference | None,
    draft: Reference | None,
    reporter: Reporter,
    speculate: bool = True,
    remeasure: bool = False,
) -> tuple[ModelFile, Draft | None]:
    named = [] if draft is None else [draft]
    target_file, drafts = find_drafts(target, named, reporter, speculate, remeasure)
    return target_file, drafts[0] if drafts else None


def run_command(target: ModelFile, *options: str, setup: Setup | None = None) -> str:
    """For a user to copy, and put a prompt after."""
    rpc = ("--rpc", ",".join(setup.rpc)) if setup and setup.rpc and "--gpu-layers" not in options else ()
    cache = ("--cache-type", setup.cache_type) if setup and setup.cache_type != "f16" else ()
    return shlex.join(["specdec", "run", "--target", name_of(target), *options, *rpc, *cache])


def check_draft(draft: ModelFile, target: ModelFile) -> None:
    if problem := unfit_as_draft(draft, target):
        raise SpecdecError(
            f"{draft.modelfile.name or draft.path} cannot draft: {problem}",
            f"see `specdec models --for {target.modelfile.name or target.path}`",
        )
