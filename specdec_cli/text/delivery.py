"""The rule that every text of a request is in its prompt, or else the request is refused.

A template may skip a message or cut a text without a word. So it first renders a proof, in which each text
stands between two numbered marks. If one is missing, the conversation is repaired and tried again.
"""

import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..base.errors import SpecdecError
from .messages import CONTENT_KEYS, THOUGHT_KEYS, Message
from .repairs import REPAIRS, Conversation, Repair
from .sandbox import OTHER_TEMPLATE, TemplateError

# A switch is a word such as /no_think, which some templates take out of a message and obey.
_SWITCH = re.compile(r"(/(?:no_?think|think|system_override)(?![\w/-]|\.\w))")

type Render = Callable[[Conversation], str]
type Rewrite = Callable[[str, str], str]  # from a text and its place, such as "message 3", to another text


def delivered(conversation: Conversation, render: Render) -> str:
    """Return a prompt that holds all of the conversation, except perhaps its past thoughts."""
    delivery = _Delivery(conversation, render)
    best = delivery.prove(())
    if best.error:  # If one repair is enough, the others are not made.
        proofs = (delivery.prove((repair,)) for repair in REPAIRS if repair(best.arranged) != best.arranged)
        best = next((proof for proof in proofs if not proof.error), best)
    for repair in REPAIRS:
        if not (best.error or best.lost):
            break
        if repair(best.arranged) == best.arranged:
            continue
        proof = delivery.prove((*best.repairs, repair))
        # An error does not say what is wrong, so repairs add up until there is none.
        if best.error or (not proof.error and len(proof.lost) < len(best.lost)):
            best = proof
    return delivery.prompt(best)


@dataclass
class _Proof:
    """What became of each text when the conversation was rendered with marks and these repairs."""

    repairs: Sequence[Repair]
    hidden: frozenset[int]  # the texts that the template is not shown, since it would change them
    arranged: Conversation
    error: TemplateError | None = None
    found: dict[int, str] = field(default_factory=dict)  # each text as the template wrote it, in that order
    lost: list[int] = field(default_factory=list)
    changed: frozenset[int] = frozenset()  # the lost texts of which the template left a part


class _Delivery:
    """Renders the proofs and the prompt of one conversation.

    Texts are numbered in the order in which `_rewritten` meets them. A mark is a random word, a text's number
    and a letter: "a" before the text and "z" after it. With "h", it stands in for a hidden piece of a text.
    """

    def __init__(self, conversation: Conversation, render: Render) -> None:
        self._conversation = conversation
        self._render = render
        self._word = "m" + uuid.uuid4().hex[:15]  # It begins each mark, and no text can be made to hold it.
        self._places: list[str] = []
        self._hidden_pieces: list[str] = []

    def prove(self, repairs: Sequence[Repair], hidden: frozenset[int] = frozenset()) -> _Proof:
        arranged, texts = self._arranged(repairs, hidden, marked=True)
        proof = _Proof(repairs, hidden, arranged)
        try:
            pieces = re.split(rf"{self._word}(\d+)([az])", self._render(arranged))
        except TemplateError as error:
            proof.error = error
            return proof
        marks = list(zip(map(int, pieces[1::3]), pieces[2::3]))
        for (number, side), following, text in zip(marks, marks[1:], pieces[3::3]):
            if side == "a" and following == (number, "z") and _is_same_text(text, texts[number]):
                proof.found.setdefault(number, text)
        proof.lost = [number for number in range(len(texts)) if number not in proof.found]
        proof.changed = frozenset(number for number, _ in marks if number not in proof.found)
        if proof.changed and not hidden:
            return self.prove(repairs, proof.changed)
        return proof

    def prompt(self, proof: _Proof) -> str:
        """Render the conversation as in this proof but without marks, or raise if the proof failed."""
        if proof.error:
            raise proof.error
        if proof.lost:
            self._refuse(proof.lost[0])
        arranged, _ = self._arranged(proof.repairs, proof.hidden, marked=False)
        prompt = self._render(arranged)
        # Without marks the template sees how each text begins and ends, and may drop it. So check again.
        position = 0
        for number, text in proof.found.items():
            for piece in map(str.strip, _SWITCH.split(text)[::2]):
                start = prompt.find(piece, position)
                if start >= 0:
                    position = start + len(piece)
                elif piece not in prompt:
                    self._refuse(number)
        return re.sub(rf"{self._word}(\d+)h", lambda match: self._hidden_pieces[int(match[1])], prompt)

    def _arranged(
        self, repairs: Sequence[Repair], hidden: frozenset[int], marked: bool
    ) -> tuple[Conversation, list[str]]:
        """Return the conversation as the template is to get it, and the texts in it."""
        texts: list[str] = []
        self._places = []

        def rewrite(text: str, place: str) -> str:
            number = len(texts)
            core = text.strip()
            before = text[: len(text) - len(text.lstrip())]
            after = text[len(before) + len(core) :]
            if number in hidden:
                core = self._hide(core)
            texts.append(core)
            self._places.append(place)
            if marked:
                core = f"{self._word}{number}a{core}{self._word}{number}z"
            return before + core + after

        self._hidden_pieces = []
        conversation = _rewritten(self._conversation, rewrite, marked)
        for repair in repairs:
            conversation = repair(conversation)
        return conversation, texts

    def _hide(self, text: str) -> str:
        """Return the text with marks in the place of everything but its switches."""
        pieces = _SWITCH.split(text)
        for index in range(0, len(pieces), 2):
            if pieces[index].strip():
                word = f"{self._word}{len(self._hidden_pieces)}h"
                self._hidden_pieces.append(pieces[index].strip())
                pieces[index] = pieces[index].replace(pieces[index].strip(), word, 1)
        return "".join(pieces)

    def _refuse(self, number: int) -> NoReturn:
        raise SpecdecError(f"the chat template leaves out {self._places[number]}", OTHER_TEMPLATE)


