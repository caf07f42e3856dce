"""What the two kernels share. Each iterates a program in machine code.

The program maps (carried values, gains, normals, uniforms) to new carried values. These are the
state, and whatever else one step leaves for the next. The program's numbers and tables are inputs
of the code, which depends on its `Design` alone. So a sweep compiles once.
"""

import abc
import copy
import functools
import math
import threading
from typing import Any, ClassVar, NamedTuple, Self

import attrs
import numpy as np

from masterflow._backend.jit import MachineCode, aligned_zeros
from masterflow._backend.moments import Moments
from masterflow._cost import ADDITION, CACHE_MISS, PRODUCT
from masterflow._expression.arrays import LAPACK
from masterflow._expression.graph import Instruction, Program, Symbolic
from masterflow._expression.numpy_reader import products_in
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._numerics.arrays import Array, Floats, Integers

NOT_KEPT = -1  # in place of the number of a step's record
READ = -1  # in place of the number of members that are tallied: the readout itself is recorded

# These are rough figures for an ordinary core.
_NEAR_CACHE = 2**20  # bytes; a larger table is slow to read
_LAST_CACHE = 2**23  # bytes; each row of a larger table costs a `CACHE_MISS`
_SLOW_OPERATION = 20  # additions that take as long as a quotient, an exponential or a lookup

_COMPILING = threading.Lock()


@attrs.frozen
class Ports:
    """How many scalars of each kind a program takes. The first carried ones are ``recorded``."""

    carried: int
    gains: int
    normals: int
    uniforms: int
    recorded: int

    @property
    def draws(self) -> int:
        """Random numbers a step."""
        return self.normals + self.uniforms


class KernelCall(NamedTuple):
    """The arguments of one call of a kernel. It takes a step for each row of ``gains``."""

    carried: Floats  # (row, member), in the order of `Kernel.by_member`; changed in place
    randomness: Array  # their streams or, for a fed kernel, their draws as (step, row, member)
    gains: Floats
    first_step: int
    keep: Integers  # the positions of the steps after which to record


@attrs.frozen(slots=False)
class Template(Program):
    """A program without its numbers. Unlike programs, two templates can be equal.

    The payload of a constant is its position among the kernel's numbers or, for an array, among
    its tables. That of a lookup is a `TableColumn`.
    """


class TableColumn(NamedTuple):
    """What a lookup reads."""

    table: int  # its position among the kernel's tables
    width: int
    column: int
    is_large: bool


class Design(NamedTuple):
    """All that the machine code depends on."""

    ports: Ports
    step: Template
    readout: Template | None
    is_fed: bool


def is_smooth(name: str) -> bool:
    """Whether a node is an exponential, a root or their like, which take many instructions."""
    return name in OPERATIONS and OPERATIONS[name].form is Form.SMOOTH


def work_of(program: Program) -> float:
    """The additions that would take as long in machine code."""
    total = 0.0
    for position, (name, operands, payload) in program.body():
        entries = math.prod(program.shapes[position])
        if not operands:
            entries = 1
        elif name == "reduce":
            entries = math.prod(program.shapes[operands[0]])
        elif name == "write":
            entries = math.prod(program.shapes[operands[1]])
        elif name in ("solve", "cholesky"):
            entries *= program.shapes[position][-2]
        elif name in ("sort", "argsort"):
            entries *= _SLOW_OPERATION * program.shapes[position][-1].bit_length()
        elif name in LAPACK:
            entries = round(PRODUCT / ADDITION * products_in(name, program.shapes[operands[0]]))
        elif name == "matmul":
            entries *= payload.terms
        elif name == "view":  # only an address is computed, and only if it has indices
            entries = 1 if payload.jumps else 0
        total += entries
        if is_smooth(name) or name in ("divide", "lookup", "scan", "slip"):
            total += _SLOW_OPERATION * entries
    return total


def counts_of(readouts: Floats, cells: int) -> Integers:
    """The members in each cell, as (record, cell), from readouts as (record, row, member)."""
    counts = np.zeros((len(readouts), cells), np.int64)
    if cells:
        np.add.at(counts, (np.arange(len(readouts))[:, None], readouts[:, 0].astype(int)), 1)
    return counts


