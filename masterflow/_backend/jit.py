"""Write machine code as Python formulas: a thin layer over LLVM.

Arithmetic on a `Value` emits instructions. Vectors are explicit, so speed does not depend on an
auto-vectoriser, which gives up silently on large rules.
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

INTEGER, REAL, POINTER = ir.IntType(64), ir.DoubleType(), ir.PointerType()
WORDS, REALS = ir.VectorType(INTEGER, WIDTH), ir.VectorType(REAL, WIDTH)
_INDEX = ir.IntType(32)


def reals(width: int) -> Any:
    """The type of a vector of so many lanes."""
    return ir.VectorType(REAL, width)


def _is_real(kind: Any) -> bool:
    return bool(getattr(kind, "element", kind) == REAL)


def _arithmetic(real: str, integer: str = "", *, reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, other: Value | float) -> Value:
        operands = self.ir, self.like(other).ir
        emit = getattr(self.builder, real if _is_real(self.ir.type) else integer)
        return self._wrap(emit(*operands[:: -1 if reflected else 1]))

    return method


def _comparison(symbol: str) -> Callable[..., Value]:
    def method(self: Value, other: Value | float) -> Value:
        if not _is_real(self.ir.type):
            emit = self.builder.icmp_unsigned
        else:  # as in NumPy, NaN is unequal to everything and fails every other comparison
            emit = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return self._wrap(emit(symbol, self.ir, self.like(other).ir))

    return method


class Value:
    """An integer, or a vector of reals, of 64-bit words or of truth values, in generated code."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", reflected=True)
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equal, not_equal = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return self._wrap(self.builder.fneg(self.ir))

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    @property
    def width(self) -> int:
        """The number of lanes."""
        return int(self.ir.type.count)

    def _wrap(self, value: Any) -> Value:
        return Value(self.builder, value)

    def like(self, number: Value | float, kind: Any = None) -> Value:
        """A number as a constant of this value's type, or of type ``kind``."""
        if isinstance(number, Value):
            return number
        kind = kind or self.ir.type
        scalar = float(number) if _is_real(kind) else number
        is_vector = isinstance(kind, ir.VectorType)
        return self._wrap(ir.Constant(kind, [scalar] * kind.count if is_vector else scalar))

    def select(self, if_true: Value | float, if_false: Value | float) -> Value:
        """Choose lane by lane, with this value as the condition."""
        kinds = [x.ir.type for x in (if_true, if_false) if isinstance(x, Value)]
        kind = kinds[0] if kinds else reals(self.width)
        options = (self.like(option, kind).ir for option in (if_true, if_false))
        return self._wrap(self.builder.select(self.ir, *options))

    def at_most(self, limit: Value | int) -> Value:
        """The smaller of two counts."""
        return (self < limit).select(self, limit)

    def has_bit(self, position: int) -> Value:
        """Whether a bit of each word is set. It is moved to the sign, which blends read."""
        return self._wrap(self.builder.icmp_signed("<", (self << 63 - position).ir, WORDS(None)))

    def as_bits(self) -> Value:
        """The IEEE bit patterns of real lanes."""
        return self._wrap(self.builder.bitcast(self.ir, ir.VectorType(INTEGER, self.width)))

    def as_real(self) -> Value:
        """The reals that have these bit patterns."""
        return self._wrap(self.builder.bitcast(self.ir, reals(self.width)))

    def as_integer(self) -> Value:
        """A single real that is a whole number."""
        return self._wrap(self.builder.fptosi(self.ir, INTEGER))

    def lanes(self) -> list[Value]:
        """Each on its own, and no longer a vector."""
        return [*map(self._wrap, self._lanes())]

    def shuffled(self, lanes: Iterable[int], other: Value | float = 0.0) -> Value:
        """A vector of these lanes. Those of ``other`` are numbered after its own."""
        chosen = list(lanes)
        mask = ir.VectorType(_INDEX, len(chosen))(chosen)
        return self._wrap(self.builder.shuffle_vector(self.ir, self.like(other).ir, mask))

    def spread(self, width: int) -> Value:
        """A single lane, repeated; or a vector that is already so wide."""
        return self if self.width == width else self.shuffled([0] * width)

    def total(self) -> Value:
        """The sum of the lanes, in pairs."""
        terms = self.lanes()
        while len(terms) > 1:
            terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=True)]
        return terms[0]

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """Apply one of LLVM's vector instructions, such as ``sqrt`` or ``fmuladd``."""
        operands = [self.ir, *(self.like(other).ir for other in others)]
        return self._wrap(self._call(f"llvm.{name}.v{self.width}f64", operands))

    def libm(self, name: str, *others: Value) -> Value:
        """Apply a function of the C library, one lane after another."""
        columns = zip(*(operand._lanes() for operand in (self, *others)), strict=True)
        return self._from_lanes([self._call(name, list(operands)) for operands in columns])

    def _call(self, name: str, operands: list[Any]) -> Any:
        module, kinds = self.builder.module, [operand.type for operand in operands]
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(kinds[0], kinds), name)
        return self.builder.call(module.globals[name], operands)

    def _lanes(self) -> list[Any]:
        return [self.builder.extract_element(self.ir, INTEGER(lane)) for lane in range(self.width)]

    def _from_lanes(self, scalars: list[Any]) -> Value:
        vector = ir.Constant(reals(len(scalars)), None)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar, INTEGER(lane))
        return self._wrap(vector)


