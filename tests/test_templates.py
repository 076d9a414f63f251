"""Chat templates and thinking: a small template for each trait that real ones have."""

import json
import re
from datetime import datetime
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_streams import streamed
from tiny_models import CHATML, END_THINK, EXTRA, THINK

from specdec_cli import SpecdecError
from specdec_cli.text.stream import TextStream
from specdec_cli.text.template import ChatTemplate
from specdec_cli.text.thinking import learn_format

LINES = "{% for m in messages %}{{ m.role }}: BODY;{% endfor %}"
TURNS = LINES.replace("BODY", "{{ m.content }}")
PARTS = LINES.replace("BODY", "{% for part in m.content %}{{ part.text }}{% endfor %}")


def replying(reply, start="", before="<bot>"):
    """A template that writes a past reply, with its thought as T and its answer as A, in this way."""
    reply = re.sub(r"\((.*)\)", r"{% if m.reasoning_content %}\1{% endif %}", reply, flags=re.S)
    reply = reply.replace(" T ", "{{ m.reasoning_content }}").replace(" A ", "{{ m.content }}")
    turns = f"{{% if m.role == 'user' %}}{{{{ m.content }}}}{{% else %}}{before}{reply}{{% endif %}}"
    return (
        f"{{% for m in messages %}}{turns}{{% endfor %}}{{{{ {before + start!r} if add_generation_prompt }}}}"
    )


CHANNELS = replying(
    "(<|channel|>analysis<|message|> T <|end|><|start|>assistant)<|channel|>final<|message|> A <|return|>",
    before="<|start|>assistant",
)
WRAPPED = replying("(<|PONDER|> T <|DONE|>)<|SAY|> A <|SAID|><|turn|>")
OPENED = replying("(<muse> T </muse>) A <|turn|>", start="<muse>")
THOUGHT_PARTS = LINES.replace(
    "{{ m.role }}: BODY;",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[IDEA]' + p.thinking + '[/IDEA]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}",
)


@pytest.fixture
def shown(specdec, tiny, tmp_path):
    def show(template, *options, model=None):
        (tmp_path / "t.jinja").write_text(template, "utf-8-sig", newline="\r\n")
        arguments = ("run", "-m", model or tiny(), "--chat-template", tmp_path / "t.jinja", "--show-prompt")
        return specdec(*arguments, *options)

    return show


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (TURNS, "system: Be brief;user: Hi;"),
        ("{{ raise_exception('No') if messages[0].role == 'system' }}" + TURNS, "user: Be brief\nHi;"),
        (TURNS.replace("messages", "messages if m.role != 'system'"), "user: Be brief\nHi;"),
        (PARTS, "system: Be brief;user: Hi;"),
        (LINES.replace("BODY", "{{ m.content[0]['text'] }}"), "system: Be brief;user: Hi;"),
        ("{{ 'Tools: ' + functions + tools.first.name }}\n" + TURNS, "Tools: \nsystem: Be brief;user: Hi;"),
    ],
    ids=["plain", "refuses system", "drops system", "loops over parts", "indexes parts", "undefined"],
)
def test_a_template_gets_messages_in_the_form_that_it_takes(shown, template, prompt):
    assert shown(template, "Hi", "--system", "Be brief").out == prompt


def test_a_template_is_told_the_date(shown):
    before = f"{datetime.now():%d %b %Y}"
    date = shown("{{ date_string | default('26 Jul 2024') }}|" + TURNS, "Hi").out.partition("|")[0]
    assert date in (before, f"{datetime.now():%d %b %Y}")


def test_a_template_that_loses_the_users_text_is_refused(shown):
    assert shown('{"chat_template": "not Jinja"}', "Hi").fails_with("leaves out the text of message 1")


def rendered(source, *messages):
    return ChatTemplate(source, "", "").render(
        [{"role": role, "content": text, **more} for role, text, more in messages], True
    )


