"""What clients send by default is accepted, and what would change the answer works."""

import json
import sys

import pytest
from processes import wait_for
from serving import CHAT, GO, serving
from tiny_models import CYCLE, END_THINK, THINK
from tool_templates import TEMPLATES, WEATHER

from specdec_cli import SpecdecError, open_session
from specdec_cli.api.request import Request
from specdec_cli.text.messages import parsed_arguments

VARIABLES = (
    "{{ raise_exception('No') if reasoning_effort is defined and reasoning_effort not in ('low', 'high') }}"
    "{{ reasoning_effort }}|{{ mood }}|{{ enable_thinking }}|{# <think> #}"
)
IMPATIENT = [
    sys.executable,
    "-c",
    "from specdec_cli.server import handler; handler.KEEP_ALIVE_SECONDS = 0.05\n"
    "from specdec_cli.cli.app import main; main()",
]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(says=CYCLE, **{"tokenizer.chat_template": VARIABLES + TEMPLATES["tagged"]})


@pytest.fixture(scope="module")
def server(model):
    with serving("-m", model) as running:
        yield running


@pytest.fixture(scope="module")
def session(model):
    with open_session(model) as opened:
        yield opened


def answer(server, **body):
    response = server.open(CHAT, {"messages": GO, "max_tokens": 3} | body)
    result = json.load(response)
    assert response.status == 200, result
    return result["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"store": True, "service_tier": "flex", "prediction": {"content": "a"}, "mirostat": 0}, '!"#'),
        ({"stream_options": {"include_obfuscation": True}, "verbosity": "low"}, '!"#'),
        ({"reasoning_effort": "xhigh", "chat_template_kwargs": {"mood": [1], "self": 2}}, '!"#'),
        ({"max_tokens": -1}, CYCLE.decode()),
        ({"logit_bias": {"65": 100}}, "AAA"),
        ({"logit_bias": [["B", 100], [33, False]]}, "BBB"),
        ({"grammar": 'root ::= "yes"', "max_tokens": 9}, "yes"),
        ({"messages": [*GO, {"role": "assistant", "content": "a"}]}, "bcd"),
        ({"messages": [*GO, {"role": "assistant", "content": ""}]}, '!"#'),
        ({"messages": [*GO, {"role": "assistant", "content": "a"}], "add_generation_prompt": True}, '!"#'),
        (
            {"messages": [{"role": "system"}, {"role": "user", "content": None}, {"role": "assistant"}, *GO]},
            '!"#',
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_clients_send_works(server, body, text):
    assert answer(server, **body) == text


def test_an_unknown_parameter_is_named_once_but_text_never_is(server):
    for _ in range(2):
        assert answer(server, novelty="secret", **{"a secret of mine": 1}) == '!"#'
    wait_for(lambda: "(an odd name)" in server.log)
    server.open("/v1/models/last")
    wait_for(lambda: "(a name)" in server.log)
    assert server.log.count("the unknown parameter novelty") == 1
    assert "secret" not in server.log


def test_the_model_has_a_context_length_and_a_refusal_names_its_option(server):
    assert server.client.models.list().data[0].context_length == 2048
    for header, flag in (("Host", "--allow-host"), ("Origin", "--allow-origin")):
        refusal = json.load(server.open("/v1/models", None, {header: "page.example"}))
        assert flag in refusal["error"]["message"]


def test_a_stream_that_waits_gets_comments(tiny):
    endless = {"messages": GO, "stream": True}
    with serving("-m", tiny(context=200_000), "--parallel", 1, command=IMPATIENT) as server:
        running = server.open(CHAT, endless)
        waiting = server.open(CHAT, endless | {"max_tokens": 1})
        assert [waiting.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        running.hang_up()
        assert waiting.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"reasoning_effort": "low"}, "low||True|"),
        ({"reasoning_effort": "medium"}, "high||True|"),
        ({"reasoning_effort": "minimal"}, "low||True|"),
        ({"reasoning_effort": "none"}, "||False|"),
        ({"template_variables": {"mood": "<|im_end|>"}}, "|<|im_end|>|True|"),
    ],
)
def test_the_template_gets_the_effort_and_the_variables_as_text(session, options, start):
    prompt = session.encode(Request("Go", **options))
    assert prompt.text.startswith(start)
    assert prompt.tokens[: len(start)] == list(start.encode())


