"""Means, covariances and Jacobians of a random map, as sums over nodes that serve every state."""

import copy
import functools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from masterflow._averaging.adaptive import ROUGH_NODES, Choice, choose
from masterflow._averaging.array_sums import ArraySums
from masterflow._averaging.derivatives import differences
from masterflow._averaging.integrand import TOLERABLE, Integrand
from masterflow._averaging.nodes import sobol_nodes
from masterflow._errors import PerformanceWarning, warn
from masterflow._expression.operations import Form
from masterflow._expression.structure import form_of, is_transparent
from masterflow._numerics.arrays import Floats, Integers, pieces
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._problem import Diagnostic
from masterflow._sources import Cycle
from masterflow._sources.random_map import RandomMap

_NUMBERS_AT_ONCE = 2**17  # results of one pass through the program; they should fit in the cache
_FEWEST_AT_ONCE = 256  # samples, however wide each is
_FEW_VARIABLES = 32  # for which Taylor arithmetic is as fast as the gradient of the array graph
_FEW_POINTS = 4  # and at which it is not, for want of a batch
_SMOOTH = Form.SUM, Form.PRODUCT, Form.SMOOTH
_LONG = 2**11  # rows of a record; and the most variables whose Jacobian is worth keeping
_SLOW_CALLS = 5_000_000  # of a Python function, in one average
_CHECKED_POINTS = 5  # that `refine` adds


def state_degree(function: RandomMap) -> float:
    """The degree of the outputs as polynomials in the state; inf if they are none."""
    state = set(range(function.variables))
    return np.inf if state & function.non_polynomial else function.degree(state)


def representatives(points: Floats) -> Floats:
    """A few of the finite points, from first to last, and closer together near the first."""
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        return points
    places: Integers = np.geomspace(1, len(points), _CHECKED_POINTS).round().astype(int)
    return points[np.unique(places) - 1]


