"""What the drafters that run a model share: which questions pay, and how logits become a proposal."""

import math
from collections.abc import Callable

import numpy as np

from ..engine.calibration import softmax
from ..engine.drafter import Question
from ..engine.protocols import Logits
from ..engine.sampling import top_tokens
from ..engine.tree import Probabilities
from ..engine.tuning import TUNING

HEAD_ACCEPTANCE_RATE = 0.7  # A head is trained for its target, so it starts out trusted.
_CONSIDERED_TOKENS = 12
_ENOUGH_ALLOWED = 2  # Under a grammar, finding more allowed tokens than this is not worth a long search.


def paying_questions(questions: list[Question], step_seconds: Callable[[int], float]) -> list[Question]:
    """Return as many of the first questions as give the most worth, less the cost of their step."""
    gains = [0.0]
    worth = 0.0
    for count, question in enumerate(questions, 1):
        worth += question.worth
        gains.append(worth - step_seconds(count))
    return questions[: gains.index(max(gains))]


def proposal_from(logits: Logits, question: Question) -> Probabilities:
    """Rank the tokens as the target will, with the same penalties, constraint and noise."""
    sequence, node, _ = question
    rule = sequence.rule
    logits = rule.adjusted(logits, sequence.tokens, node.path, _ENOUGH_ALLOWED)
    best = top_tokens(logits, _CONSIDERED_TOKENS)
    if not len(best) or not math.isfinite(logits[best[0]]):
        return {}
    tokens = np.array(list({*best.tolist(), *node.probabilities}))  # It also rates other drafters' guesses.
    scores = logits[tokens]
    if rule.sampling.temp:
        scores += TUNING.draft_noise_weight * rule.noise(len(sequence.tokens) + node.depth, tokens)
    total = 1 - 2 * TUNING.least_doubt
    probabilities = softmax(tokens.tolist(), scores.tolist(), TUNING.draft_temperature, total)
    return {
        token: probability
        for token, probability in probabilities.items()
        if probability >= TUNING.draft_least or token in node.probabilities
    }
