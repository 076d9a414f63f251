"""Run the kernel tests on an instruction set that this machine lacks, as real machine code in an emulator.

    python scripts/emulate_kernels.py avx512-vnni    # needs Debian's bochs, bochs-term and bochsbios
    python scripts/emulate_kernels.py arm-dotprod    # needs qemu-user and binutils-aarch64-linux-gnu

Each kernel call becomes a bare program: the kernel, a copy of the node's memory, and a few instructions
that call the one and print the result. Threads are not emulated. Further arguments go to pytest.
"""

import ctypes
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding

from specdec_cli.kernels import compiler
from specdec_cli.kernels.ggml import Tensor
from specdec_cli.kernels.isa import INSTRUCTION_SETS
from specdec_cli.kernels.workspace import CURSOR_BYTES, Layout

TESTS = Path(__file__).parents[1] / "tests"
CODE = 0x200000  # The addresses at which a program's code and its data are loaded.
DATA = 0x240000

# It enters 64-bit mode, enables AVX-512, reads the program from disk, calls it, and prints the result.
# DATA starts with the node's address, the workspace's, the result's, and the result's size.
BOOT_SECTOR = f"""
.code16; cli; xor %ax,%ax; mov %ax,%ds
mov $2,%al; out %al,$0x92
movl $0x2003,0x1000; movl $0x3003,0x2000; mov $0x3000,%di; mov $0x83,%eax
1: mov %eax,(%di); add $0x200000,%eax; add $8,%di; cmp $0x4000,%di; jb 1b
mov $0x1000,%eax; mov %eax,%cr3; mov $0x40620,%eax; mov %eax,%cr4
mov $0xc0000080,%ecx; rdmsr; or $0x100,%eax; wrmsr
lgdt table; mov $0x80000023,%eax; mov %eax,%cr0; ljmp $8,$long
.code64
long: mov ${CODE},%esp; xor %ecx,%ecx; xor %edx,%edx; mov $0xe7,%eax; xsetbv
mov ${CODE},%edi; xor %ebx,%ebx
3: mov $0x1f2,%dx; mov $1,%al; out %al,%dx; lea 0xe0000000(%ebx),%eax; mov $4,%ecx
4: inc %dx; out %al,%dx; shr $8,%eax; loop 4b
inc %dx; mov $0x20,%al; out %al,%dx
5: in %dx,%al; and $0x88,%al; cmp $8,%al; jne 5b
mov $0x1f0,%dx; mov $256,%ecx; rep insw; inc %ebx; cmp $SECTORS,%ebx; jb 3b
mov {DATA},%rdi; xor %esi,%esi; mov $1,%edx; mov {DATA + 8},%rcx; call *{CODE}
mov {DATA + 16},%rsi; mov {DATA + 24},%rcx; mov $0x378,%dx
2: lodsb; out %al,%dx; add $2,%dx; mov $13,%al; out %al,%dx; mov $12,%al; out %al,%dx; sub $2,%dx; loop 2b
lea off,%rsi; mov $8,%ecx; mov $0x8900,%dx; rep outsb; hlt
off: .ascii "Shutdown"
descriptors: .quad 0, 0x00209a0000000000
table: .word 15; .long descriptors
.org 510; .word 0xaa55
"""
BOCHS_SETTINGS = """
megs: 256
cpu: model=tigerlake, ips=5000000, reset_on_triple_fault=0
display_library: term
floppya: 1_44=boot.img, status=inserted
boot: floppy
ata0-master: type=disk, path=program.img, mode=flat
parport1: enabled=1, file=result
panic: action=fatal
log: log
sound: waveoutdrv=dummy
"""
ARM_START = f"""
.globl _start
_start: mov x19, #{DATA}; ldp x0, x3, [x19]; mov w1, #0; mov w2, #1; bl entry
mov x0, #1; ldp x1, x2, [x19, #16]; mov x8, #64; svc #0; mov x0, #0; mov x8, #93; svc #0
.data; .incbin "data"
"""


@cache
def machine_code(kernel, isa):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(f"{isa.architecture}-unknown-linux-gnu")
    cpu = "znver5" if isa.architecture == "x86_64" else "generic"
    features = ",".join(f"+{name}" for name in isa.features)
    return compiler.compile_object(kernel, isa, target.create_target_machine(cpu, features, opt=2, jit=True))


def memory_image(kernel, isa, node):
    """The program's data: four words that the start-up code reads, then the workspace and the tensors."""
    image = bytearray(32)

    def place(content):
        image.extend(bytes(-len(image) % 64))
        image.extend(content)
        return DATA + len(image) - len(content)

    def copy(tensor):
        """Place a tensor and its sources. Return the addresses of the tensor and of its data."""
        array, sources = tensor.alive
        twin = Tensor.from_buffer_copy(tensor)
        twin.data = place(ctypes.string_at(array.ctypes.data, array.nbytes))
        twin.src[: len(sources)] = [copy(source)[0] if source else None for source in sources]
        return place(bytes(twin)), twin.data

    need = kernel.scratch(isa, node)
    layout = Layout(place(bytes(need.shared)), place(bytes(CURSOR_BYTES + need.per_thread)), 0)
    address, result = copy(node)
    image[:32] = np.array([address, place(bytes(layout)), result, node.alive[0].nbytes], "<u8").tobytes()
    return image


def run_emulated(kernel, isa, node, threads=1):
    node.alive[0][...] = np.nan
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.o").write_bytes(machine_code(kernel, isa))
        (folder / "data").write_bytes(memory_image(kernel, isa, node))
        if isa.architecture == "aarch64":
            (folder / "start.s").write_text(ARM_START)
            steps = f"""aarch64-linux-gnu-as start.s -o start.o
                aarch64-linux-gnu-ld start.o kernel.o -Ttext={CODE:#x} -Tdata={DATA:#x} -o program
                qemu-aarch64 -cpu max program > result"""
        else:
            (folder / "boot.s").write_text(BOOT_SECTOR)
            (folder / "start.s").write_text('.quad entry; .data; .incbin "data"\n')
            (folder / "link").write_text(
                "SECTIONS "
                f"{{ . = {CODE}; .text : {{ *(.text .ltext *rodata*) }} . = {DATA}; .data : {{ *(.data) }} }}"
            )
            (folder / "settings").write_text(BOCHS_SETTINGS)
            steps = """as start.s -o start.o; ld start.o kernel.o -T link --oformat binary -o program.img
                truncate -s %516096 program.img
                as boot.s --defsym SECTORS=$(($(wc -c < program.img) / 512)) -o boot.o
                ld boot.o -e 0 -Ttext=0x7c00 --oformat binary -o boot.img; truncate -s 1440K boot.img
                echo c | TERM=vt100 bochs -q -f settings > screen 2>&1 || true"""
        subprocess.run(["sh", "-ec", steps], cwd=folder, check=True, timeout=300)
        return np.fromfile(folder / "result", np.float32).reshape(node.alive[0].shape)


if __name__ == "__main__":
    sys.path.insert(0, str(TESTS))
    import ggml_nodes

    ggml_nodes.run = run_emulated
    ggml_nodes.EXAMPLES = 2
    compiler.runnable_instruction_sets = lambda: [INSTRUCTION_SETS[sys.argv[1]]]
    sys.exit(pytest.main([str(TESTS / "test_kernels.py"), "--noconftest", *sys.argv[2:]]))