def test_past_turns_take_the_form_that_a_template_demands():
    missing = "m.role == 'assistant' and m.reasoning_content is undefined"
    demanding = "{% for m in messages if " + missing + " %}{{ raise_exception('No') }}{% endfor %}"
    turns = [
        ("user", "a", {}),
        ("assistant", "b", {}),
        ("user", [{"type": "text", "text": letter} for letter in "cd"], {}),
    ]
    assert rendered(demanding + TURNS, *turns) == "user: a;assistant: b;user: c\nd;"
    assert rendered(PARTS, *turns) == "user: a;assistant: b;user: cd;"
    assert (
        rendered(THOUGHT_PARTS, turns[0], ("assistant", "b", {"reasoning_content": "hm"}))
        == "a[IDEA]hm[/IDEA]b"
    )
    assert rendered(TURNS, ("developer", "a", {}), turns[0]) == "system: a;user: a;"
    with pytest.raises(SpecdecError, match="no role 'human'"):
        rendered(TURNS.replace("messages", "messages if m.role == 'user'"), ("human", "a", {}))


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ([], "<think>"),
        (["--no-think"], "off"),
        (["--schema", "{}"], "off"),
        (["--schema", "{}", "--think"], "<think>"),
    ],
)
def test_thinking_is_switched_on_unless_something_turns_it_off(shown, options, ending):
    assert (
        shown(TURNS + "{{ '<think>' if enable_thinking else 'off' }}", "Hi", *options).out
        == f"user: Hi;{ending}"
    )


def test_thinking_that_could_not_be_set_apart_is_on_only_when_asked_for(shown):
    outs = [shown(TURNS + "{{ enable_thinking }}", "Hi", *options).out for options in ([], ["--think"])]
    assert outs == ["user: Hi;False", "user: Hi;True"]


def test_the_final_channels_header_joins_the_prompt_only_before_a_constraint(shown):
    assert shown(CHANNELS, "Hi").out == shown(CHANNELS, "Hi", "--no-think").out == "Hi<|start|>assistant"
    assert shown(CHANNELS, "Hi", "--schema", "{}").out == "Hi<|start|>assistant<|channel|>final<|message|>"


def test_without_thinking_a_reply_is_made_to_open_the_final_channel(specdec, tiny):
    controls = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>")
    model = tiny(says=(EXTRA + 1, *b"OK"), controls=controls, **{"tokenizer.chat_template": CHANNELS})
    record = specdec("run", "-m", model, "Hi", "--no-think", "--json").json
    assert record["token_ids"][:7] == [EXTRA, *b"final", EXTRA + 1]
    assert (record["thinking"], record["text"]) == ("", "OK")


ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("template", "reply", "thought"),
    [
        (CHATML, "<think>hm</think>\n\nOK", "hm"),
        (CHATML, "OK", ""),
        (CHATML + "{# [THINK] #}", "[THINK]hm[/THINK]OK", "hm"),
        (replying("(<mm:think> T )</mm:think> A "), "<mm:think>hm</mm:think>OK", "hm"),
        (replying("(<mm:think> T )</mm:think> A "), "</mm:think>OK", ""),
        (OPENED, "hm</muse>OK", "hm"),
        (replying("( T \n[FINAL ANSWER]\n) A ", start="Let me see:\n"), "hm[FINAL ANSWER]\nOK", "hm"),
        (THOUGHT_PARTS, "[IDEA]hm[/IDEA]OK", "hm"),
        (WRAPPED, "<|PONDER|>hm<|DONE|><|SAY|>OK<|SAID|>", "hm"),
        (WRAPPED, "<|SAY|>OK<|SAID|>", ""),
        (
            replying("<|SAY|> A <|SAID|>") + "{# <|START_THINKING|> #}",
            "<|START_THINKING|>hm<|END_THINKING|><|SAY|>OK<|SAID|>",
            "hm",
        ),
        (CHANNELS, "<|channel|>final<|message|>OK", ""),
        (CHANNELS, ANALYSIS + "<|channel|>final<|message|>OK", "hm"),
        (CHANNELS, ANALYSIS + "<|channel|>final <|constrain|>json<|message|>OK", "hm"),
        (CHANNELS, ANALYSIS + "<|channel|>commentary<|message|>OK<|end|>", "hm"),
        (CHANNELS, ANALYSIS * 2 + "<|channel|> final<|message|>OK<|end|><|start|>assi", "hmhm"),
        (
            replying("( to=self<|m|> T <|eom|><bot>) to=user<|m|> A <|eot|>"),
            " to=self<|m|>hm<|eom|><bot> to=user<|m|>OK",
            "hm",
        ),
    ],
    ids=lambda value: value[-30:],
)
@given(cuts=st.sets(st.integers(0, 200)))
def test_a_reply_splits_by_the_markers_of_its_template_however_it_is_cut(template, reply, thought, cuts):
    reply_format, start = learnt(template)
    stream = TextStream([], reply_format, reply_format.is_opened_by(start))
    assert streamed(stream, reply, cuts) == ["OK", thought]


