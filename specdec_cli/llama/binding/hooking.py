"""Where our kernels meet this llama.cpp. llvmlite is imported only here, and only when needed."""

from ctypes import c_bool, c_char_p, c_int, c_void_p
from functools import cache

lazy from llvmlite import binding

from ...kernels.ggml import KernelsUnavailable, Ops, Tensor, confirm_layout
from ...kernels.schedule import Schedule, schedules_for
from .library import RELEASE, TESTED_RELEASE, bind
from .model import Model
lazy from ...kernels import compiler
lazy from ...kernels.hook import Hook
lazy from ...kernels.isa import INSTRUCTION_SETS
lazy from ...kernels.repack import Repacker

_WEIGHTS = 1  # ggml's name for what a buffer is used for


def host_kernels() -> tuple[str, str]:
    """The instruction set to use here, and a string that changes whenever its machine code would."""
    if RELEASE != TESTED_RELEASE:
        raise KernelsUnavailable(f"they are tested with llama-cpp-python {TESTED_RELEASE}, not {RELEASE}")
    try:
        isa = compiler.host_instruction_set()
    except (ImportError, OSError, RuntimeError) as error:
        raise KernelsUnavailable(f"llvmlite does not work: {error}") from None
    return isa.name, compiler.build_identity(isa)


def host_schedules(isa: str) -> list[Schedule]:
    return schedules_for(isa, binding.get_host_cpu_name())


def new_hook(model: Model) -> Hook:
    isa, placement = INSTRUCTION_SETS[model.placement.kernels], model.placement
    return Hook(isa, placement.schedule, _ops(), placement.threads, _is_weight, _is_mapped, model.repacker)


def start_repacking(model: Model, saving: float) -> Repacker:
    """Contexts made from now on go over to repacked weights, which save that share of a pass."""
    model.repacker = Repacker(INSTRUCTION_SETS[model.placement.kernels], model.placement.threads, saving)
    return model.repacker


@cache
def _ops() -> Ops:
    return confirm_layout(bind)


def _is_mapped(tensor: Tensor) -> bool:
    """From its file. Only then can its memory be given back once it has a copy."""
    return bool(bind("ggml_backend_buffer_name", c_char_p, c_void_p)(tensor.buffer) == b"CPU_Mapped")


def _is_weight(tensor: Tensor) -> bool:
    return bool(
        tensor.buffer
        and bind("ggml_backend_buffer_is_host", c_bool, c_void_p)(tensor.buffer)
        and bind("ggml_backend_buffer_get_usage", c_int, c_void_p)(tensor.buffer) == _WEIGHTS
    )
