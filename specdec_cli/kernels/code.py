"""A thin layer over llvmlite's IR builder, so that kernels read as arithmetic.

Integers are signed, and `//`, `%` and `>>` do what they do in Python. Pointers count bytes.
Each operation on a `Value` emits its instruction at once, so the order of the Python is that of the IR.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from llvmlite import ir

type Type = Any
type Operand = Value | int | float

BOOL = ir.IntType(1)
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()
POINTER = ir.PointerType()
VOID = ir.VoidType()
vector = ir.VectorType
_FLOATS = (F16, F32, F64)  # from narrow to wide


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
        self.code = code
        self.ir = value
        self.type = value.type
        self.lanes: int = getattr(self.type, "count", 0)  # zero for a scalar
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
        """A Python number as a constant of this value's type. A `Value` is returned as it is."""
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
            widens = _FLOATS.index(element) > _FLOATS.index(self.element)
            convert = builder.fpext if widens else builder.fptrunc
        elif element in _FLOATS:
            convert = builder.uitofp if self.element == BOOL else builder.sitofp
        elif self.element == BOOL:
            convert = builder.zext
        elif self.is_float:
            convert = builder.fptosi
        else:
            convert = builder.sext if element.width > self.element.width else builder.trunc
        return Value(self.code, convert(self.ir, vector(element, self.lanes) if self.lanes else element))

    def lane(self, index: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.ir, ir.Constant(I32, index)))

    def with_lane(self, index: int, value: Value) -> Value:
        return Value(self.code, self.code.builder.insert_element(self.ir, value.ir, ir.Constant(I32, index)))

    def splat(self, lanes: int) -> Value:
        """A vector with this scalar in every lane."""
        return self.code.zeros(self.type, lanes).with_lane(0, self).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], second: Value | None = None) -> Value:
        """A vector of the lanes at these indices. The lanes of `second` are numbered on from this one's."""
        order = ir.Constant(vector(I32, len(indices)), list(indices))
        other = self if second is None else second
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, other.ir, order))

    def choose(self, if_true: Value, if_false: Operand) -> Value:
        """Select by this condition, without a branch."""
        return Value(self.code, self.code.builder.select(self.ir, if_true.ir, if_true.like(if_false).ir))

    def max(self, other: Operand) -> Value:
        return (self > other).choose(self, other)

    def min(self, other: Operand) -> Value:
        return (self < other).choose(self, other)

    def ceil_div(self, divisor: Operand) -> Value:
        return (self + divisor - 1) // divisor

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, rounded once."""
        return self.code.intrinsic("fma", self.type, self, self.like(factor), self.like(addend))

    def abs(self) -> Value:
        return self.code.intrinsic("fabs", self.type, self)

    def rounded(self) -> Value:
        return self.code.intrinsic("rint", self.type, self)

    def reduce(self, operation: str) -> Value:
        """Combine the lanes into a scalar by one of LLVM's reductions, such as "add" or "fmax"."""
        return self.code.intrinsic(f"vector.reduce.{operation}", self.element, self)


class Records:
    """An array of ctypes structures. Indexing gives the address of one."""

    def __init__(self, address: Value, layout: type[ctypes.Structure | ctypes.c_int64]) -> None:
        self._address = address
        self._size = ctypes.sizeof(layout)

    def __getitem__(self, index: Value) -> Value:
        return self._address + index * self._size


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, initial: Value) -> None:
        builder = initial.code.builder
        with builder.goto_entry_block():
            builder.position_at_start(builder.block)
            self._address = builder.alloca(initial.type)
        self._initial = initial
        self.set(initial)

    def get(self) -> Value:
        return Value(self._initial.code, self._initial.code.builder.load(self._address))

    def set(self, value: Operand) -> None:
        self._initial.code.builder.store(self._initial.like(value).ir, self._address)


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
        return Value(self, self.builder.call(function, [self.value(argument).ir for argument in arguments]))

    def call_pointer(self, address: Value, result: Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.builder.inttoptr(address.ir, ir.PointerType(signature)), *arguments)

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        """Call `llvm.<name>`. LLVM corrects the type suffix, which here only keeps overloads apart."""
        name = f"llvm.{name}"
        if not name.startswith("llvm.x86."):
            name += f".v{arguments[0].lanes}{arguments[0].element}"
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, *arguments)

    def prefetch(self, address: Value, level: int = 2) -> None:
        """Ask the CPU to fetch this address into its cache of that level."""
        for_reading = self.value(0, I32)
        locality = self.value(4 - level, I32)
        is_data = self.value(1, I32)
        self.intrinsic("prefetch", VOID, address, for_reading, locality, is_data)

    def copy(self, destination: Value, source: Value, size: Value, step: int) -> None:
        """Copy `size` bytes, which must be a multiple of `step`."""
        with self.loop(size, step=step) as offset:
            (destination + offset).store((source + offset).load(vector(I8, step)))

    def fetch_add(self, address: Value, amount: int) -> Value:
        """Add atomically to a 64-bit counter, and return what it held before."""
        return Value(self, self.builder.atomic_rmw("add", address.ir, self.value(amount).ir, "acq_rel"))

    def load_shared(self, address: Value) -> Value:
        """Read a counter that other threads advance, and see what they wrote before."""
        return Value(self, self.builder.load_atomic(address.ir, "acquire", 8, typ=I64))

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self.builder.if_then(condition.ir)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def repeat(self, produce: Callable[[], Value], limit: Operand) -> Iterator[Value]:
        """Loop while the value that `produce` computes is below `limit`."""
        head = self.builder.append_basic_block()
        body = self.builder.append_basic_block()
        end = self.builder.append_basic_block()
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

    @contextlib.contextmanager
    def true_lanes(self, conditions: Value) -> Iterator[Value]:
        """Run the block with the index of each lane that is true, of at most 64."""
        bits = conditions.view(ir.IntType(conditions.lanes))
        left = Variable(bits)
        with self.repeat(lambda: left.get().equals(0).to(I8), 1):
            yield self.intrinsic("cttz", bits.type, left.get(), self.value(1, BOOL)).to(I64)
            left.set(left.get() & (left.get() - 1))

    def bundles(self, count: Value, most: int) -> Iterator[list[Value]]:
        """Yield the indices below `count` in bundles of `most`, and then the rest as one smaller bundle.

        The body of the caller's `for` loop is emitted once for each size that a bundle can have.
        """
        whole = count - count % most
        with self.loop(whole, step=most) as first:
            yield [first + index for index in range(most)]
        for size in range(1, most):
            with self.when((count - whole).equals(size)):
                yield [whole + index for index in range(size)]

    def assume(self, condition: Value) -> None:
        self.builder.assume(condition.ir)

    def finish(self, result: Value | None = None) -> Any:
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.ir)
        return self.function
