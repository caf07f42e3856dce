"""Write machine code as Python formulas: a thin layer over LLVM.

Arithmetic on a `Value` computes nothing. It appends an instruction to a `Routine`, which
`MachineCode` then compiles. This routine doubles an array::

    with Routine(new_module(), "double", pointers=1, integers=1) as routine:
        (array,) = routine.pointers
        (size,) = routine.integers
        with routine.loop(size, WIDTH) as k:
            (array + k).store(2.0 * (array + k).load())
    MachineCode(routine)(np.ones(16), 16)

A vector holds `WIDTH` numbers, its *lanes*, on which one instruction acts at once. Vectors are
explicit, so speed does not depend on an auto-vectoriser, which gives up silently on large rules.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import binding, ir

from masterflow._backend import code_cache
from masterflow._numerics.arrays import Floats

WIDTH = 8  # lanes in a vector; LLVM splits it to fit the machine's registers
_ITEM = 8  # bytes in a real, an integer or an address
_CACHE_LINE = 64  # bytes

INTEGER = ir.IntType(64)
REAL = ir.DoubleType()
WORDS = ir.VectorType(INTEGER, WIDTH)
REALS = ir.VectorType(REAL, WIDTH)
ONE_LANE = ir.VectorType(REAL, 1)  # a scalar, on which all functions of vectors work
_POINTER = ir.PointerType()
_INT32 = ir.IntType(32)
FORTRAN_INTEGER = _INT32  # as SciPy's LAPACK takes them
_VOID = ir.VoidType()

new_module = ir.Module  # routines that call one another share a module


def reals(width: int) -> Any:
    """The type of a vector of so many lanes."""
    return ir.VectorType(REAL, width)


def _arithmetic(on_reals: str, on_integers: str = "") -> Callable[..., Value]:
    """An operator of `Value`, from the names of LLVM's instructions for it."""

    def method(self: Value, other: Value | float) -> Value:
        return self._emit(on_reals if self._is_real else on_integers, self.like(other).ir)

    return method


def _comparison(symbol: str) -> Callable[..., Value]:
    """Integers have no sign. As in NumPy, NaN passes ``!=`` and fails all other comparisons."""

    def method(self: Value, other: Value | float) -> Value:
        if not self._is_real:
            compare = self.builder.icmp_unsigned
        elif symbol == "!=":
            compare = self.builder.fcmp_unordered
        else:
            compare = self.builder.fcmp_ordered
        return Value(self.builder, compare(symbol, self.ir, self.like(other).ir))

    return method


class Value:
    """An integer, or a vector of reals, of 64-bit words or of truth values, in generated code."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.ir = value

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __truediv__ = _arithmetic("fdiv")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equal = _comparison("==")
    not_equal = _comparison("!=")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self._emit("fneg")

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    @property
    def width(self) -> int:
        """The number of lanes."""
        return len(self.ir.type)

    @property
    def _is_real(self) -> bool:
        return getattr(self.ir.type, "element", self.ir.type) is REAL

    def _emit(self, instruction: str, *arguments: Any, **options: Any) -> Value:
        """Append an instruction whose first operand is this value, and return its result."""
        result = getattr(self.builder, instruction)(self.ir, *arguments, **options)
        return Value(self.builder, result)

    def _call(self, name: str, result_kind: Any, *others: Any) -> Value:
        """Call a function of LLVM or of the C library, with this value as its first argument."""
        arguments = [self.ir, *others]
        signature = ir.FunctionType(result_kind, [x.type for x in arguments])
        function = self.builder.module.declare_intrinsic(name, fnty=signature)
        return Value(self.builder, self.builder.call(function, arguments))

    def like(self, number: Value | float, kind: Any = None) -> Value:
        """A number as a constant of this value's type, or of type ``kind``. A `Value` stays."""
        if isinstance(number, Value):
            return number
        return Value(self.builder, ir.Constant(kind or self.ir.type, number))

    def select(self, if_true: Value | float, if_false: Value | float) -> Value:
        """Choose lane by lane, with this value as the condition."""
        kinds = [x.ir.type for x in (if_true, if_false) if isinstance(x, Value)]
        kind = kinds[0] if kinds else reals(self.width)
        return self._emit("select", self.like(if_true, kind).ir, self.like(if_false, kind).ir)

    def at_most(self, limit: Value | int) -> Value:
        """The smaller of two counts."""
        return (self < limit).select(self, limit)

    def has_bit(self, position: int) -> Value:
        """Whether a bit of each word is set. It is moved to the sign, which `select` reads fast."""
        moved = self << (63 - position)
        return Value(self.builder, self.builder.icmp_signed("<", moved.ir, WORDS(None)))

    def as_bits(self) -> Value:
        """The IEEE bit patterns of real lanes."""
        return self._emit("bitcast", ir.VectorType(INTEGER, self.width))

    def as_real(self) -> Value:
        """The reals that have these bit patterns."""
        return self._emit("bitcast", reals(self.width))

    def as_integer(self) -> Value:
        """A single real that is a whole number."""
        return self._emit("fptosi", INTEGER)

    def as_number(self) -> Value:
        """An integer, as a single real."""
        return self._emit("sitofp", REAL)

    def as_indices(self) -> list[Value]:
        """The lanes, which are whole numbers below 2**31. One instruction converts all of those."""
        converted = self._emit("fptosi", ir.VectorType(_INT32, self.width))
        return [x._emit("sext", INTEGER) for x in converted.lanes()]

    def lanes(self) -> list[Value]:
        """Each on its own, and no longer a vector."""
        return [self._emit("extract_element", INTEGER(k)) for k in range(self.width)]

    def shuffled(self, lanes: Iterable[int], other: Value | float = 0.0) -> Value:
        """A vector of these lanes. Those of ``other`` are numbered after its own."""
        chosen = list(lanes)
        mask = ir.VectorType(_INT32, len(chosen))(chosen)
        return self._emit("shuffle_vector", self.like(other).ir, mask)

    def spread(self, width: int) -> Value:
        """A single lane, repeated; or a vector that is already so wide."""
        return self if self.width == width else self.shuffled([0] * width)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """Apply one of LLVM's vector instructions, such as ``sqrt``."""
        arguments = (self.like(x).ir for x in others)
        return self._call(f"llvm.{name}.v{self.width}f64", self.ir.type, *arguments)

    def fma(self, factor: Value | float, term: Value | float) -> Value:
        """``self * factor + term``: a fused multiply-add, rounded once if the processor can."""
        return self.intrinsic("fmuladd", factor, term)

    def libm(self, name: str, *others: Value) -> Value:
        """Apply a function of the C library, one lane after another."""
        by_lane = zip(*(x.lanes() for x in (self, *others)), strict=True)
        return _vector([x._call(name, REAL, *(y.ir for y in rest)) for x, *rest in by_lane])


