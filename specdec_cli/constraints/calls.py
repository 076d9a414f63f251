"""Leaving an answer free until a call begins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..engine.constraint import Matcher
from ..engine.protocols import Logits, Mask
from .marker import Marker
from .thought import Anything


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
