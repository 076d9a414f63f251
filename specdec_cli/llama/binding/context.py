"""One llama.cpp context: batches in, logits out, and its memory of sequences."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...base.cores import governor
from ...base.errors import DeviceLost, OutOfMemory, SpecdecError
from ...base.signals import Hold
from ...base.wording import Option
from ...engine.protocols import MAX_WIDTH, Logits
from . import hooking
from .devices import without_accelerators
from .library import api, log, native_call
from .model import STOCK, Model
lazy from ...kernels.hook import Hook

State = NDArray[np.uint8]
Hidden = NDArray[np.float32]
_LONG_BATCH = 64  # rows
_CATCHING_UP = 4  # rows without logits that a pass may have while decoding
_PARTIAL = 1  # leaves out of a state what `truncate` can roll back by itself


class Row(NamedTuple):
    token: int
    position: int
    sequences: list[int]


@dataclass(frozen=True)
class Shape:
    cells: int
    sequences: int = 1
    snapshots: int = 0  # recurrent states kept for rolling back
    outputs: int = MAX_WIDTH  # rows of logits in a batch
    head: bool = False  # run the multi-token head instead of the trunk
    compact: bool = False  # sliding-window layers get cells for one window, which suits a single sequence id


def batch_rows(model: Model) -> int:
    return 256 if model.placement.kernels != STOCK else 512


class Context:
    handle: Any

    def __init__(
        self, model: Model, shape: Shape, observer: Any = None, lender: Context | None = None
    ) -> None:
        """An `observer` is shown each node in place of our hook, so llama.cpp computes them all.

        A head that lacks embeddings or an output matrix takes those of the `lender`'s model.
        """
        self._model, self._observer, placement = model, observer, model.placement
        self._call, self.shape = model.call, shape
        ours = placement.kernels != STOCK
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_rs_seq = shape.cells, shape.sequences, shape.snapshots
        options.n_batch = options.n_ubatch = batch_rows(model)
        options.n_threads = options.n_threads_batch = placement.threads
        options.n_outputs_max = max(shape.outputs, shape.sequences)  # llama.cpp aborts on fewer
        options.kv_unified = options.no_perf = True
        options.swa_full, options.ctx_other = not shape.compact, lender and lender.handle
        if not placement.flash_attention:
            options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if shape.head:
            options.ctx_type = api.LLAMA_CONTEXT_TYPE_MTP
        self.hook: Hook | None = hooking.new_hook(model) if ours and not observer else None
        if self.hook:
            options.cb_eval = ctypes.cast(self.hook.callback, api.ggml_backend_sched_eval_callback)
            options.cb_eval_user_data = self.hook.user_data
        elif observer:
            options.cb_eval = observer
        with without_accelerators() if ours else contextlib.nullcontext(), native_call():
            self.handle = self._call(api.llama_init_from_model, model.handle, options)
        if not self.handle:
            raise log.failure(f"no context of {shape.cells} tokens could be made", kind=OutOfMemory)
        self._memory = api.llama_get_memory(self.handle)
        if not self._memory:
            raise SpecdecError("the model keeps no state between tokens, so it cannot generate text")
        self.snapshots: int = api.llama_n_rs_seq(self.handle)
        self._batch = api.llama_batch_init(batch_rows(model), 0, shape.sequences)

    def decode(self, rows: Sequence[Row], outputs: int, hidden: Hidden | None = None) -> Logits:
        """Evaluate the rows; return the logits of the last `outputs`, valid until the next call."""
        batch = self._fill_batch(rows, outputs)
        started = perf_counter()
        self._run(api.llama_decode, batch if hidden is None else _with_hidden(batch, hidden))
        # A prompt's pass gains little by repacking, and its first token should not wait for that.
        if self.hook and self._model.repacker and len(rows) <= outputs + _CATCHING_UP:
            self._model.repacker.after_pass(perf_counter() - started)
        logits = self._call(api.llama_get_logits, self.handle) if outputs else None
        return _matrix(logits, outputs, self._model.tokenizer.size)

    def inject(self, rows: Sequence[Row], hidden: Hidden) -> None:
        """Put hidden states into a head's cache, in place of the rows' tokens."""
        batch = _with_hidden(self._fill_batch(rows, 0), hidden)
        # Some models read four positions for such a row, of which the last is unused.
        positions = np.array([[row.position for row in rows]] * 3 + [[0] * len(rows)], np.int32)
        batch.token, batch.pos = None, positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        self._run(api.llama_decode, batch)

    def encode(self, hidden: Hidden) -> Hidden:
        """Run a head's encoder, which takes each row by itself."""
        batch = _with_hidden(self._fill_batch([Row(0, 0, [0])] * len(hidden), len(hidden)), hidden)
        batch.token = batch.pos = None
        self._run(api.llama_encode, batch)
        return self.hidden_states(len(hidden))

    @native_call()
    def keep_hidden_states(self, of_all_rows: bool) -> None:
        """Those after the last layer."""
        api.llama_set_embeddings_nextn(self.handle, True, not of_all_rows)

    @native_call()
    def keep_layer_input(self, layer: int) -> None:
        api.llama_set_embeddings_layer_inp(self.handle, layer, True)

    def hidden_states(self, rows: int) -> Hidden:
        return _matrix(
            self._call(api.llama_get_embeddings_nextn, self.handle), rows, self._model.hidden_size
        ).copy()

    def layer_input(self, layer: int, rows: int) -> Hidden:
        """Valid until the next batch."""
        start = self._call(api.llama_get_embeddings_layer_inp, self.handle, layer)
        return _matrix(start, rows, self._model.hidden_size)

    def truncate(self, sequence: int, length: int) -> bool:
        """False, with nothing changed, if a recurrent state cannot go back that far."""
        return bool(api.llama_memory_seq_rm(self._memory, sequence, length, -1))

    def share(self, source: int, destination: int, start: int, end: int) -> None:
        api.llama_memory_seq_cp(self._memory, source, destination, start, end)

    def first_position(self, sequence: int) -> int:
        return int(api.llama_memory_seq_pos_min(self._memory, sequence))

    def erase(self, sequence: int) -> None:
        if self.shape.sequences == 1:
            api.llama_memory_clear(self._memory, False)
        else:
            self.truncate(sequence, 0)

    @native_call()
    def save(self, sequence: int, whole: bool = False) -> State:
        """Unless `whole`, a checkpoint: the part of a sequence's state that `truncate` cannot roll back."""
        size = self._call(api.llama_state_seq_get_size_ext, self.handle, sequence, _PARTIAL * (not whole))
        return self._saved(size, api.llama_state_seq_get_data_ext, sequence, _PARTIAL * (not whole))

    @native_call()
    def restore(self, state: State, sequence: int, whole: bool = False) -> bool:
        return bool(
            self._call(
                api.llama_state_seq_set_data_ext,
                self.handle,
                _bytes(state),
                len(state),
                sequence,
                _PARTIAL * (not whole),
            )
        )

    @native_call()
    def save_all(self) -> State:
        size = self._call(api.llama_state_get_size, self.handle)
        return self._saved(size, api.llama_state_get_data)

    @native_call()
    def restore_all(self, state: State) -> bool:
        if not (
            restored := bool(self._call(api.llama_state_set_data, self.handle, _bytes(state), len(state)))
        ):
            api.llama_memory_clear(self._memory, False)
        return restored

    @native_call()
    def save_file(self, sequence: int, path: Path, tokens: list[int]) -> int:
        """The bytes written, or 0."""
        array = (api.llama_token * len(tokens))(*tokens)
        return int(
            self._call(
                api.llama_state_seq_save_file, self.handle, os.fsencode(path), sequence, array, len(tokens)
            )
        )

    @native_call()
    def load_file(self, sequence: int, path: Path, tokens: list[int]) -> bool:
        """Whether it held these tokens."""
        array, count = (api.llama_token * len(tokens))(), ctypes.c_size_t()
        size = self._call(
            api.llama_state_seq_load_file,
            self.handle,
            os.fsencode(path),
            sequence,
            array,
            len(tokens),
            ctypes.byref(count),
        )
        return bool(size) and array[: count.value] == tokens

    @native_call()
    def close(self) -> None:
        handle, self.handle = self.handle, None
        if handle:
            with contextlib.suppress(DeviceLost):
                self._call(api.llama_free, handle)
                api.llama_batch_free(self._batch)

    def _run(self, function: Any, batch: Any) -> None:
        self._model.files.check()
        placement = self._model.placement
        threads = governor.threads(placement.threads) if placement.yields_cores else contextlib.nullcontext(0)
        with native_call() as hold, threads as count:
            if count and count != api.llama_n_threads(self.handle):
                api.llama_set_n_threads(self.handle, count, count)
            with self._abortable(hold) if batch.n_tokens > _LONG_BATCH else contextlib.nullcontext():
                status = self._call(function, self.handle, batch)
            kernel_error = self.hook.take_error() if self.hook else None
            hold.raise_pending()
        self._model.files.check()
        if kernel_error:
            remedy = t"if that happens again, use {Option('kernels', STOCK)}"
            raise SpecdecError(f"our kernels failed ({kernel_error!r})", remedy)
        if status:
            raise log.failure(f"llama.cpp failed to evaluate a batch (status {status})")

    def _saved(self, size: int, save: Any, *arguments: int) -> State:
        state = np.empty(size, np.uint8)
        if not self._call(save, self.handle, _bytes(state), size, *arguments):
            raise log.failure("llama.cpp failed to save its state")
        return state

    def _fill_batch(self, rows: Sequence[Row], outputs: int) -> Any:
        batch, vocabulary, first_output = self._batch, self._model.tokenizer.size, len(rows) - outputs
        batch.n_tokens = len(rows)
        for index, (token, position, sequences) in enumerate(rows):
            batch.token[index] = token if token < vocabulary else 0  # a draft may lack the target's last
            batch.pos[index], batch.logits[index] = position, index >= first_output
            batch.n_seq_id[index] = len(sequences)
            for place, sequence in enumerate(sequences):
                batch.seq_id[index][place] = sequence
        return batch

    @contextlib.contextmanager
    def _abortable(self, hold: Hold) -> Iterator[None]:
        """Let a signal's exception end a long pass. The check costs a call into Python for each node."""
        check = api.ggml_abort_callback(lambda _: hold.pending is not None)
        api.llama_set_abort_callback(self.handle, check, None)
        try:
            yield
        finally:
            api.llama_set_abort_callback(self.handle, api.ggml_abort_callback(), None)


def _with_hidden(batch: Any, hidden: Hidden) -> Any:
    """A copy that points to `hidden`, which the caller keeps alive."""
    batch = api.llama_batch.from_buffer_copy(batch)
    batch.embd = hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    return batch


def _matrix(start: Any, rows: int, columns: int) -> NDArray[np.float32]:
    if not rows:
        return np.empty((0, columns), np.float32)
    memory = _floats(rows * columns).from_address(ctypes.addressof(start.contents))
    return np.ndarray((rows, columns), np.float32, memory)


@cache
def _floats(count: int) -> Any:
    """ctypes forgets an array type when it is not in use, and making it again is slow."""
    return ctypes.c_float * count


def _bytes(state: State) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
