"""What attention adds to a pass. It grows with the text, which the stored curve knows nothing of.

The kernels time it apart from the rest. It is a line in the width: the cells are read once, and then each row
pays for its own products, even while the weights would take another row for nothing.
"""

from .protocols import MAX_WIDTH

_KEPT = 0.85  # the share of the past that is left after each pass
_READING_ROWS = 2.0  # Until widths have varied, reading the cells is taken to cost as much as this many rows.
_PRIOR_VARIANCE = 1.0  # That belief weighs as much as widths that vary by this much.


class AttentionCosts:
    def __init__(self) -> None:
        self._has_seen_narrow = False
        # Running means of recent passes, and the second moments that a fitted line needs.
        self._width = 1.0
        self._seconds = 0.0
        self._variance = 0.0
        self._covariance = 0.0
        self._row_seconds = 0.0

    def seconds(self, width: int) -> float:
        return max(self._seconds + self._row_seconds * (width - self._width), 0.0)

    def observe(self, width: int, seconds: float) -> None:
        if not self._has_seen_narrow:
            # The passes of a prompt give the first estimate, which is scaled to a pass of one row.
            self._seconds = seconds * (1 + _READING_ROWS) / (width + _READING_ROWS)
        elif width > MAX_WIDTH:
            return  # It is mostly another sequence's prompt.
        else:
            wider = width - self._width
            slower = min(seconds, 2 * self.seconds(width) or seconds) - self._seconds  # A pass may stall.
            self._width += (1 - _KEPT) * wider
            self._seconds += (1 - _KEPT) * slower
            self._variance = _KEPT * (self._variance + (1 - _KEPT) * wider**2)
            self._covariance = _KEPT * (self._covariance + (1 - _KEPT) * wider * slower)
        self._has_seen_narrow |= width <= MAX_WIDTH
        expected = self._seconds / (self._width + _READING_ROWS)
        fitted = (self._covariance + _PRIOR_VARIANCE * expected) / (self._variance + _PRIOR_VARIANCE)
        self._row_seconds = min(max(fitted, 0.0), self._seconds / self._width)
