"""`batch --resume`: however a batch was stopped, its file ends as one whole run's."""

import json
import random
import resource
import shutil
import signal
import subprocess
from typing import NamedTuple

import pytest
from processes import finish, run, start, wait_for
from terminals import Terminal

from specdec_cli.api.pool import Pool
from specdec_cli.base.errors import DeviceLost
from specdec_cli.cli.batching import progress

ROWS = [f'{n},"Say ""{n}""\nin é",x\n' if n % 7 else f"{n},,bad\n" for n in range(1, 13)]
TABLE = "id,prompt,note\n" + "".join(ROWS)


class Job(NamedTuple):
    arguments: tuple
    prompts: object
    output: object
    whole: bytes


@pytest.fixture(params=["answers.csv", "answers.jsonl"])
def output(request, tmp_path):
    return tmp_path / request.param


def finished(specdec, model, output, table=TABLE):
    prompts = output.with_name("prompts.csv")
    prompts.write_text(table)
    arguments = ("batch", "-m", model, "--prompts", prompts, "-o", output, "--resume", "--seed", 1, "-n", 8)
    assert specdec(*arguments).status == 1  # Some rows have no prompt.
    return Job(arguments, prompts, output, output.read_bytes())


@pytest.fixture
def job(specdec, tiny, output):
    return finished(specdec, tiny(), output)


def size_of(path):
    return path.stat().st_size if path.exists() else 0


def test_a_batch_that_is_killed_at_random_points_ends_as_a_whole_run(specdec, tiny, output):
    job = finished(specdec, tiny(), output, TABLE + "".join(ROWS) * 30)
    output.unlink()
    chance = random.Random(output.name)
    stopped = []
    for point in sorted(chance.sample(range(len(job.whole) * 3 // 4), 4)):
        process = start(*job.arguments, "--parallel", chance.choice([1, 3, 8]))
        wait_for(lambda: size_of(output) > point)  # noqa: B023
        process.send_signal(chance.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
        assert "Traceback" not in finish(process).err
        stopped.append(output.read_bytes())
    assert all(job.whole.startswith(part) for part in stopped)
    assert "31 lines failed" in specdec(*job.arguments).err and output.read_bytes() == job.whole


def test_a_file_that_ends_at_any_byte_is_completed(specdec, job):
    ends = [0, 2, len(job.whole) - 1, *random.Random(0).sample(range(len(job.whole)), 12)]
    for end in ends:
        job.output.write_bytes(job.whole[:end] + b"\0" * (end % 2))
        assert "1 line failed" in specdec(*job.arguments).err
        assert job.output.read_bytes() == job.whole


def test_only_what_is_missing_is_answered(specdec, tiny, output, tmp_path):
    job = finished(specdec, tiny(), output, "id,prompt\n" + "".join(f"{n},Go\n" for n in range(9)) + "9,\n")
    output.write_bytes(
        job.whole[: job.whole.index(b"\n6,Go" if output.suffix == ".csv" else b'\n{"id": "6"') + 4]
    )
    trace = tmp_path / "trace"
    for expected in ({7, 8, 9}, set()):
        specdec(*job.arguments, "--trace", trace, "--plain", "-t", 1)
        assert {json.loads(line)["reply"] for line in trace.read_text().splitlines()} == expected
        assert output.read_bytes() == job.whole


def test_after_a_full_disk_the_same_command_goes_on(specdec, job):
    job.output.unlink()
    most = len(job.whole) * 3 // 4
    result = run(*job.arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most)))
    assert result.status == 1 and "run the same command with --resume" in result.err
    assert job.output.read_bytes().endswith(b"\n")
    specdec(*job.arguments)
    assert job.output.read_bytes() == job.whole


def test_a_lost_device_leaves_no_error_in_place_of_an_answer(specdec, job, monkeypatch):
    def lose(_):
        raise DeviceLost("the device is lost")

    job.output.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "_advance", lose)
        assert "--resume" in specdec(*job.arguments).err
    specdec(*job.arguments)
    assert job.output.read_bytes() == job.whole


def test_other_options_are_refused_by_name(specdec, tiny, job, tmp_path):
    half = job.whole[: len(job.whole) // 2]
    job.output.write_bytes(half)
    for options, cause in [
        (["--temp", 0.25], "--temp was not set and is now 0.25"),
        (["--system", "Secret"], "--system differs"),
        (["Be brief"], "the instruction differs"),
        (["-f", job.prompts], "--file differs"),
        (["--field", "note"], "--field differs"),
        (["-c", 500], "--ctx was not set"),
    ]:
        assert specdec(*job.arguments, *options).fails_with("other options", cause)
    rest = job.arguments[3:]
    assert specdec("batch", "-m", tiny(seed=1), *rest).fails_with("the model differs")
    assert job.output.read_bytes() == half
    specdec("batch", "-m", shutil.copy(tiny(), tmp_path / "moved.gguf"), *rest)
    assert job.output.read_bytes() == job.whole


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE.replace('"2"', '"two"'), "line 4 differs"),
        (TABLE.replace('"12"', '"twelve"'), "line 23 differs"),
        (TABLE.removesuffix(ROWS[-1]), "at least 12 prompts, and this has 11"),
    ],
    ids=["answered", "unanswered", "shorter"],
)
def test_other_input_is_refused_with_its_line(specdec, job, table, cause):
    half = job.whole[: len(job.whole) // 2]
    job.output.write_bytes(half)
    job.prompts.write_text(table)
    assert specdec(*job.arguments).fails_with("other input", cause) and job.output.read_bytes() == half


def test_the_input_may_be_saved_again_or_piped_and_get_more_rows(specdec, tiny, output, tmp_path):
    expected = finished(specdec, tiny(), output.with_stem("whole"), TABLE + "13,More,x\n").whole
    job = finished(specdec, tiny(), output)
    arguments = [argument for argument in job.arguments if argument not in ("--prompts", job.prompts)]
    assert "line 2 differs" in run(*arguments, input=TABLE.replace("Say", "Sing").encode()).err
    run(*arguments, input=(TABLE + "13,More,x\n").replace("\n", "\r\n").encode("utf-16"))
    assert output.read_bytes() == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: lines[::-1],
        lambda lines: lines[:1] + lines[4:],
        lambda lines: lines * 2,
        lambda _: [b"Mine"],
    ],
)
def test_a_file_that_was_rearranged_is_refused_and_left_alone(specdec, job, change):
    changed = b"".join(change(job.whole.splitlines(keepends=True)))
    job.output.write_bytes(changed)
    assert specdec(*job.arguments).fails_with("cannot be resumed") and job.output.read_bytes() == changed


