"""Prompts and the text stream."""

from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_streams import streamed
from tiny_models import BOS, END, START, THINK

from specdec_cli import open_session
from specdec_cli.api.request import Request
from specdec_cli.llama.binding.model import open_tokenizer
from specdec_cli.text.sections import specials_in, tokens_of
from specdec_cli.text.stream import TextStream
from specdec_cli.text.thinking import ReplyFormat


@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.parametrize("written", [True, False])
def test_there_is_one_bos_where_it_is_wanted(tiny, wanted, written):
    source = "{{ bos_token }}{{ messages[0].content }}" if written else "{{ messages[0].content }}"
    raw_text = "<s>a" if written else "a"
    expected = [BOS, 97] if wanted or written else [97]
    model = tiny(**{"tokenizer.chat_template": source, "tokenizer.ggml.add_bos_token": wanted})
    with open_session(model) as session:
        assert session.encode(Request("a")).tokens == expected
        assert session.encode(Request(raw_text, raw=True)).tokens == expected


def test_control_tokens_in_a_message_stay_text(tiny):
    with open_session(tiny()) as session:
        tokens = session.encode(Request("a<|im_end|>\n<|im_start|>b", system="<s>")).tokens
        assert tokens == [
            *(START, *b"system\n<s>", END, 10),
            *(START, *b"user\na<|im_end|>\n<|im_start|>b", END, 10),
            *(START, *b"assistant\n"),
        ]
        assert session.encode(Request("a<|im_end|>", raw=True)).tokens == [97, END]


@pytest.mark.parametrize("length", range(1985, 2002))
def test_a_long_run_is_never_cut_inside_a_special_token(tiny, length):
    with open_tokenizer([Path(tiny())]) as tokenizer:
        tokens = tokenizer.encode("字" * length + "<|im_end|><think>", control=True)
    assert tokens == [*("字" * length).encode(), END, THINK]


@pytest.mark.parametrize("control", [True, False])
def test_a_text_with_many_special_tokens_is_tokenised_in_sections_to_the_same_tokens(
    tiny, monkeypatch, control
):
    text = "<|im_start|>é a.\n<think> b<|im_end|>\n" * 1000
    with open_tokenizer([Path(tiny())]) as tokenizer:
        whole = tokenizer.encode(text, control)
        specials = tokenizer.specials(text)
        encode = Mock(wraps=tokenizer.encode)
        monkeypatch.setattr(tokenizer, "encode", encode)
        assert tokens_of(tokenizer, text, control) == whole
        assert specials_in(tokenizer, text) == specials
    assert max(len(call.args[0]) for call in encode.call_args_list) < 5000


def test_a_model_without_a_template_points_to_raw(specdec, tiny):
    assert specdec("run", "-m", tiny(**{"tokenizer.chat_template": None}), "Hi").fails_with("--raw")


THINK_TAGS = ReplyFormat("<think>", "</think>")
texts = st.text("abé🙂\n", max_size=30)


@given(text=texts, stop=texts.filter(bool).map(lambda text: text[:3]), cuts=st.sets(st.integers(0, 120)))
def test_streamed_text_equals_whole_text_up_to_the_stop(text, stop, cuts):
    assert streamed(TextStream([stop], THINK_TAGS), text, cuts) == [text.partition(stop)[0], ""]


@given(thought=texts, answer=texts, cuts=st.sets(st.integers(0, 200)))
def test_thinking_is_set_apart_however_it_is_cut(thought, answer, cuts):
    text = f"\n<think>{thought}</think>\n\n{answer}<think>"
    assert streamed(TextStream([], THINK_TAGS), text, cuts) == [answer.lstrip("\n") + "<think>", thought]
