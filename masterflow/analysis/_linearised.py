"""What `stability_limit` and `tail_index` share: a linearised rule, and the roots of its rates."""

from collections.abc import Callable

import numpy as np
import scipy
import xarray as xr

from masterflow._averaging import state_degree
from masterflow._cost import OutOfWork, counted
from masterflow._dynamics.fixed_point import locate
from masterflow._dynamics.validity import check_corner
from masterflow._ensemble import Ensemble
from masterflow._errors import UnsupportedError
from masterflow._model.values import brief
from masterflow._moments.affine_rule import why_open
from masterflow._moments.growth import Growth, growth_of
from masterflow._moments.relaxation import NEUTRAL
from masterflow._numerics.arrays import Floats
from masterflow._problem import (
    BEYOND_A_CHAIN,
    ROUGH,
    TOLERATED,
    Diagnostic,
    Feature,
    Problem,
    features,
)
from masterflow._results.record import record
from masterflow.analysis._field import admitted, relative_gains, unaveraged
from masterflow.analysis._noisy_root import Estimate
from masterflow.analysis._points import problem_of

_REFUSED = (*ROUGH, *BEYOND_A_CHAIN, Feature.SEVERAL_CHAINS, Feature.PROJECTION)
ONLY_AFFINE = (Feature.FILTERED_DATA, Feature.SEVERAL_CHAINS)
_REFUSED_IF_AFFINE = [x for x in Feature if x in set(_REFUSED) - {*ONLY_AFFINE, Feature.JUMP}]
_SIMULATED = (*ONLY_AFFINE, Feature.RESHUFFLED_DATA)  # these have no exact rate but of moments
_EXACT_SECONDS = 0.3  # for an exact rate beside a simulated one
_CONVERGED = 1e-4  # the relative gap between the roots from two quadratures that needs no warning
SOLVED = 1e-6  # the relative error of an exact root, whose growth rates come from iterations


def linearised(
    model: Ensemble,
    tool: str,
    *,
    is_whole: bool = False,
    may_simulate: bool = False,
    of_spread: bool = True,
) -> tuple[Problem, Floats, list[Diagnostic]]:
    """The problem, where to linearise it, and the caveat if that is not exact.

    For a whole moment or a simulated rate, an affine rule may have any size, and more kinds of
    data. ``of_spread`` is whether the rate is that of a moment above the mean.
    """
    allowed = _SIMULATED if may_simulate else ()
    if (is_whole or may_simulate) and isinstance(model, Ensemble):
        plain = model._unaveraged() if model._averages else model
        problem = problem_of(plain, tool, [x for x in _REFUSED_IF_AFFINE if x not in allowed])
        if not any(why_open(problem)):
            return problem, np.zeros(problem.size), problem.check()
    refused = tuple(x for x in _REFUSED if x not in allowed)
    problem = admitted(unaveraged(model), tool, refused, is_local=True)
    if state_degree(problem.summand) <= 1:
        return problem, np.zeros(problem.size), problem.check()
    linear, point = locate(problem, relative_gains(problem), None)
    if linear.first.is_split:
        raise UnsupportedError(
            "Single steps of this rule jump or bend with the state, so they have no linearisation.",
            "Use MonteCarlo.",
        )
    if corners := [x.message for x in check_corner(linear.field, point)]:
        raise UnsupportedError(corners, "Use MonteCarlo.")
    if of_spread and linear.shakes_flat_direction(point):
        raise UnsupportedError(
            f"At {brief(point)} nothing in the linearisation restores one direction, as along a "
            "valley of minima, while the data stretch it at random. So its moments grow at any "
            "gain, and say nothing of the rule's.",
            "Use stability_limit with moment='mean' or 0, or MonteCarlo.",
        )
    message = (
        f"The rule is not affine in the state, so {tool} describes its linearisation at "
        f"{brief(point)}. The rule itself may be more stable, or less."
    )
    return problem, point, [*problem.check(), Diagnostic("linearised", message)]


def as_result(tool: str, root: Estimate, long_name: str, found: list[Diagnostic]) -> xr.DataArray:
    if root.value and root.uncertainty > TOLERATED * root.value:
        message = f"The {long_name}, {root.value:.4g}, may be off by {root.uncertainty:.2g}."
        found = [*found, Diagnostic("uncertain", message)]
    is_linearised = any(x.code == "linearised" for x in found)
    describes = "the linearisation" if is_linearised else "the rule"
    notes = {"describes": describes, "long_name": long_name}
    coords = {"uncertainty": root.uncertainty}
    return xr.DataArray(root.value, coords, name=tool, attrs=notes | record(tool, found))


def first_root(
    growth: Callable[[float], float], start: float, ratio: float, largest: float
) -> float:
    """Where a function first turns positive: 0 if it is so from the outset, and inf if never."""
    low = high = start
    while growth(low) > 0:
        high = low
        low /= 4
        if low < 1e-6 * start:
            return 0.0
    while growth(high) <= 0:
        low = high
        high *= ratio
        if high > largest:
            return np.inf
    return float(scipy.optimize.brentq(growth, low, high, xtol=1e-13 * low))


def converged(roots: list[float], name: str) -> tuple[Estimate, list[Diagnostic]]:
    """The last of the roots from ever finer quadratures, with a caveat if they differ."""
    gap = 0.0 if roots[0] == roots[-1] else abs(roots[0] - roots[-1])
    root = Estimate(roots[-1], gap + SOLVED * np.nan_to_num(roots[-1], posinf=0))
    if np.isclose(roots[0], roots[-1], rtol=_CONVERGED, atol=0):
        return root, []
    message = f"The {name} did not converge: fewer nodes give {roots[0]:.5g} for {roots[-1]:.5g}."
    return root, [Diagnostic("quadrature", message)]


def is_scalar(problem: Problem) -> bool:
    """Whether any moment of its linearisation has an exact rate."""
    return problem.size == 1 and not features(problem, _SIMULATED)


def square_growth(problem: Problem, point: Floats) -> Growth | None:
    """Of the second moment, less rounding, if it can be found. It knows of the rarest data."""
    if features(problem, [Feature.RESHUFFLED_DATA]):
        return None
    try:
        with counted(_EXACT_SECONDS):
            growth, *_ = growth_of(problem, point, 2)
            growth(problem.gains(np.zeros(1, int))[0])
    except (UnsupportedError, OutOfWork):
        return None
    return lambda gains: growth(gains) - NEUTRAL
