"""One llama.cpp context, which evaluates batches of rows and returns their logits."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...base.cores import governor
from ...base.errors import DeviceLost, OutOfMemory, SpecdecError
from ...base.wording import Option
from ...engine.protocols import MAX_WIDTH, Logits
from . import hooking
from .devices import without_accelerators
from .library import api, log, native_call
from .memory import LlamaMemory
from .model import STOCK, Model
lazy from ...kernels.editing import Editor
lazy from ...kernels.hook import Hook

type Hidden = NDArray[np.float32]  # hidden states, with a row for each token

_LONG_BATCH = 64  # Ctrl-C need not wait for the end of a pass with more rows than this.
_MOST_CATCH_UP_ROWS = 4  # A pass with more rows that want no logits counts as part of a prompt.


class Row(NamedTuple):
    """One token of a batch."""

    token: int
    position: int
    sequences: list[int]  # the ids of the sequences that it belongs to


@dataclass(frozen=True)
class ContextSize:
    cells: int
    sequences: int = 1
    snapshots: int = 0  # recurrent states that llama.cpp keeps for rolling back
    outputs: int = MAX_WIDTH  # rows of logits in a batch
    compact: bool = False  # Sliding-window layers get cells for one window, which suits one sequence id.


def batch_rows(model: Model) -> int:
    return 512 if model.placement.kernels == STOCK else 256


class Context:
    def __init__(
        self,
        model: Model,
        size: ContextSize,
        *,
        observer: Any = None,
        lender: Context | None = None,
        runs_head: bool = False,
        editors: Sequence[Editor] = (),
    ) -> None:
        """Make a context for the model, or with `runs_head` for its multi-token head.

        An `observer` is shown each node of the graph in place of our hook, so llama.cpp computes them all.
        A head that lacks embeddings or an output matrix borrows those of the `lender`'s model.
        The `editors` change the graph, which only our hook can do.
        """
        self._model = model
        self._call = model.call
        self._observer = observer  # llama.cpp keeps a pointer to it.
        self.size = size
        has_our_kernels = model.placement.kernels != STOCK
        if model.shortlist:
            editors = [*editors, model.shortlist]
        self.hook: Hook | None = (
            hooking.new_hook(model, editors) if has_our_kernels and not observer else None
        )

        options = _options(model, size)
        options.ctx_other = lender.handle if lender else None
        if runs_head:
            options.ctx_type = api.LLAMA_CONTEXT_TYPE_MTP
        if self.hook:
            options.cb_eval = ctypes.cast(self.hook.callback, api.ggml_backend_sched_eval_callback)
            options.cb_eval_user_data = self.hook.user_data
        elif observer:
            options.cb_eval = observer
        with without_accelerators() if has_our_kernels else contextlib.nullcontext(), native_call():
            self.handle: Any = self._call(api.llama_init_from_model, model.handle, options)
        if not self.handle and model.placement.cache_type != "f16" and not _has_whole_blocks(model):
            cause = "this model's attention heads are not a multiple of 32 long, as a quantised cache needs"
            raise SpecdecError(cause, t"use {Option('cache_type', 'f16')}")
        if not self.handle:
            raise log.failure(f"no context of {size.cells} tokens could be made", kind=OutOfMemory)
        if not api.llama_get_memory(self.handle):
            raise SpecdecError("the model keeps no state between tokens, so it cannot generate text")

        self.memory = LlamaMemory(self.handle, size.sequences, self._call)
        self.snapshots: int = api.llama_n_rs_seq(self.handle)  # It is 0 for a model that cannot keep any.
        self._batch = api.llama_batch_init(batch_rows(model), 0, size.sequences)

    def decode(self, rows: Sequence[Row], outputs: int, hidden: Hidden | None = None) -> Logits:
        """Evaluate the rows, and return the logits of the last `outputs`. They last until the next call."""
        batch = self._fill_batch(rows, outputs)
        started = perf_counter()
        self._run(api.llama_decode, batch if hidden is None else _with_hidden(batch, hidden))
        # A prompt's pass gains little by repacking, and its first token should not wait for that.
        if self.hook and self._model.repacker and len(rows) <= outputs + _MOST_CATCH_UP_ROWS:
            self._model.repacker.after_pass(perf_counter() - started)
        start = self._call(api.llama_get_logits, self.handle) if outputs else None
        logits = float_matrix(start, outputs, self._model.tokenizer.size)
        return self._model.shortlist.expanded(logits) if self._model.shortlist else logits

    def store_keys(self, rows: Sequence[Row], hidden: Hidden) -> None:
        """Put rows into the cache of a head that has one layer, with as little work as that needs."""
        with self.hook.ending_at_attention() if self.hook else contextlib.nullcontext():
            self.decode(rows, 0, hidden)

    def show_graph(self) -> None:
        """Have llama.cpp build a graph and show it to the hook, but compute only its first node."""
        with native_call(), self._aborting_when(lambda: True):
            self._call(api.llama_decode, self.handle, self._fill_batch([Row(0, 0, [0])], 1))
        if self.hook and (error := self.hook.take_error()):
            raise error

    def inject(self, rows: Sequence[Row], hidden: Hidden) -> None:
        """Put hidden states into a head's cache, in place of the rows' tokens."""
        batch = _with_hidden(self._fill_batch(rows, 0), hidden)
        # Some models read four positions for such a row, of which the last is unused.
        positions = np.zeros((4, len(rows)), np.int32)
        positions[:3] = [row.position for row in rows]
        batch.token = None
        batch.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        self._run(api.llama_decode, batch)

    def encode(self, hidden: Hidden) -> Hidden:
        """Run a head's encoder, which takes each row by itself."""
        blank_rows = [Row(0, 0, [0])] * len(hidden)
        batch = _with_hidden(self._fill_batch(blank_rows, len(hidden)), hidden)
        batch.token = None
        batch.pos = None
        self._run(api.llama_encode, batch)
        return self.hidden_states(len(hidden))

    @native_call()
    def keep_hidden_states(self, of_all_rows: bool) -> None:
        """Have each pass keep the output of the last layer, for all rows or for those that get logits."""
        api.llama_set_embeddings_nextn(self.handle, True, not of_all_rows)

    @native_call()
    def keep_layer_input(self, layer: int) -> None:
        api.llama_set_embeddings_layer_inp(self.handle, layer, True)

    def hidden_states(self, rows: int) -> Hidden:
        start = self._call(api.llama_get_embeddings_nextn, self.handle)
        return float_matrix(start, rows, self._model.hidden_size).copy()

    def layer_input(self, layer: int, rows: int) -> Hidden:
        """The result lasts until the next pass."""
        start = self._call(api.llama_get_embeddings_layer_inp, self.handle, layer)
        return float_matrix(start, rows, self._model.hidden_size)

    @native_call()
    def close(self) -> None:
        handle = self.handle
        self.handle = None
        if handle:
            with contextlib.suppress(DeviceLost):
                self._call(api.llama_free, handle)
                api.llama_batch_free(self._batch)

    def _run(self, function: Any, batch: Any) -> None:
        self._model.files.check()
        with native_call() as hold, self._fitting_threads():
            abortable = self._aborting_when(lambda: hold.pending is not None)
            with abortable if batch.n_tokens > _LONG_BATCH else contextlib.nullcontext():
                status = self._call(function, self.handle, batch)
            kernel_error = self.hook.take_error() if self.hook else None
            hold.raise_pending()
        self._model.files.check()
        if kernel_error:
            remedy = t"if that happens again, use {Option('kernels', STOCK)}"
            raise SpecdecError(f"our kernels failed ({kernel_error!r})", remedy)
        if status:
            raise log.failure(f"llama.cpp failed to evaluate a batch (status {status})")

    def _fill_batch(self, rows: Sequence[Row], outputs: int) -> Any:
        batch = self._batch
        vocabulary_size = self._model.tokenizer.size
        first_output = len(rows) - outputs
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            # A draft may lack the last tokens of its target's vocabulary.
            batch.token[index] = row.token if row.token < vocabulary_size else 0
            batch.pos[index] = row.position
            batch.logits[index] = index >= first_output
            batch.n_seq_id[index] = len(row.sequences)
            for place, sequence in enumerate(row.sequences):
                batch.seq_id[index][place] = sequence
        return batch

    @contextlib.contextmanager
    def _fitting_threads(self) -> Iterator[None]:
        """Give the pass as many threads as other programs leave cores for, unless the user set a number."""
        placement = self._model.placement
        if not placement.yields_cores:
            yield
            return
        with governor.threads(placement.threads) as count:
            if count != api.llama_n_threads(self.handle):
                api.llama_set_n_threads(self.handle, count, count)
            yield

    @contextlib.contextmanager
    def _aborting_when(self, should_abort: Callable[[], bool]) -> Iterator[None]:
        """The check costs a call into Python for each node."""
        check = api.ggml_abort_callback(lambda _: should_abort())
        api.llama_set_abort_callback(self.handle, check, None)
        try:
            yield
        finally:
            api.llama_set_abort_callback(self.handle, api.ggml_abort_callback(), None)


