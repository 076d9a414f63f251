"""From a request to a reply that is ready to be generated."""

import contextlib
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from ..base.errors import SpecdecError
from ..constraints.compiler import Calling, ConstraintCompiler, Language
from ..engine.noise import seed_or_random
from ..engine.rule import LogitBias, TokenRule
from ..engine.sampling import Sampling
from ..engine.sequence import Sequence
from ..loading.pair import Loaded
from ..models.modelfile import Modelfile
from ..text.prompt import Prompt, raw_prompt
from .prompting import Prompter
from .reply import Reply
from .request import Request
from .steering import steer


class ReplyFactory:
    def __init__(self, target: Loaded, draft: Loaded | None) -> None:
        self._target = target
        self._draft = draft
        self._modelfile = target.file.modelfile
        self._tokenizer = target.model.tokenizer
        self._constraints = ConstraintCompiler(self._tokenizer)
        self.prompter = Prompter(target.file, self._tokenizer, target.limit)
        self._draft_prompter = None
        if draft:
            # A draft must read what the target reads, so a Modelfile of its own is left out.
            file = replace(draft.file, modelfile=Modelfile())
            self._draft_prompter = Prompter(file, draft.model.tokenizer, sys.maxsize)

    def sampling(self, request: Request) -> Sampling:
        return request.with_options_of(self._modelfile).sampling(self._target.file.metadata)

    def check(self, options: Request) -> None:
        """Raise now what these options would raise for every prompt."""
        self._compile_language(options)
        self._bias(options)
        self.prompter.encode(replace(options, prompt="a", continue_last=False))

    def new_reply(self, request: Request) -> Reply:
        request = request.with_options_of(self._modelfile)
        language = self._compile_language(request)
        prompt = self.prompter.encode(request)
        calling = self._compile_calls(request, prompt)
        steering = steer(request, prompt, self._tokenizer, language, calling)
        rule = TokenRule(
            self.sampling(request),
            seed_or_random(request.seed),
            request.reply_number or 0,
            len(prompt.tokens),
            steering.constraint,
            request.relaxed,
            self._tokenizer.suppressed,
            self._bias(request),
        )
        sequence = self._new_sequence(request, prompt, rule)
        return Reply(sequence, self._tokenizer, steering.stream, language, calling, request.logprobs)

    def _bias(self, request: Request) -> LogitBias | None:
        """A text's bias goes to each of its tokens."""
        amounts: defaultdict[int, float] = defaultdict(float)
        size = self._tokenizer.size
        for key, amount in (request.logit_bias or {}).items():
            if isinstance(key, int) and not 0 <= key < size:
                raise SpecdecError(f"logit_bias has the token {key}, and the model's go from 0 to {size - 1}")
            for token in [key] if isinstance(key, int) else self._tokenizer.encode_continuation(key):
                amounts[token] += amount
        if not amounts:
            return None
        return LogitBias(np.array(list(amounts), np.intp), np.array(list(amounts.values()), np.float32))

    def _new_sequence(self, request: Request, prompt: Prompt, rule: TokenRule) -> Sequence:
        context = self._target.limit
        asked_length = len(prompt.tokens) + (request.max_tokens or context)
        max_length = min(asked_length, context)
        open_ended = asked_length > context
        ends_reply = self._tokenizer.ends_reply
        sequence = Sequence(
            prompt.tokens, rule, ends_reply, max_length, open_ended, tokenizer=self._tokenizer
        )
        sequence.owner = request.user or ""
        if request.prediction:
            sequence.prediction = self._tokenizer.encode_continuation(request.prediction)[:context]
        if self._draft:
            sequence.draft_prompt = partial(self._draft_prompt, request, prompt.text)
        return sequence

    def _draft_prompt(self, request: Request, text: str) -> list[int]:
        """A draft guesses best after its own template. Failing that, it gets the target's text."""
        assert self._draft and self._draft_prompter
        with contextlib.suppress(SpecdecError):
            request = request.with_messages_of(self._modelfile)
            return self._draft_prompter.encode(replace(request, chat_template=None)).tokens
        return raw_prompt(self._draft.model.tokenizer, text).tokens or [0]

    def _compile_language(self, request: Request) -> Language | None:
        if not request.has_language:
            return None
        return self._constraints.compile(request.schema, request.grammar)

    def _compile_calls(self, request: Request, prompt: Prompt) -> Calling | None:
        call_format = prompt.calls
        if not call_format:
            return None
        if prompt.in_answer and not (call_format.is_tagged or call_format.replaces_header):
            return None  # Such a call is the whole answer, and the answer has begun.
        if request.has_language and not (
            request.must_call or call_format.is_tagged or call_format.replaces_header
        ):
            raise SpecdecError(
                "this model's tool calls look like an answer in JSON", "give tools or a schema, not both"
            )
        if isinstance(request.tool_choice, str):
            tools = request.tools
            several = request.parallel_tool_calls is not False
        else:  # The request names the one tool to call.
            tools = [request.tool_choice]
            several = False
        return self._constraints.compile_calls(call_format, tools, several)
