"""Every kind of draft head, through real llama.cpp."""

import contextlib
import shutil
from functools import partial

import pytest
import tiny_heads
from serving import serving
from tiny_heads import assistant, dflash, eagle, eagle_with_few_tokens, mirrored, two_heads
from tiny_hybrids import qwen4
from tiny_models import CYCLE

from specdec_cli import open_session
from specdec_cli.drafters.reply_memory import ReplyMemory
from specdec_cli.kernels.hook import Hook
from specdec_cli.llama.heads.target_states import TargetStates

COUNT = CYCLE.decode()
WRONG_LAYERS = [partial(eagle, layers=(1, 0, 1)), partial(dflash, layers=(1, 0))]


@pytest.fixture
def pairs(tiny):
    target = partial(tiny, says=CYCLE, reshape=mirrored)
    return {
        "own": lambda: (tiny("qwen35", says=CYCLE, head="with"),),
        "separate": lambda: (tiny("qwen35", says=CYCLE), tiny("qwen35", says=CYCLE, head="only")),
        "two heads": lambda: (tiny(says=CYCLE, reshape=two_heads),),
        "eagle": lambda: (target(), tiny(says=CYCLE, reshape=eagle)),
        "few tokens": lambda: (target(), tiny(says=CYCLE, reshape=eagle_with_few_tokens)),
        "dflash": lambda: (target(), tiny(says=CYCLE, reshape=dflash)),
        "assistant": lambda: (tiny("gemma4", says=CYCLE), tiny("gemma4", says=CYCLE, reshape=assistant)),
    }


@pytest.fixture(params=["own", "separate", "two heads", "eagle", "few tokens", "dflash", "assistant"])
def headed(request, pairs, eager):
    return pairs[request.param]()


def counted(pair, prompt="Go", **options):
    with open_session(*pair) as session:
        assert session.target.head, session.target.profile.failed
        reply = session.generate(prompt, temp=0, **options).wait()
    assert reply.text == COUNT
    return reply.statistics


@pytest.mark.parametrize("prompt", ["Go", "é" * 400], ids=["short", "several chunks"])
def test_a_head_drafts_at_every_depth(headed, prompt):
    statistics = counted(headed, prompt)
    assert statistics.drafted_by_source["head"] > statistics.accepted_by_source["head"] > 45
    assert statistics.accepted_by_depth[3] > 5


def test_a_head_fed_the_wrong_position_guesses_nothing(headed, monkeypatch):
    add = TargetStates.add

    def one_late(self, rows, feeds, states):
        add(self, [row._replace(position=row.position + 1) for row in rows], feeds, states)

    monkeypatch.setattr(TargetStates, "add", one_late)
    assert counted(headed).accepted_by_source["head"] < 25


@pytest.mark.parametrize("head", WRONG_LAYERS, ids=["eagle", "dflash"])
def test_a_head_fed_the_wrong_layer_guesses_nothing(tiny, eager, head):
    assert (
        counted((tiny(says=CYCLE, reshape=mirrored), tiny(says=CYCLE, reshape=head))).accepted_by_source[
            "head"
        ]
        < 15
    )


def test_heads_draft_in_a_batch_and_across_turns(headed, monkeypatch):
    monkeypatch.setattr(ReplyMemory, "remember", lambda *_: None)  # Lookup would know every answer.
    with open_session(*headed) as session:
        replies = list(session.batch([f"{'é' * 200 * (n % 2)} {n}" for n in range(7)], parallel=3, temp=0))
        replies += [session.generate("é" * 200 + ending, temp=0).wait() for ending in "ab"]
    assert all(each.text == COUNT and each.statistics.accepted_by_source["head"] > 30 for each in replies)


@pytest.fixture(params=["eagle", "dflash", "assistant", "qwen4"])
def random_pair(request, tiny):
    return {
        "eagle": lambda: (tiny(), tiny(reshape=eagle)),
        "dflash": lambda: (tiny(), tiny(reshape=dflash)),
        "assistant": lambda: (tiny("gemma4"), tiny("gemma4", reshape=partial(assistant, designed=False))),
        "qwen4": lambda: (tiny("qwen35", reshape=partial(qwen4, with_head=True)),),
    }[request.param]()


