"""The cache's verbs in any order, through real llama.cpp, against a simple model of what they promise.

The model is a list of tokens for each open slot. Every row of logits must equal, to the bit, that of a fresh
cache which was given the same tokens as one text.
"""

import contextlib
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from specdec_cli.engine.prefill import logits_of, prefill
from specdec_cli.engine.protocols import Feed
from specdec_cli.engine.tree import Node, depth_first
from specdec_cli.kernels.compiler import host_instruction_set
from specdec_cli.llama.binding.context import Context
from specdec_cli.llama.binding.model import Model, Placement
from specdec_cli.llama.cache.rollback import CHAIN, CHECKPOINT, NO_ROLLBACK, REPLAY, SNAPSHOTS, TREE
from specdec_cli.llama.cache.sizing import Sizing
from specdec_cli.llama.caches import new_cache

LIMIT = 2048
randoms = st.integers(0, 2**32).map(np.random.default_rng)


class Interrupted(Exception):
    pass


class Machine(RuleBasedStateMachine):
    def __init__(self, tested, expected, keeps_branches):
        super().__init__()
        self.cache, self.expected, self.keeps_branches = tested, expected, keeps_branches
        self.texts, self.past = {}, [[1]]

    def teardown(self):
        self.cache.close()

    @precondition(lambda self: len(self.texts) < self.cache.slots)
    @rule(random=randoms, new=st.sampled_from([1, 2, 20, 130, 300]))
    def open_with_part_of_an_earlier_text(self, random, new):
        earlier = [*self.past, *self.texts.values()]
        text = earlier[random.integers(len(earlier))][:600]
        text = text[: len(text) - random.choice([0, 1, 5, 40, 9999])] + random.integers(0, 250, new).tolist()
        promised, slot = self.cache.reusable(text), self.cache.open(text)
        assert slot not in self.texts and self.cache.length(slot) <= len(text) - 1
        if self.cache.rollback is SNAPSHOTS:  # A snapshot may keep more than was promised.
            assert self.cache.length(slot) >= promised
        elif self.cache.rollback is not REPLAY:
            assert self.cache.length(slot) == promised
        self.texts[slot] = text

    @precondition(lambda self: self.texts)
    @rule(random=randoms)
    def release(self, random):
        slot = int(random.choice(list(self.texts)))
        self.cache.release(slot)
        self.past.append(self.texts.pop(slot))

    @precondition(lambda self: self.texts)
    @rule(random=randoms, batches=st.integers(1, 3), rounds=st.integers(1, 4))
    def evaluate_trees_and_commit_a_path(self, random, batches, rounds):
        for _ in range(rounds):
            trees = self.evaluate_trees(random, 1 if self.cache.rollback is SNAPSHOTS else batches)
            for slot, nodes in trees.items():
                text, path = self.texts[slot], list(nodes[random.integers(len(nodes))].path)
                self.cache.commit(slot, path)
                text += [*path, int(random.integers(250))]
                assert self.cache.length(slot) == len(text) - 1 or not self.keeps_branches

    @precondition(lambda self: self.texts)
    @rule(random=randoms, survived=st.integers(0, 2), reached_llama_cpp=st.booleans())
    def be_interrupted(self, random, survived, reached_llama_cpp):
        decode, calls = Context.decode, iter(range(survived))

        def failing(context, *arguments):
            spared = context is not self.cache.context or next(calls, None) is not None
            logits = decode(context, *arguments) if spared or reached_llama_cpp else None
            if not spared:
                raise Interrupted
            return logits

        with mock.patch.object(Context, "decode", failing), contextlib.suppress(Interrupted):
            self.evaluate_trees(random, 1 if self.cache.rollback is SNAPSHOTS else 3)
        for slot in self.texts:
            self.cache.release(slot)
        self.past += self.texts.values()
        self.texts = {}

    def evaluate_trees(self, random, batches):
        tested, trees = self.cache, {slot: [] for slot in self.texts}
        assert tested.reserve({slot: len(text) for slot, text in self.texts.items()}, 0)
        for slot, text in self.texts.items():
            if len(text) - tested.length(slot) > min(30, tested.chunk(slot, text)):
                prefill(tested, slot, text[:-1])
        for _ in range(batches):
            feeds, budget = [], min(tested.guess_budget(), tested.batch_nodes - len(trees))
            for slot, nodes in trees.items():
                text, known = self.texts[slot], len(nodes)
                nodes += [Node(text[-1])] * (not nodes)
                for _ in range(random.integers(min(budget, tested.guess_room(slot), 9) + 1)):
                    parent = nodes[random.integers(len(nodes))] if tested.takes_trees else nodes[-1]
                    nodes.append(parent.child(len(nodes) * 7))
                    budget -= 1
                if nodes[known:]:
                    feeds.append(Feed(slot, text[tested.length(slot) : -1], depth_first(nodes[known:])))
            outputs = [each.copy() for each in tested.evaluate(feeds)] if feeds else []
            for feed, logits in zip(feeds, outputs):
                index = random.integers(len(feed.nodes))
                assert np.array_equal(
                    logits[index], self.expected((*self.texts[feed.slot], *feed.nodes[index].path))
                )
        return trees

    @invariant()
    def slots_hold_a_prefix_of_their_text_and_queries_change_nothing(self):
        for slot, text in self.texts.items():
            length = self.cache.length(slot)
            self.cache.reusable([0, 0]), self.cache.chunk(slot, text), self.cache.has_room_for(1)
            assert self.cache._slots[slot].tokens == text[:length] and length < len(text)


@pytest.mark.parametrize(
    ("kind", "rollback", "slots", "affordable"),
    [
        ("llama", TREE, 3, 10**6),
        ("llama", TREE, 1, 0),
        ("llama", CHAIN, 3, 10**6),
        ("gemma2", TREE, 3, 10**6),
        ("qwen35", SNAPSHOTS, 1, 10**6),
        ("qwen35", SNAPSHOTS, 3, 10**6),
        ("mamba", CHECKPOINT, 3, 10**6),
        ("qwen35", REPLAY, 1, 10**6),
        ("qwen35", REPLAY, 3, 10**6),
        ("lfm2", REPLAY, 3, 10**6),
        ("lfm2", CHECKPOINT, 1, 10**6),
        ("mamba", CHECKPOINT, 1, 0),
        ("mamba", NO_ROLLBACK, 1, 10**6),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_any_order_of_verbs_gives_the_logits_of_a_fresh_cache(tiny, kind, rollback, slots, affordable):
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(
            contextlib.closing(Model([Path(tiny(kind))], Placement(1, kernels=host_instruction_set().name)))
        )
        reference = stack.enter_context(
            contextlib.closing(new_cache(model, REPLAY if rollback is REPLAY else NO_ROLLBACK, Sizing(LIMIT)))
        )

        @cache
        def expected(tokens):
            reference.forget()
            return logits_of(reference, list(tokens), [Node(tokens[-1])])[0]

        def machine():
            tested = new_cache(
                model, rollback, Sizing(LIMIT, affordable, slots=slots), cell_invariant=slots > 1
            )
            return Machine(tested, expected, keeps_branches=slots > 1 and kind == "llama")

        run_state_machine_as_test(machine, settings=settings(max_examples=12, stateful_step_count=25))
