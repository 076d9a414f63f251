"""From a request to its prompt, for one model. It needs the model's tokenizer, but not its weights."""

import contextlib
from dataclasses import replace
from functools import lru_cache

from ..base.errors import EmptyPrompt, PromptTooLong, SpecdecError
from ..base.limits import MAX_BYTES_PER_TOKEN
from ..base.wording import Option
from ..engine.prefill import common_length
from ..llama.binding.tokenizer import Tokenizer
from ..models.file import ModelFile
from ..text.messages import checked_size, text_of
from ..text.prompt import ChatEncoder, Prompt, raw_prompt
from .request import Request


class Prompter:
    def __init__(self, file: ModelFile, tokenizer: Tokenizer, limit: int) -> None:
        """`limit` is the tokens of context."""
        self._file, self._tokenizer, self._limit = file, tokenizer, limit
        self._chat_encoder = lru_cache(maxsize=2)(lambda template: ChatEncoder(tokenizer, template))

    def encode(self, request: Request) -> Prompt:
        if _is_empty(request):
            raise EmptyPrompt("the prompt is empty")
        request = request.with_messages_of(self._file.modelfile)
        texts = [text_of(message) for message in request.messages]
        if (
            size := checked_size(request.messages, request.offered_tools)
        ) > self._limit * MAX_BYTES_PER_TOKEN:
            raise self._too_long(f"over {size // MAX_BYTES_PER_TOKEN:,}")
        if request.raw:
            prompt = raw_prompt(self._tokenizer, texts[0])
        else:
            encoder = self._chat_encoder(self._template(request))
            prompt = encoder.encode(
                request.messages, request.think, request.constrained, request.offered_tools
            )
        if not prompt.tokens:
            raise SpecdecError("the model's tokenizer has no tokens for this prompt")
        if len(prompt.tokens) >= self._limit:
            raise self._too_long(f"{len(prompt.tokens):,}")
        return prompt

    def documents_end(self, request: Request) -> int:
        """How many tokens come before the last paragraph, which is where a question usually stands."""
        *earlier, last = request.messages
        other = text_of(last).rstrip().rpartition("\n\n")[0] + "\n\n\u2020"
        prompt = other if request.raw else [*earlier, {**last, "content": other.lstrip("\n")}]
        with contextlib.suppress(SpecdecError):  # it may be a little longer than the context
            # A system text is among the messages by now. An empty one must still hold off a Modelfile's.
            system = None if request.system else request.system
            tokens = self.encode(replace(request, prompt=prompt, system=system)).tokens
            return max(common_length(tokens, self.encode(request).tokens) - 1, 0)
        return 0

    def _template(self, request: Request) -> str:
        if request.chat_template is not None:
            return request.chat_template
        if template := self._file.chat_template:
            return template
        cause = "the model has no chat template"
        if self._file.modelfile.template:
            cause += " but its Modelfile's TEMPLATE, and specdec runs no Go templates"
        raise SpecdecError(
            cause,
            t"use {Option('raw', True)}",
            t"give a Jinja template as {Option('chat_template')}",
            "choose an instruction-tuned model whose GGUF has one",
        )

    def _too_long(self, count: str) -> PromptTooLong:
        cause = f"the prompt has {count} tokens and the context holds {self._limit:,}, the answer included"
        trained = self._file.trained_context
        if self._limit >= trained:
            return PromptTooLong(cause, "shorten it")
        return PromptTooLong(cause, "shorten it", t"raise {Option('ctx')} (the model takes {trained:,})")


def _is_empty(request: Request) -> bool:
    if not request.prompt:
        return True
    last = request.messages[-1]
    return not (request.raw or text_of(last).strip() or last["role"] == "tool")
