"""`specdec batch` and `Session.batch`."""

import contextlib
import itertools
import json
import signal
import subprocess
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from processes import finish, start
from tiny_models import CYCLE

from specdec_cli import Session, SpecdecError, open_session
from specdec_cli.llama.binding.context import Context
from specdec_cli.text import reading

PROMPTS = ["a", "Hi there", "Hi there, you", "x" * 90, "x" * 300 + "?", "x" * 300 + "!", "é" * 200]
OPTIONS = [
    {"temp": 0},
    {},
    {"frequency_penalty": 0.5, "stop": "e"},
    {"schema": '{"type": "array", "maxItems": 3}'},
]


def records(result):
    return [json.loads(line) for line in result.out.splitlines()]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "experts"])
def test_each_answer_is_the_one_that_it_gets_alone(tiny, eager, kind):
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(open_session(tiny(kind), plain=True))
        pairs = [
            stack.enter_context(open_session(tiny(kind), tiny(kind, blur=0.1), threads=n)) for n in (1, 2)
        ]

        @cache
        def alone(prompt, options):
            return plain.generate(prompt, seed=3, max_tokens=40, **OPTIONS[options]).wait().token_ids

        @settings(max_examples=25, suppress_health_check=list(HealthCheck))
        @given(
            prompts=st.lists(st.sampled_from(PROMPTS), min_size=2, max_size=12),
            options=st.integers(0, len(OPTIONS) - 1),
            parallel=st.sampled_from([1, 2, 5, 32]),
            pair=st.sampled_from(pairs),
            speculate=st.booleans(),
            affordable=st.sampled_from([2000, 10**6]),
        )
        def check(prompts, options, parallel, pair, speculate, affordable):
            target = replace(pair.target, limit=500, affordable=affordable)
            with contextlib.closing(Session(target, pair.draft, plain=not speculate)) as session:
                replies = session.batch(prompts, parallel=parallel, seed=3, max_tokens=40, **OPTIONS[options])
                assert [reply.token_ids for reply in replies] == [
                    alone(prompt, options) for prompt in prompts
                ]

        check()


def test_sequences_that_outgrow_memory_take_turns_and_keep_their_text(tiny, eager):
    with open_session(tiny(), ctx=700) as roomy:
        expected = [roomy.generate(prompt, seed=1).wait().token_ids for prompt in "abc"]
        with contextlib.closing(Session(replace(roomy.target, affordable=2000), None)) as tight:
            assert [reply.token_ids for reply in tight.batch(list("abc"), seed=1, parallel=3)] == expected
            assert tight.engines.cache._capacity == 1000 < sum(map(len, expected))


def test_a_real_model_gives_the_tokens_of_run(specdec, real):
    prompts = ["Name a river.", "Count to five.", "Why is the sky blue?"]
    options = ("-m", real(), "-n", 24, "--seed", 2)
    answers = records(specdec("batch", *options, "Be brief.", stdin="\n".join(prompts).encode()))
    alone = [
        specdec("run", *options, "Be brief.", "--plain", "--json", stdin=prompt.encode()).json
        for prompt in prompts
    ]
    assert [record["token_ids"] for record in answers] == [record["token_ids"] for record in alone]
    assert answers[0].keys() == {"id", *alone[0]}


def test_a_shared_prefix_is_computed_and_held_once(tiny, monkeypatch):
    batches = []
    decode = Context.decode

    def decode_and_count(context, rows, *rest):
        batches.append(len(rows))
        return decode(context, rows, *rest)

    with open_session(tiny(), plain=True) as session:
        monkeypatch.setattr(Context, "decode", decode_and_count)
        replies = list(session.batch([f"{n}" for n in range(8)], system="x" * 900, max_tokens=5, parallel=8))
        assert sum(batches) < 1100 and len(batches) < 12 and len(session.engines.cache._holders) < 1100
    assert [len(reply.token_ids) for reply in replies] == [5] * 8


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mamba", []), ("llama", ["--kernels", "stock"]), ("llama", ["--relaxed", 0.1])],
)
def test_what_cannot_share_a_pass_runs_one_at_a_time_with_the_same_text(specdec, tiny, eager, kind, options):
    common = ("-m", tiny(kind), "-md", tiny(blur=0.2), "-n", 30, "--seed", 1, *options)
    result = specdec("batch", *common, "--parallel", 4, stdin="\n".join(PROMPTS[2:6]).encode())
    assert "one at a time" in result.err
    assert [record["token_ids"] for record in records(result)] == [
        specdec("run", *common, prompt, "--json").json["token_ids"] for prompt in PROMPTS[2:6]
    ]


