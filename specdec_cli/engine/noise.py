"""Gumbel noise as a pure function, so that drafters can know the noise that the target will get."""

import hashlib
import secrets

import numpy as np
from numpy.typing import NDArray

# The constants of the SplitMix64 generator.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)


def seed_or_random(seed: int | None) -> int:
    return secrets.randbelow(1 << 31) if seed is None else seed


def gumbel(seed: int, reply: int, index: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the noise of these tokens at one index of one reply."""
    start = hashlib.blake2b(f"{seed} {reply} {index}".encode(), digest_size=8).digest()
    # A token's bits are the SplitMix64 stream from `start`, at the token's id.
    bits = tokens.astype(np.uint64) * _GOLDEN + np.uint64(int.from_bytes(start, "little"))
    bits = (bits ^ (bits >> 30)) * _MIX_1
    bits = (bits ^ (bits >> 27)) * _MIX_2
    bits = bits ^ (bits >> 31)
    uniform = ((bits >> 12) + 0.5) / 2.0**52  # This is exact in float64, so it is never 0 or 1.
    return np.asarray(-np.log(-np.log(uniform)))
