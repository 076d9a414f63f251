"""A chat that outlasts its context, and what hands expect of one."""

import json
import re
from itertools import pairwise

import pytest
from terminals import ANSWERED, Terminal
from tiny_models import CYCLE

from specdec_cli import SpecdecError, open_session
from specdec_cli.api.request import Request
from specdec_cli.cli.context_window import ContextWindow
from specdec_cli.cli.conversation import Conversation
from specdec_cli.text import conversation_file

COUNT = CYCLE.decode()
UP = "\x1b[A"


def contents(path):
    return [message["content"] for message in json.loads(path.read_text())]


def said(role, text):
    return {"role": role, "content": text}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "talk.json"


@pytest.fixture
def chat(specdec, counter, file):
    """Pipe some lines to a chat whose every answer is `!"`."""
    return lambda text, *options: specdec(
        "chat", "-m", counter, "-n", 2, "--session", file, *options, stdin=text.encode()
    )


@pytest.fixture(scope="module")
def small(counter):
    with open_session(counter, ctx=512) as session:
        yield session


def fitted(session, messages, **options):
    return ContextWindow(session.encode, session.tokenizer, 512).fit(Request(messages, **options))


@pytest.mark.parametrize("answer", ["ok", "a longer answer " * 2])
def test_old_turns_leave_in_large_steps_and_the_system_message_stays(small, answer):
    messages = [said("system", "Be brief.")]
    left_out = []
    for turn in range(80):
        messages.append(said("user", f"Q{turn}"))
        request, turns, _ = fitted(small, messages)
        assert list(request.prompt) == [messages[0], *messages[1 + 2 * turns :]]
        length = len(small.encode(request).tokens)
        assert length <= 384 and (length > 128 or turns == 0)
        left_out.append(turns)
        messages.append(said("assistant", answer))
    steps = [later - earlier for earlier, later in pairwise(left_out) if later != earlier]
    assert len(steps) > 5 and min(steps) >= 4


def test_a_long_message_keeps_as_many_turns_as_still_fit(small):
    history = [said(role, "a") for role in ("user", "assistant") * 4]
    counts = {
        fitted(small, [*history, said("user", "x" * size)]).turns_left_out for size in range(250, 400, 5)
    }
    assert counts == {0, 1, 2, 3, 4}


def test_a_result_leaves_with_its_call_and_a_later_system_message_stays(small):
    first = [said("user", "x" * 300), said("assistant", "a"), said("tool", "b"), said("system", "Rule")]
    rest = [said("user", "y" * 100), said("assistant", "c"), said("user", "Go")]
    assert list(fitted(small, [*first, *rest]).request.prompt) == [first[-1], *rest]


def test_forty_turns_go_on_in_a_small_context_and_the_file_keeps_them_all(specdec, counter, file):
    questions = [f"Question {number}" for number in range(40)]
    arguments = ("-m", counter, "-c", 512, "-n", 20, "--session", file)
    lines = "".join(f"{question}\n/stats\n" for question in questions)
    result = specdec("chat", *arguments, "--system", "Be brief.", stdin=lines.encode())
    assert result.out.splitlines() == [COUNT[:20]] * 40
    assert contents(file)[0] == "Be brief." and contents(file)[1::2] == questions
    steps = re.findall(
        r'the first (\d+) turns left the prompt, up to "Question (\d+)"\. \S+ keeps', result.err
    )
    assert 4 <= len(steps) <= 10 and all(int(turns) == int(last) + 1 for turns, last in steps)
    newly_read = [int(count) for count in re.findall(r"Read (\d+) new", result.err)]
    assert len([count for count in newly_read if count > 60]) == len(steps)
    prompt = specdec("run", *arguments, "--show-prompt", "Next").out
    assert "Be brief." in prompt and "Question 39" in prompt and "Question 0" not in prompt


def test_runs_on_a_full_session_give_the_text_of_one_chat(specdec, tiny, tmp_path):
    arguments = ("-m", tiny(), "-c", 256, "-n", 12, "--seed", 3, "--session")
    questions = [f"Question {number}" for number in range(9)]
    results = [specdec("run", *arguments, tmp_path / "runs", question) for question in questions]
    specdec("chat", *arguments, tmp_path / "chat", stdin="\n".join(questions).encode())
    assert "left the prompt" in results[-1].err and len(contents(tmp_path / "chat")) == 18
    assert contents(tmp_path / "runs") == contents(tmp_path / "chat")


def test_an_answer_that_fills_the_context_goes_on_once_a_turn_has_left(specdec, counter, file):
    result = specdec("chat", "-m", counter, "-c", 200, "--session", file, stdin=b"Go\nMore\n")
    assert result.out.splitlines() == [COUNT, COUNT] and contents(file) == ["Go", COUNT, "More", COUNT]
    assert result.err.count("94 tokens") == 2 and 'the first turn left the prompt, up to "Go"' in result.err


def test_an_answer_that_fills_the_context_by_itself_ends_there(specdec, counter, file):
    result = specdec("chat", "-m", counter, "-c", 40, "--session", file, stdin=b"Go\nOn\n")
    assert result.err.count("full at 40 tokens") == 2
    assert contents(file) == ["Go", COUNT[:19], "On", COUNT[:19]]


def test_one_message_that_is_too_long_is_refused_and_so_is_a_request(chat, file, small):
    result = chat(f"One\n{'x' * 600}\nTwo", "-c", 512)
    assert "Not sent: the prompt has 619 tokens" in result.err and "left the prompt" not in result.err
    assert contents(file)[::2] == ["One", "Two"]
    with pytest.raises(SpecdecError, match="the context holds 512"):
        small.generate([said(role, "x" * 200) for role in ("user", "assistant", "user")])


