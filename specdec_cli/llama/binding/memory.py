"""What a context remembers of its sequences, and the ways to cut, share, save and restore that."""

import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .library import api, log, native_call

type State = NDArray[np.uint8]

# llama.cpp's flags for a sequence's state. A partial state leaves out what `truncate` can undo by itself.
_WHOLE = 0
_PARTIAL = 1


class Memory(Protocol):
    """A sequence is named by its id. Several ids can share the cell that holds a token."""

    def truncate(self, sequence: int, length: int) -> bool:
        """Drop the tokens from this position on. If a recurrent state cannot go back so far, return False."""

    def share(self, source: int, destination: int, start: int, end: int) -> None:
        """Give the destination the source's cells for these positions."""

    def first_position(self, sequence: int) -> int:
        """The position of the oldest token that is still held, or -1 if there is none."""

    def erase(self, sequence: int) -> None: ...


class CopyableMemory(Memory, Protocol):
    def save(self, sequence: int, whole: bool = False) -> State:
        """Copy out a checkpoint, which is the part that `truncate` cannot undo, or else the whole state."""

    def restore(self, state: State, sequence: int, whole: bool = False) -> bool: ...

    def save_all(self) -> State: ...

    def restore_all(self, state: State) -> bool: ...


class StateFiles(Protocol):
    def save_file(self, sequence: int, path: Path, tokens: list[int]) -> int:
        """Return the number of bytes written, or 0 after a failure."""

    def load_file(self, sequence: int, path: Path, tokens: list[int]) -> bool:
        """Fill an empty sequence. Return whether the file held the state of these tokens."""


class LlamaMemory:
    """The memory that llama.cpp keeps for a context."""

    def __init__(self, context: Any, sequences: int, call: Callable[..., Any]) -> None:
        self._context = context
        self._sequences = sequences
        self._call = call
        self._handle = api.llama_get_memory(context)

    def truncate(self, sequence: int, length: int) -> bool:
        return bool(api.llama_memory_seq_rm(self._handle, sequence, length, -1))

    def share(self, source: int, destination: int, start: int, end: int) -> None:
        api.llama_memory_seq_cp(self._handle, source, destination, start, end)

    def first_position(self, sequence: int) -> int:
        return int(api.llama_memory_seq_pos_min(self._handle, sequence))

    def erase(self, sequence: int) -> None:
        if self._sequences == 1:
            api.llama_memory_clear(self._handle, False)
        else:
            self.truncate(sequence, 0)

    @native_call()
    def save(self, sequence: int, whole: bool = False) -> State:
        flags = _WHOLE if whole else _PARTIAL
        size = self._call(api.llama_state_seq_get_size_ext, self._context, sequence, flags)
        return self._copy_out(size, api.llama_state_seq_get_data_ext, sequence, flags)

    @native_call()
    def restore(self, state: State, sequence: int, whole: bool = False) -> bool:
        flags = _WHOLE if whole else _PARTIAL
        return self._copy_in(state, api.llama_state_seq_set_data_ext, sequence, flags)

    @native_call()
    def save_all(self) -> State:
        size = self._call(api.llama_state_get_size, self._context)
        return self._copy_out(size, api.llama_state_get_data)

    @native_call()
    def restore_all(self, state: State) -> bool:
        restored = self._copy_in(state, api.llama_state_set_data)
        if not restored:
            api.llama_memory_clear(self._handle, False)
        return restored

    @native_call()
    def save_file(self, sequence: int, path: Path, tokens: list[int]) -> int:
        array = (api.llama_token * len(tokens))(*tokens)
        arguments = (self._context, os.fsencode(path), sequence, array, len(tokens))
        return int(self._call(api.llama_state_seq_save_file, *arguments))

    @native_call()
    def load_file(self, sequence: int, path: Path, tokens: list[int]) -> bool:
        array = (api.llama_token * len(tokens))()
        count = ctypes.c_size_t()
        arguments = (self._context, os.fsencode(path), sequence, array, len(tokens), ctypes.byref(count))
        size = self._call(api.llama_state_seq_load_file, *arguments)
        return bool(size) and array[: count.value] == tokens

    def _copy_out(self, size: int, function: Any, *arguments: int) -> State:
        state = np.empty(size, np.uint8)
        if not self._call(function, self._context, _pointer(state), size, *arguments):
            raise log.failure("llama.cpp failed to save its state")
        return state

    def _copy_in(self, state: State, function: Any, *arguments: int) -> bool:
        return bool(self._call(function, self._context, _pointer(state), len(state), *arguments))


class MirroredMemory:
    """The memories of several contexts that are given the same rows, such as a model's multi-token heads."""

    def __init__(self, memories: Sequence[CopyableMemory]) -> None:
        self._memories = memories

    def truncate(self, sequence: int, length: int) -> bool:
        results = [memory.truncate(sequence, length) for memory in self._memories]
        return all(results)

    def share(self, source: int, destination: int, start: int, end: int) -> None:
        for memory in self._memories:
            memory.share(source, destination, start, end)

    def first_position(self, sequence: int) -> int:
        return self._memories[0].first_position(sequence)

    def erase(self, sequence: int) -> None:
        for memory in self._memories:
            memory.erase(sequence)

    def save(self, sequence: int, whole: bool = False) -> State:
        """The states are of one size, as they hold the same rows. The result has a row for each."""
        return np.array([memory.save(sequence, whole) for memory in self._memories])

    def restore(self, state: State, sequence: int, whole: bool = False) -> bool:
        return all(memory.restore(part, sequence, whole) for memory, part in zip(self._memories, state))

    def save_all(self) -> State:
        return np.array([memory.save_all() for memory in self._memories])

    def restore_all(self, state: State) -> bool:
        return all(memory.restore_all(part) for memory, part in zip(self._memories, state))


def _pointer(state: State) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
