"""Showing a reply as it is generated."""

import sys
from collections.abc import Iterator

from ..api.reply import Reply, ReplyRound
from ..api.session import Session
from ..drafters import COLOURS
from ..engine.rounds import Round
from ..llama.tokenizer import Tokenizer
from .console import ConsoleReporter, err, out
from .screen import REJECTED, Screen
from .trace import Trace


def show_reply(
    session: Session,
    reply: Reply,
    reporter: ConsoleReporter,
    explain: bool,
    trace: Trace | None,
    answer: bool = True,
) -> None:
    """The answer goes to stdout, if it is wanted; thinking and explanations go to stderr."""
    on_screen = answer and sys.stdout.isatty()
    aside = Screen(err, with_status=False)
    main = Screen(out, with_status=sys.stderr.isatty()) if on_screen else aside
    try:
        for step in reply.rounds():
            reporter.clear()
            if trace:
                trace.write(step.round, reply.statistics.rounds, session.tokenizer)
            for text, style, thinking in _pieces(step, session.tokenizer, explain, not reply.has_text):
                if thinking:
                    aside.write(text, style)
                    continue
                if on_screen or not explain:
                    aside.end_line()
                if on_screen or explain:
                    main.write(text, style)
                if answer and not on_screen and style != REJECTED:
                    sys.stdout.write(text)
            aside.flush()
            if not on_screen:
                sys.stdout.flush()
            elif reply.has_text:
                main.flush(_status(reply))
    finally:
        reporter.clear()
        for screen in (aside, main):
            screen.end_line()
            screen.flush()
        piped = answer and not on_screen and (reply.has_text or reply.finish_reason)
        if piped and not reply.text.endswith("\n"):
            print(flush=True)


def _pieces(
    step: ReplyRound, tokenizer: Tokenizer, explain: bool, still_thinking: bool
) -> Iterator[tuple[str, str, bool]]:
    """Text, its style, and whether it is thinking. A rejected guess stands before the token that beat it."""
    for pick, spans in zip(step.round.picks, step.spans):
        if explain and not pick.guess and (tokens := _rejected_line(step.round)):
            guessed = b"".join(map(tokenizer.piece, tokens)).decode(errors="replace").replace("\n", "↵")
            yield guessed, REJECTED, still_thinking or any(span.thinking for span in spans)
        for span in spans:
            yield span.text, "dim" if span.thinking else COLOURS[span.source], span.thinking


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
