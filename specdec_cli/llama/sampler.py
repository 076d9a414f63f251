"""llama.cpp's own sampler chain, as the reference that our token rule is checked against."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..engine.protocols import Logits
from ..engine.sampling import Sampling
from .library import api

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def reference_distribution(
    logits: Logits, sampling: Sampling, text: Sequence[int] = ()
) -> NDArray[np.float64]:
    """The probability with which llama.cpp would sample each token after `text`."""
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
    candidates = np.zeros(len(logits), _CANDIDATE)
    candidates["id"], candidates["logit"] = np.arange(len(logits)), logits
    array = api.llama_token_data_array(
        candidates.ctypes.data_as(api.llama_token_data_p), len(logits), -1, False
    )
    api.llama_sampler_apply(chain, ctypes.byref(array))
    api.llama_sampler_free(chain)
    kept, probabilities = candidates[: array.size], np.zeros(len(logits))
    probabilities[kept["id"]] = kept["p"]
    return probabilities / float(probabilities.sum())
