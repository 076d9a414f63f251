"""Every kind of cache, in either role, through real llama.cpp."""

import contextlib

import numpy as np
import pytest

from specdec_cli import open_session
from specdec_cli.api.session import Session
from specdec_cli.engine.prefill import logits_of, prefill
from specdec_cli.engine.protocols import Feed
from specdec_cli.engine.sequence import Sequence
from specdec_cli.engine.tree import Node, depth_first
from specdec_cli.llama.binding.context import Context
from specdec_cli.llama.binding.memory import LlamaMemory
from specdec_cli.llama.cache import sizing
from specdec_cli.loading.fitting import Room

ROLLBACKS = {"llama": "tree", "experts": "tree", "gemma2": "tree"}
ROLLBACKS |= {"qwen35": "replay", "lfm2": "replay", "mamba": "checkpoint"}
every_kind = pytest.mark.parametrize("kind", ROLLBACKS)
PROMPT = "Count to twenty, and then count back down again."


def plain_ids(session, prompt, **options):
    with contextlib.closing(Session(session.target, None, plain=True)) as plain:
        return plain.generate(prompt, **options).wait().token_ids


@every_kind
@pytest.mark.parametrize("options", [{"temp": 0, "frequency_penalty": 2}, {"seed": 3, "repeat_penalty": 1.5}])
def test_a_right_and_wrong_draft_leaves_the_text_alone(tiny, eager, kind, options):
    with open_session(tiny(kind), tiny(kind, blur=0.1)) as session:
        assert session.target.profile.rollback.name == ROLLBACKS[kind]
        assert session.target.shares_passes == (ROLLBACKS[kind] in ("tree", "replay"))
        assert session.target.profile.width_invariant
        reply = session.generate(PROMPT, max_tokens=120, **options).wait()
        assert reply.token_ids == plain_ids(session, PROMPT, max_tokens=120, **options)
    assert reply.statistics.drafted > reply.statistics.accepted_by_source["draft"] > 20


@every_kind
@pytest.mark.parametrize("role", ["target", "draft"])
def test_an_unrelated_partner_leaves_the_text_alone(tiny, eager, kind, role):
    pair = (tiny(kind), tiny(seed=1))
    with open_session(*(pair if role == "target" else pair[::-1])) as session:
        reply = session.generate(PROMPT, max_tokens=80, seed=1).wait()
        assert reply.token_ids == plain_ids(session, PROMPT, max_tokens=80, seed=1)
    assert reply.statistics.drafted_by_source["draft"] > 5 * reply.statistics.accepted_by_source["draft"]


@every_kind
def test_growing_the_context_changes_nothing(tiny, eager, monkeypatch, kind):
    with open_session(tiny(kind), tiny(kind), ctx=1300) as session:
        reply = session.generate(PROMPT, seed=1).wait()
        assert len(reply.token_ids) > 1024
        monkeypatch.setattr(Sequence, "headroom", lambda *_: 2048)
        assert plain_ids(session, PROMPT, seed=1) == reply.token_ids


@pytest.mark.parametrize("start", [100, 3900])
def test_a_long_text_keeps_one_window_and_its_words(tiny, eager, monkeypatch, start):
    prompt = "".join(np.random.default_rng(0).choice([*"abc de"], start + 1000))
    with open_session(tiny("gemma2", context=8000), tiny("gemma2", context=8000, blur=0.1)) as session:
        reply = session.generate(prompt, seed=1, max_tokens=None if start < 1000 else 600)
        next(each for each in reply.rounds() if reply.finish_reason or len(reply.sequence.tokens) > 5400)
        assert session.engines.cache.context.size.compact and reply.statistics.accepted > 50
        again = session.generate(prompt, seed=1, max_tokens=20).wait()
        assert again.token_ids == reply.token_ids[:20] and (again.cached_tokens > start or start < 1000)
        monkeypatch.setattr(sizing, "longest_full_window", lambda _: np.inf)
        assert plain_ids(session, prompt, seed=1, max_tokens=len(reply.token_ids)) == reply.token_ids


