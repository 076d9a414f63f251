"""The first-use check of our kernels: each is compared with llama.cpp's on the model's own nodes."""

import contextlib
import ctypes
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from ...engine.protocols import Logits
from ...kernels.ggml import KernelsUnavailable, Tensor
from ..binding import hooking
from ..binding.context import Context, ContextSize, Row
from ..binding.library import api
from ..binding.model import Model

# Both sides round their inputs to 8 bits, each in its own way, which accounts for up to about 2%.
_TOLERANCE = 0.05
_NODES_PER_KERNEL = 6


def audit_kernels(model: Model, tokens: list[int]) -> Logits:
    """Raise `KernelsUnavailable` unless all our kernels agree with llama.cpp's.

    Return the tokens' logits, which llama.cpp's kernels alone compute here.
    """
    hook = hooking.new_hook(model)
    differences: defaultdict[object, list[float]] = defaultdict(list)  # by kernel, one for each node
    failures: list[Exception] = []

    def observe(address: int, before: bool, _: object) -> bool:
        """llama.cpp asks before each node whether we want to see it, and calls again once it is computed."""
        node = Tensor.from_address(address)
        kernel = hook.kernel_for(node) if all(node.ne) else None
        if before or not kernel:
            return kernel is not None
        if len(differences[kernel]) < _NODES_PER_KERNEL:
            theirs = _values(node)
            ours = np.zeros_like(theirs)
            twin = Tensor.from_buffer_copy(node)
            twin.data = ours.ctypes.data
            try:
                hook.run_alone(kernel, twin)
            except Exception as error:  # An exception cannot pass through llama.cpp, so it is raised later.
                failures.append(error)
            differences[kernel].append(_relative_difference(ours, theirs))
        return True

    context = Context(model, ContextSize(256), observer=api.ggml_backend_sched_eval_callback(observe))
    with contextlib.closing(context):
        rows = [Row(token, position, [0]) for position, token in enumerate(tokens)]
        logits = context.decode(rows, len(rows)).copy()
    if failures:
        raise KernelsUnavailable(f"they do not compile: {failures[0]!r}")
    if not np.isfinite(logits.max()):  # The model itself is damaged, which says nothing about the kernels.
        return logits
    for kernel, by_node in differences.items():
        difference = np.median(by_node)
        if np.isnan(difference) or difference > _TOLERANCE:
            raise KernelsUnavailable(f"{kernel} differs from llama.cpp's by {difference:.0%}")
    return logits


def _relative_difference(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> float:
    """Return the median, over the rows, of the length of the difference as a share of the row's length."""
    lengths = np.linalg.norm(theirs, axis=1) + 1e-20
    return float(np.median(np.linalg.norm(ours - theirs, axis=1) / lengths))


def _values(node: Tensor) -> NDArray[np.float32]:
    rows = node.ne[1] * node.ne[2] * node.ne[3]
    return np.ctypeslib.as_array((ctypes.c_float * node.ne[0] * rows).from_address(node.data))
