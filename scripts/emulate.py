#!/usr/bin/env python3
"""Install specdec for another platform, and try it there under emulation.

    scripts/emulate.py arm                # aarch64 Linux, in qemu-user
    scripts/emulate.py windows            # 64-bit Windows, in Wine
    scripts/emulate.py arm --only hybrid  # one of the checks in emulate_checks.py
    scripts/emulate.py arm --python -m pytest --noconftest tests/test_kernels.py

It needs Debian on x86-64 and micromamba. As root it installs the Debian packages that it lacks, and otherwise
it names them. The rig holds conda-forge's Python, that platform's wheels, and a cross-compiled llama.cpp.
It is kept for the next run, which installs only specdec again. The exit status is 0 if every check held.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from emulate_checks import SERIES
from lazy_imports import without_the_keyword

ROOT = Path(__file__).resolve().parents[1]
# conda-forge has no newer Python for these platforms. `lazy_imports.py` makes up for what it lacks.
PYTHON = "3.14"
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
CHECK_MODULES = (
    *(f"scripts/{name}.py" for name in ("emulate_checks", "lazy_imports", "servers")),
    *(f"tests/{name}.py" for name in ("mock_hub", "tiny_models", "tiny_repos")),
)
CORES = os.process_cpu_count() or 1


class Rig(ABC):
    """A folder with a Python for another platform, and the means to run that."""

    conda_platform: str
    wheel_platforms: tuple[str, ...]
    debian_packages: tuple[str, ...]
    compiler: str  # The commands of the cross-compiler start with this, and end with `compiler_suffix`.
    compiler_suffix = ""
    compiler_flags: str
    cmake_options: tuple[str, ...]
    extra_wheels: tuple[str, ...] = ()  # pip reads the conditions on requirements as for this machine.
    site_packages: str  # within the prefix

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.prefix = folder / "python"
        self.site = self.prefix / self.site_packages

    @abstractmethod
    def prepare(self) -> None:
        """Do what else it takes to start this Python."""

    @abstractmethod
    def python(self) -> list[str]:
        """The command that starts it."""

    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        return inherited | {
            "LC_ALL": "C.UTF-8",
            "PYTHONUTF8": "1",  # It is the default from Python 3.15 on.
            "PYTHONNOUSERSITE": "1",
            # Threads that spin while they wait would starve the checks that run beside them.
            "OMP_WAIT_POLICY": "passive",
            "OPENBLAS_NUM_THREADS": "1",
        }


class Arm(Rig):
    conda_platform = "linux-aarch64"
    wheel_platforms = tuple(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37))
    debian_packages = ("qemu-user", "g++-aarch64-linux-gnu")
    compiler = "aarch64-linux-gnu-"
    compiler_flags = "-O1"
    cmake_options = (
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "GGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16",
    )
    site_packages = f"lib/python{PYTHON}/site-packages"

    def prepare(self) -> None:
        """Python takes this script for its own program, so its child processes are emulated too."""
        # This CPU has i8mm and no SVE, as Apple's do. QEMU_CPU=neoverse-n1 gives one without i8mm.
        cpu = '"${QEMU_CPU:-max,sve=off,sme=off,pauth=off}"'
        real = shlex.quote(str(self.prefix / f"bin/python{PYTHON}"))
        # Python's modules need conda-forge's C++ library, which is newer than Debian's.
        libraries = shlex.quote(f"LD_LIBRARY_PATH={self.prefix / 'lib'}")
        command = f'qemu-aarch64 -cpu {cpu} -L /usr/aarch64-linux-gnu -E {libraries} -0 "$0" {real} "$@"'
        script = Path(self.python()[0])
        script.write_text(f"#!/bin/sh\nexec {command}\n")
        script.chmod(0o755)

    def python(self) -> list[str]:
        return [str(self.prefix / "bin/emulated-python")]


class Windows(Rig):
    conda_platform = "win-64"
    wheel_platforms = ("win_amd64",)
    debian_packages = ("wine", "wine64", "g++-mingw-w64-x86-64-posix")
    compiler = "x86_64-w64-mingw32-"
    compiler_suffix = "-posix"
    # Debian's headers have these definitions only for a process, and a thread's are the same.
    compiler_flags = "-O0 -Wa,-mbig-obj" + "".join(
        f" -DTHREAD_POWER_THROTTLING_{name}=PROCESS_POWER_THROTTLING_{name}"
        for name in ("STATE", "CURRENT_VERSION", "EXECUTION_SPEED")
    )
    # MinGW does not align its stack for AVX.
    cmake_options = (
        "CMAKE_SYSTEM_NAME=Windows",
        "CMAKE_SYSTEM_PROCESSOR=AMD64",
        *(f"GGML_{feature}=OFF" for feature in ("AVX", "AVX2", "FMA", "F16C", "BMI2")),
    )
    extra_wheels = ("colorama",)
    site_packages = "Lib/site-packages"

    def prepare(self) -> None:
        compiler = f"{self.compiler}g++{self.compiler_suffix}"
        for name in ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libgomp-1.dll", "libwinpthread-1.dll"):
            found = subprocess.check_output([compiler, f"-print-file-name={name}"], text=True)
            shutil.copy(found.strip(), self.site / "llama_cpp/lib")
        # Wheels written in Rust take random numbers from this library, which Debian's Wine lacks.
        exports = self.folder / "bcryptprimitives.def"
        exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        library = self.prefix / "bcryptprimitives.dll"
        run(f"{self.compiler}ld", "--shared", "--entry=0", exports, "-o", library)
        # Python asks WMI about the machine if it has this module, and Wine then aborts.
        (self.prefix / "DLLs/_wmi.pyd").unlink(missing_ok=True)
        if not (self.folder / "wine").exists():
            run("wine", "winecfg", "-v", "win10", env=self.environment())

    def python(self) -> list[str]:
        return ["wine", str(self.prefix / "python.exe")]

    def environment(self) -> dict[str, str]:
        return super().environment() | {
            "WINEPREFIX": str(self.folder / "wine"),
            "WINEPATH": f"Z:{self.prefix / 'Library/bin'}".replace("/", "\\"),
            "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine says that it made a link, and makes none.
            "WINEDEBUG": "-all",
            # Use Microsoft's C library from the rig, and offer no .NET, browser or debugger.
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=d",
        }


RIGS = {"arm": Arm, "windows": Windows}


def run(*command: object, env: dict[str, str] | None = None) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, env=env, stdin=subprocess.DEVNULL).returncode:
        sys.exit(f"The rig cannot be built, because this failed: {shlex.join(words)}")


def install_debian_packages(packages: tuple[str, ...]) -> None:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}"]
    missing = [
        name
        for name in packages
        if subprocess.run([*query, name], capture_output=True).stdout != b"installed"
    ]
    if not missing:
        return
    if os.geteuid() != 0:
        sys.exit(f"First run: sudo apt-get install {' '.join(missing)}")
    print(f"Installing Debian's {', '.join(missing)}", flush=True)
    apt = ("apt-get", "-qq", "--option=Acquire::Retries=3", "--option=Dpkg::Use-Pty=0")
    unattended = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    subprocess.run([*apt, "update"])  # One unreachable source fails this, though Debian's may be there.
    run(*apt, "install", "--yes", "--no-install-recommends", *missing, env=unattended)


def install_python(rig: Rig) -> None:
    if any(rig.prefix.glob("conda-meta/python-*.json")):
        return
    print(f"Installing Python {PYTHON} for {rig.conda_platform}", flush=True)
    channel = ("--override-channels", "--channel", "conda-forge", "--platform", rig.conda_platform)
    run("micromamba", "create", "--quiet", "--yes", "--prefix", rig.prefix, *channel, f"python={PYTHON}")


def build_llama_cpp(rig: Rig, requirement: str) -> Path:
    """Return a wheel of llama-cpp-python, with the lean build that the README describes."""
    # The build tags its wheel for this machine, so it is given a name that pip accepts for any.
    wheel = rig.folder / f"llama_cpp_python-{requirement.partition('==')[2]}-py3-none-any.whl"
    if wheel.exists():
        return wheel
    print("Building llama.cpp, which takes some minutes", flush=True)
    definitions = [
        *rig.cmake_options,
        f"CMAKE_PROJECT_INCLUDE={ROOT / 'lean.cmake'}",
        f"CMAKE_C_COMPILER={rig.compiler}gcc{rig.compiler_suffix}",
        f"CMAKE_CXX_COMPILER={rig.compiler}g++{rig.compiler_suffix}",
        f"CMAKE_C_FLAGS_RELEASE={rig.compiler_flags} -DNDEBUG",
        f"CMAKE_CXX_FLAGS_RELEASE={rig.compiler_flags} -DNDEBUG",
        "GGML_NATIVE=OFF",
    ]
    settings = {
        "SKBUILD_CMAKE_DEFINE": ";".join(definitions),
        "CMAKE_ARGS": "",
        "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES),
    }
    with tempfile.TemporaryDirectory(dir=rig.folder) as built:
        # With its cache, pip would reuse this machine's own build, or later hand this one to this machine.
        options = ("--no-deps", "--no-cache-dir", "--no-binary=llama-cpp-python", "--wheel-dir", built)
        run(*PIP, "wheel", *options, requirement, env=os.environ | settings)
        next(Path(built).glob("*.whl")).rename(wheel)
    return wheel


def install_wheels(rig: Rig, *arguments: object) -> None:
    platforms = [f"--platform={platform}" for platform in rig.wheel_platforms]
    target = ("--target", rig.site, "--python-version", PYTHON, *platforms, "--only-binary=:all:")
    run(*PIP, "install", "--upgrade", "--no-compile", "--root-user-action=ignore", *target, *arguments)


def install_libraries(rig: Rig) -> None:
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    installed = rig.folder / "requirements.txt"
    if installed.exists() and installed.read_text().splitlines() == requirements:
        return
    [binding] = [name for name in requirements if name.startswith("llama-cpp-python")]
    wheel = build_llama_cpp(rig, binding)
    print("Installing the libraries", flush=True)
    install_wheels(rig, wheel, *requirements, *rig.extra_wheels, "pytest", "hypothesis")
    installed.write_text("\n".join(requirements))


def copy_module(module: Path, folder: Path) -> None:
    source = without_the_keyword(module.read_text(encoding="utf-8"))
    (folder / module.name).write_text(source, encoding="utf-8")


def install_specdec(rig: Rig) -> None:
    """Install a wheel of this checkout, and beside it the checks and the modules that they use."""
    for module in CHECK_MODULES:
        copy_module(ROOT / module, rig.site)
    with tempfile.TemporaryDirectory(dir=rig.folder) as name:
        copy = Path(name)
        shutil.copytree(ROOT / "specdec_cli", copy / "specdec_cli")
        for module in copy.rglob("*.py"):
            copy_module(module, module.parent)
        for file in ("README.md", "LICENSE"):
            shutil.copy(ROOT / file, copy)
        project = (ROOT / "pyproject.toml").read_text()
        (copy / "pyproject.toml").write_text(re.sub(r"(?m)^requires-python.*", "", project))
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", copy / "built", copy)
        install_wheels(rig, "--no-deps", *copy.glob("built/*.whl"))


def run_checks(rig: Rig, only: list[str] | None) -> bool:
    """Run the series side by side, in a folder whose name has an accent and a space."""

    def passes(name: str) -> bool:
        started = time.monotonic()
        done = subprocess.run(
            [*rig.python(), "-m", "emulate_checks", name],
            cwd=home,
            env=rig.environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        verdict = "FAILED" if done.returncode else "held"
        printed = done.stdout.decode(errors="replace").strip()
        print(f"{name}: {verdict} in {time.monotonic() - started:.0f} s. {printed}", flush=True)
        return done.returncode == 0

    def all_pass(names: list[str]) -> bool:
        verdicts = [passes(name) for name in names if not only or name in only]
        return all(verdicts)

    with tempfile.TemporaryDirectory(prefix="Zoé Ann ", dir=rig.folder) as home:
        if not passes("write_models"):
            return False
        with ThreadPoolExecutor(CORES) as pool:
            return all(list(pool.map(all_pass, SERIES)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("platform", choices=RIGS)
    parser.add_argument("--folder", type=Path, help="Keep the rig here. Default: build/PLATFORM.")
    names = [name for series in SERIES for name in series]
    parser.add_argument(
        "--only", nargs="+", choices=names, help="Run only these. Most need the first of their series."
    )
    parser.add_argument(
        "--python", nargs=argparse.REMAINDER, help="Run the rig's Python on these arguments instead."
    )
    options = parser.parse_args()
    for tool in ("dpkg-query", "micromamba"):
        if not shutil.which(tool):
            sys.exit(f"This needs Debian and micromamba, but {tool} is not on the PATH.")

    folder = (options.folder or ROOT / "build" / options.platform).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    rig = RIGS[options.platform](folder)
    install_debian_packages(rig.debian_packages)
    install_python(rig)
    install_libraries(rig)
    install_specdec(rig)
    rig.prepare()
    if options.python is not None:
        # -P keeps the checkout, which this Python cannot read, off the path.
        return subprocess.run([*rig.python(), "-P", *options.python], env=rig.environment()).returncode
    return 0 if run_checks(rig, options.only) else 1


if __name__ == "__main__":
    sys.exit(main())
