"""What a pass costs at each width: a stored curve, optionally corrected by what this run measures."""

from collections.abc import Mapping

import numpy as np

from .protocols import MAX_WIDTH

_MEMORY = 0.95  # weight that past passes keep after each new one
_TILTED = 8  # wider passes are too rare to say more about the slope
_SLOPE_STIFFNESS = 20.0  # timing noise must not tilt the curve


class Costs:
    def __init__(
        self,
        measured: Mapping[int, float],
        checkpoint: float | None = None,
        rebuild: float = 0.0,
        adaptive: bool = False,
        novelty: float = 0.0,
    ) -> None:
        self.checkpoint = checkpoint  # seconds to save and restore, if a rejection means replaying tokens
        self.rebuild = rebuild  # the part of a pass that is saved when its width is the last one's
        self._adaptive, self._novelty, self._seen = adaptive, novelty, {1}
        widths, seconds = zip(*sorted(measured.items()))
        self._stored: list[float] = np.interp(range(MAX_WIDTH + 1), widths, seconds).tolist()
        # A longer context, or a machine busier or idler than it was, multiplies the curve by a line in width.
        self._factor, self._slope = 1.0, 0.0
        self._sums = [0.5, 1.0, 2.0, 0.5, 1.0]  # as if half a pass of width 2 had cost what is stored

    @property
    def per_token(self) -> float:
        """In a wide pass."""
        return self.seconds(MAX_WIDTH) / MAX_WIDTH

    @property
    def slowdown(self) -> float:
        """Of passes now, against the stored curve."""
        return self.seconds(1) / self._stored[1]

    def seconds(self, width: int) -> float:
        if width > MAX_WIDTH:
            slope = (self.seconds(MAX_WIDTH) - self.seconds(MAX_WIDTH // 2)) / (MAX_WIDTH // 2)
            return self.seconds(MAX_WIDTH) + slope * (width - MAX_WIDTH)
        return self._stored[width] * (self._factor + self._slope * min(width, _TILTED))

    def first_use(self, width: int) -> float:
        """What a pass costs more if none has had its width yet."""
        return 0.0 if width in self._seen else self._novelty

    def observe(self, width: int, seconds: float) -> None:
        self._seen.add(width)
        if not self._adaptive or width > MAX_WIDTH:
            return
        expected = self.seconds(width)
        ratio = min(max(seconds, expected / 4), expected * 1.5) / self._stored[width]  # a stall is no trend
        width = min(width, _TILTED)
        terms = (1.0, width, width * width, ratio, width * ratio)
        self._sums = [old * _MEMORY + new for old, new in zip(self._sums, terms)]
        count, widths, squares, ratios, products = self._sums
        slope = (products - widths * ratios / count) / (squares - widths * widths / count + _SLOPE_STIFFNESS)
        steepest = ratios / count / 16
        self._slope = min(max(slope, -steepest), steepest)
        self._factor = (ratios - self._slope * widths) / count
