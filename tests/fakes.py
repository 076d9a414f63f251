"""Models and drafters in a few lines of NumPy, to test the engine alone."""

from itertools import pairwise

import numpy as np

from specdec_cli.engine.constraint import MaskMatcher
from specdec_cli.engine.costs import Costs
from specdec_cli.engine.drafter import Drafter
from specdec_cli.engine.loop import decode
from specdec_cli.engine.policy import Policy
from specdec_cli.engine.rule import TokenRule

VOCABULARY, END = 12, 0
FLAT, STEEP = {1: 1.0, 32: 1.3}, {1: 1.0, 32: 32.0}


class FakeModel:
    """Its logits are a hash of the last few tokens, plus an error of its own."""

    stepwise = False

    def __init__(self, seed, order=2, error=0.0, branches=True, capacity=10**6):
        self.seed, self.order, self.error, self.branches, self.capacity = (
            seed,
            order,
            error,
            branches,
            capacity,
        )
        self.widths, self.cached = [], 0

    def logits(self, context):
        random = np.random.default_rng([self.seed, *context[-self.order :]])
        logits = random.normal(0, 2.5, VOCABULARY) + self.error * random.normal(0, 1, VOCABULARY)
        logits[END] -= 4
        return logits.astype(np.float32)

    def read(self, text, progress=None, whole=False):
        self.cached = len(text) - (not whole)

    def backlog(self, text):
        return max(len(text) - 1 - self.cached, 0)

    def room(self, text):
        return self.capacity - len(text)

    def evaluate(self, text, nodes):
        assert len(text) + len(nodes) - 1 <= self.capacity
        assert self.branches or all(node.parent is before for before, node in pairwise(nodes))
        self.widths.append(self.backlog(text) + len(nodes))
        self.cached = len(text) + nodes[-1].depth
        return np.stack([self.logits([*text, *node.path]) for node in nodes])


class Liar(Drafter):
    """Sure of random tokens."""

    source = "liar"

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def propose(self, text, nodes):
        return [
            dict.fromkeys(self.random.choice(VOCABULARY, self.random.integers(4)).tolist(), 0.9)
            for _ in nodes
        ]


class AlternatingParity(MaskMatcher):
    """A constraint: odd and even tokens take turns."""

    complete = True

    def __init__(self, length=0):
        self.length = length

    @property
    def mask(self):
        return (np.arange(VOCABULARY) + self.length) % 2 == 1

    def forced(self):
        return None

    def after(self, token):
        assert self.mask[token]
        return AlternatingParity(self.length + 1)


def generate(
    target,
    make_drafters,
    sampling,
    seed=0,
    tokens=40,
    curve=FLAT,
    stop=END,
    rebuild=0.0,
    prompt=(1, 2, 3),
    **rule_options,
):
    """The picked tokens, and the rounds."""
    prompt, picked = list(prompt), []
    rule = TokenRule(sampling, seed, 0, len(prompt), **rule_options)
    policy = Policy(
        target, Costs(curve, rebuild=rebuild), make_drafters(rule), rule, lambda token: token == stop
    )

    def emit(pick):
        picked.append(pick.token)
        return pick.token != stop

    return picked, list(decode(target, policy, rule, prompt, tokens, emit))
