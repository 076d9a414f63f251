"""Fitting models to the machine: what goes on which device, and how long a context the memory then holds."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..base import machine
from ..base.cores import usable_cores
from ..base.errors import SpecdecError
from ..base.limits import check_numbers
from ..base.machine import readable_size
from ..base.reporting import Reporter
from ..base.wording import Option
from ..llama.binding.devices import ON_CPU, Device, Offload, find_devices
from ..llama.binding.model import STOCK
from ..llama.binding.rpc import checked_endpoints
from ..llama.first_use.child import Probe
from ..llama.first_use.footprint import Footprint, load_footprint
from ..models.file import ModelFile

WORKING_BYTES = 250_000_000  # Python and its libraries
_DEVICE_RESERVE = 1 << 30  # at most, for the driver and other programs
_SHORT_EXCHANGE, _USUAL_CONTEXT = 1280, 4096  # tokens


@dataclass(frozen=True)
class Setup:
    """None means: fit the machine."""

    kernels: str = "auto"
    ctx: int | None = None
    threads: int | None = None
    gpu_layers: int | None = None
    rpc: str | Sequence[str] | None = ()
    expected_tokens: int = 0  # of prompt and answer, where that is known before loading
    remeasure: bool = False

    def __post_init__(self) -> None:
        if self.kernels not in ("auto", "stock"):
            raise SpecdecError(t"{Option('kernels')} must be auto or stock, not {self.kernels}")
        check_numbers(self)
        vars(self)["rpc"] = checked_endpoints(self.rpc)

    def with_defaults(self, file: ModelFile) -> Setup:
        """What was left open is taken from the model's Modelfile."""
        defaults = file.modelfile.setup_options
        if "ctx" in defaults:
            defaults["ctx"] = file.default_context
        return replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )


class Fit(NamedTuple):
    """One way to place a model."""

    file: ModelFile
    probe: Probe
    footprint: Footprint
    devices: list[Device]  # those of the footprint: none, or all of the room's

    def bytes_at(self, cells: int) -> list[int]:
        """On each device, and last in RAM."""
        return [
            weights + state for weights, state in zip(self.footprint.weights, self.footprint.state(cells))
        ]


