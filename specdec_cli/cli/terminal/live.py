"""Showing a reply as it is generated."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from ...api.reply import Reply, ReplyRound
from ...api.session import Session
from ...engine.rounds import Round
from ...llama.binding.tokenizer import Tokenizer
from ..arguments.options import View, Watching
from ..trace import Trace
from .colours import colour_of
from .console import ConsoleReporter, err, is_quiet, out
from .markdown import MarkdownView
from .screen import REJECTED, Screen
from .views import ColouredView, PlainView, WrappedView


class _Piece(NamedTuple):
    text: str
    style: str
    is_thinking: bool


def show_replies(
    session: Session,
    replies: Iterable[Reply],
    reporter: ConsoleReporter,
    watching: Watching,
    trace: Trace | None,
    answer: bool = True,
) -> None:
    """Generate a reply, and any that continue it. The answer goes to stdout if wanted, the rest to stderr."""
    replies = iter(replies)
    first = next(replies)
    display = _Display(first.constrained, watching, answer)
    try:
        for reply, step in display.rounds_of(chain([first], replies)):
            reporter.clear()
            if trace:
                trace.write(step.round, reply.statistics.rounds, session.tokenizer)
            for piece in _pieces(step, session.tokenizer, watching.explain, not reply.has_text):
                if piece.is_thinking:
                    display.write_thinking(piece.text, piece.style)
                else:
                    display.write_answer(piece.text, piece.style)
            display.flush()
    finally:
        reporter.clear()
        display.finish()


def show_earlier_answer(text: str, kind: View) -> None:
    """It goes to stderr, since stdout carries only the answers of this command."""
    view = _view(Screen(err, with_status=False), kind, constrained=False)
    view.write(text)
    view.finish()
    view.screen.flush()


class _Display:
    """Sends each piece of one answer where it belongs, whether stdout is a terminal or a pipe."""

    def __init__(self, constrained: bool, watching: Watching, wants_answer: bool) -> None:
        self._replies: list[Reply] = []
        self._explain = watching.explain
        self._on_terminal = wants_answer and sys.stdout.isatty()
        self._piped = wants_answer and not self._on_terminal
        self._was_thinking = False
        self._aside = _view(Screen(err, with_status=False), View.GUESSES, constrained=False)
        self._main = self._aside  # A pipe gets the bare answer, so rejected guesses are shown on stderr.
        if self._on_terminal:
            screen = Screen(out, with_status=sys.stderr.isatty() and not is_quiet())
            kind = View.GUESSES if watching.explain or not watching.view else watching.view
            self._main = _view(screen, kind, constrained)

    def rounds_of(self, replies: Iterable[Reply]) -> Iterator[tuple[Reply, ReplyRound]]:
        for reply in replies:
            self._replies.append(reply)
            for step in reply.rounds():
                yield reply, step

    def write_thinking(self, text: str, style: str) -> None:
        if is_quiet():
            return
        if self._was_thinking:
            self._aside.write(text, style)
        elif text.strip():
            self._aside.write("Thinking:\n", "dim bold")
            self._aside.write(text.lstrip(), style)
            self._was_thinking = True

    def write_answer(self, text: str, style: str) -> None:
        if self._was_thinking:
            self._aside.finish()
            if self._on_terminal:
                self._aside.write("\n")
            self._was_thinking = False
        if self._on_terminal or self._explain:
            self._main.write(text, style)
        if self._piped and style != REJECTED:
            sys.stdout.write(text)

    def flush(self) -> None:
        self._aside.screen.flush()
        if not self._on_terminal:
            sys.stdout.flush()
        elif self._replies[-1].has_text:
            self._main.screen.flush(_status(self._replies))

    def finish(self) -> None:
        for view in (self._aside, self._main):
            view.finish()
            view.screen.flush()
        has_answer = any(reply.has_text or reply.finish_reason for reply in self._replies)
        text = "".join(reply.text for reply in self._replies)
        if self._piped and has_answer and not text.endswith("\n"):
            print(flush=True)


def _view(screen: Screen, kind: View, constrained: bool) -> PlainView:
    """Choose a view. An answer to a schema or a grammar is data, which must not be reshaped."""
    may_reshape = screen.is_live and not constrained
    if kind == View.GUESSES:
        return WrappedView(screen) if may_reshape else ColouredView(screen)
    if kind == View.MARKDOWN and may_reshape:
        return MarkdownView(screen)
    return PlainView(screen)


def _pieces(step: ReplyRound, tokenizer: Tokenizer, explain: bool, still_thinking: bool) -> Iterator[_Piece]:
    """Yield the text of one round. With `explain`, rejected guesses stand before the token that beat them."""
    for pick, spans in zip_longest(step.round.picks, step.spans):
        if explain and pick and not pick.guess:
            tokens = _rejected_tokens(step.round)
            if tokens:
                guessed = b"".join(map(tokenizer.piece, tokens)).decode(errors="replace")
                is_thinking = still_thinking or any(span.thinking for span in spans)
                yield _Piece(guessed.replace("\n", "↵"), REJECTED, is_thinking)
        for span in spans:
            style = "dim" if span.thinking else colour_of(span.source)
            yield _Piece(span.text, style, span.thinking)


def _rejected_tokens(round_: Round) -> list[int]:
    """The likeliest chain of guesses from the place where the target picked something else."""
    accepted = tuple(pick.token for pick in round_.picks[:-1])
    tokens: list[int] = []
    for guess in round_.guesses:
        if guess.path[:-1] == (*accepted, *tokens):
            tokens.append(guess.token)
    return tokens


def _status(replies: list[Reply]) -> str:
    return " · ".join([*pace(replies[-1]), f"{tokens_in(replies)} tokens"])


def tokens_in(replies: Iterable[Reply]) -> int:
    return sum(len(reply.token_ids) for reply in replies)


def pace(reply: Reply) -> Iterator[str]:
    """Yield phrases for the reply's speed and its share of accepted guesses, as far as they are known."""
    if reply.decode_seconds:
        yield f"{reply.tokens_per_second:.1f} tokens/s"
    if drafted := reply.statistics.drafted:
        yield f"{reply.statistics.accepted / drafted:.0%} of guesses accepted"
