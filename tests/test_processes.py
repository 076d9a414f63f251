"""Pipes, signals, broken installs and the cache folder, in real processes."""

import os
import re
import resource
import shutil
import signal

import pytest
from processes import finish, run, start, wait_for

from specdec_cli.base import storage

C_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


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
    model = tiny(says="é🙂".encode())
    assert run("run", "-m", model, "ça va", env=os.environ | C_LOCALE).out == "é🙂\n"


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        (["run", "--show-prompt", "ça"], {}, "«Sois bref, café»"),
        (["run", "--show-prompt", "-f", "été.txt"], {"SPECDEC_SYSTEM": "Zoë"}, "«Zoë»«naïve»"),
        (["run", "-q", "ça"], {}, "a\n"),
        (["run", "-f", "où.txt"], {}, "où.txt: No such file"),
        (["run", "--temp", "é"], {}, "'é' is not a number"),
        (["inspect", "--draft", "où.gguf"], {}, "où.gguf does not exist"),
        (["models", "--json", "--for", "modèle.gguf"], {}, "brouillon-\\u00e9"),
        (["serve", "--help"], {}, "HOST:PORT,…"),
    ],
)
def test_a_c_locale_changes_no_byte_of_a_command(tiny, specdec, tmp_path, arguments, variables, expected):
    for name in ("modèle.gguf", "brouillon-é.gguf"):
        shutil.copy(tiny(says="aé🙂".encode()), tmp_path / name)
    specdec("inspect", "-m", tmp_path / "modèle.gguf")
    files = {
        "été.txt": "naïve",
        "modèle.jinja": "{% for message in messages %}«{{ message.content }}»{% endfor %}",
        "réglages.toml": 'target = "modèle.gguf"\nchat_template = "modèle.jinja"\ndraft = "none"\n'
        'system = "Sois bref, café"\nstop = "é"\n',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    usual = os.environ | variables | {"SPECDEC_CONFIG": "réglages.toml"}
    result = run(*arguments, cwd=tmp_path, env=usual | C_LOCALE)
    assert expected in result.out + result.err
    assert result == run(*arguments, cwd=tmp_path, env=usual)


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["--version"]])
def test_help_waits_for_no_heavy_library(arguments):
    result = run(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +([a-z]\w*)", result.err))
    assert result.status == 0 and "typer" in imported
    assert not imported & {"pydantic", "numpy", "rich", "llama_cpp", "jinja2"}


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
