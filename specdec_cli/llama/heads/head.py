"""Draft heads: a few layers that guess from the target's hidden states."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...base.errors import SpecdecError
from ...engine.prefill import prefill
from ...engine.protocols import MAX_WIDTH, Feed, Logits
from ...engine.tree import Node
from ..binding.context import Context, Hidden, Row, Shape
from ..binding.library import api
from ..binding.model import Model
from ..cache.model_cache import ModelCache, Sizing
from ..cache.rollback import CHAIN, TREE, Rollback
from .layered import LayeredContext


def new_head(model: Model, target: Model, rollback: Rollback, sizing: Sizing) -> Head:
    """`rollback` is the target's."""
    kind = {"eagle3": EagleHead, "dflash": BlockHead}.get(
        model.metadata("general.architecture"), MultiTokenHead
    )
    return kind(model, target, TREE if rollback.takes_trees and kind is not BlockHead else CHAIN, sizing)


class Head(ModelCache):
    stepwise = True
    recurrent = False  # a hybrid's head is plain attention
    lag = 1  # a token goes with the target's state this many positions before it

    def __init__(self, model: Model, target: Model, rollback: Rollback, sizing: Sizing) -> None:
        super().__init__(model, rollback, sizing)
        self.target_states: list[dict[int, Hidden]] = [
            {} for _ in range(self.slots)
        ]  # by position, until used
        self._target, self._width = target, target.hidden_size * max(len(model.target_layers), 1)
        self._lender: Context | None = None

    def mirror(self, slot: int, source: int, tokens: list[int], cached: int) -> None:
        """Start a slot as the target has, which found `cached` of these tokens."""
        if slot != source:
            self.target_states[slot].clear()
        self._start(slot, source, tokens)
        self._forget_states(slot, self.length(slot) - self.lag, cached)

    def follow(self, slot: int, tokens: list[int]) -> None:
        """Use up the target's states for these tokens, whether or not a drafter is asking."""
        reserved = self._slots[slot].reserved
        if self.length(slot) < len(tokens) and self.reserve(
            {slot: max(reserved, len(tokens))}, len(tokens) // 2
        ):
            prefill(self, slot, tokens)
            self._slots[slot].reserved = reserved
        self._forget_states(slot, len(tokens) - 1)

    def commit(self, slot: int, accepted: list[int]) -> None:
        super().commit(slot, [])  # even a right guess had the head's own state, where text needs the target's

    def close(self) -> None:
        super().close()
        if self._lender:
            self._lender.close()
        self._lender = None

    def _new_context(self, shape: Shape) -> Context:
        """The lender is a least context of the target's, as its real one is replaced whenever it grows."""
        self._lender = self._lender or Context(self._target, Shape(cells=1, outputs=1))
        context = Context(self.model, shape, lender=self._lender)
        context.keep_hidden_states(of_all_rows=False)
        return context

    def _text_inputs(self, rows: list[Row], feeds: Sequence[Feed]) -> tuple[list[Row], Hidden]:
        """The rows that start these, and the target's state for each.

        A sequence begins where there is a state, as after a prompt cache. A later gap is filled with zeros.
        """
        kept, states, blank = [], [], np.zeros(self._width, np.float32)
        remaining = iter(rows)
        for feed in feeds:
            begun, known = self.context.first_position(feed.slot) >= 0, self.target_states[feed.slot]
            for _, row in zip(feed.text, remaining):
                if begun := begun or row.position - self.lag in known or self._begins_blank(row):
                    kept.append(row)
                    states.append(known.get(row.position - self.lag, blank))
        return kept, np.array(states)

    def _begins_blank(self, row: Row) -> bool:
        return False

    def _forget_states(self, slot: int, start: int, end: float = np.inf) -> None:
        """All but those of these positions."""
        self.target_states[slot] = {
            at: each for at, each in self.target_states[slot].items() if start <= at < end
        }


