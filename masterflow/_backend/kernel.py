"""What the two kernels share. Each iterates a program in machine code.

The program maps (carried values, gains, normals, uniforms) to new carried values. Numbers and
tables are inputs of the code, which depends on the program's form alone.
"""

import abc
import functools
import math
import threading
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np

from masterflow._backend.jit import MachineCode, aligned_zeros
from masterflow._backend.moments import Moments
from masterflow._cost import CACHE_MISS
from masterflow._expression.graph import Instruction, Program
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._numerics.arrays import Array, Floats, Integers

_COMPILING = threading.Lock()
_CACHE = 2**23  # bytes
_DEAR = 20  # additions that take as long as a quotient, an exponential or a scattered load


@attrs.frozen
class Ports:
    """How many scalars of each kind a program takes, and how many carried ones are the state."""

    carried: int
    gains: int
    normals: int
    uniforms: int
    recorded: int

    @property
    def draws(self) -> int:
        """Random numbers a step."""
        return self.normals + self.uniforms


class Leg(NamedTuple):
    """Steps to take, one for each row of ``gains``."""

    carried: Floats  # (row, member), in the order of `Kernel.by_member`; changed in place
    randomness: Array  # their streams or, for a fed kernel, their draws as (step, row, member)
    gains: Floats
    first_step: int
    keep: Integers  # the positions of the steps after which to record


def work_of(program: Program) -> float:
    """The additions that would take as long in machine code."""
    total = 0.0
    for position, (name, operands, payload) in program.body():
        shape = program.shapes[position]
        if name in ("reduce", "write"):
            shape = program.shapes[operands[name == "write"]]
        elif name in ("solve", "cholesky"):
            shape = (*shape, shape[-2])
        elif name == "view":
            shape = () if payload.jumps else (0,)
        is_smooth = name in OPERATIONS and OPERATIONS[name].form is Form.SMOOTH
        is_dear = is_smooth or name in ("divide", "lookup", "scan")
        total += math.prod(shape) * (1 + _DEAR * is_dear) if operands else 1
    return total


class Kernel(abc.ABC):
    """A program without calls, to be compiled. With ``is_fed`` the caller gives the random numbers.

    ``readout`` maps the state to the number of a cell, then to what is tallied.
    """

    by_member: ClassVar[bool]  # whether a member's values lie side by side, and none is padding
    cost: float  # of one member's step, in seconds
    compile_cost: float  # whether or not the code is in a cache, so that counted work repeats
    _design: Any  # all that the machine code depends on

    def __init__(self) -> None:
        self._constants: list[float] = []
        self._tables: list[Floats] = []

    def _table(self, table: Floats) -> int:
        """Its position among those that the code is given."""
        if not any(table is x for x in self._tables):
            self._tables.append(table)
        return next(k for k, x in enumerate(self._tables) if x is table)

    @property
    def _misses(self) -> float:
        """The cost of fetching one row of each table that is too large for the cache."""
        return CACHE_MISS * sum(x.nbytes > _CACHE for x in self._tables)

    def _without_numbers(self, program: Program) -> tuple[Instruction, ...]:
        """Each constant's payload becomes its position among the numbers, or the tables."""
        instructions = list(program.instructions)
        for k, (name, _, payload) in program.body():
            if name == "constant" and program.shapes[k]:
                payload = self._table(np.ascontiguousarray(payload, float))
            elif name == "constant":
                self._constants.append(payload)
                payload = len(self._constants) - 1
            instructions[k] = instructions[k]._replace(payload=payload)
        return tuple(instructions)

    @abc.abstractmethod
    def _compile(self) -> tuple[MachineCode, int]:
        """The code, and the size of the scratch that it needs."""

    @functools.cached_property
    def _code(self) -> tuple[MachineCode, int]:
        with _COMPILING:  # else each thread would compile it
            return self._compile()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_code"}

    def _run(self, leg: Leg, records: Floats, counts: Integers, tallied: int) -> None:
        carried, randomness, gains, first_step, keep = leg
        code, scratch = self._code
        assert carried.flags["F" if self.by_member else "C"]
        assert randomness.flags.c_contiguous
        assert gains.flags.c_contiguous
        slots = np.full(len(gains), -1, np.int64)
        slots[keep] = np.arange(len(keep))
        tables = np.array([table.ctypes.data for table in self._tables], np.uint64)
        fixed = np.array(self._constants, float), tables, aligned_zeros(scratch)
        sizes = carried.shape[1], first_step, len(gains), tallied, counts.shape[1]
        code(carried, randomness, gains, slots, records, counts, *fixed, *sizes, len(keep))

    @abc.abstractmethod
    def advance(self, leg: Leg) -> Floats:
        """Take the steps, and return the recorded states, as (record, row, member)."""

    @abc.abstractmethod
    def tally(self, leg: Leg, members: int, cells: int) -> tuple[Moments, Integers]:
        """As `advance`, but return the moments and counts of the readout, over ``members``."""
