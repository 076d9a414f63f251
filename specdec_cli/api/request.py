"""What is asked of a model. The commands and the Python API all build this, and it is checked only here."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from ..base.errors import SpecdecError
from ..base.limits import check_numbers
from ..base.wording import Option
from ..engine.sampling import Sampling
from ..models.modelfile import Modelfile
from ..text.messages import Message, checked_messages, text_of
from ..text.tools import AUTO, NONE, Tool, checked_choice, checked_tools

_GGUF_KEYS = {"repeat_penalty": "penalty_repeat"}  # where a GGUF's name differs from ours
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Request:
    """docs/python.md describes the fields. None stands for the default."""

    prompt: str | Sequence[Message] = ""
    system: str | None = None
    raw: bool = False
    think: bool | None = None
    chat_template: str | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    seed: int | None = None
    reply_number: int = 0
    schema: Any = None
    grammar: str | None = None
    tools: Sequence[Tool] = ()
    tool_choice: str | Tool = AUTO
    parallel_tool_calls: bool = True
    logprobs: int | None = None
    relaxed: float | None = None
    prompt_cache: str | os.PathLike[str] | None = None
    temp: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalty_last_n: int | None = None

    def __post_init__(self) -> None:
        check_numbers(self)
        for name in ("system", "chat_template", "grammar"):
            if not isinstance(value := getattr(self, name), str | None):
                raise SpecdecError(t"{Option(name)} must be text, not {type(value).__name__}")
        for name in ("raw", "think", "parallel_tool_calls"):
            if (value := getattr(self, name)) not in (None, True, False):
                raise SpecdecError(t"{Option(name)} must be True or False, not {value!r:.40}")
        if not isinstance(self.prompt_cache, str | os.PathLike | None):
            raise SpecdecError(t"{Option('prompt_cache')} must be a path, not {self.prompt_cache!r:.40}")
        vars(self)["stop"] = _checked_stops(self.stop)
        vars(self)["tools"] = tools = checked_tools(self.tools)
        vars(self)["tool_choice"] = checked_choice(self.tool_choice, tools)
        if self.raw and tools:
            raise SpecdecError("a raw prompt goes through no chat template, so it cannot offer tools")
        if not isinstance(self.prompt, str):
            vars(self)["prompt"] = checked_messages(self.prompt)
        if self.schema is not None and self.grammar is not None:
            raise SpecdecError("give a schema or a grammar, not both")
        if self.raw and (self.system or not isinstance(self.prompt, str)):
            raise SpecdecError("a raw prompt has no roles; write the system text into the prompt itself")
        if self.raw and self.chat_template is not None:
            raise SpecdecError("a raw prompt goes through no chat template; leave one of the two out")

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
        """llama.cpp's defaults, then those in a GGUF's metadata, then what was asked for."""
        sampling = Sampling()
        for name in vars(Sampling()):
            if (suggested := metadata.get(f"general.sampling.{_GGUF_KEYS.get(name, name)}")) is not None:
                with contextlib.suppress(SpecdecError, TypeError, ValueError):  # no number, or out of range
                    sampling = replace(sampling, **{name: float(f"{suggested:g}")})  # type: ignore[arg-type]
        asked = {name: getattr(self, name) for name in vars(sampling)}
        return replace(sampling, **{name: value for name, value in asked.items() if value is not None})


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


def _checked_stops(stop: object) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if stop is None:
        return ()
    if not all(isinstance(each, str) for each in stops):
        raise SpecdecError("stop must be text, or a list of texts")
    if not all(stops):
        raise SpecdecError("a stop string cannot be empty")
    return stops
