"""All that a step of the moments reads and gives, for one model.

The graphs here are scalar. Their inputs may be numbers, or arrays along the modes.
"""

import copy
import itertools
import weakref
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._expression.affine import exceeds, substituted
from masterflow._expression.graph import Node, Program, inputs_of, new_inputs, walk
from masterflow._expression.memo import Memo
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._expression.structure import functions_of
from masterflow._modes.averages import Averages
from masterflow._modes.eigenbasis import MOST_REMEMBERED
from masterflow._modes.forms import total
from masterflow._modes.moments import MomentStep
from masterflow._modes.one_mode import OneMode
from masterflow._modes.reading import Reading
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Problem, Request
from masterflow._reductions.overlaps.long_axis import Asymmetry
from masterflow._sources import RandomGraph, StepCount

MAX_FIELDS = 16  # the manual states both limits
MAX_DEVIATIONS = 20
_ALIKE = 1e-9  # a singular value below this share of the largest adds no direction


class Recursion:
    """That of a model, with the observables of a request. It raises `UnsupportedError`.

    A step takes the `modes`, the `small` parts and the `sums`. Beside those it reads the
    `constants` of each mode, the `drivers` of that step, and the values of `Averages`.
    """

    problem: Problem  # `for_run` sets these two
    last_step: int

    def __init__(self, problem: Problem, request: Request, marked: RandomGraph) -> None:
        self.steppers: dict[bool, Any] = {}  # for `stepper_of`; all runs share them
        self.mode = mode = OneMode(problem, request, marked)
        gains = new_inputs(len(problem.schedules))
        owners = problem.layout.owners[np.append(mode.large[:, 0], mode.small)]
        by_scalar = [gains[k] for k in owners]
        with mode.naming_the_term():
            reading = Reading(mode)
            step = MomentStep(reading)
            q, observed = reading.forms()
            if directions := _directions(mode, reading.restoring(q)):  # read it again, with those
                reading = Reading(mode, directions)
                _require_few(reading.deviations, MAX_DEVIATIONS, "overlaps with the input's means")
                step = MomentStep(reading)
                q, observed = reading.forms()
            self.modes, self.small = step.modes, step.small
            self.along = [(row, mode.constants[e]) for row, e in reading.deviations]
            stein = reading.stein
            _require_few(stein.fields, MAX_FIELDS, "inner products with its input")
            new = step(q, by_scalar)
            self.averages = Averages(stein, mode.sources)
            vectors = list(stein.fields.values())
            pairs = itertools.combinations_with_replacement(vectors, 2)
            products = [total((u[z] * v[z]).mean for z in u if z in v) for u, v in pairs]
            point = [*map(reading.summed, products)]  # B, and then the numbers that c reads
            point += [stein.numbers[x].mean for x in self.averages.numbers]

            outputs = [*new, *observed, *point, *step.projections.values()]
            self._clocks = [k for k, x in mode.sources.items() if isinstance(x, StepCount)]
            terms = _needed(reading.sums, outputs)
            driven = functions_of(self._clocks, [*outputs, *terms.values(), *products])
            inputs = dict(zip(driven, new_inputs(len(driven)), strict=True))
            _require_no_event(observed, step.small.inputs, terms, mode)
            for node in walk([*outputs, *terms.values()], inputs):
                if node.operands and node.name not in OPERATIONS and node not in inputs:
                    raise Asymmetry(node, "is an untraced function of the state, or a table")

        self.drivers = [*gains, *inputs.values()]  # the gains, then the functions of the step
        self._driven = Program.of(self._clocks, driven)
        own = {x for x in self._clocks if mode.sources[x].is_datum}
        self.curriculum = [len(gains) + k for k, x in enumerate(driven) if own & {*inputs_of([x])}]
        self.new, self.observed, self.point, self.products = (
            substituted(x, inputs) for x in (new, observed, point, products)
        )
        self.sums, self.projections = (
            dict(zip(x, substituted([*x.values()], inputs), strict=True))
            for x in (terms, step.projections)
        )
        self.shifted = [x for x in [*self.small.inputs, *self.sums] if x in reading.shifts]
        self.shifts = [reading.shifts[x] for x in self.shifted]
        self.twins = 3 if len(self.small.random) < 2 else 5  # whose sums are shifted; see `scatter`
        felt = _needed(self.sums, [*self.new, *self.point])  # by the step, and not only observed
        self.felt = [k for k, x in enumerate(self.sums) if x in felt]
        read = inputs_of([*self.new, *self.observed, *self.point, *self.sums.values()])
        self.has_squares = stein.has_squares
        self.doubts = [x for x in stein.doubts if x in read]

        # Where B enters linearly, its mean is all that matters.
        self.is_exact = (
            self.averages.is_affine
            and not (self.doubts or self.small.count)
            and self.sums.keys().isdisjoint(inputs_of([*self.new, *self.sums.values()]))
            and not exceeds(1, self.observed, [*self.sums, *stein.averages.values()])
        )

    def for_run(self, problem: Problem, last_step: int) -> "Recursion":
        """A copy with the gains and the start of a problem, and averages that can adapt to it."""
        own = copy.copy(self)
        own.problem = problem
        own.last_step = last_step
        own.averages = copy.copy(self.averages)
        return own

    @property
    def members(self) -> int:
        """The answer's own, its twins and one for each doubt; without any strays."""
        return 1 if self.is_exact else 1 + self.twins + len(self.doubts)

    def drivers_at(self, steps: Integers) -> Floats:
        """As (step, driver)."""
        driven = evaluate(self._driven, [1.0 * steps] * len(self._clocks), steps.shape)
        gains = self.problem.gains(steps.clip(0, max(self.last_step - 1, 0)))  # an array ends there
        return np.hstack([gains, driven.T])


