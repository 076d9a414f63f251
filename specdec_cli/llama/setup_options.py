"""The options for loading a model. `loading/fitting.py` applies them."""

from dataclasses import dataclass
from typing import Any, Literal

from ..base.limits import LARGEST_COUNT
from ..base.options import Options, option
from ..base.values import OfType, Range
lazy from .binding.rpc import checked_endpoints


class _Endpoints:
    kind = str

    def check(self, name: str, value: Any) -> tuple[str, ...]:
        return checked_endpoints(value)


@dataclass(frozen=True, kw_only=True)
class SetupOptions(Options):
    """An option that is None is chosen to fit the machine."""

    kernels: str = option(
        OfType(Literal["auto", "stock"], "auto or stock"),
        default="auto",
        help="Choose the code for the model's arithmetic: auto uses specdec's where it can, and stock uses "
        "only llama.cpp's. Default: {default}.",
    )
    ctx: int | None = option(
        Range(int, 2, 1 << 24),
        help="Limit the context, which holds the prompt and the answer, to this many tokens. "
        "Default: it grows as needed.",
        aliases=("-c", "--ctx-size"),
        means_default=(0,),
        modelfile="num_ctx",
        modelfile_lowest=1,
    )
    cache_type: str = option(
        OfType(Literal["f16", "q8_0"], "f16 or q8_0"),
        default="f16",
        help="Store what the model has read as f16, or as q8_0, which takes half the memory and is slightly "
        "less precise. Default: {default}.",
    )
    repack_cache: float = option(
        Range(float, 0, 1e6),
        default=8.0,
        help="Keep up to this many gigabytes of repacked weights in the cache folder, which makes short "
        "commands faster. Default: {default}.",
        metavar="GB",
    )
    threads: int | None = option(
        Range(int, 1, 256),
        help="Compute on this many threads. Default: one for each core that other programs leave free.",
        aliases=("-t",),
        means_default=(-1,),
        modelfile="num_thread",
        modelfile_lowest=1,
    )
    gpu_layers: int | None = option(
        Range(int, -1, LARGEST_COUNT),
        help="Put this many of the model's layers on the GPU. Default: all that fit.",
        aliases=("-ngl", "--n-gpu-layers"),
        modelfile="num_gpu",
        modelfile_lowest=0,
    )
    rpc: tuple[str, ...] = option(
        _Endpoints(),
        default=(),
        help="Run the model on other machines, through llama.cpp's RPC servers at these addresses.",
        metavar="HOST:PORT,…",
    )
