"""Draft heads, which are a few layers that guess from the target's hidden states."""
