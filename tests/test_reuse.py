"""What a request gains from earlier ones, and what it must not share with them."""

import numpy as np
import pytest
from serving import GO, serving
from tiny_models import CHATML

from specdec_cli import open_session
from specdec_cli.engine.costs import Costs
from specdec_cli.llama.cache import llama_slot, sizing
from specdec_cli.llama.first_use.profile import Profile

OPTIONS = {"max_tokens": 200, "seed": 1, "temp": 2}
TEMPLATE = {"tokenizer.chat_template": CHATML}


def words(count, seed):
    return "".join(np.random.default_rng(seed).choice([*"abc de"], count))


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_sure_copy_goes_past_the_usual_width_with_the_same_text(tiny, monkeypatch, kind):
    monkeypatch.setattr(Profile, "costs", lambda *_, **__: Costs({1: 1.0, 32: 1.2}))
    with open_session(tiny(kind), "none") as session:
        first = session.generate("Go", **OPTIONS).wait()
        again = session.generate("Go", **OPTIONS)
        longest = max(len(step.round.picks) for step in again.rounds())
        other = session.generate("Go", user="another", **OPTIONS).wait()
        predicted = session.generate("Go", user="a third", prediction=first.text, **OPTIONS).wait()
    assert first.token_ids == again.token_ids == other.token_ids == predicted.token_ids
    assert longest > 40
    assert other.statistics.accepted == first.statistics.accepted < predicted.statistics.accepted


@pytest.mark.parametrize("parallel", [1, 3])
@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_users_of_a_server_share_no_prompts_and_no_replies(tiny, kind, parallel):
    messages = [{"role": "user", "content": words(200, 0)}]
    with serving("-m", tiny(kind), "--parallel", parallel) as server:

        def ask(**label):
            answer = server.chat(messages, seed=1, temperature=2, max_tokens=100, **label)
            shares_prompt = answer.usage.prompt_tokens_details.cached_tokens > 100
            return answer.choices[0].message.content, shares_prompt, answer.timings["draft_n_accepted"] > 70

        text, *shared = ask(user="first")
        assert shared == [False, False]
        assert ask(user="first") == (text, True, True)
        for label in ({}, {"user": "second"}, {"safety_identifier": "third"}, {"metadata": {"user_id": "4"}}):
            assert ask(**label) == (text, False, False)
        parts = [{"type": "text", "text": text}]
        predicted = server.chat(GO, max_tokens=1, prediction={"type": "content", "content": parts})
        assert predicted.usage.completion_tokens == 1


@pytest.mark.parametrize("kind", ["qwen35", "gemma3", "mamba"])
def test_a_prompt_is_reused_when_its_last_turn_is_rewritten(tiny, monkeypatch, kind):
    for module in (sizing, llama_slot):  # A sliding window then recycles its cells, as in a long text.
        monkeypatch.setattr(module, "longest_full_window", lambda model: 256 if model.window else 1e9)
    history = [{"role": "user", "content": words(500, 0)}, {"role": "assistant", "content": "Done."}]
    document = words(1200, 1)
    lasts = [f"{document} {words(100, 2)}", f"{document} {words(100, 3)}", words(300, 4)]
    prompts = [[*history, {"role": "user", "content": last}] for last in lasts]
    options = OPTIONS | {"max_tokens": 20}
    with open_session(tiny(kind, context=4096, **TEMPLATE), "none") as session:
        replies = [session.generate(prompt, **options).wait() for prompt in prompts]
        assert replies[1].cached_tokens > 1500 and replies[2].cached_tokens > 500
        for prompt, reply in zip(prompts, replies):
            session.engines.empty_caches()
            assert session.generate(prompt, **options).wait().token_ids == reply.token_ids
