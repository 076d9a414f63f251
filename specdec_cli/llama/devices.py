"""The back ends in this build of llama.cpp."""

import contextlib
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from .library import bind, native_call

_GPU, _INTEGRATED_GPU, _ACCELERATOR = 1, 2, 3


class Gpu(NamedTuple):
    name: str
    free_bytes: int


@native_call()
def gpus() -> list[Gpu]:
    found = []
    for device in _devices(_GPU, _INTEGRATED_GPU):
        free, total = c_size_t(), c_size_t()
        bind("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)(device, byref(free), byref(total))
        name = bind("ggml_backend_dev_description", c_char_p, c_void_p)(device)
        found.append(Gpu(name.decode(errors="replace"), free.value))
    return found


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
