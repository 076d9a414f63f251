"""Fitting models to the machine: memory, context, and layers on a GPU."""

from dataclasses import dataclass

from ..base import machine
from ..base.errors import SpecdecError
from ..base.limits import check_numbers
from ..base.machine import readable_size
from ..base.reporting import Reporter
from ..llama.devices import gpus
from ..models.file import ModelFile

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
        check_numbers(self)


def memory_needed(file: ModelFile, setup: Setup) -> int:
    """Weights and cache."""
    return file.size + _cache_bytes(file, setup)


def fitting_gpu_layers(file: ModelFile, setup: Setup) -> int:
    """As many as fit, the output counting as one more."""
    devices, layers = gpus(), file.layers + 1
    if not devices:
        return 0
    if setup.gpu_layers is not None:
        return layers if setup.gpu_layers < 0 else min(setup.gpu_layers, layers)
    free = sum(device.free_bytes for device in devices) - _GPU_RESERVE
    return max(0, min(layers, layers * free // memory_needed(file, setup)))


def affordable_tokens(file: ModelFile, setup: Setup) -> int:
    """How long a cache the free memory holds."""
    return (_free_memory(setup) - WORKING_BYTES) // max(file.cache_bytes_per_token, 1)


def _cache_bytes(file: ModelFile, setup: Setup) -> int:
    return file.cache_bytes_per_token * min(setup.ctx or _USUAL_TOKENS, _USUAL_TOKENS, file.trained_context)


def _free_memory(setup: Setup) -> int:
    on_gpus = sum(device.free_bytes for device in gpus()) if setup.gpu_layers != 0 else 0
    return machine.available_memory() + on_gpus


def draft_within_memory(
    target: ModelFile, draft: ModelFile | None, setup: Setup, reporter: Reporter
) -> ModelFile | None:
    """Return the draft if there is room for it. Weights are mapped and can be paged; caches cannot."""
    free = _free_memory(setup)
    cache = target.cache_bytes_per_token * setup.ctx if setup.ctx else _cache_bytes(target, setup)
    fixed = WORKING_BYTES + cache
    if fixed > free:
        figures = f"{readable_size(fixed)} of memory besides its weights, and {readable_size(free)} is free"
        raise SpecdecError(f"{target.path.name} needs {figures}; lower --ctx or choose a smaller model")
    if setup.ctx and setup.ctx > target.trained_context:
        if "position_embd.weight" in target.tensor_bytes:  # llama.cpp would abort past its last row
            raise SpecdecError(
                f"{target.path.name} has learned {target.trained_context:,} positions, "
                f"so its context cannot be {setup.ctx:,}; lower --ctx"
            )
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
