"""Models and drafters in a few lines of NumPy, to test the engine alone."""

from itertools import pairwise

import numpy as np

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
        self.widths = []

    def logits(self, context):
        random = np.random.default_rng([self.seed, *context[-self.order :]])
        logits = random.normal(0, 2.5, VOCABULARY) + self.error * random.normal(0, 1, VOCABULARY)
        logits[END] -= 4
        return logits.astype(np.float32)

    def read(self, text, progress=None, whole=False):
        pass

    def backlog(self, text):
        return 0

    def room(self, text):
        return self.capacity - len(text)

    def evaluate(self, text, nodes):
        assert len(text) + len(nodes) - 1 <= self.capacity
        assert self.branches or all(node.parent is before for before, node in pairwise(nodes))
        self.widths.append(len(nodes))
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


class AlternatingParity:
    """A constraint: odd and even tokens take turns."""

    complete = True

    def __init__(self):
        self.length = 0

    def allowed(self, path):
        return (np.arange(VOCABULARY) + self.length + len(path)) % 2 == 1

    def forced(self, path):
        return []

    def advance(self, token):
        assert self.allowed(())[token]
        self.length += 1


def generate(
    target, make_drafters, sampling, seed=0, tokens=40, curve=FLAT, stop=END, rebuild=0.0, **rule_options
):
    """The picked tokens, and the rounds."""
    prompt, picked = [1, 2, 3], []
    rule = TokenRule(sampling, seed, 0, len(prompt), **rule_options)
    policy = Policy(
        target, Costs(curve, rebuild=rebuild), make_drafters(rule), rule, lambda token: token == stop
    )

    def emit(pick):
        picked.append(pick.token)
        return pick.token != stop

    return picked, list(decode(target, policy, rule, prompt, tokens, emit))
