"""Defaults from the settings file and the environment, and the spellings of other tools."""

import shutil

import pytest


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECDEC_CONFIG", str(tmp_path / "config.toml"))
    return tmp_path / "config.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_options_beat_the_environment_which_beats_the_file(
    specdec, counter, tiny, settings, monkeypatch, encoding
):
    shutil.copy(counter, settings.with_name("beside.gguf"))
    settings.write_text(
        'target = "beside.gguf"\nmax-tokens = 4\n[chat]\nmax_tokens = 1\n', encoding, newline="\r\n"
    )
    assert specdec("run", "Go").out == '!"#$\n' and specdec("chat", stdin=b"Go").out == "!\n"
    assert specdec("models", "--json").status == specdec("inspect").status == 0
    monkeypatch.setenv("SPECDEC_MAX_TOKENS", "3")
    monkeypatch.setenv("SPECDEC_TARGET", tiny(says=b"other"))
    assert specdec("run", "Go").out == "oth\n"
    assert specdec("run", "-m", counter, "-n", 2, "Go").out == '!"\n'
    assert specdec("run", "-n", -1, "Go").out == "other\n"


def test_what_is_typed_overrules_a_setting_that_stands_against_it(specdec, counter, settings):
    settings.write_text('system = "Be brief."\nno_think = true\nstop = ["#", "z"]\nquiet = true\n')
    assert "Be brief." in specdec("run", "-m", counter, "--show-prompt", "Go").out
    assert specdec("run", "-m", counter, "--raw", "--think", "!") == (0, '"\n', "")


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("temp = -1", ["key temp", "must be from"]),
        ('threads = "many"', ["key threads", "many"]),
        ("threads = [1]", ["key threads", "single value"]),
        ("max_tokens = 2.5", ["key max_tokens"]),
        ('[run]\nview = "fancy"', ["key run.view", "fancy"]),
        ('targt = "a"', ["key targt", "did you mean target?"]),
        ('session = "a"', ["key session", "no such setting"]),
        ('draft = "absent.gguf"', ["key draft", "does not exist"]),
        ('chat_template = "absent"', ["key chat_template", "not a file"]),
        ("target = big.gguf", ["not TOML", "line 1"]),
    ],
)
def test_a_bad_setting_names_its_file_and_key(specdec, counter, settings, text, phrases):
    settings.write_text(text)
    assert specdec("run", "-m", counter, "Go").fails_with(str(settings), *phrases)
    assert specdec("run", "--help").status == 0


def test_a_bad_variable_is_named(specdec, counter, monkeypatch):
    monkeypatch.setenv("SPECDEC_TOP_P", "2")
    assert specdec("run", "-m", counter, "Go").fails_with("SPECDEC_TOP_P", "must be from")


def test_the_spellings_of_other_tools(specdec, tiny):
    model, common = tiny(), ("-n", 20, "--seed", 1)
    expected = specdec("run", "-m", model, "--temp", 0.3, *common, "two words").out
    assert specdec("run", "--model", model, "--temperature", 0.3, *common, "-p", "two words").out == expected
    assert (
        specdec("run", "two", "words", "-m", model, "--temp", 0.3, "-c", 0, "-t", -1, *common).out == expected
    )
    assert specdec("run", "-m", model, "-p", "two", "words").fails_with("once", status=2)
