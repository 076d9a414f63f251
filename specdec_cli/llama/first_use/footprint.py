"""The memory that a model will take. llama.cpp is asked, in a child process, without allocating any of it."""

import contextlib
import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ...base import storage
from ...base.errors import SpecdecError
from ..binding.breakdown import memory_breakdown
from ..binding.context import Context
from ..binding.devices import find_devices
from ..binding.library import api
from ..binding.model import Model
from ..cache.rollback import SNAPSHOTS, TREE
from ..cache.sizing import context_size, longest_full_window
from .child import MODEL_STAGE, Probe, answer_parent, ask_child, enter

_ACCOUNTING = "accounting"
_NO_LIMIT = 1 << 40


@dataclass
class Footprint:
    """Bytes on each device, and last in RAM."""

    weights: list[int]
    cells: list[int]  # sizes of context; between and past them, the rest grows in a straight line
    states: list[list[int]]  # all but the weights, for each size

    def state(self, cells: int) -> list[int]:
        index = min(sum(each < cells for each in self.cells[1:]), len(self.cells) - 2)
        share = max(cells - self.cells[index], 0) / (self.cells[index + 1] - self.cells[index])
        return [round(low + share * (high - low)) for low, high in zip(*self.states[index : index + 2])]

    def cell_bytes(self, long: bool) -> float:
        """A `long` context keeps only one window of its sliding-window layers."""
        first, second = (-2, -1) if long else (0, 1)
        return max(
            (sum(self.states[second]) - sum(self.states[first])) / (self.cells[second] - self.cells[first]), 1
        )

    def most_cells(self, places: list[int], room: int) -> int:
        """The context that these places together hold in so many bytes, as they do every smaller one."""
        points = [
            (cells, sum(state[each] for each in places)) for cells, state in zip(self.cells, self.states)
        ]
        for index, ((start, low), (end, high)) in enumerate(pairwise(points), 2):
            if high > room or index == len(points):
                return (
                    max(start + (room - low) * (end - start) // (high - low), 0)
                    if high > low
                    else _NO_LIMIT * (low <= room)
                )
        return 0


def load_footprint(probe: Probe, device_names: list[str]) -> Footprint | None:
    """None if llama.cpp cannot give an account on this system."""
    key = repr(("footprint", probe.identity, probe.offload, probe.kernels, device_names))
    if (stored := storage.read_entry("profiles", key)) is None:
        report = ask_child("footprint", probe, lambda _: None)
        if not report.result and report.stage != _ACCOUNTING:
            raise SpecdecError(str(report.error))
        storage.write_entry("profiles", key, stored := json.dumps(report.result).encode())
    return Footprint(**json.loads(stored)) if json.loads(stored) else None


def measure(probe: Probe) -> Footprint:
    paths = [Path(each) for each in probe.shards]
    with contextlib.closing(
        Model(paths, probe.placement, probe.head_shards == probe.shards, allocated=False)
    ) as model:
        devices = find_devices(probe.offload.rpc) if probe.placement.gpu_layers else []
        bend = int(longest_full_window(model)) if model.window else 4096
        sizes, usages = [256, bend, *[bend + 256] * bool(model.window), 4 * bend], []
        unused = api.ggml_backend_sched_eval_callback(
            lambda *_: False
        )  # in place of our kernels, which cost time to load
        for cells in sizes:
            shape = context_size(model, SNAPSHOTS if model.recurrent else TREE, cells)
            with contextlib.closing(Context(model, shape, observer=unused)) as context:
                enter(_ACCOUNTING)
                usages.append(memory_breakdown(context, devices))
                enter(MODEL_STAGE)
    return Footprint(
        [each.weights for each in usages[0]], sizes, [[each.state for each in usage] for usage in usages]
    )


if __name__ == "__main__":
    answer_parent(measure)
