"""From an entry of the input to what the model is asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ...api.batch import BatchPrompt
from ...api.reply import Reply
from ...api.request import Request
from ...base.errors import SpecdecError
from ...base.reporting import Reporter
from ...models.file import ModelFile
from ...text.messages import Message, text_of
from ...text.prompt_list import Entry
from ...text.reading import joined
lazy from .openai_lines import OpenAiLines

type ResponseWriter = Callable[[Reply], dict[str, Any]]


class Question(NamedTuple):
    entry: Entry
    prompt: BatchPrompt
    response: ResponseWriter | None = None  # For a line of OpenAI's, it gives the body of the response.


@dataclass
class Asking:
    options: Request
    documents: list[str]  # They go before every prompt.
    instruction: str  # It goes after every prompt.
    target: ModelFile
    reporter: Reporter

    def question(self, entry: Entry) -> Question:
        if entry.call:
            try:
                request, response = self._openai_lines.parse(entry.call)
                return Question(
                    entry, replace(request, prompt=self._surrounded(request.prompt, request.raw)), response
                )
            except SpecdecError as error:
                return Question(entry, error)
        if isinstance(entry.prompt, SpecdecError):
            return Question(entry, entry.prompt)
        return Question(entry, self._surrounded(entry.prompt, self.options.raw))

    @cached_property
    def _openai_lines(self) -> OpenAiLines:
        return OpenAiLines(self.options, self.target, self.reporter)

    def _surrounded(self, prompt: str | Sequence[Message], raw: bool) -> str | Sequence[Message]:
        """Put the prompt, or the last message of a conversation, between the files and the instruction."""
        if not (self.documents or self.instruction):
            return prompt
        if isinstance(prompt, str):
            return joined([*self.documents, prompt], self.instruction, raw)
        *earlier, last = prompt
        if last["role"] != "user":
            earlier.append(last)
            last = {"role": "user", "content": ""}
        return [
            *earlier,
            {**last, "content": joined([*self.documents, text_of(last)], self.instruction, raw)},
        ]
