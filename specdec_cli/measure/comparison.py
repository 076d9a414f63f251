"""One reply, plain against speculative, token by token and logit by logit."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..engine.protocols import Logits
from ..engine.rounds import Pick
from ..engine.sampling import Tokens, top_tokens
from ..llama.profile import Profile
from ..reply import Reply
from ..session import Session
from .statistics import log_probabilities

ROUNDING, FAULT, RELAXED = "rounding", "fault", "relaxed"
_KEPT_LOGITS = 32
_ROUNDING_ALLOWANCE = 5  # times what the first-use check saw on its dozen tokens


class _Record(NamedTuple):
    token: int
    lawful: bool  # the token rule gives this token for the logits that it was picked from
    changed: bool
    top: Tokens
    logits: Logits  # of `top`


@dataclass
class Comparison:
    compared: int = 0
    divergence: dict[str, Any] | None = None
    changed: int = 0
    log_probabilities: dict[str, list[float]] = field(
        default_factory=lambda: {"plain": [], "speculative": []}
    )


def compare(
    plain: Session, speculative: Session, prompt: str, request: dict[str, Any], relaxed: float | None
) -> Comparison:
    result, records, profile = Comparison(), [], plain.target.profile
    reply = speculative.generate(prompt, **request, relaxed=relaxed)
    for position, pick in _picks(reply, result.log_probabilities["speculative"]):
        top = top_tokens(pick.logits, _KEPT_LOGITS)
        lawful = reply.rule.pick(pick.logits, position) == pick.token
        records.append(_Record(pick.token, lawful, pick.changed and bool(relaxed), top, pick.logits[top]))
    result.changed = reply.statistics.changed

    reply = plain.generate(prompt, **request)
    for index, (position, pick) in enumerate(_picks(reply, result.log_probabilities["plain"])):
        if result.divergence or index >= len(records):
            continue
        result.compared += 1
        other = records[index]
        drift = float(np.abs(pick.logits[other.top] - other.logits).max())
        if not (verdict := _judge(pick, other, drift, profile)):
            continue
        kind, cause = verdict
        before = b"".join(plain.tokenizer.piece(each.token) for each in records[max(index - 8, 0) : index])
        pair = np.array([pick.token, other.token])
        scores = pick.logits[pair] + reply.rule.noise(position, pair)
        result.divergence = {
            "kind": kind,
            "cause": cause,
            "index": index,
            "before": before.decode(errors="replace"),
            "plain": {"id": pick.token, "text": plain.tokenizer.spelling(pick.token)},
            "speculative": {"id": other.token, "text": plain.tokenizer.spelling(other.token)},
            "margin": float(np.nan_to_num(scores[0] - scores[1])),
            "logit_difference": float(np.nan_to_num(drift)),
        }
    return result


def _judge(plain: Pick, speculative: _Record, drift: float, profile: Profile) -> tuple[str, str] | None:
    """The kind and the cause of what went differently, if anything did."""
    rounding = max(profile.rounding, 0.02 * float(np.ptp(speculative.logits)))
    if not drift <= (0.0 if profile.width_invariant else _ROUNDING_ALLOWANCE * rounding):
        return FAULT, "the target's logits differ, so its cache or kernels are at fault"
    if not (speculative.lawful or speculative.changed):
        return FAULT, "a token was accepted that the target did not pick"
    if speculative.token == plain.token:
        return None
    if speculative.changed:
        return RELAXED, "a guess was let through"
    return ROUNDING, "a near-tie fell the other way"


def _picks(reply: Reply, log_probability: list[float]) -> Iterator[tuple[int, Pick]]:
    """Each pick with its position in the text, noting the target's log-probability of it."""
    for step in reply.steps:
        for pick in step.round.picks:
            yield reply.prompt_tokens + len(log_probability), pick
            log_probability.append(float(log_probabilities(pick.logits)[pick.token]))
