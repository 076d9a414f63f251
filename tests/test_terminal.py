"""The live view and chat, in a pseudo-terminal with an emulated screen."""

import json
import re

import pytest
from processes import run
from terminals import ANSWERED, Terminal
from tiny_models import CHATML, CYCLE

COUNT = CYCLE.decode()


@pytest.mark.parametrize("environment", [{}, {"NO_COLOR": "1"}, {"TERM": "dumb"}], ids=str)
def test_an_answer_longer_than_a_narrow_screen_appears_once_and_whole(specdec, counter, environment):
    specdec("inspect", "-m", counter)
    terminal = Terminal("run", "-m", counter, COUNT * 2, rows=5, columns=12, **environment)
    assert terminal.finish() == 0
    assert terminal.lines[:8] == [COUNT[start : start + 12] for start in range(0, len(COUNT), 12)]
    assert terminal.lines[8].startswith("94 tokens") and not terminal.screen.cursor.hidden
    assert (b"\x1b[36m" in terminal.raw) == (not environment)
    assert (b"\x1b" in terminal.raw) == (environment != {"TERM": "dumb"})


def test_a_resize_repeats_nothing_and_a_long_line_gets_no_newline(tiny):
    arguments = (
        "run",
        "-m",
        tiny(context=200_000),
        "--grammar",
        "root ::= [a-z]+",
        "--seed",
        1,
        "-n",
        4000,
        "Go",
    )
    terminal = Terminal(*arguments, columns=80)
    terminal.child.expect("tokens/s")  # After a resize, the status stays away until the line ends.
    for columns in (60, 120):
        terminal.child.expect("(?s).{200}")
        terminal.child.setwinsize(30, columns)
    assert terminal.finish() == 0
    shown = re.sub(rb"\x1b7.*?\x1b8|\x1b\[[\d;]*[a-zA-Z]|\x1bD", b"", terminal.raw).decode()
    assert run(*arguments).out.replace("\n", "\r\n") in shown


def test_quiet_leaves_only_the_answer(specdec, tiny):
    thinker = tiny(says=(259, *b"hm", 260, *b"OK"), **{"tokenizer.chat_template": CHATML + "<think>"})
    assert specdec("run", "-m", thinker, "-q", "-n", 6, "Go", stdin=b"piped") == (0, "OK\n", "")
    terminal = Terminal("run", "-m", thinker, "--quiet", "--view", "plain", "Go")
    assert terminal.finish() == 0 and terminal.raw == b"OK\r\n"


def test_chat_renders_markdown_and_switches_thinking(tiny):
    template = CHATML + "{% if enable_thinking %}<think>{% endif %}"
    terminal = Terminal("chat", "-m", tiny(says=b"# Title", **{"tokenizer.chat_template": template}))
    terminal.type("/think off", "Thinking is off")
    terminal.type("Go", ANSWERED)
    assert (
        "Title" in terminal.lines and "Thinking:" not in terminal.lines and b"\x1b[1;4mTitle" in terminal.raw
    )
    terminal.type("/think on", "Thinking is on")
    terminal.type("Go", "Thinking:")


def test_output_cannot_drive_the_terminal(tiny):
    terminal = Terminal("run", "-m", tiny(says=b"\x1b[2Jbold]\x07" + "東".encode()), "Go")
    assert terminal.finish() == 0
    assert terminal.lines[-2].startswith("␛[2Jbold]␇東") and b"\x07" not in terminal.raw


def test_chat_commands(tiny, tmp_path):
    terminal = Terminal("chat", "-m", tiny(), "-n", 30, "--seed", 1)
    saved = tmp_path / "my chat.json"

    def conversation():
        saved.unlink(missing_ok=True)
        terminal.type(f"/save {saved}", "Saved")
        return [message["content"] for message in json.loads(saved.read_text())]

    terminal.type("\x1b[200~two\rlines\x1b[201~", ANSWERED)
    first = conversation()
    terminal.type("/regen", ANSWERED)
    second = conversation()
    assert first[0] == second[0] == "two\nlines" and first[1] != second[1] and len(second) == 2
    terminal.type(f"/save {saved}", "Not saved")
    terminal.type("/set temp nan", "must be from")
    terminal.type("/set max-tokens 3", "max_tokens 3")
    terminal.type("More", "3 tokens")
    assert len(conversation()) == 4
    terminal.type("/claer", "Unknown command /claer. Did you mean /clear?")
    (kept := tmp_path / "kept.json").write_bytes(saved.read_bytes())
    terminal.type("/clear", "cleared")
    assert conversation() == []
    terminal.type(f"/load {kept}", "Loaded 4 messages")
    assert conversation() == [message["content"] for message in json.loads(kept.read_text())]
    terminal.type("/exit", "/exit")
    assert terminal.finish() == 0


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_chat_reads_only_what_is_new_though_thinking_is_stripped(tiny, kind):
    thinker = tiny(kind, says=(259, *b"hm", 260, *b"OK"), **{"tokenizer.chat_template": CHATML + "<think>"})
    terminal = Terminal("chat", "-m", thinker)
    terminal.type("x" * 300, ANSWERED)
    terminal.type("y", ANSWERED)
    terminal.type("/stats", r"Read [23]\d new of 34\d prompt tokens")
    assert ["Thinking:", "hm", "OK"] in [terminal.lines[at : at + 3] for at in range(len(terminal.lines))]


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(tiny, tmp_path):
    terminal = Terminal("chat", "-m", tiny(context=200_000))
    terminal.type("Go on for ever", "tokens/s")
    terminal.child.sendintr()
    terminal.child.expect("Stopped")
    terminal.type("/set max_tokens 2", "max_tokens 2")
    terminal.type("Again", "2 tokens")
    terminal.type(f"/save {tmp_path / 'chat.json'}", "Saved")
    messages = json.loads((tmp_path / "chat.json").read_text())
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2
    assert messages[1]["content"]