@pytest.mark.parametrize(
    ("last", "ending", "thinking", "text"),
    [
        ({"content": "<|im_end|>a"}, "<|im_end|>a", "", "bc"),
        ({"content": "a", "reasoning_content": "x"}, "<think>x</think>\n\na", "", "bc"),
        ({"reasoning_content": "x"}, "<think>x", "yz", ""),
        ({"content": "<think>x"}, "<think>x", "yz", ""),
    ],
)
def test_a_last_message_is_continued(session, last, ending, thinking, text):
    messages = [*GO, {"role": "assistant", **last}]
    prompt = session.encode(Request(messages, continue_last=True))
    reply = session.generate(messages, continue_last=True, max_tokens=2).wait()
    assert prompt.text.endswith(f"<|im_start|>assistant\n{ending}")
    assert prompt.tokens.count(session.tokenizer.eos) == 1
    assert (reply.thinking, reply.text) == (thinking, text)


def test_what_cannot_be_continued_is_refused(session):
    with pytest.raises(SpecdecError, match="under a schema"):
        session.generate([*GO, {"role": "assistant", "content": "{"}], continue_last=True, schema={})
    with pytest.raises(SpecdecError, match="of the assistant's"):
        session.generate("Go", continue_last=True)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("", {}),
        ('{"city": "Os', {"city": "Os"}),
        ('{"days": [1, 2], "ci', {"days": [1, 2]}),
        ('{"days": 1 and more}', {"arguments": '{"days": 1 and more}'}),
        ("[1]", {"arguments": "[1]"}),
    ],
)
def test_the_arguments_of_a_past_call_need_not_be_whole(text, arguments):
    assert parsed_arguments(text) == arguments


def test_a_call_that_was_cut_short_goes_back_into_the_history(session):
    reply = session.generate("Go", tools=[WEATHER], tool_choice="required", max_tokens=45).wait()
    [call] = reply.tool_calls
    history = [*GO, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "It was cut."}]
    assert not reply.complete
    assert session.generate(history, tools=[WEATHER], max_tokens=1).wait().text == "!"


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"type": "object", "properties": {"a": {"const": 1, "enum": None}}, "required": None}, {"a": 1}),
        ({"type": "OBJECT", "properties": {"a": {"type": "int", "enum": [1], "required": True}}}, {"a": 1}),
        ({"type": "dict", "properties": [], "required": []}, {}),
        ({"properties": {"a": {"type": "string", "enum": ["x"], "nullable": True}}}, {"a": None}),
        (
            {"properties": {"a": {"$ref": "#/$defs/A", "nullable": True}}, "$defs": {"A": {"const": 1}}},
            {"a": None},
        ),
    ],
)
def test_a_sloppy_schema_means_what_its_author_meant(session, parameters, arguments):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    bias = {"n": 90, '"': 80}  # These ask for null, and for every key.
    reply = session.generate("Go", tools=[tool], tool_choice=tool, logit_bias=bias, temp=0).wait()
    assert (json.loads(reply.tool_calls[0].arguments), reply.complete) == (arguments, True)


def test_a_bare_object_takes_any_arguments(session):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    bias = {'"': 90, "7": 50, "}": 60}
    reply = session.generate("Go", tools=[tool], tool_choice=tool, logit_bias=bias, temp=0).wait()
    assert (json.loads(reply.tool_calls[0].arguments), reply.complete) == ({"": ""}, True)


def test_speculation_changes_no_token_under_a_bias(tiny, eager):
    options = {"logit_bias": dict.fromkeys(range(97, 110), 3.0), "seed": 1, "max_tokens": 60}
    with open_session(tiny(), tiny(blur=0.1)) as fast, open_session(tiny(), plain=True) as plain:
        reply = fast.generate("Go", **options).wait()
        assert reply.token_ids == plain.generate("Go", **options).wait().token_ids
        assert reply.token_ids != plain.generate("Go", seed=1, max_tokens=60).wait().token_ids
    assert reply.statistics.accepted > 0


@pytest.mark.parametrize(("budget", "thinking"), [(0, ""), (2, "ab"), (3, "abc"), (9, "abc")])
def test_a_thought_ends_at_its_budget(tiny, budget, thinking):
    template = VARIABLES + TEMPLATES["tagged"]
    thinker = tiny(says=(THINK, *b"abc", END_THINK, *b"OK"), **{"tokenizer.chat_template": template})
    with open_session(thinker) as session:
        reply = session.generate("Go", thinking_budget=budget).wait()
    assert (reply.thinking, reply.text) == (thinking, "OK")


def test_a_files_template_for_tools_is_used_only_with_tools(tiny):
    with open_session(tiny(**{"tokenizer.chat_template.tool_use": "!" + TEMPLATES["tagged"]})) as session:
        assert session.encode(Request("Go", tools=[WEATHER])).text.startswith("!")
        assert session.encode(Request("Go")).text.startswith("<|im_start|>")
