"""What a pass costs at each width: a stored curve, optionally corrected by what this run measures."""

from collections.abc import Mapping

import numpy as np

from .protocols import MAX_WIDTH

_MEMORY = 0.95  # weight that past passes keep after each new one
_SLOPE_STIFFNESS = 30.0  # timing noise must not bend the curve


class Costs:
    def __init__(
        self, measured: Mapping[int, float], checkpoint: float | None = None, adaptive: bool = False
    ):
        self.checkpoint = checkpoint  # seconds to save and restore, if a rejection means replaying tokens
        self.adaptive = adaptive
        widths = sorted(measured)
        self._stored: list[float] = np.interp(
            range(MAX_WIDTH + 1), widths, [measured[w] for w in widths]
        ).tolist()
        self.per_token = self._stored[-1] / MAX_WIDTH  # in a wide pass
        # A longer context adds a cost to each pass and one to each token: fit both to the errors.
        self._offset = self._slope = 0.0
        self._sums = [1.0, 0.0, 0.0, 0.0, 0.0]

    def seconds(self, width: int) -> float:
        stored = self._stored[width] if width <= MAX_WIDTH else width * self.per_token
        return max(stored + self._offset + self._slope * width, stored / 4)

    def observe(self, width: int, seconds: float) -> None:
        if not self.adaptive or width > MAX_WIDTH:
            return
        expected = self.seconds(width)
        error = min(max(seconds, expected / 1.5), expected * 1.5) - self._stored[width]
        terms = (1.0, width, width * width, error, width * error)
        self._sums = [old * _MEMORY + new for old, new in zip(self._sums, terms)]
        count, widths, squares, errors, products = self._sums
        slope = (products - widths * errors / count) / (squares - widths * widths / count + _SLOPE_STIFFNESS)
        self._slope = max(slope, -self.per_token / 4)
        self._offset = (errors - self._slope * widths) / count
