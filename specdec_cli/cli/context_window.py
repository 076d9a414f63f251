"""Which turns of a long conversation stay in the prompt.

The oldest turns leave in large steps, since the model must read everything anew after each step. The steps
depend only on the earlier messages, so a chat, a resumed chat and `run --session` all give the same prompt.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from ..api.request import Request
from ..base.errors import PromptTooLong
from ..base.json_text import to_json
from ..llama.binding.tokenizer import Tokenizer
from ..text.messages import SYSTEM_ROLES, Message, opening_words, text_of
from ..text.prompt import Prompt
from ..text.sections import tokens_of

_STEP_SHARE = 3 / 8  # of the context that the system message leaves
_MOST_ANSWER_ROOM = 4096  # tokens, unless the request asks for more
_QUESTION = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "a"}


class Fitted(NamedTuple):
    request: Request
    turns_left_out: int = 0
    last_left_out: str = ""  # how the newest of those turns begins

    @property
    def news(self) -> str:
        """A sentence that says what the model does not see."""
        turns = "turn" if self.turns_left_out == 1 else f"{self.turns_left_out:,} turns"
        return f"The context is full, so the first {turns} left the prompt, up to {self.last_left_out}."


class ContextWindow:
    """A turn is a message of the user's with all that follows it, so a tool's result stays with its call."""

    def __init__(self, encode: Callable[[Request], Prompt], tokenizer: Tokenizer, limit: int) -> None:
        self._encode = encode
        self._limit = limit
        self._tokens_in = cache(lambda text: len(tokens_of(tokenizer, text, control=False)))

    def fit(self, request: Request) -> Fitted:
        """Leave out old turns until the answer has room. The last turn stays, even if it is too long."""
        messages = request.messages
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if len(questions) < 2:
            return Fitted(request)
        starts = [0, *questions[1:]]  # The first turn includes a greeting that came before it.

        def without(turns: int) -> Request:
            start = starts[turns]
            return _with_messages(request, [*_system_among(messages[:start]), *messages[start:]])

        def fits(turns: int) -> bool:
            return self._length(without(turns)) + self._answer_room(request) <= self._limit

        steps = self._steps(request, [messages[start:end] for start, end in pairwise(starts)])
        turns = steps.pop()
        if fits(turns):
            while steps and fits(steps[-1]):
                turns = steps.pop()
        else:  # Even the newest turns are too long, so as many of them stay as can.
            turns = bisect.bisect_left(range(len(starts) - 1), True, lo=turns + 1, key=fits)
        if turns == 0:
            return Fitted(request)
        return Fitted(without(turns), turns, opening_words(text_of(messages[questions[turns - 1]])))

    def _steps(self, request: Request, earlier_turns: list[list[Message]]) -> list[int]:
        """Return the numbers of turns that may leave together, from 0 up. None includes the newest."""
        system = _system_among(earlier_turns[0])
        plain = replace(request, continue_last=False)
        least = self._length(_with_messages(plain, [*system, _QUESTION]))
        turn_markup = self._length(_with_messages(plain, [*system, _QUESTION, _ANSWER, _QUESTION])) - least
        steps = [0]
        tokens = 0
        for count, turn in enumerate(earlier_turns[:-1], 1):
            tokens += turn_markup + sum(map(self._tokens_of, turn))
            if tokens >= _STEP_SHARE * (self._limit - least):
                steps.append(count)
                tokens = 0
        return steps

    def _tokens_of(self, message: Message) -> int:
        if message["role"] in SYSTEM_ROLES:  # It never leaves.
            return 0
        text = text_of(message)
        if "tool_calls" in message:
            text += to_json(message["tool_calls"])
        return self._tokens_in(text.encode(errors="replace").decode())

    def _length(self, request: Request) -> int:
        try:
            return len(self._encode(request).tokens)
        except PromptTooLong:
            return self._limit

    def _answer_room(self, request: Request) -> int:
        if request.max_tokens:
            return min(request.max_tokens, self._limit // 2)
        return max(min(self._limit // 4, _MOST_ANSWER_ROOM), 1)


def _system_among(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message["role"] in SYSTEM_ROLES]


def _with_messages(request: Request, messages: list[Message]) -> Request:
    # A system text is among the messages by now. An empty one must still hold off a Modelfile's.
    return replace(request, prompt=messages, system=None if request.system else request.system)
