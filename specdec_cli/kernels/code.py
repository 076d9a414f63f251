"""A thin layer over llvmlite's IR builder, so that kernels read as arithmetic.

Integers are signed, and `//`, `%` and `>>` do what they do in Python. Pointers count bytes.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from llvmlite import ir

type Type = Any
type Operand = Value | int | float

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()
vector = ir.VectorType
_FLOATS = (F16, F32, F64)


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
        self.is_float = self.element in _FLOATS

    _add = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    _quotient = _operator("sdiv")  # rounded towards zero
    _remainder = _operator("srem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    shift_in_zeros = _operator("lshr")  # to the right, for bits that are no number
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __bool__(self) -> NoReturn:
        raise TypeError("a generated value is known only at run time; use `Code.when` or `choose`")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("== and != would compare Python objects; use `equals` or `differs`")

    def __invert__(self) -> Value:
        return Value(self.code, self.code.builder.not_(self.ir))

    def __floordiv__(self, divisor: Operand) -> Value:
        """The divisor must be positive."""
        quotient = self._quotient(divisor)
        return (self._remainder(divisor) < 0).choose(quotient - 1, quotient)

    def __mod__(self, divisor: Operand) -> Value:
        """The divisor must be positive."""
        remainder = self._remainder(divisor)
        return (remainder < 0).choose(remainder + divisor, remainder)

    def __add__(self, other: Operand) -> Value:
        if self.type != POINTER:
            return self._add(other)
        return Value(self.code, self.code.builder.gep(self.ir, [self.code.value(other).ir], source_etype=I8))

    def like(self, other: Operand) -> Value:
        return self.code.value(other, self.type)

    def field(self, member: Any) -> Value:
        """The address of a member of the ctypes structure that is at this address."""
        return self + int(member.offset)

    def load(self, type_: Type) -> Value:
        return Value(self.code, self.code.builder.load(self.ir, typ=type_, align=1))

    def store(self, value: Operand) -> None:
        self.code.builder.store(self.code.value(value).ir, self.ir, align=1)

    def view(self, type_: Type) -> Value:
        """The same bits as another type."""
        return Value(self.code, self.code.builder.bitcast(self.ir, type_))

    def to(self, element: Type) -> Value:
        """The same numbers as another element type. True is 1."""
        builder = self.code.builder
        if element in _FLOATS and self.is_float:
            convert = (
                builder.fpext if _FLOATS.index(element) > _FLOATS.index(self.element) else builder.fptrunc
            )
        elif element in _FLOATS:
            convert = builder.uitofp if self.element == BOOL else builder.sitofp
        elif self.element == BOOL:
            convert = builder.zext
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
        return Value(
            self.code,
            self.code.builder.shuffle_vector(self.ir, (self if second is None else second).ir, order),
        )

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


class Records:
    """An array of ctypes structures. Indexing gives the address of one."""

    def __init__(self, address: Value, layout: type[ctypes.Structure]) -> None:
        self._address, self._size = address, ctypes.sizeof(layout)

    def __getitem__(self, index: Value) -> Value:
        return self._address + index * self._size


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

    def prefetch(self, address: Value, level: int = 2) -> None:
        """Into the cache of that level."""
        read, locality, data = (self.value(flag, I32) for flag in (0, 4 - level, 1))
        self.intrinsic("prefetch", VOID, address, read, locality, data)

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

    def bundles(self, count: Value, most: int) -> Iterator[list[Value]]:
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
        self.builder.ret_void() if result is None else self.builder.ret(result.ir)
        return self.function
