"""An error from the first-use check's child process can still be worded by each interface."""

import os
from pathlib import Path

import pytest

import specdec_cli
from specdec_cli.base.errors import ServerLost, SpecdecError
from specdec_cli.llama.binding.devices import ON_CPU
from specdec_cli.llama.first_use import parent
from specdec_cli.llama.first_use.child import HEAD_STAGE, Probe

PROBE = Probe(["model.gguf"], [], 1, ON_CPU, "stock", False)
CHILD = """
from specdec_cli.base.errors import *
from specdec_cli.base.wording import Option
from specdec_cli.llama.first_use.child import HEAD_STAGE, answer_parent, enter, show

def measure(probe):
    enter(HEAD_STAGE)
    show("Trying", 0.5)
    raise KIND(t"{12345:,} cells exceed {Option('ctx')}", t"set {Option('gpu_layers', 0)}", "close programs")

answer_parent(measure)
"""


@pytest.fixture
def ask_failing_child(tmp_path, monkeypatch):
    def ask(kind, announce, first=""):
        (tmp_path / "children").mkdir()
        (tmp_path / "children" / "failing.py").write_text(first + CHILD.replace("KIND", kind.__name__))
        folders = (tmp_path, Path(specdec_cli.__file__).parent.parent)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
        monkeypatch.setattr(parent, "__package__", "children")
        return parent.ask_child("failing", PROBE, announce)

    return ask


def test_options_and_remedies_arrive(ask_failing_child):
    shown = []
    report = ask_failing_child(SpecdecError, lambda *progress: shown.append(progress))
    assert shown == [("Trying", 0.5)] and report.stage == HEAD_STAGE
    error = report.failure()
    assert str(error) == "12,345 cells exceed ctx; set gpu_layers=0, or close programs"
    in_capitals = error.worded(lambda option: option.name.upper())
    assert in_capitals == "12,345 cells exceed CTX; set GPU_LAYERS, or close programs"
    assert error.worded(lambda option: None) == "12,345 cells exceed ctx; close programs"


def test_a_crash_with_no_message_names_its_signal(ask_failing_child):
    report = ask_failing_child(SpecdecError, print, first="import os; os.kill(os.getpid(), 11)")
    assert report.crashed
    assert "crashed on model.gguf: Segmentation fault" in str(report.failure())


def test_a_lost_server_is_raised_with_its_remedies(ask_failing_child):
    with pytest.raises(ServerLost) as raised:
        ask_failing_child(ServerLost, lambda *_: None)
    assert len(raised.value.remedies) == 2
