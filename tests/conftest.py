import itertools
import json
import os
import signal
import sys
from typing import NamedTuple

import pytest
from hypothesis import settings
from tiny_models import CYCLE, write_model

# These are lazy, since llama.cpp looks for GPUs as it loads, and `pytest_configure` must come before that.
lazy from specdec_cli.base.reporting import SILENT
lazy from specdec_cli.cli.status import run_command
lazy from specdec_cli.drafters.assistant import AssistantDrafter
lazy from specdec_cli.drafters.head import BlockDrafter
lazy from specdec_cli.drafters.model import ModelDrafter
lazy from specdec_cli.engine.costs import Costs
lazy from specdec_cli.kernels.compiler import runnable_instruction_sets
lazy from specdec_cli.llama.first_use.profile import Profile
lazy from specdec_cli.models.reference import resolve

# A shell ignores Ctrl-C in background jobs, and the processes that we test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

SMALL_REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "GGML_METAL_DEVICES": "0", "GGML_VK_VISIBLE_DEVICES": ""}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run only test_devices.py, on this machine's GPU.")


def pytest_configure(config):
    """specdec offloads whatever it can, while most tests are about its own kernels."""
    if not config.getoption("gpu"):
        os.environ.update(NO_GPUS)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("gpu") and collection_path.match("test_*.py"):
        return collection_path.name != "test_devices.py"
    return None


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SPECDEC_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for name in [each for each in os.environ if each.startswith("SPECDEC_")]:
        if name not in ("SPECDEC_CACHE", "SPECDEC_ISA"):
            del os.environ[name]
    (settings_file := tmp_path_factory.mktemp("settings") / "config.toml").touch()
    os.environ["SPECDEC_CONFIG"] = str(settings_file)
    for isa in runnable_instruction_sets()[:1]:
        os.environ.setdefault("SPECDEC_ISA", isa.name)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a small model, written once for each set of arguments."""
    folder, numbers, written = tmp_path_factory.mktemp("models"), itertools.count(), {}

    def make(*arguments, **options):
        key = repr((arguments, options))
        if key not in written:
            written[key] = str(write_model(folder / f"tiny-{next(numbers)}.gguf", *arguments, **options))
        return written[key]

    return make


@pytest.fixture(scope="session")
def counter(tiny):
    """A model that answers with the visible ASCII characters in order."""
    return tiny(says=CYCLE)


@pytest.fixture(scope="session")
def real(private_cache):
    """The path of the real 135M model at a quant, downloaded and converted once."""
    return lambda quant="Q8_0": str(resolve(f"{SMALL_REAL_MODEL}:{quant}", SILENT).path)


@pytest.fixture
def eager(monkeypatch):
    """Make guesses look nearly free, so that any draft is used, and used alike on any machine."""
    monkeypatch.setattr(Profile, "costs", lambda *_, **__: Costs({1: 1.0, 32: 1.8}))
    monkeypatch.setattr(Profile, "agreement", lambda *_: 0.8)
    monkeypatch.setattr(Profile, "is_too_slow_for", lambda *_: False)
    for drafter in (ModelDrafter, BlockDrafter, AssistantDrafter):
        monkeypatch.setattr(drafter, "step_seconds", lambda *_: 0.01)
    monkeypatch.setattr(Costs, "per_token", 0.0)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def fails_with(self, *phrases, status=1):
        lines = [line for line in self.err.splitlines() if not line.startswith(("Compiling", "Downloading"))]
        assert (self.status, self.out, len(lines)) == (status, "", 1), self
        assert all(phrase in lines[0] for phrase in phrases), lines
        return True


@pytest.fixture
def specdec(capsys, monkeypatch, tmp_path_factory):
    """The command line, in this process."""

    def invoke(*arguments, stdin=b""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["specdec", *map(str, arguments)])
        (piped := tmp_path_factory.getbasetemp() / "stdin").write_bytes(stdin)
        with piped.open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            return Result(run_command(), *capsys.readouterr())

    return invoke
