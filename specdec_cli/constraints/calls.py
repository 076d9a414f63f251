"""Holding tool calls to the model's format, and their arguments to each tool's schema."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..engine.constraint import Matcher
from ..engine.protocols import Logits, Mask
from ..llama.binding.tokenizer import Tokenizer
from ..text.calls import ID_PATTERN, CallFormat
from ..text.messages import split_at
from ..text.probes import CALL_ID
from .marker import Marker
from .thought import Anything


def call_grammar(
    call_format: CallFormat, opening: str, rules: dict[str, str], several: bool, tokenizer: Tokenizer
) -> str:
    """Return a grammar of calls in llguidance's Lark. `rules` has each tool's rule for its arguments."""
    start = [_in_lark(opening, tokenizer), "call"]
    if several and call_format.between:
        start.append(f"({_in_lark(call_format.between, tokenizer)} call)*")
    start.append(_in_lark(call_format.closing, tokenizer))
    calls = []
    argument_rules = []
    for index, (name, rule) in enumerate(rules.items()):
        calls.append(f"{_in_lark(name + call_format.middle, tokenizer)} arguments_{index}")
        argument_rules.append(f"arguments_{index}: {rule}")
    return "\n".join([f"start: {' '.join(start)}", f"call: {' | '.join(calls)}", *argument_rules])


def _in_lark(text: str, tokenizer: Tokenizer) -> str:
    """Return Lark that matches this text, with control tokens by their ids and any id for `CALL_ID`."""
    symbols = {CALL_ID: f"/{ID_PATTERN}/"}
    for spelling, token in tokenizer.specials(text).items():
        if tokenizer.is_control(token):
            symbols[spelling] = f"<[{token}]>"
    parts = [part for part in split_at(text, symbols) if part]
    return " ".join(symbols.get(part) or json.dumps(part, ensure_ascii=False) for part in parts)


@dataclass
class UntilTrigger:
    """Leaves the answer free until the model writes the trigger, the text with which a call begins."""

    trigger: Marker
    anywhere: bool  # If not, the trigger counts only at the start of the answer.
    then: Matcher
    begun: bytes = b""  # the part of the trigger that the text so far ends with
    complete = True

    def allows(self, tokens: Sequence[int]) -> Mask:
        return ~np.isin(tokens, self.trigger.overruns(self.begun))

    def restrict(self, logits: Logits, count: int) -> Logits:
        overruns = self.trigger.overruns(self.begun)
        if overruns:
            logits = logits.copy()
            logits[overruns] = -np.inf
        return logits

    def forced(self) -> None:
        return None

    def after(self, token: int) -> Matcher:
        trigger = self.trigger
        piece = trigger.tokenizer.pieces[token]
        if trigger.tokenizer.is_control(token) and piece not in trigger.text:
            return self  # The text stream drops this token too.
        text = self.begun + piece
        begun = trigger.begun_at_end(text) if self.anywhere else text.lstrip()
        if begun == trigger.text:
            return self.then
        if trigger.text.startswith(begun):
            return UntilTrigger(trigger, self.anywhere, self.then, begun)
        return Anything()
