"""The back ends in this build of llama.cpp."""

import contextlib
from collections.abc import Iterator, Sequence
from ctypes import byref
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from ...base import machine
from . import symbols
from .device_thread import on_device_thread
from .library import native_call
from .rpc import server_devices

# Values of ggml's `ggml_backend_dev_type`.
_GPU = 1
_INTEGRATED_GPU = 2
_ACCELERATOR = 3


class Device(NamedTuple):
    handle: int
    name: str
    free_bytes: int
    shares_ram: bool = False  # whether its memory is part of the machine's RAM
    round_trip: float = 0.0  # the seconds that an RPC server takes to answer


@dataclass(frozen=True)
class Offload:
    """The parts of a model that run on other devices than the CPU."""

    rpc: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()  # how many each of `find_devices(rpc)` takes; the output counts as a layer
    cpu_experts: tuple[int, ...] = ()  # layers whose experts stay in RAM


ON_CPU = Offload()


@native_call()
def find_devices(rpc: Sequence[str]) -> list[Device]:
    """Return the devices in llama.cpp's order: those of these RPC servers, and then this machine's GPUs."""
    remote = [_remote_device(handle) for endpoint in rpc for handle in server_devices(endpoint)]
    return remote + _local_gpus()


def _remote_device(handle: int) -> Device:
    started = perf_counter()
    properties = _properties(handle)
    return Device(handle, _name(properties), properties.free_bytes, round_trip=perf_counter() - started)


def _local_gpus() -> list[Device]:
    """Like llama.cpp, use integrated GPUs only if there is no discrete one."""
    by_card: dict[bytes | int, Device] = {}  # Two back ends may show the same card, and the first is used.
    for handle in _devices(_GPU) or _devices(_INTEGRATED_GPU):
        properties = _properties(handle)
        shares_ram = properties.kind == _INTEGRATED_GPU or machine.is_apple_silicon()
        device = Device(handle, _name(properties), properties.free_bytes, shares_ram)
        by_card.setdefault(properties.id or handle, device)
    return list(by_card.values())


def _properties(handle: int) -> symbols.DeviceProperties:
    properties = symbols.DeviceProperties()
    on_device_thread(symbols.ggml_backend_dev_get_props, handle, byref(properties))
    return properties


def _name(properties: symbols.DeviceProperties) -> str:
    return str(properties.description.decode(errors="replace"))


@contextlib.contextmanager
def without_accelerators() -> Iterator[None]:
    """Hide BLAS from a new context. It would take wide products, and abort on finding a custom op."""
    backends = {symbols.ggml_backend_dev_backend_reg(device) for device in _devices(_ACCELERATOR)}
    for backend in backends:
        symbols.ggml_backend_unload(backend)
    try:
        yield
    finally:
        for backend in backends:
            symbols.ggml_backend_register(backend)


def _devices(kind: int) -> list[int]:
    handles = map(symbols.ggml_backend_dev_get, range(symbols.ggml_backend_dev_count()))
    return [handle for handle in handles if symbols.ggml_backend_dev_type(handle) == kind]
