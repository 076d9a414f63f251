"""What all written files share: valid JSON, whole lines, privacy, and no leftovers."""

import json
import math
import resource
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import finish, run, start, wait_for

from specdec_cli import SpecdecError
from specdec_cli.base import storage
from specdec_cli.base.json_text import MAX_DEPTH, from_json, to_json

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=10,
)
WRITER = """
import pathlib, sys
from specdec_cli.base.part_files import temporary_path
with temporary_path(pathlib.Path(sys.argv[1])) as part:
    part.write_text("half")
    print(part, flush=True)
    sys.stdin.read()
"""


@given(VALUES)
def test_ordinary_values_are_written_as_the_standard_library_does(value):
    assert to_json(value) == json.dumps(value)
    assert to_json(value, readable=True) == json.dumps(value, indent=2, ensure_ascii=False)
    assert from_json(to_json(value)) == value


@pytest.mark.parametrize(
    "text", ["1e999", "-1E-999", "0.10", "-0", "0.12345678901234567890123", "9" * 5000, '"\\ud800"'], ids=len
)
@pytest.mark.parametrize("readable", [False, True])
def test_a_value_that_python_would_change_comes_back_as_it_was(text, readable):
    assert to_json(from_json(text), readable) == text


def test_what_json_lacks_is_never_written():
    assert to_json([math.inf, math.nan]) == "[null, null]"
    assert to_json(from_json("[Infinity, -Infinity, NaN]")) == '[1e999, -1e999, "NaN"]'


def test_json_that_could_not_be_written_back_is_refused():
    deepest = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert to_json(from_json(deepest)) == deepest
    for text, cause in [(f"[{deepest}]", "nested"), ("[" * 10**6, "nested"), ('{"a": 1, "a": 2}', "'a'")]:
        with pytest.raises(SpecdecError, match=cause):
            from_json(text)


def test_a_trace_is_private_even_where_the_earlier_one_was_not(specdec, counter, tmp_path):
    trace = tmp_path / "trace"
    for _ in range(2):
        specdec("run", "-m", counter, "-n", 1, "--trace", trace, "Go")
        assert trace.stat().st_mode & 0o777 == 0o600
        assert len(trace.read_text().splitlines()) == 1
        trace.chmod(0o644)


def test_two_commands_with_one_trace_keep_all_their_lines(specdec, counter, tmp_path):
    trace = tmp_path / "trace"
    arguments = ("-m", counter, "-n", 3, "--plain", "--trace", trace)
    first = start("batch", *arguments, stdin=subprocess.PIPE, bufsize=0)
    first.stdin.write(b"Go on\n")
    wait_for(lambda: trace.exists() and trace.read_text().count("\n") == 3)
    assert specdec("run", *arguments, "Go").status == 0
    first.stdin.write(b"Go on\n")
    assert finish(first).status == 0
    replies = [json.loads(line).get("reply") for line in trace.read_text().splitlines()]
    assert replies == [1, 1, 1, None, None, None, 2, 2, 2]


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_full_disk_leaves_whole_lines_and_the_batch_says_where_it_stopped(counter, tmp_path, mode):
    listed = tmp_path / "list"
    listed.write_text("Go\n" * 50)
    output = tmp_path / "output"
    trace = tmp_path / "trace"
    with output.open(mode) as file:
        process = start(
            *("batch", "-m", counter, "-n", 9, "--prompts", listed, "--trace", trace),
            stdout=file,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)),
        )
        message = process.communicate()[1].decode()
    ids = [json.loads(line)["id"] for line in output.read_text().splitlines()]
    assert ids and ids == list(range(1, len(ids) + 1))
    assert [json.loads(line) for line in trace.read_text().splitlines()]
    assert process.returncode == 1
    assert f"after {len(ids)} whole records; the input from line {len(ids) + 1} on" in message


@pytest.mark.parametrize("option", ["--prompt-cache", "--session", None])
def test_the_next_run_removes_a_killed_writers_part_and_spares_a_live_one(counter, tmp_path, option):
    arguments = ("run", "-m", counter, "-n", 1, "Go", *((option, tmp_path / "file") if option else ()))
    assert run(*arguments).status == 0
    folder = tmp_path if option else storage.make_section("models")
    users = folder / "specdec-notes.part"
    users.touch()
    command = [sys.executable, "-c", WRITER, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as live:
        part = live.stdout.readline().strip()
        with subprocess.Popen(command, **pipes) as killed:
            assert killed.stdout.readline()
            killed.kill()
            killed.wait()
        assert len(list(folder.glob("*.part"))) == 3
        assert run(*arguments).status == 0
        assert set(map(str, folder.glob("specdec-*"))) == {part, f"{part}-lock", str(users)}
        assert part not in map(str, storage.cached_files())
    assert list(folder.glob("specdec-*")) == [users]
    users.unlink()


def test_the_version_of_a_package_covers_its_subfolders(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_PACKAGES", tmp_path)
    source = tmp_path / "package/inner/module.py"
    source.parent.mkdir(parents=True)
    versions = set()
    for text in ("a = 1", "a = 2"):
        source.write_text(text)
        versions.add(storage.source_version.__wrapped__("package"))
    assert len(versions) == 2
