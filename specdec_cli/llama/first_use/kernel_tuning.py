"""Which way of running our kernels is the fastest on this machine, and what repacking would save.

Whole passes would need every kernel compiled in every way, and a copy of all the weights. So only the kernel
that reads the most bytes is timed, on some of the model's own matrices.
"""

import contextlib
import ctypes
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...kernels.ggml import F32_TYPE, CustomOp, KernelsUnavailable, Tensor
from ...kernels.hook import Hook, Kernel
from ...kernels.isa import INSTRUCTION_SETS, ArmMatrixProduct
from ...kernels.matmul import Matmul
from ...kernels.precompile import precompile
from ...kernels.repack import Repacker
from ..binding import hooking
from ..binding.context import Context, ContextSize
from ..binding.library import api
from ..binding.model import Model
from .trials import REPACKING_WIDTH

_TIMED_BYTES = 1 << 28  # more than the caches of a CPU hold
_MOST_ROWS = 8192  # of one matrix
_CHECKED_ROWS = 200
_TURNS = 9
_PAIRED_WIDTH = 16
_WORTH_REPACKING = 0.05  # as a share of the kernel's time


class Tuned(NamedTuple):
    model: Model
    saving: float = 0.0  # the share of the time for dense matrices that repacking would save
    dense_bytes: int = 0

    def saving_of_a_pass(self, expert_bytes: float) -> float:
        """Experts are not repacked, so a pass that also reads those gains less."""
        return self.saving * self.dense_bytes / max(self.dense_bytes + expert_bytes, 1)


def tune_kernels(model: Model) -> Tuned:
    """Choose the model's schedule, and compile the kernels that it will need."""
    placement = model.placement
    isa = INSTRUCTION_SETS[placement.kernels]
    schedules = hooking.host_schedules(placement.kernels)
    matrices = _dense_matrices(model)
    if not matrices:
        return Tuned(model)
    busiest = max(matrices, key=lambda kernel: _size(matrices[kernel]))
    timed = _first_bytes(matrices[busiest], _TIMED_BYTES)
    rivals = [replace(busiest, schedule=schedule) for schedule in schedules]
    fastest = _fastest(model, rivals, timed, width=1)
    if isinstance(isa, ArmMatrixProduct):  # Some cores split its instruction in two, and so gain nothing.
        unpaired = replace(fastest, schedule=fastest.schedule._replace(pairs=False))
        fastest = _fastest(model, [fastest, unpaired], timed, _PAIRED_WIDTH)
    model = model.placed(schedule=fastest.schedule)

    matrices = _dense_matrices(model)
    repackable = [kernel for kernel in matrices if kernel.gains_by_repacking]
    precompile([*_kernels_of(model), *(kernel.on_copy for kernel in repackable)], isa, placement.threads)
    if fastest not in repackable:
        return Tuned(model)
    products = [_Product(weights, REPACKING_WIDTH) for weights in timed]
    with contextlib.closing(_repacked(model, fastest, products)):
        saving = 1 - _race(model, [fastest, fastest.on_copy], products)[1]
    if saving < _WORTH_REPACKING:
        return Tuned(model)
    for kernel in repackable:
        _check_copy(model, kernel, matrices[kernel][0])
    return Tuned(model, saving, sum(_size(matrices[kernel]) for kernel in repackable))


class _Product:
    """A matmul node outside any graph, with random inputs."""

    def __init__(self, weights: Tensor, width: int) -> None:
        self.weights = weights
        self.outputs = np.zeros((width, weights.ne[1]), np.float32)
        self._inputs = np.random.default_rng(0).normal(size=(width, weights.ne[0])).astype(np.float32)
        self._input_tensor = Tensor(type=F32_TYPE)
        self._input_tensor.point_to(self._inputs)
        self.node = Tensor(type=F32_TYPE)
        self.node.point_to(self.outputs)
        self.node.src[:2] = [ctypes.addressof(weights), ctypes.addressof(self._input_tensor)]


