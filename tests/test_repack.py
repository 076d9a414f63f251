"""Repacked weights: the same bits, and copied only where that pays."""

import ctypes
import itertools
import os
import shutil
from dataclasses import replace

import numpy as np
import psutil
import pytest
from ggml_nodes import guarded, run, tensor, weight_tensor
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import NATIVE, QUANTISED, every_set, multiply, quick, random_operands, random_weights, seeds

from specdec_cli import open_session
from specdec_cli.base import machine, storage
from specdec_cli.engine.prefill import logits_of
from specdec_cli.engine.tree import chain
from specdec_cli.kernels import repack
from specdec_cli.kernels.formats import FORMATS
from specdec_cli.kernels.ggml import CustomOp, KernelsUnavailable
from specdec_cli.kernels.matmul import Matmul
from specdec_cli.kernels.repack import Repacker
from specdec_cli.kernels.schedule import Schedule
from specdec_cli.llama import stored_copy
from specdec_cli.llama.first_use import kernel_tuning, race
from specdec_cli.loading import fitting


@every_set
@pytest.mark.parametrize("name", QUANTISED)
@quick
@given(seed=seeds, rows=st.integers(1, 300), width=st.integers(1, 60), threads=st.sampled_from([1, 3]))
def test_a_copy_gives_the_same_bits(isa, name, seed, rows, width, threads):
    blocks, inputs = random_operands(seed, name, rows, width)
    expected = multiply(isa, name, blocks, inputs)
    weights = weight_tensor(blocks, FORMATS[name])
    node = tensor(guarded(np.zeros_like(expected)), weights, tensor(inputs))
    repacker = Repacker(isa, threads, 0.2)
    kernel = Matmul.serving(node, False, Schedule(winograd=True))
    copy = repacker.enrol(weights, kernel)
    repacker.finish()

    blocks[...] = 0
    CustomOp.from_buffer(node.op_params).copy = ctypes.addressof(copy)
    assert np.array_equal(run(kernel.on_copy, isa, node, threads), expected)