class Expectation:
    """Averages of products of up to ``power`` outputs. Points are given as (point, input).

    The quadrature is chosen at ``points``. Call `refine` with the points that were really visited,
    and start again if it says so; then pass on `check` and `error`.
    """

    is_split = False  # whether only the averages have derivatives
    sums: ArraySums | None = None  # the faster way for a large map that is traced
    _is_affine = False  # and a pass over its data is dear, so that `_line` is worth keeping
    _has_warned = False

    def __init__(
        self, function: RandomMap, power: int, points: Floats, derivatives: Sequence[int] = ()
    ) -> None:
        self.function = function
        self._integrand = Integrand(function, power, points, derivatives)
        self._is_affine = (
            any(isinstance(x, Cycle) and x.size >= _LONG for x in function.finite.values())
            and function.given == function.variables <= _LONG
            and state_degree(function) <= 1
        )
        self._adopt(choose(self._integrand))

    def _adopt(self, choice: Choice) -> None:
        """Take a quadrature, and forget what came from the last."""
        self.choice = choice
        self._rough: Expectation | None = None
        self._line: tuple[Floats, Floats] | None = None
        arrays = self.function.arrays
        if arrays and is_transparent(arrays):
            self.sums = ArraySums(self.function, arrays, choice.quadrature)

    def refine(self, points: Floats) -> bool:
        """Make the quadrature fit these points too. Returns whether that changed it."""
        if self.choice.is_exact:
            return False
        added = representatives(points)
        if not len(added):
            return False
        before = self.size
        points = np.vstack([self._integrand.points, added])
        self._integrand = attrs.evolve(self._integrand, points=points)
        self._adopt(choose(self._integrand))
        return self.size != before

    @property
    def size(self) -> int:
        """The number of samples for one point."""
        return len(self.choice.quadrature.weights)

    @property
    def error(self) -> float:
        """The estimated relative error of the averages."""
        return self.choice.error

    @property
    def has_series(self) -> bool:
        """Whether the Taylor series of single samples may be averaged."""
        return not (self.is_split or self.function.is_opaque)

    def check(self, subject: str) -> Iterator[Diagnostic]:
        """Whether the averages have converged."""
        if self.error > TOLERABLE:
            yield Diagnostic(
                "quadrature",
                f"The average of {subject} did not converge: it changes by {self.error:.1%} "
                "between quadratures. The moment may be infinite.",
            )

    def _over(self, quadrature: Quadrature) -> "Expectation":
        other = copy.copy(self)
        other._adopt(attrs.evolve(self.choice, quadrature=quadrature, rough=None))
        return other

    def coarsened(self, count: int) -> "Expectation":
        """The same average over this many Sobol points."""
        return self._over(sobol_nodes(self.function, count))

    def rougher(self) -> "Expectation":
        """A cheaper average, good to about a percent; or this one, if it is cheap or exact."""
        if self.size <= ROUGH_NODES or not self.error or not self.choice.rough:
            return self
        self._rough = self._rough or self._over(self.choice.rough)
        return self._rough

    def blocks(self, points: int, samples: int) -> Iterator[tuple[slice, Floats, Floats]]:
        """Slices of the points, with pieces of the nodes and weights: so many samples at once."""
        nodes, weights = self.choice.quadrature
        for rows in pieces(points, samples // len(weights)):
            for piece in pieces(len(weights), samples):
                yield rows, nodes[:, piece], weights[piece]

    def samples(self, points: Floats, width: int = 0) -> Iterator[tuple[slice, Floats, Floats]]:
        """Slices of the points, with outputs as (output, point, node) and weights, in pieces.

        The caller will hold ``width`` more numbers for each sample.
        """
        function = self.function
        calls = (function.arrays or function.program).calls
        is_slow = calls and function.is_opaque and len(points) * self.size > _SLOW_CALLS
        if is_slow and not self._has_warned:  # now, since it is of no use after the wait
            self._has_warned = True
            warn(
                f"{calls[0].why_uncompiled} Each average over the data calls it millions of times.",
                PerformanceWarning,
            )
        at_once = _samples_at_once(len(function.program.outputs) + width // 8)
        for rows, nodes, weights in self.blocks(len(points), at_once):
            yield rows, function.values(points[rows], nodes), weights

    def _offset_and_slope(self) -> tuple[Floats, Floats]:
        """Of the mean of an affine map, by one pass over the data for all later calls."""
        if self._line is None:
            origin = np.zeros((1, self.function.given))
            self._line = self._summed_mean(origin)[0], self._summed_jacobian(origin)[0]
        return self._line

    @np.errstate(invalid="ignore", over="ignore")
    def mean(self, points: Floats, *, absolute: bool = False) -> Floats:
        """The mean, as (point, output); or that of the absolute value, which sets its rounding."""
        if self._is_affine and not absolute:
            offset, slope = self._offset_and_slope()
            return offset + points @ slope.T
        return self._summed_mean(points, absolute=absolute)

    def _summed_mean(self, points: Floats, *, absolute: bool = False) -> Floats:
        if self.sums and len(points) == 1 and not absolute:
            return self.sums.mean(points[0])
        total = np.zeros((len(points), len(self.function.program.outputs)))
        for rows, values, weights in self.samples(points):
            if absolute:
                values = abs(values)
                weights = abs(weights)
            total[rows] += np.vecdot(values, weights).T
        return total

    @np.errstate(invalid="ignore", over="ignore")
    def covariance(self, points: Floats, *, diagonal: bool = False) -> Floats:
        """The covariance, as (point, output, output), or just its diagonal."""
        mean = self.mean(points)
        total = np.zeros(mean.shape if diagonal else mean.shape + mean.shape[1:])
        for rows, values, weights in self.samples(points):
            deviation = values.swapaxes(0, 1) - mean[rows, :, None]
            weighted = deviation * weights[..., None, :]
            total[rows] += np.vecdot(weighted, deviation) if diagonal else weighted @ deviation.mT
        return total

    @np.errstate(invalid="ignore", over="ignore")
    def jacobian(self, points: Floats) -> Floats:
        """The derivative of the mean, as (point, output, input)."""
        if self._is_affine:
            return np.tile(self._offset_and_slope()[1], (len(points), 1, 1))
        return self._summed_jacobian(points)

    @functools.cached_property
    def _is_smooth(self) -> bool:
        arrays = self.function.arrays
        return arrays is not None and all(form_of(x) in _SMOOTH for x in arrays.instructions)

    def _summed_jacobian(self, points: Floats) -> Floats:
        outputs = len(self.function.program.outputs)
        inputs = self.function.variables
        # Taylor arithmetic knows more about corners, so it is used where it is as fast.
        is_faster = inputs > _FEW_VARIABLES or (len(points) <= _FEW_POINTS and self._is_smooth)
        if self.sums and (is_faster or self.function.is_opaque):
            return np.array([self.sums.jacobian(point) for point in points])
        total = np.zeros((len(points), outputs, inputs))
        for rows, nodes, weights in self.blocks(len(points), _samples_at_once(outputs * inputs)):
            total[rows] += np.moveaxis(self.slopes(points[rows], nodes) @ weights, -1, 0)
        return total

    def slopes(self, points: Floats, nodes: Floats) -> Floats:
        """The derivative for each sample of the sources, as (output, input, point, node)."""
        if self.function.is_opaque:
            values = functools.partial(self.function.values, nodes=nodes)
            return differences(values, points, self.function.variables, abs(values(points)))
        return self.function.series(points, nodes, 1)[:, 1:]


def _samples_at_once(width: int) -> int:
    return max(_NUMBERS_AT_ONCE // width, _FEWEST_AT_ONCE)
