"""Models and drafters in a few lines of NumPy, to test the engine alone."""

from itertools import pairwise

import numpy as np

from specdec_cli.engine.constraint import MaskMatcher
from specdec_cli.engine.costs import Costs
from specdec_cli.engine.drafter import Drafter
from specdec_cli.engine.engine import Engine
from specdec_cli.engine.policy import Policy
from specdec_cli.engine.prefill import common_length
from specdec_cli.engine.rule import TokenRule
from specdec_cli.engine.sequence import Sequence

VOCABULARY = 12
END = 0
# The seconds of a pass by width.
FLAT = {1: 1.0, 32: 1.3}
STEEP = {1: 1.0, 32: 32.0}


class FakeModel:
    """Its logits are a hash of the last few tokens that it was fed, plus an error of its own.

    It keeps only guesses on a tree's first path, so that it often has uncached tokens.
    """

    stepwise = False
    expert_bytes = 0
    attention_seconds = 0.0
    batch_rows = 100
    batch_nodes = 32

    def __init__(self, seed, order=2, error=0.0, takes_trees=True, limit=10**6, slots=1, cells=10**7):
        self.seed = seed
        self.order = order
        self.error = error
        self.takes_trees = takes_trees
        self.limit = limit
        self.slots = slots
        self.cells = cells
        self.tokens = {}
        self.reserved = {}
        self.guesses = {}
        self.widths = []

    def logits(self, context):
        random = np.random.default_rng([self.seed, *context[-self.order :]])
        logits = random.normal(0, 2.5, VOCABULARY) + self.error * random.normal(0, 1, VOCABULARY)
        logits[END] -= 4
        return logits.astype(np.float32)

    def length(self, slot):
        return len(self.tokens[slot])

    def reusable(self, tokens, owner=""):
        return max((common_length(cached, tokens[:-1]) for cached in self.tokens.values()), default=0)

    def chunk(self, slot, tokens):
        return min(len(tokens) - self.length(slot), self.batch_rows)

    def guess_room(self, slot):
        return min(31, self.limit - self.reserved[slot]) - len(self.guesses[slot])

    def guess_budget(self):
        return min(self.cells - sum(self.reserved.values()), 31) - sum(map(len, self.guesses.values()))

    def has_room_for(self, tokens):
        return sum(self.reserved.values()) < self.cells / 2

    def open(self, tokens, owner=""):
        slot = min(set(range(self.slots)) - self.reserved.keys())
        self.tokens[slot] = tokens[: self.reusable(tokens)]
        self.reserved[slot] = len(tokens)
        self.guesses[slot] = []
        return slot

    def reserve(self, lengths, spare):
        fits = sum((self.reserved | lengths).values()) <= self.cells
        if fits:
            self.reserved |= lengths
        return fits

    def evaluate(self, feeds):
        self.widths.append(sum(len(feed.text) + len(feed.nodes) for feed in feeds))
        assert 0 < self.widths[-1] <= self.batch_rows
        assert sum(len(feed.nodes) for feed in feeds) <= self.batch_nodes
        for slot, text, nodes in feeds:
            self.tokens[slot] += [*text, *(node.token for node in nodes if not node.parent)]
            self.guesses[slot] += (node for node in nodes if node.parent)
            assert self.length(slot) <= self.reserved[slot] and self.guess_room(slot) >= 0
            assert self.takes_trees or all(
                node.parent is before for before, node in pairwise(self.guesses[slot])
            )
        assert self.guess_budget() >= 0 or not any(self.guesses.values())
        return [
            np.array([self.logits([*self.tokens[feed.slot], *node.path]) for node in feed.nodes])
            for feed in feeds
        ]

    def commit(self, slot, accepted):
        on_first_path = [
            node.token for depth, node in enumerate(self.guesses[slot], 1) if node.depth == depth
        ]
        self.tokens[slot] += accepted[: common_length(on_first_path, accepted)]
        self.guesses[slot] = []

    def release(self, slot):
        del self.reserved[slot], self.guesses[slot]


class Liar(Drafter):
    """Sure of random tokens."""

    source = "liar"

    def __init__(self, sequence):
        self.random = np.random.default_rng(sequence.rule.seed)

    def propose(self, node):
        return dict.fromkeys(self.random.choice(VOCABULARY, self.random.integers(4)).tolist(), 0.9)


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


def sequence(sampling, seed=0, tokens=40, stop=-1, prompt=(1, 2, 3), **rule_options):
    rule = TokenRule(sampling, seed, 0, len(prompt), **rule_options)
    return Sequence(list(prompt), rule, lambda token: token == stop, len(prompt) + tokens)


def run(target, sequences, free=None, draft=None, curve=FLAT, rebuild=0.0):
    """Each sequence's rounds. `free` lists kinds of drafter; with None there is no speculation."""

    def make_drafters(sequence):
        return [kind(sequence) for kind in free]

    policy = Policy(target, Costs(curve, rebuild=rebuild), None if free is None else make_drafters, draft)
    engine = Engine(target, policy)
    rounds = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        engine.add(sequence)
    while not all(sequence.finished for sequence in sequences):
        for sequence, round_ in engine.step().items():
            rounds[sequence].append(round_)
    assert not target.reserved
    return list(rounds.values())


def picked(rounds):
    return [pick.token for round_ in rounds for pick in round_.picks]
