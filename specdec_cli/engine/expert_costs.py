"""In a mixture of experts, a guess costs the experts that no other row of its pass uses.

How many those are depends on the text and on the drafter, so the stored curve can be far off. The kernels
count the bytes of experts that each pass reads, and unlike a time, that count has no noise.
"""

from collections.abc import Mapping

import numpy as np

from .protocols import MAX_WIDTH

_KEPT = 0.9  # the share of the past that is left after each pass


class ExpertCosts:
    def __init__(self, stored_bytes: Mapping[int, float], byte_seconds: float) -> None:
        """`stored_bytes` is what the passes of the stored curve read, by width."""
        widths, sizes = zip(*sorted(stored_bytes.items()))
        self._first_row_bytes = stored_bytes[1]
        self._further_bytes = np.interp(range(MAX_WIDTH + 1), widths, sizes) - self._first_row_bytes
        self._byte_seconds = byte_seconds
        # Recent totals of the bytes beyond the first row's: those that were read, and those of the curve.
        self._stored = max(float(self._further_bytes[2]), 1.0)
        self._read = self._stored

    def expected_change(self, width: int) -> float:
        """The seconds that a pass of this width is expected to take beyond the stored curve's."""
        further_bytes = float(self._further_bytes[min(width, MAX_WIDTH)])
        return (self._read / self._stored - 1) * further_bytes * self._byte_seconds

    def observe(self, width: int, expert_bytes: int) -> float:
        """Learn from a pass, and return the seconds that its experts took beyond the stored curve's."""
        read = max(expert_bytes - self._first_row_bytes, 0.0)
        stored = float(self._further_bytes[width])
        if stored > 0:
            self._read = self._read * _KEPT + read
            self._stored = self._stored * _KEPT + stored
        return (read - stored) * self._byte_seconds
