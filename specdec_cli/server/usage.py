"""The counts of tokens that a response and the log report for a request."""

from typing import NamedTuple

from ..api.reply import Reply


class TokenCounts(NamedTuple):
    prompt: int
    cached: int  # those of the prompt that did not have to be evaluated
    generated: int


def count_tokens(replies: list[Reply], prompts: int) -> TokenCounts:
    """The replies come prompt by prompt. A prompt counts once, however many choices it has."""
    choices_per_prompt = len(replies) // prompts
    first_choices = replies[::choices_per_prompt]
    return TokenCounts(
        prompt=sum(reply.prompt_tokens for reply in first_choices),
        cached=sum(reply.cached_tokens for reply in first_choices),
        generated=sum(len(reply.token_ids) for reply in replies),
    )