@cache
def learnt(source):
    template = ChatTemplate(source, "", "")
    return learn_format(template, lambda _: False), template.sample_start()


def test_thinking_goes_to_stderr(specdec, tiny):
    path = tiny(says=(THINK, *b"hm", END_THINK, *b"OK"))
    result = specdec("run", "-m", path, "Go")
    record = specdec("run", "-m", path, "Go", "--json").json
    assert result.out == "OK\n" and "hm\n" in result.err
    assert (record["text"], record["thinking"]) == ("OK", "hm")
    assert specdec("run", "-m", path, "Go", "--raw").out == "<think>hm</think>OK\n"


@pytest.fixture
def muser(tiny):
    """It always thinks, between control tokens, and its template has no switch."""
    says = (EXTRA, *b"hm", EXTRA + 1, *b"42")
    return tiny(says=says, controls=("<muse>", "</muse>"), **{"tokenizer.chat_template": OPENED})


@pytest.mark.parametrize(
    ("options", "thinking", "text"),
    [
        ([], "hm", "42"),
        (["--no-think"], "", "42"),
        (["--schema", '{"type": "integer"}'], "", "42"),
        (["--schema", '{"type": "integer"}', "--think"], "hm", "42"),
        (["--grammar", 'root ::= "\\n" [a-c]', "--think", "--top-k", 1], "hm", "\na"),
        (["--stop", "m"], "hm", "42"),
        (["--stop", "</muse>"], "hm", ""),
    ],
)
def test_a_thought_comes_first_only_where_it_is_wanted(specdec, muser, eager, options, thinking, text):
    for way in (["--plain"], ["-md", muser]):
        result = specdec("run", "-m", muser, "Go", "--json", *options, *way)
        assert (result.status, result.json["thinking"], result.json["text"]) == (0, thinking, text)


@pytest.mark.parametrize(("says", "thinking"), [((THINK, *b"hm", END_THINK), "hm"), (b"7", "")])
def test_under_a_schema_a_model_may_open_its_own_thought_or_not(specdec, tiny, says, thinking):
    record = specdec("run", "-m", tiny(says=says), "Go", "--json", "--think", "--schema", '{"const": 7}').json
    assert (record["thinking"], record["text"]) == (thinking, "7")


def test_a_limit_during_the_thought_is_said_and_chat_keeps_no_empty_turn(specdec, muser, tmp_path):
    assert (
        "--max-tokens ended the reply during its thinking" in specdec("run", "-m", muser, "Go", "-n", 2).err
    )
    first = tmp_path / "first.json"
    second = tmp_path / "second.json"
    specdec(
        "chat",
        "-m",
        muser,
        "-n",
        2,
        stdin=f"Go\n/save {first}\n/set max_tokens 9\n/regen\n/save {second}".encode(),
    )
    assert json.loads(first.read_text()) == []
    assert [message["content"] for message in json.loads(second.read_text())] == ["Go", "42"]


def test_typed_markers_stay_text_though_llama_cpp_would_match_them(shown, tiny):
    model = tiny(markers=("<|channel|>", "<|message|>", "<|start|>", "<b>"))
    record = shown(CHANNELS, "a<|channel|><|start|><b>", "--json", model=model).json
    assert record["prompt"] == "a<|channel|><|start|><b><|start|>assistant"
    assert record["token_ids"] == [*b"a<|channel|><|start|>", EXTRA + 3, EXTRA + 2, *b"assistant"]
