"""What is typed on the command line is used as typed, or named in a refusal."""

import ntpath
import os
from types import SimpleNamespace

import pytest

from specdec_cli.base.errors import SpecdecError
from specdec_cli.base.wording import Option
from specdec_cli.cli.error_wording import as_flag, error_message


@pytest.fixture
def shown(specdec, counter):
    return lambda *arguments: specdec("run", "-m", counter, "--show-prompt", *arguments)


@pytest.mark.parametrize(
    ("command", "flag", "value", "problem"),
    [
        ("run", "--temp", "warm", "'warm' is not a number"),
        ("run", "--temp", "0,7", "'0,7' is not a number"),
        ("run", "--temp", "", "'' is not a number"),
        ("run", "--temp", "nan", "from 0 to 1000, not nan"),
        ("run", "--top-p", "-inf", "from 0 to 1, not -inf"),
        ("run", "-n", "2.5", "'2.5' is not a whole number"),
        ("run", "-n", "0", "not 0"),
        ("run", "-n", "9" * 5000, "'99999"),
        ("run", "--seed", str(2**64), f"not {2**64}"),
        ("run", "-c", "4k", "'4k' is not a whole number"),
        ("run", "-c", "\udcff", "'\\udcff'"),
        ("run", "-t", "\x1b[2J\n", "'\\x1b[2J\\n' is not a whole number"),
        ("run", "--view", "fancy", "'--view': 'fancy' is not one of 'guesses', 'markdown', 'plain';"),
        ("run", "--session", "", "the name of the file is empty"),
        ("batch", "--prompts", "", "the name of the file is empty"),
        ("batch", "--parallel", "33", "from 1 to 32, not 33"),
        ("inspect", "--kernels", "STOCK", "'STOCK' is not one of"),
        ("serve", "--port", "http", "'http' is not a whole number"),
        ("verify", "--seeds", "-1", "not -1"),
    ],
    ids=lambda text: ascii(text)[:20],
)
def test_a_bad_value_is_in_its_error(specdec, counter, command, flag, value, problem):
    result = specdec(command, "-m", counter, flag, value)
    assert result.fails_with(f"'{flag}'", problem, status=2)
    assert len(result.err) < 250


@pytest.mark.parametrize(
    ("word", "advice"),
    [("--tmep", "--temp"), ("-plain", "--plain"), ("-sytem", "--system"), ("- a list", "put -- before")],
)
def test_an_unknown_option_is_named_whole(shown, word, advice):
    assert shown(word, "-q").fails_with(f"No such option: {word}", advice, status=2)


def test_an_unknown_command_gets_a_suggestion(specdec):
    assert specdec("rnu").fails_with("'rnu'. Did you mean 'run'? See --help.", status=2)


def test_a_prompt_may_begin_with_a_dash(shown):
    assert "- a list" in shown("--", "- a list").out
    assert "- a list" in shown("-p", "- a list").out


@pytest.mark.parametrize(
    ("first", "second"),
    [("--system", "-sys"), ("-p", "--prompt"), ("-md", "--draft"), ("--session", "--session")],
)
def test_a_second_text_never_replaces_the_first(shown, first, second):
    assert shown(first, "one", second, "two").fails_with(second, "takes one value", status=2)


def test_the_same_value_twice_is_no_conflict(shown):
    assert shown("-sys", "A", "-sys", "A", "-n", 1, "-n", 1, "Go") == shown("-sys", "A", "Go")


def test_a_later_number_overrules_an_earlier_one_and_says_so(specdec, counter):
    result = specdec("run", "-m", counter, "-n", 9, "Go", "--max-tokens", 2)
    assert result.out == '!"\n'
    assert "--max-tokens 2 replaces the earlier --max-tokens 9." in result.err
    assert specdec("run", "-m", counter, "-n", "x", "-n", 2, "Go").fails_with("'x'", status=2)


@pytest.mark.parametrize(
    "line",
    [
        "run --raw --no-think",
        "run --explain --view markdown",
        "chat --explain --view plain",
        "bench --json --markdown",
        "models --clear-cache --for some.gguf",
    ],
)
def test_an_option_that_another_would_cancel_is_refused(specdec, monkeypatch, counter, line):
    monkeypatch.setenv("SPECDEC_TARGET", counter)
    flags = [word for word in line.split() if word.startswith("--")]
    assert specdec(*line.split()).fails_with(*flags, status=2)


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("run Go --gpu-layers 5", "llama.cpp finds no GPU"),
        ("run Go --json --view markdown", "--view is not used"),
        ("verify --temp 0 --seeds 3", "--seeds is not used"),
    ],
)
def test_an_option_that_cannot_be_used_is_named(specdec, monkeypatch, counter, line, warning):
    monkeypatch.setattr("specdec_cli.loading.fitting.find_devices", lambda _: [])
    arguments = [*line.split(), "-m", counter, "-n", 4, "--quiet"]
    assert specdec(*arguments).err.count(warning) == 1
    without_it = [*line.split()[:-2], "-m", counter, "-n", 4, "--quiet"]
    assert warning not in specdec(*without_it).err


@pytest.mark.parametrize("prompt", ["Solve $$x^2$$", "100%%", "%HOME%", "$HOME", "~", "~/a", "*", "[ab].tx?"])
def test_on_windows_a_prompt_arrives_as_typed(shown, monkeypatch, tmp_path, prompt):
    (tmp_path / "a.txt").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("typer.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(os.path, "expandvars", ntpath.expandvars)
    assert shown("--raw", prompt).out == prompt


def test_a_path_may_begin_with_the_home_folder(shown, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "notes").write_text("At home")
    assert shown("--raw", "--file=~/notes").out == "At home"


def test_a_file_whose_name_is_not_utf8_is_read(shown, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9")
    path.write_text("Inside")
    assert shown("--raw", "-f", path).out == "Inside"
    assert shown(os.fsdecode(b"caf\xe9")).fails_with("the prompt", "0xE9")


@pytest.mark.parametrize(
    ("option", "typed"),
    [
        (Option("gpu_layers"), "--gpu-layers"),
        (Option("gpu_layers", 0), "--gpu-layers 0"),
        (Option("draft", "none"), "--draft none"),
        (Option("plain", True), "--plain"),
        (Option("think", False), "--no-think"),
        (Option("logprobs"), None),
    ],
)
def test_an_option_is_spelt_as_it_is_typed(option, typed):
    assert as_flag(option) == typed


def test_an_error_gives_only_the_remedies_of_the_command_line(shown):
    error = SpecdecError("it is full", t"lower {Option('logprobs')}", t"raise {Option('ctx')}")
    assert error_message(error) == "it is full; raise --ctx"
    assert shown(" ").fails_with("the prompt is empty; give it as an argument, with --file or on stdin")
