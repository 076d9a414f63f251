"""The memory that a model will take. llama.cpp is asked, in a child process, without allocating any of it."""

import bisect
import contextlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from ...base import storage
from ..binding import symbols
from ..binding.breakdown import memory_breakdown
from ..binding.context import Context
from ..binding.devices import find_devices
from ..binding.library import api
from ..binding.logged_breakdown import logged_breakdown, recording_log
from ..binding.model import Model
from ..cache.rollback import SNAPSHOTS, TREE
from ..cache.sizing import context_size, longest_full_window
from .child import MODEL_STAGE, Probe, answer_parent, enter
from .parent import ask_child

_ACCOUNTING_STAGE = "accounting"
_NO_LIMIT = 1 << 40


@dataclass
class Footprint:
    """A model's memory in bytes. A list of bytes has an entry for each device, and a last one for the RAM.

    It is measured at a few sizes of context. Between and past those, it grows in a straight line.
    """

    weights: list[int]
    cells: list[int]  # the sizes of context that were measured, smallest first
    states: list[list[int]]  # for each of those sizes, all the bytes but the weights

    def state(self, cells: int) -> list[int]:
        """Return the bytes that a context of this size takes beside the weights."""
        upper = bisect.bisect_left(self.cells, cells, 1, len(self.cells) - 1)
        lower = upper - 1
        share = max(cells - self.cells[lower], 0) / (self.cells[upper] - self.cells[lower])
        return [
            round(low + share * (high - low)) for low, high in zip(self.states[lower], self.states[upper])
        ]

    def cell_bytes(self, long: bool) -> float:
        """Return the bytes of one more cell.

        In a `long` context, sliding-window layers keep only their window, so a cell costs less.
        """
        lower = len(self.cells) - 2 if long else 0
        upper = lower + 1
        added_bytes = sum(self.states[upper]) - sum(self.states[lower])
        added_cells = self.cells[upper] - self.cells[lower]
        return max(added_bytes / added_cells, 1)

    def most_cells(self, places: list[int], room: int) -> int:
        """Return the size up to which every context fits in `room` bytes, summed over these places.

        A place is an index into the lists of bytes.
        """
        totals = [sum(state[place] for place in places) for state in self.states]
        upper = 1
        while upper < len(totals) - 1 and totals[upper] <= room:
            upper += 1
        lower = upper - 1
        added_bytes = totals[upper] - totals[lower]
        added_cells = self.cells[upper] - self.cells[lower]
        if added_bytes <= 0:
            return _NO_LIMIT if totals[lower] <= room else 0
        return max(self.cells[lower] + (room - totals[lower]) * added_cells // added_bytes, 0)


def load_footprint(probe: Probe, device_names: list[str]) -> Footprint:
    key = repr(("footprint", probe.identity, probe.offload, probe.kernels, device_names))
    stored = storage.read_entry("profiles", key)
    if stored is None:
        report = ask_child("footprint", probe, lambda *_: None)
        if not report.result and report.stage == _ACCOUNTING_STAGE:
            failed = {_ACCOUNTING_STAGE: str(report.failure())}
            report = ask_child("footprint", replace(probe, failed=failed), lambda *_: None)
        if not report.result:
            raise report.failure()
        stored = json.dumps(report.result).encode()
        storage.write_entry("profiles", key, stored)
    return Footprint(**json.loads(stored))


def measure(probe: Probe) -> Footprint:
    shards = [Path(shard) for shard in probe.shards]
    has_own_head = probe.head_shards == probe.shards
    # With an observer, a context does not load our kernels, which would only cost time here.
    idle_observer = api.ggml_backend_sched_eval_callback(lambda *_: False)
    with contextlib.closing(Model(shards, probe.placement, has_own_head, allocated=False)) as model:
        devices = find_devices(probe.offload.rpc) if probe.placement.gpu_layers else []
        # A hybrid in our own memory keeps fewer states than llama.cpp's snapshots, so this is a bound for it.
        rollback = SNAPSHOTS if model.recurrent else TREE
        sizes = _sizes_to_measure(model)
        has_account = symbols.llama_get_memory_breakdown and _ACCOUNTING_STAGE not in probe.failed
        states = []
        for cells in sizes:
            with recording_log() as lines:
                context = Context(model, context_size(model, rollback, cells), observer=idle_observer)
            with contextlib.closing(context):
                enter(_ACCOUNTING_STAGE)
                if has_account:
                    usages = memory_breakdown(context, devices)
                else:
                    usages = logged_breakdown(model, lines, devices)
                enter(MODEL_STAGE)
            states.append([usage.state for usage in usages])
    return Footprint([usage.weights for usage in usages], sizes, states)


def _sizes_to_measure(model: Model) -> list[int]:
    if not model.window:
        return [256, 4096, 4 * 4096]
    # Past this size, sliding-window layers keep only their window, so both sides of it are measured.
    bend = int(longest_full_window(model))
    return [256, bend, bend + 256, 4 * bend]


if __name__ == "__main__":
    answer_parent(measure)
