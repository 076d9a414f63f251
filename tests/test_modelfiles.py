"""Ollama's models: a Modelfile gives defaults, and whatever in it is not used is named."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from model_stores import add_to_ollama, blob_of, use_private_home
from tiny_models import CHATML, CYCLE, START

from specdec_cli import open_session
from specdec_cli.api.request import Request
from specdec_cli.engine.sampling import Sampling

SHOTS = [{"role": "user", "content": "Is it?"}, {"role": "assistant", "content": "yes"}]
GO_CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One for all tests, so that each blob has its first-use check once."""
    return tmp_path_factory.mktemp("home") / "ollama"


@pytest.fixture
def create(store, counter, monkeypatch):
    use_private_home(store.parent, monkeypatch)

    def add(name="mine", weights=counter, **parts):
        return add_to_ollama(store, name, weights, **parts)

    return add


def chat(*turns):
    messages = (turn.split(": ", 1) for turn in turns)
    past = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in messages)
    return past + "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), chat("system: Café {{ x }}", "user: Is it?", "assistant: yes", "user: Go")),
        (("--system", "Typed"), chat("system: Typed", "user: Is it?", "assistant: yes", "user: Go")),
        (("--system", ""), chat("user: Is it?", "assistant: yes", "user: Go")),
        (("--raw",), "Go"),
    ],
)
def test_system_and_messages_open_the_prompt(specdec, create, options, expected):
    name = create(system="Café {{ x }}", messages=SHOTS)
    assert specdec("run", "-m", name, "Go", "--show-prompt", *options) == (0, expected, "")


def test_neighbours_of_one_role_become_one_turn(specdec, create):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "One"}]
    result = specdec("run", "-m", create(system="Mario", messages=messages), "Go", "--show-prompt")
    assert result.out == chat("system: Mario\n\nBe brief", "user: One\n\nGo")


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_conversations_own_system_message_wins(create, role):
    messages = [{"role": role, "content": "Ours"}, {"role": "user", "content": "Go"}]
    with open_session(create(system="Theirs"), plain=True) as session:
        assert session.encode(Request(messages)).text == chat("system: Ours", "user: Go")


def test_a_saved_conversation_does_not_take_in_the_modelfile(specdec, create, tmp_path):
    name = create(system="Mario", messages=SHOTS, params={"num_predict": 2})
    for _ in range(2):
        specdec("run", "-m", name, "Go", "--session", tmp_path / "talk.json")
    saved = json.loads((tmp_path / "talk.json").read_text())
    assert [message["content"] for message in saved] == ["Go", '!"'] * 2


def test_parameters_are_defaults_below_options(create):
    parameters = {"temperature": 0, "top_k": 7, "top_p": 0.5, "min_p": 0.1, "repeat_penalty": 1.01}
    parameters |= {"presence_penalty": 0.2, "frequency_penalty": 0.3, "repeat_last_n": -1}
    name = create(params=parameters | {"num_ctx": 300, "num_predict": 6, "stop": ["$"]})
    with open_session(name) as session:
        assert session.target.limit == 300
        penalties = {"repeat_penalty": 1.01, "presence_penalty": 0.2, "frequency_penalty": 0.3}
        expected = Sampling(temp=0, top_k=7, top_p=0.5, min_p=0.1, penalty_last_n=-1, **penalties)
        assert session.sampling(Request()) == expected
        assert session.sampling(Request(temp=2, top_k=0)) == replace(expected, temp=2, top_k=0)
        assert [reply.text for reply in session.batch(["a", "b"])] == ['!"#'] * 2
        assert session.generate("Go", stop="z").wait().text == '!"#$%&'
        assert session.generate("Go", stop="z", max_tokens=8).wait().text == CYCLE[:8].decode()
    with open_session(name, ctx=400) as session:
        assert session.target.limit == 400


def test_the_seed_is_a_default_too(create, tiny):
    name = create(weights=tiny(), params={"seed": 5, "num_predict": 30, "temperature": 2})
    with open_session(name) as session:
        unset, same, other = (session.generate("Go", seed=seed).wait().token_ids for seed in (None, 5, 6))
    assert unset == same != other


def test_a_stop_that_spells_a_control_token_ends_the_reply(specdec, create, tiny):
    name = create(weights=tiny(says=[*b"ab", START, *b"cd"]), params={"stop": ["<|im_start|>"]})
    assert specdec("run", "-m", name, "Go").out == "ab\n"