class StepHead(Head):
    """It guesses one token at a time, and each guess goes on from the head's own state after its parent."""

    def __init__(self, model: Model, target: Model, rollback: Rollback, sizing: Sizing) -> None:
        super().__init__(model, target, rollback, sizing)
        self._own_states: list[dict[Node | None, Hidden]] = [{} for _ in range(self.slots)]

    def _decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        """Text has a batch of its own, as llama.cpp mixes up the states when only some rows are outputs."""
        nodes = [(feed.slot, node) for feed in feeds for node in feed.nodes]
        text_rows, text_states = self._text_inputs(rows, feeds)
        node_rows, blank = rows[len(rows) - len(nodes) :], np.zeros(self._width, np.float32)
        roots = [
            self.target_states[slot].get(row.position - 1, blank)
            for row, (slot, node) in zip(node_rows, nodes)
            if not node.parent
        ]
        fused = self._fused(np.array([*text_states, *roots])) if text_rows or roots else text_states
        if text_rows:
            self.context.decode(text_rows, 0, fused[: len(text_rows)])
        for feed in feeds:
            self._forget_states(feed.slot, self.length(feed.slot) + len(feed.text) - 1)
        if not nodes:
            return np.empty((0, 0), np.float32)
        from_target = iter(fused[len(text_rows) :])
        inputs = [
            self._own_states[slot][node.parent] if node.parent else next(from_target) for slot, node in nodes
        ]
        logits, states = self._guess(node_rows, np.array(inputs), [node.depth for _, node in nodes])
        for (slot, node), state in zip(nodes, states):
            self._own_states[slot] = (self._own_states[slot] if node.parent else {}) | {node: state}
        return logits

    def _fused(self, states: Hidden) -> Hidden:
        return states

    def _guess(self, rows: list[Row], states: Hidden, depths: list[int]) -> tuple[Logits, Hidden]:
        return self.context.decode(rows, len(rows), states), self.context.hidden_states(len(rows))


class EagleHead(StepHead):
    """EAGLE-3. Its encoder fuses the inputs of three of the target's layers into one state."""

    def _fused(self, states: Hidden) -> Hidden:
        return self.context.encode(states)


class MultiTokenHead(StepHead):
    """A model's NextN layers. Of several, each guesses at its own depth, and the last at all below."""

    def _new_context(self, shape: Shape) -> Context:
        return LayeredContext(self.model, replace(shape, head=True))

    def _begins_blank(self, row: Row) -> bool:
        return not row.position  # as in training

    def _guess(self, rows: list[Row], states: Hidden, depths: list[int]) -> tuple[Logits, Hidden]:
        assert isinstance(self.context, LayeredContext)
        return self.context.guess(rows, states, depths)


class BlockHead(Head):
    """DFlash. The target's states go straight into its cache, and one pass fills in a block of masks."""

    lag = 0

    def __init__(self, model: Model, target: Model, rollback: Rollback, sizing: Sizing) -> None:
        self.block = min(int(model.metadata("dflash.block_size") or 16), MAX_WIDTH)  # the root included
        super().__init__(model, target, rollback, replace(sizing, limit=sizing.limit + self.block))
        self._mask = api.llama_vocab_mask(model.tokenizer.handle)
        if self._mask < 0 or self.block < 2:
            raise SpecdecError("its file names no mask token or block")

    def reserve(self, lengths: Mapping[int, int], spare: int) -> bool:
        return super().reserve({slot: length + self.block for slot, length in lengths.items()}, spare)

    def evaluate(self, feeds: Sequence[Feed]) -> list[Logits]:
        """For a root, a row for each of the positions after it. Nothing of the block stays cached."""
        if texts := [feed._replace(nodes=()) for feed in feeds if feed.text]:
            super().evaluate(texts)
        rows = [
            Row(self._mask if offset else node.token, self.length(feed.slot) + offset, [feed.slot])
            for feed in feeds
            for node in feed.nodes
            for offset in range(self.block)
        ]
        if not rows:
            return [np.empty((0, 0), np.float32) for _ in feeds]
        with contextlib.ExitStack() as stack:
            for feed in feeds:
                stack.callback(self.context.truncate, feed.slot, self.length(feed.slot))
            return [block[1:] for block in np.split(self.context.decode(rows, len(rows)), len(feeds))]

    def _new_context(self, shape: Shape) -> Context:
        context = super()._new_context(replace(shape, compact=False))
        api.llama_set_causal_attn(context.handle, self.model.metadata("dflash.attention.causal") == "true")
        return context

    def _decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        text_rows, states = self._text_inputs(rows, feeds)
        if text_rows:
            self.context.inject(text_rows, states)
        for feed in feeds:
            self._forget_states(feed.slot, self.length(feed.slot) + len(feed.text))
        return np.empty((0, 0), np.float32)