def test_a_target_with_a_head_verifies_trees_and_keeps_its_text(random_pair, eager):
    options = {"seed": 1, "temp": 5, "max_tokens": None}
    with (
        open_session(*random_pair, ctx=900) as session,
        open_session(random_pair[0], plain=True, ctx=900) as plain,
    ):
        reply = session.generate("Go", **options)
        rounds = [each.round for each in reply.rounds()]
        assert reply.token_ids == plain.generate("Go", **options).wait().token_ids
    assert any(
        sum(guess.depth == 1 and guess.source == "head" for guess in each.guesses) > 1 for each in rounds
    )


def test_a_batch_with_a_common_start_keeps_its_heads_and_its_text(random_pair, eager):
    prompts = [f"{'A common start. ' * 15}{number} is the number of this prompt." for number in range(6)]
    options = {"seed": 1, "temp": 5, "max_tokens": 12}
    with open_session(*random_pair) as session:
        replies = list(session.batch(prompts, parallel=3, **options))
    with open_session(random_pair[0], plain=True) as plain:
        expected = [plain.generate(prompt, **options).wait().token_ids for prompt in prompts]
    assert [reply.token_ids for reply in replies] == expected
    assert all(reply.statistics.drafted_by_source["head"] for reply in replies)
    assert all(reply.cached_tokens > 200 for reply in replies[2:])


def test_a_head_goes_on_after_a_prompt_cache(headed, tmp_path):
    for ending in "ab":
        statistics = counted(headed, "é" * 300 + "\n\n" + ending, prompt_cache=tmp_path / "state")
    assert statistics.accepted_by_source["head"] > 45


def test_a_head_works_in_the_server(pairs):
    target, head = pairs["eagle"]()
    with serving("-m", target, "-md", head) as server:
        assert [each.message.content for each in server.chat(n=3, temperature=0).choices] == [COUNT] * 3


def test_a_head_beside_its_target_is_chosen_and_listed(specdec, tiny, tmp_path, eager):
    target = shutil.copy(tiny(ballast=3_000_000), tmp_path / "target.gguf")
    shutil.copy(tiny(), tmp_path / "draft.gguf")
    shutil.copy(tiny(reshape=eagle), tmp_path / "head.gguf")
    assert specdec("models", "--for", target, "--json").json["models"][0]["name"].endswith("head.gguf")
    report = specdec("inspect", "-m", target, "--json").json
    assert report["head"] and report["draft"]["architecture"] == "eagle3"


def dspark(builder):
    dflash(builder)
    builder.matrix("markov_w1.weight", 32, tiny_heads.WIDTH)


@pytest.mark.parametrize(
    ("head", "metadata", "phrase"),
    [
        (partial(eagle, layers=(0, 1, 7)), {}, "EAGLE-3 head of another model"),
        (eagle, {"eagle3.target_hidden_size": 256}, "EAGLE-3 head of another model"),
        (dflash, {"dflash.embedding_length": 256}, "DFlash head of another model"),
        (assistant, {}, "assistant head of another model"),
        (dspark, {}, "DSpark draft head, which specdec cannot run"),
    ],
)
def test_a_head_that_cannot_work_gets_one_line(specdec, tiny, head, metadata, phrase):
    path = tiny("gemma4" if head is assistant else "llama", reshape=head, **metadata)
    assert specdec("run", "-m", tiny(), "-md", path, "Go").fails_with(phrase)
    assert specdec("run", "-m", path, "Go").fails_with("head alone")


def test_a_target_whose_layers_are_not_exposed_runs_without_the_head(specdec, tiny):
    result = specdec("run", "-q", "-m", tiny("gpt2", says=b"OK"), "-md", tiny(reshape=eagle), "Go")
    assert (result.status, result.out, len(result.err.splitlines())) == (0, "OK\n", 1)
    assert "cannot pass this target's hidden states" in result.err


@pytest.mark.parametrize("random_pair", ["eagle", "qwen4"], indirect=True)
def test_reading_only_keys_and_values_leaves_a_heads_guesses_as_they_are(random_pair, eager, monkeypatch):
    def proposals():
        with open_session(*random_pair) as session:
            reply = session.generate("A text of some length. " * 20, seed=1, max_tokens=8)
            return [step.round.root.proposals.get("head") for step in reply.rounds()]

    shortened = proposals()
    monkeypatch.setattr(Hook, "ending_at_attention", lambda _: contextlib.nullcontext())
    assert shortened[1] and shortened == proposals()
