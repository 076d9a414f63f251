"""The Python API, also when it is misused or interrupted."""

import contextlib
import os
import random
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from tiny_models import CYCLE

from specdec_cli import Reporter, Session, SpecdecError, open_session
from specdec_cli.api.reply import Reply
from specdec_cli.base.errors import ModelChanged
from specdec_cli.kernels.hook import Hook
from specdec_cli.llama.binding import library
from specdec_cli.llama.binding.context import Context


@pytest.fixture(scope="module")
def session(counter):
    with open_session(counter) as opened:
        yield opened


def test_the_answer_streams(session):
    parts = [{"type": "text", "text": "Go"}]
    reply = session.generate([{"role": "user", "content": parts}], stop="&", seed=np.int64(1), max_tokens=9.0)
    assert not reply.complete
    assert "".join(reply) == reply.text == '!"#$%' and reply.finish_reason == "stop" and reply.complete
    assert reply.prompt_tokens == session.generate("Go").prompt_tokens
    with pytest.raises(TypeError, match="temperature"):
        session.generate("Go", temperature=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": None}, "text or a list"),
        ({"prompt": b"Go"}, "text or a list"),
        ({"prompt": {"role": "user", "content": "Go"}}, "text or a list"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["Go"]}, "message 1"),
        ({"prompt": [{"role": "user", "contents": "a"}]}, "content"),
        ({"prompt": [{"role": "user"}]}, "content"),
        ({"prompt": [{"content": "Go"}]}, "role"),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"max_tokens": 2.5}, "whole number"),
        ({"max_tokens": "2"}, "a number"),
        ({"seed": True}, "a number"),
        ({"top_k": 1.5}, "whole number"),
        ({"temp": -1}, "temp"),
        ({"stop": [1]}, "stop"),
        ({"system": 1}, "system"),
        ({"think": "no"}, "think"),
        ({"grammar": b"root"}, "grammar"),
        ({"schema": int}, "schema"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused(session, options, cause):
    with pytest.raises(SpecdecError, match=cause):
        session.generate(**{"prompt": "Go"} | options)


@pytest.mark.parametrize("options", [{"threads": 1.5}, {"ctx": "big"}, {"draft": 3}], ids=str)
def test_a_bad_setup_is_refused(counter, options):
    with pytest.raises(SpecdecError, match=r"must be|named by"), open_session(counter, **options):
        pytest.fail("it opened")


def test_nothing_runs_after_the_with_block(counter):
    with open_session(counter, plain=True) as session:
        finished = session.generate("Go").wait()
        superseded = session.generate("Go")
        begun = session.generate("Go")
        next(iter(begun))
        with pytest.raises(SpecdecError, match="newer request"):
            superseded.wait()
    for late in (begun.wait, lambda: session.generate("Go")):
        with pytest.raises(SpecdecError, match="closed"):
            late()
    assert (begun.text, begun.complete, finished.wait().text) == ("!", False, CYCLE.decode())


def test_a_second_thread_is_refused_and_harms_nothing(session, monkeypatch):
    decode = Context.decode
    errors = []

    def intrude():
        try:
            session.generate("Other").wait()
        except SpecdecError as error:
            errors.append(str(error))

    def decode_beside_an_intruder(*arguments):
        thread = threading.Thread(target=intrude)
        thread.start()
        thread.join()
        return decode(*arguments)

    monkeypatch.setattr(Context, "decode", decode_beside_an_intruder)
    assert session.generate("Go", max_tokens=3).wait().text == '!"#'
    assert {"busy" in error for error in errors} == {True}


def test_a_failed_pass_ends_the_replies_in_it_and_the_batch_goes_on(session, monkeypatch):
    decode = library.api.llama_decode
    statuses = iter([None, -3])
    monkeypatch.setattr(
        library.api, "llama_decode", lambda *arguments: next(statuses, None) or decode(*arguments)
    )
    outcomes = list(session.batch(["Go"] * 6, parallel=2, max_tokens=9))
    failed = [outcome for outcome in outcomes if isinstance(outcome, SpecdecError)]
    assert failed == outcomes[: len(failed)] and 1 <= len(failed) <= 2 and "status -3" in str(failed[0])
    assert {reply.text for reply in outcomes[len(failed) :]} == {CYCLE.decode()[:9]}


def test_a_failure_in_the_work_of_one_reply_ends_it_alone(session, monkeypatch):
    take = Reply.take

    def take_but_fail_the_second(reply, round_):
        if reply.number == 2:
            raise ZeroDivisionError
        take(reply, round_)

    monkeypatch.setattr(Reply, "take", take_but_fail_the_second)
    first, second, third = session.batch(["Go"] * 3, parallel=3, max_tokens=3)
    assert first.text == third.text == '!"#' and isinstance(second.__cause__, ZeroDivisionError)


def test_a_fatal_error_ends_a_batch_after_the_outcomes_in_hand(counter, monkeypatch):
    def changed(*_):
        raise ModelChanged("the file changed")

    outcomes = []
    with open_session(counter) as session, pytest.raises(ModelChanged):
        monkeypatch.setattr(Context, "decode", changed)
        outcomes.extend(session.batch(["Go"] * 5, parallel=2))
    assert [type(outcome) for outcome in outcomes] == [ModelChanged] * 2


def test_a_preempted_reply_counts_only_the_tokens_that_were_cached(tiny, eager):
    with (
        open_session(tiny(), ctx=700) as roomy,
        contextlib.closing(Session(replace(roomy.target, affordable=2000), None)) as tight,
    ):
        replies = list(tight.batch(list("abc"), seed=1, parallel=3, raw=True))
        assert sum(len(reply.token_ids) for reply in replies) > tight.engines.cache._capacity
    assert all(reply.cached_tokens < reply.prompt_tokens for reply in replies)


def test_a_prompt_cache_serves_a_batch_whose_first_prompt_is_bad(counter, tmp_path):
    options = {"system": "x" * 300, "prompt_cache": tmp_path / "cache", "max_tokens": 1, "parallel": 2}
    cached = []
    for _ in range(2):
        with open_session(counter) as session:
            refusal, reply = session.batch(["", "Go"], **options)
        assert isinstance(refusal, SpecdecError)
        cached.append(reply.cached_tokens)
    assert cached[0] == 0 and cached[1] > 300


class Late(Exception):
    pass


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(number, previous)


def raise_late(*_):
    raise Late


@pytest.mark.parametrize(("handler", "raised"), [(raise_late, Late), (lambda *_: sys.exit(3), SystemExit)])
@pytest.mark.parametrize("callback", ["kernel", "log"])
def test_a_signal_inside_a_callback_raises_its_own_exception(tiny, monkeypatch, handler, raised, callback):
    with open_session(tiny()) as fresh:
        expected = fresh.generate("Hi" * 50, seed=1, max_tokens=20).wait().token_ids
    with open_session(tiny()) as session, handling(signal.SIGUSR1, handler):
        with monkeypatch.context() as patch, pytest.raises(raised):
            kernel_for = Hook.kernel_for

            def ring(*_):
                signal.raise_signal(signal.SIGUSR1)

            if callback == "log":
                patch.setattr(library.log, "listener", ring)
            else:
                patch.setattr(Hook, "kernel_for", lambda *arguments: ring() or kernel_for(*arguments))
            session.generate("Hi" * 50).wait()
        assert session.generate("Hi" * 50, seed=1, max_tokens=20).wait().token_ids == expected


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_timer_at_any_moment_leaves_the_session_right(tiny, eager, kind):
    chance = random.Random(0)
    options = {"seed": 1, "max_tokens": 30, "schema": {"type": "string"}}
    with open_session(tiny(kind), tiny(kind, blur=0.1)) as session, handling(signal.SIGALRM, raise_late):
        expected = session.generate("Hi", **options).wait().token_ids
        for _ in range(40):
            with pytest.raises(Late):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 0.03))
                for _ in range(10_000):
                    session.generate("Hi" * chance.randrange(1, 200), **options).wait()
            assert session.generate("Hi", **options).wait().token_ids == expected


