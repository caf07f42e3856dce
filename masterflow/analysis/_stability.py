"""How large the gain may be, and how heavy a tail it makes."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from masterflow._averaging import require_moments, state_degree
from masterflow._dynamics.fixed_point import locate
from masterflow._dynamics.linearisation import start_moments
from masterflow._dynamics.lyapunov import natural_units
from masterflow._dynamics.mean_field import MeanField
from masterflow._dynamics.validity import check_corner
from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError, ModelError, UnsupportedError
from masterflow._expansion.growth import PolynomialGrowth, ScalarGrowth, first_root
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.structure import inputs_through
from masterflow._expression.tracing import PROBES
from masterflow._model.inputs import as_real
from masterflow._model.rules import one_part
from masterflow._model.values import brief
from masterflow._moments.affine_rule import AffineRule, why_open
from masterflow._moments.growth import Growth, growth_of
from masterflow._moments.relaxation import NEUTRAL
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import BEYOND_A_CHAIN, ROUGH, Diagnostic, Feature, Problem, features
from masterflow._results.record import record
from masterflow._sources.sources import Continuous
from masterflow._tasks import watched
from masterflow.analysis._field import declared, relative_gains
from masterflow.analysis._points import problem_of

_REFUSED = (*ROUGH, *BEYOND_A_CHAIN, Feature.SEVERAL_CHAINS, Feature.PROJECTION)
_ONLY_AFFINE = (Feature.FILTERED_DATA, Feature.SEVERAL_CHAINS)
_FEW_COMPONENTS = 32


def _linearised(
    model: Ensemble, tool: str, is_whole: bool = False
) -> tuple[Problem, Floats, list[Diagnostic]]:
    """The problem, where to linearise it, and the caveat if that is not exact.

    For a whole moment, an affine rule may have any size, and more kinds of data.
    """
    if is_whole and isinstance(model, Ensemble):
        refused = set(_REFUSED) - {*_ONLY_AFFINE, Feature.JUMP}
        problem = problem_of(
            model._unaveraged() if model._averages else model,
            tool,
            [x for x in Feature if x in refused],
        )
        if not any(why_open(problem)):
            return problem, np.zeros(problem.size), problem.check()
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


def _varied(problem: Problem, part: str | None) -> tuple[Floats, Floats, list[Diagnostic]]:
    """By part, the gains are ``fixed + gain * speeds``."""
    parts, first = list(problem.state), problem.gains(np.zeros(1, int))[0]
    if part is not None:
        speeds = 1.0 * (np.array(parts) == part)
        held = zip(parts, problem.rates, speeds, first, strict=False)
        messages = (
            f"The gain of {name!r} varies, and was held at its first value, {gain:.4g}. The limit "
            "may be lower at another. Give it a constant gain to ask about that one."
            for name, rate, speed, gain in held
            if rate is None and not speed
        )
        return first * (1 - speeds), speeds, [Diagnostic("gain_held", x) for x in messages]
    is_fast = np.array(problem.fast) & (not all(problem.fast))
    speeds = relative_gains(problem)[[x.start for x in problem.layout.slices.values()]] * ~is_fast
    message = (
        f"The gains of all parts were scaled together, in their first proportions. The limit is "
        f"that of {parts[is_fast.argmin()]!r}. To vary one gain alone, give `part`."
    )
    is_uneven = len(set(speeds[~is_fast])) > 1
    return 1.0 * is_fast, speeds, [Diagnostic("scaled_together", message)] * is_uneven


def _growth(problem: Problem, point: Floats, degree: int) -> tuple[Growth, list[Diagnostic]]:
    """Of the moments of one degree, from the gains by part. It is positive if they grow."""
    rule = AffineRule.of(problem)
    if not _is_opaque(problem) and (degree <= 2 or rule.has_signals):
        try:
            return growth_of(rule, point, degree)
        except UnsupportedError as refusal:
            remedy = "Sweep the gain with MonteCarlo, and see where the variance takes off."
            raise UnsupportedError(refusal.reasons, refusal.args[1] or remedy) from None
    for x in features(problem, _ONLY_AFFINE):
        raise UnsupportedError(f"With {x.value}, ask for 'mean' or the moment 2.")
    moments = PolynomialGrowth(problem, point, degree)
    caveats = [*moments.average.check("the powers of Q over the data")]
    return lambda gains: moments(gains[problem.layout.owners]), caveats


def _is_opaque(problem: Problem) -> bool:
    """Whether the state passes through a function that was not traced."""
    graph = problem.summand_graph
    return any(k < graph.given for k in inputs_through(graph.program, None))


@watched
def stability_limit(
    model: Ensemble, *, moment: float | str = 2, part: str | None = None
) -> xr.DataArray:
    """The constant gain, or learning rate, up to which a moment of the state stays bounded.

    It is exact for a rule that is affine in the state, from the equations of `ExactMoments`. For
    any other it describes the linearisation at the fixed point, with a warning. It is 0 if no gain
    is stable. Whether added noise has that moment is not asked.

    Parameters
    ----------
    model
        With independent data, Markov data or a short delay line.
    moment
        ``"mean"`` for the recursion of the mean, or an even number. With one component, any number
        k for ``E |w|**k``, or 0 for almost sure stability.
    part
        The part whose gain varies, while the others keep their first gains, with a warning if
        those change later. By default the limit is that of the first part that is not fast: fast
        parts keep gain 1, and the others keep their proportions, with a warning if those differ.

    Returns
    -------
    xarray.DataArray
        One number; inf if every gain is stable.

    Raises
    ------
    UnsupportedError
        If single steps have no linearisation, or the moment has no exact limit.

    Warns
    -----
    AccuracyWarning
        If the answer describes a linearisation, or an average did not converge.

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
    is_whole = moment == "mean" or (power > 0 and not power % 2)
    problem, point, found = _linearised(model, "stability_limit", is_whole)
    fixed, speeds, caveats = _varied(problem, part and one_part(part, model.rule.state))
    found, start = found + caveats, 0.05 / (_largest_slope(problem, point, speeds > 0) or 1.0)
    if moment == "mean" or (is_whole and not _is_opaque(problem)):
        moments, caveats = _growth(problem, point, int(power))

        def growth_at(gain: float) -> float:
            return moments(fixed + gain * speeds)

        own = float(problem.gains(np.zeros(1, int))[0] @ speeds)
        if part and growth_at(start) > NEUTRAL >= growth_at(own):  # it must keep up with another
            start = own
        limit = first_root(lambda gain: growth_at(gain) - NEUTRAL, start, 2, 1e9 * start)
        if limit < np.inf and not part and growth_at(limit / 2) > NEUTRAL / 100:
            limit = 0.0  # it grew all along
    elif problem.size == 1 and not features(problem, _ONLY_AFFINE):
        growth, ratio = ScalarGrowth(problem, point), 2 if power >= 1 else 1.15

        def root(level: int) -> float:
            return first_root(lambda a: growth(a, power, level), start, ratio, 1e9 * start)

        limit, caveats = _converged(growth, root, "limit")
    else:
        raise UnsupportedError(
            f"With {problem.size} components, the moment {moment} has no exact limit.",
            "Ask for 'mean' or, if the rule can be traced, an even moment; or use MonteCarlo.",
        )
    long_name = f"largest gain{f' of {part}' * bool(part)} that is stable in the moment {moment}"
    return _result("stability_limit", limit, long_name, found + caveats)


