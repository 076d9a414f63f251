"""How likely the target found each token, before any sampling option or constraint."""

from typing import NamedTuple

from ..engine.protocols import Logits
from ..engine.sampling import log_probabilities, top_tokens
from ..llama.binding.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no infinity, and no NaN


class Logprob(NamedTuple):
    piece: bytes  # a token may be part of a character
    logprob: float
    top: tuple[Logprob, ...] = ()  # the likeliest tokens in its place


def logprob_of(token: int, logits: Logits, top: int, tokenizer: Tokenizer) -> Logprob:
    logprobs = log_probabilities(logits)

    def rated(candidate: int) -> Logprob:
        logprob = float(logprobs[candidate])
        return Logprob(tokenizer.piece(candidate, control=True), logprob if logprob > _LEAST else _LEAST)

    return rated(token)._replace(top=tuple(map(rated, top_tokens(logits, top).tolist())) if top else ())
