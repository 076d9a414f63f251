"""How likely the target found each token, before any sampling option or constraint."""

from typing import NamedTuple

from ..engine.protocols import Logits
from ..engine.sampling import log_probabilities, top_tokens
from ..llama.binding.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # This stands in for minus infinity and NaN, which JSON cannot hold.


class Logprob(NamedTuple):
    piece: bytes  # a token may be part of a character
    logprob: float
    top: tuple[Logprob, ...] = ()  # the likeliest tokens in its place


def logprob_of(token: int, logits: Logits, top: int, tokenizer: Tokenizer) -> Logprob:
    """Return the token's log probability, with those of the `top` likeliest tokens in its place."""
    logprobs = log_probabilities(logits)

    def entry(candidate: int) -> Logprob:
        piece = tokenizer.piece(candidate, control=True)
        logprob = float(logprobs[candidate])
        return Logprob(piece, logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB)

    likeliest = top_tokens(logits, top).tolist() if top else []
    return entry(token)._replace(top=tuple(map(entry, likeliest)))
