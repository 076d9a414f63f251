"""What a user does with specdec, as checks that `emulate.py` runs inside its rigs, one in each process.

    python emulate_checks.py write_models     # first, in an empty folder
    python emulate_checks.py serve

Nothing here depends on emulation, so they also run on a real machine, with `tests` on PYTHONPATH.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from servers import SPECDEC, SPECDEC_SERVE, listening, post
lazy from mock_hub import serve as hub_with
lazy from tiny_models import write_model
lazy from tiny_repos import safetensors_repo

lazy from specdec_cli import open_session
lazy from specdec_cli.api.request import Request
lazy from specdec_cli.base.reporting import SILENT
lazy from specdec_cli.kernels.compiler import host_instruction_set
lazy from specdec_cli.llama.binding.hooking import start_repacking
lazy from specdec_cli.loading.fitting import Setup
lazy from specdec_cli.measure import verify as verification
lazy from specdec_cli.measure.comparison import compare
lazy from specdec_cli.measure.prompts import Case

# A series runs in order, as its checks use the same models. Different series may run at the same time.
SERIES = [
    ["dense", "verify", "repacking", "pipe", "batch", "session", "serve"],
    ["conversion", "race", "hybrid", "experts"],
]
_USERS_OWN = ("SPECDEC_", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN")  # variables
HOME = Path.cwd()
THREADS = ("--threads", 2)
PROMPTS = ["Où est la gare ?", "Count: 1 2 3 1 2 3 1 2", "Hi"]
TOKENS = 16
SAMPLING = ("--seed", 1, "-n", TOKENS)
_ANSWERS = HOME / "plain answers.json"  # The dense model's, which its first check writes.
_INSTRUCTION_SET = HOME / "instruction set.txt"


def write_models() -> None:
    for kind in ("llama", "qwen35", "experts"):
        write_model(_model(kind), kind, context=100_000)
    _INSTRUCTION_SET.write_text(host_instruction_set().name)
    print(f"{platform.system()} on {platform.machine()}, with {_INSTRUCTION_SET.read_text()}.")


def conversion() -> None:
    """A repo of safetensors is downloaded, converted and quantised, and then answers."""
    with hub_with({"some/llama": safetensors_repo()}) as hub:
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        answer = _specdec("run", "-m", "some/llama:Q8_0", *THREADS, "-n", 2, "--temp", 0, "Go")
    assert answer == "zqzq\n", answer


def race() -> None:
    """By default, Arm's kernels race llama.cpp's, and the others are simply used."""
    [converted] = (HOME / "cache/models").glob("*.gguf")
    report = json.loads(_specdec("inspect", "-m", converted, "-md", "none", *THREADS, "--json"))
    ours = _INSTRUCTION_SET.read_text()
    assert report["kernels_declined"] is None, report
    if ours.startswith("arm"):
        assert report["kernel_race"]["instruction_set"] == ours, report
        assert report["kernels"] in (ours, "stock"), report
    else:
        assert (report["kernels"], report["kernel_race"]) == (ours, None), report
    print(f"It runs on {report['kernels']}.")


def dense() -> None:
    _ANSWERS.write_text(json.dumps(_check_against_plain("llama", "tree", PROMPTS)))


def hybrid() -> None:
    _check_against_plain("qwen35", "replay", PROMPTS[:1])


def experts() -> None:
    _check_against_plain("experts", "tree", PROMPTS[:1])


def verify() -> None:
    prompts = HOME / "une question.txt"
    prompts.write_text(PROMPTS[0], encoding="utf-8")
    report = json.loads(
        _specdec("verify", *_dense(), "--prompts", prompts, "--seeds", 1, *SAMPLING, "--json")
    )
    assert report["identical"] and report["width_invariant"] and report["accepted"] > 0, report
    assert (report["machine"]["kernels"], report["machine"]["threads"]) == (_our_kernels(), 2), report


def repacking() -> None:
    """A command repacks only a large model, and only if timing says so. So this asks for it outright."""
    _our_kernels()
    with open_session(_model("llama"), "none", threads=2) as session:
        repacker = start_repacking(session.target.model, saving=0.5)
        session.generate("Go", max_tokens=2).wait()
        repacker.finish()
        assert repacker.copied_bytes > session.target.file.size / 2
        answer = session.generate(PROMPTS[0], seed=1, max_tokens=TOKENS).wait()
        assert answer.text == _plain_answers()[0]
        cases = [Case("", PROMPTS[1], "")]
        report = verification.verify(session, cases, Request(max_tokens=TOKENS), 1, Setup(threads=2), SILENT)
    assert report.identical and report.promise_kept and report.accepted > 0, report


def pipe() -> None:
    """The prompt comes through a pipe, and the command ends quietly when its own reader goes away."""
    command = [*SPECDEC, "run", *map(str, _dense()), "--quiet", "--seed", "1"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        run.stdin.write(PROMPTS[0].encode())
        run.stdin.close()
        first_byte = run.stdout.read(1)
        run.stdout.close()
        complaints = run.stderr.read()
    assert (len(first_byte), run.returncode, complaints) == (1, 0, b""), (run.returncode, complaints)


def batch() -> None:
    printed = _specdec("batch", *_dense(), *SAMPLING, "--parallel", 3, stdin="\r\n".join(PROMPTS))
    answers = [json.loads(line)["text"] for line in printed.split("\n") if line]
    assert answers == _plain_answers(), answers


def session() -> None:
    talk = HOME / "à deux.json"
    for prompt in PROMPTS[:2]:
        _specdec("run", *_dense(), *SAMPLING, "--session", talk, prompt)
    messages = json.loads(talk.read_text(encoding="utf-8"))
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2, messages
    assert [message["content"] for message in messages[:3]] == [PROMPTS[0], _plain_answers()[0], PROMPTS[1]]


def serve() -> None:
    sampling = {"seed": 1, "max_tokens": TOKENS}
    bodies = [{"messages": [{"role": "user", "content": prompt}]} | sampling for prompt in PROMPTS]
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as log,
        listening(*SPECDEC_SERVE, *_dense(), "--cache-ram", 1, stderr=log) as (port, _),
        ThreadPoolExecutor(len(bodies)) as clients,
    ):
        replies = list(clients.map(partial(post, port, "/v1/chat/completions"), bodies))
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == _plain_answers(), replies


def _check_against_plain(kind: str, rollback: str, prompts: list[str]) -> list[str]:
    """Return the answers of plain decoding, after comparing speculation's logits and text with them."""
    ours = _our_kernels()
    with (
        open_session(_model(kind), "none", threads=2) as speculative,
        open_session(_model(kind), plain=True, threads=2) as plain,
    ):
        profile = speculative.target.profile
        assert (profile.kernels, profile.rollback.name, profile.cell_invariant) == (ours, rollback, True), (
            profile
        )
        requests = [Request(prompt, seed=1, max_tokens=TOKENS) for prompt in prompts]
        # Guesses are forced, so that some are accepted and some rejected however the passes were timed.
        result = compare(plain, speculative, requests[0], kind, force=True)
        assert result.accepted > 0 and result.rejected > 0 and not result.divergence, result
        answers = [plain.submit(request).wait().text for request in requests]
    printed = _specdec("run", "-m", _model(kind), "-md", "none", *THREADS, *SAMPLING, "--json", prompts[0])
    assert json.loads(printed)["text"] == answers[0] != "", (printed, answers)
    return answers


