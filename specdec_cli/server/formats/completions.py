"""OpenAI's Completions format, which continues a text and uses no chat template."""

from functools import partial

from ...api.logprobs import Logprob
from ...api.reply import Reply
from ...api.request import Request
from ..parameters import Order, completion_order
from ..reply_group import ReplyUpdate
from .choices import ChoicesWriter, token_text
from .endpoint import Endpoint, Exchange, Json

_CONTINUATION_BYTES = range(0x80, 0xC0)  # In UTF-8, every other byte starts a character.


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, order: Order, model: str, replies: list[Reply]) -> None:
        super().__init__(order, model, replies)
        # For each choice, its next token starts this many characters after the start of its prompt.
        self._next_offsets = [len(request.prompt) for request in order.requests]

    def _content(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _delta(self, update: ReplyUpdate) -> Json | None:
        return {"text": update.text} if update.text else None

    def _empty_delta(self) -> Json:
        return {"text": ""}

    def _logprobs(self, choice: int, logprobs: list[Logprob]) -> Json:
        offsets = []
        top_logprobs = []
        for token in logprobs:
            offsets.append(self._next_offsets[choice])
            self._next_offsets[choice] += _characters_started(token.piece)
            candidates = (*token.top, token)
            top_logprobs.append({token_text(candidate): candidate.logprob for candidate in candidates})
        return {
            "tokens": [token_text(token) for token in logprobs],
            "token_logprobs": [token.logprob for token in logprobs],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }


def _characters_started(piece: bytes) -> int:
    return len([byte for byte in piece if byte not in _CONTINUATION_BYTES])


def _parse(values: Json, defaults: Request) -> Exchange:
    order = completion_order(values, defaults)
    return Exchange(order, partial(CompletionWriter, order))


COMPLETIONS = Endpoint("/v1/completions", _parse, "prompt")
