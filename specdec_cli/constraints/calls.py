"""Leaving an answer free until a call begins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..engine.constraint import Matcher
from ..engine.protocols import Logits, Mask
from .marker import Marker
from .thought import Anything


@dataclass
class UntilTrigger:
    """Leaves the answer free until the model writes a trigger, a text with which a call begins."""

    triggers: Mapping[Marker, Matcher]  # each with the matcher that follows it
    anywhere: bool  # If not, a trigger counts only at the start of the answer.
    begun: Mapping[Marker, bytes] = field(default_factory=dict)  # the part of each that the text ends with
    complete = True

    def allows(self, tokens: Sequence[int]) -> Mask:
        return ~np.isin(tokens, self._overruns())

    def restrict(self, logits: Logits, count: int) -> Logits:
        overruns = self._overruns()
        if overruns:
            logits = logits.copy()
            logits[overruns] = -np.inf
        return logits

    def forced(self) -> None:
        return None

    def after(self, token: int) -> Matcher:
        tokenizer = next(iter(self.triggers)).tokenizer
        piece = tokenizer.pieces[token]
        if tokenizer.is_control(token) and not any(piece in trigger.text for trigger in self.triggers):
            return self  # The text stream drops this token too.
        begun = {}
        for trigger, then in self.triggers.items():
            text = self.begun.get(trigger, b"") + piece
            begun[trigger] = trigger.begun_at_end(text) if self.anywhere else text.lstrip()
            if begun[trigger] == trigger.text:
                return then
        if any(trigger.text.startswith(start) for trigger, start in begun.items()):
            return UntilTrigger(self.triggers, self.anywhere, begun)
        return Anything()

    def _overruns(self) -> list[int]:
        return [
            token for trigger in self.triggers for token in trigger.overruns(self.begun.get(trigger, b""))
        ]
