"""Conversations that are kept in files."""

import errno
import json
import os
import signal

import pytest
from processes import finish, start

from specdec_cli.cli.conversation import Conversation

# As release 0.1.1's /save wrote it.
SAVED = """[
  {
    "role": "system",
    "content": "Sei kurz."
  },
  {
    "role": "user",
    "content": "Grüße,\\n東京"
  },
  {
    "role": "assistant",
    "content": "Hallo"
  }
]"""

# As other programs write them.
FOREIGN = r"""[
  {"role": "system", "content": "Sei kurz.", "name": "rules"},
  {"content": [{"type": "text", "text": "Hi", "cache_control": {"ttl": 1e999}}], "role": "user"},
  {"role": "assistant", "content": null, "tool_calls": [
    {"index": 0, "id": 7, "function": {"name": "f", "arguments": "{\"a\":1.10}", "strict": true}}]},
  {"role": "tool", "tool_call_id": 7, "content": "ok", "cost": 0.1000000000000000000001},
  {"role": "assistant", "content": "Hallo", "tool_calls": []}
]"""
WITH_CALLS = """{% if tools %}Tools: {{ tools | tojson }}{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def as_written(text):
    """Keys in their order, and numbers in their spelling."""
    return json.loads(text, object_pairs_hook=tuple, parse_float=list, parse_constant=pytest.fail)


def contents(path):
    return [message["content"] for message in json.loads(path.read_text(encoding="utf-8"))]


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "talk.json").write_text(SAVED, encoding="utf-8")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_conversation_goes_on_whole(specdec, counter, file, encoding, monkeypatch):
    file.write_text(SAVED, encoding=encoding, newline="\r\n")
    monkeypatch.setenv("SPECDEC_SYSTEM", "A default, which the file's own overrules.")
    arguments = ("-m", counter, "-n", 2, "--session", file)
    prompt = specdec("run", *arguments, "--show-prompt", "Next").out
    assert all(text in prompt for text in ("Sei kurz.", "Grüße,\n東京", "Hallo", "Next"))
    specdec("run", *arguments, "Next")
    specdec("chat", *arguments, stdin=b"Last\n")
    assert contents(file) == ["Sei kurz.", "Grüße,\n東京", "Hallo", "Next", '!"', "Last", '!"']


def test_earlier_messages_stay_exactly_as_they_were(specdec, counter, file, tmp_path):
    file.write_text(FOREIGN)
    copy = tmp_path / "copy.json"
    template = tmp_path / "template.jinja"
    template.write_text(WITH_CALLS)
    arguments = ("-m", counter, "-n", 1, "--chat-template", template)
    chat = specdec("chat", *arguments, stdin=f"/load {file}\nOne\n/regen\n/save {copy}\n".encode())
    assert "Not sent" not in chat.err, chat.err
    specdec("run", *arguments, "--session", file, "--system", "Sei kurz.", "One")
    specdec("chat", *arguments, "--session", file, stdin=b"Two\n/regen\n")
    assert contents(copy)[5:] == ["One", "!"]
    assert contents(file)[5:] == ["One", "!", "Two", "!"]
    for path in (file, copy):
        assert as_written(path.read_text())[:5] == as_written(FOREIGN)


def test_a_lone_surrogate_in_an_earlier_message_survives(file):
    file.write_text(r'[{"role": "user", "content": "a\ud800"}]')
    Conversation(file).add("b", "c", None)
    assert contents(file) == ["a\ud800", "b", "c"]


def test_runs_on_a_session_give_the_text_of_one_chat(specdec, tiny, tmp_path):
    arguments = ("-m", tiny(), "-n", 12, "--seed", 3, "--system", "S", "--session")
    for text in ("One", "Two"):
        specdec("run", *arguments, tmp_path / "runs", text)
    specdec("chat", *arguments, tmp_path / "chat", stdin=b"One\nTwo\n")
    assert (
        contents(tmp_path / "runs") == contents(tmp_path / "chat") and len(contents(tmp_path / "chat")) == 5
    )
    assert (tmp_path / "chat").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "text", [b"notes", b"{}", b"[1]", b'[{"role": "user"}]', b"\xff\0\1", SAVED[:50].encode()]
)
def test_another_file_is_never_overwritten(specdec, counter, file, text):
    file.write_bytes(text)
    for command in (("run", "Go"), ("chat",)):
        assert specdec(*command, "-m", counter, "--session", file).fails_with("not a conversation")
    assert "not a conversation" in specdec("chat", "-m", counter, stdin=f"/load {file}".encode()).err
    assert file.read_bytes() == text


def test_regen_replaces_and_clear_spares_the_file(specdec, tiny, file):
    arguments = ("chat", "-m", tiny(), "-n", 9, "--seed", 1, "--session", file)
    specdec(*arguments, stdin=b"Go\n/regen\n/regen\n/clear\nForgotten\n")
    assert contents(file)[:4] == ["Sei kurz.", "Grüße,\n東京", "Hallo", "Go"] and len(contents(file)) == 5


def test_commands_side_by_side_lose_nothing(counter, file):
    commands = [start("run", "-m", counter, "-n", 1, "--session", file, f"Turn {n}") for n in range(4)]
    assert [finish(command).status for command in commands] == [0] * 4
    assert (
        sorted(contents(file)[3::2]) == [f"Turn {n}" for n in range(4)] and contents(file)[4::2] == ["!"] * 4
    )


def test_regen_spares_what_another_command_added(file):
    ours = Conversation(file)
    theirs = Conversation(file)
    ours.add("a", "1", None)
    theirs.add("b", "2", None)
    ours.add("a", "3", None, again=True)
    assert contents(file)[3:] == ["a", "1", "b", "2", "a", "3"]


def test_a_full_disk_loses_no_turn(specdec, counter, file, monkeypatch):
    specdec("inspect", "-m", counter)
    failures = [OSError(errno.ENOSPC, "No space left on device")] * 2

    def fsync(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    arguments = ("-m", counter, "-n", 1, "--session", file)
    result = specdec("run", *arguments, "Lost")
    assert (result.status, result.out, file.read_text(encoding="utf-8")) == (1, "!\n", SAVED)
    assert "No space" in specdec("chat", *arguments, stdin=b"One\nTwo\n").err
    assert contents(file)[3:] == ["One", "!", "Two", "!"] and not list(file.parent.glob("*.part"))


@pytest.mark.parametrize(("number", "messages"), [(signal.SIGKILL, 3), (signal.SIGINT, 5)])
def test_a_stopped_run_keeps_the_earlier_turns(tiny, file, number, messages):
    process = start("run", "-m", tiny(context=200_000), "--session", file, "Go on")
    process.stdout.read(5)
    process.send_signal(number)
    process.communicate()
    assert contents(file)[2] == "Hallo" and len(contents(file)) == messages


def test_files_that_would_meet_are_refused(specdec, counter, tmp_path):
    result = specdec("run", "-m", counter, "--session", tmp_path / "a", "--trace", tmp_path / "a", "Go")
    assert result.fails_with("a file of their own", status=2)
    assert specdec("run", "-m", counter, "--session", tmp_path / "no/a", "Go").fails_with("does not exist")
