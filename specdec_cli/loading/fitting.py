"""Fitting models to the machine: what goes on which device, and how long a context the memory then holds."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..base import machine
from ..base.cores import usable_cores
from ..base.errors import SpecdecError
from ..base.machine import readable_size
from ..base.reporting import Reporter
from ..base.wording import Option
from ..llama.binding.devices import ON_CPU, Device, Offload, find_devices
from ..llama.binding.model import STOCK
from ..llama.first_use.child import Probe
from ..llama.first_use.footprint import Footprint, load_footprint
from ..llama.setup_options import SetupOptions
from ..models.file import ModelFile

WORKING_BYTES = 250_000_000  # Python and its libraries
_DEVICE_RESERVE = 1 << 30  # at most, for the driver and other programs
_SHORT_EXCHANGE = 1280  # tokens
_USUAL_CONTEXT = 4096  # tokens


@dataclass(frozen=True, kw_only=True)
class Setup(SetupOptions):
    """The user's options for loading, and what a command knows besides."""

    expected_tokens: int = 0  # of prompt and answer, where that is known before loading
    remeasure: bool = False

    def with_defaults(self, file: ModelFile) -> Setup:
        """Options that were left open are taken from the model's Modelfile."""
        defaults = file.modelfile.setup_options
        if "ctx" in defaults:
            defaults["ctx"] = file.default_context
        left_open = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **left_open)


class Fit(NamedTuple):
    """One way to place a model."""

    file: ModelFile
    probe: Probe
    footprint: Footprint
    devices: list[Device]  # those of the footprint: none, or all of the room's

    def bytes_at(self, cells: int) -> list[int]:
        """The bytes that it needs with a cache of this many cells: on each device, and last in RAM."""
        states = self.footprint.state(cells)
        return [weights + state for weights, state in zip(self.footprint.weights, states)]

    def device_bytes_at(self, cells: int) -> list[int]:
        return self.bytes_at(cells)[:-1]


