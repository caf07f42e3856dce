"""A few samples of a map, for a first look or for the estimate of an error: never for an answer."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from masterflow._averaging.integrand import require_moments
from masterflow._averaging.nodes import exact_nodes, is_from_scipy, sobol_nodes
from masterflow._averaging.outcomes import Outcomes
from masterflow._averaging.routes import FEW_SOURCES
from masterflow._averaging.samples import Samples, power_means
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._sources.random_map import RandomMap, Reads

_NODES = 512  # enough to find a well and its width
_UNTRACED_NODES = 64  # each is a call of a Python function
_FINEST_LEVEL = 2  # of `Outcomes`; found by trial

_OfPoints = Callable[[Floats], tuple[Floats, Floats]]


def _affordable(function: RandomMap) -> int:
    return _UNTRACED_NODES if function.program.calls else _NODES


def few_nodes(function: RandomMap, power: int) -> Quadrature:
    """The exact quadrature if it is small, or else Sobol points."""
    return exact_nodes(function, power, _NODES) or sobol_nodes(function, _NODES)


def weighted_samples(function: RandomMap, power: int | None = None) -> _OfPoints:
    """For moments up to a power, or without one for the tails too.

    The function gives values as (point, output, sample), and weights as (point, sample).
    """
    most = _affordable(function)
    if len(function.continuous) <= FEW_SOURCES:
        with contextlib.suppress(UnsupportedError):
            outcomes = Outcomes(function, power)
            level = min(outcomes.finest(most), _FINEST_LEVEL)
            # Fixed samples of a jump flip one by one, which looks like a large change of the noise.
            jumps = Reads(state=True, data=True) in function.tests
            if outcomes.size(0) <= (8 * most if jumps else most):
                return functools.partial(_table, outcomes, level)
    nodes, weights = sobol_nodes(function, most)

    def samples(points: Floats) -> tuple[Floats, Floats]:
        return function.values(points, nodes).swapaxes(0, 1), np.tile(weights, (len(points), 1))

    return samples


def _table(outcomes: Outcomes, level: int, points: Floats) -> tuple[Floats, Floats]:
    batches = outcomes.at(points, level)
    samples = Samples.join([x._replace(owner=x.owner + rows.start) for rows, x in batches])
    values, weights = samples.table(slice(0, len(points)))
    return values.swapaxes(0, 1), weights / weights.sum(axis=1, keepdims=True)


def rough_moments(function: RandomMap) -> _OfPoints:
    """From points to the mean and mean square of a map, each as (point, output).

    It takes the cheapest samples that will do, since a survey visits many points.
    """
    most = _affordable(function)
    outcomes = Outcomes(function)
    fixed = exact_nodes(function, 2, most)
    if not fixed and outcomes.size(0) > most:
        fixed = sobol_nodes(function, most)
    if any(map(is_from_scipy, function.continuous.values())):
        try:
            require_moments(function, 2, np.zeros((1, function.given)))
        except UnsupportedError:  # far out in such a tail, rounding would swamp the drift
            fixed = sobol_nodes(function, most, stretch=False)

    def moments(points: Floats) -> tuple[Floats, Floats]:
        if fixed:
            values = function.values(points, fixed.nodes)
            return (values @ fixed.weights).T, (values**2 @ fixed.weights).T
        (mean, square), _ = power_means(outcomes.at(points, 0), 2)
        return mean.T, square.T

    return moments


def agree(first: RandomMap, second: RandomMap) -> bool:
    """Whether two maps of the same inputs are finite and alike at seeded points of size 1."""
    points = np.random.default_rng(0).normal(size=(16, first.given))
    nodes = sobol_nodes(first, 16).nodes
    values = first.values(points, nodes)
    is_alike = np.allclose(values, second.values(points, nodes), rtol=1e-6, atol=1e-4)
    return is_alike and bool(np.isfinite(values).all())
