"""Every failure in the server has an owner, is logged, and leaves the server either working or gone."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import openai
import pytest
from processes import wait_for
from serving import CHAT, FAULTY, GO, SCRIPTS, serving

from specdec_cli import Reporter
from specdec_cli.base.errors import ContextFull
from specdec_cli.base.wording import Option, in_python
from specdec_cli.server.errors import failure
from specdec_cli.server.log import Log


def asking_for(stage, **changes):
    return {"messages": GO, "stop": f"<fault {stage} 0>", "max_tokens": 20} | changes


def test_a_fault_at_each_stage_harms_no_other_request(tiny):
    options = ["--target", tiny(), "--requests", "60", "--cases", "8"]
    command = [sys.executable, SCRIPTS / "soak_serve.py", *options]
    soak = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert soak.returncode == 0, soak.stdout + soak.stderr


def test_a_failed_pass_is_logged_and_only_failing_for_good_ends_the_server(counter):
    with serving("-m", counter, command=FAULTY) as server:
        for stage in ("decode", "hook", "prefill", "decode"):
            assert server.open(CHAT, asking_for(stage)).status == 500
        assert server.chat(max_tokens=3).choices[0].message.content == '!"#'
        assert [server.open(CHAT, asking_for("every_pass")).status for _ in range(3)] == [500] * 3
        assert server.process.wait(60) == 1
        assert server.log.count(" 500 ") == 7 and "MemoryError" in server.log
        assert "specdec: llama.cpp failed to evaluate" in server.log.splitlines()[-1]


def test_the_server_ends_when_the_engine_thread_dies(counter):
    with serving("-m", counter, command=FAULTY) as server:
        assert server.open(CHAT, asking_for("death")).status == 500
        assert server.process.wait(60) == 1
        assert "Death" in server.log.splitlines()[-1]


@pytest.mark.parametrize("size", ["the same", "nothing"])
def test_no_reply_comes_from_a_file_that_has_changed(counter, tmp_path, size):
    path = Path(shutil.copy(counter, tmp_path))
    with serving("-m", path) as server:
        assert server.chat(max_tokens=1).choices[0].message.content == "!"
        path.write_bytes(bytes(path.stat().st_size if size == "the same" else 0))
        with pytest.raises(openai.InternalServerError, match="file changed") as raised:
            server.chat()
        assert str(tmp_path) not in str(raised.value)
        assert server.process.wait(60) == 1
        assert f"{path} changed" in server.log.splitlines()[-1]


@pytest.mark.parametrize(("stage", "status"), [("slow_pass", 0), ("held_gil", -signal.SIGKILL)])
def test_sigterm_ends_a_server_that_is_stuck(counter, stage, status):
    with serving("-m", counter, command=FAULTY) as server:
        connection = server.send(CHAT, asking_for(stage))
        assert server.process.stdout.readline() == b"holding\n"
        server.process.terminate()
        assert server.process.wait(60) == status
        if stage == "slow_pass":
            assert "shutting down" in json.load(connection.getresponse())["error"]["message"]


def test_a_full_cache_is_not_the_fault_of_the_client_and_names_no_flag():
    error = failure(ContextFull("it is full", "shorten it", t"lower {Option('gpu_layers')}"))
    assert (error.status, error.body["error"]["message"]) == (503, "it is full; shorten it")


def test_a_log_that_is_not_read_holds_up_nothing_and_counts_what_it_lost():
    may_read = threading.Event()
    lines = []

    class Blocked(Reporter):
        def notice(self, message):
            may_read.wait()
            lines.append(message)

    log = Log(Blocked(), in_python)
    for _ in range(5000):
        log.write("line")
    may_read.set()
    wait_for(lambda: len(lines) > 4000)
    log.write("last")
    assert log.close(60)
    assert lines[-2:] == [f"The log was not being read, and lost {5000 - lines.count('line')} lines.", "last"]
