"""Decoding on a device. That is two RPC servers on loopback or, with `pytest --gpu`, this machine's GPU."""

import json
import subprocess
import sys

import numpy as np
import pytest
from rpc_server import HAS_RPC, two_servers
from tiny_heads import eagle, mirrored
from tiny_hybrids import HYBRIDS
from tiny_models import CYCLE

from specdec_cli import open_session
from specdec_cli.drafters.reply_memory import ReplyMemory
from specdec_cli.llama.binding.context import Context
from specdec_cli.llama.binding.devices import find_devices


@pytest.fixture(scope="module")
def rpc(pytestconfig):
    """The servers' endpoints, or None for the GPU."""
    if pytestconfig.getoption("gpu"):
        assert find_devices(()), "llama.cpp finds no GPU"
        yield None
    elif HAS_RPC:
        with two_servers() as endpoints:
            yield endpoints
    else:
        pytest.skip("llama.cpp was built without RPC")


@pytest.fixture
def on_device(rpc):
    """The arguments that send a command's model there."""
    return ("--rpc", rpc) if rpc else ()


@pytest.mark.parametrize(
    ("kind", "layers"), [("llama", None), ("llama", 2), ("gemma2", None), ("qwen35", None), ("experts", None)]
)
def test_trees_growth_and_batches_keep_the_text(tiny, rpc, eager, kind, layers):
    setup = {"rpc": rpc, "gpu_layers": layers, "ctx": 900}
    with open_session(tiny(kind), plain=True, **setup) as plain:
        expected = plain.generate("Go", seed=1).wait().token_ids
    with open_session(tiny(kind), tiny(kind, blur=0.1), **setup) as session:
        placement = session.target.model.placement
        assert (placement.gpu_layers, placement.kernels) == (layers or 3, "stock")
        assert not rpc or placement.offload.layers == ((1, 1) if layers else (2, 1))
        assert session.draft.model.placement.gpu_layers == (0 if rpc else 3)
        reply = session.generate("Go", seed=1).wait()
        assert session.engines.cache.takes_trees == (kind != "qwen35") and reply.statistics.accepted > 200
        assert (len(reply.token_ids), reply.finish_reason) == (len(expected), "context")
        assert reply.token_ids[:40] == expected[:40]
        assert reply.token_ids == expected or not session.target.profile.width_invariant
        replies = session.batch(["Go"] * 2, seed=1, max_tokens=20, parallel=1)
        assert [reply.token_ids for reply in replies] == [expected[:20]] * 2


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen35", "mamba"])
def test_eight_prompts_share_passes_and_the_user_is_told(specdec, tiny, on_device, eager, monkeypatch, kind):
    sequences_by_pass = []
    decode = Context.decode

    def decode_and_count(context, rows, *arguments):
        sequences_by_pass.append(len({row.sequences[0] for row in rows} & set(range(8))))
        return decode(context, rows, *arguments)

    monkeypatch.setattr(Context, "decode", decode_and_count)
    prompts = "\n".join(f"The same start, and then {'ab' * number}." for number in range(12)).encode()
    arguments = ("batch", "-m", tiny(kind), "-md", "none", *on_device, "--temp", 0, "-n", 8)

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


@pytest.mark.parametrize("name", ["mamba", "qwen35", "qwen3next", "qwen4", "lfm2"])
def test_recurrent_models_share_a_common_start(tiny, rpc, name):
    """The second prompt shows where the prompts part, and leaves a checkpoint there for the others."""
    kind, reshape = HYBRIDS.get(name, (name, None))
    start = "".join(np.random.default_rng(0).choice([*"abc de"], 300))
    prompts = [f"{start}{number} is the number of this prompt, and of no other." for number in range(10)]
    with open_session(tiny(kind, reshape=reshape), "none", rpc=rpc) as session:
        together = list(session.batch(prompts, temp=0, max_tokens=6, parallel=4))
        assert session.engines.cache.slots == 4
        # With sparse attention or a sliding window, each slot has to read it for itself.
        readings = sum(reply.cached_tokens < 300 for reply in together)
        assert readings == (5 if name in ("qwen4", "lfm2") else 2)
        same = 0
        for prompt, reply in zip(prompts, together):
            session.engines.empty_caches()
            same += session.generate(prompt, temp=0, max_tokens=6).wait().token_ids == reply.token_ids
    assert same >= 8  # Rounding may turn a near-tie.


def test_heads_draft_beside_other_replies(tiny, rpc, eager, monkeypatch):
    monkeypatch.setattr(ReplyMemory, "remember", lambda *_: None)  # Lookup would know the last answer.
    with open_session(tiny("qwen35", says=CYCLE, head="with"), rpc=rpc) as session:
        prompts = ["Go", "Go on", "Go on then"]
        replies = list(session.batch(prompts, temp=0, parallel=2))
    assert [reply.text for reply in replies] == [CYCLE.decode()] * 3
    assert replies[-1].statistics.accepted_by_source["head"] > 45


def test_a_session_that_is_left_open_is_closed_before_python_ends(tiny, rpc):
    program = f"""
import atexit
from specdec_cli import open_session
atexit.register(lambda: print("held" if session.target.model.handle else "freed"))
left_open = open_session({tiny()!r}, "none", rpc={rpc!r})
session = left_open.__enter__()
session.generate("Go", max_tokens=2).wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "freed\n", "")


def test_a_head_goes_with_its_target(tiny, rpc, eager):
    with open_session(
        tiny(says=CYCLE, reshape=mirrored), tiny(says=CYCLE, reshape=eagle), rpc=rpc
    ) as session:
        reply = session.generate("Go", temp=0).wait()
    assert reply.text == CYCLE.decode() and reply.statistics.accepted_by_source["head"] > 45


def test_verify_and_bench(specdec, tiny, rpc, on_device, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Go\nAgain\n")
    arguments = ("-m", tiny(), "-md", tiny(blur=0.1), *on_device, "--prompts", prompts, "-n", 16, "--json")
    report = specdec("verify", *arguments).json
    assert report["promise_kept"]
    assert report["accepted"]
    assert find_devices(rpc.split(",") if rpc else ())[-1].name in report["machine"]["backend"]
    ranking = specdec("bench", *arguments).json["ranking"]
    assert {entry["name"].endswith("on the CPU") for entry in ranking} == {True, False}
