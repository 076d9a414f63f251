"""A thin layer over llvmlite's IR builder, so that kernels read as arithmetic. Pointers count bytes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
Operand: TypeAlias = "Value | int | float"

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
vector = ir.VectorType


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        build = getattr(left.code.builder, on_floats if left.is_float else on_integers)
        return Value(left.code, build(left.ir, left.like(right).ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        build = left.code.builder.fcmp_ordered if left.is_float else left.code.builder.icmp_signed
        return Value(left.code, build(symbol, left.ir, left.like(right).ir))

    return apply


class Value:
    """A scalar, vector or pointer in a function under construction. Python numbers adapt to its type."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self.ir, self.type = code, value, value.type
        self.lanes: int = getattr(self.type, "count", 0)
        self.element = self.type.element if self.lanes else self.type
        self.is_float = self.element in (F16, F32)

    _add = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    signed_shift = _operator("ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __add__(self, other: Operand) -> Value:
        if self.type != POINTER:
            return self._add(other)
        return Value(self.code, self.code.builder.gep(self.ir, [self.code.value(other).ir], source_etype=I8))

    def like(self, other: Operand) -> Value:
        return self.code.value(other, self.type)

    def load(self, type_: Type) -> Value:
        return Value(self.code, self.code.builder.load(self.ir, typ=type_, align=1))

    def store(self, value: Operand) -> None:
        self.code.builder.store(self.code.value(value).ir, self.ir, align=1)

    def view(self, type_: Type) -> Value:
        """The same bits as another type."""
        return Value(self.code, self.code.builder.bitcast(self.ir, type_))

    def to(self, element: Type) -> Value:
        """The same (signed) numbers as another element type."""
        builder = self.code.builder
        if element == F32:
            convert = builder.fpext if self.is_float else builder.sitofp
        elif self.is_float:
            convert = builder.fptosi
        else:
            convert = builder.sext if element.width > self.element.width else builder.trunc
        return Value(self.code, convert(self.ir, vector(element, self.lanes) if self.lanes else element))

    def with_lane(self, index: int, value: Value) -> Value:
        return Value(self.code, self.code.builder.insert_element(self.ir, value.ir, ir.Constant(I32, index)))

    def splat(self, lanes: int) -> Value:
        return self.code.zeros(self.type, lanes).with_lane(0, self).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], second: Value | None = None) -> Value:
        order = ir.Constant(vector(I32, len(indices)), list(indices))
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, (second or self).ir, order))

    def choose(self, if_true: Value, if_false: Operand) -> Value:
        return Value(self.code, self.code.builder.select(self.ir, if_true.ir, if_true.like(if_false).ir))

    def max(self, other: Operand) -> Value:
        return (self > other).choose(self, other)

    def min(self, other: Operand) -> Value:
        return (self < other).choose(self, other)

    def ceil_div(self, divisor: Operand) -> Value:
        return (self + divisor - 1) // divisor

    def fma(self, factor: Operand, addend: Operand) -> Value:
        return self.code.intrinsic("fma", self.type, self, self.like(factor), self.like(addend))

    def abs(self) -> Value:
        return self.code.intrinsic("fabs", self.type, self)

    def rounded(self) -> Value:
        return self.code.intrinsic("rint", self.type, self)

    def reduce(self, operation: str) -> Value:
        return self.code.intrinsic(f"vector.reduce.{operation}", self.element, self)


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, initial: Value) -> None:
        builder = initial.code.builder
        with builder.goto_entry_block():
            builder.position_at_start(builder.block)
            self._slot = builder.alloca(initial.type)
        self._initial = initial
        self.set(initial)

    def get(self) -> Value:
        return Value(self._initial.code, self._initial.code.builder.load(self._slot))

    def set(self, value: Operand) -> None:
        self._initial.code.builder.store(self._initial.like(value).ir, self._slot)


class Code:
    """One function under construction."""

    def __init__(self, module: Any, name: str, arguments: Sequence[Type], result: Type = VOID) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(result, arguments), name)
        self.function.attributes.add("noinline")  # inlined, a tile would compete for its caller's registers
        self.function.attributes.add("nounwind")
        set.add(self.function.attributes, '"no-builtins"')  # or loops become calls into a C library
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Value(self, argument) for argument in self.function.args]

    def value(self, operand: Operand | list[int], type_: Type = I64) -> Value:
        if isinstance(operand, Value):
            return operand
        return Value(self, ir.Constant(type_, operand))

    def zeros(self, element: Type, lanes: int) -> Value:
        return Value(self, ir.Constant(vector(element, lanes), None))

    def call(self, function: Any, *arguments: Operand) -> Value:
        return Value(self, self.builder.call(function, [self.value(each).ir for each in arguments]))

    def call_pointer(self, address: Value, result: Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [each.type for each in arguments])
        return self.call(self.builder.inttoptr(address.ir, ir.PointerType(signature)), *arguments)

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        """Call `llvm.<name>`. LLVM corrects the type suffix, which here only keeps overloads apart."""
        name = f"llvm.{name}"
        if not name.startswith("llvm.x86."):
            name += f".v{arguments[0].lanes}{arguments[0].element}"
        signature = ir.FunctionType(result, [each.type for each in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, *arguments)

    def prefetch(self, address: Value) -> None:
        read, into_l2, data = (self.value(flag, I32) for flag in (0, 2, 1))
        self.intrinsic("prefetch", VOID, address, read, into_l2, data)

    def copy(self, destination: Value, source: Value, size: Value, step: int) -> None:
        with self.loop(size, step=step) as offset:
            (destination + offset).store((source + offset).load(vector(I8, step)))

    def fetch_add(self, address: Value, amount: int) -> Value:
        return Value(self, self.builder.atomic_rmw("add", address.ir, self.value(amount).ir, "acq_rel"))

    def load_shared(self, address: Value) -> Value:
        """Read a counter that other threads advance, and see what they wrote before."""
        return Value(self, self.builder.load_atomic(address.ir, "acquire", 8, typ=I64))

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self.builder.if_then(condition.ir)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def repeat(self, produce: Callable[[], Value], limit: Operand) -> Iterator[Value]:
        """Loop while the value that `produce` computes is below `limit`."""
        head, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        value = produce()
        self.builder.cbranch((value < limit).ir, body, end)
        self.builder.position_at_end(body)
        yield value
        self.builder.branch(head)
        self.builder.position_at_end(end)

    @contextlib.contextmanager
    def loop(self, stop: Operand, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
        counter = Variable(self.value(start))
        with self.repeat(counter.get, stop) as index:
            yield index
            counter.set(index + step)

    def groups(self, count: Value, most: int) -> Iterator[list[Value]]:
        """Indices below `count`, `most` at a time. The caller's block is emitted for each size of group."""
        whole = count - count % most
        with self.loop(whole, step=most) as first:
            yield [first + index for index in range(most)]
        for size in range(1, most):
            with self.when((count - whole).equals(size)):
                yield [whole + index for index in range(size)]

    def assume(self, condition: Value) -> None:
        self.builder.assume(condition.ir)

    def finish(self, result: Value | None = None) -> Any:
        self.builder.ret(result.ir) if result else self.builder.ret_void()
        return self.function