def test_ollamas_ways_of_saying_no_limit_are_understood(specdec, create):
    unset = {"num_predict": -1, "seed": -1, "num_gpu": -1, "num_thread": 0, "mirostat": 0, "typical_p": 1}
    report = specdec("inspect", "-m", create(params=unset | {"num_ctx": 10**6}), "-md", "none", "--json")
    assert report.json["context"] == 2048 and "not used" not in report.err


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("mirostat", 2), ("typical_p", 0.5), ("num_keep", 24), ("top_p", 7), ("seed", "x"), ("stop", [""])],
)
def test_a_parameter_that_is_not_used_is_named(specdec, create, parameter, value):
    result = specdec("run", "-m", create(params={parameter: value, "top_k": 3}), "Go", "--show-prompt")
    assert result.status == 0 and f"not used: {parameter} {value!r}." in result.err


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"template": GO_CHATML}, False),
        ({"template": "{{ if .Tools }}Call {{ if .X }}one{{ end }} tool{{ end }}" + GO_CHATML}, False),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "qwen3.5"}}, False),
        ({"template": "{{ .Prompt }}"}, True),
        ({"template": "<|im_start|>user\n{{ .Prompt }}<|im_end|>"}, True),
        ({"template": "{{ if .Tools }}Call{{ else }}Rhyme{{ end }}" + GO_CHATML}, True),
        ({"template": '{{ "Rhyme" }}' + GO_CHATML}, True),
        ({"template": GO_CHATML, "base": "stock:latest"}, True),
    ],
)
def test_a_template_is_named_unless_it_restates_the_ggufs(specdec, create, parts, named):
    result = specdec("run", "-m", create(**parts), "Go", "--show-prompt")
    assert result.out == chat("user: Go") and ("TEMPLATE of mine:latest" in result.err) == named


def test_a_system_message_that_only_the_ggufs_template_adds_is_named(specdec, create, tiny):
    template = "{% if messages[0].role != 'system' %}You are tiny.{% endif %}" + CHATML
    parts = {"weights": tiny(**{"tokenizer.chat_template": template}), "template": GO_CHATML}
    assert "adds a system message" in specdec("run", "-m", create(**parts), "Go", "--show-prompt").err
    assert not specdec("run", "-m", create(**parts, system="Mario"), "Go", "--show-prompt").err


def test_a_model_with_only_a_go_template_says_so(specdec, create, tiny):
    name = create(weights=tiny(**{"tokenizer.chat_template": None}), template=GO_CHATML)
    assert specdec("run", "-m", name, "Go", "--show-prompt").fails_with("TEMPLATE", "--chat-template")


def listed(specdec):
    return {model["name"]: model for model in specdec("models", "--json").json["models"]}


def test_an_adapter_is_refused(specdec, create):
    assert specdec("run", "-m", create(adapter="LoRA"), "Go").fails_with("ADAPTER", "llama-export-lora")
    assert "ADAPTER" in listed(specdec)["mine:latest"]["problem"]


@pytest.mark.parametrize("parts", [{"params": "{"}, {"params": []}, {"messages": [3]}, {"system": "Lost"}])
def test_a_damaged_modelfile_is_refused(specdec, create, store, parts):
    name = create(**parts)
    blob_of(store, b"Lost").unlink(missing_ok=True)
    assert specdec("run", "-m", name, "Go").fails_with("Modelfile of mine:latest", "create the model again")
    assert "cannot be read" in listed(specdec)["mine:latest"]["problem"]


def test_each_name_of_one_blob_has_its_own_modelfile(specdec, create, store, counter, monkeypatch, tmp_path):
    names = ["a:latest", "b:7b", "hf.co/owner/repo:Q8_0"]
    for name in names:
        create(name, system=name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    assert set(names) <= listed(specdec).keys()
    for typed, name in [*zip(names, names), ("a", "a:latest")]:
        assert specdec("run", "-m", typed, "Go", "--show-prompt").out == chat(f"system: {name}", "user: Go")
    assert "--target b:7b" in specdec("inspect", "-m", "b:7b", "-md", "none", "--json").json["command"]
    blob = blob_of(store, Path(counter).read_bytes())
    for weights_alone in (blob, blob.name):
        assert specdec("run", "-m", weights_alone, "Go", "--show-prompt").out == chat("user: Go")


def test_a_draft_reads_the_targets_modelfile_and_not_its_own(create, eager):
    draft = create("draft", system="The draft's", params={"num_predict": 1})
    with open_session(create(system="Mario", messages=SHOTS), draft) as session:
        reply = session.generate("Go")
        assert reply.sequence.draft_prompt() == session.encode(Request("Go")).tokens
        assert reply.wait().text == CYCLE.decode()
