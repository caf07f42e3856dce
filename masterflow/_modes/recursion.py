"""The step of the moments: of each mode, and of the small parts.

With the gains a, the mean step E[Q | s] and its noise N,

    m <- m + a E Q,        C <- Cov(s + a E[Q | s]) + a N a.

The graphs here are scalar. Their inputs may be numbers, or arrays along the modes.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.affine import exceeds, substituted
from masterflow._expression.graph import Node, Program, inputs_of, new_inputs, walk
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.structure import functions_of
from masterflow._modes.averages import Averages
from masterflow._modes.forms import Kind, Linear, Noisy, times, total
from masterflow._modes.one_mode import OneMode
from masterflow._modes.reading import Reading
from masterflow._modes.stein import Stein
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Problem, Request
from masterflow._reductions.overlaps.long_axis import Asymmetry
from masterflow._sources import StepCount

TWINS = 3  # whose sums are shifted; see `scatter`
MAX_FIELDS = 16  # the manual states this limit


class Moments:
    """Of some scalars of the state: their means, their variances, then the other covariances."""

    def __init__(self, means: Sequence[Node], forms: Sequence[Linear]) -> None:
        self._forms = forms
        self.count = len(forms)
        variables = [next(iter(x.slopes)) for x in forms]
        self.random = [k for k, x in enumerate(variables) if x.kind is Kind.STATE]
        self.pairs = [(k, k) for k in range(self.count)]
        self.pairs += itertools.combinations(self.random, 2)
        self.inputs = [*means, *new_inputs(len(self.pairs))]
        for (j, k), node in zip(self.pairs, self.inputs[self.count :], strict=True):
            variables[j].covariances[variables[k]] = node
            variables[k].covariances[variables[j]] = node

    def stepped(self, stein: Stein, q: Sequence[Noisy], gains: Sequence[Node]) -> list[Node]:
        """The inputs after a step."""
        new = [s + stein.drift(x).scaled(a) for s, x, a in zip(self._forms, q, gains, strict=True)]
        # A twin's shift stands for a deviation. Others feel it, but it must not move the mean back.
        shifts = {
            k: s.mean.operands[1] for s in self._forms if s.mean.operands for k in s.slopes.keys()
        }
        means = [
            total(
                [x.mean, *(-times(x.slopes[k], own) for k, own in shifts.items() if k in x.slopes)]
            )
            for x in new
        ]
        noises = (times(gains[j] * gains[k], stein.noise(q[j], q[k])) for j, k in self.pairs)
        spreads = (new[j].covariance(new[k]) for j, k in self.pairs)
        return means + [*map(total, zip(spreads, noises, strict=True))]


class Recursion:
    """That of a model, with the observables of a request. It raises `UnsupportedError`.

    A step takes the `modes`, the `small` parts and the `sums`. Beside those it reads the
    `constants` of each mode, the `drivers` of that step, and the values of `Averages`.
    """

    def __init__(self, problem: Problem, request: Request) -> None:
        self.problem = problem
        self.last_step = request.last_step
        self.mode = mode = OneMode(problem, request)
        rows = len(mode.large)
        reading = Reading(mode)
        self.modes = Moments(mode.state[:rows], reading.state[:rows])
        self.small = Moments(mode.state[rows:], reading.state[rows:])
        stein = reading.stein
        gains = new_inputs(len(problem.schedules))
        owners = problem.layout.owners[np.append(mode.large[:, 0], mode.small)]
        by_scalar = [gains[k] for k in owners]
        with mode.naming_the_term():
            q, observed = reading.forms()
            if len(stein.fields) > MAX_FIELDS:
                raise UnsupportedError(
                    f"The model reads its input through {len(stein.fields)} inner products, past "
                    f"the limit of {MAX_FIELDS} for DeterministicEquivalent."
                )
            new = self.modes.stepped(stein, q[:rows], by_scalar[:rows])
            new += self.small.stepped(stein, q[rows:], by_scalar[rows:])
            self.averages = Averages(stein, mode.sources)
            vectors = list(stein.fields.values())
            pairs = itertools.combinations_with_replacement(vectors, 2)
            products = [total((u[z] * v[z]).mean for z in u if z in v) for u, v in pairs]
            point = [*map(reading.summed, products)]  # B, and then the numbers that c reads
            point += [stein.numbers[x].mean for x in self.averages.numbers]

            outputs = [*new, *observed, *point]
            self._clocks = [k for k, x in mode.sources.items() if isinstance(x, StepCount)]
            terms = _needed(reading.sums, outputs)
            driven = functions_of(self._clocks, [*outputs, *terms.values(), *products])
            inputs = dict(zip(driven, new_inputs(len(driven)), strict=True))
            for node in walk([*outputs, *terms.values()], inputs):
                if node.operands and node.name not in OPERATIONS and node not in inputs:
                    raise Asymmetry(node, "is an untraced function of the state, or a table")

        self.drivers = gains + [*inputs.values()]  # the gains, then the functions of the step
        self._driven = Program.of(self._clocks, driven)
        own = {x for x in self._clocks if mode.sources[x].is_datum}
        self.curriculum = [len(gains) + k for k, x in enumerate(driven) if own & {*inputs_of([x])}]
        self.new, self.observed, self.point, self.products = (
            substituted(x, inputs) for x in (new, observed, point, products)
        )
        self.sums = dict(zip(terms, substituted([*terms.values()], inputs), strict=True))
        self.shifted = [x for x in [*self.small.inputs, *self.sums] if x in reading.shifts]
        self.shifts = [reading.shifts[x] for x in self.shifted]
        read = inputs_of([*self.new, *self.observed, *self.point, *self.sums.values()])
        self.doubts = [x for x in stein.doubts if x in read]

        # Where B enters linearly, its mean is all that matters.
        self.is_exact = (
            self.averages.is_affine
            and not (self.doubts or self.small.count)
            and self.sums.keys().isdisjoint(inputs_of([*self.new, *self.sums.values()]))
            and not exceeds(1, self.observed, [*self.sums, *stein.averages.values()])
        )

    @property
    def members(self) -> int:
        """The answer's own, its twins and one for each doubt."""
        return 1 if self.is_exact else 1 + TWINS + len(self.doubts)

    def drivers_at(self, steps: Integers) -> Floats:
        """As (step, driver)."""
        driven = evaluate(self._driven, [1.0 * steps] * len(self._clocks), steps.shape)
        gains = self.problem.gains(steps.clip(0, max(self.last_step - 1, 0)))  # an array ends there
        return np.hstack([gains, driven.T])


# A refusal, a cost and an answer all need it. It lasts as long as the graph of its observables.
_READ: weakref.WeakKeyDictionary[Program, Recursion] = weakref.WeakKeyDictionary()


def recursion_of(problem: Problem, request: Request) -> Recursion:
    """It is read only once."""
    known = _READ.get(request.graph)
    if not (known and known.problem is problem and known.last_step == request.last_step):
        known = _READ[request.graph] = Recursion(problem, request)
    return known


def _needed(sums: dict[Node, Node], outputs: Iterable[Node]) -> dict[Node, Node]:
    """The sums that are read, in their order. One may read earlier ones."""
    read = set(inputs_of(outputs))
    for node, term in reversed(sums.items()):
        if node in read:
            read.update(inputs_of([term]))
    return {node: term for node, term in sums.items() if node in read}