def _options(model: Model, size: ContextSize) -> Any:
    options = api.llama_context_default_params()
    options.n_ctx = size.cells
    options.n_seq_max = size.sequences
    options.n_rs_seq = size.snapshots
    options.n_batch = batch_rows(model)
    options.n_ubatch = batch_rows(model)
    options.n_threads = model.placement.threads
    options.n_threads_batch = model.placement.threads
    options.n_outputs_max = max(size.outputs, size.sequences)  # llama.cpp aborts on fewer.
    options.kv_unified = True
    options.no_perf = True
    options.swa_full = not size.compact
    if model.placement.cache_type == "q8_0":  # llama.cpp can read that only with flash attention.
        options.type_k = api.GGML_TYPE_Q8_0
        options.type_v = api.GGML_TYPE_Q8_0
    elif not model.placement.flash_attention:
        options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return options


def _has_whole_blocks(model: Model) -> bool:
    """Whether q8_0's blocks of 32 numbers fill the keys and the values of a head."""
    usual = model.setting("embedding_length") // np.max(model.setting("attention.head_count") or 1)
    sizes = (model.setting(f"attention.{name}_length") or usual for name in ("key", "value"))
    return all(size % 32 == 0 for size in sizes)


def _with_hidden(batch: Any, hidden: Hidden) -> Any:
    """Return a copy of the batch that points to `hidden`, which the caller must keep alive."""
    batch = api.llama_batch.from_buffer_copy(batch)
    batch.embd = hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    return batch


def float_matrix(start: Any, rows: int, columns: int) -> NDArray[np.float32]:
    """View the floats that a pointer leads to, without copying them."""
    if not rows:
        return np.empty((0, columns), np.float32)
    memory = _float_array_type(rows * columns).from_address(ctypes.addressof(start.contents))
    return np.ndarray((rows, columns), np.float32, memory)


@cache
def _float_array_type(count: int) -> Any:
    """ctypes forgets an array type when it is not in use, and making it again is slow."""
    return ctypes.c_float * count