class Kernel(abc.ABC):
    """A program without calls, which is compiled at its first use.

    With ``is_fed`` the caller gives the random numbers. ``readout`` maps the state to the number
    of a histogram's cell, then to the quantities whose moments `tally` sums.
    """

    by_member: ClassVar[bool]  # whether a member's values lie side by side, and none is padding
    compile_cost: float  # seconds, even if the code is in a cache, so that counted work repeats

    def __init__(
        self, step: Program, ports: Ports, readout: Program | None, is_fed: bool, work: float
    ) -> None:
        """``work`` is that of one member's step, in additions."""
        self._numbers: list[float] = []
        self._tables: list[Floats] = []
        self._design = Design(
            ports, self._template(step), self._template(readout) if readout else None, is_fed
        )
        misses = sum(table.nbytes > _LAST_CACHE for table in self._tables)
        self.cost = ADDITION * work + CACHE_MISS * misses  # of one member's step, in seconds

    def _template(self, program: Program) -> Template:
        """Move a program's numbers and tables into this kernel."""
        instructions = []
        for (name, operands, payload), shape in zip(
            program.instructions, program.shapes, strict=True
        ):
            if name == "lookup":
                table, column = payload
                is_large = table.nbytes > _NEAR_CACHE
                payload = TableColumn(self._position(table), table.shape[1], column, is_large)
            elif name == "constant" and shape:
                payload = self._position(np.ascontiguousarray(payload, float))
            elif name == "constant":
                self._numbers.append(payload)
                payload = len(self._numbers) - 1
            instructions.append(Instruction(name, operands, payload))
        return Template(program.inputs, tuple(instructions), program.outputs, program.shapes)

    def filled(self, numbers: list[float]) -> Self:
        """A copy, with numbers in its blanks: `Symbolic` constants that hold their positions."""
        own = copy.copy(self)
        own._numbers = [
            numbers[x.expression] if isinstance(x, Symbolic) else x for x in self._numbers
        ]
        return own

    def _position(self, table: Floats) -> int:
        """Among the tables, to which a new one is added."""
        for position, known in enumerate(self._tables):
            if known is table:
                return position
        self._tables.append(table)
        return len(self._tables) - 1

    @abc.abstractmethod
    def _compile(self) -> tuple[MachineCode, int]:
        """The code, which takes the arguments that `_run` gives, and the size of its scratch."""

    @functools.cached_property
    def _code(self) -> tuple[MachineCode, int]:
        with _COMPILING:  # else each thread would compile it
            return self._compile()

    def __getstate__(self) -> dict[str, Any]:
        """A worker compiles for its own processor."""
        return {name: value for name, value in vars(self).items() if name != "_code"}

    def _run(self, call: KernelCall, records: Floats, counts: Integers, tallied: int) -> None:
        """Fill ``records`` with states; or, if some members are ``tallied``, from the readout."""
        carried, randomness, gains, first_step, keep = call
        assert carried.flags["F" if self.by_member else "C"]
        assert randomness.flags.c_contiguous
        assert gains.flags.c_contiguous
        code, scratch_size = self._code
        slots = np.full(len(gains), NOT_KEPT, np.int64)  # the number of each step's record
        slots[keep] = np.arange(len(keep))
        numbers = np.array(self._numbers, float)
        tables = np.array([table.ctypes.data for table in self._tables], np.uint64)
        scratch = aligned_zeros(scratch_size)
        arrays = carried, randomness, gains, slots, records, counts, numbers, tables, scratch
        code(*arrays, carried.shape[1], first_step, len(gains), tallied, counts.shape[1], len(keep))

    @abc.abstractmethod
    def _records(self, call: KernelCall, rows: int, tallied: int) -> Floats:
        """Take the steps, and return the states or the readouts as (record, row, member)."""

    def advance(self, call: KernelCall) -> Floats:
        """Take the steps, and return the recorded states, as (record, row, member)."""
        return self._records(call, self._design.ports.recorded, 0)

    def read(self, call: KernelCall) -> Floats:
        """As `advance`, but return the readout."""
        assert self._design.readout
        return self._records(call, self._design.readout.sizes[1], READ)

    @abc.abstractmethod
    def tally(self, call: KernelCall, members: int, cells: int) -> tuple[Moments, Integers]:
        """As `advance`, but return the moments and counts of the readout, over ``members``."""
