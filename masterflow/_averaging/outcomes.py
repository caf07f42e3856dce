"""The outcomes of a random map at given points, with weights that move with the point.

This is how a rule with ``sign``, ``where`` or ``clip`` of continuous data is averaged. Single
samples of it jump as the state moves, but the probabilities of its branches are smooth.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from masterflow._averaging.adaptive import AdaptiveQuadrature
from masterflow._averaging.iterated import IteratedQuadrature, Samples, times
from masterflow._averaging.orthants import Orthants
from masterflow._errors import UnsupportedError
from masterflow._expression import structure
from masterflow._expression.graph import Program
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.switches import in_sign_form, specialised
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.cubature import quadratures
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Finite

MAX_OUTCOMES = 2**22  # samples for one point
MAX_NUMBERS = 2**25  # in the first, coarsest set of them; it is copied several times
_MOST_CASES = 256
_NUMBERS_AT_ONCE = 2**21
_FEW_NODES = 13  # for all the polynomial sources; the coarsest level spends so many on each
_NODES_FOR_MOMENTS = 100  # as `AdaptiveQuadrature` takes beside Sobol points


class _Case:
    """The map once the sources that select among its branches are drawn."""

    def __init__(self, function: RandomMap, known: dict[int, int], power: int | None) -> None:
        self.program = in_sign_form(specialised(function.program, known), function.continuous)
        used, sources = structure.used_inputs(self.program), function.continuous
        finite = ((k, x) for k, x in function.finite.items() if k in used)
        self.sums = [([k], quadratures.atoms(x.probabilities)) for k, x in finite]
        if power:
            search = AdaptiveQuadrature(function, power)
            polynomial, grid = search.polynomial_part(_NODES_FOR_MOMENTS, _FEW_NODES)
            if polynomial and grid:
                self.sums.append((polynomial, grid))
                sources = {k: x for k, x in sources.items() if k not in polynomial}
        self.chance = math.prod(function.finite[k].probabilities[i] for k, i in known.items())
        self.orthants = Orthants.of(self.program, sources)
        reduced = self.orthants.general if self.orthants else None
        self.iterated = reduced or IteratedQuadrature(self.program, sources)

    def size(self, level: int) -> int:
        is_closed = self.orthants and self.orthants.count <= 3 and not level
        nodes = self.iterated.branches if is_closed else self.iterated.nodes(level)
        return math.prod(len(x.weights) for _, x in self.sums) * nodes

    def outcomes(self, points: Floats, level: int) -> Samples:
        rows = np.zeros((self.program.inputs, len(points)))
        rows[: points.shape[1]] = points.T
        samples = Samples(np.arange(len(points)), rows, np.full(len(points), self.chance, float))
        for sources, quadrature in self.sums:
            samples = times(samples, sources, quadrature)
        if self.orthants:
            return self.orthants.outcomes(samples, level)
        samples = self.iterated.expand(samples, level)
        return samples._replace(rows=evaluate(self.program, samples.rows, samples.owner.shape))


class Outcomes:
    """The weighted values of a map. Quadratures come in levels, from 0, of growing accuracy.

    With a ``power`` they serve only for moments up to that one, and so need fewer nodes.
    """

    def __init__(self, function: RandomMap, power: int | None = None) -> None:
        self.function, selectors = function, _selectors(function)
        atoms = itertools.product(*(range(source.size) for source in selectors.values()))
        self._cases = [_Case(function, dict(zip(selectors, x, strict=True)), power) for x in atoms]
        self._width = function.program.inputs + len(function.program.outputs) + 4
        self.branches = max(case.iterated.branches for case in self._cases)
        self.is_sampled = any(case.iterated.is_sampled for case in self._cases)

    @functools.cached_property
    def levels(self) -> int:
        """The number of quadratures; 1 if the first is exact."""
        levels = max(case.iterated.levels for case in self._cases)
        affordable = sum(self.size(level) <= MAX_OUTCOMES for level in range(levels))
        if affordable < min(levels, 2):
            raise self._too_many(1)
        if not all(source.has_density for source in self.function.continuous.values()):
            raise UnsupportedError(
                "A discrete SciPy distribution has too many atoms to sum over.",
                "Cut it off with Discrete.",
            )
        return affordable

    def _too_many(self, level: int) -> UnsupportedError:
        return UnsupportedError(
            f"One step has about {float(self.size(level)):.2g} outcomes to sum over. The limits "
            f"are {MAX_OUTCOMES:,} outcomes, and {MAX_NUMBERS:,} numbers in all of them."
        )

    def size(self, level: int) -> int:
        """About how many samples there are for one point."""
        return sum(case.size(level) for case in self._cases)

    def at(self, points: Floats, level: int, width: int = 0) -> Iterator[tuple[slice, Samples]]:
        """Slices of the points, with their outcomes in order. ``width`` is as in `Expectation`."""
        width += self._width
        if not level and self.size(0) * self._width > MAX_NUMBERS:
            raise self._too_many(0)
        width *= 8 if any(case.iterated.is_scanned for case in self._cases) else 1
        for rows in pieces(len(points), _NUMBERS_AT_ONCE // (width * self.size(level))):
            with np.errstate(all="ignore"):
                samples = Samples.join([x.outcomes(points[rows], level) for x in self._cases])
            order = np.argsort(samples.owner, kind="stable")
            yield rows, samples.take(order[samples.weights[order] != 0])


def _selectors(function: RandomMap) -> dict[int, Finite]:
    """The finite sources that alone decide a ``where``, as that of `random_coordinate` does."""
    program: Program = function.program
    masks = structure.dependencies(program)
    deciding = {masks[x.operands[0]] for _, x in program.body() if x.name == "where"}
    found = {k: source for k, source in function.finite.items() if 1 << k in deciding}
    is_few = math.prod(source.size for source in found.values()) <= _MOST_CASES
    return found if is_few and function.continuous else {}
