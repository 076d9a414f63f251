"""In a mixture of experts, a guess is priced by the experts that it adds."""

import pytest

from specdec_cli import open_session
from specdec_cli.engine.costs import Costs
from specdec_cli.engine.expert_costs import ExpertCosts
from specdec_cli.engine.prefill import logits_of
from specdec_cli.engine.tree import chain


def relative_cost_of_four_rows(bytes_a_guess):
    """In the stored curve, each row reads 100 bytes of experts, which take a fifth of a plain pass."""
    experts = ExpertCosts({1: 100, 32: 3200}, byte_seconds=0.002)
    costs = Costs({1: 1.0, 32: 7.2}, adaptive=True, experts=experts)
    for width in [1, 3] * 30:
        added_bytes = (width - 1) * bytes_a_guess
        costs.observe(width, 1.0 + 0.002 * added_bytes, 100 + added_bytes)
    return costs.seconds(4) / costs.seconds(1)


@pytest.mark.parametrize(("bytes_a_guess", "expected"), [(100, 1.6), (50, 1.3), (0, 1.0)])
def test_guesses_that_share_experts_are_cheaper(bytes_a_guess, expected):
    assert relative_cost_of_four_rows(bytes_a_guess) == pytest.approx(expected, rel=0.1)


def test_the_kernels_count_each_expert_of_a_pass_once(tiny):
    """The model has four experts in each layer, of which a token uses two."""
    with open_session(tiny("experts"), "none") as session:
        all_experts = sum(size for name, size in session.target.file.tensor_bytes.items() if "_exps" in name)
        cache = session.engines.cache
        logits_of(cache, [5], chain(5, []))
        assert cache.expert_bytes == all_experts / 2
        logits_of(cache, [5], chain(5, list(range(30))))
        assert cache.expert_bytes == all_experts
