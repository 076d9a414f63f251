"""Speculative decoding itself, in NumPy alone."""
