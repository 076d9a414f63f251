"""What shells and hands do to a command: closed streams, loops, and files in the way."""

import json
import os
import shlex
import shutil
import subprocess

import pytest
from conftest import Result
from processes import COMMAND, finish, start
from tiny_models import CYCLE, EXTRA

COUNT = CYCLE.decode() + "\n"


@pytest.fixture
def shell(specdec, counter, tmp_path):
    """Run a line of bash, in which S runs the counting model."""
    specdec("inspect", "-m", counter)

    def call(line):
        script = f'set -o pipefail; S() {{ {shlex.join([*COMMAND, "run", "-m", counter])} "$@"; }}; {line}'
        done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, input="")
        return Result(done.returncode, done.stdout, done.stderr)

    return call


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("S hi --verbose 2>&1 >out | true", 0),
        ("S hi --explain 2>/dev/full >out", 0),
        ("S hi 2>&- >out", 0),
        ("S hi <&- >out", 0),
        ("S hi --trace /dev/fd/3 3>&1 >out | true", 1),
        ("S hi --trace /dev/full >out", 1),
    ],
)
def test_only_the_reader_of_stdout_can_end_the_answer(shell, tmp_path, line, status):
    result = shell(line)
    assert (result.status, (tmp_path / "out").read_text()) == (status, COUNT)
    assert ("the trace" in result.err) == bool(status)


def test_closed_streams_give_one_line_or_nothing(shell):
    assert shell("S hi >&-").fails_with("stdout is closed")
    assert shell("S hi >/dev/full").err.endswith("No space left on device\n")
    assert shell("S hi -f absent 2>&-") == (1, "", "")


def test_a_trace_on_stderr_keeps_the_log(shell, tmp_path):
    assert shell("echo earlier >log; S hi --trace /dev/stderr 2>>log").out == COUNT
    assert (tmp_path / "log").read_text().startswith('earlier\n{"round": 1')


@pytest.mark.parametrize(
    "line", ["S hi --trace t <t", "S hi -f t --trace ./t", "ln t u; S hi -f u --trace t"]
)
def test_a_trace_replaces_an_earlier_trace_unless_that_is_read(shell, tmp_path, line):
    assert shell("S hi --trace t && S hi -n 1 --trace t").status == 0
    before = (tmp_path / "t").read_text()
    assert shell(line).fails_with("overwrite the input", status=2)
    assert json.loads(before)["round"] == 1 and (tmp_path / "t").read_text() == before


@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize(
    "content", [None, b"mine", b'{"round": 1}\nand my notes'], ids=["model", "text", "mixed"]
)
def test_a_trace_never_replaces_a_file_of_another_kind(specdec, tiny, tmp_path, command, content):
    path = shutil.copy(tiny(), tmp_path / "file")
    path.write_bytes(content := content or path.read_bytes())
    assert specdec(command, "-m", tiny(), "--trace", path, stdin=b"Hi").fails_with("not a trace", status=2)
    assert path.read_bytes() == content


@pytest.mark.parametrize("module", ["typer", "pydantic", "numpy", "llama_cpp"])
def test_ctrl_c_during_an_import_is_quiet(counter, tmp_path, module):
    (tmp_path / f"{module}.py").write_text(
        "import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept BaseException: raise ImportError"
    )
    assert finish(start("run", "-m", counter, "hi", env=os.environ | {"PYTHONPATH": str(tmp_path)})) == (
        130,
        "",
        "",
    )


def test_a_silent_stdin_is_named_and_the_summary_shows_what_came(counter):
    process = start("run", "-m", counter, "hi", stdin=subprocess.PIPE)
    assert b"--no-stdin" in process.stderr.readline()
    process.stdin.write(b"one\ntwo\n")
    assert "2 lines piped" in finish(process).err


def test_files_come_in_order_and_a_raw_prompt_as_it_is(specdec, tiny, tmp_path):
    def raw(*arguments, **options):
        return specdec("run", "-m", tiny(), "--raw", "--show-prompt", *arguments, **options).out

    (a := tmp_path / "a").write_text("A\n")
    (b := tmp_path / "b").write_text("B")
    assert raw("-f", a, "-f", b, "C\n") == "A\n\nB\n\nC\n"
    assert "user\nA\n\nB<" in specdec("run", "-m", tiny(), "--show-prompt", "-f", a, "-f", b).out
    for text in ("def f():\n", "\n\n a \r\n\n", "\n"):
        assert raw(stdin=text.encode()) == raw(text) == text


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("\r\n", "a"),
        ("\\n", "a\r"),
        ("\\tx", "a\r\nb\\c"),
        ("\\c", "a\r\nb"),
        ("<|x|>", "a\r\nb\\c\tx"),
        ("<|x|>z", "a\r\nb\\c\txy"),
    ],
    ids=repr,
)
def test_a_stop_string_stops_where_its_text_occurs(specdec, tiny, stop, text):
    model = tiny(says=(*b"a\r\nb\\c\tx", EXTRA, *b"y"), controls=("<|x|>",))
    assert specdec("run", "-m", model, "Go", "--raw", "--json", "--stop", stop).json["text"] == text


def test_hf_names_the_model_and_a_near_miss_is_no_call_for_help(specdec, counter):
    assert specdec("run", "-hf", counter, "Go").out == COUNT
    assert specdec("run", "-hfr", counter, "Go").fails_with("-hfr", status=2)
    assert "Usage" in specdec("run", "-h").out


def test_suppressed_tokens_are_never_picked(specdec, tiny, eager):
    def ids(path, *options):
        return specdec("run", "-m", path, "Hi", "-n", 60, "--temp", 0, "--json", *options).json["token_ids"]

    usual = ids(tiny())
    model = tiny(**{"tokenizer.ggml.suppress_tokens": [*usual, 99999]})
    assert not {*usual} & {*ids(model, "-md", tiny())} and len(ids(model)) == 60


def test_learned_positions_cannot_be_stretched(specdec, tiny):
    model = tiny("gpt2", context=64)
    assert specdec("run", "-m", model, "x" * 70, "--raw", "-c", 128).fails_with("64 positions", "--ctx")
    assert specdec("run", "-m", model, "x" * 30, "--raw", "--json").json["finish_reason"] == "context"
