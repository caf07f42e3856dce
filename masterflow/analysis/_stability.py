"""How large the gain may be, and how heavy a tail it makes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from masterflow._averaging import require_moments, state_degree
from masterflow._dynamics.fixed_point import locate
from masterflow._dynamics.linearisation import start_moments
from masterflow._dynamics.lyapunov import natural_units
from masterflow._dynamics.mean_field import MeanField
from masterflow._dynamics.validity import check_corner
from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError, ModelError, UnsupportedError, within_memory
from masterflow._expansion.growth import PolynomialGrowth, ScalarGrowth, first_root
from masterflow._model.inputs import as_real
from masterflow._model.sources import Continuous
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem import BEYOND_A_CHAIN, ROUGH, Diagnostic, Feature, Problem
from masterflow._results.record import record
from masterflow.analysis._field import declared, relative_gains

_REFUSED = (*ROUGH, *BEYOND_A_CHAIN, Feature.SEVERAL_CHAINS, Feature.PROJECTION)
_NEUTRAL = 1e-11  # growth below this is rounding, along a continuum of fixed points


def _linearised(model: Ensemble, tool: str) -> tuple[Problem, Floats, list[Diagnostic]]:
    """The problem, where to linearise it, and the caveat if that is not exact."""
    problem = declared(model, tool, _REFUSED)
    if state_degree(problem.summand) <= 1:
        return problem, np.zeros(problem.size), problem.check()
    linear, point = locate(problem, relative_gains(problem), None)
    if linear.first.is_split:
        raise UnsupportedError(
            "Single steps of this rule jump or bend with the state, so they have no linearisation.",
            "Use MonteCarlo.",
        )
    for corner in check_corner(linear.field, point):
        raise UnsupportedError(corner.message, "Use MonteCarlo.")
    message = (
        f"The rule is not affine in the state, so {tool} describes its linearisation at "
        f"{brief(point)}. The rule itself may be more stable, or less."
    )
    return problem, point, [*problem.check(), Diagnostic("linearised", message)]


def _result(tool: str, value: float, long_name: str, found: list[Diagnostic]) -> xr.DataArray:
    is_linearised = any(x.code == "linearised" for x in found)
    describes = "the linearisation" if is_linearised else "the rule"
    notes = {"describes": describes, "long_name": long_name}
    return xr.DataArray(value, name=tool, attrs=notes | record(tool, found))


def _converged(
    growth: ScalarGrowth, root: Callable[[int], float], name: str
) -> tuple[float, list[Diagnostic]]:
    *_, fine = roots = [root(level) for level in growth.levels]
    if np.isclose(roots[0], fine, rtol=1e-4, atol=0):
        return fine, []
    message = f"The {name} did not converge: fewer nodes give {roots[0]:.5g} for {fine:.5g}."
    return fine, [Diagnostic("quadrature", message)]


@np.errstate(all="ignore")
def _power_of_tail(source: Continuous) -> float:
    """The index of a source's heavier tail; inf unless that is a power."""
    levels = np.array([1e-20, 1e-40, 1e-80])
    sizes = np.fmax(abs(source.quantile(levels)), abs(source.upper_quantile(levels)))
    near, far = -np.diff(np.log(levels)) / np.diff(np.log(sizes))
    return float(far) if 0 < far < 1.2 * near else np.inf


