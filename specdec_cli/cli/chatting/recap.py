"""Showing where a conversation stood, when it is taken up again."""

from collections.abc import Sequence

from ...text.messages import Message, checked_messages, text_of
from ..arguments.options import View
from ..terminal.console import is_quiet, say
from ..terminal.editor import PROMPT
from ..terminal.live import show_earlier_answer

# A question may begin with a whole file, so only its end is shown.
_QUESTION_LINES = 4
_QUESTION_CHARACTERS = 300


def questions_among(messages: Sequence[Message]) -> list[str]:
    return [text_of(message) for message in checked_messages(messages) if message["role"] == "user"]


def show_exchange(exchange: Sequence[Message], view: View) -> None:
    if is_quiet() or not exchange:
        return
    question, *others = checked_messages(exchange)
    whole = text_of(question).strip()
    end = "\n".join(whole[-_QUESTION_CHARACTERS:].split("\n")[-_QUESTION_LINES:])
    for line in (end if end == whole else f"…{end}").split("\n"):
        say(PROMPT + line, "bold")
    answers = [text_of(message) for message in others if message["role"] == "assistant"]
    if answers:
        show_earlier_answer(answers[-1], view)