class Pointer(Value):
    """An address in an array of 8-byte items."""

    def __add__(self, offset: Value | float) -> Pointer:
        items = self.like(offset, INTEGER).ir
        return Pointer(self.builder, self.builder.gep(self.ir, [items], source_etype=REAL))

    def load(self, kind: Any = REALS) -> Value:
        """The vector, or other ``kind`` of value, at this address."""
        return self._wrap(self.builder.load(self.ir, typ=kind, align=8))

    def follow(self) -> Pointer:
        """The address that is stored at this address."""
        return Pointer(self.builder, self.load(POINTER).ir)

    def broadcast(self) -> Value:
        """The real at this address, in every lane."""
        return self.load(reals(1)).spread(WIDTH)

    def rows(self, index: Value, width: int) -> list[Pointer]:
        """For each lane, the address of row ``index`` in the table that starts here."""
        lanes = self._wrap(self.builder.fptosi(index.ir, ir.VectorType(_INDEX, WIDTH)))._lanes()
        return [self + self._wrap(self.builder.sext(row, INTEGER)) * width for row in lanes]

    def prefetch(self) -> None:
        """Start to bring this address into the cache, to be written soon."""
        module, name, word = self.builder.module, "llvm.prefetch.p0", ir.IntType(32)
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, word, word, word]), name)
        self.builder.call(module.globals[name], [self.ir, word(1), word(3), word(1)])

    def copy_from(self, source: Pointer, count: int) -> None:
        """Copy so many items to this address, from others that do not overlap them."""
        copy = self.builder.module.declare_intrinsic("llvm.memcpy", [POINTER, POINTER, INTEGER])
        self.builder.call(copy, [self.ir, source.ir, INTEGER(8 * count), ir.IntType(1)(0)])

    def store(self, value: Value) -> None:
        """Write a value at this address."""
        self.builder.store(value.ir, self.ir, align=8)


def gather(addresses: list[Pointer]) -> Value:
    """A vector with one real from each address."""
    return addresses[0]._from_lanes([address.load(REAL).ir for address in addresses])


class Routine:
    """A function under construction. Its arguments are addresses, then integers.

    No two addresses may reach the same memory.
    """

    def __init__(self, module: Any, name: str, *, pointers: int, integers: int) -> None:
        signature = ir.FunctionType(ir.VoidType(), [POINTER] * pointers + [INTEGER] * integers)
        self.function = ir.Function(module, signature, name)
        self.function.attributes.add("noinline")  # compile time grows faster than a body's length
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        for argument in self.function.args[:pointers]:
            argument.add_attribute("noalias")
        self.pointers = [Pointer(self.builder, x) for x in self.function.args[:pointers]]
        self.integers = [Value(self.builder, x) for x in self.function.args[pointers:]]

    def __enter__(self) -> Routine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.builder.ret_void()

    def _integer(self, number: Value | int) -> Any:
        return number.ir if isinstance(number, Value) else INTEGER(number)

    def integer(self, number: int) -> Value:
        """A constant."""
        return Value(self.builder, INTEGER(number))

    @contextmanager
    def loop(
        self,
        stop: Value | int,
        step: int = 1,
        *,
        start: Value | int = 0,
        carried: dict[Any, Value] | None = None,
    ) -> Iterator[Value]:
        """``for index in range(start, stop, step)``.

        The body may replace the values in ``carried``. The next round, and what follows, see that.
        """
        builder, entry, carried = self.builder, self.builder.block, carried or {}
        head, body, after = (self.function.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        index = builder.phi(INTEGER)
        index.add_incoming(self._integer(start), entry)
        phis = {key: Value(builder, builder.phi(x.ir.type)) for key, x in carried.items()}
        for key, phi in phis.items():
            phi.ir.add_incoming(carried[key].ir, entry)
        carried.update(phis)
        builder.cbranch(builder.icmp_signed("<", index, self._integer(stop)), body, after)
        builder.position_at_end(body)
        yield Value(builder, index)
        index.add_incoming(builder.add(index, INTEGER(step)), builder.block)
        for key, phi in phis.items():
            phi.ir.add_incoming(carried[key].ir, builder.block)
        carried.update(phis)
        builder.branch(head)
        builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """``if condition``."""
        with self.builder.if_then(condition.ir):
            yield

    def call(self, other: Routine, *arguments: Value | int) -> None:
        """Call another routine of the same module."""
        self.builder.call(other.function, [self._integer(argument) for argument in arguments])


def new_module() -> Any:
    """An empty module to put routines in."""
    return ir.Module()


class MachineCode:
    """A routine compiled for this processor. It takes arrays and integers, and frees the GIL."""

    def __init__(self, routine: Routine) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        triple, source = binding.get_process_triple(), str(routine.function.module)
        cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        target = binding.Target.from_triple(triple)
        machine = target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)
        context = binding.create_context()
        # LLVM's own cache would call back into Python, where Ctrl-C is swallowed.
        key = f"{binding.llvm_version_info} {triple} {cpu} {features}\n{source}"
        if not (code := code_cache.load(key)):
            module = binding.parse_assembly(source, context)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            code_cache.store(key, code := machine.emit_object(module))
        empty = binding.parse_assembly("", context)
        empty.triple = machine.triple
        self._engine = binding.create_mcjit_compiler(empty, machine)  # it owns the code
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        kinds = [ctypes.c_void_p] * len(routine.pointers) + [ctypes.c_int64] * len(routine.integers)
        address = self._engine.get_function_address(routine.function.name)
        self._function = ctypes.CFUNCTYPE(None, *kinds)(address)

    def __call__(self, *arguments: Any) -> None:
        self._function(*(x if isinstance(x, int) else x.ctypes.data for x in arguments))


def aligned_zeros(size: int) -> Floats:
    """They start on a cache line."""
    room = np.zeros(size + 8)
    return room[-room.ctypes.data % 64 // 8 :][:size]


@functools.cache
def has_wide_registers() -> bool:
    """Whether one register holds a whole vector."""
    return bool(binding.get_host_cpu_features().get("avx512f"))