@within_memory
def stability_limit(model: Ensemble, *, moment: Any = 2) -> xr.DataArray:
    """The constant gain up to which a moment of the state stays bounded.

    It is exact for a rule that is affine in the state, with independent or Markov data. For any
    other it describes the linearisation at the fixed point, with a warning. It is 0 if no gain is
    stable. Whether added noise has that moment is not asked.

    Parameters
    ----------
    model
        The gain is that of the first part that is not fast. Fast parts keep gain 1, and the others
        keep their proportions.
    moment
        ``"mean"`` for the recursion of the mean, or an even number. With one component, any number
        k for ``E |w|**k``, or 0 for almost sure stability.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(), y=mf.Normal())
    >>> model = mf.Ensemble(mf.rules.lms, data, mf.Constant(0.1), initial=0)
    >>> [round(mf.analysis.stability_limit(model, moment=k).item(), 4) for k in (2, "mean", 0)]
    [0.6667, 2.0, 2.4212]
    """
    if isinstance(moment, str) and moment != "mean":
        raise ModelError(f"moment must be 'mean' or a number, at least 0; got {moment!r}.")
    power = 1.0 if moment == "mean" else as_real(moment, "moment")
    problem, point, found = _linearised(model, "stability_limit")
    is_fast, speeds = np.array(problem.fast)[problem.layout.owners], relative_gains(problem)
    is_fast &= not is_fast.all()
    jacobian = MeanField(problem, point, 1).jacobian(point)
    units = natural_units(jacobian)
    slope = abs((jacobian * units / units[:, None])[~is_fast]).max()
    start = 0.05 / (slope or 1.0)
    is_even = power and not power % 2 and not problem.summand.is_opaque
    if moment == "mean" or is_even:
        moments = PolynomialGrowth(problem, point, int(power))
        caveats = [*moments.average.check("the powers of Q over the data")]

        def growth_at(gain: float) -> float:
            return moments(np.where(is_fast, 1.0, gain * speeds))

        limit = first_root(lambda gain: growth_at(gain) - _NEUTRAL, start, 2, 1e9 * start)
        if limit < np.inf and growth_at(limit / 2) > _NEUTRAL / 100:  # it grew all along
            limit = 0.0
    elif problem.size == 1:
        growth, ratio = ScalarGrowth(problem, point), 2 if power >= 1 else 1.15

        def root(level: int) -> float:
            return first_root(lambda a: growth(a, power, level), start, ratio, 1e9 * start)

        limit, caveats = _converged(growth, root, "limit")
    else:
        raise UnsupportedError(
            f"With {problem.size} components, the moment {moment} has no exact limit.",
            "Ask for 'mean' or, if the rule can be traced, an even moment; or use MonteCarlo.",
        )
    long_name = f"largest gain that is stable in the moment {moment}"
    return _result("stability_limit", limit, long_name, found + caveats)


@within_memory
def tail_index(model: Ensemble) -> xr.DataArray:
    """The k in ``P(|w| > r) ~ r**-k``: the root of ``E |1 + a dQ/dw|**k = 1`` (Kesten's theorem).

    Moments of the stationary law below k are finite. It is inf if no step stretches the state.

    Parameters
    ----------
    model
        With one component and a constant gain. If the rule is not affine in the state, the answer
        describes its linearisation, with a warning.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(std=2), y=mf.Normal())
    >>> model = mf.Ensemble(mf.rules.lms, data, mf.Constant(0.1), initial=0)
    >>> round(mf.analysis.tail_index(model).item(), 4)
    3.8056
    """
    problem = declared(
        model, "tail_index", (*_REFUSED, Feature.SEVERAL_COMPONENTS, Feature.VARYING_GAIN)
    )
    _, point, found = _linearised(model, "tail_index")
    growth, gain = ScalarGrowth(problem, point), problem.gains(np.zeros(1, int)).item()
    if growth(gain, 0, growth.levels[-1]) >= 0:
        raise ConvergenceError(
            f"At gain {gain:g} there is no stationary law: a typical run does not contract. Keep "
            "the gain below stability_limit(model, moment=0)."
        )
    index, caveats = _converged(
        growth, lambda k: first_root(lambda x: growth(gain, x, k), 1.0, 2, 1e7), "tail index"
    )
    try:
        power = max(int(min(index, 16)) - 1, 1)
        require_moments(problem.summand, power, start_moments(problem)[0][None])
        is_heavier = any(_power_of_tail(x) < index for x in problem.summand.continuous.values())
    except UnsupportedError:
        is_heavier = True
    if is_heavier:
        message = "The data have a heavy tail of their own, so the true index may be lower."
        found.append(Diagnostic("heavy_tail", message))
    return _result("tail_index", index, "tail index", found + caveats)
