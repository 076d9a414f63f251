"""What is predicted of memory, and what is counted as room."""

import re
from pathlib import Path

import pytest

from specdec_cli import open_session
from specdec_cli.base import machine
from specdec_cli.llama.binding import library
from specdec_cli.llama.binding.context import Context
from specdec_cli.llama.binding.devices import Device
from specdec_cli.llama.cache.rollback import SNAPSHOTS, TREE
from specdec_cli.llama.cache.sizing import context_size
from specdec_cli.llama.first_use import profile
from specdec_cli.llama.first_use.child import HEAD_STAGE, Report
from specdec_cli.llama.first_use.footprint import Footprint
from specdec_cli.loading import fitting
from specdec_cli.loading.fitting import Fit, Room, Setup


@pytest.mark.parametrize("kind", ["llama", "gemma2", "deepseek2", "experts", "qwen35"])
def test_the_prediction_is_what_llama_cpp_then_allocates(tiny, monkeypatch, kind):
    lines = []
    with open_session(tiny(kind, context=50_000), "none") as session:
        target = session.target
        rollback = SNAPSHOTS if target.model.recurrent else TREE
        monkeypatch.setattr(library.log, "listener", lines.append)
        for cells in (3072, 40_960):
            lines.clear()
            Context(target.model, context_size(target.model, rollback, cells)).close()
            sizes = re.findall(r"(?:KV|RS|compute) buffer size = +([\d.]+) MiB", "".join(lines))
            assert sum(target.fit.footprint.state(cells)) == pytest.approx(
                sum(map(float, sizes)) * 2**20, rel=0.1
            )
    assert sum(target.fit.footprint.weights) == pytest.approx(target.file.size, rel=0.1)


def test_unified_memory_counts_once(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 1000 + fitting.WORKING_BYTES)
    fits = {}
    for unified in (False, True):
        monkeypatch.setattr(
            fitting, "find_devices", lambda _, unified=unified: [Device(0, "GPU", 8000, unified)]
        )
        room = Room.now(Setup())
        fits[unified] = room.affordable_tokens(
            Fit(None, None, Footprint([400, 0], [0, 1], [[0, 0], [10, 2]]), room.devices)
        )
    assert fits == {False: 500, True: 47}


@pytest.mark.parametrize(("is_a_mac", "fits_whole"), [(True, True), (False, False)])
def test_a_macs_budget_is_metals_own(monkeypatch, is_a_mac, fits_whole):
    monkeypatch.setattr(machine, "available_memory", lambda: 4_500_000_000)
    monkeypatch.setattr(machine, "is_apple_silicon", lambda: is_a_mac)
    monkeypatch.setattr(fitting, "find_devices", lambda _: [Device(0, "GPU", 11_450_000_000, True)])
    room = Room.now(Setup())
    footprint = Footprint([5_000_000_000, 300_000_000], [0, 4096], [[0, 0], [600_000_000, 20_000_000]])
    fit = Fit(None, None, footprint, room.devices)
    assert room.holds(fit, 4096) == fits_whole
    assert (room.after(fit, 4096).ram > 0) == fits_whole
    assert (room.affordable_tokens(fit) > 30_000) == fits_whole


@pytest.mark.parametrize(("free", "slots"), [(1000, 1), (1800, 5)])
def test_recurrent_states_take_at_most_half_of_what_is_left(free, slots):
    room = Room([Device(0, "GPU", free)], ram=10_000)
    fit = Fit(None, None, Footprint([800, 0], [256, 4096], [[100, 1], [200, 2]]), room.devices)
    assert room.affordable_states(fit, 4096) == slots


def test_a_containers_usage_counts_but_not_its_cached_files(tmp_path, monkeypatch):
    files = {"max": "1000", "current": "700", "stat": "anon 450\nactive_file 50\ninactive_file 200"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(machine, "_own_cgroups", lambda: [tmp_path])
    assert machine.available_memory() == 550


@pytest.mark.parametrize(("failures", "heads"), [(1, [False, True, True]), (2, [False, False, False])])
def test_a_passing_failure_is_not_kept(tiny, tmp_path, monkeypatch, failures, heads):
    left, ask = [Report(HEAD_STAGE, error="a bad moment")] * failures, profile.ask_child
    monkeypatch.setattr(
        profile, "ask_child", lambda *each: left.pop() if left and not each[1].failed else ask(*each)
    )
    monkeypatch.setattr(profile, "is_quiet_now", lambda _: False)
    (model := tmp_path / "model.gguf").write_bytes(Path(tiny("qwen35", head="with")).read_bytes())
    found = []
    for _ in heads:
        with open_session(model) as session:
            found.append(bool(session.target.head))
    assert found == heads
