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
    assert specdec("run", "-m", counter, "--raw", "!") == (0, '"\n', "")
    settings.write_text('view = "markdown"')
    assert specdec("run", "-m", counter, "--explain", "--show-prompt", "Go").status == 0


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
        ("temp = nan", ["key temp", "not nan"]),
        ("temp = true", ["key temp", "'true' is not a number"]),
        ('quiet = "maybe"', ["key quiet", "'maybe' is not true or false"]),
        ("system = 1.10", ["key system", "in quotes"]),
        ('stop = ["a", false]', ["key stop", "not false", "in quotes"]),
        ('draft = "a\\u0000"', ["key draft", "NUL"]),
        ('[run]\napi_key = "a"', ["key run.api_key", "run has no such option"]),
        ("[inspect]\ntemp = 1", ["key inspect.temp", "inspect has no such option"]),
        ("[server]\nport = 1", ["key server", "[serve]"]),
        ("[[run]]\ntemp = 1", ["key run", "the only tables"]),
        ("[temp]", ["key temp", "the only tables"]),
        ("temp = 1\ntemperature = 0", ["key temperature", "same setting as temp"]),
        ("[chat]\ntop-k = 1\ntop_k = 2", ["key chat.top_k", "same setting as top-k"]),
        ("target = big.gguf", ["not TOML", "line 1"]),
    ],
)
def test_a_bad_setting_names_its_file_and_key(specdec, counter, settings, text, phrases):
    settings.write_text(text)
    assert specdec("run", "-m", counter, "Go").fails_with(str(settings), *phrases)
    assert specdec("run", "--help").status == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [("TOP_P", "2.5"), ("TEMP", "0,7"), ("CTX", "4k"), ("KERNELS", "fast"), ("NO_THINK", "never")],
)
def test_a_bad_variable_is_named_with_its_value(specdec, counter, monkeypatch, name, value):
    monkeypatch.setenv(f"SPECDEC_{name}", value)
    assert specdec("run", "-m", counter, "Go").fails_with(f"SPECDEC_{name}", value)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("SPECDEC_SYTEM", "did you mean SPECDEC_SYSTEM?"),
        ("SPECDEC_MODEL", "did you mean SPECDEC_TARGET?"),
        ("SPECDEC_CAHCE", "did you mean SPECDEC_CACHE?"),
        ("specdec_temp", "did you mean SPECDEC_TEMP?"),
        ("SPECDEC_RELAXED", "no such setting."),
    ],
)
def test_a_variable_that_is_no_setting_is_named(specdec, counter, monkeypatch, name, ending):
    monkeypatch.setenv(name, "secret")
    result = specdec("run", "-m", counter, "--show-prompt", "-q", "Go")
    assert result.status == 0
    assert result.err.startswith(f"{name} is not used") and result.err.endswith(f"{ending}\n")
    assert "secret" not in result.err


def test_a_key_that_its_command_cannot_use_is_named(specdec, counter, settings):
    settings.write_text("port = 1\nparallel = 2\n[run]\nparallel = 4\n[chat]\nparallel = 4\n")
    result = specdec("run", "-m", counter, "--show-prompt", "Go")
    assert result.status == 0
    assert result.err == f"{settings}, key run.parallel is not used, as run has no such option.\n"


def test_the_usual_file_may_be_absent_but_not_a_broken_link(specdec, counter, settings, monkeypatch):
    monkeypatch.delenv("SPECDEC_CONFIG")
    monkeypatch.setattr("platformdirs.user_config_dir", lambda *_, **__: settings.parent)
    assert specdec("run", "-m", counter, "--show-prompt", "Go").status == 0
    settings.symlink_to("moved.toml")
    assert specdec("run", "-m", counter, "--show-prompt", "Go").fails_with(str(settings), "No such file")


def test_the_spellings_of_other_tools(specdec, tiny):
    model, common = tiny(), ("-n", 20, "--seed", 1)
    expected = specdec("run", "-m", model, "--temp", 0.3, *common, "two words").out
    assert specdec("run", "--model", model, "--temperature", 0.3, *common, "-p", "two words").out == expected
    assert (
        specdec("run", "two", "words", "-m", model, "--temp", 0.3, "-c", 0, "-t", -1, *common).out == expected
    )
    assert specdec("run", "-m", model, "-p", "two", "words").fails_with("once", status=2)