def _is_same_text(written: str, text: str) -> bool:
    """Whether the template wrote this text: as it is or quoted, with or without its switches and blanks."""
    if written == text:
        return True
    quoted = json.dumps(text, ensure_ascii=False)[1:-1]
    twice_quoted = json.dumps(quoted, ensure_ascii=False)[1:-1]
    forms = (text, quoted, twice_quoted, json.dumps(text)[1:-1], repr(text)[1:-1])
    return _words(written) in map(_words, forms)


def _words(text: str) -> list[str]:
    return _SWITCH.sub("", text).split()


def _rewritten(conversation: Conversation, rewrite: Rewrite, marked: bool) -> Conversation:
    """Return the conversation with `rewrite` applied to every text that must reach the prompt.

    A value that is not text, such as a call's arguments, has an empty text added to it if `marked`.
    """

    def rewrite_text(value: str, place: str) -> str:
        return rewrite(value, place) if value.strip() else value

    def rewrite_value(value: Any, place: str) -> Any:
        if isinstance(value, str):
            return rewrite_text(value, place)
        mark = rewrite("", place)
        if not marked:
            return value
        if isinstance(value, Mapping):
            return {**value, mark: mark}
        return [*value, mark] if isinstance(value, list) else mark

    def rewrite_answer(value: str, place: str) -> str:
        start = conversation.thought_length(value)
        return value[:start] + rewrite_text(value[start:], place)

    def rewrite_message(original: Message, name: str) -> Message:
        result = dict(original)
        is_answer = original["role"] == "assistant"
        rewrite_content = rewrite_answer if is_answer else rewrite_text
        place = f"the text of {name} (role {original['role']!r:.40})"
        if isinstance(original["content"], str):
            result["content"] = rewrite_content(original["content"], place)
        else:
            result["content"] = [
                {**part, "text": rewrite_content(part["text"], place)} for part in original["content"]
            ]
        keys = [*CONTENT_KEYS] if is_answer else [*CONTENT_KEYS, *THOUGHT_KEYS]
        if original["role"] != "tool":  # A result's name only repeats that of its call.
            keys.append("name")
        for key in filter(original.get, keys):
            result[key] = rewrite_value(original[key], f'the "{key}" of {name}')
        if "tool_calls" in original:
            place = f"a tool call of {name}"
            result["tool_calls"] = [rewrite_call(call, place) for call in original["tool_calls"]]
        return result

    def rewrite_call(original: Mapping[str, Any], place: str) -> Mapping[str, Any]:
        function = original["function"]
        name = rewrite_text(function["name"], place)
        arguments = rewrite_value(function["arguments"], place)
        return {**original, "function": {"name": name, "arguments": arguments}}

    def rewrite_descriptions(value: Any, place: str) -> Any:
        if isinstance(value, list):
            return [rewrite_descriptions(item, place) for item in value]
        if not isinstance(value, Mapping):
            return value
        result = {}
        for key, item in value.items():
            is_description = key == "description" and isinstance(item, str)
            result[key] = rewrite_text(item, place) if is_description else rewrite_descriptions(item, place)
        return result

    messages = []
    for number, message in enumerate(conversation.messages, 1):
        messages.append(rewrite_message(message, f"message {number}"))
    tools = []
    for tool in conversation.tools:
        name = tool["function"]["name"]
        marked_name = rewrite_text(name, f"the tool {name}")
        function = rewrite_descriptions(tool["function"], f"a description in the tool {name}")
        tools.append({**tool, "function": {**function, "name": marked_name}})
    return conversation._replace(messages=messages, tools=tools)