def test_a_bad_line_gets_an_error_record_and_the_rest_go_on(specdec, counter, monkeypatch):
    monkeypatch.setattr(reading, "MAX_INPUT_BYTES", 9000)
    lines = [
        b'{"id": "first", "prompt": "Go", "other": 1}',
        b"",
        b"not JSON",
        b'{"id": [4], "messages": [{"role": "user"}]}',
        b'{"prompt": "caf\xe9"}',
        json.dumps({"prompt": "x" * 3000}).encode(),
        b'{"prompt": "\\ud800"}',
        b"x" * 20_000,
        b'{"messages": [{"role": "user", "content": "Go"}]}',
    ]
    result = specdec("batch", "-m", counter, "-n", 3, stdin=b"\n".join(lines))
    first, *errors, last = records(result)
    assert result.status == 1
    assert (first["id"], first["text"]) == ("first", '!"#')
    assert (last["id"], last["text"]) == (9, '!"#')
    assert [error["id"] for error in errors] == [3, [4], 5, 6, 7, 8]
    assert [error["line"] for error in errors] == [3, 4, 5, 6, 7, 8]
    for record, cause in zip(
        errors, ["not JSON", "content", "0xE9", "3,019 tokens", "no character", "limit"]
    ):
        assert cause in record["error"] and record["error"].startswith(f"line {record['line']}: ")
    assert "6 lines failed" in result.err


def test_a_table_is_answered_row_by_row_and_keeps_its_columns(specdec, tiny, tmp_path):
    table = tmp_path / "t.csv"
    table.write_text('id,prompt,team\n007,"Two,\nlines",red\n008,,blue\n')
    common = ("-m", tiny(), "--temp", 0, "-n", 9)
    result = specdec("batch", *common, "--prompts", table)
    good, bad = records(result)
    assert good["token_ids"] == specdec("run", *common, "Two,\nlines", "--json").json["token_ids"]
    assert (good["id"], good["extra"]) == ("007", {"team": "red"})
    assert (bad["id"], bad["extra"], bad["line"]) == ("008", {"team": "blue"}, 4)
    assert result.err.count("'team'") == 1


def test_a_table_without_prompts_is_refused_before_the_model_is_loaded(specdec, tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("title,body\na,b\n")
    assert specdec("batch", "-m", tmp_path / "absent.gguf", "--prompts", table).fails_with("'title', 'body'")


def test_ids_and_other_keys_come_back_as_they_were_written(specdec, counter):
    line = b'{"id": 1e999, "prompt": "Go", "price": 0.10, "odd": "\\ud800"}'
    output = specdec("batch", "-m", counter, "-n", 1, stdin=line).out
    assert output.startswith('{"id": 1e999, "text": "!"')
    assert output.endswith('"extra": {"price": 0.10, "odd": "\\ud800"}}\n')


def test_output_that_breaks_the_schema_is_an_error(specdec, tiny):
    result = specdec("batch", "-m", tiny(), "--schema", '{"const": "abcdef"}', "-n", 3, stdin=b"a\nb")
    assert result.status == 1
    assert [(record["text"], "cut" in record["error"]) for record in records(result)] == [('"ab', True)] * 2


@pytest.mark.parametrize(
    ("options", "stdin", "cause"),
    [
        (["--schema", '{"type": "text"}'], b"a", "schema"),
        ([], b"\n", "no prompts"),
        (["--prompts", "absent"], b"", "absent"),
    ],
)
def test_what_would_fail_every_line_fails_at_once(specdec, tiny, options, stdin, cause):
    assert specdec("batch", "-m", tiny(), *options, stdin=stdin).fails_with(cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_come_before_each_prompt_and_the_argument_after(specdec, tiny, tmp_path, encoding):
    document = tmp_path / "doc"
    document.write_text("Doc\n")
    listed = tmp_path / "list"
    listed.write_text('é\n\n{"messages": [{"role": "user", "content": "é"}]}\n', encoding, newline="\r\n")
    common = ("-m", tiny(), "--temp", 0, "-n", 9)
    answers = records(specdec("batch", *common, "-f", document, "--prompts", listed, "Do it"))
    assert [record["text"] for record in answers] == [
        specdec("run", *common, "Doc\n\né\n\nDo it", "--json").json["text"]
    ] * 2


def test_input_is_taken_only_as_it_is_needed(counter):
    numbers = itertools.count()
    with open_session(counter) as session:
        replies = session.batch((f"{n}" for n in numbers), parallel=4, max_tokens=2)
        assert [reply.text for reply in itertools.islice(replies, 50)] == ['!"'] * 50 and next(numbers) <= 58
        assert session.generate("Go").wait().text == CYCLE.decode()
        with pytest.raises(SpecdecError, match="newer request"):
            list(itertools.islice(replies, 20))
        outcomes = session.batch(["Go", None, ""])
        assert [isinstance(outcome, SpecdecError) for outcome in outcomes] == [False, True, True]


def test_each_answer_comes_while_the_writer_waits_for_it(counter):
    process = start("batch", "-m", counter, "-n", 3, stdin=subprocess.PIPE, bufsize=0)
    for number in (1, 2):
        process.stdin.write(b"Go on\n")
        assert json.loads(process.stdout.readline())["id"] == number
    assert finish(process).status == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_every_line_written_is_whole_after_a_signal(counter, tmp_path, number):
    listed = tmp_path / "list"
    listed.write_text("Go\n" * 100_000)
    process = start("batch", "-m", counter, "--prompts", listed, bufsize=0)
    first = process.stdout.readline().decode()
    process.send_signal(number)
    result = finish(process)
    ids = [json.loads(line)["id"] for line in (first + result.out).splitlines()]
    assert ids == list(range(1, len(ids) + 1))
    assert result.status in (130, -signal.SIGKILL)
    assert "Traceback" not in result.err
