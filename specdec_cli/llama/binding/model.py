"""A model's weights, loaded for our kernels or for llama.cpp's."""

import contextlib
import copy
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...base.errors import DeviceLost, SpecdecError
from ...base.signals import call_held
from ...kernels.schedule import DEFAULT_SCHEDULE, Schedule
from . import symbols
from .corrected_header import files_to_load
from .device_thread import directly, on_device_thread
from .devices import ON_CPU, Offload, find_devices
from .header import Header, read_header
from .library import api, log, native_call
from .tokenizer import Tokenizer
from .watched_files import WatchedFiles
lazy from ...kernels.repack import Repacker
lazy from .shortlist import Shortlist

STOCK = "stock"


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs."""

    threads: int
    offload: Offload = ON_CPU
    kernels: str = STOCK  # or the name of an instruction set
    yields_cores: bool = False  # `threads` is then the most, and fewer run while other programs are busy
    schedule: Schedule = DEFAULT_SCHEDULE
    flash_attention: bool = True  # where the back end has it
    cache_type: str = "f16"  # how keys and values are stored

    @property
    def gpu_layers(self) -> int:
        return sum(self.offload.layers)


class _Override(ctypes.Structure):
    """llama.cpp's `llama_model_tensor_buft_override`: where the tensors that match a pattern go."""

    _fields_ = [("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p)]


class Model:
    repacker: Repacker | None = None
    shortlist: Shortlist | None = None  # the only tokens that a drafter scores
    handle: Any = None  # llama.cpp's model, until it is closed

    def __init__(
        self,
        shards: Sequence[Path],
        placement: Placement,
        with_head: bool = False,
        progress: Callable[[float], None] | None = None,
        allocated: bool = True,
        header: Header | None = None,
    ) -> None:
        """Load a model. `header` is the first shard's, if the caller has read it already.

        A model that is not `allocated` can only tell how much memory it would take.
        """
        self.shards = list(shards)
        self.placement = placement
        self.call = on_device_thread if placement.gpu_layers else directly
        options = api.llama_model_default_params()
        options.load_mtp = with_head
        options.use_extra_bufts = placement.kernels == STOCK  # Ours cannot read llama.cpp's repacked formats.
        if not allocated:
            options.no_alloc = True
            options.load_mode = api.LLAMA_LOAD_MODE_NONE
        self._arrays = _set_offload(options, placement.offload)  # llama.cpp keeps pointers to them.
        self.files = WatchedFiles(shards)
        try:
            self.header = header or read_header(shards[0])
            self.handle = _load(shards, self.header, options, progress, self.call)
            self._read_properties()
        except BaseException:
            self.close()
            raise

    def _read_properties(self) -> None:
        handle = self.handle
        # If this model is a trained head, these are the layers of its target whose inputs it reads.
        layer_count = api.llama_model_target_layer_ids_n(handle)
        self.target_layers: list[int] = api.llama_model_target_layer_ids(handle)[:layer_count]
        is_autoregressive = not (api.llama_model_has_encoder(handle) or api.llama_model_is_diffusion(handle))
        if not is_autoregressive and not self.target_layers:
            raise SpecdecError(
                f"{self.shards[0]} is an encoder or diffusion model", "choose an autoregressive one"
            )
        self.tokenizer = Tokenizer(api.llama_model_get_vocab(handle))
        self.recurrent = bool(api.llama_model_is_recurrent(handle) or api.llama_model_is_hybrid(handle))
        self.window: int = api.llama_model_n_swa(handle)
        self.hidden_size: int = api.llama_model_n_embd_out(handle)

    def metadata(self, key: str) -> str:
        """Return the value of a key as text, which is empty if the key is absent."""
        value = ctypes.create_string_buffer(256)
        api.llama_model_meta_val_str(self.handle, key.encode(), value, len(value))
        return value.value.decode(errors="replace")

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture")

    @property
    def can_share_a_start(self) -> bool:
        """In a hybrid with sparse attention, llama.cpp aborts if asked to share part of a sequence."""
        return not (self.recurrent and self.setting("attention.indexer.head_count"))

    def setting(self, name: str) -> Any:
        """Return one of the architecture's own keys as the file has it, or None if it is absent."""
        return self.header.metadata.get(f"{self.architecture}.{name}")

    def placed(self, **changes: Any) -> Model:
        """Return a model that shares these weights but runs them differently. Only this one is closed."""
        view = copy.copy(self)
        view.placement = replace(self.placement, **changes)
        return view

    def close(self) -> None:
        """Free the weights. The model's contexts must be closed before this."""
        if self.repacker:
            self.repacker.close()
        self.files.close()
        with native_call(), contextlib.suppress(DeviceLost):
            handle = self.handle
            self.handle = None
            if handle:
                self.call(api.llama_model_free, handle)


@contextlib.contextmanager
def open_tokenizer(shards: Sequence[Path]) -> Iterator[Tokenizer]:
    """Load a model's tokenizer without its weights."""
    options = api.llama_model_default_params()
    options.vocab_only = True
    handle = _load(shards, read_header(shards[0]), options, None, directly)
    try:
        yield Tokenizer(api.llama_model_get_vocab(handle))
    finally:
        with native_call():
            api.llama_model_free(handle)


def _set_offload(options: Any, offload: Offload) -> tuple[Any, ...]:
    """Write the offload into llama.cpp's options, and return the arrays that those now point to."""
    # With no layers it gets no devices, or a GPU would still take wide products, custom ops among them.
    found = find_devices(offload.rpc) if any(offload.layers) else []
    devices = (ctypes.c_void_p * (len(found) + 1))(*(device.handle for device in found))
    shares = (ctypes.c_float * max(api.llama_max_devices(), len(found)))(*offload.layers)
    options.n_gpu_layers = sum(offload.layers)
    options.devices = ctypes.addressof(devices)
    options.tensor_split = ctypes.cast(shares, ctypes.POINTER(ctypes.c_float))
    overrides = (_Override * 2)()  # An empty entry ends the list.
    if offload.cpu_experts:
        layers = "|".join(map(str, offload.cpu_experts))
        pattern = rf"blk\.({layers})\.ffn_\w+exps"
        overrides[0] = _Override(pattern.encode(), symbols.ggml_backend_cpu_buffer_type())
        options.tensor_buft_overrides = ctypes.addressof(overrides)
    return devices, shares, overrides


def _load(
    shards: Sequence[Path],
    header: Header,
    options: Any,
    progress: Callable[[float], None] | None,
    call: Callable[..., Any],
) -> Any:
    with files_to_load(shards, header) as files, native_call() as hold:
        paths = (ctypes.c_char_p * len(files))(*map(os.fsencode, files))

        def report(fraction: float, _: object) -> bool:
            if progress:
                call_held(progress, fraction)
            return hold.pending is None  # Returning false stops the load, as after Ctrl-C.

        options.progress_callback = api.llama_progress_callback(report)
        handle = call(api.llama_model_load_from_splits, paths, len(paths), options)
    if not handle:
        raise log.failure(f"llama.cpp cannot load {shards[0]}")
    return handle
