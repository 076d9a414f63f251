"""Fitting models to devices, and devices that fail. llama.cpp's RPC servers on loopback are the devices."""

import json
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from processes import start
from rpc_server import HAS_RPC, rpc_server, two_servers

from specdec_cli import open_session
from specdec_cli.engine.costs import Costs
from specdec_cli.llama.binding import rpc, symbols
from specdec_cli.llama.binding.devices import Offload
from specdec_cli.llama.binding.model import Placement
from specdec_cli.llama.first_use import checks, profile, timing
from specdec_cli.llama.first_use.child import MODEL_STAGE, Probe, Report
from specdec_cli.llama.first_use.footprint import Footprint
from specdec_cli.llama.first_use.parent import ask_child

needs_rpc = pytest.mark.skipif(not HAS_RPC, reason="llama.cpp was built without RPC")
MIB = 1 << 20


@pytest.fixture(scope="module")
def two():
    with two_servers() as endpoints:
        yield endpoints


def placed(specdec, model, endpoints, *options):
    return specdec("inspect", "-m", model, "-md", "none", "--rpc", endpoints, "--json", *options).json


@needs_rpc
def test_layers_make_room_for_the_context_or_the_prompt(specdec, tiny):
    model = tiny(context=100_000)
    with rpc_server(20 * MIB) as (endpoint, _):
        short, long = (placed(specdec, model, endpoint, *options) for options in ((), ("-c", 60_000)))
        assert [device["layers"] for device in short["device_memory"]] == [3]
        assert 4096 < short["context"] < 30_000
        assert sum(device["layers"] for device in long["device_memory"]) < 3
        assert long["context"] == 60_000
        arguments = ("run", "-m", model, "--rpc", endpoint, "--plain", "-n", 2, "--json")
        assert specdec(*arguments, "-c", 60_000, "-ngl", 99, "Go").fails_with(endpoint, "lower --gpu-layers")
        with open_session(model, rpc=endpoint, expected_tokens=60_000) as session:
            assert session.target.limit >= 60_000


@needs_rpc
def test_experts_leave_the_device_before_layers_do(specdec, tiny):
    model = tiny("experts", ballast=3_000_000, context=256)
    with rpc_server() as (endpoint, _):
        [whole] = placed(specdec, model, endpoint)["device_memory"]
    with rpc_server((whole["needed_bytes"] - 1_000_000) * 8 // 7) as (endpoint, _):
        report = placed(specdec, model, endpoint)
        assert (report["device_memory"][0]["layers"], report["cpu_expert_layers"]) == (3, 1)
        arguments = ("run", "-m", model, "--plain", "--temp", 0, "-n", 5, "--kernels", "stock", "Go")
        assert specdec(*arguments, "--rpc", endpoint).out == specdec(*arguments).out != ""


@needs_rpc
@pytest.mark.parametrize("kind", ["experts", "gemma2", "deepseek2", "qwen35"])
@pytest.mark.parametrize(("layers", "cpu_experts"), [((1, 1), ()), ((2, 1), (1,))])
def test_the_log_gives_the_same_account_of_memory_as_the_cpp_function(tiny, two, kind, layers, cpu_experts):
    """A build by Microsoft's compiler has only the log."""
    offload = Offload(tuple(two.split(",")), layers, cpu_experts)
    probe = Probe([tiny(kind, context=50_000, ballast=1_000_000)], [], 1, offload, "stock", False)
    exact = Footprint(**ask_child("footprint", probe, print).result)
    probe.failed["accounting"] = "the function is missing"
    logged = Footprint(**ask_child("footprint", probe, print).result)
    assert logged.weights == pytest.approx(exact.weights, rel=0.02)
    for cells in exact.cells:
        assert logged.state(cells) == pytest.approx(exact.state(cells), rel=0.02, abs=20_000)


@needs_rpc
def test_a_reply_that_outgrows_its_device_ends_with_its_text(specdec, tiny):
    model = tiny(context=100_000)
    # The server gives far less than it says it has, as if others took the rest.
    with rpc_server(largest_buffer=5 * MIB) as (endpoint, _):
        record = specdec("run", "-m", model, "--rpc", endpoint, "--plain", "--json", "x" * 100).json
        assert record["finish_reason"] == "context" and len(record["token_ids"]) > 500
        assert specdec("run", "-m", model, "--rpc", endpoint, "--plain", "x" * 30_000).fails_with(
            "memory does not hold"
        )


@needs_rpc
def test_after_a_failure_less_is_offloaded(specdec, tiny):
    with rpc_server(largest_buffer=1000) as (endpoint, _):
        result = specdec("run", "-m", tiny(says=b"OK"), "--rpc", endpoint, "Go")
    assert result.out == "OK\n" and "Trying less" in result.err


@needs_rpc
def test_a_placement_that_keeps_crashing_is_not_tried_by_every_command(specdec, tiny, monkeypatch):
    crashes = []

    def crash_if_wholly_offloaded(module, probe, announce):
        if probe.placement.gpu_layers < 3:
            return ask_child(module, probe, announce)
        crashes.append(probe)
        return Report(MODEL_STAGE, error="llama.cpp crashed", crashed=True)

    monkeypatch.setattr(profile, "ask_child", crash_if_wholly_offloaded)
    model = tiny(seed=25)
    with rpc_server() as (endpoint, _):
        for crashes_so_far in (1, 2, 2):
            assert placed(specdec, model, endpoint)["device_memory"][0]["layers"] == 2
            assert len(crashes) == crashes_so_far
        whole = specdec("run", "-m", model, "--rpc", endpoint, "-ngl", 99, "Go")
        assert whole.fails_with("crashed", "driver", "--remeasure")
        monkeypatch.setattr(profile, "ask_child", ask_child)
        assert placed(specdec, model, endpoint, "--remeasure")["device_memory"][0]["layers"] == 3


def test_a_devices_first_pass_at_each_width_is_not_timed(monkeypatch):
    """A GPU compiles its programs then, and a slow first round is also the last for wide passes."""
    passes = []

    def slow_at_first(_, tokens):
        passes.append(5.0 if len(tokens) not in seen else 0.01)
        seen.add(len(tokens))
        return passes[-1]

    seen = set()
    monkeypatch.setattr(timing, "time_pass", slow_at_first)
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(passes))
    model = SimpleNamespace(placement=Placement(1, Offload(layers=(3,))))
    costs = timing.time_widths(SimpleNamespace(model=model, expert_bytes=0), [0] * 32)
    assert set(costs.seconds.values()) == {0.01}


