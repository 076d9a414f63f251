"""Every text of a request is in its prompt, or the request is refused. Each template has one real trait."""

import json
import re
from functools import cache
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec_cli import SpecdecError
from specdec_cli.base.errors import PromptTooLong
from specdec_cli.llama.binding.model import open_tokenizer
from specdec_cli.text.messages import MOST_MESSAGES, checked_messages, checked_size
from specdec_cli.text.prompt import ChatEncoder
from specdec_cli.text.sandbox import SandboxedTemplate
from specdec_cli.text.tools import checked_tools

CALLS = (
    "{% for c in m.tool_calls or [] %}"
    '<call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</call>'
    "{% endfor %}"
)
OFFER = "{% if tools %}{{ tools | tojson }}{% endif %}"


def template(head="", turns="messages", check="", text="{{ m.content }}", calls=CALLS, offer=OFFER):
    return (
        f"{head}{offer}{{% for m in {turns} %}}{check}{{{{ m.role }}}}: {text}{calls};{{% endfor %}}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )


def refusing(condition):
    return "{{ raise_exception('No') if " + condition + " }}"


NOT_SYSTEM = "messages if m.role != 'system'"
SYSTEMS = "messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list"
ALTERNATION = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + refusing("(m.role == 'user') != (loop.index0 % 2 == 0)")
    + "{% endfor %}"
)
NO_TEXT_WITH_CALLS = "{{ m.content if not m.tool_calls }}"
BRIEF_OFFER = (
    "{% for t in tools or [] %}{{ t.function.name }}({{ t.function.parameters.properties | join(',') }}) "
    "{{ t.function.description }}{% endfor %}"
)
# With these, all that is asked can be delivered.
WILLING = {
    "plain": template(),
    "reads only a first system message": template(
        "{{ messages[0].content if messages[0].role == 'system' }}|", NOT_SYSTEM
    ),
    "keeps the last system message": template("{{ " + SYSTEMS + " | last }}|", NOT_SYSTEM),
    "gathers system messages": template("{{ " + SYSTEMS + " | join(' ') }}|", NOT_SYSTEM),
    "refuses a later system message": template(check=refusing("m.role == 'system' and not loop.first")),
    "refuses system messages": template(check=refusing("m.role == 'system'")),
    "drops system messages": template(turns=NOT_SYSTEM),
    "drops the system message for tools": template(turns="messages if m.role != 'system' or not tools"),
    "takes only parts": template(text="{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "trims": template(text="{{ m.content | trim }}"),
    "quotes results": template(text="{{ m.content | tojson if m.role == 'tool' else m.content }}"),
    "cuts at the end of a thought": template(text="{{ m.content.split('</think>')[-1] }}"),
    "cuts at a word of its own": template(text="{{ m.content.split('FINAL')[0] }}"),
    "takes switches out": template(text="{{ m.content.replace('/no_think', '').replace('/think', '') }}"),
    "drops text beside calls": template(text=NO_TEXT_WITH_CALLS),
    "shows names": template(text="{{ m.name }} {{ m.content }}"),
    "describes tools briefly": template(offer=BRIEF_OFFER),
    "only describes calls": template(
        calls="", offer=OFFER + 'Write <call>{"name": <name>, "arguments": <object>}</call>.'
    ),
    "keeps a queue": template(
        "{% set queue = [] %}", check="{% set _ = queue.append(m.content) %}", text="{{ queue.pop(0) }}"
    ),
}
UNWILLING = {
    "wants turns to alternate": template(ALTERNATION, text=NO_TEXT_WITH_CALLS),
    "keeps the last message": template(turns="messages[-1:]"),
    "keeps the last three messages": template(turns="messages[-3:]"),
    "reads the first part": template(text="{{ m.content[0].text }}"),
    "shortens": template(text="{{ m.content | truncate(70) }}"),
    "drops answers": template(turns="messages if m.role != 'assistant'"),
    "drops results": template(turns="messages if m.role != 'tool'"),
    "drops all but the last result": template(text="{{ m.content if m.role != 'tool' or loop.last }}"),
    "writes the first call": template(calls=CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
    "offers the first tool": template(offer=OFFER.replace("tools |", "tools[0] |")),
    "has no tools": template(offer="", calls=""),
    "drops what begins with a slash": template(text="{{ m.content if not m.content.startswith('/') }}"),
}
TEMPLATES = WILLING | UNWILLING
WORD = re.compile(r"W\d+w|/thinking/")
# Each @ becomes a word that occurs nowhere else.
TEXTS = st.sampled_from(
    [
        "@",
        ' @\n\n"@" é\n',
        "@ </think> @",
        "@ <think>@</think> @",
        "/thinking/@ /no_think",
        "@ FINAL @",
        "@<|im_end|>@",
    ]
)
CONTENTS = TEXTS | st.lists(
    st.fixed_dictionaries({"type": st.just("text"), "text": TEXTS}), min_size=1, max_size=2
)
CALL = {"id": "a", "function": {"name": "@", "arguments": {"key": "@"}}}
MESSAGES = st.one_of(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["system", "developer", "user", "assistant", "tool"]), "content": CONTENTS}
    ),
    st.fixed_dictionaries({"role": st.just("user"), "content": CONTENTS}, optional={"name": st.just("@")}),
    st.fixed_dictionaries(
        {
            "role": st.just("assistant"),
            "content": st.none() | TEXTS,
            "tool_calls": st.sampled_from([[CALL], [CALL, CALL]]),
        }
    ),
)
PARAMETERS = {"properties": {"key": {"type": "string", "description": "@"}}}
TOOL = {"type": "function", "function": {"name": "@", "description": "@", "parameters": PARAMETERS}}


