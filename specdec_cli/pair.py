"""Loading a target and its draft: what fits in memory, where it runs, and on which kernels."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from . import machine
from .errors import SpecdecError
from .limits import LIMITS
from .llama.cache import Sizing
from .llama.devices import gpus
from .llama.model import Model, Placement
from .llama.profile import HEAD, KERNELS, Profile, load_profile
from .machine import readable_size
from .models.file import ModelFile
from .models.pairing import unfit_as_draft, unfit_as_target
from .models.reference import DEFAULT_DRAFT, DEFAULT_TARGET, confirm_downloads, resolve
from .reporting import Reporter

WORKING_BYTES = 300_000_000  # Python, llama.cpp and their buffers
_GPU_RESERVE = 1 << 30
_USUAL_TOKENS = 1280  # the cache of a short exchange


@dataclass(frozen=True)
class Setup:
    """None means: fit the machine."""

    kernels: str = "auto"
    ctx: int | None = None
    threads: int | None = None
    gpu_layers: int | None = None
    remeasure: bool = False

    def __post_init__(self) -> None:
        if self.kernels not in ("auto", "stock"):
            raise SpecdecError(f"kernels must be auto or stock, not {self.kernels}")
        for name in ("ctx", "threads", "gpu_layers"):
            LIMITS[name].check(name, getattr(self, name))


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
    target: str | None, drafts: list[str], reporter: Reporter
) -> tuple[ModelFile, list[ModelFile]]:
    """With no target, the default pair."""
    if target is None:
        target, drafts = DEFAULT_TARGET, drafts or [DEFAULT_DRAFT]
        confirm_downloads([target, *drafts], reporter)
    target_file = resolve(target, reporter)
    if problem := unfit_as_target(target_file):
        raise SpecdecError(f"{target_file.path} cannot be the target: {problem}")
    return target_file, [resolve(draft, reporter) for draft in drafts]


def check_draft(draft: ModelFile, target: ModelFile) -> None:
    if problem := unfit_as_draft(draft, target):
        raise SpecdecError(f"{draft.path} cannot draft: {problem}; see `specdec models --for {target.path}`")


def memory_needed(file: ModelFile, setup: Setup) -> int:
    """Weights and cache."""
    return file.size + _cache_bytes(file, setup)


@contextlib.contextmanager
def load_pair(
    target: ModelFile, draft: ModelFile | None, setup: Setup, reporter: Reporter, speculate: bool = True
) -> Iterator[tuple[Loaded, Loaded | None]]:
    if draft:
        check_draft(draft, target)
    draft = _within_memory(target, draft if speculate else None, setup, reporter)
    head = draft if draft and draft.is_head_only else target if target.has_head and not draft else None
    with contextlib.ExitStack() as stack:
        loaded = stack.enter_context(load(target, setup, reporter, head))
        if reason := loaded.profile.failed.get(KERNELS):
            reporter.notice(f"Running on llama.cpp's kernels instead of ours: {reason}.")
        if reason := loaded.profile.failed.get(HEAD):
            reporter.notice(f"The multi-token head is not used: {reason}.")
        yield (
            loaded,
            stack.enter_context(load_draft(draft, loaded, setup, reporter)) if draft and not head else None,
        )


def load_draft(
    draft: ModelFile, target: Loaded, setup: Setup, reporter: Reporter
) -> contextlib.AbstractContextManager[Loaded]:
    return load(draft, replace(setup, ctx=min(target.limit, draft.trained_context)), reporter)


@contextlib.contextmanager
def load(
    file: ModelFile, setup: Setup, reporter: Reporter, head: ModelFile | None = None
) -> Iterator[Loaded]:
    threads, gpu_layers = setup.threads or machine.usable_cores(), _gpu_layers(file, setup)
    with contextlib.ExitStack() as stack:
        while True:
            try:
                profile = load_profile(
                    file.shards,
                    head.shards if head else [],
                    threads,
                    gpu_layers,
                    setup.kernels == "auto",
                    reporter.progress,
                    setup.remeasure,
                )
                placement = Placement(threads, gpu_layers, profile.kernels)
                head = head if profile.head_seconds else None
                model = stack.enter_context(_weights(file, placement, head is file, reporter))
                break
            except SpecdecError as error:
                if not gpu_layers or setup.gpu_layers is not None or "alloc" not in str(error):
                    raise
                gpu_layers = gpu_layers * 3 // 4
                reporter.notice(f"The GPU is short of memory; trying {gpu_layers} layers on it.")
        head_model = model if head else None
        if head and head is not file:
            head_model = stack.enter_context(_weights(head, placement, True, reporter))
        yield Loaded(file, model, profile, _context_limit(file, setup), head_model)


def _weights(
    file: ModelFile, placement: Placement, head: bool, reporter: Reporter
) -> contextlib.closing[Model]:
    activity = f"Loading {file.path.name}"
    reporter.progress(activity)
    return contextlib.closing(
        Model(file.shards, placement, head, lambda done: reporter.progress(activity, done, 1))
    )


def _gpu_layers(file: ModelFile, setup: Setup) -> int:
    """As many as fit, the output counting as one more."""
    devices, layers = gpus(), file.layers + 1
    if not devices:
        return 0
    if setup.gpu_layers is not None:
        return layers if setup.gpu_layers < 0 else min(setup.gpu_layers, layers)
    free = sum(device.free_bytes for device in devices) - _GPU_RESERVE
    return max(0, min(layers, layers * free // memory_needed(file, setup)))


def _context_limit(file: ModelFile, setup: Setup) -> int:
    affordable = (_free_memory(setup) - WORKING_BYTES) // max(file.cache_bytes_per_token, 1)
    return setup.ctx or max(min(file.trained_context, affordable), 2)


def _cache_bytes(file: ModelFile, setup: Setup) -> int:
    return file.cache_bytes_per_token * min(setup.ctx or _USUAL_TOKENS, _USUAL_TOKENS, file.trained_context)


def _free_memory(setup: Setup) -> int:
    on_gpus = sum(device.free_bytes for device in gpus()) if setup.gpu_layers != 0 else 0
    return machine.available_memory() + on_gpus


def _within_memory(
    target: ModelFile, draft: ModelFile | None, setup: Setup, reporter: Reporter
) -> ModelFile | None:
    """Return the draft if there is room for it. Weights are mapped and can be paged; caches cannot."""
    free = _free_memory(setup)
    fixed = WORKING_BYTES + (
        target.cache_bytes_per_token * setup.ctx if setup.ctx else _cache_bytes(target, setup)
    )
    if fixed > free:
        figures = f"{readable_size(fixed)} of memory besides its weights, and {readable_size(free)} is free"
        raise SpecdecError(f"{target.path.name} needs {figures}; lower --ctx or choose a smaller model")
    if setup.ctx and setup.ctx > target.trained_context:
        reporter.notice(
            f"The model was trained on {target.trained_context:,} tokens; past those its text may degrade."
        )
    needed = fixed + target.size
    if draft and (both := needed + memory_needed(draft, setup)) > free:
        reporter.notice(
            f"Dropping the draft: the pair needs {readable_size(both)}, and {readable_size(free)} is free."
        )
        draft = None
    if needed > free:
        figures = f"needs {readable_size(needed)}, and {readable_size(free)} is free"
        reporter.notice(
            f"The target {figures}; its weights will be read from disk again and again, which is slow."
        )
    return draft
