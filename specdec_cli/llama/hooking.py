"""Where our kernels meet this llama.cpp. llvmlite is imported only here, and only when needed."""

from ctypes import c_bool, c_int, c_void_p
from functools import cache
from typing import TYPE_CHECKING

from ..kernels.ggml import KernelsUnavailable, Ops, Tensor, confirm_layout
from .library import RELEASE, TESTED_RELEASE, bind
from .model import Placement

if TYPE_CHECKING:
    from ..kernels.hook import Hook

_WEIGHTS = 1  # ggml's name for what a buffer is used for


def host_kernels() -> tuple[str, str]:
    """The instruction set to use here, and a string that changes whenever its machine code would."""
    if RELEASE != TESTED_RELEASE:
        raise KernelsUnavailable(f"they are tested with llama-cpp-python {TESTED_RELEASE}, not {RELEASE}")
    try:
        from ..kernels import compiler

        isa = compiler.host_instruction_set()
    except (ImportError, OSError, RuntimeError) as error:
        raise KernelsUnavailable(f"llvmlite does not work: {error}") from None
    return isa.name, compiler.build_identity(isa)


def new_hook(placement: Placement) -> "Hook":
    from ..kernels.hook import Hook
    from ..kernels.isa import INSTRUCTION_SETS

    return Hook(
        INSTRUCTION_SETS[placement.kernels], placement.schedule, _ops(), placement.threads, _is_weight
    )


@cache
def _ops() -> Ops:
    return confirm_layout(bind)


def _is_weight(tensor: Tensor) -> bool:
    return bool(
        tensor.buffer
        and bind("ggml_backend_buffer_is_host", c_bool, c_void_p)(tensor.buffer)
        and bind("ggml_backend_buffer_get_usage", c_int, c_void_p)(tensor.buffer) == _WEIGHTS
    )
