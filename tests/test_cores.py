"""How many threads run, on made-up machines."""

import contextlib
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest

from specdec_cli import open_session
from specdec_cli.base import core_kinds, cores, machine
from specdec_cli.llama.binding.library import api
from specdec_cli.llama.binding.model import Model, Placement
from specdec_cli.llama.cache.rollback import TREE
from specdec_cli.llama.first_use import timing


@pytest.mark.parametrize(
    ("allowed", "files", "threads"),
    [
        (range(16), {}, 8),
        (range(4), {}, 2),
        ([0, 2], {}, 2),
        (range(16), {"/sys/fs/cgroup/box/cpu.max": "350000 100000"}, 3),
        (range(16), {"/sys/fs/cgroup/box/cpu.max": "20000 100000"}, 1),
        (range(16), {"/sys/devices/cpu_core/cpus": "0-9,12"}, 6),
        ([14, 15], {"/sys/devices/cpu_core/cpus": "0-9"}, 1),
        (
            range(16),
            {f"/sys/devices/system/cpu/cpu{n}/cpu_capacity": "1024" if n < 4 else "400" for n in range(16)},
            2,
        ),
    ],
)
def test_threads_fit_affinity_hyperthreads_quota_and_performance_cores(monkeypatch, allowed, files, threads):
    files |= {
        f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": str(cpu // 2 + 1)
        for cpu in range(16)
    }
    files |= {"/proc/self/cgroup": "0::/box/inner"}
    monkeypatch.setattr(machine, "read", lambda path: files.get(path.as_posix(), ""))
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical=True: 16 if logical else 8)
    monkeypatch.setattr(cores, "_allowed_cpus", lambda: list(allowed))
    assert cores.usable_cores() == threads


def test_linux_offers_each_slower_kind_of_core_in_turn(monkeypatch):
    capacities = [1024, 855, 855, 600, 600, 200, 200, 200]
    files = {
        f"/sys/devices/system/cpu/cpu{cpu}/cpu_capacity": str(size) for cpu, size in enumerate(capacities)
    }
    monkeypatch.setattr(machine, "read", lambda path: files.get(path.as_posix(), ""))
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical=True: 8)
    monkeypatch.setattr(cores, "_allowed_cpus", lambda: list(range(8)))
    assert cores.thread_choices() == [3, 5, 8]


def test_a_mac_lists_its_levels_of_cores(monkeypatch):
    told = {"hw.nperflevels": 2, "hw.perflevel0.physicalcpu": 4, "hw.perflevel1.physicalcpu": 6}
    monkeypatch.setattr(core_kinds.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(machine, "sysctl", lambda key: told.get(key, 0))
    assert core_kinds.cores_of_each_kind([]) == [4, 6]


def test_windows_gives_each_core_a_class(monkeypatch):
    """Two fast cores have two hyperthreads each, and eight slow ones follow."""
    records = b""
    for cpu in range(12):
        core = cpu // 2 * 2 if cpu < 4 else cpu
        speed_class = 1 if cpu < 4 else 0
        records += struct.pack("<IIIH6BIQ", 32, 0, 256 + cpu, 0, cpu, core, 0, 0, speed_class, 0, 0, 0)
    monkeypatch.setattr(core_kinds.platform, "system", lambda: "Windows")
    monkeypatch.setattr(core_kinds, "_cpu_sets", lambda: records)
    assert core_kinds.cores_of_each_kind(list(range(12))) == [2, 8]
    assert core_kinds.cores_of_each_kind([0, 1, 5]) == [1, 1]


@pytest.mark.parametrize(("seconds", "best"), [((10, 9.5, 12), 1), ((10, 6, 5.8), 2), ((10, 9.5, 7), 3)])
def test_slow_cores_join_only_if_a_pass_gets_clearly_faster(tiny, monkeypatch, seconds, best):
    monkeypatch.setattr(timing, "time_pass", lambda cache, _: seconds[cache.model.placement.threads - 1])
    with contextlib.closing(Model([Path(tiny())], Placement(1, yields_cores=True))) as model:
        chosen = timing.on_fastest_threads(model, TREE, [1, 2, 3, 4], [1, 2, 3])
    assert chosen.placement == Placement(best, yields_cores=True)


@pytest.fixture
def laptop(monkeypatch):
    """Eight CPUs. `passing` lets a tenth of a second go by with other programs busy, and starts a pass."""
    state = SimpleNamespace(clock=0.0, others=0.0, niced=0.0)
    monkeypatch.setattr(cores, "_allowed_cpus", lambda: list(range(8)))
    monkeypatch.setattr(cores, "perf_counter", lambda: state.clock)
    monkeypatch.setattr(cores.Crowding, "_usage", lambda _: cores._Usage(**vars(state)))
    monkeypatch.setattr(cores, "sleep", lambda seconds: setattr(state, "clock", state.clock + seconds))
    governor = cores.Governor()
    with governor.threads(8):
        pass

    def passing(busy, niced=0, most=8, seconds=0.1):
        state.clock += seconds
        state.others += (busy + niced) * seconds
        state.niced += niced * seconds
        with governor.threads(most) as threads:
            return threads

    return SimpleNamespace(passing=passing, governor=governor)


def test_threads_follow_the_load_both_ways(laptop):
    assert [laptop.passing(busy) for busy in (3, 0.2, 1, 7.9, 2, 0)] == [5, 8, 7, 1, 6, 8]
    assert laptop.passing(3, most=4) == 4


def test_a_load_that_ended_during_a_pause_costs_no_thread(laptop):
    assert laptop.passing(6, seconds=5) == 8


def test_a_niced_program_loses_its_core_only_if_it_steps_aside(laptop):
    assert [laptop.passing(0, niced) for niced in (4, 0.1, 0.1)] == [8, 8, 8]
    stubborn = [laptop.passing(0, niced=4) for _ in range(200)]
    assert set(stubborn) == {4, 8} and stubborn.count(8) < 6


def test_passes_on_two_threads_share_the_cores(laptop):
    laptop.passing(0)
    with laptop.governor.threads(8), laptop.governor.threads(8) as second:
        assert second == 4


@pytest.mark.parametrize(("asked", "expected"), [(None, {1, 2}), (2, {2})])
def test_threads_that_change_during_a_reply_change_no_token(tiny, monkeypatch, asked, expected):
    with open_session(tiny(), plain=True, threads=1) as single:
        alone = single.generate("Hi", seed=1, max_tokens=30).wait().token_ids
    monkeypatch.setattr("specdec_cli.loading.fitting.usable_cores", lambda: 2)
    monkeypatch.setattr(cores, "_WINDOW", 1e9)
    with open_session(tiny(), plain=True, threads=asked) as session:
        reply = session.generate("Hi", seed=1, max_tokens=30)
        seen = set()
        for number, _ in enumerate(reply.rounds()):
            seen.add(api.llama_n_threads(session.engines.cache.context.handle))
            monkeypatch.setattr(cores.governor, "_free", 1 + number % 2)
    assert (seen, reply.token_ids) == (expected, alone)
