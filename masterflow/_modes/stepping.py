"""The recursion in machine code, and what is read from its state in NumPy.

A *member* here is one copy of all the moments: the answer itself, or a twin. Its state is one flat
vector of the observables' means, the small parts' moments, those of the modes, and the sums.
"""

import copy
import itertools
from typing import Any, NamedTuple

import numpy as np

from masterflow._backend.kernel import KernelCall, Ports
from masterflow._backend.loop_kernel import LoopKernel
from masterflow._cost import spend
from masterflow._expression import arrays
from masterflow._expression.graph import Node, Program, new_inputs
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.traced import Traced
from masterflow._modes.along_modes import AlongModes
from masterflow._modes.averages import Expansion
from masterflow._modes.recursion import Recursion
from masterflow._numerics.arrays import Floats, Integers


class Setting(NamedTuple):
    """What a stretch of steps holds fixed, for each member."""

    shifts: Floats
    doubts: Floats
    expansion: Expansion

    def rows(self) -> Floats:
        """As the kernel carries it."""
        point, values, slopes, *_ = self.expansion
        own = self.shifts, self.doubts, point, values, slopes
        return np.hstack([x.reshape(len(point), -1) for x in own])


class Stepper:
    """With ``records_modes``, a record holds their means and variances too."""

    def __init__(self, recursion: Recursion, records_modes: bool) -> None:
        self.recursion = r = recursion
        self.size = size = r.mode.size
        counts = len(r.observed), len(r.small.inputs), len(r.modes.inputs) * size, len(r.sums)
        ends = list(itertools.accumulate(counts, initial=0))
        self.observed, self.small, self.modes, self.sums = map(slice, ends, ends[1:])
        self.recorded = self.small.stop + 2 * r.modes.count * size * records_modes
        self._places = r.averages.places()
        self._constants = list(r.mode.constants.values())
        numbers = [*r.small.inputs, *r.sums, *r.shifts, *r.doubts, *r.drivers]
        per_mode = [*numbers, *r.modes.inputs, *r.mode.constants]
        self._terms = Program.of(per_mode, [*r.sums.values(), *r.products])
        self._point = Program.of(numbers, r.point)
        self._observed = Program.of([*numbers, *self._places], r.observed)
        self.kernel = self._compiled()
        self.cost = self.kernel.cost / 2  # of a member's step, which is one pass with few loads

    def _compiled(self) -> LoopKernel:
        """The sums and the observables are those of the new state, so a step ends with them."""
        r = self.recursion
        averages = r.averages
        width = 1 + averages.count
        shape = len(averages.functions), width + averages.count**2
        modes = [Node("input", shape=(self.size,)) for _ in r.modes.inputs]
        state = [*new_inputs(len(r.observed)), *r.small.inputs, *modes, *r.sums]
        shapes = (averages.size,), shape, (shape[0], width, averages.size)
        held = [*r.shifts, *r.doubts, *(Node("input", shape=x) for x in shapes if all(x))]
        centre, values, slopes = (
            Traced(next(x for x in held if x.shape == own) if all(own) else np.zeros(own))
            for own in shapes
        )
        along_modes = AlongModes(r.mode.constants)

        def with_averages(given: dict[Node, Node]) -> dict[Node, Node]:
            moved: Any = values[:, :width]
            if averages.size:
                moved = moved + slopes @ (
                    Traced([*map(Traced, along_modes(r.point, given))]) - centre
                )
            for node, index in self._places.items():
                table = slopes if len(index) == 3 else moved if index[1] < width else values
                given[node] = table[index].node
            return given

        def add_sums(terms: dict[Node, Node], given: dict[Node, Node]) -> dict[Node, Node]:
            for node, term in terms.items():
                (own,) = along_modes([term], given)
                given[node] = arrays.reduce("add", arrays.broadcast(own, (self.size,)), [0])
            return given

        now = with_averages(dict(zip(r.modes.inputs, modes, strict=True)))
        new = along_modes(r.new, add_sums(r.projections, now))
        new_modes = [arrays.broadcast(x, (self.size,)) for x in new[: len(modes)]]
        new_small = new[len(modes) :]
        later = new_inputs(len(r.drivers))
        before = [*r.modes.inputs, *r.small.inputs, *r.drivers]
        after = dict(zip(before, [*new_modes, *new_small, *later], strict=True))
        after = with_averages(add_sums(r.sums, after))
        outputs = [*along_modes(r.observed, after), *new_small, *new_modes]
        outputs += [after[x] for x in r.sums] + held
        step = Program.of([*state, *held, *r.drivers, *later], outputs)
        ports = Ports(step.sizes[1], 2 * len(later), 0, 0, self.recorded)
        return LoopKernel(step, ports, is_fed=True)

    def advance(self, carried: Floats, drivers: Floats, keep: Integers) -> Floats:
        """Move rows of states and settings in place; return records as (record, member, entry).

        There are drivers for each step and one more.
        """
        steps = len(drivers) - 1
        spend(self.cost * steps * len(carried))
        gains = np.ascontiguousarray(np.hstack([drivers[:-1], drivers[1:]]))
        call = KernelCall(carried.T, np.zeros((steps, 0, len(carried))), gains, 0, keep)
        return self.kernel.advance(call).swapaxes(1, 2)

    # The NumPy side. Arrays of numbers have any leading axes.

    def moments(self, state: Floats) -> Floats:
        """A view of the modes' moments, as (..., moment, mode)."""
        return state[..., self.modes].reshape(*state.shape[:-1], -1, self.size)

    def numbers(self, state: Floats, shifts: Floats, drivers: Floats) -> list[Any]:
        """The first inputs of each program."""
        columns = (
            np.moveaxis(x, -1, 0) for x in (state[..., self.small], state[..., self.sums], shifts)
        )
        return [*itertools.chain(*columns), *np.zeros(len(self.recursion.doubts)), *drivers]

    def terms(self, numbers: list[Any], moments: Floats, chosen: Any = slice(None)) -> Floats:
        """Those of each sum and then of B, for some modes whose moments are (moment, ..., mode)."""
        constants = [x[chosen] for x in self._constants]
        return evaluate(self._terms, [*numbers, *moments, *constants], moments.shape[1:])

    def point(self, numbers: list[Any], count: int) -> Floats:
        """As (member, coordinate)."""
        return evaluate(self._point, numbers, (count,)).T

    def observe(self, numbers: list[Any], expansion: Expansion) -> Floats:
        """As (member, observable)."""
        count = len(expansion.point)
        moved = expansion.at(self.point(numbers, count))
        averages = [
            moved[:, *x] if len(x) == 2 and not x[1] else 0.0 for x in self._places.values()
        ]
        return evaluate(self._observed, numbers + averages, (count,)).T


def stepper_of(recursion: Recursion, records_modes: bool) -> Stepper:
    """It is written once for all runs of a recursion."""
    if records_modes not in recursion.steppers:
        shared = Stepper(recursion, records_modes)
        del shared.recursion  # that of one run
        recursion.steppers[records_modes] = shared
    stepper: Stepper = copy.copy(recursion.steppers[records_modes])
    stepper.recursion = recursion
    spend(stepper.kernel.compile_cost)
    return stepper
