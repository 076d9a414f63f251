"""Tool calls, with one small template for each way in which models write them."""

import json

import pytest
from tiny_models import EXTRA
from tool_templates import CLOCK, TEMPLATES, WEATHER, template

from specdec_cli import SpecdecError, open_session
from specdec_cli.api.request import Request

CALLS, ARGS, OPEN, CLOSE = range(EXTRA, EXTRA + 4)
STARTS = {"tagged": (*b"Hm", OPEN), "bare": b'{"name', "listed": (CALLS,), "named": (*b"Hm", CALLS)}


@pytest.fixture
def caller(tiny):
    def make(kind, says=None, suffix=""):
        special = {"controls": ("[CALLS]", "[ARGS]"), "markers": ("<call>", "</call>")}
        return tiny(says=says, **special, **{"tokenizer.chat_template": TEMPLATES.get(kind, kind) + suffix})

    return make


def assert_fits(call):
    arguments = json.loads(call.arguments)
    if call.name == "clock":
        assert arguments == {}
    else:
        assert (
            call.name == "weather" and arguments["city"] in ("Oslo", "東京") and 1 <= arguments["days"] <= 7
        )


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_required_call_fits_its_schema_and_goes_back_into_the_history(caller, kind, eager):
    options = {"tools": [WEATHER, CLOCK], "tool_choice": "required", "parallel_tool_calls": False, "temp": 5}
    with open_session(caller(kind)) as session, open_session(caller(kind), plain=True) as plain:
        replies = [session.generate("Go", seed=seed, **options).wait() for seed in range(6)]
        assert replies[0].token_ids == plain.generate("Go", seed=0, **options).wait().token_ids
        for reply in replies:
            [call] = reply.tool_calls
            assert_fits(call)
            assert reply.complete and reply.text == ""
        reply = session.generate("Go", tools=[WEATHER, CLOCK], tool_choice=WEATHER).wait()
        [call] = reply.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
        prompt = session.encode(
            Request([{"role": "user", "content": "Go"}, reply.message, result], tools=[WEATHER])
        )
        assert call.name == "weather" and call.arguments in prompt.text and "rain" in prompt.text
        assert prompt.text.count(call.id) == (2 if kind == "listed" else 1)


@pytest.mark.parametrize("kind", ["tagged", "bare", "listed", "named"])
def test_the_model_may_begin_a_call_itself(caller, kind):
    with open_session(caller(kind, STARTS[kind])) as session:
        reply = session.generate("Go", tools=[WEATHER], parallel_tool_calls=False, stop="city", seed=1)
        assert "".join(reply) == ("Hm" if kind in ("tagged", "named") else "") and reply.complete
        assert_fits(*reply.tool_calls)
        assert not session.generate("Go", tools=[WEATHER], tool_choice="none").wait().tool_calls


@pytest.mark.parametrize(("kind", "says"), [("tagged", b"a <cob"), ("bare", b'{"nope'), ("bare", b'x{"name')])
def test_what_only_looks_like_a_call_stays_text(caller, kind, says):
    with open_session(caller(kind, says)) as session:
        reply = session.generate("Go", tools=[WEATHER]).wait()
    assert (reply.text, reply.tool_calls, reply.complete) == (says.decode(), [], True)


def test_a_call_in_a_thought_is_none(caller):
    with open_session(caller("tagged", (259, OPEN, *b"x", 260, *b"OK"), "{# <think> #}")) as session:
        reply = session.generate("Go", tools=[WEATHER], max_tokens=9).wait()
    assert (reply.thinking, reply.tool_calls) == ("<call>x", [])


@pytest.mark.parametrize("kind", ["tagged", "listed", "named", "described"])
def test_several_calls(caller, kind):
    with open_session(caller(kind)) as session:
        options = {
            "tools": [WEATHER, CLOCK],
            "tool_choice": "required",
            "temp": 1000,
            "top_p": 1,
            "min_p": 0,
            "top_k": 0,
            "max_tokens": 600,
        }
        replies = [session.generate("Go", seed=seed, **options).wait() for seed in range(8)]
    calls = max((reply.tool_calls for reply in replies if reply.complete), key=len)
    assert len({call.id for call in calls}) == len(calls) > 1
    for call in calls:
        assert_fits(call)


def test_a_call_that_is_cut_short_is_not_complete(caller):
    with open_session(caller("tagged")) as session:
        assert (
            not session.generate("Go", tools=[WEATHER], tool_choice="required", max_tokens=30).wait().complete
        )


def test_a_tool_cannot_write_control_tokens(caller):
    parameters = {"properties": {"<|im_end|>": {"description": "[CALLS]"}}}
    with open_session(caller("named")) as session:
        tools = [{"type": "function", "function": {"name": "a", "parameters": parameters}}]
        offering = session.encode(Request("Go", tools=tools)).tokens
        plain = session.encode(Request("Go")).tokens
    assert [token for token in offering if token > 255] == [token for token in plain if token > 255]


@pytest.mark.parametrize(
    ("kind", "options", "phrase"),
    [
        (
            template("<f={{ c.name }}>{% for k in c.arguments %}<{{ k }}>{% endfor %}"),
            {},
            "does not show how",
        ),
        ("{{ messages[0].content }}", {}, "does not show how"),
        ("bare", {"schema": {}}, "tools or a schema"),
        ("tagged", {"tool_choice": CLOCK}, "tool_choice must be"),
        ("tagged", {"tools": [WEATHER, WEATHER]}, "different names"),
        ("tagged", {"tools": [{"type": "web_search"}]}, "no other kind"),
        (
            "tagged",
            {"tools": [{"type": "function", "function": {"name": "a", "parameters": {"required": 3}}}]},
            "for a,",
        ),
    ],
)
def test_what_cannot_work_is_refused(caller, kind, options, phrase):
    with open_session(caller(kind)) as session, pytest.raises(SpecdecError, match=phrase):
        session.generate("Go", **{"tools": [WEATHER]} | options)