@dataclass(frozen=True)
class Room:
    """The memory that is free for models."""

    devices: list[Device]
    ram: int

    @staticmethod
    def now(setup: Setup) -> Room:
        ram = machine.available_memory() - WORKING_BYTES
        if setup.gpu_layers == 0:
            return Room([], ram)
        found = find_devices(setup.rpc)
        devices = [_less_reserve(device) for device in found]
        shared = [device.free_bytes for device in found if device.shares_ram]
        if shared and machine.is_apple_silicon():
            # macOS frees memory to give Metal its budget, though it counts little of that as available.
            return Room(devices, max(ram, *shared))
        return Room([_within_ram(device, ram) for device in devices], ram)

    def holds(self, fit: Fit, cells: int) -> bool:
        """Whether each device has room for its share. The RAM is not looked at."""
        needs = fit.device_bytes_at(cells)
        return all(need <= device.free_bytes for need, device in zip(needs, self.devices))

    def less(self, ram: int) -> Room:
        return Room(self.devices, self.ram - ram)

    def after(self, fit: Fit, cells: int) -> Room:
        """The room that is left beside a model. Its weights in RAM do not count, since they can be paged."""
        needs = fit.device_bytes_at(cells) or [0] * len(self.devices)
        ram = self.ram - fit.footprint.state(cells)[-1]
        devices = []
        for device, need in zip(self.devices, needs):
            devices.append(device._replace(free_bytes=max(device.free_bytes - need, 0)))
            if device.shares_ram:
                ram -= need
        return Room(devices, ram)

    def affordable_tokens(self, fit: Fit) -> int:
        """The longest context that the RAM and every device can hold beside the weights."""
        footprint = fit.footprint
        limits = []
        ram = self.ram
        places_in_ram = []
        for index, device in enumerate(self.devices[: len(fit.devices)]):
            limits.append(footprint.most_cells([index], device.free_bytes - footprint.weights[index]))
            if device.shares_ram:
                places_in_ram.append(index)
                ram -= footprint.weights[index]
        places_in_ram.append(-1)  # A footprint's last place is the RAM itself.
        limits.append(footprint.most_cells(places_in_ram, ram))
        return min(limits)

    def affordable_states(self, fit: Fit, cells: int) -> int:
        """How many sequences can each have a recurrent state, in half of what a context of this size leaves.

        A state takes no more than the whole of the smallest context.
        """
        left = self.after(fit, cells)
        free = [*(device.free_bytes for device in left.devices[: len(fit.devices)]), left.ram]
        further = min(room // max(2 * state, 1) for room, state in zip(free, fit.footprint.state(0)))
        return 1 + max(further, 0)


def _less_reserve(device: Device) -> Device:
    return device._replace(free_bytes=device.free_bytes - min(_DEVICE_RESERVE, device.free_bytes // 8))


def _within_ram(device: Device, ram: int) -> Device:
    if not device.shares_ram:
        return device
    return device._replace(free_bytes=max(min(device.free_bytes, ram * 7 // 8), 0))


def planned_tokens(file: ModelFile, setup: Setup) -> int:
    """The context that devices must have room for. It rises in steps, so like prompts get one placement."""
    if setup.ctx:
        return setup.ctx
    steps = max(math.ceil(setup.expected_tokens / _USUAL_CONTEXT), 1)
    return min(steps * _USUAL_CONTEXT, file.trained_context)


def least_tokens(file: ModelFile, setup: Setup) -> int:
    """The context that the RAM must have room for."""
    return setup.ctx or min(_SHORT_EXCHANGE, file.trained_context)


def fits(file: ModelFile, head: ModelFile | None, setup: Setup, room: Room) -> Iterator[Fit]:
    """Yield the placement that puts the most on the devices, and then ones that put less and less there.

    If the setup says how many layers go on the GPU, that is the only placement.
    """
    layers = file.layers + 1  # The output layer counts too.
    cells = planned_tokens(file, setup)
    expert_layers = _layers_with_experts(file) if setup.gpu_layers is None else []

    def at(level: int) -> Fit:
        """Higher levels add layers without their experts, and then experts from evenly spaced layers."""
        if level == 0:
            return _fit(file, head, setup, ON_CPU, [])
        staying = len(expert_layers) - max(level - layers, 0)
        on_cpu = tuple(expert_layers[index * len(expert_layers) // staying] for index in range(staying))
        offload = Offload(setup.rpc, _shared_out(min(level, layers), room.devices), on_cpu)
        return _fit(file, head, setup, offload, room.devices)

    has_device_memory = any(device.free_bytes for device in room.devices)
    top = layers + len(expert_layers) if has_device_memory else 0
    if setup.gpu_layers is not None:
        yield at(top if setup.gpu_layers < 0 else min(setup.gpu_layers, top))
        return
    level = top
    if top and not room.holds(at(top), cells):
        level = bisect_left(range(1, top), True, key=lambda tried: not room.holds(at(tried), cells))
    while level:
        yield at(level)
        level = level * 3 // 4
    yield at(0)


def _layers_with_experts(file: ModelFile) -> list[int]:
    names = [name for name in file.tensor_bytes if name.startswith("blk.") and "exps" in name]
    return sorted({int(name.split(".")[1]) for name in names})


def check_memory(fit: Fit, setup: Setup, room: Room, reporter: Reporter) -> None:
    """Refuse a setup that the model or the machine cannot meet, and warn of one that it meets badly."""
    cells = least_tokens(fit.file, setup)
    _check_context(fit.file, setup, reporter)
    if setup.gpu_layers and not room.devices:
        reporter.notice("Layers on a GPU were asked for, but llama.cpp finds no GPU, so all run on the CPU.")
    _check_devices(fit, cells, room)
    _check_ram(fit, cells, room, reporter)


def _check_context(file: ModelFile, setup: Setup, reporter: Reporter) -> None:
    trained = file.trained_context
    if setup.ctx is None or setup.ctx <= trained:
        return
    if "position_embd.weight" in file.tensor_bytes:  # llama.cpp would abort past its last row
        raise SpecdecError(
            f"{file.path.name} has learned {trained:,} positions, so its context cannot be {setup.ctx:,}",
            t"lower {Option('ctx')}",
        )
    reporter.notice(f"The model was trained on {trained:,} tokens; past those its text may degrade.")


def _check_devices(fit: Fit, cells: int, room: Room) -> None:
    for need, device in zip(fit.device_bytes_at(cells), room.devices):
        if need > device.free_bytes:
            free = readable_size(device.free_bytes)
            raise SpecdecError(
                f"{fit.file.path.name} needs {readable_size(need)} on {device.name}, which has {free}",
                t"lower {Option('gpu_layers')} or {Option('ctx')}",
            )


def _check_ram(fit: Fit, cells: int, room: Room, reporter: Reporter) -> None:
    free = room.ram + WORKING_BYTES
    besides_weights = free - room.after(fit, cells).ram
    if besides_weights > free:
        raise SpecdecError(
            f"{fit.file.path.name} needs {readable_size(besides_weights)} of memory besides its weights, "
            f"and {readable_size(free)} is free",
            t"lower {Option('ctx')}",
            "choose a smaller model",
        )
    needed = besides_weights + fit.footprint.weights[-1]
    if needed > free:
        reporter.notice(
            f"The target needs {readable_size(needed)}, and {readable_size(free)} is free; "
            "its weights will be read from disk again and again, which is slow."
        )


def _shared_out(layers: int, devices: list[Device]) -> tuple[int, ...]:
    """How many layers each device gets, in proportion to its free memory."""
    totals = [0, *accumulate(device.free_bytes for device in devices)]
    boundaries = [round(layers * total / max(totals[-1], 1)) for total in totals]
    return tuple(end - start for start, end in pairwise(boundaries))


def _fit(
    file: ModelFile, head: ModelFile | None, setup: Setup, offload: Offload, devices: list[Device]
) -> Fit:
    kernels = STOCK if devices else setup.kernels
    threads = setup.threads or usable_cores()
    shards = [str(path) for path in file.shards]
    head_shards = [str(path) for path in head.shards] if head else []
    probe = Probe(
        shards, head_shards, threads, offload, kernels, not setup.threads, cache_type=setup.cache_type
    )
    alone = probe if head is file else replace(probe, head_shards=[])
    footprint = load_footprint(alone, [device.name for device in devices])
    if head and head is not file:  # A head in a file of its own goes where the last layers are.
        footprint.weights[len(devices) - 1] += head.size
    return Fit(file, probe, footprint, devices)