@pytest.fixture
def slow_copying(monkeypatch):
    """A repacker and its one copy, which takes ten bursts of a second each."""
    blocks, _ = random_weights(np.random.default_rng(0), "Q8_0", (320,), 512)
    monkeypatch.setattr(repack, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr(repack, "_PIECE_BYTES", blocks.nbytes // 10)
    monkeypatch.setattr(repack, "_BURST_BYTES", 1)
    repacker = Repacker(NATIVE[0], 1, saving=0.2)
    yield repacker, repacker.enrol(weight_tensor(blocks, FORMATS["Q8_0"]), Matmul("Q8_0", 512))
    del blocks  # it had to last until now


@pytest.mark.parametrize(("seconds", "least", "most"), [(4.0, 2, 10), (0.1, 960, 970)])
def test_copying_waits_until_the_passes_would_earn_it_back(slow_copying, seconds, least, most):
    repacker, copy = slow_copying
    passes = next(count for count in range(1, 1000) if repacker.after_pass(seconds) or copy.kernel)
    assert least <= passes <= most


def test_nothing_is_copied_after_stopping(slow_copying):
    repacker, copy = slow_copying
    repacker.after_pass(0.1)
    repacker.stop()
    repacker.after_pass(1000.0)
    assert not copy.kernel


def test_copying_pauses_while_memory_is_short(slow_copying, monkeypatch):
    repacker, copy = slow_copying
    with monkeypatch.context() as short:
        short.setattr(machine, "available_memory", lambda: 300_000)
        repacker.finish()
    assert not repacker.copied_bytes
    repacker.finish()
    assert copy.kernel


@pytest.fixture
def repacking(monkeypatch):
    """Make repacking seem worthwhile, whatever this machine's timing said."""
    measured = race.load_profile
    monkeypatch.setattr(race, "load_profile", lambda *args: replace(measured(*args), repack_saving=0.2))


def test_a_graph_in_use_goes_over_to_the_copies(real, repacking, monkeypatch):
    monkeypatch.setattr(Repacker, "after_pass", lambda *_: None)
    with open_session(real("Q4_K_M"), "none", repack_cache=0) as session:
        cache = session.engines.cache
        repacker = session.target.model.repacker

        def logits():
            cache.forget()
            return logits_of(cache, [5], chain(5, [6, 7]))

        before = logits()
        repacker.finish()
        assert np.array_equal(logits(), before)
        repacker._memory[0][...] = 0
        assert not np.array_equal(logits(), before)


def test_the_copies_take_the_files_place_in_memory(real, repacking, tmp_path):
    path = str(shutil.copy(real(), tmp_path / "model.gguf"))
    with open_session(path, "none", repack_cache=0) as session:
        session.generate("Count to ten.", max_tokens=4).wait()
        repacker = session.target.model.repacker
        repacker.finish()
        resident = sum(region.rss for region in psutil.Process().memory_maps() if region.path == path)
        assert resident < 0.5 * repacker.copied_bytes <= 0.5 * session.target.file.size


def test_a_model_with_little_memory_to_spare_stays_in_its_file(real, repacking, monkeypatch):
    for spare, repacks in ((300_000_000, False), (3_000_000_000, True)):
        monkeypatch.setattr(machine, "available_memory", lambda spare=spare: fitting.WORKING_BYTES + spare)
        with open_session(real(), "none") as session:
            assert bool(session.target.model.repacker) == repacks


def test_a_wrong_copy_fails_the_first_use_check(real, monkeypatch):
    monkeypatch.setattr(repack, "_copy", lambda _, piece: piece.destination.fill(0))
    monkeypatch.setattr(kernel_tuning, "_WORTH_REPACKING", -100)
    with open_session(real(), "none") as session, pytest.raises(KernelsUnavailable, match="repacked"):
        kernel_tuning.tune_kernels(session.target.model)


def stored_copies():
    return list((storage.cache_root() / "repacked").glob("*.weights"))


@pytest.fixture
def own_copies(real, repacking, monkeypatch):
    """The real model's path, with no copy stored yet and a disk that always has room."""
    monkeypatch.setattr(stored_copy, "_SPARE_DISK_BYTES", 0)
    shutil.rmtree(storage.cache_root() / "repacked", ignore_errors=True)
    return real("Q4_K_M")


def answer(path, **setup):
    with open_session(path, plain=True, **setup) as session:
        reply = session.generate("Count to ten.", max_tokens=6, seed=1, logprobs=1).wait()
        repacker = session.target.model.repacker
        return reply.logprobs, len(repacker._stored) > 0 and not repacker.copied_bytes


def test_a_stored_copy_serves_from_the_first_pass_and_is_written_again_after_damage(own_copies):
    expected, is_stored = answer(own_copies, repack_cache=0)
    assert not is_stored and not stored_copies()
    assert answer(own_copies) == (expected, True)
    [copy] = stored_copies()
    written = copy.stat().st_mtime_ns
    assert answer(own_copies) == (expected, True) and copy.stat().st_mtime_ns == written
    with copy.open("r+b") as file:
        file.write(bytes(5_000_000))
    assert answer(own_copies) == (expected, True)
    assert copy in storage.cached_files()


def test_stored_copies_keep_to_their_cap_and_only_an_idle_one_makes_way(own_copies, tmp_path):
    other = str(shutil.copy(own_copies, tmp_path / "other.gguf"))
    assert answer(own_copies, repack_cache=0.15)[1]
    [first] = stored_copies()
    assert not answer(other, repack_cache=0.15)[1] and stored_copies() == [first]
    os.utime(first.with_suffix(".entry"), (0, 0))
    assert answer(other, repack_cache=0.15)[1]
    assert len(stored_copies()) == 1 and not first.exists()
