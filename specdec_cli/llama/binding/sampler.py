"""llama.cpp's samplers. Its own chain is the reference that our token rule is checked against."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...engine.protocols import Logits
from ...engine.sampling import Sampling, Tokens
from .library import api

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def reference_distribution(
    logits: Logits, sampling: Sampling, text: Sequence[int] = ()
) -> NDArray[np.float64]:
    """Return the probability with which llama.cpp would sample each token after `text`."""
    penalties = (sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty)
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    for sampler in (
        api.llama_sampler_init_penalties(len(logits), sampling.penalty_last_n, *penalties),
        api.llama_sampler_init_top_k(sampling.top_k),
        api.llama_sampler_init_top_p(sampling.top_p, 0),
        api.llama_sampler_init_min_p(sampling.min_p, 0),
        api.llama_sampler_init_temp(sampling.temp),
        api.llama_sampler_init_dist(0),
    ):
        api.llama_sampler_chain_add(chain, sampler)
    for token in text:
        api.llama_sampler_accept(chain, token)
    kept = apply_sampler(chain, np.arange(len(logits)), logits)
    api.llama_sampler_free(chain)
    probabilities = np.zeros(len(logits))
    probabilities[kept["id"]] = kept["p"]
    return probabilities / float(probabilities.sum())


def apply_sampler(sampler: Any, tokens: Tokens, logits: Logits) -> NDArray[Any]:
    """Return the candidates that the sampler leaves, each with its `id`, `logit` and probability `p`."""
    candidates = np.zeros(len(tokens), _CANDIDATE)
    candidates["id"] = tokens
    candidates["logit"] = logits
    data = candidates.ctypes.data_as(api.llama_token_data_p)
    array = api.llama_token_data_array(data=data, size=len(tokens), selected=-1, sorted=False)
    api.llama_sampler_apply(sampler, ctypes.byref(array))
    return candidates[: array.size]
