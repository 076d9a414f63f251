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
    """Raise KernelsUnavailable unless all agree; return the logits, which llama.cpp alone computes here."""
    hook = hooking.new_hook(model)
    errors: defaultdict[object, list[float]] = defaultdict(list)
    failures: list[Exception] = []

    def observe(address: int, before: bool, _: object) -> bool:
        node = Tensor.from_address(address)
        kernel = hook.kernel_for(node) if all(node.ne) else None
        if before or not kernel:
            return kernel is not None
        if len(errors[kernel]) < _NODES_PER_KERNEL:
            theirs = _values(node)
            ours, twin = np.zeros_like(theirs), Tensor.from_buffer_copy(node)
            twin.data = ours.ctypes.data
            try:
                hook.run_alone(kernel, twin)
            except Exception as error:  # it could not pass through llama.cpp
                failures.append(error)
            sizes = np.linalg.norm(theirs, axis=1) + 1e-20
            errors[kernel].append(float(np.median(np.linalg.norm(ours - theirs, axis=1) / sizes)))
        return True

    context = Context(model, ContextSize(256), observer=api.ggml_backend_sched_eval_callback(observe))
    with contextlib.closing(context):
        rows = [Row(token, position, [0]) for position, token in enumerate(tokens)]
        logits = context.decode(rows, len(rows)).copy()
    if failures:
        raise KernelsUnavailable(f"they do not compile: {failures[0]!r}")
    for kernel, each in errors.items():
        if np.isfinite(logits.max()) and not np.median(each) <= _TOLERANCE:
            raise KernelsUnavailable(f"{kernel} differs from llama.cpp's by {np.median(each):.0%}")
    return logits


def _values(node: Tensor) -> NDArray[np.float32]:
    rows = node.ne[1] * node.ne[2] * node.ne[3]
    return np.ctypeslib.as_array((ctypes.c_float * node.ne[0] * rows).from_address(node.data))
