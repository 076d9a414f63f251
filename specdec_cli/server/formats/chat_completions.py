"""OpenAI's Chat Completions format."""

from functools import partial

from ...api.logprobs import Logprob
from ...api.reply import Reply
from ...api.request import Request
from ..parameters import Order, chat_order
from ..reply_group import ReplyUpdate
from .choices import ChoicesWriter, logprob_entry
from .endpoint import Endpoint, Exchange, Json


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, order: Order, model: str, replies: list[Reply]) -> None:
        super().__init__(order, model, replies)
        self._started_choices: set[int] = set()
        # For each choice and each of its tool calls, this many characters of arguments have been sent.
        self._arguments_sent: list[dict[int, int]] = [{} for _ in replies]

    def _content(self, reply: Reply) -> Json:
        message = {**reply.message, "refusal": None}
        if reply.tool_calls and not reply.text:
            message["content"] = None
        if reply.thinking:
            message["reasoning_content"] = reply.thinking
        return {"message": message}

    def _delta(self, update: ReplyUpdate) -> Json | None:
        delta: Json = {}
        if update.choice not in self._started_choices:
            self._started_choices.add(update.choice)
            delta["role"] = "assistant"
        if update.thinking:
            delta["reasoning_content"] = update.thinking
        if update.text:
            delta["content"] = update.text
        call_deltas = self._call_deltas(update)
        if call_deltas:
            delta["tool_calls"] = call_deltas
        return {"delta": delta} if delta else None

    def _call_deltas(self, update: ReplyUpdate) -> list[Json]:
        """The first delta of a tool call has its id and name. Later ones only add to its arguments."""
        sent = self._arguments_sent[update.choice]
        deltas: list[Json] = []
        for index, call in enumerate(update.calls):
            if index not in sent:
                function = {"name": call.name, "arguments": call.arguments}
                deltas.append({"index": index, "id": call.id, "type": "function", "function": function})
            elif len(call.arguments) > sent[index]:
                deltas.append({"index": index, "function": {"arguments": call.arguments[sent[index] :]}})
            sent[index] = len(call.arguments)
        return deltas

    def _empty_delta(self) -> Json:
        return {"delta": {}}

    def _logprobs(self, choice: int, logprobs: list[Logprob]) -> Json:
        return {"content": [logprob_entry(token) for token in logprobs], "refusal": None}


def _parse(values: Json, defaults: Request) -> Exchange:
    order = chat_order(values, defaults)
    return Exchange(order, partial(ChatWriter, order))


CHAT_COMPLETIONS = Endpoint("/v1/chat/completions", _parse, "messages")