def test_a_handler_that_returns_stops_nothing(tiny, monkeypatch):
    rung = []
    kernel_for = Hook.kernel_for

    def ring_first(*arguments):
        signal.raise_signal(signal.SIGINT)
        return kernel_for(*arguments)

    monkeypatch.setattr(Hook, "kernel_for", ring_first)
    with handling(signal.SIGINT, lambda *_: rung.append(1)), open_session(tiny()) as session:
        assert session.generate("Hi" * 50, max_tokens=3).wait().finish_reason == "length" and rung


def test_two_sessions_on_two_threads_leave_the_process_as_it_was(tiny):
    def answer(seed):
        with open_session(tiny(), threads=1) as session:
            return [
                session.generate(f"Hi {n}", seed=seed, max_tokens=9, grammar="root ::= [a-z]+").wait().text
                for n in range(9)
            ]

    def state():
        return (
            dict(os.environ),
            tracemalloc.is_tracing(),
            sys.gettrace(),
            signal.getsignal(signal.SIGINT),
            os.fstat(2),
        )

    expected = [answer(1), answer(2)]
    before = state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, [1, 2] * 3)) == expected * 3
    assert state() == before


def test_a_reporter_that_raises_during_loading_is_heard(tiny):
    class Impatient(Reporter):
        def progress(self, activity, done=0, total=0):
            if activity.startswith("Loading") and total:
                raise Late

    with pytest.raises(Late), open_session(tiny(), reporter=Impatient()):
        pytest.fail("it opened")