def _kernels_of(model: Model) -> dict[Kernel, list[Tensor]]:
    """The kernels of a pass, each with the first source of its nodes. Nothing is compiled or computed."""
    hook = hooking.new_hook(model)
    sources = defaultdict(list)

    def observe(address: int, before: bool, _: object) -> bool:
        node = Tensor.from_address(address)
        if all(node.ne) and (kernel := hook.kernel_for(node)):
            sources[kernel].append(Tensor.from_buffer_copy(node.source(0)))
        return False

    context = Context(model, ContextSize(256), observer=api.ggml_backend_sched_eval_callback(observe))
    with contextlib.closing(context):
        context.show_graph()
    return sources


def _dense_matrices(model: Model) -> dict[Matmul, list[Tensor]]:
    return {
        kernel: matrices
        for kernel, matrices in _kernels_of(model).items()
        if isinstance(kernel, Matmul) and all(weights.ne[2] == 1 for weights in matrices)
    }


def _size(matrices: list[Tensor]) -> int:
    return sum(weights.ne[1] * weights.nb[1] for weights in matrices)


def _first_rows(weights: Tensor, rows: int) -> Tensor:
    part = Tensor.from_buffer_copy(weights)
    part.ne[1] = min(weights.ne[1], rows)
    return part


def _first_bytes(matrices: list[Tensor], size: int) -> list[Tensor]:
    taken: list[Tensor] = []
    for weights in matrices:
        if _size(taken) < size:
            taken.append(_first_rows(weights, _MOST_ROWS))
    return taken


def _repacked(model: Model, kernel: Matmul, products: list[_Product]) -> Repacker:
    """Copy the products' weights. The copies last until the result is closed."""
    repacker = Repacker(INSTRUCTION_SETS[model.placement.kernels], model.placement.threads, saving=0.0)
    for product in products:
        copy = repacker.enrol(product.weights, kernel)
        assert copy, "the kernel gains by repacking"
        CustomOp.from_buffer(product.node.op_params).copy = ctypes.addressof(copy)
    repacker.finish(despite_short_memory=True)
    return repacker


def _check_copy(model: Model, kernel: Matmul, weights: Tensor) -> None:
    hook = hooking.new_hook(model)
    product = _Product(_first_rows(weights, _CHECKED_ROWS), REPACKING_WIDTH)
    hook.run_alone(kernel, product.node)
    expected = product.outputs.tobytes()
    product.outputs.fill(0)
    with contextlib.closing(_repacked(model, kernel, [product])):
        hook.run_alone(kernel.on_copy, product.node)
    if product.outputs.tobytes() != expected:
        raise KernelsUnavailable("their results change when the weights are repacked")


def _fastest(model: Model, rivals: list[Matmul], matrices: list[Tensor], width: int) -> Matmul:
    precompile(rivals, INSTRUCTION_SETS[model.placement.kernels], model.placement.threads)
    times = _race(model, rivals, [_Product(weights, width) for weights in matrices])
    return rivals[times.index(min(times))]


def _race(model: Model, kernels: list[Matmul], products: list[_Product]) -> list[float]:
    """Each kernel's time for all the products, on the model's threads, as a multiple of the first's.

    The kernels take turns, since the speed of memory drifts. The first turn maps pages, and does not count.
    """
    hooks = [hooking.new_hook(model) for _ in range(min(model.placement.threads, len(products)))]

    def time_once(kernel: Matmul) -> float:
        remaining = iter(products)

        def work(hook: Hook) -> None:
            for product in remaining:
                hook.run_alone(kernel, product.node)

        started = perf_counter()
        list(pool.map(work, hooks))
        return perf_counter() - started

    with ThreadPoolExecutor(len(hooks)) as pool:
        turns = [[time_once(kernel) for kernel in kernels] for _ in range(1 + _TURNS)]
    seconds = np.array(turns[1:])
    return [float(ratio) for ratio in np.median(seconds / seconds[:, :1], axis=0)]