def _vector(lanes: list[Value]) -> Value:
    """The inverse of `Value.lanes`."""
    vector = lanes[0].like(0.0, reals(len(lanes)))
    for k, lane in enumerate(lanes):
        vector = vector._emit("insert_element", lane.ir, INTEGER(k))
    return vector


class Pointer(Value):
    """An address in an array of 8-byte items. Adding to it counts items, as in C."""

    def __add__(self, offset: Value | float) -> Pointer:
        items = self.like(offset, INTEGER).ir
        return Pointer(self.builder, self.builder.gep(self.ir, [items], source_etype=REAL))

    def load(self, kind: Any = REALS) -> Value:
        """The vector, or other ``kind`` of value, at this address."""
        return self._emit("load", typ=kind, align=_ITEM)

    def store(self, value: Value) -> None:
        """Write a value at this address."""
        value._emit("store", self.ir, align=_ITEM)

    def fortran_integer(self, position: Value) -> Value:
        """An entry of an array of those, which are narrower than our items."""
        address = self.builder.gep(self.ir, [position.ir], source_etype=FORTRAN_INTEGER)
        return Value(self.builder, self.builder.load(address, typ=_INT32))._emit("sext", INTEGER)

    def follow(self) -> Pointer:
        """The address that is stored at this address."""
        return Pointer(self.builder, self.load(_POINTER).ir)

    def broadcast(self) -> Value:
        """The real at this address, in every lane."""
        return self.load(ONE_LANE).spread(WIDTH)

    def prefetch(self) -> None:
        """Start to bring this address into the cache, to be written soon."""
        # The options mean: for writing, into the nearest cache, as data.
        self._call("llvm.prefetch.p0", _VOID, *map(_INT32, (1, 3, 1)))

    def copy_from(self, source: Pointer, count: int) -> None:
        """Copy so many items to this address, from others that do not overlap them."""
        is_volatile = ir.IntType(1)(0)
        self._call("llvm.memcpy.p0.p0.i64", _VOID, source.ir, INTEGER(_ITEM * count), is_volatile)


def gather(addresses: list[Pointer]) -> Value:
    """A vector with one real from each address."""
    return _vector([address.load(REAL) for address in addresses])


