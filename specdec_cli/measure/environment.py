"""The machine, the build and the models, as every report names them."""

import platform
from dataclasses import dataclass
from importlib.metadata import version

from ..base import machine
from ..llama.binding import library
from ..loading.pair import Loaded

type Curve = dict[str, float]  # The milliseconds of a pass, by its width.


@dataclass
class Environment:
    cpu: str
    threads: int
    system: str
    backend: str
    kernels: str
    specdec: str
    llama_cpp_python: str


def backend_name(loaded: Loaded) -> str:
    layers = loaded.model.placement.gpu_layers
    if not layers:
        return "CPU"
    devices = ", ".join(device.name for device in loaded.fit.devices)
    return f"{devices} ({layers} layers)"


def describe_machine(target: Loaded) -> Environment:
    return Environment(
        cpu=machine.cpu_name(),
        threads=target.model.placement.threads,
        system=f"{platform.system()} {platform.machine()}",
        backend=backend_name(target),
        kernels=target.profile.kernels,
        specdec=version("specdec-cli"),
        llama_cpp_python=library.RELEASE,
    )


def cost_ms(loaded: Loaded) -> Curve:
    return {str(width): round(seconds * 1e3, 2) for width, seconds in loaded.profile.seconds}
