"""The machine, the build and the models, as every report names them."""

import platform
from importlib.metadata import version
from typing import Any

from ..base import machine
from ..llama import library
from ..llama.devices import gpus
from ..loading.pair import Loaded


def backend_name(loaded: Loaded) -> str:
    layers = loaded.model.placement.gpu_layers
    return f"{', '.join(gpu.name for gpu in gpus())} ({layers} layers)" if layers else "CPU"


def describe_machine(target: Loaded) -> dict[str, Any]:
    return {
        "cpu": machine.cpu_name(),
        "threads": target.model.placement.threads,
        "system": f"{platform.system()} {platform.machine()}",
        "backend": backend_name(target),
        "kernels": target.profile.kernels,
        "specdec": version("specdec-cli"),
        "llama_cpp_python": library.RELEASE,
    }


def cost_ms(loaded: Loaded) -> dict[str, float]:
    return {str(width): round(seconds * 1e3, 2) for width, seconds in loaded.profile.seconds}