def _model(kind: str) -> Path:
    return HOME / f"modèle {kind}.gguf"


def _dense() -> tuple[object, ...]:
    """The options that run the dense model on our kernels."""
    _our_kernels()
    return ("-m", _model("llama"), "-md", "none", *THREADS)


def _our_kernels() -> str:
    """Ask for them by name, and return it. That skips the race, which means nothing under emulation."""
    os.environ["SPECDEC_ISA"] = _INSTRUCTION_SET.read_text()
    return os.environ["SPECDEC_ISA"]


def _plain_answers() -> list[str]:
    return list(json.loads(_ANSWERS.read_text()))


def _specdec(*arguments: object, stdin: str = "") -> str:
    done = subprocess.run([*SPECDEC, *map(str, arguments)], input=stdin.encode(), capture_output=True)
    assert done.returncode == 0, f"{arguments} gave status {done.returncode}: {done.stderr.decode()}"
    return done.stdout.decode()


def _leave_the_user_alone() -> None:
    """Keep all settings, caches and downloads in the current folder."""
    for name in list(os.environ):
        if name.startswith(_USERS_OWN) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    (HOME / "config.toml").touch()
    os.environ["SPECDEC_CONFIG"] = str(HOME / "config.toml")
    os.environ["SPECDEC_CACHE"] = str(HOME / "cache")
    os.environ["HF_HOME"] = str(HOME / "hub")


if __name__ == "__main__":
    _leave_the_user_alone()
    globals()[sys.argv[1]]()
