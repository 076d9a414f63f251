"""What is asked of a model. The commands and the Python API all build this, and it is checked only here."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..base.errors import SpecdecError
from ..base.limits import check_numbers
from ..engine.sampling import Sampling
from ..text.messages import Message, checked_messages
from ..text.tools import AUTO, NONE, Tool, checked_choice, checked_tools

_GGUF_KEYS = {"repeat_penalty": "penalty_repeat"}  # where a GGUF's name differs from ours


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
                raise SpecdecError(f"{name} must be text, not {type(value).__name__}")
        for name in ("raw", "think", "parallel_tool_calls"):
            if (value := getattr(self, name)) not in (None, True, False):
                raise SpecdecError(f"{name} must be True or False, not {value!r:.40}")
        if not isinstance(self.prompt_cache, str | os.PathLike | None):
            raise SpecdecError(f"prompt_cache must be a path, not {self.prompt_cache!r:.40}")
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

    def sampling(self, metadata: Mapping[str, Any]) -> Sampling:
        """llama.cpp's defaults, then those in a GGUF's metadata, then what was asked for."""
        sampling = Sampling()
        for name in vars(Sampling()):
            if (suggested := metadata.get(f"general.sampling.{_GGUF_KEYS.get(name, name)}")) is not None:
                with contextlib.suppress(SpecdecError, TypeError, ValueError):  # no number, or out of range
                    sampling = replace(sampling, **{name: float(f"{suggested:g}")})  # type: ignore[arg-type]
        asked = {name: getattr(self, name) for name in vars(sampling)}
        return replace(sampling, **{name: value for name, value in asked.items() if value is not None})


def _checked_stops(stop: object) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if stop is None:
        return ()
    if not all(isinstance(each, str) for each in stops):
        raise SpecdecError("stop must be text, or a list of texts")
    if not all(stops):
        raise SpecdecError("a stop string cannot be empty")
    return stops
