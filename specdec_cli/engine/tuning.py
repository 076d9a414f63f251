"""The constants that decide what is guessed. None can change the text. `scripts/fit_policy.py` fits them."""

from dataclasses import dataclass


@dataclass
class Tuning:
    # The policy
    least_probability: float = 0.0067  # of a path that is considered at all
    rate_forgetting: float = 0.1  # how much of the past each step takes out of the rate of decoding
    horizon: float = 128  # tokens over which a draft must earn back its catching up
    catch_up_margin: float = 1.5  # times over, since a reply may end early
    draft_follow_on: float = 0.75  # the worth of the further steps that a right guess opens
    draft_most_yield: float = 1.0  # tokens that asking about one node can be expected to gain
    sureness_power: float = 4.0  # the higher, the surer a free guess must be to spare the draft a step

    # Calibration
    prior_hits: float = 6.0  # the weight of taking a drafter at its word
    calibration_forgetting: float = 0.02  # for each token
    agreement_power: float = 0.2  # these two say how much a second drafter's support raises a token's odds
    agreement_scale: float = 4.0
    least_doubt: float = 0.01  # the probability that is always left for a token that nobody proposed

    # A draft model
    draft_temperature: float = 0.95
    draft_noise_weight: float = (
        0.6  # below 1, since top-p and min-p keep noise from lifting an unlikely token
    )
    draft_least: float = 0.015  # probability of a token that it proposes

    # Lookup: for each length of match, how many sightings make it an even bet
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
