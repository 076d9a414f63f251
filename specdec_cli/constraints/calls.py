"""Holding tool calls to the model's format, and their arguments to each tool's schema."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..engine.constraint import Matcher
from ..engine.protocols import Logits, Mask
from ..llama.binding.tokenizer import Tokenizer
from ..text.calls import CALL_ID, ID_PATTERN, CallFormat
from ..text.messages import split_at
from .thought import Anything, begun_at_end, overrunning


def call_grammar(
    form: CallFormat, opening: str, rules: dict[str, str], several: bool, tokenizer: Tokenizer
) -> str:
    """In llguidance's Lark. `rules` has one for each tool's arguments."""

    def spelt(text: str) -> str:
        special = {
            each: f"<[{token}]>"
            for each, token in tokenizer.specials(text).items()
            if tokenizer.is_control(token)
        }
        special[CALL_ID] = f"/{ID_PATTERN}/"
        parts = split_at(text, special)
        return " ".join(special.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part)

    more = f"({spelt(form.between)} call)*" if several and form.between else ""
    calls = (f"{spelt(name + form.middle)} arguments_{index}" for index, name in enumerate(rules))
    lines = [f"start: {spelt(opening)} call {more} {spelt(form.closing)}", f"call: {' | '.join(calls)}"]
    return "\n".join([*lines, *(f"arguments_{index}: {rule}" for index, rule in enumerate(rules.values()))])


class Trigger:
    """The text that turns a free answer into calls, however the model spells it."""

    def __init__(self, form: CallFormat, then: Matcher, tokenizer: Tokenizer) -> None:
        self.text, self.anywhere, self.then, self.tokenizer = (
            form.trigger.encode(),
            form.is_tagged,
            then,
            tokenizer,
        )
        self._overruns: dict[bytes, list[int]] = {}

    def overruns(self, begun: bytes) -> list[int]:
        """Tokens that would run on past it, and so into a call that nothing has checked."""
        if begun not in self._overruns:
            self._overruns[begun] = overrunning(self.text, begun, self.tokenizer)
        return self._overruns[begun]


@dataclass
class UntilTrigger:
    trigger: Trigger
    begun: bytes = b""  # the part of the trigger that the text so far ends with
    complete = True

    def allows(self, tokens: Sequence[int]) -> Mask:
        return ~np.isin(tokens, self.trigger.overruns(self.begun))

    def restrict(self, logits: Logits, count: int) -> Logits:
        if overruns := self.trigger.overruns(self.begun):
            logits = logits.copy()
            logits[overruns] = -np.inf
        return logits

    def forced(self) -> None:
        return None

    def after(self, token: int) -> Matcher:
        trigger, tokenizer = self.trigger, self.trigger.tokenizer
        piece = tokenizer.pieces[token]
        if tokenizer.is_control(token) and piece not in trigger.text:  # the text stream drops it too
            return self
        text = self.begun + piece
        begun = begun_at_end(trigger.text, text) if trigger.anywhere else text.lstrip()
        if not trigger.text.startswith(begun):
            return Anything()
        return trigger.then if begun == trigger.text else UntilTrigger(trigger, begun)
