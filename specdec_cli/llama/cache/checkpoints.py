"""Where in a prompt to keep a state, for a model that cannot go back to just any token."""

from collections.abc import Callable

# A template may spell a prompt's last few tokens differently once the reply is history, so the checkpoint
# that the next turn goes back to is made this far before the end.
PROMPT_MARGIN = 8
MOST_PER_PROMPT = 4  # `checkpoint_lengths` gives no more than this many.
_WORTH_A_CHECKPOINT = 128  # tokens that it would save. A state can take as much memory as a thousand tokens.
_ANSWER_HEADER_TOKENS = 32  # the most that a template writes after the last message
_QUESTION_TOKENS = 256  # In a long last message, this much of the end is the most likely to be rewritten.


def checkpoint_lengths(
    tokens: list[int],
    cached: int,
    ends_turn: Callable[[int], bool],
    parting: int,
    least_shared: int = _WORTH_A_CHECKPOINT,
) -> set[int]:
    """These serve the next turn, a new end of a long last message, and a last message that is replaced.

    Where this prompt parts from an earlier one, the next is likely to part too. So that length gets one as
    well, if it saves `least_shared` tokens.
    """
    near_end = len(tokens) - 1 - PROMPT_MARGIN
    lengths = {near_end}
    before_last_end = reversed(range(cached, len(tokens) - _ANSWER_HEADER_TOKENS))
    turn_start = next((index + 1 for index in before_last_end if ends_turn(tokens[index])), cached)
    if turn_start >= cached + _WORTH_A_CHECKPOINT:
        lengths.add(turn_start)
    if near_end - _QUESTION_TOKENS >= turn_start + 4 * _WORTH_A_CHECKPOINT:
        lengths.add(near_end - _QUESTION_TOKENS)
    if cached + least_shared <= parting < near_end:
        lengths.add(parting)
    return lengths
