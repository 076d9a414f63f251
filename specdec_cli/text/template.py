"""A chat template, given the variables and the form of messages that llama-server would give it.

What a template can do is learnt by rendering probes: short conversations of made-up words.
"""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from ..base.errors import SpecdecError
from .messages import Message, parts_of, text_of
from .sandbox import SandboxedTemplate, TemplateError

QUESTION, THOUGHT, ANSWER, _OTHER = "Qvxq", "Tvxt", "Avxa", "Ovxo"
_ASKED: Message = {"role": "user", "content": QUESTION}
_ANSWERED: Message = {"role": "assistant", "content": ANSWER}
_REASONING = "reasoning_content"
_REASONING_KEYS = (_REASONING, "thinking", "reasoning")  # where templates look for a past thought
# llama-server keeps past thoughts by default, and templates have these names for that.
_KEEP_THOUGHTS = dict.fromkeys(("preserve_reasoning", "preserve_thinking"), True)
_KEEP_THOUGHTS |= dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), False)


class ChatTemplate:
    def __init__(self, source: str, bos: str, eos: str) -> None:
        self.source, self._tokens = source, {"bos_token": bos, "eos_token": eos}
        self._template = SandboxedTemplate(source)

    def render(self, messages: Sequence[Message], think: bool) -> str:
        """The prompt for the assistant's next turn."""
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._shows_role("system"):
            system, first, *rest = messages
            messages = [{**first, "content": f"{text_of(system)}\n{text_of(first)}"}, *rest]
        for role in {each["role"] for each in messages} - {"system", "user", "assistant"}:
            if not self._shows_role(role):
                raise SpecdecError(
                    f"the chat template has no role {role!r:.40}; use system, user or assistant"
                )
        rendered = self._render([self._adapted(each) for each in messages], think)
        if not (self._takes_text or self._takes_parts):
            raise SpecdecError(
                "the chat template leaves the user's text out; --chat-template takes another Jinja template"
            )
        return rendered

    def sample(self, answered: bool = False, thought: bool = False) -> str:
        """What it writes after a question: up to the reply or, if `answered`, through it."""
        reply = {**_ANSWERED, _REASONING: THOUGHT} if thought else _ANSWERED
        messages = [self._adapted(each) for each in (_ASKED, reply)[: 1 + answered]]
        return self._probe(messages, generation_prompt=not answered).partition(QUESTION)[2]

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
        return dict.fromkeys(_REASONING_KEYS, thought) | adapted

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
        message = {"role": role, "content": _OTHER}
        messages = [message, _ASKED] if role == "system" else [_ASKED, _ANSWERED, message]
        rendered = self._probe([self._adapted(each) for each in messages])
        return _OTHER in rendered and QUESTION in rendered

    def _probe(self, messages: Sequence[Message], generation_prompt: bool = True) -> str:
        try:
            return self._render(messages, True, generation_prompt)
        except TemplateError:
            return ""

    def _render(self, messages: Sequence[Message], think: bool, generation_prompt: bool = True) -> str:
        now = datetime.now()
        variables: dict[str, Any] = {"datetime": f"{now:%b %d %Y}", "date_string": f"{now:%d %b %Y}"}
        variables |= {
            "messages": messages,
            "add_generation_prompt": generation_prompt,
            "enable_thinking": think,
        }
        return self._template.render(**variables, **self._tokens, **_KEEP_THOUGHTS)