# A refusal, a cost and an answer all need it. It lasts as long as the graph of its observables.
_READ: weakref.WeakKeyDictionary[Program, Recursion] = weakref.WeakKeyDictionary()
_READINGS = Memo(2, MOST_REMEMBERED)


def recursion_of(problem: Problem, request: Request) -> Recursion:
    """It is read only once."""
    known = _READ.get(request.graph)
    if not (known and known.problem is problem and known.last_step == request.last_step):
        marked = problem.marked()
        names = problem.layout.shapes, list(problem.fields), request.field_names
        read = _READINGS.recalled(
            lambda: Recursion(problem, request, marked), marked, request.graph, names
        )
        known = _READ[request.graph] = read.for_run(problem, request.last_step)
    return known


def _require_few(found: Sized, limit: int, what: str) -> None:
    if len(found) > limit:
        raise UnsupportedError(
            f"The model has {len(found)} {what}, past the limit of {limit} for "
            "DeterministicEquivalent."
        )


def _require_no_event(
    observed: list[Node], small: list[Node], sums: dict[Node, Node], mode: OneMode
) -> None:
    """Two moments say nothing of a tail, and the twins would not show that."""
    random = {*small, *(x for x, term in sums.items() if {*mode.state} & {*inputs_of([term])})}
    for node in walk(observed):
        jumps = node.name in OPERATIONS and OPERATIONS[node.name].form is Form.JUMP
        if jumps and not random.isdisjoint(inputs_of([node])):
            raise UnsupportedError(
                "An observable tests the state, as `w[0] > 1` does. Its mean is a probability "
                "between members, and DeterministicEquivalent has only two moments."
            )


def _directions(mode: OneMode, vectors: Sequence[Node]) -> list[Node]:
    """New constants of the mode: an orthonormal basis for these vectors, with 1 for any number."""
    if not vectors:
        return []
    read = inputs_of(vectors)
    given = [mode.constants.get(x, 1.0) for x in read]
    columns = np.nan_to_num(evaluate(Program.of(read, vectors), given, (mode.size,))).T
    basis = {Node("input"): e.copy() for e in scipy.linalg.orth(columns, _ALIKE).T}
    mode.constants |= basis
    return list(basis)


def _needed(sums: dict[Node, Node], outputs: Iterable[Node]) -> dict[Node, Node]:
    """The sums that are read, in their order. One may read earlier ones."""
    read = set(inputs_of(outputs))
    for node, term in reversed(sums.items()):
        if node in read:
            read.update(inputs_of([term]))
    return {node: term for node, term in sums.items() if node in read}
