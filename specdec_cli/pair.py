"""Finding a target and its draft, and loading each with its profile."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from . import machine
from .errors import SpecdecError
from .fitting import Setup, context_limit, draft_within_memory, fitting_gpu_layers
from .llama.cache import Sizing
from .llama.model import Model, Placement
from .llama.profile import HEAD, KERNELS, Profile, load_profile
from .models.file import ModelFile
from .models.pairing import unfit_as_draft, unfit_as_target
from .models.reference import DEFAULT_DRAFT, DEFAULT_TARGET, confirm_downloads, resolve
from .reporting import Reporter


@dataclass
class Loaded:
    file: ModelFile
    model: Model
    profile: Profile
    limit: int  # tokens of context
    head: Model | None = None  # the weights of its multi-token head, which may be `model` itself

    def sizing(self) -> Sizing:
        return Sizing(self.limit, portable="rope_factors_long.weight" not in self.file.tensor_bytes)


def find_files(
    target: str | None, drafts: list[str], reporter: Reporter, speculate: bool = True
) -> tuple[ModelFile, list[ModelFile]]:
    """With no target, the default pair."""
    if target is None:
        target, drafts = DEFAULT_TARGET, drafts or [DEFAULT_DRAFT] * speculate
        confirm_downloads([target, *drafts], reporter)
    target_file = resolve(target, reporter)
    if problem := unfit_as_target(target_file):
        raise SpecdecError(f"{target_file.path} cannot be the target: {problem}")
    return target_file, [resolve(draft, reporter) for draft in drafts]


def check_draft(draft: ModelFile, target: ModelFile) -> None:
    if problem := unfit_as_draft(draft, target):
        raise SpecdecError(f"{draft.path} cannot draft: {problem}; see `specdec models --for {target.path}`")


@contextlib.contextmanager
def load_pair(
    target: ModelFile, draft: ModelFile | None, setup: Setup, reporter: Reporter, speculate: bool = True
) -> Iterator[tuple[Loaded, Loaded | None]]:
    if draft:
        check_draft(draft, target)
    draft = draft_within_memory(target, draft if speculate else None, setup, reporter)
    head = target if speculate and target.has_head and not draft else None
    if draft and draft.is_head_only:
        head, draft = draft, None
    with contextlib.ExitStack() as stack:
        loaded = stack.enter_context(load(target, setup, reporter, head))
        if reason := loaded.profile.failed.get(KERNELS):
            reporter.notice(f"Running on llama.cpp's kernels instead of ours: {reason}.")
        if reason := loaded.profile.failed.get(HEAD):
            reporter.notice(f"The multi-token head is not used: {reason}.")
        if draft and _profiled(draft, setup, reporter)[0].is_too_slow_for(loaded.profile):
            reporter.notice(
                "The draft did not help when measured, being about as slow as the target; it is left out."
            )
            draft = None
        drafter = load_draft(draft, loaded, replace(setup, remeasure=False), reporter) if draft else None
        yield loaded, stack.enter_context(drafter) if drafter else None


def load_draft(
    draft: ModelFile, target: Loaded, setup: Setup, reporter: Reporter
) -> contextlib.AbstractContextManager[Loaded]:
    return load(draft, replace(setup, ctx=min(target.limit, draft.trained_context)), reporter)


@contextlib.contextmanager
def load(
    file: ModelFile, setup: Setup, reporter: Reporter, head: ModelFile | None = None
) -> Iterator[Loaded]:
    profile, placement = _profiled(file, setup, reporter, head)
    head = head if profile.head_seconds else None
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(_weights(file, placement, head is file, reporter))
        head_model = model if head else None
        if head and head is not file:
            head_model = stack.enter_context(_weights(head, placement, True, reporter))
        yield Loaded(file, model, profile, context_limit(file, setup), head_model)


def _profiled(
    file: ModelFile, setup: Setup, reporter: Reporter, head: ModelFile | None = None
) -> tuple[Profile, Placement]:
    threads, gpu_layers = setup.threads or machine.usable_cores(), fitting_gpu_layers(file, setup)
    head_shards, use_kernels = head.shards if head else [], setup.kernels == "auto"
    while True:
        try:
            profile = load_profile(
                file.shards, head_shards, threads, gpu_layers, use_kernels, reporter.progress, setup.remeasure
            )
            return profile, Placement(threads, gpu_layers, profile.kernels)
        except SpecdecError as error:
            if not gpu_layers or setup.gpu_layers is not None or "alloc" not in str(error):
                raise
            gpu_layers = gpu_layers * 3 // 4
            reporter.notice(f"The GPU is short of memory; trying {gpu_layers} layers on it.")


def _weights(
    file: ModelFile, placement: Placement, head: bool, reporter: Reporter
) -> contextlib.closing[Model]:
    activity = f"Loading {file.path.name}"
    reporter.progress(activity)
    return contextlib.closing(
        Model(file.shards, placement, head, lambda done: reporter.progress(activity, done, 1))
    )