def test_undo_goes_back_turn_by_turn_and_into_an_earlier_command(chat, file):
    chat("One\nTwo", "--system", "S")
    assert 'Took back "Two" and its answer' in chat("Three\n/undo\n/undo\nFour").err
    assert contents(file) == ["S", "One", '!"', "Four", '!"']
    assert "nothing to undo" in chat("/undo\n/undo\n/undo").err and contents(file) == ["S"]


def test_undo_spares_what_another_command_added(file):
    ours = Conversation(file)
    ours.add("a", "1", None)
    Conversation(file).add("b", "2", None)
    with pytest.raises(SpecdecError, match="Another command"):
        ours.undo()
    assert contents(file) == ["a", "1", "b", "2"]


def test_regen_after_resuming_keeps_the_message_as_it_was(chat, file):
    question = {"role": "user", "content": [{"type": "text", "text": "Hi"}], "id": 7}
    file.write_text(json.dumps([question, said("assistant", "old")]))
    chat("/regen")
    assert json.loads(file.read_text()) == [question, said("assistant", '!"')]


def test_a_session_never_grows_past_what_can_be_opened(chat, file, monkeypatch):
    monkeypatch.setattr(conversation_file, "MAX_INPUT_BYTES", 200)
    result = chat("One\nTwo")
    assert result.status == 1 and "pass the limit" in result.err and contents(file) == ["One", '!"']


@pytest.mark.parametrize("typed", ["{}\nSum up", "'{}'\nSum up", '"{}" Sum up'])
def test_a_file_goes_before_the_next_message_only(chat, file, tmp_path, typed):
    notes = tmp_path / "my notes.txt"
    notes.write_text("Grüße\nzwei\n", "utf-16", newline="\r\n")
    chat(f"/file {typed.format(notes)}\nThanks")
    assert contents(file)[::2] == ["Grüße\nzwei\n\nSum up", "Thanks"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "No such file"), (b" ", "empty"), (b"\xff\0\1", "UTF"), (b"x" * 600, "holds 512")],
)
def test_a_file_that_cannot_be_sent_is_refused_and_the_chat_goes_on(chat, file, tmp_path, data, cause):
    if data:
        (tmp_path / "f").write_bytes(data)
    assert cause in chat(f"/file {tmp_path / 'f'}\nGo", "-c", 512).err and contents(file) == ["Go", '!"']


def test_a_file_that_is_never_sent_is_named(chat, file, tmp_path):
    (tmp_path / "f").write_text("Text")
    result = chat(f"/file {tmp_path / 'f'}\n/undo\nGo\n/file {tmp_path / 'f'}")
    assert result.err.count("is not sent") == 2 and contents(file) == ["Go", '!"']


@pytest.mark.parametrize(
    ("typed", "texts"),
    [
        ('"""\none\n\n  /exit\n"""\nNext', ["one\n\n  /exit", "Next"]),
        ('"""one\ntwo"""', ["one\ntwo"]),
        ('"""/clear"""', ["/clear"]),
        ('"""Doc""" is what?', ['"""Doc""" is what?']),
        ('/set system """Be\nbrief."""\nGo', ["Be\nbrief.", "Go"]),
    ],
)
def test_three_quotes_hold_a_message_together(chat, file, typed, texts):
    assert chat(typed).status == 0
    assert [text for text in contents(file) if text != '!"'] == texts


def test_quotes_that_are_never_closed_are_an_error(chat, file):
    result = chat('Go\n"""one\ntwo')
    assert result.status == 1 and "is not sent" in result.err and contents(file) == ["Go", '!"']


def test_the_line_after_an_answer_is_short_and_stats_has_the_rest(chat):
    assert re.fullmatch(r"2 tokens · [\d.]+ tokens/s", chat("Go", "--seed", 7).err.splitlines()[-2])
    assert "seed 7" in chat("Go\n/stats", "--seed", 7).err


def test_the_last_exchange_is_shown_on_stderr_unless_the_chat_is_quiet(chat, file):
    file.write_text(json.dumps([said("user", "line\n" * 500 + "Why?"), said("assistant", "So\x1b[2J.")]))
    result = chat("")
    assert result.out == "" and result.err.endswith("> Why?\nSo␛[2J.\n") and result.err.count("> ") == 4
    assert chat("", "--quiet").err == ""


def test_a_resumed_chat_shows_where_it_stood_and_has_its_messages_under_the_up_arrow(chat, counter, file):
    chat("First\nSecond")
    terminal = Terminal("chat", "-m", counter, "-n", 3, "--session", file, columns=60)
    terminal.type('"""two', "\n")
    terminal.type('lines"""', ANSWERED)
    assert terminal.lines[terminal.lines.index("> Second") + 1] == '!"' and "> First" not in terminal.lines
    for keys, recalled in ((UP, "lines"), (UP * 4, "First")):
        terminal.child.expect_exact("\x1b[?2004h")
        terminal.child.send("x\x7f")  # Once this is drawn, the editor has loaded its history.
        terminal.child.expect(r"\x1b\[\?25h")
        terminal.child.send(keys)
        terminal.child.expect(recalled)
        terminal.child.send("\r")
        terminal.child.expect(ANSWERED)
    terminal.type("/exit", "/exit")
    assert terminal.finish() == 0
    assert contents(file)[4::2] == ["two\nlines", "two\nlines", "First"]