class Routine:
    """A function under construction. Its arguments are addresses, then integers.

    No two addresses may reach the same memory.
    """

    def __init__(self, module: Any, name: str, *, pointers: int, integers: int) -> None:
        signature = ir.FunctionType(_VOID, [_POINTER] * pointers + [INTEGER] * integers)
        self.function = function = ir.Function(module, signature, module.get_unique_name(name))
        function.attributes.add("noinline")  # compile time grows faster than a body's length
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        self.pointers = [Pointer(builder, x) for x in function.args[:pointers]]
        self.integers = [Value(builder, x) for x in function.args[pointers:]]
        for pointer in self.pointers:
            pointer.ir.add_attribute("noalias")

    def __enter__(self) -> Routine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.builder.ret_void()

    @contextmanager
    def loop(
        self,
        stop: Value | int,
        step: Value | int = 1,
        *,
        start: Value | int = 0,
        carried: dict[Any, Value] | None = None,
    ) -> Iterator[Value]:
        """``for index in range(start, stop, step)``.

        The body may replace the values in ``carried``. The next round, and what follows, see that.
        """
        builder = self.builder
        carried = carried or {}
        head = builder.append_basic_block()
        body = builder.append_basic_block()
        after = builder.append_basic_block()
        # LLVM assigns each variable once. A "phi" takes its value from the block that jumped here.
        with builder.goto_block(head):
            index = builder.phi(INTEGER)
            phis = {key: Value(builder, builder.phi(x.ir.type)) for key, x in carried.items()}
            builder.cbranch(builder.icmp_signed("<", index, _argument(stop)), body, after)

        def jump_to_head(next_index: Any) -> None:
            index.add_incoming(next_index, builder.block)
            for key, phi in phis.items():
                phi.ir.add_incoming(carried[key].ir, builder.block)
            carried.update(phis)
            builder.branch(head)

        jump_to_head(_argument(start))
        builder.position_at_end(body)
        yield Value(builder, index)
        jump_to_head(builder.add(index, _argument(step)))
        builder.position_at_end(after)

    def when(self, condition: Value) -> Any:
        """``if condition``, for a ``with`` statement."""
        return self.builder.if_then(condition.ir)

    def call_library(self, name: str, address: int, *arguments: Value | float | str) -> None:
        """Call Fortran, which takes everything by its address: letters and numbers too."""
        binding.add_symbol(name, address)  # stored code finds it by name, wherever it lies now

        def pointer(x: Value | float | str) -> Any:
            match x:
                case Pointer():
                    return x.ir
                case Value():
                    value = x.ir
                case str():
                    value = ir.IntType(8)(ord(x))
                case _:
                    value = REAL(x) if isinstance(x, float) else FORTRAN_INTEGER(x)
            with self.builder.goto_entry_block():  # inside a loop, the stack would grow
                slot = self.builder.alloca(value.type)
            self.builder.store(value, slot)
            return slot

        signature = ir.FunctionType(_VOID, [_POINTER] * len(arguments))
        function = self.function.module.declare_intrinsic(name, fnty=signature)
        self.builder.call(function, [pointer(x) for x in arguments])

    def call(self, other: Routine, *arguments: Value | int) -> None:
        """Call another routine of the same module."""
        self.builder.call(other.function, [_argument(x) for x in arguments])


def _argument(number: Value | int) -> Any:
    return number.ir if isinstance(number, Value) else INTEGER(number)


class MachineCode:
    """A routine compiled for this processor. It takes arrays and integers, and frees the GIL."""

    def __init__(self, routine: Routine) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        triple = binding.get_process_triple()
        cpu = binding.get_host_cpu_name()
        features = binding.get_host_cpu_features().flatten()
        machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)
        context = binding.create_context()

        def parsed(source: str) -> Any:
            module = binding.parse_assembly(source, context)
            module.triple = machine.triple
            module.data_layout = str(machine.target_data)
            module.verify()
            return module

        # LLVM's own cache would call back into Python, where Ctrl-C is swallowed.
        source = str(routine.function.module)
        key = f"{binding.llvm_version_info} {triple} {cpu} {features}\n{source}"
        code = code_cache.load(key)
        if not code:
            code = machine.emit_object(parsed(source))
            code_cache.store(key, code)

        self._engine = engine = binding.create_mcjit_compiler(parsed(""), machine)  # owns the code
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        kinds = [ctypes.c_void_p] * len(routine.pointers) + [ctypes.c_int64] * len(routine.integers)
        address = engine.get_function_address(routine.function.name)
        self._function = ctypes.CFUNCTYPE(None, *kinds)(address)

    def __call__(self, *arguments: Any) -> None:
        self._function(*(x if isinstance(x, int) else x.ctypes.data for x in arguments))


def aligned_zeros(size: int) -> Floats:
    """Zeros that start on a cache line, so that no vector straddles two."""
    room = np.zeros(size + WIDTH)
    return room[-room.ctypes.data % _CACHE_LINE // _ITEM :][:size]


@functools.cache
def has_wide_registers() -> bool:
    """Whether one register holds a whole vector."""
    return bool(binding.get_host_cpu_features().get("avx512f"))
