"""What a quadrature must get right: the powers of each output of a map, and their derivatives."""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from masterflow._averaging.nodes import is_from_scipy, sobol_nodes
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._sources.random_map import RandomMap

# Errors are relative to the mean absolute value of what is averaged. All were found by trial.
CONVERGED = 1e-9  # the aim of a grid
GOOD_FOR_SOBOL = 3e-4  # the aim of sampled points
TOLERABLE = 2e-3  # a larger error gets a warning

_NUMBERS_AT_ONCE = 2**19
_DIFFERENCE = 1e-3  # of the state: the step that stands for the derivative of an untraced map
_TAILS = np.array([1e-8, 1e-15])  # probabilities: a far one, and about the last that 1 - u resolves
_TAIL_POINTS = 8  # of the other sources, while one is in its tail


def relative(error: Floats, scale: Floats) -> float:
    """The largest ratio. Points where the function itself is not finite are left to the caller."""
    usable = np.isfinite(scale) & (scale > 0)
    return float(np.max(abs(error[usable]) / scale[usable], initial=0.0))


def oblique(function: RandomMap) -> Floats:
    """A direction of the state that no symmetry singles out. It is 0 in the fixed inputs."""
    return np.pad(np.sin(1.0 + np.arange(function.variables)), (0, function.fixed))


def require_densities(function: RandomMap) -> None:
    """Refuse the discrete laws that are known only by their quantiles."""
    if not all(source.has_density for source in function.continuous.values()):
        raise UnsupportedError(
            "A discrete SciPy distribution has too many atoms to sum over.",
            "Cut it off with Discrete.",
        )


@attrs.frozen(eq=False, slots=False)
class Integrand:
    """``f^k`` for each output f and k up to ``power``, at points given as (point, input).

    The power k comes with ``derivatives[k - 1]`` derivatives in an `oblique` direction, since at a
    point of symmetry any quadrature gets the mean itself right.
    """

    function: RandomMap
    power: int
    points: Floats
    derivatives: Sequence[int] = ()

    @functools.cached_property
    def _orders(self) -> list[int]:
        """The highest derivative of each power. An untraced map has just one difference."""
        orders = [*self.derivatives, *[0] * self.power][: self.power]
        return [min(n, 1) for n in orders] if self.function.is_opaque else orders

    def _series(self, nodes: Floats) -> Floats:
        """The Taylor coefficients of the outputs, as (output, order, point, node)."""
        function = self.function
        order = max(self._orders)
        if order and function.is_opaque:
            step = _DIFFERENCE * oblique(function) * np.maximum(abs(self.points), 1)
            here = function.values(self.points, nodes)
            return np.stack([here, function.values(self.points + step, nodes) - here], axis=1)
        return function.series(self.points, nodes, order, oblique(function)[: function.variables])

    def values(self, nodes: Floats) -> Floats:
        """As (output, term, point, node). The terms are the Taylor coefficients of each power."""
        series = self._series(nodes)
        powers = [series]
        for k in range(1, self.power):
            needed = range(max(self._orders[k:]) + 1)
            cauchy = [(powers[-1][:, : n + 1] * series[:, n::-1]).sum(axis=1) for n in needed]
            powers.append(np.stack(cauchy, axis=1))
        return np.hstack([x[:, : n + 1] for x, n in zip(powers, self._orders, strict=True)])

    @np.errstate(invalid="ignore", over="ignore")
    def means(self, quadrature: Quadrature) -> Floats:
        """The means of the `values`, and then those of their absolute values."""
        nodes, weights = quadrature
        terms = self.power + sum(self._orders)
        sums = np.zeros((2, len(self.function.program.outputs), terms, len(self.points)))
        for piece in pieces(len(weights), _NUMBERS_AT_ONCE // sums[0].size):
            values = self.values(nodes[:, piece])
            sums += [values @ weights[piece], abs(values) @ abs(weights[piece])]
        return sums

    @np.errstate(invalid="ignore", over="ignore")
    def require_finite(self) -> None:
        """Refuse unless ``u |value|`` falls tenfold as a source goes far into a tail of mass u."""
        function = self.function
        require_densities(function)
        suspects = [
            k for k, x in function.continuous.items() if k in function.curved or is_from_scipy(x)
        ]
        if not suspects:
            return
        if function.arrays:  # the ends of each array stand for all of it
            last = {function.owners[k]: k for k in suspects}
            first = {function.owners[k]: k for k in reversed(suspects)}
            suspects = [*{*first.values(), *last.values()}]
        others = sobol_nodes(function, _TAIL_POINTS).nodes
        for k in suspects:
            source = function.continuous[k]
            ends = np.append(source.quantile(_TAILS), source.upper_quantile(_TAILS))
            nodes = others.repeat(len(ends), axis=1)
            nodes[k - function.given] = np.tile(ends, others.shape[1])
            sizes = abs(self.values(nodes))
            far = _TAILS[0] * sizes[..., ::2].max(axis=-1)
            further = _TAILS[1] * sizes[..., 1::2].max(axis=-1)
            if np.any((further > far / 10) & (far > 0)):
                moment = {1: "mean", 2: "variance"}.get(self.power, f"moment {self.power}")
                raise UnsupportedError(
                    f"The data have so heavy a tail that a {moment} which this method needs is "
                    "infinite, or nearly so.",
                    "Use MonteCarlo with bins.",
                )


def require_moments(function: RandomMap, power: int, points: Floats) -> None:
    """Refuse if a tail of the data makes this moment of an output infinite."""
    Integrand(function, power, points).require_finite()