@dataclass(frozen=True)
class Room:
    """The memory that is free for models."""

    devices: list[Device]
    ram: int

    @staticmethod
    def now(setup: Setup) -> Room:
        ram = machine.available_memory() - WORKING_BYTES

        def usable(device: Device) -> Device:
            free = device.free_bytes - min(_DEVICE_RESERVE, device.free_bytes // 8)
            return device._replace(free_bytes=max(min(free, ram * 7 // 8) if device.shares_ram else free, 0))

        return Room([] if setup.gpu_layers == 0 else [*map(usable, find_devices(setup.rpc or ()))], ram)

    def holds(self, fit: Fit, cells: int) -> bool:
        """On its devices."""
        return all(need <= device.free_bytes for need, device in zip(fit.bytes_at(cells)[:-1], self.devices))

    def less(self, ram: int) -> Room:
        return Room(self.devices, self.ram - ram)

    def after(self, fit: Fit, cells: int) -> Room:
        """Mapped weights in RAM are not taken off, since they can be paged."""
        needs = fit.bytes_at(cells)[:-1] or [0] * len(self.devices)
        devices = [
            each._replace(free_bytes=max(each.free_bytes - need, 0))
            for each, need in zip(self.devices, needs)
        ]
        unified = sum(need for each, need in zip(self.devices, needs) if each.shares_ram)
        return Room(devices, self.ram - unified - fit.footprint.state(cells)[-1])

    def affordable_tokens(self, fit: Fit) -> int:
        footprint, devices = fit.footprint, list(enumerate(self.devices[: len(fit.devices)]))
        unified = [index for index, each in devices if each.shares_ram]
        in_ram = footprint.most_cells(
            [*unified, -1], self.ram - sum(footprint.weights[index] for index in unified)
        )
        return min(
            [
                in_ram,
                *(
                    footprint.most_cells([index], each.free_bytes - footprint.weights[index])
                    for index, each in devices
                ),
            ]
        )


def planned_tokens(file: ModelFile, setup: Setup) -> int:
    """What devices must have room for. It rises in steps, so that like prompts get the same placement."""
    return setup.ctx or min(
        max(-(-setup.expected_tokens // _USUAL_CONTEXT), 1) * _USUAL_CONTEXT, file.trained_context
    )


def least_tokens(file: ModelFile, setup: Setup) -> int:
    """What the RAM must have room for."""
    return setup.ctx or min(_SHORT_EXCHANGE, file.trained_context)


def fits(file: ModelFile, head: ModelFile | None, setup: Setup, room: Room) -> Iterator[Fit]:
    """The most that the devices hold and then less and less. --gpu-layers gives one."""
    layers, cells = file.layers + 1, planned_tokens(file, setup)
    experts = sorted(
        {int(name.split(".")[1]) for name in file.tensor_bytes if name.startswith("blk.") and "exps" in name}
    )

    def at(level: int) -> Fit:
        """Levels first add layers without their experts, and then experts, evenly through the model."""
        kept = len(experts) - max(level - layers, 0)
        on_cpu = tuple(experts[index * len(experts) // kept] for index in range(kept))
        offload = Offload(tuple(setup.rpc or ()), _shared_out(min(level, layers), room.devices), on_cpu)
        return _fit(file, head, setup, offload if level else ON_CPU, room.devices if level else [])

    top = layers + len(experts) if any(each.free_bytes for each in room.devices) else 0
    if setup.gpu_layers is not None:
        experts, top = [], min(layers if setup.gpu_layers < 0 else setup.gpu_layers, top, layers)
        yield at(top)
        return
    level = top
    if top and not room.holds(at(top), cells):
        level = bisect_left(range(1, top), True, key=lambda each: not room.holds(at(each), cells))
    while level:
        yield at(level)
        level = level * 3 // 4
    yield at(0)


def check_memory(fit: Fit, setup: Setup, room: Room, reporter: Reporter) -> None:
    file, cells = fit.file, least_tokens(fit.file, setup)
    if setup.ctx and setup.ctx > file.trained_context:
        if "position_embd.weight" in file.tensor_bytes:  # llama.cpp would abort past its last row
            raise SpecdecError(
                f"{file.path.name} has learned {file.trained_context:,} positions, "
                f"so its context cannot be {setup.ctx:,}",
                t"lower {Option('ctx')}",
            )
        reporter.notice(
            f"The model was trained on {file.trained_context:,} tokens; past those its text may degrade."
        )
    for need, device in zip(fit.bytes_at(cells)[:-1], room.devices):
        if need > device.free_bytes:
            figures = f"{readable_size(need)} on {device.name}, which has {readable_size(device.free_bytes)}"
            raise SpecdecError(
                f"{file.path.name} needs {figures}", t"lower {Option('gpu_layers')} or {Option('ctx')}"
            )
    free, left = room.ram + WORKING_BYTES, room.after(fit, cells).ram
    if left < 0:
        figures = (
            f"{readable_size(free - left)} of memory besides its weights, and {readable_size(free)} is free"
        )
        raise SpecdecError(
            f"{file.path.name} needs {figures}", t"lower {Option('ctx')}", "choose a smaller model"
        )
    if left < (weights := fit.footprint.weights[-1]):
        figures = f"needs {readable_size(free - left + weights)}, and {readable_size(free)} is free"
        reporter.notice(
            f"The target {figures}; its weights will be read from disk again and again, which is slow."
        )


def _shared_out(layers: int, devices: list[Device]) -> tuple[int, ...]:
    """In proportion to their free memory."""
    totals = [0, *accumulate(each.free_bytes for each in devices)]
    return tuple(
        end - start for start, end in pairwise(round(layers * each / max(totals[-1], 1)) for each in totals)
    )


def _fit(
    file: ModelFile, head: ModelFile | None, setup: Setup, offload: Offload, devices: list[Device]
) -> Fit:
    kernels, threads = STOCK if devices else setup.kernels, setup.threads or usable_cores()
    shards, head_shards = ([str(path) for path in each.shards] if each else [] for each in (file, head))
    probe = Probe(shards, head_shards, threads, offload, kernels, yields_cores=not setup.threads)
    alone = probe if head is file else replace(probe, head_shards=[])
    footprint = load_footprint(alone, [each.name for each in devices]) or _estimate(file, offload)
    if head and head is not file:  # it goes where the last layers are
        footprint.weights[len(devices) - 1] += head.size
    return Fit(file, probe, footprint, devices)


def _estimate(file: ModelFile, offload: Offload) -> Footprint:
    """From the header, where llama.cpp gives no account."""
    shares = [count / (file.layers + 1) for count in (*offload.layers, file.layers + 1 - sum(offload.layers))]
    states = [
        [round(share * cells * file.cache_bytes_per_token) for share in shares]
        for cells in (0, _USUAL_CONTEXT)
    ]
    return Footprint([round(share * file.size) for share in shares], [0, _USUAL_CONTEXT], states)
