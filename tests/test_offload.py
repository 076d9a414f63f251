"""Offloading for real, to llama.cpp's RPC servers on loopback."""

import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from processes import start
from rpc_server import rpc_server
from tiny_heads import eagle, mirrored
from tiny_models import CYCLE

from specdec_cli import open_session
from specdec_cli.drafters.reply_memory import ReplyMemory
from specdec_cli.llama.binding import rpc, symbols
from specdec_cli.llama.binding.context import Context
from specdec_cli.llama.binding.devices import Offload
from specdec_cli.llama.binding.library import api
from specdec_cli.llama.binding.model import Placement
from specdec_cli.llama.first_use import profile, timing
from specdec_cli.llama.first_use.child import MODEL_STAGE, Probe, Report
from specdec_cli.llama.first_use.footprint import Footprint
from specdec_cli.llama.first_use.parent import ask_child

needs_rpc = pytest.mark.skipif(not api.llama_supports_rpc(), reason="llama.cpp was built without RPC")
MIB = 1 << 20


@pytest.fixture(scope="module")
def two():
    with rpc_server() as (first, _), rpc_server() as (second, _):
        yield f"{first},{second}"


def placed(specdec, model, endpoints, *options):
    return specdec("inspect", "-m", model, "-md", "none", "--rpc", endpoints, "--json", *options).json


@needs_rpc
@pytest.mark.parametrize(
    ("kind", "layers"), [("llama", None), ("llama", 2), ("gemma2", None), ("qwen35", None)]
)
def test_trees_growth_and_batches_keep_the_text(tiny, two, eager, kind, layers):
    setup = {"rpc": two, "gpu_layers": layers, "ctx": 900}
    with open_session(tiny(kind), plain=True, **setup) as plain:
        expected = plain.generate("Go", seed=1).wait().token_ids
    with open_session(tiny(kind), tiny(kind, blur=0.1), **setup) as session:
        assert session.target.model.placement.offload.layers == ((1, 1) if layers else (2, 1))
        assert (session.draft.model.placement.gpu_layers, session.target.profile.kernels) == (0, "stock")
        reply = session.generate("Go", seed=1).wait()
        assert session.engines.cache.takes_trees == (kind != "qwen35") and reply.statistics.accepted > 200
        assert (len(reply.token_ids), reply.finish_reason) == (len(expected), "context")
        assert reply.token_ids[:40] == expected[:40]
        assert reply.token_ids == expected or not session.target.profile.width_invariant
        replies = session.batch(["Go"] * 2, seed=1, max_tokens=20, parallel=1)
        assert [reply.token_ids for reply in replies] == [expected[:20]] * 2


@needs_rpc
@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen35", "mamba"])
def test_eight_prompts_share_passes_and_the_user_is_told(specdec, tiny, two, eager, monkeypatch, kind):
    sequences_by_pass = []
    decode = Context.decode

    def decode_and_count(context, rows, *arguments):
        sequences_by_pass.append(len({row.sequences[0] for row in rows} & set(range(8))))
        return decode(context, rows, *arguments)

    monkeypatch.setattr(Context, "decode", decode_and_count)
    prompts = "\n".join(f"The same start, and then {'ab' * number}." for number in range(12)).encode()
    arguments = ("batch", "-m", tiny(kind), "-md", "none", "--rpc", two, "--temp", 0, "-n", 8)

    def answers(parallel):
        sequences_by_pass.clear()
        result = specdec(*arguments, "--parallel", parallel, stdin=prompts)
        assert ("--parallel 1 runs one at a time" in result.err) == (parallel > 1)
        return [json.loads(line)["token_ids"] for line in result.out.split("\n") if line]

    together = answers(8)
    assert max(sequences_by_pass) == 8
    alone = answers(1)
    # Rounding may turn a near-tie, while a sequence that saw another's tokens would go wrong at once.
    assert sum(first == second for first, second in zip(together, alone, strict=True)) >= 10


@needs_rpc
def test_heads_draft_beside_other_replies(tiny, two, eager, monkeypatch):
    monkeypatch.setattr(ReplyMemory, "remember", lambda *_: None)  # Lookup would know the last answer.
    with open_session(tiny("qwen35", says=CYCLE, head="with"), rpc=two) as session:
        prompts = ["Go", "Go on", "Go on then"]
        replies = list(session.batch(prompts, temp=0, parallel=2))
    assert [reply.text for reply in replies] == [CYCLE.decode()] * 3
    assert replies[-1].statistics.accepted_by_source["head"] > 45


@needs_rpc
def test_a_session_that_is_left_open_is_closed_before_python_ends(tiny, two):
    program = f"""
import atexit
from specdec_cli import open_session
atexit.register(lambda: print("held" if session.target.model.handle else "freed"))
left_open = open_session({tiny()!r}, "none", rpc={two!r})
session = left_open.__enter__()
session.generate("Go", max_tokens=2).wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "freed\n", "")


@needs_rpc
def test_a_head_goes_with_its_target(tiny, two, eager):
    with open_session(
        tiny(says=CYCLE, reshape=mirrored), tiny(says=CYCLE, reshape=eagle), rpc=two
    ) as session:
        reply = session.generate("Go", temp=0).wait()
    assert reply.text == CYCLE.decode() and reply.statistics.accepted_by_source["head"] > 45


@needs_rpc
def test_verify_and_bench(specdec, tiny, two, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Go\nAgain\n")
    arguments = ("-m", tiny(), "-md", tiny(blur=0.1), "--rpc", two, "--prompts", prompts, "-n", 16, "--json")
    report = specdec("verify", *arguments).json
    assert report["promise_kept"]
    assert report["accepted"]
    assert two.partition(",")[2] in report["machine"]["backend"]
    ranking = specdec("bench", *arguments).json["ranking"]
    assert {entry["name"].endswith("on the CPU") for entry in ranking} == {True, False}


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