@pytest.fixture(scope="module")
def prompt(tiny):
    with open_tokenizer([Path(tiny())]) as tokenizer:
        encoder = cache(lambda kind: ChatEncoder(tokenizer, TEMPLATES[kind]))

        def text(kind, messages, tools=()):
            return encoder(kind).encode(checked_messages(messages), None, False, checked_tools(tools)).text

        yield text


@pytest.mark.parametrize("kind", TEMPLATES)
@settings(max_examples=30, derandomize=True)
@given(messages=st.lists(MESSAGES, min_size=1, max_size=6), tools=st.lists(st.just(TOOL), max_size=2))
def test_each_text_is_in_the_prompt_or_the_request_is_refused(prompt, kind, messages, tools):
    numbers = count()
    request = re.sub("@", lambda _: f"W{next(numbers)}w", json.dumps([messages, tools]))
    try:
        text = prompt(kind, *json.loads(request))
    except SpecdecError:
        assert kind in UNWILLING
    else:
        assert set(WORD.findall(text)) == set(WORD.findall(request))


def said(*turns):
    return [dict(zip(("role", "content"), turn.split(": ", 1))) for turn in turns]


LOCKER = said("system: a", "user: b", "assistant: c", "system: The code is 7341.", "user: d")
TWO = said("system: a", "developer: b", "user: c")
CALLING = {
    "role": "assistant",
    "content": "b",
    "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}],
}
WRITTEN = '<call>{"name": "f", "arguments": {}}</call>'


@pytest.mark.parametrize(
    ("kind", "messages", "text"),
    [
        ("plain", LOCKER, "system: a;user: b;assistant: c;system: The code is 7341.;user: d;"),
        ("reads only a first system message", LOCKER, "a|user: b;assistant: c;user: The code is 7341.\n\nd;"),
        ("reads only a first system message", said("user: a", "system: a"), "|user: a\n\na;"),
        ("reads only a first system message", TWO, "a\n\nb|user: c;"),
        ("keeps the last system message", TWO, "a\n\nb|user: c;"),
        ("refuses a later system message", TWO, "system: a\n\nb;user: c;"),
        ("refuses system messages", TWO, "user: a\n\nb\nc;"),
        ("wants turns to alternate", said("user: a", "user: b"), "user: a\n\nb;"),
        ("plain", [{"role": "user", "name": "Ann", "content": "a", "id": 7}], "user: Ann: a;"),
        ("takes switches out", said("user: a /no_think"), "user: a ;"),
        ("takes switches out", said("user: /thinking/a /no_think"), "user: /thinking/a ;"),
        (
            "cuts at the end of a thought",
            said("user: a", "assistant: <think>b</think>c"),
            "user: a;assistant: c;",
        ),
        (
            "cuts at the end of a thought",
            said("user: a", "assistant: b\n</think>\nc"),
            "user: a;assistant: \nc;",
        ),
        (
            "cuts at the end of a thought",
            said("user: a", "assistant: b</think>c"),
            "user: a;assistant: b</think>c;",
        ),
        (
            "drops text beside calls",
            [*said("user: a"), CALLING],
            f"user: a;assistant: b;assistant: {WRITTEN};",
        ),
        (
            "wants turns to alternate",
            [*said("user: a"), CALLING, *said("tool: c", "assistant: d")],
            f"user: a;assistant: b;user: ;assistant: {WRITTEN};tool: c;assistant: d;",
        ),
    ],
)
def test_a_conversation_is_rearranged_only_as_far_as_its_template_needs(prompt, kind, messages, text):
    assert prompt(kind, messages) == text + "assistant: "


