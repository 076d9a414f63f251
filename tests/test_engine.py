"""The loop and the policy, on fake models."""

import random
from itertools import pairwise

import pytest
from fakes import FLAT, STEEP, VOCABULARY, AlternatingParity, FakeModel, Liar, picked, run, sequence
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec_cli.drafters.lookup import LookupDrafter
from specdec_cli.drafters.model import ModelDrafter
from specdec_cli.drafters.recycled import RecycledDrafter
from specdec_cli.drafters.translation import SameVocabulary
from specdec_cli.engine.constraint import Constraint
from specdec_cli.engine.costs import Costs
from specdec_cli.engine.engine import Engine
from specdec_cli.engine.policy import Policy
from specdec_cli.engine.rounds import Statistics
from specdec_cli.engine.sampling import Sampling
from specdec_cli.engine.tree import Node

GREEDY = Sampling(temp=0)
samplings = st.builds(
    Sampling,
    temp=st.sampled_from([0, 0.3, 0.8, 2]),
    top_k=st.sampled_from([0, 1, 3, 40]),
    top_p=st.sampled_from([0, 0.6, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
    repeat_penalty=st.sampled_from([1, 1.3]),
    presence_penalty=st.sampled_from([0, -0.5]),
    frequency_penalty=st.sampled_from([0, 0.7]),
    penalty_last_n=st.sampled_from([-1, 0, 4, 64]),
)


def draft(model, seconds=0.02):
    return ModelDrafter(model, Costs({1: seconds, 32: 2 * seconds}), 0.7, SameVocabulary(VOCABULARY))


def totals(rounds):
    statistics = Statistics()
    for round_ in rounds:
        statistics.add(round_)
    return statistics


requests = st.fixed_dictionaries(
    {
        "sampling": samplings,
        "seed": st.integers(0, 9),
        "tokens": st.integers(1, 60),
        "stop": st.integers(-1, 3),
        "prompt": st.builds(
            lambda start, length: [start, *[4] * length, 5], st.integers(1, 2), st.sampled_from([0, 20, 130])
        ),
        "constraint": st.booleans(),
    }
)


@settings(max_examples=200)
@given(
    seed=st.integers(0, 10**6),
    requests=st.lists(requests, min_size=1, max_size=5),
    error=st.sampled_from([0, 1, 50]),
    trees=st.tuples(st.booleans(), st.booleans()),
    curve=st.sampled_from([FLAT, STEEP, {1: 1.0, 4: 1.0, 5: 2.0, 32: 3.0}]),
    slots=st.integers(1, 4),
    cells=st.tuples(*[st.sampled_from([200, 10**6])] * 2),
    draft_limit=st.sampled_from([2, 20, 1000]),
    liar=st.booleans(),
)
def test_no_drafter_or_neighbour_changes_a_token(
    seed, requests, error, trees, curve, slots, cells, draft_limit, liar
):
    def new_sequence(request):
        constraint = Constraint(AlternatingParity()) if request["constraint"] else None
        return sequence(**request | {"constraint": constraint})

    alone = [picked(run(FakeModel(seed), [new_sequence(request)])[0]) for request in requests]
    target = FakeModel(seed, takes_trees=trees[0], limit=192, slots=slots, cells=cells[0])
    model = FakeModel(seed, error=error, takes_trees=trees[1], limit=draft_limit, slots=slots, cells=cells[1])
    drafters = [LookupDrafter, RecycledDrafter]
    if liar:
        drafters.append(Liar)
    together = run(target, [new_sequence(request) for request in requests], drafters, draft(model), curve)
    assert [picked(rounds) for rounds in together] == alone and not model.reserved
    for request, tokens, rounds in zip(requests, alone, together):
        assert len(tokens) == request["tokens"] or tokens.index(request["stop"]) == len(tokens) - 1
        assert totals(rounds).accepted + len(rounds) == len(tokens)


@pytest.mark.parametrize("temp", [0, 1])
def test_a_good_draft_saves_most_passes_even_when_sampling(temp):
    model = FakeModel(1, 8, error=0.3)
    [rounds] = run(FakeModel(1, order=8), [sequence(Sampling(temp=temp), tokens=200)], [], draft(model))
    assert len(rounds) < 60
    assert totals(rounds).drafted > totals(rounds).accepted
    assert any(len({guess.depth for guess in round_.guesses}) < len(round_.guesses) for round_ in rounds)


def test_sequences_share_the_passes_of_the_target_and_of_the_draft():
    def passes(slots):
        target = FakeModel(1, 8, slots=slots)
        model = FakeModel(1, 8, error=0.5, slots=slots)
        run(target, [sequence(GREEDY, prompt=[n, n]) for n in range(4)], [], draft(model, 0.1))
        return len(target.widths), len(model.widths)

    assert all(0 < shared < 0.6 * alone for shared, alone in zip(passes(4), passes(1)))


def test_the_rows_go_to_the_sequence_whose_guesses_are_likeliest():
    sequences = [sequence(Sampling(temp=temp, top_k=0, top_p=1, min_p=0), tokens=99) for temp in (0, 99)]
    looping, random = run(FakeModel(1, slots=2), sequences, [LookupDrafter], curve={1: 1.0, 32: 5.0})
    assert totals(looping).drafted > 60 > 3 * totals(random[: len(looping)]).drafted


def test_a_long_prompt_is_evaluated_in_chunks_while_another_sequence_decodes():
    target = FakeModel(1, slots=2)
    run(target, [sequence(GREEDY, tokens=5), sequence(GREEDY, tokens=1, prompt=[7] * 350)])
    assert target.widths == [100, 100, 100, 56, 1]


def test_a_shared_prefix_is_computed_once():
    target = FakeModel(1, slots=4)
    run(target, [sequence(GREEDY, tokens=1, prompt=[*[7] * 250, n]) for n in range(4)])
    assert sum(target.widths) == 250 + 4


def test_nothing_is_guessed_where_width_costs_as_much_as_passes():
    target = FakeModel(1)
    run(target, [sequence(GREEDY)], [LookupDrafter], draft(FakeModel(1)), STEEP)
    assert set(target.widths[1:]) == {1}


def test_a_draft_as_slow_as_the_target_is_never_run():
    model = FakeModel(1, order=8)
    run(FakeModel(1, order=8), [sequence(GREEDY)], [], draft(model, seconds=1.0))
    assert model.widths == []


@pytest.mark.parametrize(("answer", "least", "most"), [(8, 0, 0), (40, 256, 500), (200, 1000, 1300)])
def test_a_draft_reads_as_much_of_a_prompt_as_the_answer_can_pay_for(answer, least, most):
    model = FakeModel(1, order=8)
    long_prompt = sequence(GREEDY, tokens=answer, prompt=[1] * 1200)
    run(FakeModel(1, order=8), [long_prompt], [], draft(model, 0.2))
    assert least <= sum(width for width in model.widths if width > 20) <= most


def test_an_awaited_reply_passes_a_long_prompt_in_narrow_passes():
    target = FakeModel(1, slots=3)
    engine = Engine(target, Policy(target, Costs({1: 1.0, 4: 1.0, 32: 8.0})))
    long, same_start, short = (
        sequence(GREEDY, tokens=5, prompt=prompt) for prompt in ([1] * 3000, [1] * 2999 + [2], [3] * 20)
    )
    for joining in (long, same_start, short):
        joining.is_awaited = True
        engine.add(joining)
        engine.step()
    while not short.finished:
        engine.step()
    assert target.widths == [96, 96, 27, 8, 8, 8, 8]
    while not same_start.finished:
        engine.step()
    assert long.finished and same_start.reused == 2999


def test_attention_is_priced_for_each_row_even_where_the_weights_are_not():
    costs = Costs({1: 30.0, 8: 30.0, 32: 86.0}, adaptive=True)
    before = costs.seconds(5) - costs.seconds(1)
    costs.observe(256, 2000.0, attention_seconds=10 + 3.0 * 256)
    assert costs.seconds(5) - costs.seconds(1) - before == pytest.approx(12, rel=0.05)
    for width in [1, 6, 3, 8] * 10:
        costs.observe(width, 30 + 20 + 2.0 * width, attention_seconds=20 + 2.0 * width)
    assert costs.seconds(5) - costs.seconds(1) == pytest.approx(8, rel=0.25)
    assert costs.seconds(1) == pytest.approx(52, rel=0.1)


def test_an_always_wrong_draft_is_soon_given_up():
    target = FakeModel(1, order=8)
    model = FakeModel(2, order=8)
    curve = {1: 1.0, 32: 7.0}
    [rounds] = run(target, [sequence(GREEDY, tokens=300)], [], draft(model, 0.1), curve)
    seconds = sum(map(Costs(curve).seconds, target.widths)) + 0.1 * len(model.widths)
    assert model.widths and len(rounds) > 250
    assert seconds < 300 / 0.95


def test_widths_stay_steady_where_changing_them_is_costly():
    def changes(rebuild):
        target = FakeModel(1)
        run(target, [sequence(GREEDY, tokens=200)], [RecycledDrafter], None, {1: 1.0, 32: 2.0}, rebuild)
        assert max(target.widths[1:]) > 2
        return sum(before != after for before, after in pairwise(target.widths)) / len(target.widths)

    assert changes(0.1) < 0.7 * changes(0.0)


def test_logits_that_vary_with_width_still_advance_every_round():
    class Jittery(FakeModel):
        def evaluate(self, feeds):
            self.seed = len(feeds[0].nodes)
            return super().evaluate(feeds)

    [rounds] = run(Jittery(0), [sequence(GREEDY)], [Liar])
    assert len(picked(rounds)) == len(rounds) + totals(rounds).accepted == 40 < totals(rounds).drafted


def test_relaxed_acceptance_takes_only_guesses_within_the_ratio_and_counts_them():
    target = FakeModel(1, order=8)
    relaxed = sequence(GREEDY, tokens=200, relaxed=0.3)
    [rounds] = run(target, [relaxed], [], draft(FakeModel(1, 8, error=2)))
    rows = [target.logits(relaxed.tokens[:n]) for n in range(3, 203)]
    gaps = [row.max() - row[token] for row, token in zip(rows, picked(rounds))]
    assert max(gaps) <= 1.204  # -log(0.3)
    assert totals(rounds).changed == sum(gap > 0 for gap in gaps) > 0


def test_lookup_prefers_the_longest_match():
    text = [1, 2, 3, 4, 5, 9, 4, 6, 8, 4, 6, 1, 2, 3, 4]
    proposal = LookupDrafter(sequence(GREEDY, prompt=text)).propose(Node(4))
    assert max(proposal, key=proposal.get) == 5
    assert 0 < proposal[6] < proposal[5]
    assert sum(proposal.values()) < 1


def test_costs_follow_the_run_only_when_adaptive():
    fixed = Costs({1: 1.0, 32: 2.0})
    adaptive = Costs({1: 1.0, 32: 2.0}, adaptive=True)
    for width in [1, 4, 8] * 30:
        fixed.observe(width, 1.5 + 0.1 * width)
        adaptive.observe(width, 1.5 + 0.1 * width)
    assert fixed.seconds(1) == 1.0
    assert adaptive.seconds(8) == pytest.approx(2.3, rel=0.05)


@pytest.mark.parametrize(("stored", "now"), [(36, 17), (17, 36)])
def test_wide_passes_keep_their_cost_when_only_memory_changes_speed(stored, now):
    def curve(memory):
        return {width: max(memory, 8 + 2.4 * width) for width in range(1, 33)}

    costs = Costs(curve(stored), adaptive=True)
    actual = curve(now)
    for width in [1, 3, 5, 7, 9] * 8:
        costs.observe(width, actual[width])
    assert costs.seconds(1) == pytest.approx(now, rel=0.15)
    assert costs.seconds(32) == pytest.approx(actual[32], rel=0.15)


@pytest.mark.parametrize("width", [1, 32])
def test_costs_stay_sane_over_a_long_run_at_one_width(width):
    costs = Costs({1: 30.0, 8: 31.0, 16: 47.0, 32: 86.0}, adaptive=True)
    noise = random.Random(0)
    stored = Costs({1: 30.0, 8: 31.0, 16: 47.0, 32: 86.0})
    for _ in range(50_000):
        costs.observe(width, stored.seconds(width) * noise.lognormvariate(0, 0.1))
    assert all(0.3 < costs.seconds(rows) / stored.seconds(rows) < 2 for rows in (1, 8, 32))