@pytest.mark.parametrize(("layers", "least", "most"), [((), 0.0, 0.0), ((3,), 0.1, 0.5)])
def test_a_row_is_never_free_on_a_device_since_python_reads_its_logits(layers, least, most):
    placement = Placement(1, Offload(layers=layers))
    model = SimpleNamespace(placement=placement, tokenizer=SimpleNamespace(size=150_000))
    costs = Costs(dict(timing.with_host_work({1: 0.002, 32: 0.002}, model)))
    assert least <= 1000 * (costs.seconds(2) - costs.seconds(1)) <= most


@pytest.mark.parametrize(
    ("has_experts", "rounding", "far_rows", "how_far", "passes"),
    [
        (True, 0.05, 2, 0.2, True),
        (True, 0.05, 3, 0.2, False),
        (True, 0.05, 1, 3.0, False),
        (True, 0.0, 1, 0.2, False),
        (False, 0.05, 1, 0.2, False),
        (False, 0.05, 0, 0.0, True),
    ],
)
def test_a_token_that_rounding_sends_to_another_expert_does_not_fail_a_rollback(
    has_experts, rounding, far_rows, how_far, passes
):
    random = np.random.default_rng(0)
    plain = random.normal(size=(9, 500))
    logits = plain + random.uniform(-rounding, rounding, plain.shape)
    logits[:far_rows] += random.normal(0, how_far, (far_rows, 500))
    assert checks.is_within_rounding(logits, plain, rounding, has_experts) == passes


@needs_rpc
def test_a_server_that_dies_costs_no_text(tiny, tmp_path):
    with rpc_server() as (endpoint, server):
        process = start(
            "run", "-q", "-m", tiny(context=200_000), "--rpc", endpoint, "--session", tmp_path / "talk", "Go"
        )
        first = process.stdout.raw.read(1)
        server.kill()
        out, err = process.communicate(timeout=60)
    assert process.returncode == 1
    assert err.count(b"\n") == 1
    assert b"RPC server stopped answering; restart" in err
    saved = json.loads((tmp_path / "talk").read_text())[1]["content"]
    assert saved.rstrip("\n") == (first + out).decode().rstrip("\n")


@needs_rpc
def test_a_server_that_is_absent_or_busy_gets_one_line(specdec, tiny, monkeypatch):
    monkeypatch.setattr(rpc, "_TIMEOUT_SECONDS", 0.5)
    with (
        rpc_server() as (endpoint, _),
        socket.create_connection(("127.0.0.1", int(endpoint.partition(":")[2]))),
    ):
        assert specdec("run", "-m", tiny(), "--rpc", endpoint, "Go").fails_with(
            endpoint, "one client at a time"
        )
    assert specdec("run", "-m", tiny(), "--rpc", endpoint, "Go").fails_with("cannot reach", "ggml-rpc-server")


def test_a_bad_address_or_a_build_without_rpc_gets_one_line(specdec, tiny, monkeypatch):
    assert specdec("run", "-m", tiny(), "--rpc", "localhost", "Go").fails_with("HOST:PORT")
    monkeypatch.setattr(symbols, "ggml_backend_rpc_add_server", None)
    assert specdec("run", "-m", tiny(), "--rpc", "127.0.0.1:1", "Go").fails_with(
        "without RPC", "-DGGML_RPC=on"
    )
