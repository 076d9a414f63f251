"""A chat template, given the variables and the form of messages that llama-server would give it.

What a template can do is learnt by rendering probes: short conversations of made-up words.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from ..base.errors import SpecdecError
from .calls import ARGUMENTS, CALL_ID, ID_PATTERN, NAME, CallFormat, learn_call_format, sample_calls
from .delivery import delivered
from .messages import THOUGHT_KEYS, Message, parts_of, text_of
from .repairs import Conversation
from .sandbox import SandboxedTemplate, TemplateError
from .tools import Tool

QUESTION, THOUGHT, ANSWER, _OTHER = "Qvxq", "Tvxt", "Avxa", "Ovxo"
_ASKED: Message = {"role": "user", "content": QUESTION}
_ANSWERED: Message = {"role": "assistant", "content": ANSWER}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": ""} for key in ARGUMENTS},
}
_TOOL = {"type": "function", "function": {"name": NAME, "description": _OTHER, "parameters": _PARAMETERS}}
_TOOL_VARIABLES = ("tools", "xml_tools")  # the second is in SmolLM3's first template
_REASONING = "reasoning_content"
# llama-server keeps past thoughts by default, and templates have these names for that.
_KEEP_THOUGHTS = dict.fromkeys(("preserve_reasoning", "preserve_thinking"), True)
_KEEP_THOUGHTS |= dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), False)


class ChatTemplate:
    def __init__(self, source: str, bos: str, eos: str) -> None:
        self.source, self._tokens = source, {"bos_token": bos, "eos_token": eos}
        self._template = SandboxedTemplate(source)

    def render(
        self,
        messages: Sequence[Message],
        think: bool,
        tools: Sequence[Tool] = (),
        calls: CallFormat | None = None,
        thought_length: Callable[[str], int] = lambda answer: 0,
    ) -> str:
        """The prompt for the assistant's next turn. `calls` is needed for tools and for past calls.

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
            turns = [self._adapted(turn) for turn in turns]
            return self._render(turns, think, **self._offering(conversation.tools))

        return delivered(Conversation(messages, tools, thought_length), render)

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

    def sample(self, answered: bool = False, thought: bool = False) -> str:
        """What it writes after a question: up to the reply or, if `answered`, through it."""
        reply = {**_ANSWERED, _REASONING: THOUGHT} if thought else _ANSWERED
        messages = [self._adapted(each) for each in (_ASKED, reply)[: 1 + answered]]
        return self._probe(messages, generation_prompt=not answered).partition(QUESTION)[2]

    def call_format(self, before_end: Callable[[str], str], opening: str, closing: str) -> CallFormat | None:
        """`before_end` cuts a text at the first token that ends a reply. The others mark a thought."""
        if not (offering := self._offering([_TOOL])):
            return None
        offer = self._probe([self._adapted(_ASKED)], **offering)
        start = offer.partition(QUESTION)[2].rstrip().removesuffix(opening.lstrip()).rstrip()

        def reply(calls: int) -> str:
            messages = [self._adapted(each) for each in (_ASKED, sample_calls(calls))]
            text = self._probe(messages, generation_prompt=False, **offering).partition(QUESTION)[2]
            if closing and closing in text:  # an empty thought
                return text.partition(closing)[2]
            return text.removeprefix(start) if text.startswith(start) else NAME * (NAME in text)

        return learn_call_format(offer, reply(1), reply(2), before_end)

    def _offering(self, tools: Sequence[Tool]) -> dict[str, Any]:
        return {self._tool_variable: list(tools)} if tools and self._tool_variable else {}

    @cached_property
    def _tool_variable(self) -> str | None:
        asked = [self._adapted(_ASKED)]
        return next(
            (name for name in _TOOL_VARIABLES if _OTHER in self._probe(asked, True, **{name: [_TOOL]})), None
        )

    def _adapted(self, message: Message) -> Message:
        is_text = isinstance(message["content"], str)
        as_text = self._takes_text if is_text else not self._takes_parts
        adapted = {**message, "content": text_of(message) if as_text else parts_of(message)}
        if message["role"] != "assistant":
            return adapted
        if not (thought := message.get(_REASONING)):
            return {**adapted, _REASONING: ""} if self._needs_thoughts else adapted
        if self._takes_thoughts_as_parts:
            return {**message, "content": [{"type": "thinking", "thinking": thought}, *parts_of(message)]}
        return dict.fromkeys(THOUGHT_KEYS, thought) | adapted

    @cached_property
    def _takes_text(self) -> bool:
        return QUESTION in self._probe([_ASKED])

    @cached_property
    def _takes_parts(self) -> bool:
        parts = [
            {"type": "text", "text": QUESTION, _OTHER: ""}
        ]  # the odd key shows if the list is just dumped
        rendered = self._probe([{**_ASKED, "content": parts}])
        return QUESTION in rendered and _OTHER not in rendered

    @cached_property
    def _needs_thoughts(self) -> bool:
        """Whether it fails on a past answer that has no thought, not even an empty one."""
        with_thought = {**_ANSWERED, _REASONING: ""}
        return not self._probe([_ASKED, _ANSWERED, _ASKED]) and bool(
            self._probe([_ASKED, with_thought, _ASKED])
        )

    @cached_property
    def _takes_thoughts_as_parts(self) -> bool:
        parts = [{"type": "thinking", "thinking": THOUGHT, _OTHER: ""}, *parts_of(_ANSWERED)]
        rendered = self._probe(
            [self._adapted(_ASKED), {**_ANSWERED, "content": parts}], generation_prompt=False
        )
        return THOUGHT in rendered and _OTHER not in rendered

    def _shows_role(self, role: str) -> bool:
        message = {"role": role, "content": _OTHER, "tool_call_id": CALL_ID}
        answered = sample_calls(1) if role == "tool" else _ANSWERED
        rendered = self._probe([self._adapted(turn) for turn in (_ASKED, answered, message)])
        return _OTHER in rendered and QUESTION in rendered

    def _probe(self, messages: Sequence[Message], generation_prompt: bool = True, **more: Any) -> str:
        try:
            return self._render(messages, True, generation_prompt, **more)
        except TemplateError:
            return ""

    def _render(
        self, messages: Sequence[Message], think: bool, generation_prompt: bool = True, **more: Any
    ) -> str:
        now = datetime.now()
        variables: dict[str, Any] = {"datetime": f"{now:%b %d %Y}", "date_string": f"{now:%d %b %Y}"}
        variables |= {
            "messages": messages,
            "add_generation_prompt": generation_prompt,
            "enable_thinking": think,
        }
        return self._template.render(**variables, **self._tokens, **_KEEP_THOUGHTS, **more)


def _with_calls(message: Message, form: CallFormat) -> Message:
    """Past calls and their results, as this template can take them."""
    calls, adapted = message.get("tool_calls"), dict(message)
    if calls and form.in_content:
        del adapted["tool_calls"]
        adapted["content"] = f"{text_of(message).rstrip()}\n{form.written(calls)}".lstrip()
    elif calls and form.has_ids:
        adapted["tool_calls"] = [{**call, "id": _short_id(call["id"])} for call in calls]
    elif message["role"] == "tool" and form.has_ids:
        adapted["tool_call_id"] = _short_id(str(message.get("tool_call_id", "")))
    return adapted


def _short_id(text: str) -> str:
    return text if re.fullmatch(ID_PATTERN, text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
