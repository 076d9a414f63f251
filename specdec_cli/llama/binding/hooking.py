"""Where our kernels meet this llama.cpp. llvmlite is imported only when they are used."""

from collections.abc import Sequence
from functools import cache

lazy from llvmlite import binding

from ...kernels.ggml import KernelsUnavailable, Tensor, confirm_layout
from ...kernels.schedule import Schedule, schedules_for
from . import symbols
from .library import RELEASE, TESTED_RELEASE, bind
from .model import Model
lazy from ...kernels import compiler
lazy from ...kernels.editing import Editor
lazy from ...kernels.hook import Hook
lazy from ...kernels.isa import INSTRUCTION_SETS
lazy from ...kernels.repack import Repacker

_WEIGHTS_USAGE = 1  # ggml's GGML_BACKEND_BUFFER_USAGE_WEIGHTS


def host_kernels() -> tuple[str, str]:
    """Return the instruction set to use here, and a string that changes whenever its machine code would."""
    if RELEASE != TESTED_RELEASE:
        raise KernelsUnavailable(f"they are tested with llama-cpp-python {TESTED_RELEASE}, not {RELEASE}")
    try:
        isa = compiler.host_instruction_set()
    except ModuleNotFoundError:
        raise KernelsUnavailable("they need llvmlite, which is not installed") from None
    except (ImportError, OSError, RuntimeError) as error:
        raise KernelsUnavailable(f"llvmlite does not work: {error}") from None
    return isa.name, compiler.build_identity(isa)


def untimed_kernels() -> str | None:
    """If our kernels must win a race before they are used here, return the string for their machine code."""
    try:
        isa, machine_code = host_kernels()
    except KernelsUnavailable:
        return None
    if INSTRUCTION_SETS[isa].is_timed or compiler.forced_instruction_set():
        return None
    return machine_code


def host_schedules(isa: str) -> list[Schedule]:
    return schedules_for(isa, binding.get_host_cpu_name())


def new_hook(model: Model, editors: Sequence[Editor] = ()) -> Hook:
    placement = model.placement
    isa = INSTRUCTION_SETS[placement.kernels]
    return Hook(isa, placement.schedule, _ggml(), placement.threads, model.repacker, editors)


def start_repacking(model: Model, saving: float) -> Repacker:
    """Contexts made from now on go over to repacked weights, which save that share of a pass."""
    model.repacker = Repacker(INSTRUCTION_SETS[model.placement.kernels], model.placement.threads, saving)
    return model.repacker


class _Ggml:
    """See `Ggml` in `kernels/hook.py`."""

    def __init__(self) -> None:
        self.ops = confirm_layout(bind)
        # The custom op comes after all that we edit.
        self._op_numbers = {symbols.ggml_op_name(op).decode(): op for op in range(self.ops.custom)}

    def op_named(self, name: str) -> int:
        return self._op_numbers[name]

    def is_weight(self, tensor: Tensor) -> bool:
        return bool(
            tensor.buffer
            and symbols.ggml_backend_buffer_is_host(tensor.buffer)
            and symbols.ggml_backend_buffer_get_usage(tensor.buffer) == _WEIGHTS_USAGE
        )

    def is_mapped(self, tensor: Tensor) -> bool:
        return bool(symbols.ggml_backend_buffer_name(tensor.buffer) == b"CPU_Mapped")


@cache
def _ggml() -> _Ggml:
    return _Ggml()
