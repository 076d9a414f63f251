"""From a request to a reply that is ready to be generated."""

import contextlib
import sys
from dataclasses import replace
from functools import partial

from ..base.errors import SpecdecError
from ..constraints.compiler import Calling, ConstraintCompiler, Language
from ..constraints.thought import Anything, Either, after_thought, starting_with
from ..engine.constraint import Constraint, Matcher
from ..engine.noise import seed_or_random
from ..engine.rule import TokenRule
from ..engine.sampling import Sampling
from ..engine.sequence import Sequence
from ..loading.pair import Loaded
from ..models.modelfile import Modelfile
from ..text.prompt import Prompt, raw_prompt
from ..text.stream import TextStream
from ..text.thinking import ReplyFormat
from .prompting import Prompter
from .reply import Reply
from .request import Request


class Replier:
    def __init__(self, target: Loaded, draft: Loaded | None) -> None:
        self._draft = draft
        self._draft_prompter = None
        if draft:  # It must read what the target reads, so a Modelfile of its own is left out.
            file = replace(draft.file, modelfile=Modelfile())
            self._draft_prompter = Prompter(file, draft.model.tokenizer, sys.maxsize)
        self._modelfile = target.file.modelfile
        self._target, self._tokenizer = target, target.model.tokenizer
        self.prompter = Prompter(target.file, self._tokenizer, target.limit)
        self._constraints = ConstraintCompiler(self._tokenizer)

    def sampling(self, request: Request) -> Sampling:
        return request.with_options_of(self._modelfile).sampling(self._target.file.metadata)

    def check(self, options: Request) -> None:
        """Raise now what these options would raise for every prompt."""
        if options.has_language:
            self._constraints.compile(options.schema, options.grammar)
        self.prompter.encode(replace(options, prompt="a"))

    def new_reply(self, request: Request) -> Reply:
        request = request.with_options_of(self._modelfile)
        language = (
            self._constraints.compile(request.schema, request.grammar) if request.has_language else None
        )
        prompt, tokenizer, limit = self.prompter.encode(request), self._tokenizer, self._target.limit
        calling = self._calling(request, prompt)
        constraint, stream = self._steering(request, prompt, language, calling)
        rule = TokenRule(
            self.sampling(request),
            seed_or_random(request.seed),
            request.reply_number or 0,
            len(prompt.tokens),
            constraint,
            request.relaxed,
            tokenizer.suppressed,
        )
        asked = len(prompt.tokens) + (request.max_tokens or limit)
        sequence = Sequence(
            prompt.tokens, rule, tokenizer.ends_reply, min(asked, limit), open_ended=asked > limit
        )
        sequence.draft_prompt = partial(self._draft_prompt, request, prompt.text) if self._draft else None
        return Reply(sequence, tokenizer, stream, language, calling, request.logprobs)

    def _draft_prompt(self, request: Request, text: str) -> list[int]:
        """A draft guesses best after its own template. Failing that, it gets the target's text."""
        assert self._draft and self._draft_prompter
        with contextlib.suppress(SpecdecError):
            request = request.with_messages_of(self._modelfile)
            return self._draft_prompter.encode(replace(request, chat_template=None)).tokens
        return raw_prompt(self._draft.model.tokenizer, text).tokens or [0]

    def _calling(self, request: Request, prompt: Prompt) -> Calling | None:
        if not (form := prompt.calls):
            return None
        if request.has_language and not (request.must_call or form.is_tagged):
            raise SpecdecError(
                "this model's tool calls look like an answer in JSON; give tools or a schema, not both"
            )
        choice, several = request.tool_choice, request.parallel_tool_calls is not False
        tools, several = (request.tools, several) if isinstance(choice, str) else ([choice], False)
        return self._constraints.compile_calls(form, tools, several, after_text=not request.constrained)

    def _steering(
        self, request: Request, prompt: Prompt, language: Language | None, calling: Calling | None
    ) -> tuple[Constraint | None, TextStream]:
        """What holds the reply to its form, and what takes it apart again."""
        form, tokenizer, calls = prompt.reply_format, self._tokenizer, prompt.calls
        answer: Matcher = calling.start if calling else language.start if language else Anything()
        if not request.constrained:
            if calling and prompt.may_think:  # a call that the model only thinks about is none
                answer = after_thought(answer, tokenizer, form, prompt.in_thought)
            start = starting_with(prompt.reply_start, answer, tokenizer)
            stream = TextStream(request.stop, form, prompt.in_thought, calls=calls)
            return None if isinstance(start, Anything) else Constraint(start), stream
        if calling and language and not request.must_call:
            answer = Either(calling.start, language.start)
        if not (request.think and form.closing):
            return Constraint(answer), TextStream(request.stop, ReplyFormat(), verbatim=True, calls=calls)
        exact = ReplyFormat(form.opening, form.closing + form.gap)
        stream = TextStream(request.stop, exact, prompt.in_thought, verbatim=True, calls=calls)
        return Constraint(after_thought(answer, tokenizer, form, prompt.in_thought)), stream
