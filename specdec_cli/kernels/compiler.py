"""Compiling a program to machine code, keeping that in the cache folder, and loading it."""

import os
from functools import cache
from typing import Any, Protocol

import llvmlite
from llvmlite import binding, ir

from ..base import storage
from .arm_features import arm_features
from .ggml import KernelsUnavailable
from .isa import INSTRUCTION_SETS, InstructionSet


class Program(Protocol):
    """A description of code. Its repr is its key on disk, and so must hold all that the code depends on."""

    def __hash__(self) -> int: ...

    def emit(self, module: Any, isa: InstructionSet) -> None:
        """Add a function named `entry` to the module."""


@cache
def _host_features() -> dict[str, bool]:
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        return arm_features()
    return dict(binding.get_host_cpu_features())


def forced_instruction_set() -> str | None:
    return os.environ.get("SPECDEC_ISA") or None


@cache
def runnable_instruction_sets() -> list[InstructionSet]:
    present = _host_features()
    return [isa for isa in INSTRUCTION_SETS.values() if all(map(present.get, isa.features))]


def host_instruction_set() -> InstructionSet:
    """The best instruction set that this CPU has, or the one that SPECDEC_ISA names."""
    wanted = forced_instruction_set()
    for isa in runnable_instruction_sets():
        if wanted in (None, isa.name):
            return isa
    raise KernelsUnavailable(f"this CPU cannot run {wanted}" if wanted else "none is tuned for this CPU")


@cache
def build_identity(isa: InstructionSet) -> str:
    """All that machine code depends on, besides the program."""
    triple = binding.get_process_triple()
    cpu = binding.get_host_cpu_name()
    features = sorted(name for name, present in _host_features().items() if present)
    return repr((triple, cpu, features, isa.name, llvmlite.__version__, storage.source_version("kernels")))


def compile_object(program: Program, isa: InstructionSet, machine: Any) -> bytes:
    module = ir.Module()
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    program.emit(module, isa)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    options.loop_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def target_machine(isa: InstructionSet) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # A virtual machine may hide features that the CPU's name implies, and a forced set must keep to its own.
    host = _host_features()
    optional = ("avx512", "avx10", "avxvnni")
    disabled = [f"-{name}" for name in host if not host[name] or name.startswith(optional)]
    enabled = [f"+{name}" for name in isa.features]
    features = ",".join(disabled + enabled)
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=binding.get_host_cpu_name(), features=features, opt=2, jit=True)


_engines: list[Any] = []  # machine code lives as long as its engine


def stored_code(program: Program, isa: InstructionSet) -> bytes | None:
    return storage.read_entry("kernels", _key(program, isa))


def _key(program: Program, isa: InstructionSet) -> str:
    return build_identity(isa) + repr(program)


@cache
def entry_address(program: Program, isa: InstructionSet) -> int:
    """The address of the program's `entry` function, which is compiled if no earlier run has done so."""
    code = stored_code(program, isa)
    if code is None:
        code = compile_object(program, isa, target_machine(isa))
        storage.write_entry("kernels", _key(program, isa), code)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(isa))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address("entry"))
