"""The kernel that suits a program; and the same steps in NumPy, where none does.

The lane kernel needs a member for each lane, and writes out each entry of each array. So few
members, or long arrays, go to the loop kernel.
"""

import math

import attrs
import numpy as np

from masterflow._backend.kernel import Kernel, KernelCall, Ports
from masterflow._backend.lane_kernel import LaneKernel
from masterflow._backend.loop_kernel import LoopKernel
from masterflow._expression.graph import Instruction, Program, Symbolic
from masterflow._expression.memo import Memo
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.scalars import in_scalars, scalar_count
from masterflow._expression.tracing import MAX_OPERATIONS
from masterflow._numerics.arrays import Floats

_MOST_SCALARS = 3 * MAX_OPERATIONS  # in the lane kernel: a rule, its sampling and its update
_FEW_MEMBERS = 4  # fewer leave most lanes idle

# These were found by trial.
_MOST_NODES = 4_000  # that the loop kernel compiles; each is a loop or a part of one
_SHORT = 20  # entries in the average array, up to which vectors across members are faster
_TINY = 60  # scalars, up to which one member is moved faster without loops

_KERNELS = Memo(16, 2**21)  # a larger table takes longer to compare than a program to prepare


def kernel_for(
    step: Program, ports: Ports, readout: Program | None, members: int, is_fed: bool
) -> Kernel | None:
    """The faster one; None if the programs call Python, or are too long to compile."""
    numbers: list[float] = []
    step = _with_blanks(step, numbers)
    readout = readout and _with_blanks(readout, numbers)
    design = step, ports, readout, members < _FEW_MEMBERS, is_fed
    kernel = _KERNELS.recalled(lambda: _chosen(*design), design)
    return kernel and kernel.filled(numbers)


def _with_blanks(program: Program, numbers: list[float]) -> Program:
    """Move its ordinary numbers to the end of a list, so that one kernel serves any others.

    No rewrite can see a blank. So whole numbers and halves stay, as do divisors and exponents.
    """
    instructions = list(program.instructions)
    read = {x.operands[1] for x in instructions if x.name in ("divide", "power")}
    for k, (name, _, payload) in program.body():
        is_number = name == "constant" and type(payload) is float and math.isfinite(payload)
        if is_number and payload % 0.5 and k not in read:
            instructions[k] = Instruction(name, (), Symbolic(math.nan, len(numbers)))
            numbers.append(payload)
    return attrs.evolve(program, instructions=tuple(instructions))


def _chosen(
    step: Program, ports: Ports, readout: Program | None, are_few: bool, is_fed: bool
) -> Kernel | None:
    programs = [step, readout] if readout else [step]
    if any(x.calls for x in programs):
        return None
    nodes = sum(len(x.instructions) for x in programs)
    scalars = sum(scalar_count(x) + x.sizes[1] for x in programs)
    prefers_loops = are_few or scalars > min(_SHORT * nodes, _MOST_SCALARS)
    if prefers_loops and nodes <= _MOST_NODES:
        if scalars <= _TINY:  # scalars stay in registers from step to step, and arrays do not
            unrolled = [in_scalars(x, math.inf) for x in programs]
            if not any(x.name == "lookup" for own in unrolled for x in own.instructions):
                programs = unrolled
        return LoopKernel(programs[0], ports, *programs[1:], is_fed=is_fed)
    if scalars > _MOST_SCALARS:
        return None
    programs = [in_scalars(x, math.inf) for x in programs]
    return LaneKernel(programs[0], ports, *programs[1:], is_fed=is_fed)


def advance_in_numpy(step: Program, ports: Ports, call: KernelCall) -> Floats:
    """As `Kernel.advance`, for a kernel that is fed and lies by member."""
    rows = call.carried
    members = rows.shape[1]
    records = np.empty((len(call.keep), ports.recorded, members))
    slots = {n: slot for slot, n in enumerate(call.keep)}
    for n, draws in enumerate(call.randomness[..., :members]):
        gains = np.broadcast_to(call.gains[n], (members, ports.gains))
        rows[:] = evaluate_rows(step, np.hstack([rows.T, gains, draws.T])).T
        if n in slots:
            records[slots[n]] = rows[: ports.recorded]
    return records
