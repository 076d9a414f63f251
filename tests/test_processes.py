"""Pipes, signals, broken installs and the cache folder, in real processes."""

import os
import resource
import signal

import pytest
from processes import finish, run, start, wait_for

from specdec_cli.base import storage


def test_a_closed_pipe_is_a_quiet_end(tiny):
    # One thread: a profile taken on more, beside other work, is announced and measured again.
    model = ["-m", tiny(context=100_000), "-t", 1]
    run("inspect", *model)
    process = start("run", *model, "Hi")
    assert process.stdout.read(1)
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_ctrl_c_during_a_long_prompt_exits_130(real, tmp_path):
    (log := tmp_path / "log").touch()
    with log.open("w") as stderr:
        process = start("run", "-m", real(), "word " * 7000, "--verbose", "-t", 1, stderr=stderr)
        wait_for(lambda: "reserve took" in log.read_text())
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stdout.read()) == (130, b"")
    assert "Traceback" not in log.read_text()


def test_a_c_locale_gives_the_same_text(tiny):
    legacy = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert run("run", "-m", tiny(says="é🙂".encode()), "ça va", env=legacy).out == "é🙂\n"


def test_help_works_when_llama_cpp_does_not_load(tiny, tmp_path):
    broken = os.environ | {"LLAMA_CPP_LIB_PATH": str(tmp_path)}
    assert "--draft" in run("run", "--help", env=broken).out
    for command in (["run", "Hi"], ["chat"], ["batch"], ["bench"], ["verify"], ["inspect"], ["models"]):
        assert run(*command, env=broken).fails_with("pip install")


def test_without_llvmlite_it_runs_on_stock_kernels(counter, tmp_path):
    (tmp_path / "llvmlite.py").write_text("raise OSError('no such library')")
    result = run(
        "run", "-m", counter, "Go", "-n", 3, "--json", env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert (result.json["kernels"], result.json["text"]) == ("stock", '!"#') and "llvmlite" in result.err


def test_shell_completion_offers_options():
    asking = {"_SPECDEC_COMPLETE": "complete_bash", "COMP_WORDS": "specdec run --sch", "COMP_CWORD": "2"}
    assert run(env=os.environ | asking).out.split() == ["--schema"]


def test_no_state_of_the_cache_changes_the_result(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path / "cache"))
    arguments = ("run", "-m", tiny(), "A private question", "-n", 20, "--seed", 1, "--json")

    def outcome(result):
        return result.json["token_ids"], result.json["kernels"]

    killed = start(*arguments)
    wait_for(storage.cached_files)
    killed.kill()
    expected, rival = (outcome(finish(each)) for each in [start(*arguments), start(*arguments)])
    assert rival == expected and expected[1] != "stock"
    for path in storage.cached_files():
        assert b"private" not in path.read_bytes()
        path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
    full_disk = run(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64)))
    assert outcome(full_disk) == outcome(run(*arguments)) == expected
    monkeypatch.setenv("SPECDEC_CACHE", f"{os.devnull}/unwritable")
    assert outcome(run(*arguments)) == expected


@pytest.mark.parametrize("flaw", ["open file", "open folder", "other owner", "other build"])
def test_an_entry_is_read_only_if_it_is_ours_alone(tmp_path, monkeypatch, flaw):
    monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path))
    storage.write_entry("kernels", "zen3", b"code")
    assert storage.read_entry("kernels", "zen3") == b"code"
    [path] = storage.cached_files()
    if flaw == "other owner":
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    elif flaw == "other build":
        storage.write_entry("kernels", "zen5", b"other code")
        next(each for each in storage.cached_files() if each != path).replace(path)
    else:
        (path if flaw == "open file" else path.parent).chmod(0o777)
    assert storage.read_entry("kernels", "zen3") is None
