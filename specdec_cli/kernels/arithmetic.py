"""Functions of floats that kernels share. They give each lane the same bits at any vector width."""

import math

from .code import I32, Value

LOG2_E = math.log2(math.e)


def exp2(power: Value) -> Value:
    """Two to a power of at most 60. Below -60 the result is exactly zero, since denormals would be slow."""
    bounded = power.max(-61.0)
    whole = bounded.rounded()
    # A Taylor series gives two to the fraction, and the whole part is then added to the float's exponent.
    result = power.like(0.0)
    for order in range(6, -1, -1):
        result = result.fma(bounded - whole, math.log(2) ** order / math.factorial(order))
    exponent = whole.to(I32) << 23
    underflows = power < -60.0
    scaled = (result.view(exponent.type) + exponent).view(power.type)
    return underflows.choose(power.like(0.0), scaled)
