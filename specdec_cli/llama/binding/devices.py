"""The back ends in this build of llama.cpp."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from .device_thread import on_device_thread
from .library import bind, native_call
from .rpc import server_devices

_GPU, _INTEGRATED_GPU, _ACCELERATOR = 1, 2, 3


class Device(NamedTuple):
    handle: int
    name: str
    free_bytes: int
    shares_ram: bool = False  # what it holds is missing from the RAM too
    round_trip: float = 0.0  # seconds, to an RPC server


@dataclass(frozen=True)
class Offload:
    """What of a model is not on the CPU."""

    rpc: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()  # on each of `find_devices(rpc)`; the output counts as one more
    cpu_experts: tuple[int, ...] = ()  # layers whose experts stay in RAM


ON_CPU = Offload()


class _Properties(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("description", c_char_p),
        ("free_bytes", c_size_t),
        ("total_bytes", c_size_t),
        ("kind", c_int),
        ("id", c_char_p),
        ("abilities", ctypes.c_char * 64),
    ]


@native_call()
def find_devices(rpc: Sequence[str]) -> list[Device]:
    """In llama.cpp's order: RPC servers, and then discrete GPUs or, only without any, integrated ones."""
    found = []
    for handle in (device for endpoint in rpc for device in server_devices(endpoint)):
        started, properties = perf_counter(), _properties(handle)
        found.append(
            Device(handle, _name(properties), properties.free_bytes, False, perf_counter() - started)
        )
    seen = set()  # two back ends may show the same card
    for handle in _devices(_GPU) or _devices(_INTEGRATED_GPU):
        properties = _properties(handle)
        unified = properties.kind == _INTEGRATED_GPU or (platform.system(), platform.machine()) == (
            "Darwin",
            "arm64",
        )
        if (properties.id or handle) not in seen:
            found.append(Device(handle, _name(properties), properties.free_bytes, unified))
        seen.add(properties.id or handle)
    return found


def _properties(handle: int) -> _Properties:
    properties = _Properties()
    on_device_thread(bind("ggml_backend_dev_get_props", None, c_void_p, c_void_p), handle, byref(properties))
    return properties


def _name(properties: _Properties) -> str:
    return str(properties.description.decode(errors="replace"))


@contextlib.contextmanager
def without_accelerators() -> Iterator[None]:
    """Hide BLAS from a new context. It would take wide products, and abort on finding a custom op."""
    backend_of = bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
    backends = {backend_of(device) for device in _devices(_ACCELERATOR)}
    for backend in backends:
        bind("ggml_backend_unload", None, c_void_p)(backend)
    try:
        yield
    finally:
        for backend in backends:
            bind("ggml_backend_register", None, c_void_p)(backend)


def _devices(*kinds: int) -> list[int]:
    count = bind("ggml_backend_dev_count", c_size_t)()
    every = map(bind("ggml_backend_dev_get", c_void_p, c_size_t), range(count))
    return [device for device in every if bind("ggml_backend_dev_type", c_int, c_void_p)(device) in kinds]
