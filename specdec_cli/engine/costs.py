"""What a pass costs at each width: a stored curve, optionally corrected by what this run measures.

A narrow pass waits for memory and a wide one for arithmetic. The two speeds drift apart, as other programs
come and go, so each has its own correction. Attention comes on top.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .attention_costs import AttentionCosts
from .expert_costs import ExpertCosts
from .protocols import MAX_WIDTH


class _Covariance(NamedTuple):
    """How uncertain the two corrections are."""

    memory: float
    joint: float
    arithmetic: float


_SHARPNESS = 8  # how abruptly arithmetic takes over from memory as passes get wider
_FIRST_COVARIANCE = _Covariance(memory=0.12, joint=0.05, arithmetic=0.08)
_DRIFT = 0.02  # how far each pass moves the covariance back towards its first value
_KEPT = 0.998  # A correction fades a little in each pass, so that one which no pass tests cannot wander off.
_NOISE = 0.08**2  # the variance of the logarithm of a pass's time
# A pass may stall by chance, so its time counts only within these multiples of the expected time.
_LEAST_RATIO = 0.25
_MOST_RATIO = 1.5


class Costs:
    def __init__(
        self,
        measured: Mapping[int, float],
        checkpoint: float | None = None,
        rebuild: float = 0.0,
        adaptive: bool = False,
        experts: ExpertCosts | None = None,
    ) -> None:
        self.checkpoint = checkpoint  # seconds to save and restore, if a rejection means replaying tokens
        self.rebuild = rebuild  # the part of a pass that is saved when its width is the last one's
        widths, seconds = zip(*sorted(measured.items()))
        self._stored: list[float] = np.interp(range(MAX_WIDTH + 1), widths, seconds).tolist()
        self._experts = experts
        self._attention = AttentionCosts()
        self._corrections = _Corrections(self._stored) if adaptive else None
        self._seconds = self._corrections.optimistic_curve() if self._corrections else self._stored

    @property
    def per_token(self) -> float:
        """The seconds that one token costs in a wide pass."""
        return self.seconds(MAX_WIDTH) / MAX_WIDTH

    @property
    def slowdown(self) -> float:
        """How many times longer the weights take now than the stored curve says, in a pass of one token."""
        return self._seconds[1] / self._stored[1]

    def seconds(self, width: int) -> float:
        for_weights = self._seconds[width] if width <= MAX_WIDTH else _on_wide_line(self._seconds, width)
        return for_weights + self._attention.seconds(width)

    def observe(
        self, width: int, seconds: float, expert_bytes: int = 0, attention_seconds: float = 0
    ) -> None:
        if not self._corrections:
            return
        self._attention.observe(width, attention_seconds)
        if width > MAX_WIDTH:
            return
        seconds -= attention_seconds
        if self._experts:  # The corrections are left only what the experts do not explain.
            seconds /= self._factor(width, self._experts.observe(width, expert_bytes))
        self._corrections.update(width, seconds)
        self._seconds = self._corrections.optimistic_curve()
        if self._experts:
            for other in range(MAX_WIDTH + 1):
                self._seconds[other] *= self._factor(other, self._experts.expected_change(other))

    def _factor(self, width: int, change: float) -> float:
        """A change of seconds as a factor on the stored curve, where no pass is cheaper than one row's."""
        return max(self._stored[width] + change, self._stored[1]) / self._stored[width]


class _Corrections:
    """A Kalman filter over the logarithms of two slowdowns: of memory, and of arithmetic."""

    def __init__(self, stored: list[float]) -> None:
        self._stored = stored
        self._covariance = _FIRST_COVARIANCE
        self._memory = 0.0
        self._arithmetic = 0.0
        self._memory_shares = [_memory_share(stored, width) for width in range(len(stored))]

    def optimistic_curve(self) -> list[float]:
        """Return the pass costs if memory is one standard deviation faster than estimated.

        Too low a cost makes the policy try a narrow pass, which corrects it. Too high a cost would keep
        passes wide, and then nothing would correct it.
        """
        memory = math.exp(_SHARPNESS * (self._memory - math.sqrt(self._covariance.memory)))
        arithmetic = math.exp(_SHARPNESS * self._arithmetic)
        return [
            seconds * (share * memory + (1 - share) * arithmetic) ** (1 / _SHARPNESS)
            for seconds, share in zip(self._stored, self._memory_shares)
        ]

    def update(self, width: int, seconds: float) -> None:
        share = self._memory_shares[width]
        memory_term = share * math.exp(_SHARPNESS * self._memory)
        arithmetic_term = (1 - share) * math.exp(_SHARPNESS * self._arithmetic)
        total = memory_term + arithmetic_term
        expected_seconds = self._stored[width] * total ** (1 / _SHARPNESS)
        surprise = math.log(min(max(seconds / expected_seconds, _LEAST_RATIO), _MOST_RATIO))

        # The weights say how much this pass's time depends on each correction.
        memory_weight = memory_term / total
        arithmetic_weight = 1 - memory_weight
        prior = self._drifted_covariance()
        with_memory = prior.memory * memory_weight + prior.joint * arithmetic_weight
        with_arithmetic = prior.joint * memory_weight + prior.arithmetic * arithmetic_weight
        variance = with_memory * memory_weight + with_arithmetic * arithmetic_weight + _NOISE

        self._memory = self._memory * _KEPT + with_memory / variance * surprise
        self._arithmetic = self._arithmetic * _KEPT + with_arithmetic / variance * surprise
        self._covariance = _Covariance(
            memory=prior.memory - with_memory**2 / variance,
            joint=prior.joint - with_memory * with_arithmetic / variance,
            arithmetic=prior.arithmetic - with_arithmetic**2 / variance,
        )

    def _drifted_covariance(self) -> _Covariance:
        pairs = zip(self._covariance, _FIRST_COVARIANCE)
        return _Covariance._make(now + _DRIFT * (first - now) for now, first in pairs)


def _memory_share(curve: list[float], width: int) -> float:
    """Return how far a pass of this width is limited by memory (1) rather than by arithmetic (0)."""
    arithmetic_seconds = max(_on_wide_line(curve, width), 0.0)
    return 1 / (1 + (arithmetic_seconds / curve[1]) ** _SHARPNESS)


def _on_wide_line(curve: list[float], width: int) -> float:
    """Return the seconds at this width on the straight line through the costs of wide passes."""
    slope = (curve[MAX_WIDTH] - curve[MAX_WIDTH // 2]) / (MAX_WIDTH // 2)
    return curve[MAX_WIDTH] + slope * (width - MAX_WIDTH)