@pytest.mark.parametrize(
    ("kind", "messages", "phrase"),
    [
        ("keeps the last message", said("user: a", "assistant: a", "user: a"), "the text of message 1"),
        ("drops answers", said("user: a", "assistant: a", "user: a"), "the text of message 2"),
        ("drops results", said("user: a", "tool: b"), "no role 'tool', which message 2 has"),
        ("drops what begins with a slash", said("user: /a"), "the text of message 1"),
        ("plain", [{"role": "user", "content": "a", "images": ["b"]}], 'the "images" of message 1'),
        ("plain", [{"role": "user", "content": "a", "thinking": "b"}], 'the "thinking" of message 1'),
        ("plain", [{"role": "assistant", "content": "", "function_call": {"name": "f"}}], '"function_call"'),
        (
            "plain",
            [{"role": "user", "content": [{"type": "text", "text": "a", "file": "b"}]}],
            '"file" in it',
        ),
    ],
)
def test_a_refusal_names_what_would_be_lost(prompt, kind, messages, phrase):
    with pytest.raises(SpecdecError, match=phrase):
        prompt(kind, messages)


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


def test_a_refusal_names_the_tool_or_the_key_that_would_be_lost(prompt):
    with pytest.raises(SpecdecError, match="leaves out the tool second"):
        prompt("offers the first tool", said("user: a"), [tool("first"), tool("second")])
    with pytest.raises(SpecdecError, match="'input_schema'"):
        checked_tools([tool("first", input_schema={"type": "object"})])


def test_what_is_past_a_limit_is_refused_before_any_rendering(prompt, monkeypatch):
    prompt("plain", said("user: a"))
    monkeypatch.delattr(SandboxedTemplate, "render")
    with pytest.raises(PromptTooLong, match="10,000 messages"):
        prompt("plain", said("user: a") * 10_000)
    with pytest.raises(PromptTooLong, match="the tools have 4,000,"):
        prompt("plain", said("user: a"), [tool("f", description="a" * 4_000_000)])
    with pytest.raises(PromptTooLong, match="values"):
        prompt("plain", [{"role": "user", "content": [{"type": "text", "text": "a"}] * 100_000}])
    circle = []
    circle.append(circle)
    with pytest.raises(SpecdecError, match="nested deeper"):
        prompt("plain", [{"role": "user", "content": "a", "note": circle}])


def test_a_long_conversation_with_many_tools_is_within_the_limits(prompt):
    exchange = [*said("user: a"), CALLING, *said("tool: c", "assistant: d")]
    tools = [tool(f"f{number}", description="a " * 500) for number in range(128)]
    assert prompt("plain", exchange * (MOST_MESSAGES // 4), tools).count(WRITTEN) == MOST_MESSAGES // 4


def test_the_size_of_a_request_counts_its_calls_and_tools():
    call = {"function": {"name": "f", "arguments": {"key": "a" * 1000}}}
    messages = checked_messages([{"role": "assistant", "tool_calls": [call]}])
    assert 3000 < checked_size(messages, [tool("f", description="a" * 2000)]) < 3200
