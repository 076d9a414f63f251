"""One reply, plain against speculative, token by token and logit by logit."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..api.reply import Reply
from ..api.request import Request
from ..api.session import Session
from ..drafters.scripted import ScriptedDrafter
from ..engine.protocols import Logits
from ..engine.rounds import Pick
from ..engine.sampling import Tokens, log_probabilities, top_tokens
from ..llama.first_use.profile import Profile

ROUNDING, FAULT, RELAXED = "rounding", "fault", "relaxed"
_KEPT_LOGITS = 32
_ROUNDING_ALLOWANCE = 5  # times what the first-use check saw on its dozen tokens


class _Record(NamedTuple):
    """A pick of plain decoding."""

    token: int
    top: Tokens
    logits: Logits  # of `top`


@dataclass
class Token:
    id: int
    text: str


@dataclass
class Divergence:
    kind: str
    cause: str
    prompt: str  # its file and line
    temp: float
    seed: int
    index: int
    before: str
    plain: Token
    speculative: Token
    margin: float
    logit_difference: float


@dataclass
class Comparison:
    compared: int = 0
    accepted: int = 0
    rejected: int = 0
    divergence: Divergence | None = None
    changed: int = 0
    log_probabilities: dict[str, list[float]] = field(
        default_factory=lambda: {"plain": [], "speculative": []}
    )


def compare(plain: Session, speculative: Session, request: Request, place: str, force: bool) -> Comparison:
    """With `force`, right and wrong guesses are made even where the policy would make none."""
    result, records, tokenizer = Comparison(), [], plain.tokenizer
    reply = plain.submit(replace(request, relaxed=None))
    for _, pick in _picks(reply, result.log_probabilities["plain"]):
        top = np.union1d(top_tokens(pick.logits, _KEPT_LOGITS), [pick.token])
        records.append(_Record(pick.token, top, pick.logits[top]))

    tester = partial(ScriptedDrafter, reply.token_ids, tokenizer.size) if force else None
    reply = speculative.submit(request, tester)
    for index, (position, pick) in enumerate(_picks(reply, result.log_probabilities["speculative"])):
        if result.divergence or index >= len(records):
            continue
        result.compared += 1
        record = records[index]
        moved = pick.logits[record.top] - record.logits
        # Near the end of a grammar's short list, rounding decides which tokens are on it.
        drift = float(np.abs(moved[moved != -np.inf]).max(initial=0.0))
        lawful = reply.rule.pick(pick.logits, position) == pick.token
        changed = pick.changed and request.relaxed is not None
        if not (verdict := _judge(record, pick.token, lawful, changed, drift, plain.target.profile)):
            continue
        before = b"".join(tokenizer.piece(each.token) for each in records[max(index - 8, 0) : index])
        pair, known = np.array([record.token, pick.token]), dict(zip(record.top.tolist(), record.logits))
        logits = np.array([known.get(token, record.logits.min()) for token in pair.tolist()])
        scores = logits + reply.rule.noise(position, pair)
        result.divergence = Divergence(
            *verdict,
            prompt=place,
            temp=reply.rule.sampling.temp,
            seed=reply.seed,
            index=index,
            before=before.decode(errors="replace"),
            plain=Token(record.token, tokenizer.spelling(record.token)),
            speculative=Token(pick.token, tokenizer.spelling(pick.token)),
            margin=float(np.nan_to_num(scores[0] - scores[1])),
            logit_difference=float(np.nan_to_num(drift)),
        )
    statistics = reply.statistics
    result.accepted, result.rejected = statistics.accepted, statistics.drafted - statistics.accepted
    result.changed = statistics.changed
    return result


def _judge(
    plain: _Record, token: int, lawful: bool, changed: bool, drift: float, profile: Profile
) -> tuple[str, str] | None:
    """The kind and the cause of what went differently, if anything did.

    A token is `lawful` if the token rule gives it for the logits that it was picked from.
    """
    rounding = max(profile.rounding, 0.02 * float(np.ptp(plain.logits)))
    if not drift <= (0.0 if profile.width_invariant else _ROUNDING_ALLOWANCE * rounding):
        return FAULT, "the target's logits differ, so its cache or kernels are at fault"
    if not (lawful or changed):
        return FAULT, "a token was accepted that the target did not pick"
    if token == plain.token:
        return None
    if changed:
        return RELAXED, "a guess was let through"
    if profile.width_invariant:
        return FAULT, "the target picked another token, though its best logits are the same"
    return ROUNDING, "a near-tie fell the other way"


def _picks(reply: Reply, log_probability: list[float]) -> Iterator[tuple[int, Pick]]:
    """Each pick with its position in the text, noting the target's log-probability of it."""
    for step in reply.rounds():
        for pick in step.round.picks:
            yield reply.prompt_tokens + len(log_probability), pick
            log_probability.append(float(log_probabilities(pick.logits)[pick.token]))
