"""The frame of a ggml custom op, which every thread enters, and how those threads share its work."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .code import I32, I64, POINTER, Code, Value
from .tensor import TensorValue
from .workspace import CURSOR_BYTES, Layout


class Team:
    """Emits `entry(node, thread, threads, workspace)`, the function that ggml calls on each thread."""

    def __init__(self, module: Any) -> None:
        self.code = Code(module, "entry", [POINTER, I32, I32, POINTER])
        node, thread, threads, self._workspace = self.code.arguments
        self.node = TensorValue(node)
        self.thread = thread.to(I64)
        self.threads = threads.to(I64)
        self.shared = self._field("shared").load(POINTER)  # scratch of all threads
        self.expert_bytes = self._field("expert_bytes")  # the address of that count
        self.touched = self._field("touched")
        self.private = self._cursor(self.thread) + CURSOR_BYTES  # scratch of this thread alone

    @contextlib.contextmanager
    def prepare(self, count: Value) -> Iterator[Value]:
        """Run the block once for each of `count` items, on any thread; go on when all are done."""
        code = self.code
        with code.repeat(lambda: code.fetch_add(self._field("claimed"), 1), count) as item:
            yield item
            code.fetch_add(self._field("prepared"), 1)
        with code.repeat(lambda: code.load_shared(self._field("prepared")), count):
            pass

    @contextlib.contextmanager
    def tasks(self, count: Value, is_timed: bool = False) -> Iterator[Value]:
        """Run the block once for each task, and end the op.

        A thread first takes a contiguous share, so that memory streams, and then helps with what is left
        of the others', so that fast cores do not wait for slow ones. If the op `is_timed`, it must have
        called `start_timing`.
        """
        code = self.code
        with code.loop(self.threads) as turn:
            owner = (self.thread + turn) % self.threads
            first = count * owner // self.threads
            end = count * (owner + 1) // self.threads
            cursor = self._cursor(owner)
            with (
                code.when(first + code.load_shared(cursor) < end),
                code.repeat(lambda: first + code.fetch_add(cursor, 1), end) as task,
            ):
                yield task
        # The last thread to finish resets the counters for the next op.
        with code.when(code.fetch_add(self._field("finished"), 1).equals(self.threads - 1)):
            for counter in ("claimed", "prepared", "finished"):
                self._field(counter).store(0)
            with code.loop(self.threads) as owner:
                self._cursor(owner).store(0)
            if is_timed:
                self._add_clock(1)
        code.finish()

    def start_timing(self) -> None:
        """Count this op's time as attention's."""
        with self.code.when(self.thread.equals(0)):
            self._add_clock(-1)

    def _add_clock(self, sign: int) -> None:
        clock = self._field("clock").load(I64)
        with self.code.when(clock.differs(0)):
            self.code.call_pointer(clock, I32, self._field("now"))
            total = self._field("attention_nanoseconds")
            total.store(total.load(I64) + self._field("now").load(I64) * sign)

    def _field(self, name: str) -> Value:
        return self._workspace.field(getattr(Layout, name))

    def _cursor(self, thread: Value) -> Value:
        """The address of the count of tasks that have been taken from this thread's share."""
        return self._field("private").load(POINTER) + thread * self._field("private_stride").load(I64)
