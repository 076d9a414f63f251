"""A chat template, given the variables and the form of messages that llama-server would give it.

What a template can do is learnt by rendering probes: short conversations of made-up words.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from ..base.errors import SpecdecError
from . import probes
from .calls.format import ID_PATTERN, CallFormat
from .delivery import delivered
from .messages import THOUGHT_KEYS, Message, parts_of, text_of
from .probes import ASSISTANT_MESSAGE, OTHER, QUESTION, THOUGHT, USER_MESSAGE
from .repairs import Conversation
from .sandbox import SandboxedTemplate, TemplateError
from .tools import Tool
from .variables import NO_EFFORT, effort_variables, nearest_efforts

_TOOL_VARIABLES = ("tools", "xml_tools")  # SmolLM3's first template reads the second.
_REASONING = "reasoning_content"
# llama-server keeps past thoughts by default, and templates have these names for that.
_KEEP_THOUGHTS = {
    "preserve_reasoning": True,
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
    "drop_thinking": False,
}


class ChatTemplate:
    def __init__(self, source: str, bos: str, eos: str, effort: str | None = None) -> None:
        """`effort` says how hard the model is to think. It can change the markers of a thought."""
        self.source = source
        self._bos = bos
        self._eos = eos
        self._template = SandboxedTemplate(source)
        self._effort: dict[str, Any] = {}
        if effort:
            self._effort = self._accepted_effort(effort)

    def render(
        self,
        messages: Sequence[Message],
        think: bool,
        tools: Sequence[Tool] = (),
        calls: CallFormat | None = None,
        thought_length: Callable[[str], int] = lambda answer: 0,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt for the assistant's next turn. `calls` is needed for tools and for past calls.

        `thought_length` says how much of a past answer's start is a thought, which the template may drop.
        """
        messages = [
            {**message, "role": "system"} if message["role"] == "developer" else message
            for message in messages
        ]
        self._check_roles(messages)

        def render(conversation: Conversation) -> str:
            turns = conversation.messages
            if calls:
                turns = [_with_calls(turn, calls) for turn in turns]
                if conversation.tools and not self._tool_variable_name:
                    turns = _with_offer(turns, conversation.tools, calls)
            turns = [self._adapted(turn) for turn in turns]
            return self._render(
                turns, think, True, {**(variables or {}), **self._tool_variables(conversation.tools)}
            )

        prompt = delivered(Conversation(messages, tools, thought_length), render)
        if messages[-1]["role"] == "tool":
            return self._with_new_turn(prompt)
        return prompt

    def _with_new_turn(self, prompt: str) -> str:
        """After a text, calls and their results, Gemma 4's template ends the turn and begins no other."""
        end_of_turn = self._after_question([USER_MESSAGE], generation_prompt=False)
        if not (end_of_turn.strip() and prompt.endswith(end_of_turn)):
            return prompt
        start = self.sample_start()
        return prompt + start.removeprefix(end_of_turn) if start.startswith(end_of_turn) else prompt

    def _accepted_effort(self, effort: str) -> dict[str, Any]:
        """Return the variables for this effort, or for the nearest one that the template takes."""
        for level in nearest_efforts(effort):
            if self._probe([USER_MESSAGE], **effort_variables(level)):
                return effort_variables(level)
        return {} if effort == NO_EFFORT else effort_variables(effort)

    def _check_roles(self, messages: Sequence[Message]) -> None:
        shown = {"system", "user", "assistant"}
        for number, message in enumerate(messages, 1):
            role = message["role"]
            if role not in shown and not self._shows_role(role):
                raise SpecdecError(
                    f"the chat template has no role {role!r:.40}, which message {number} has",
                    "use system, user or assistant",
                )
            shown.add(role)

    def sample_start(self, with_tool: bool = False) -> str:
        """Return what the template writes between a question and the new reply to it."""
        tools = self._tool_variables([probes.TOOL] if with_tool else [])
        return self._after_question([USER_MESSAGE], generation_prompt=True, **tools)

    def sample_reply(self, with_thought: bool = False) -> str:
        """Return what the template writes after a question when the reply to it is already there."""
        reply = {**ASSISTANT_MESSAGE, _REASONING: THOUGHT} if with_thought else ASSISTANT_MESSAGE
        return self._after_question([USER_MESSAGE, reply], generation_prompt=False)

    def sample_calls(self, arguments: Sequence[Mapping[str, Any]], text: str = "") -> str:
        """Return what the template writes after a question for a reply that has a call with each of these."""
        messages = [USER_MESSAGE, {**probes.message_with_calls(arguments), "content": text}]
        return self._after_question(messages, generation_prompt=False, **self._tool_variables([probes.TOOL]))

    def sample_offer(self) -> str:
        """Return a prompt that offers a tool, or an empty text if the template has no place for one."""
        tools = self._tool_variables([probes.TOOL])
        return self._probe([self._adapted(USER_MESSAGE)], **tools) if tools else ""

    def _tool_variables(self, tools: Sequence[Tool]) -> dict[str, Any]:
        """Return the variables that offer these tools to the template."""
        if tools and self._tool_variable_name:
            return {self._tool_variable_name: list(tools)}
        return {}

    @cached_property
    def _tool_variable_name(self) -> str | None:
        messages = [self._adapted(USER_MESSAGE)]
        for name in _TOOL_VARIABLES:
            if OTHER in self._probe(messages, generation_prompt=True, **{name: [probes.TOOL]}):
                return name
        return None

    def _adapted(self, message: Message) -> Message:
        """Return the message with its content, and any thought, in a form that the template takes."""
        is_text = isinstance(message["content"], str)
        as_text = self._takes_text if is_text else not self._takes_parts
        adapted = {**message, "content": text_of(message) if as_text else parts_of(message)}
        if message["role"] != "assistant":
            return adapted
        thought = message.get(_REASONING)
        if not thought:
            return {**adapted, _REASONING: ""} if self._needs_thoughts else adapted
        if self._takes_thoughts_as_parts:
            return {**message, "content": [{"type": "thinking", "thinking": thought}, *parts_of(message)]}
        return dict.fromkeys(THOUGHT_KEYS, thought) | adapted

    @cached_property
    def _takes_text(self) -> bool:
        return QUESTION in self._probe([USER_MESSAGE])

    @cached_property
    def _takes_parts(self) -> bool:
        # The extra key shows up if the template prints the list instead of reading it.
        parts = [{"type": "text", "text": QUESTION, OTHER: ""}]
        rendered = self._probe([{**USER_MESSAGE, "content": parts}])
        return QUESTION in rendered and OTHER not in rendered

    @cached_property
    def _takes_thoughts_as_parts(self) -> bool:
        parts = [{"type": "thinking", "thinking": THOUGHT, OTHER: ""}, *parts_of(ASSISTANT_MESSAGE)]
        messages = [self._adapted(USER_MESSAGE), {**ASSISTANT_MESSAGE, "content": parts}]
        rendered = self._probe(messages, generation_prompt=False)
        return THOUGHT in rendered and OTHER not in rendered

    @cached_property
    def _needs_thoughts(self) -> bool:
        """Whether the template fails on a past answer unless that has a thought, if only an empty one."""
        if self._probe([USER_MESSAGE, ASSISTANT_MESSAGE, USER_MESSAGE]):
            return False
        with_thought = {**ASSISTANT_MESSAGE, _REASONING: ""}
        return bool(self._probe([USER_MESSAGE, with_thought, USER_MESSAGE]))

    def _shows_role(self, role: str) -> bool:
        reply = probes.message_with_calls([probes.ARGUMENTS]) if role == "tool" else ASSISTANT_MESSAGE
        message = {"role": role, "content": OTHER, "tool_call_id": probes.CALL_ID}
        rendered = self._probe([self._adapted(turn) for turn in (USER_MESSAGE, reply, message)])
        return OTHER in rendered and QUESTION in rendered

    def _after_question(self, messages: Sequence[Message], generation_prompt: bool, **variables: Any) -> str:
        adapted = [self._adapted(message) for message in messages]
        return self._probe(adapted, generation_prompt, **variables).partition(QUESTION)[2]

    def _probe(self, messages: Sequence[Message], generation_prompt: bool = True, **variables: Any) -> str:
        """Render a probe. The result is empty if the template fails on it."""
        try:
            return self._render(messages, True, generation_prompt, variables)
        except TemplateError:
            return ""

    def _render(
        self, messages: Sequence[Message], think: bool, generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        now = datetime.now()
        usual = {
            "messages": messages,
            "add_generation_prompt": generation_prompt,
            "enable_thinking": think,
            "bos_token": self._bos,
            "eos_token": self._eos,
            "datetime": f"{now:%b %d %Y}",
            "date_string": f"{now:%d %b %Y}",
        }
        return self._template.render(**{**usual, **_KEEP_THOUGHTS, **self._effort, **variables})


def _with_calls(message: Message, call_format: CallFormat) -> Message:
    """Return the message with its past calls, or the id of its call, as the template can take them."""
    calls = message.get("tool_calls")
    adapted = dict(message)
    if calls and call_format.in_content:
        del adapted["tool_calls"]
        adapted["content"] = f"{text_of(message).rstrip()}\n{call_format.written(calls)}".lstrip()
    elif calls and call_format.has_ids:
        adapted["tool_calls"] = [{**call, "id": _short_id(call["id"])} for call in calls]
    elif message["role"] == "tool" and call_format.has_ids:
        adapted["tool_call_id"] = _short_id(str(message.get("tool_call_id", "")))
    return adapted


def _with_offer(messages: Sequence[Message], tools: Sequence[Tool], call_format: CallFormat) -> list[Message]:
    """Describe the tools in the system message, for a template that writes calls but never offers a tool."""
    example = call_format.written([{"function": {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}}])
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = f"You can call these tools:\n{listed}\n\nWrite a call like this:\n{example}"
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": offer}, *messages]
    return [{**first, "content": f"{text_of(first)}\n\n{offer}"}, *rest]


def _short_id(call_id: str) -> str:
    """Return an id that fits `ID_PATTERN`. A call and its result get the same one."""
    if re.fullmatch(ID_PATTERN, call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
