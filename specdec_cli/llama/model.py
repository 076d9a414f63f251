"""A model's weights, loaded for our kernels or for llama.cpp's."""

import contextlib
import copy
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..base.errors import SpecdecError
from ..base.signals import call_held
from ..kernels.schedule import DEFAULT_SCHEDULE, Schedule
from .library import api, log, native_call
from .tokenizer import Tokenizer

STOCK = "stock"


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs."""

    threads: int
    gpu_layers: int = 0
    kernels: str = STOCK  # or the name of an instruction set
    yields_cores: bool = False  # `threads` is then the most, and fewer run while other programs are busy
    schedule: Schedule = DEFAULT_SCHEDULE
    flash_attention: bool = True  # where the back end has it


class Model:
    def __init__(
        self,
        shards: Sequence[Path],
        placement: Placement,
        with_head: bool = False,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        self.placement = placement
        options = api.llama_model_default_params()
        options.n_gpu_layers, options.load_mtp = placement.gpu_layers, with_head
        options.use_extra_bufts = placement.kernels == STOCK  # ours read the file as it is, not repacked
        no_devices = (ctypes.c_void_p * 1)()
        if not placement.gpu_layers:  # or a GPU would still take wide products, custom ops among them
            options.devices = ctypes.addressof(no_devices)
        self.handle = _load(shards, options, progress)
        if api.llama_model_has_encoder(self.handle) or api.llama_model_is_diffusion(self.handle):
            raise SpecdecError(f"{shards[0]} is an encoder or diffusion model; choose an autoregressive one")
        self.tokenizer = Tokenizer(api.llama_model_get_vocab(self.handle))
        self.recurrent = bool(
            api.llama_model_is_recurrent(self.handle) or api.llama_model_is_hybrid(self.handle)
        )
        self.window: int = api.llama_model_n_swa(self.handle)
        self.hidden_size: int = api.llama_model_n_embd_out(self.handle)

    def placed(self, **changes: Any) -> "Model":
        """The same weights, which stay this model's to close, with changes to how they run."""
        view = copy.copy(self)
        view.placement = replace(self.placement, **changes)
        return view

    def close(self) -> None:
        """Close the model's contexts first."""
        with native_call():
            if self.handle:
                api.llama_model_free(self.handle)
                self.handle = None


@contextlib.contextmanager
def open_tokenizer(shards: Sequence[Path]) -> Iterator[Tokenizer]:
    """A model's tokenizer without its weights."""
    options = api.llama_model_default_params()
    options.vocab_only = True
    handle = _load(shards, options, None)
    try:
        yield Tokenizer(api.llama_model_get_vocab(handle))
    finally:
        with native_call():
            api.llama_model_free(handle)


def _load(shards: Sequence[Path], options: Any, progress: Callable[[float], None] | None) -> Any:
    paths = (ctypes.c_char_p * len(shards))(*map(os.fsencode, shards))
    with native_call() as hold:

        def report(fraction: float, _: object) -> bool:
            if progress:
                call_held(progress, fraction)
            return hold.pending is None

        options.progress_callback = api.llama_progress_callback(report)
        handle = api.llama_model_load_from_splits(paths, len(paths), options)
    if not handle:
        raise log.failure(f"llama.cpp cannot load {shards[0]}")
    return handle
