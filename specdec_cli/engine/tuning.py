"""The constants that decide what is guessed. They affect only speed. `scripts/fit_policy.py` fits them."""

from dataclasses import dataclass


@dataclass
class Tuning:
    # The policy
    least_probability: float = 0.0067  # A path that is less likely than this is not considered.
    long_guess_probability: float = 0.3  # Only a path this likely may make a tree wider than is usual.
    sure_probability: float = 0.9  # After a guess this likely, other free drafters would only add doubt.
    rate_forgetting: float = 0.1  # how much of the past each step takes out of the rate of decoding
    # A guess must be expected to earn its row this many times over. The guesses that look best are more
    # often overrated than underrated, and where rows are dear, that would turn a small gain into a loss.
    row_margin: float = 1.15
    horizon: float = 128  # A draft must earn back the cost of catching up within this many tokens.
    catch_up_margin: float = 1.5  # It must earn that this many times over, since a reply may end early.
    catch_up_share: float = 0.4  # It leaves out older text rather than spend more of its earnings than this.
    shortened_acceptance: float = 0.85  # the share of its right guesses that a draft then still makes
    draft_follow_on: float = 0.75  # the worth of the further steps that a right guess opens
    draft_most_yield: float = 1.0  # tokens that asking about one node can be expected to gain
    sureness_power: float = 4.0  # The higher this is, the surer a free guess must be to spare a draft step.

    # Calibration
    prior_hits: float = 6.0  # A drafter's own probabilities are trusted as much as this many hits.
    prior_misses: float = 2.0  # Its doubt about its likeliest tokens is trusted as much as this many misses.
    calibration_forgetting: float = 0.02  # the share of a drafter's history that each token takes away
    agreement_power: float = 0.2  # These two say how much a second drafter's support raises a token's odds.
    agreement_scale: float = 4.0
    least_doubt: float = 0.01  # the probability that is always left for a token that nobody proposed

    # A draft model
    draft_temperature: float = 0.95
    # This is below 1, since top-p and min-p keep noise from lifting an unlikely token.
    draft_noise_weight: float = 0.6
    draft_least: float = 0.015  # A draft proposes no token that is less likely than this.

    # Lookup: for each length of match, how many sightings make it an even bet
    doubt_96: float = 0.015
    doubt_48: float = 0.03
    doubt_24: float = 0.06
    doubt_12: float = 0.12
    doubt_7: float = 0.22
    doubt_4: float = 0.35
    doubt_3: float = 0.8
    doubt_2: float = 1.2
    doubt_1: float = 5.0

    # Recycling: how often each kind of favourite includes the next token
    after_same_token: float = 0.17
    at_same_place: float = 0.2
    among_common: float = 0.2
    recycled_temperature: float = 1.6  # the favourites come from another context, so their order says less


TUNING = Tuning()