def _largest_slope(problem: Problem, point: Floats, is_varied: Array) -> float:
    """About how strongly the parts whose gains vary pull, in natural units."""
    is_varied = is_varied[problem.layout.owners]
    if problem.size <= _FEW_COMPONENTS and not features(problem, _ONLY_AFFINE):
        jacobian = MeanField(problem, point, 1).jacobian(point)
        units = natural_units(jacobian)
        return float(abs((jacobian * units / units[:, None])[is_varied]).max())
    data = np.hstack([x.values.reshape(PROBES, -1) for x in problem.probes])
    moved, step = data.copy(), 1e-3 * np.sin(1.0 + np.arange(problem.size))
    data[:, : problem.size], moved[:, : problem.size] = point, point + step
    before, after = (evaluate_rows(problem.increment_graph.program, x) for x in (data, moved))
    return float(
        np.nanmean(np.linalg.norm((after - before)[:, is_varied], axis=1)) / np.linalg.norm(step)
    )


@watched
def tail_index(model: Ensemble) -> xr.DataArray:
    """The k in ``P(|w| > r) ~ r**-k``: the root of ``E |1 + a dQ/dw|**k = 1`` (Kesten's theorem).

    Moments of the stationary law below k are finite. It is inf if no step stretches the state.

    Parameters
    ----------
    model
        With one component and a constant gain. If the rule is not affine in the state, the answer
        describes its linearisation, with a warning.

    Returns
    -------
    xarray.DataArray
        One number.

    Raises
    ------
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
