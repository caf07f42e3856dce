"""How heavy a tail the gain makes."""

import functools

import numpy as np
import xarray as xr

from masterflow._averaging import require_moments
from masterflow._dynamics.linearisation import start_moments
from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._moments.growth import is_opaque
from masterflow._moments.scalar_growth import ScalarGrowth
from masterflow._numerics.arrays import Floats
from masterflow._problem import (
    Diagnostic,
    Feature,
    Problem,
)
from masterflow._sources import Continuous, Finite, RandomGraph
from masterflow._sources.outliers import outliers
from masterflow._tasks import watched
from masterflow.analysis._linear_map import LinearMap
from masterflow.analysis._linearised import (
    as_result,
    converged,
    first_root,
    is_scalar,
    linearised,
    square_growth,
)
from masterflow.analysis._noisy_root import Estimate, noisy_root
from masterflow.analysis._points import refuse

_SIMULATED_INDICES = 0.02, 20.0
_RAREST = 1e-5  # chance of a datum that a simulation meets often enough
_LARGEST_INDEX = 1e7  # a lighter tail counts as no power


@np.errstate(all="ignore")
def _power_of_tail(source: Continuous) -> float:
    """The index of a source's heavier tail; inf unless that is a power."""
    levels = np.array([1e-20, 1e-40, 1e-80])
    sizes = np.fmax(abs(source.quantile(levels)), abs(source.upper_quantile(levels)))
    near, far = -np.diff(np.log(levels)) / np.diff(np.log(sizes))
    # The apparent index of a lighter tail keeps rising.
    return float(far) if 0 < far < 1.2 * near else np.inf


@watched
def tail_index(model: Ensemble) -> xr.DataArray:
    """The k in ``P(|w| > r) ~ r**-k``: the root of ``E |1 + a dQ/dw|**k = 1`` (Kesten, 1973).

    Moments of the stationary law below k are finite. It is inf if no step stretches the state.
    With several components or filtered data, it is the k at which ``E |v|**k`` neither grows nor
    shrinks under the linearised rule, which is simulated.

    Parameters
    ----------
    model
        With constant gains. If the rule is not affine in the state, the answer describes its
        linearisation, with a warning.

    Returns
    -------
    xarray.DataArray
        One number, with the coordinate ``uncertainty``.

    Raises
    ------
    UnsupportedError
        If the tail is too light for a simulation to find.
    ConvergenceError
        If there is no stationary law at this gain.

    Warns
    -----
    AccuracyWarning
        If the answer describes a linearisation, or an average did not converge.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(std=2), y=mf.Normal())
    >>> model = mf.Ensemble(mf.rules.lms, data, mf.Constant(0.1), initial=0)
    >>> round(mf.analysis.tail_index(model).item(), 4)
    3.8056
    """
    problem, point, found = linearised(model, "tail_index", may_simulate=True)
    refuse(problem, "tail_index", [Feature.VARYING_GAIN])
    index, caveats = (_exact_index if is_scalar(problem) else _simulated_index)(problem, point)
    sources = problem.increment_graph.needed.values()
    own = min((_power_of_tail(x) for x in sources if isinstance(x, Continuous)), default=np.inf)
    is_heavier = own < index.value
    if own < np.inf or is_scalar(problem):
        power = max(int(min(index.value, 16)) - 1, 1)  # it may be inf, and high powers are dear
        try:
            require_moments(problem.summand, power, start_moments(problem)[0][None])
        except UnsupportedError:
            is_heavier = True
    if is_heavier:
        message = "The data have a heavy tail of their own, so the true index may be lower."
        found.append(Diagnostic("heavy_tail", message))
    result = as_result("tail_index", index, "tail index", found + caveats)
    return result.assign_coords(uncertainty=index.value) if is_heavier else result


def _no_law(problem: Problem) -> ConvergenceError:
    return ConvergenceError(
        f"At gain {problem.rates[problem.lead]:g} there is no stationary law: a typical run does "
        "not contract. Keep the gain below stability_limit(model, moment=0)."
    )


def _too_rare() -> UnsupportedError:
    return UnsupportedError(
        "Data that are too rare for a simulation to meet decide this tail index. That is so "
        "for a light tail, for outliers, and sooner the fewer weights share a step.",
        "The index falls as the gain rises towards stability_limit(model, moment=0).",
    )


def _exact_index(problem: Problem, point: Floats) -> tuple[Estimate, list[Diagnostic]]:
    growth = ScalarGrowth(problem, point)
    gain = problem.gains_at(0).item()
    if growth(gain, 0, growth.levels[-1]) >= 0:
        raise _no_law(problem)
    by_level = [functools.partial(growth, gain, level=k) for k in growth.levels]
    return converged([first_root(x, 1.0, 2, _LARGEST_INDEX) for x in by_level], "tail index")


def _has_unmet_outliers(graph: RandomGraph) -> bool:
    finite = (x for x in graph.needed.values() if isinstance(x, Finite))
    chances = (x.probabilities[outliers([graph.program], x.probabilities)] for x in finite)
    return any(((x > 0) & (x < _RAREST)).any() for x in chances)


def _simulated_index(problem: Problem, point: Floats) -> tuple[Estimate, list[Diagnostic]]:
    if is_opaque(problem):
        raise UnsupportedError(
            "The rule cannot be traced, so its linearisation cannot be simulated.",
            "Write it in NumPy.",
        )
    linear = LinearMap(problem, point)
    gains = problem.gains(np.zeros(1, int))[0]
    if linear.exponent(gains, 16).is_positive:
        raise _no_law(problem)
    if not linear.rule.graph.needed:  # noise is only added
        return Estimate(np.inf, 0.0), []
    if _has_unmet_outliers(linear.rule.graph):
        raise _too_rare()
    index, _ = noisy_root(functools.partial(linear.moment_rate, gains), 2.0, _SIMULATED_INDICES)
    if not index.value:
        raise _no_law(problem)
    least = index.value - index.uncertainty / 3
    growth = square_growth(problem, point) if least > 2 else None
    is_contradicted = growth and growth(gains) > 0
    if is_contradicted or not np.isfinite(least):
        raise _too_rare()
    return index, []
