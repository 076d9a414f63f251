"""What a pass costs at each width: a stored curve, optionally corrected by what this run measures.

A narrow pass waits for memory and a wide one for arithmetic. The two speeds drift apart, as other programs
come and go or the text grows, so each has its own correction.
"""

import math
from collections.abc import Mapping

import numpy as np

from .protocols import MAX_WIDTH

_SHARPNESS = 8  # of the curve's knee, where arithmetic takes over from memory
_FIRST_COVARIANCE = (0.12, 0.05, 0.08)  # of the corrections: memory's own, the joint one, and arithmetic's
_DRIFT = 0.02  # how far each pass takes the covariance back towards that
_KEPT = 0.998  # of a correction in each pass, so that one which no pass tests does not wander off
_NOISE = 0.08**2  # the variance of the logarithm of a pass's time


class Costs:
    def __init__(
        self,
        measured: Mapping[int, float],
        checkpoint: float | None = None,
        rebuild: float = 0.0,
        adaptive: bool = False,
    ) -> None:
        self.checkpoint = checkpoint  # seconds to save and restore, if a rejection means replaying tokens
        self.rebuild = rebuild  # the part of a pass that is saved when its width is the last one's
        widths, seconds = zip(*sorted(measured.items()))
        self._stored: list[float] = np.interp(range(MAX_WIDTH + 1), widths, seconds).tolist()
        self._corrections = _Corrections(self._stored) if adaptive else None
        self._seconds = self._corrections.hoped_curve() if self._corrections else self._stored

    @property
    def per_token(self) -> float:
        """In a wide pass."""
        return self.seconds(MAX_WIDTH) / MAX_WIDTH

    @property
    def slowdown(self) -> float:
        """Of passes now, against the stored curve."""
        return self.seconds(1) / self._stored[1]

    def seconds(self, width: int) -> float:
        return self._seconds[width] if width <= MAX_WIDTH else _on_wide_line(self._seconds, width)

    def observe(self, width: int, seconds: float) -> None:
        if self._corrections and width <= MAX_WIDTH:
            self._corrections.update(width, seconds)
            self._seconds = self._corrections.hoped_curve()


class _Corrections:
    """A Kalman filter over the logarithms of two slowdowns: of memory, and of arithmetic."""

    def __init__(self, stored: list[float]) -> None:
        self._stored, self._covariance = stored, _FIRST_COVARIANCE
        self._memory = self._arithmetic = 0.0
        # How far each width is bound by memory. Arithmetic follows the line that wide passes lie on.
        self._bound = [
            1 / (1 + (max(_on_wide_line(stored, width), 0.0) / stored[1]) ** _SHARPNESS)
            for width in range(len(stored))
        ]

    def hoped_curve(self) -> list[float]:
        """With memory as fast as it may well be.

        If that is wrong, the next narrow pass shows it. The opposite mistake keeps passes wide, and lasts.
        """
        memory = math.exp(_SHARPNESS * (self._memory - math.sqrt(self._covariance[0])))
        arithmetic = math.exp(_SHARPNESS * self._arithmetic)
        return [
            seconds * (bound * memory + (1 - bound) * arithmetic) ** (1 / _SHARPNESS)
            for seconds, bound in zip(self._stored, self._bound)
        ]

    def update(self, width: int, seconds: float) -> None:
        waiting = self._bound[width] * math.exp(_SHARPNESS * self._memory)
        total = waiting + (1 - self._bound[width]) * math.exp(_SHARPNESS * self._arithmetic)
        ratio = seconds / (self._stored[width] * total ** (1 / _SHARPNESS))
        surprise, blame = math.log(min(max(ratio, 0.25), 1.5)), waiting / total  # a stall is no trend
        first, joint, second = (
            now + _DRIFT * (each - now) for now, each in zip(self._covariance, _FIRST_COVARIANCE)
        )
        of_memory, of_arithmetic = first * blame + joint * (1 - blame), joint * blame + second * (1 - blame)
        variance = of_memory * blame + of_arithmetic * (1 - blame) + _NOISE
        self._memory = self._memory * _KEPT + of_memory / variance * surprise
        self._arithmetic = self._arithmetic * _KEPT + of_arithmetic / variance * surprise
        self._covariance = (
            first - of_memory**2 / variance,
            joint - of_memory * of_arithmetic / variance,
            second - of_arithmetic**2 / variance,
        )


def _on_wide_line(curve: list[float], width: int) -> float:
    slope = (curve[MAX_WIDTH] - curve[MAX_WIDTH // 2]) / (MAX_WIDTH // 2)
    return curve[MAX_WIDTH] + slope * (width - MAX_WIDTH)