def test_the_ledger_holds_no_text_and_has_a_version(specdec, counter, tmp_path):
    arguments = (
        "batch",
        "-m",
        counter,
        "-n",
        1,
        "-o",
        tmp_path / "a",
        "--resume",
        "--system",
        "Secret",
        "Secret",
    )
    specdec(*arguments, stdin=b"Secret")
    ledger = tmp_path / ".a.resume"
    text = ledger.read_text()
    assert "Secret" not in text
    for changed, cause in [(text.replace('"version": 1', '"version": 2'), "newer"), ("{", "damaged")]:
        ledger.write_text(changed)
        assert specdec(*arguments, stdin=b"Secret").fails_with(cause)


def test_a_second_batch_is_refused_and_ctrl_c_says_how_to_go_on(specdec, counter, output):
    arguments = ("batch", "-m", counter, "-n", 1, "-o", output, "--resume", "--quiet")
    process = start(*arguments, stdin=subprocess.PIPE, bufsize=0)
    process.stdin.write(b"Go on\n")
    wait_for(lambda: size_of(output))
    assert specdec(*arguments, stdin=b"Go on\n").fails_with("another batch")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert finish(process).err.startswith(f"Stopped after 1 prompt. To go on with {output}, run the same")


def test_a_log_has_the_time_left(specdec, counter, monkeypatch):
    monkeypatch.setattr(progress, "_LOGGED_EVERY", -1)
    result = specdec("batch", "-m", counter, "-n", 1, "--parallel", 1, stdin=b"a\nb\nc")
    assert "1 of 3 prompts · " in result.err and result.err.count(" left\n") == 3


def test_the_bar_has_the_time_left_on_a_narrow_screen(counter, tmp_path):
    (tmp_path / "list").write_text("Go\n" * 5000)
    terminal = Terminal(
        "batch", "-m", counter, "--prompts", tmp_path / "list", "-o", tmp_path / "a", columns=60
    )
    terminal.child.expect(r"of 5,000 prompts · \d+ (s|min|h \d+ min) left".encode())
    terminal.child.sendintr()
    assert terminal.finish() == 130 and not terminal.screen.cursor.hidden
