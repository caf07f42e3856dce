"""The outcomes of a random map at given points, with weights that move with the point.

This is how a rule with ``sign``, ``where`` or ``clip`` of continuous data is averaged. Single
samples of it jump as the state moves, but the probabilities of its branches are smooth.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from masterflow._averaging.integrand import require_densities
from masterflow._averaging.iterated import IteratedQuadrature
from masterflow._averaging.nodes import polynomial_grid
from masterflow._averaging.orthants import Orthants
from masterflow._averaging.samples import Samples
from masterflow._errors import UnsupportedError
from masterflow._expression import structure
from masterflow._expression.switches import in_sign_form, specialised
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.cubature import quadratures
from masterflow._sources import Finite
from masterflow._sources.random_map import RandomMap

MAX_OUTCOMES = 2**22  # samples for one point
MAX_NUMBERS = 2**25  # in the first, coarsest set of them; it is copied several times
_MOST_CASES = 256  # each has a program of its own
_NUMBERS_AT_ONCE = 2**21
_FEW_NODES = 13  # for all the polynomial sources; the coarsest level spends so many on each


def _selectors(function: RandomMap) -> dict[int, Finite]:
    """The finite sources that alone decide a ``where``, as that of `random_coordinate` does."""
    masks = structure.dependencies(function.program)
    deciding = {masks[x.operands[0]] for _, x in function.program.body() if x.name == "where"}
    found = {k: source for k, source in function.finite.items() if 1 << k in deciding}
    is_few = math.prod(source.size for source in found.values()) <= _MOST_CASES
    return found if is_few and function.continuous else {}


class _Case:
    """The map once its `_selectors` are drawn. Branches that it never takes are not split."""

    def __init__(self, function: RandomMap, drawn: dict[int, int], power: int | None) -> None:
        program = in_sign_form(specialised(function.program, drawn), function.continuous)
        used = structure.used_inputs(program)
        self._chance = math.prod(function.finite[k].probabilities[i] for k, i in drawn.items())
        self._sums = [
            ([k], quadratures.atoms(source.probabilities))
            for k, source in function.finite.items()
            if k in used
        ]
        sources = function.continuous
        grid = polynomial_grid(function, power, _FEW_NODES) if power else None
        if grid:
            self._sums.append((list(function.polynomial), grid))
            sources = function.curved
        self._route: Orthants | IteratedQuadrature
        if Orthants.fits(program, sources):
            self._route = Orthants(program, sources)
            self.iterated = self._route.general
        else:
            self._route = self.iterated = IteratedQuadrature(program, sources)

    def size(self, level: int) -> int:
        return math.prod(len(x.weights) for _, x in self._sums) * self._route.size(level)

    def outputs(self, inputs: Floats, level: int) -> Samples:
        """For inputs as (input, point), with 0 for the sources."""
        count = inputs.shape[1]
        samples = Samples(np.arange(count), inputs, np.full(count, self._chance, float))
        for sources, quadrature in self._sums:
            samples = samples.times(sources, quadrature)
        return self._route.outputs(samples, level)


class Outcomes:
    """The weighted values of a map. Quadratures come in levels, from 0, of growing accuracy.

    With a ``power`` they serve only for moments up to that one, and so need fewer nodes.
    """

    def __init__(self, function: RandomMap, power: int | None = None) -> None:
        self.function = function
        selectors = _selectors(function)
        atoms = itertools.product(*(range(source.size) for source in selectors.values()))
        self._cases = [_Case(function, dict(zip(selectors, x, strict=True)), power) for x in atoms]
        self._width = function.program.inputs + len(function.program.outputs) + 4  # of a sample
        self.branches = max(case.iterated.branches for case in self._cases)
        self.is_sampled = any(case.iterated.is_sampled for case in self._cases)

    @functools.cached_property
    def levels(self) -> int:
        """The number of quadratures; 1 if the first is exact."""
        levels = max(case.iterated.levels for case in self._cases)
        affordable = sum(self.size(level) <= MAX_OUTCOMES for level in range(levels))
        if affordable < min(levels, 2):
            raise self._too_many(1)
        require_densities(self.function)
        return affordable

    def _too_many(self, level: int) -> UnsupportedError:
        return UnsupportedError(
            f"One step has about {float(self.size(level)):.2g} outcomes to sum over. The limits "
            f"are {MAX_OUTCOMES:,} outcomes, and {MAX_NUMBERS:,} numbers in all of them."
        )

    def size(self, level: int) -> int:
        """About how many samples there are for one point."""
        return sum(case.size(level) for case in self._cases)

    def finest(self, most: float) -> int:
        """The highest level with at most so many samples for one point; or else 0."""
        return sum(self.size(level) <= most for level in range(1, self.levels))

    def at(self, points: Floats, level: int, width: int = 0) -> Iterator[tuple[slice, Samples]]:
        """Slices of the points, with their outcomes in order.

        The caller will hold ``width`` more numbers for each sample.
        """
        if not level and self.size(0) * self._width > MAX_NUMBERS:
            raise self._too_many(0)
        width += self._width
        if any(case.iterated.is_searched for case in self._cases):
            width *= 8  # for the grid of the search
        for rows in pieces(len(points), _NUMBERS_AT_ONCE // (width * self.size(level))):
            inputs = np.zeros((self.function.program.inputs, rows.stop - rows.start))
            inputs[: self.function.given] = points[rows].T
            with np.errstate(all="ignore"):
                samples = Samples.join([case.outputs(inputs, level) for case in self._cases])
            order = np.argsort(samples.owner, kind="stable")
            yield rows, samples.take(order[samples.weights[order] != 0])
