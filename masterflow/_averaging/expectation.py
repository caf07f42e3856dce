"""Means, covariances and Jacobians of a random map, averaged over its sources."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np

from masterflow._averaging.adaptive import CONVERGED, TOLERABLE, AdaptiveQuadrature
from masterflow._averaging.array_sums import ArraySums
from masterflow._errors import PerformanceWarning, UnsupportedError, warn
from masterflow._numerics.arrays import Floats, pieces
from masterflow._problem import Diagnostic
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Cycle

_NUMBERS_AT_ONCE = 2**17  # results of one pass through the program; they should fit in the cache
_FEW_VARIABLES, _ROUGH_NODES = 32, 2**14
_LONG = 2**11  # rows of a record; and the most variables whose Jacobian is worth keeping
_PATIENT_CALLS = 5_000_000  # of a Python function, in one average


def state_degree(function: RandomMap) -> float:
    """The degree of the outputs as polynomials in the state; inf if they are none."""
    state = set(range(function.variables))
    return np.inf if state & function.non_polynomial else function.degree(state)


class Expectation:
    """Averages of products of up to ``power`` outputs. Points are given as (point, input).

    The quadrature is chosen at ``points``. Call `refine` with the points that were really visited,
    and start again if it says so; then pass on `check` and `error`.
    """

    is_split = False  # whether only the averages have derivatives
    _has_warned = False
    _rough: "tuple[object, Expectation] | None" = None  # for this choice
    _sums: ArraySums | None = None
    _line: tuple[object, tuple[Floats, Floats] | None] | None = None

    def __init__(
        self, function: RandomMap, power: int, points: Floats, derivatives: Sequence[int] = ()
    ) -> None:
        self.function, self._search = function, AdaptiveQuadrature(function, power, derivatives)
        self._points = points
        self.choice = self._search.choose(points)

    def refine(self, points: Floats) -> bool:
        """Make the quadrature fit these points too. Returns whether that changed it."""
        if self._search.exact or not len(some := self._spread(points)):
            return False
        self._points, before = np.vstack([self._points, some]), self.choice.quadrature
        self.choice = self._search.choose(self._points)
        return len(self.choice.quadrature.weights) != len(before.weights)

    @staticmethod
    def _spread(points: Floats) -> Floats:
        """A few of the finite points, from first to last."""
        points = points[np.isfinite(points).all(axis=1)]
        rows = np.unique(np.geomspace(1, len(points) or 1, 5).round().astype(int)) - 1
        return np.asarray(points[rows[: len(points)]])

    @property
    def size(self) -> int:
        """The number of samples for one point."""
        return len(self.choice.quadrature.weights)

    @property
    def error(self) -> float:
        """The estimated relative error of the averages."""
        return self.choice.error

    def check(self, subject: str) -> Iterator[Diagnostic]:
        """Whether the averages have converged."""
        if self.error > TOLERABLE:
            yield Diagnostic(
                "quadrature",
                f"The average of {subject} did not converge: it changes by {self.error:.1%} "
                "between quadratures. The moment may be infinite.",
            )

    def coarsened(self, count: int) -> "Expectation":
        """The same average over this many Sobol points."""
        other = copy.copy(self)
        other.choice = attrs.evolve(self.choice, quadrature=self._search.sample(count))
        return other

    def rougher(self) -> "Expectation":
        """A cheaper average, good to about a percent; or this one, if it is cheap or exact."""
        if self.size <= _ROUGH_NODES or not self.error:
            return self
        if self._rough is None or self._rough[0] is not self.choice:
            other, own = copy.copy(self), self._search.rougher(self.choice, _ROUGH_NODES)
            other.choice = attrs.evolve(self.choice, quadrature=own)
            other._rough, self._rough = (other.choice, other), (self.choice, other)
        return self._rough[1]

    def _blocks(self, points: int, width: int) -> Iterator[tuple[slice, Floats, Floats]]:
        """Slices of the points, each with the nodes and weights in pieces."""
        nodes, weights = self.choice.quadrature
        samples = max(_NUMBERS_AT_ONCE // width, 256)
        for rows in pieces(points, samples // len(weights)):
            for piece in pieces(len(weights), samples):
                yield rows, nodes[:, piece], weights[piece]

    @property
    def sums(self) -> ArraySums | None:
        """The faster way for a large map that is traced."""
        arrays = self.function.arrays
        if not arrays or arrays.calls or self.is_split:
            return None
        if not self._sums or self._sums.quadrature is not self.choice.quadrature:
            self._sums = ArraySums(self.function, self.choice.quadrature)
        return self._sums

    def _affine(self) -> tuple[Floats, Floats] | None:
        """The mean at 0 and its Jacobian, where that is all, and a pass over a record is dear."""
        if self.is_split:
            return None
        function, quadrature = self.function, self.choice.quadrature
        if self._line is None or self._line[0] is not quadrature:
            self._line = quadrature, None
            is_long = any(
                isinstance(x, Cycle) and x.size >= _LONG for x in function.finite.values()
            )
            if (
                is_long
                and function.given == function.variables <= _LONG
                and state_degree(function) <= 1
            ):
                origin = np.zeros((1, function.given))
                self._line = quadrature, (self.mean(origin)[0], self.jacobian(origin)[0])
        return self._line[1]

    @property
    def has_series(self) -> bool:
        """Whether the Taylor series of single samples may be averaged."""
        return not (self.is_split or self.function.is_opaque)

    def samples(self, points: Floats, width: int = 0) -> Iterator[tuple[slice, Floats, Floats]]:
        """Slices of the points, with outputs as (output, point, node) and weights, in pieces.

        The caller will hold ``width`` more numbers for each sample.
        """
        calls = (self.function.arrays or self.function.program).calls
        is_slow = len(points) * self.size > _PATIENT_CALLS and self.function.is_opaque and calls
        if is_slow and not self._has_warned:  # now, since it is of no use after the wait
            self._has_warned = True
            cause = calls[0].why_uncompiled
            warn(
                f"{cause} Each average over the data calls it millions of times.",
                PerformanceWarning,
            )
        width = len(self.function.program.outputs) + width // 8
        for rows, nodes, weights in self._blocks(len(points), width):
            yield rows, self.function.values(points[rows], nodes), weights

    def mean(self, points: Floats, *, absolute: bool = False) -> Floats:
        """The mean, as (point, output); or that of the absolute value, which sets its rounding."""
        total = np.zeros((len(points), len(self.function.program.outputs)))
        with np.errstate(invalid="ignore", over="ignore"):
            if not absolute and (line := self._affine()):
                return np.asarray(line[0] + points @ line[1].T)
            if not absolute and len(points) == 1 and (sums := self.sums):
                return sums.mean(points[0])[None]
            for rows, values, weights in self.samples(points):
                pair = (abs(values), abs(weights)) if absolute else (values, weights)
                total[rows] += np.vecdot(*pair).T
        return total

    def covariance(self, points: Floats, *, diagonal: bool = False) -> Floats:
        """The covariance, as (point, output, output), or just its diagonal."""
        mean = self.mean(points)
        total = np.zeros(mean.shape if diagonal else mean.shape + mean.shape[1:])
        with np.errstate(invalid="ignore", over="ignore"):
            for rows, values, weights in self.samples(points):
                deviation = values.swapaxes(0, 1) - mean[rows, :, None]
                weighted = deviation * weights[..., None, :]
                products = np.vecdot(weighted, deviation) if diagonal else weighted @ deviation.mT
                total[rows] += products
        return total

    def jacobian(self, points: Floats) -> Floats:
        """The derivative of the mean, as (point, output, input)."""
        outputs, inputs = len(self.function.program.outputs), self.function.variables
        total = np.zeros((len(points), outputs, inputs))
        with np.errstate(invalid="ignore", over="ignore"):
            if line := self._affine():
                return total + line[1]
            # Taylor arithmetic knows more about corners, and is as fast for few variables.
            if (sums := self.sums) and (inputs > _FEW_VARIABLES or self.function.is_opaque):
                return np.array([*map(sums.jacobian, points)])
            for rows, nodes, weights in self._blocks(len(points), outputs * inputs):
                total[rows] += np.moveaxis(self.slopes(points[rows], nodes) @ weights, -1, 0)
        return total

    def slopes(self, points: Floats, nodes: Floats) -> Floats:
        """The derivative for each sample of the sources, as (output, input, point, node)."""
        if self.function.is_opaque:
            values = functools.partial(self.function.values, nodes=nodes)
            return differences(values, points, self.function.variables, abs(values(points)))
        return self.function.series(points, nodes, 1)[:, 1:]


def differences(
    function: Callable[[Floats], Floats], points: Floats, variables: int, size: Floats
) -> Floats:
    """Central differences with two step sizes, which must agree, and are extrapolated.

    ``function`` gives (output, point, node), with the rounding errors of numbers of this ``size``.
    The result is (output, input, point, node).
    """

    def central(k: int, step: Floats) -> Floats:
        shift = np.outer(step, np.arange(points.shape[1]) == k)
        change = function(points + shift) - function(points - shift)
        return np.asarray(change / (2 * step[:, None]))

    columns = []
    for k in range(variables):
        for share in (1e-4, 1e-6, 1e-8, 1e-10):
            step = share * np.maximum(abs(points[:, k]), 1.0)
            coarse, fine = central(k, step), central(k, step / 2)
            noise = 1e-14 * size / step[:, None] + CONVERGED * share
            allowed = 1e-5 * abs(fine).max(axis=-1, keepdims=True) + noise
            if not np.any(abs(fine - coarse) > allowed) and np.isfinite(coarse).all():
                break
        else:
            if np.isfinite(coarse).all():
                raise UnsupportedError(
                    "The derivative of the rule must be taken by differences, which show that it "
                    "is not smooth."
                )
        columns.append(fine + (fine - coarse) / 3)
    return np.stack(columns, axis=1)
