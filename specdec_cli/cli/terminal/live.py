"""Showing a reply as it is generated."""

import sys
from collections.abc import Iterator
from itertools import zip_longest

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

_THINKING = "Thinking:\n"


def show_reply(
    session: Session,
    reply: Reply,
    reporter: ConsoleReporter,
    watching: Watching,
    trace: Trace | None,
    answer: bool = True,
) -> None:
    """The answer goes to stdout, if it is wanted; thinking and explanations go to stderr."""
    on_screen, explain = answer and sys.stdout.isatty(), watching.explain
    aside = _view(Screen(err, with_status=False), Watching(), constrained=False)
    screen = Screen(out, with_status=sys.stderr.isatty() and not is_quiet())
    main = _view(screen, watching, reply.constrained) if on_screen else aside
    was_thinking = False
    try:
        for step in reply.rounds():
            reporter.clear()
            if trace:
                trace.write(step.round, reply.statistics.rounds, session.tokenizer)
            for text, style, thinking in _pieces(step, session.tokenizer, explain, not reply.has_text):
                if thinking:
                    if not is_quiet() and (was_thinking or text.strip()):
                        aside.write(_THINKING * (not was_thinking), "dim bold")
                        aside.write(text if was_thinking else text.lstrip(), style)
                        was_thinking = True
                    continue
                if was_thinking:
                    aside.finish()
                    aside.write("\n" * on_screen)
                    was_thinking = False
                if on_screen or explain:
                    main.write(text, style)
                if answer and not on_screen and style != REJECTED:
                    sys.stdout.write(text)
            aside.screen.flush()
            if not on_screen:
                sys.stdout.flush()
            elif reply.has_text:
                screen.flush(_status(reply))
    finally:
        reporter.clear()
        for view in (aside, main):
            view.finish()
            view.screen.flush()
        piped = answer and not on_screen and (reply.has_text or reply.finish_reason)
        if piped and not reply.text.endswith("\n"):
            print(flush=True)


def _view(screen: Screen, watching: Watching, constrained: bool) -> PlainView:
    """An answer to a schema or a grammar is data, which must not be reshaped."""
    view = View.GUESSES if watching.explain else watching.view or View.GUESSES
    if view == View.PLAIN or (view == View.MARKDOWN and (constrained or not screen.is_live)):
        return PlainView(screen)
    if view == View.MARKDOWN:
        return MarkdownView(screen)
    return WrappedView(screen) if screen.is_live and not constrained else ColouredView(screen)


def _pieces(
    step: ReplyRound, tokenizer: Tokenizer, explain: bool, still_thinking: bool
) -> Iterator[tuple[str, str, bool]]:
    """Text, its style, and whether it is thinking. A rejected guess stands before the token that beat it."""
    for pick, spans in zip_longest(step.round.picks, step.spans):
        if explain and pick and not pick.guess and (tokens := _rejected_line(step.round)):
            guessed = b"".join(map(tokenizer.piece, tokens)).decode(errors="replace").replace("\n", "↵")
            yield guessed, REJECTED, still_thinking or any(span.thinking for span in spans)
        for span in spans:
            yield span.text, "dim" if span.thinking else colour_of(span.source), span.thinking


def _rejected_line(round_: Round) -> list[int]:
    """The likeliest guesses from where the target went its own way."""
    tip, tokens = tuple(pick.token for pick in round_.picks[:-1]), list[int]()
    for guess in round_.guesses:
        if guess.path[:-1] == (*tip, *tokens):
            tokens.append(guess.token)
    return tokens


def _status(reply: Reply) -> str:
    return " · ".join([*pace(reply), f"{len(reply.token_ids)} tokens"])


def pace(reply: Reply) -> Iterator[str]:
    """Its speed and its share of accepted guesses, once there are any."""
    if reply.decode_seconds:
        yield f"{reply.tokens_per_second:.1f} tokens/s"
    if drafted := reply.statistics.drafted:
        yield f"{reply.statistics.accepted / drafted:.0%} of guesses accepted"
