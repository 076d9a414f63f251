"""What a context and its model take on each device, from llama.cpp's log and the file's header.

This serves where `breakdown.py` cannot, as in a build by Microsoft's compiler.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence

from . import symbols
from .breakdown import Usage
from .devices import Device
from .header import read_header
from .library import log
from .model import Model

_MIB = 1 << 20
_RAM = -1  # its index among the places
_CACHED_LAYER = re.compile(r"layer +(\d+): dev = ")
_CACHE_SIZE = re.compile(r"(?::|layers = \d+,) size = +([\d.]+) MiB")  # It follows the layers of one cache.
_COMPUTE_BUFFER = re.compile(r"(\S+) compute buffer size = +([\d.]+) MiB")
_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.")


@contextlib.contextmanager
def recording_log() -> Iterator[list[str]]:
    lines: list[str] = []
    earlier_listener = log.listener
    log.listener = lines.append
    try:
        yield lines
    finally:
        log.listener = earlier_listener


def logged_breakdown(model: Model, lines: list[str], devices: Sequence[Device]) -> list[Usage]:
    """Return what `memory_breakdown` does. The lines are what was logged while the context was made."""
    places = _places_of_layers(model)
    weights = [0] * (len(devices) + 1)
    for place, size in _weights(model, places):
        weights[place] += size
    states = [0] * (len(devices) + 1)
    for place, size in (*_caches(lines, places), *_compute_buffers(lines, devices)):
        states[place] += size
    return [Usage(*sizes) for sizes in zip(weights, states)]


def _places_of_layers(model: Model) -> list[int]:
    """The index of each layer's device, with the output last. The devices take the last layers, in order."""
    counts = model.placement.offload.layers
    offloaded = [device for device, count in enumerate(counts) for _ in range(count)]
    in_ram = int(model.setting("block_count")) + 1 - len(offloaded)
    return [_RAM] * in_ram + offloaded


def _weights(model: Model, places: list[int]) -> Iterator[tuple[int, int]]:
    sizes = dict(model.header.tensor_bytes)
    for shard in model.shards[1:]:
        sizes |= read_header(shard).tensor_bytes
    if "output.weight" not in sizes and places[-1] != _RAM:  # The embeddings are then copied to serve as it.
        sizes["output.weight"] = sizes.get("token_embd.weight", 0)
    for name, size in sizes.items():
        if found := _LAYER_TENSOR.match(name):
            layer = int(found[1])
            stays = "exps" in name and layer in model.placement.offload.cpu_experts
            yield _RAM if stays else places[layer], size
        else:
            yield _RAM if "embd" in name else places[-1], size


def _caches(lines: list[str], places: list[int]) -> Iterator[tuple[int, int]]:
    """Only the whole size of a cache is logged, so its layers are taken to be alike."""
    layers = []
    for line in lines:
        if found := _CACHED_LAYER.search(line):
            layers.append(int(found[1]))
        elif found := _CACHE_SIZE.search(line):
            for layer in layers:
                yield places[layer], round(float(found[1]) * _MIB / len(layers))
            layers = []


def _compute_buffers(lines: list[str], devices: Sequence[Device]) -> Iterator[tuple[int, int]]:
    buffer_types = [symbols.ggml_backend_dev_buffer_type(device.handle) for device in devices]
    names = [symbols.ggml_backend_buft_name(buffer_type).decode() for buffer_type in buffer_types]
    for name, mebibytes in dict(_COMPUTE_BUFFER.findall("".join(lines))).items():
        yield names.index(name) if name in names else _RAM, round(float(mebibytes) * _MIB)
