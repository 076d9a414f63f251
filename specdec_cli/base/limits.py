"""Limits on input."""

from .values import Range

MAX_INPUT_BYTES = 16 << 20
MAX_BYTES_PER_TOKEN = 32  # a text longer than this for each token of the context is not even tokenised
LARGEST_COUNT = 2**31 - 1  # llama.cpp counts in 32 bits
LARGEST_SEED = 2**64 - 1

# These numbers belong to one call or command. An option of a request or a setup has its range where it is
# declared: see options.py.
LIMITS = {
    "port": Range(int, 0, 65535),
    "cache_ram": Range(int, 0, LARGEST_COUNT),
    "parallel": Range(int, 1, 32),
    "seeds": Range(int, 0, 1000),
}
