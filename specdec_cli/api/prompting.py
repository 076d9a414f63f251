"""From a request to its prompt, for one model. It needs the model's tokenizer, but not its weights."""

from dataclasses import replace
from functools import lru_cache, partial

from ..base.errors import EmptyPrompt, PromptTooLong, SpecdecError
from ..base.limits import MAX_BYTES_PER_TOKEN
from ..base.wording import Option
from ..engine.prefill import common_length
from ..llama.binding.tokenizer import Tokenizer
from ..models.file import ModelFile
from ..text.messages import checked_size, text_of
from ..text.prompt import ChatEncoder, Prompt, raw_prompt
from .request import Request

_OTHER_QUESTION = "\N{DAGGER}"  # Hardly any real question starts with this character.


class Prompter:
    def __init__(self, file: ModelFile, tokenizer: Tokenizer, limit: int) -> None:
        """`limit` is the size of the context, in tokens."""
        self._file = file
        self._tokenizer = tokenizer
        self._limit = limit
        self._chat_encoder = lru_cache(maxsize=8)(partial(ChatEncoder, tokenizer))

    def encode(self, request: Request) -> Prompt:
        if _is_empty(request):
            raise EmptyPrompt("the prompt is empty")
        request = request.with_messages_of(self._file.modelfile)
        size = checked_size(request.messages, [*request.offered_tools, request.template_variables or {}])
        if size > self._limit * MAX_BYTES_PER_TOKEN:  # Such a prompt is not worth tokenizing.
            raise self._too_long(f"over {size // MAX_BYTES_PER_TOKEN:,}")
        if request.raw:
            prompt = raw_prompt(self._tokenizer, text_of(request.messages[0]))
        else:
            prompt = self._chat_encoder(self._template(request), request.reasoning_effort).encode(
                request.messages,
                request.wants_thought,
                request.constrained,
                request.offered_tools,
                request.template_variables,
                request.continue_last,
            )
        if not prompt.tokens:
            raise SpecdecError("the model's tokenizer has no tokens for this prompt")
        if len(prompt.tokens) >= self._limit:
            raise self._too_long(f"{len(prompt.tokens):,}")
        return prompt

    def documents_end(self, request: Request) -> int:
        """Count the tokens before the prompt's last paragraph, which is where a question usually stands.

        They are the tokens that stay the same when that paragraph is replaced by another.
        """
        *earlier, last = request.messages
        documents = text_of(last).rstrip().rpartition("\n\n")[0]
        text = f"{documents}\n\n{_OTHER_QUESTION}"
        prompt = text if request.raw else [*earlier, {**last, "content": text.lstrip("\n")}]
        # A system text is among the messages by now. An empty one must still hold off a Modelfile's.
        system = None if request.system else request.system
        try:
            changed = self.encode(replace(request, prompt=prompt, system=system))
            original = self.encode(request)
        except SpecdecError:  # The changed prompt may be a little longer than the context.
            return 0
        return max(common_length(changed.tokens, original.tokens) - 1, 0)

    def _template(self, request: Request) -> str:
        if request.chat_template is not None:
            return request.chat_template
        if request.offered_tools and self._file.tool_template:
            return self._file.tool_template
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
    if request.raw:
        return False
    if request.continue_last:
        return len(request.messages) == 1
    last = request.messages[-1]
    # A tool may rightly return nothing.
    return last["role"] != "tool" and not text_of(last).strip()
