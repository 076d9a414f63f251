"""What is asked of a model. The commands and the Python API all build this, and it is checked only here."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from ..base.errors import SpecdecError
from ..base.limits import LARGEST_COUNT, LARGEST_SEED
from ..base.options import declarations, option
from ..base.values import SWITCH, TEXT, OfType, Range
from ..constraints.tidying import tidy
from ..engine.generation import GenerationOptions
from ..engine.sampling import Sampling
from ..models.modelfile import Modelfile
from ..text.messages import Message, checked_messages, text_of
from ..text.tools import AUTO, NONE, Tool, checked_choice, checked_tools
from ..text.variables import NO_EFFORT, TemplateVariables

_SYSTEM_ROLES = ("system", "developer")
_BIASES = Range(float, -1e9, 1e9)


class _Stops:
    kind = tuple

    def check(self, name: str, value: Any) -> tuple[str, ...]:
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        stops = tuple(value) if is_several else (value,)
        if not all(isinstance(stop, str) for stop in stops):
            raise SpecdecError("stop must be text, or a list of texts")
        if "" in stops:
            raise SpecdecError("a stop string cannot be empty")
        return stops


class _Effort:
    kind = str

    def check(self, name: str, value: Any) -> str:
        """It goes into the template as it is, so it must not be able to spell a special token."""
        if not (isinstance(value, str) and re.fullmatch(r"[\w.-]{1,32}", value, re.ASCII)):
            raise SpecdecError(f'{name} must be one word, such as "none", "low", "medium" or "high"')
        return value


class _CheckedBias(dict[int | str, float]):
    """A copy of a request takes this over without checking it again."""


class _Bias:
    kind = dict

    def check(self, name: str, value: Any) -> _CheckedBias:
        if isinstance(value, _CheckedBias):
            return value
        if not isinstance(value, Mapping) or not all(type(key) in (int, str) for key in value):
            raise SpecdecError(f"{name} must map token ids or texts to numbers")
        checked = _CheckedBias()
        for key, amount in value.items():
            checked[key] = amount if amount == -math.inf else _BIASES.check(name, amount) or 0.0
        return checked


class _CheckedTools(tuple[Tool, ...]):
    """A copy of a request takes these over without checking them again."""


@dataclass(frozen=True, kw_only=True)
class Request(GenerationOptions):
    """A prompt with its options, which docs/python.md describes. None stands for the default."""

    prompt: str | Sequence[Message] = field(default="", kw_only=False)
    system: str | None = option(TEXT)
    raw: bool = option(SWITCH, default=False)
    think: bool | None = option(SWITCH)
    reasoning_effort: str | None = option(_Effort())
    thinking_budget: int | None = option(Range(int, 0, LARGEST_COUNT))
    chat_template: str | None = option(TEXT)
    template_variables: Mapping[str, Any] | None = option(TemplateVariables())
    continue_last: bool = option(SWITCH, default=False)
    logit_bias: Mapping[int | str, float] | None = option(_Bias())
    stop: Sequence[str] = option(_Stops(), default=())
    reply_number: int = option(Range(int, 0, LARGEST_SEED), default=0)
    schema: Any = None  # It is checked when it is compiled.
    grammar: str | None = option(TEXT)
    tools: Sequence[Tool] = ()
    tool_choice: str | Tool = AUTO
    parallel_tool_calls: bool = option(SWITCH, default=True)
    logprobs: int | None = option(Range(int, 0, 20))
    prediction: str | None = option(TEXT)
    user: str | None = option(TEXT)
    prompt_cache: str | os.PathLike[str] | None = option(OfType(str | os.PathLike, "a path"))

    @classmethod
    def checked(cls, **given: Any) -> dict[str, Any]:
        kept = super().checked(**given)
        if not isinstance(kept.get("prompt", ""), str):
            kept["prompt"] = checked_messages(kept["prompt"])
        if not isinstance(kept.get("tools"), _CheckedTools):
            kept["tools"] = _CheckedTools(checked_tools(kept.get("tools", ())))
            for tool in kept["tools"]:
                tidy(tool["function"]["parameters"])
        kept["tool_choice"] = checked_choice(kept.get("tool_choice", AUTO), kept["tools"])
        return kept

    def __post_init__(self) -> None:
        if self.raw and self.tools:
            raise SpecdecError("a raw prompt goes through no chat template, so it cannot offer tools")
        if self.schema is not None and self.grammar is not None:
            raise SpecdecError("give a schema or a grammar, not both")
        if self.raw and (self.system or not isinstance(self.prompt, str)):
            raise SpecdecError("a raw prompt has no roles; write the system text into the prompt itself")
        if self.raw and self.chat_template is not None:
            raise SpecdecError("a raw prompt goes through no chat template; leave one of the two out")
        if self.raw and (self.template_variables or self.reasoning_effort):
            raise SpecdecError(
                "a raw prompt goes through no chat template, so it takes no variables or effort"
            )
        if self.reasoning_effort and self.think not in (None, self.reasoning_effort != NO_EFFORT):
            raise SpecdecError("reasoning_effort and the switch for thinking disagree; give one of them")
        if self.continue_last:
            self._check_continuable()

    def _check_continuable(self) -> None:
        last = self.messages[-1] if self.prompt else {}
        if last.get("role") != "assistant":
            raise SpecdecError("only a last message of the assistant's can be continued")
        if "tool_calls" in last:
            raise SpecdecError("the last message has tool calls", "add their results")
        if self.constrained and text_of(last):
            raise SpecdecError(
                "an answer cannot be continued under a schema, a grammar or a tool call that is required",
                "leave out the last message",
            )

    @property
    def wants_thought(self) -> bool | None:
        """Whether the model is to think, or None if the request leaves that open."""
        return self.reasoning_effort != NO_EFFORT if self.reasoning_effort else self.think

    @property
    def messages(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        turns = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        return [*system, *turns]

    @property
    def offered_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice == NONE else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (AUTO, NONE)

    @property
    def has_language(self) -> bool:
        return self.schema is not None or self.grammar is not None

    @property
    def constrained(self) -> bool:
        """Whether all of the answer has a fixed form."""
        return self.has_language or self.must_call

    def with_options_of(self, modelfile: Modelfile) -> Request:
        """Options that were left open are taken from the Modelfile. Stop strings replace its whole list."""
        defaults = {
            name: value for name, value in modelfile.request_options.items() if getattr(self, name) is None
        }
        if modelfile.stops and not self.stop:
            defaults["stop"] = modelfile.stops
        return replace(self, **defaults) if defaults else self

    def with_messages_of(self, modelfile: Modelfile) -> Request:
        """The system message comes first, then the Modelfile's messages, and then the conversation.

        The Modelfile's SYSTEM gives way to any that the request starts with, even to an empty one.
        """
        if self.raw or not (modelfile.system or modelfile.messages):
            return self
        messages = self.messages
        system = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
        turns = messages[len(system) :]
        if modelfile.system and not system and self.system is None:
            system = [{"role": "system", "content": modelfile.system}]
        opening = _joined_by_role([*system, *modelfile.messages, *turns[:1]])
        return replace(self, system=None, prompt=[*opening, *turns[1:]])

    def sampling(self, metadata: Mapping[str, Any]) -> Sampling:
        """An option that was left open is as the GGUF's metadata suggests, or else llama.cpp's default."""
        values = {}
        for name, declared in declarations(Sampling).items():
            asked = getattr(self, name)
            suggested = metadata.get(f"general.sampling.{declared.gguf or name}")
            if asked is not None:
                values[name] = asked
            elif suggested is not None:
                with contextlib.suppress(SpecdecError, TypeError, ValueError):  # no number, or out of range
                    # The file has 32-bit floats, in which 0.95 has become 0.949999988.
                    values[name] = declared.takes.check(name, float(f"{suggested:g}"))
        return Sampling(**values)


def _joined_by_role(messages: Sequence[Message]) -> list[Message]:
    """Ollama makes one turn of neighbouring messages that have the same role."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] != "tool":
            earlier = joined.pop()
            joined.append({**earlier, **message, "content": f"{text_of(earlier)}\n\n{text_of(message)}"})
        else:
            joined.append(message)
    return joined
