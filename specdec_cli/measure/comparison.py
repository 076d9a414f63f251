"""Comparing the tokens and logits of one reply, decoded plainly and with speculation."""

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
from ..engine.rule import TokenRule
from ..engine.sampling import Tokens, log_probabilities, top_tokens
from ..llama.first_use.profile import Profile

# The kinds of divergence.
ROUNDING = "rounding"
FAULT = "fault"
RELAXED = "relaxed"

_KEPT_LOGITS = 32
_TOKENS_SHOWN_BEFORE = 8
_ROUNDING_ALLOWANCE = 5  # Logits may move this many times as far as in the short first-use check.


class _PlainPick(NamedTuple):
    """A token that plain decoding picked, with the likeliest tokens at its place and their logits."""

    token: int
    top: Tokens
    logits: Logits


@dataclass
class Token:
    id: int
    text: str


@dataclass
class Divergence:
    """The first place where a speculative reply differs from the plain one."""

    kind: str
    cause: str
    prompt: str  # The prompt's file and line.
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
    """Decode the request both ways, and find the first difference.

    With `force`, right and wrong guesses are made even where the policy would make none.
    """
    result = Comparison()
    tokenizer = plain.tokenizer
    plain_reply = plain.submit(replace(request, relaxed=None))
    plain_picks = []
    for _, pick in _picks(plain_reply, result.log_probabilities["plain"]):
        top = np.union1d(top_tokens(pick.logits, _KEPT_LOGITS), [pick.token])
        plain_picks.append(_PlainPick(pick.token, top, pick.logits[top]))

    tester = partial(ScriptedDrafter, plain_reply.token_ids, tokenizer.size) if force else None
    reply = speculative.submit(request, tester)
    for index, (position, pick) in enumerate(_picks(reply, result.log_probabilities["speculative"])):
        if result.divergence or index >= len(plain_picks):
            continue
        result.compared += 1
        expected = plain_picks[index]
        drift = _drift(expected, pick)
        follows_rule = reply.rule.pick(pick.logits, position) == pick.token
        changed = pick.changed and request.relaxed is not None
        verdict = _judge(expected, pick.token, follows_rule, changed, drift, plain.target.profile)
        if not verdict:
            continue
        earlier_picks = plain_picks[max(index - _TOKENS_SHOWN_BEFORE, 0) : index]
        before = b"".join(tokenizer.piece(earlier.token) for earlier in earlier_picks)
        result.divergence = Divergence(
            *verdict,
            prompt=place,
            temp=reply.rule.sampling.temp,
            seed=reply.seed,
            index=index,
            before=before.decode(errors="replace"),
            plain=Token(expected.token, tokenizer.spelling(expected.token)),
            speculative=Token(pick.token, tokenizer.spelling(pick.token)),
            margin=_margin(expected, pick.token, reply.rule, position),
            logit_difference=float(np.nan_to_num(drift)),
        )
    statistics = reply.statistics
    result.accepted = statistics.accepted
    result.rejected = statistics.drafted - statistics.accepted
    result.changed = statistics.changed
    return result


def _drift(plain: _PlainPick, pick: Pick) -> float:
    """The largest change in the logit of a likely token."""
    moved = pick.logits[plain.top] - plain.logits
    # Near the end of a grammar's short list, rounding decides which tokens are on it.
    return float(np.abs(moved[moved != -np.inf]).max(initial=0.0))


def _margin(plain: _PlainPick, other_token: int, rule: TokenRule, position: int) -> float:
    """By how much plain decoding's token beat the other, with the sampling noise included."""
    known = dict(zip(plain.top.tolist(), plain.logits))
    logits = np.array([known[plain.token], known.get(other_token, plain.logits.min())])
    scores = logits + rule.noise(position, np.array([plain.token, other_token]))
    return float(np.nan_to_num(scores[0] - scores[1]))


def _judge(
    plain: _PlainPick, token: int, follows_rule: bool, changed: bool, drift: float, profile: Profile
) -> tuple[str, str] | None:
    """The kind and the cause of what went differently, if anything did.

    `follows_rule` says whether the token rule gives this token for the logits that it was picked from.
    """
    rounding = max(profile.rounding, 0.02 * float(np.ptp(plain.logits)))
    allowed_drift = 0.0 if profile.width_invariant else _ROUNDING_ALLOWANCE * rounding
    if not drift <= allowed_drift:  # Written this way, it catches NaN too.
        return FAULT, "the target's logits differ, so its cache or kernels are at fault"
    if not (follows_rule or changed):
        return FAULT, "a token was accepted that the target did not pick"
    if token == plain.token:
        return None
    if changed:
        return RELAXED, "a guess was let through"
    if profile.width_invariant:
        return FAULT, "the target picked another token, though its best logits are the same"
    return ROUNDING, "a near-tie fell the other way"


def _picks(reply: Reply, log_probability: list[float]) -> Iterator[tuple[int, Pick]]:
    """Yield each pick with its position in the text, and append its log-probability to the list."""
    for step in reply.rounds():
        for pick in step.round.picks:
            yield reply.prompt_tokens + len(log_probability), pick
            log_probability.append(float(log_probabilities(pick.logits)[pick.token]))
