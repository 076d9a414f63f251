"""The loop and the policy, on fake models."""

from itertools import pairwise

import pytest
from fakes import FLAT, STEEP, VOCABULARY, AlternatingParity, FakeModel, Liar, generate
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec_cli.drafters.lookup import LookupDrafter
from specdec_cli.drafters.model import ModelDrafter
from specdec_cli.drafters.recycled import RecycledDrafter
from specdec_cli.engine.constraint import Constraint
from specdec_cli.engine.costs import Costs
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


def nobody(rule):
    return []


def draft(model, rule, seconds=0.02):
    return ModelDrafter("draft", model, Costs({1: seconds, 32: 2 * seconds}), 0.7, rule, VOCABULARY)


def totals(rounds):
    statistics = Statistics()
    for each in rounds:
        statistics.add(each)
    return statistics


@settings(max_examples=300)
@given(
    seed=st.integers(0, 10**6),
    sampling=samplings,
    error=st.sampled_from([0, 1, 50]),
    branches=st.tuples(st.booleans(), st.booleans()),
    curve=st.sampled_from([FLAT, STEEP, {1: 1.0, 4: 1.0, 5: 2.0, 32: 3.0}]),
    tokens=st.integers(1, 60),
    draft_capacity=st.sampled_from([2, 20, 100]),
    stop=st.integers(-1, 3),
    constrained=st.booleans(),
    liar=st.booleans(),
)
def test_no_drafter_changes_a_token(
    seed, sampling, error, branches, curve, tokens, draft_capacity, stop, constrained, liar
):
    def drafters(rule):
        model = FakeModel(seed, error=error, branches=branches[1], capacity=draft_capacity)
        return [LookupDrafter(), RecycledDrafter(), draft(model, rule), *[Liar(seed)] * liar]

    def run(make):
        target = FakeModel(seed, branches=branches[0], capacity=3 + tokens)
        constraint = Constraint(AlternatingParity()) if constrained else None
        return generate(target, make, sampling, seed, tokens, curve, stop, constraint=constraint)

    (plain, _), (speculative, rounds) = run(nobody), run(drafters)
    assert speculative == plain
    assert len(plain) == tokens or plain.index(stop) == len(plain) - 1
    assert [pick.token for each in rounds for pick in each.picks] == plain
    assert totals(rounds).accepted + len(rounds) == len(plain)


@pytest.mark.parametrize("temp", [0, 1])
def test_a_good_draft_saves_most_passes_even_when_sampling(temp):
    target = FakeModel(1, order=8)
    _, rounds = generate(
        target,
        lambda rule: [draft(FakeModel(1, 8, error=0.3), rule)],
        Sampling(temp=temp),
        tokens=200,
        stop=-1,
    )
    assert len(rounds) < 60
    assert totals(rounds).drafted > totals(rounds).accepted
    assert any(len({guess.depth for guess in each.guesses}) < len(each.guesses) for each in rounds)


def test_nothing_is_guessed_where_width_costs_as_much_as_passes():
    target = FakeModel(1)
    generate(target, lambda rule: [LookupDrafter(), draft(FakeModel(1), rule)], GREEDY, curve=STEEP, stop=-1)
    assert set(target.widths) == {1}


def test_a_draft_as_slow_as_the_target_is_never_run():
    model = FakeModel(1, order=8)
    generate(FakeModel(1, order=8), lambda rule: [draft(model, rule, seconds=1.0)], GREEDY, stop=-1)
    assert model.widths == []


@pytest.mark.parametrize(("length", "used"), [(300, True), (300_000, False)])
def test_a_draft_reads_a_prompt_only_if_the_answer_can_pay_for_that(length, used):
    model = FakeModel(1, order=8)
    generate(FakeModel(1, order=8), lambda rule: [draft(model, rule)], GREEDY, stop=-1, prompt=[1] * length)
    assert bool(model.widths) == used


def test_an_always_wrong_draft_is_soon_given_up():
    target, model, curve = FakeModel(1, order=8), FakeModel(2, order=8), {1: 1.0, 32: 7.0}
    _, rounds = generate(
        target, lambda rule: [draft(model, rule, 0.1)], GREEDY, tokens=300, curve=curve, stop=-1
    )
    seconds = sum(map(Costs(curve).seconds, target.widths)) + 0.1 * len(model.widths)
    assert model.widths and len(rounds) > 250
    assert seconds < 300 / 0.95


def test_widths_stay_steady_where_changing_them_is_costly():
    def changes(rebuild):
        target = FakeModel(1)
        generate(
            target,
            lambda rule: [RecycledDrafter()],
            GREEDY,
            tokens=200,
            curve={1: 1.0, 32: 4.0},
            stop=-1,
            rebuild=rebuild,
        )
        assert max(target.widths) > 2
        return sum(before != after for before, after in pairwise(target.widths)) / len(target.widths)

    assert changes(0.1) < 0.7 * changes(0.0)


def test_logits_that_vary_with_width_still_advance_every_round():
    class Jittery(FakeModel):
        def evaluate(self, text, nodes):
            self.seed = len(nodes)
            return super().evaluate(text, nodes)

    picked, rounds = generate(Jittery(0), lambda rule: [Liar(0)], GREEDY, stop=-1)
    assert len(picked) == 40 and len(rounds) + totals(rounds).accepted == 40 < totals(rounds).drafted


def test_relaxed_acceptance_takes_only_guesses_within_the_ratio_and_counts_them():
    def drafters(rule):
        return [draft(FakeModel(1, 8, error=2), rule)]

    target, text = FakeModel(1, order=8), [1, 2, 3]
    picked, rounds = generate(target, drafters, GREEDY, tokens=200, stop=-1, relaxed=0.3)
    gaps = [
        target.logits(text + picked[:n]).max() - target.logits(text + picked[:n])[token]
        for n, token in enumerate(picked)
    ]
    assert max(gaps) <= 1.204  # -log(0.3)
    assert totals(rounds).changed == sum(gap > 0 for gap in gaps) > 0


def test_lookup_prefers_the_longest_match():
    text = [1, 2, 3, 4, 5, 9, 4, 6, 8, 4, 6, 1, 2, 3, 4]
    [chances] = LookupDrafter().propose(text, [Node(4)])
    assert max(chances, key=chances.get) == 5 and 0 < chances[6] < chances[5] and sum(chances.values()) < 1


def test_costs_follow_the_run_only_when_adaptive():
    fixed, adaptive = Costs({1: 1.0, 32: 2.0}), Costs({1: 1.0, 32: 2.0}, adaptive=True)
    for width in [1, 4, 8] * 30:
        fixed.observe(width, 1.5 + 0.1 * width)
        adaptive.observe(width, 1.5 + 0.1 * width)
    assert fixed.seconds(1) == 1.0
    assert adaptive.seconds(8) == pytest.approx(2.3, rel=0.03)
