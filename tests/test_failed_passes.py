"""A pass that fails is an error, and leaves the session able to run the next one."""

import os
import shutil
from pathlib import Path

import pytest
from fakes import FakeModel, run, sequence

from specdec_cli import SpecdecError, open_session
from specdec_cli.engine.sampling import Sampling
from specdec_cli.kernels.workspace import Workspace
from specdec_cli.llama.binding.library import api

OPTIONS = {"max_tokens": 24, "seed": 1}


def fail_once(monkeypatch, owner, name, failure, after_calls):
    """Make a function call `failure` in its own place, once."""
    original = getattr(owner, name)
    calls = []

    def replacement(*arguments):
        calls.append(arguments)
        return failure() if len(calls) == after_calls + 1 else original(*arguments)

    monkeypatch.setattr(owner, name, replacement)


def run_out_of_memory():
    raise MemoryError


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_memory_error_in_the_hook_fails_one_pass(tiny, monkeypatch, kind):
    with open_session(tiny(kind), "none") as session:
        expected = session.generate("Hello", **OPTIONS).wait().token_ids
    with open_session(tiny(kind), "none") as session:
        fail_once(monkeypatch, Workspace, "reserve", run_out_of_memory, after_calls=2)
        with pytest.raises(SpecdecError, match="MemoryError"):
            session.generate("Hello", **OPTIONS).wait()
        assert session.generate("Hello", **OPTIONS).wait().token_ids == expected


@pytest.mark.parametrize("status", [1, -1, -2, -3])
def test_a_failed_decode_is_an_error_and_not_a_full_context(tiny, monkeypatch, status):
    with open_session(tiny(), plain=True) as session:
        expected = session.generate("Hello", **OPTIONS).wait().token_ids
        fail_once(monkeypatch, api, "llama_decode", lambda: status, after_calls=3)
        reply = session.generate("Hello", **OPTIONS)
        with pytest.raises(SpecdecError, match=f"status {status}"):
            reply.wait()
        assert reply.finish_reason is None
        assert session.generate("Hello", **OPTIONS).wait().token_ids == expected


def test_a_preempted_sequence_keeps_its_count_of_cached_tokens():
    sequences = [sequence(Sampling(), seed, tokens=60, prompt=(seed + 1, 2, 3)) for seed in range(2)]
    target = FakeModel(0, slots=2, cells=80)
    opened = []
    original = target.open
    target.open = lambda tokens, owner: opened.append(len(tokens)) or original(tokens)
    run(target, sequences)
    assert max(opened) > 3, "no sequence was sent back to wait"
    assert [one.reused for one in sequences] == [0, 0]


@pytest.mark.parametrize("during_a_pass", [False, True])
def test_a_file_that_is_cut_short_gives_an_error_and_no_text(tiny, tmp_path, monkeypatch, during_a_pass):
    model = shutil.copy(tiny(), tmp_path / "model.gguf")
    decode = api.llama_decode

    def cut_short_and_decode(*arguments):
        os.truncate(model, 100)
        return decode(*arguments)

    with open_session(model, "none") as session:
        session.generate("Hello", **OPTIONS).wait()
        if during_a_pass:
            monkeypatch.setattr(api, "llama_decode", cut_short_and_decode)
        else:
            os.truncate(model, 100)
        reply = session.generate("Goodbye", **OPTIONS)
        with pytest.raises(SpecdecError, match="changed while it was loaded"):
            reply.wait()
    assert reply.token_ids == []


def test_a_file_that_is_replaced_by_renaming_goes_on_serving(tiny, tmp_path):
    model = shutil.copy(tiny(), tmp_path / "model.gguf")
    with open_session(model, "none") as session:
        expected = session.generate("Hello", **OPTIONS).wait().token_ids
        Path(shutil.copy(tiny(seed=1), tmp_path / "new.gguf")).replace(model)
        assert session.generate("Hello", **OPTIONS).wait().token_ids == expected