@pytest.mark.parametrize(("affordable", "copied"), [(1400, False), (100_000, True)])
def test_a_growing_cache_is_copied_only_if_memory_holds_it_twice(tiny, monkeypatch, affordable, copied):
    saved, save = [], LlamaMemory.save
    monkeypatch.setattr(LlamaMemory, "save", lambda *each, **whole: saved.append(1) or save(*each, **whole))
    monkeypatch.setattr(Room, "affordable_tokens", lambda *_: affordable)
    with open_session(tiny(), ctx=1300) as session:
        reply = session.generate(PROMPT, seed=1).wait()
        assert (reply.finish_reason, bool(saved)) == ("context", copied)
        assert plain_ids(session, PROMPT, seed=1, max_tokens=1300) == reply.token_ids


@every_kind
@pytest.mark.parametrize("kept", [True, False], ids=["answer kept", "answer rewritten"])
def test_a_second_turn_reads_only_what_is_new(tiny, eager, kind, kept):
    with open_session(tiny(kind), tiny(kind)) as session:
        first = session.generate(PROMPT, max_tokens=40, seed=1, grammar="root ::= [a-y]+").wait()
        roles, contents = ("user", "assistant", "user"), (PROMPT, first.text if kept else "No.", "Again")
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents)]
        second = session.generate(messages, max_tokens=40, seed=1).wait()
        assert second.token_ids == plain_ids(session, messages, max_tokens=40, seed=1)
        assert second.sequence.reused >= first.prompt_tokens + (len(first.token_ids) if kept else 0) - 16


@every_kind
@pytest.mark.parametrize("passes", [0, 1, 6, 7])
def test_a_pass_cut_short_leaves_a_usable_cache(tiny, eager, monkeypatch, kind, passes):
    decode, countdown = Context.decode, iter(range(passes, -999, -1))

    def interrupted(*arguments):
        logits = decode(*arguments)
        if not next(countdown):
            raise KeyboardInterrupt
        return logits

    with open_session(tiny(kind), tiny(kind)) as session:
        expected = plain_ids(session, PROMPT, max_tokens=40, seed=1)
        monkeypatch.setattr(Context, "decode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            session.generate(PROMPT, max_tokens=40, seed=1).wait()
        assert session.generate(PROMPT, max_tokens=40, seed=1).wait().token_ids == expected


def test_a_refused_rollback_is_not_ignored(tiny, eager, monkeypatch):
    with open_session(tiny("qwen35"), tiny(seed=1), kernels="stock") as session:
        assert session.target.profile.rollback.name == "snapshots"
        expected = plain_ids(session, PROMPT, max_tokens=20, seed=1)
        monkeypatch.setattr(LlamaMemory, "truncate", lambda *_: False)
        monkeypatch.setattr(session.engines, "_costly_drafter", lambda *_: None)
        reply = session.generate(PROMPT, max_tokens=20, seed=1).wait()
    assert reply.token_ids == expected and reply.statistics.drafted > reply.statistics.accepted


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
def test_real_logits_ignore_width_shape_chunks_and_reuse(real, quant):
    random = np.random.default_rng(0)
    tokens = random.integers(100, 20000, 1300).tolist()
    with open_session(real(quant)) as session:
        model = session.engines.cache
        alone = {
            length: logits_of(model, tokens[:length], [Node(tokens[length - 1])])[0]
            for length in range(1100, 1230)
        }
        logits_of(model, [*tokens[:777], 5, 6, 7], [Node(7)])
        slot = model.open(text := tokens[:1100])
        model.reserve({slot: 1300}, 32)
        prefill(model, slot, text[:-1])
        for width in range(1, 33):
            line = [Node(text[-1])]
            for token in tokens[len(text) : len(text) + min(width - 1, random.integers(5))]:
                line.append(line[-1].child(token))
            nodes = list(line)
            while len(nodes) < width:
                parent = nodes[random.integers(len(nodes))]
                nodes.insert(nodes.index(parent) + 1, parent.child(30000 + len(nodes)))
            nodes = depth_first(nodes)
            [logits] = model.evaluate([Feed(slot, [], nodes)])
            for node in line:
                assert np.array_equal(logits[nodes.index(node)], alone[len(text) + node.depth])
            model.commit(slot, list(line[-1].path))
            text += tokens[len(text) : len(text) + len(line)]
