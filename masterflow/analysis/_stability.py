"""How large the gain may be, and how heavy a tail it makes."""

import functools
from collections.abc import Callable, Collection

import numpy as np
import scipy
import xarray as xr

from masterflow._averaging import require_moments, state_degree
from masterflow._cost import OutOfWork, counted
from masterflow._dynamics.fixed_point import locate
from masterflow._dynamics.linearisation import start_moments
from masterflow._dynamics.lyapunov import natural_units
from masterflow._dynamics.mean_field import MeanField
from masterflow._dynamics.validity import check_corner
from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError, ModelError, UnsupportedError
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._model.inputs import as_real
from masterflow._model.trees import whole_of
from masterflow._model.values import brief
from masterflow._moments.affine_rule import why_open
from masterflow._moments.growth import Growth, growth_of, is_opaque
from masterflow._moments.relaxation import NEUTRAL
from masterflow._moments.scalar_growth import ScalarGrowth
from masterflow._numerics.arrays import Array, Floats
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
from masterflow._sources import Continuous, Finite, RandomGraph
from masterflow._sources.outliers import outliers
from masterflow._tasks import watched
from masterflow.analysis._field import admitted, relative_gains, unaveraged
from masterflow.analysis._linear_map import Estimate, LinearMap, noisy_root
from masterflow.analysis._points import problem_of, refuse

_REFUSED = (*ROUGH, *BEYOND_A_CHAIN, Feature.SEVERAL_CHAINS, Feature.PROJECTION)
_ONLY_AFFINE = (Feature.FILTERED_DATA, Feature.SEVERAL_CHAINS)
_REFUSED_IF_AFFINE = [x for x in Feature if x in set(_REFUSED) - {*_ONLY_AFFINE, Feature.JUMP}]
_SIMULATED = (*_ONLY_AFFINE, Feature.RESHUFFLED_DATA)  # these have no exact rate but of moments
_ANY = [x for x in _REFUSED_IF_AFFINE if x not in _SIMULATED]
_FEW_COMPONENTS = 32  # whose whole Jacobian is cheap
_EXACT_SECONDS = 0.3  # for an exact rate beside a simulated one
_SLOW = 1e-3  # of the first gain: one at which the mean decides
# The search for a limit, in gains times the strongest slope. One step overshoots at about 2.
_FIRST_GAIN = 0.05
_WIDEST_RANGE = 1e9  # past the first gain; a rule that is stable so far has no limit
_SIMULATED_INDICES = 0.02, 20.0
_RAREST = 1e-5  # chance of a datum that a simulation meets often enough
_LARGEST_INDEX = 1e7  # a lighter tail counts as no power
_CONVERGED = 1e-4  # the relative gap between the roots from two quadratures that needs no warning
_MARGIN = 4  # from the error of the averages to that of a limit, which is a ratio of two
_SOLVED = 1e-6  # the relative error of an exact root, whose growth rates come from iterations


def _linearised(
    model: Ensemble, tool: str, refused_if_affine: Collection[Feature] | None, of_spread: bool
) -> tuple[Problem, Floats, list[Diagnostic]]:
    """The problem, where to linearise it, and the caveat if that is not exact.

    If the features to refuse are given, an affine rule may have any size, and more kinds of data.
    """
    if refused_if_affine and isinstance(model, Ensemble):
        plain = model._unaveraged() if model._averages else model
        problem = problem_of(plain, tool, refused_if_affine)
        if not any(why_open(problem)):
            return problem, np.zeros(problem.size), problem.check()
    refused = tuple(x for x in _REFUSED if x not in _SIMULATED or refused_if_affine is not _ANY)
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


def _result(tool: str, root: Estimate, long_name: str, found: list[Diagnostic]) -> xr.DataArray:
    if root.value and root.uncertainty > TOLERATED * root.value:
        message = f"The {long_name}, {root.value:.4g}, may be off by {root.uncertainty:.2g}."
        found = [*found, Diagnostic("uncertain", message)]
    is_linearised = any(x.code == "linearised" for x in found)
    describes = "the linearisation" if is_linearised else "the rule"
    notes = {"describes": describes, "long_name": long_name}
    coords = {"uncertainty": root.uncertainty}
    return xr.DataArray(root.value, coords, name=tool, attrs=notes | record(tool, found))


def _first_root(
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


def _converged(roots: list[float], name: str) -> tuple[Estimate, list[Diagnostic]]:
    """The last of the roots from ever finer quadratures, with a caveat if they differ."""
    gap = 0.0 if roots[0] == roots[-1] else abs(roots[0] - roots[-1])
    root = Estimate(roots[-1], gap + _SOLVED * np.nan_to_num(roots[-1], posinf=0))
    if np.isclose(roots[0], roots[-1], rtol=_CONVERGED, atol=0):
        return root, []
    message = f"The {name} did not converge: fewer nodes give {roots[0]:.5g} for {roots[-1]:.5g}."
    return root, [Diagnostic("quadrature", message)]


@np.errstate(all="ignore")
def _power_of_tail(source: Continuous) -> float:
    """The index of a source's heavier tail; inf unless that is a power."""
    levels = np.array([1e-20, 1e-40, 1e-80])
    sizes = np.fmax(abs(source.quantile(levels)), abs(source.upper_quantile(levels)))
    near, far = -np.diff(np.log(levels)) / np.diff(np.log(sizes))
    # The apparent index of a lighter tail keeps rising.
    return float(far) if 0 < far < 1.2 * near else np.inf


def _varied(problem: Problem, varied: list[str] | None) -> tuple[Floats, Floats, list[Diagnostic]]:
    """By part, the gains are ``fixed + gain * speeds``."""
    parts = list(problem.state)
    first = problem.gains(np.zeros(1, int))[0]
    if varied is not None:
        speeds = np.isin([*map(whole_of, parts)], varied).astype(float)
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
    caveats = [Diagnostic("scaled_together", message)] if len(set(speeds[~is_fast])) > 1 else []
    return 1.0 * is_fast, speeds, caveats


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
        With independent data, Markov data or a short delay line; for the moment 0, with any
        filtered or reshuffled data.
    moment
        ``"mean"`` for the recursion of the mean, an even number, or 0 for almost sure stability.
        With one component, any number k for ``E |w|**k``. With more, the moment 0 is simulated.
    part
        The part, branch or leaf whose gain varies. The others keep their first gains, with a
        warning if those change later. By default the limit is that of the first part that is not
        fast: fast parts keep gain 1, and the others keep their proportions, with a warning if
        those differ.

    Returns
    -------
    xarray.DataArray
        One number, with the coordinate ``uncertainty``; inf if every gain is stable.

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
    refused = _REFUSED_IF_AFFINE if is_whole else None if power else _ANY
    problem, point, found = _linearised(
        model, "stability_limit", refused, moment not in ("mean", 0)
    )
    fixed, speeds, caveats = _varied(problem, None if part is None else model._leaves(part))
    found += caveats
    start = _FIRST_GAIN / (_largest_slope(problem, point, speeds > 0) or 1.0)
    if moment == "mean" or (is_whole and not is_opaque(problem)):
        try:
            moments, caveats, error = growth_of(problem, point, int(power))
        except UnsupportedError as refusal:
            remedy = (
                "With moment=0 it finds the gain at which almost every run blows up, which is too "
                "high to design for. For the textbook limit of a long filter, declare its taps as "
                "an independent MultivariateNormal."
            )
            raise UnsupportedError(refusal.reasons, refusal.args[1] or remedy) from None

        def growth(gain: float) -> float:
            return moments(fixed + gain * speeds)

        present = float(problem.gains(np.zeros(1, int))[0] @ speeds)
        if part and growth(start) > NEUTRAL >= growth(present):  # it must keep up with another
            start = present
        limit = _first_root(lambda gain: growth(gain) - NEUTRAL, start, 2, _WIDEST_RANGE * start)
        if limit < np.inf and not part and growth(limit / 2) > NEUTRAL / 100:
            limit = 0.0  # it grew all along
        root = Estimate(limit, (_MARGIN * error + _SOLVED) * np.nan_to_num(limit, posinf=0))
    elif _is_scalar(problem):
        scalar = ScalarGrowth(problem, point)
        # Below the power 1 the growth is not convex in the gain, and may turn negative again.
        ratio = 2 if power >= 1 else 1.15
        by_level = [functools.partial(scalar, moment=power, level=k) for k in scalar.levels]
        roots = [_first_root(x, start, ratio, _WIDEST_RANGE * start) for x in by_level]
        root, caveats = _converged(roots, "limit")
    elif not (power or is_opaque(problem)):
        root, caveats = _almost_sure_limit(problem, point, fixed, speeds, start), []
    else:
        raise UnsupportedError(
            f"With {problem.size} components, the moment {moment} has no exact limit.",
            "Ask for 'mean' or, if the rule can be traced, 0 or an even moment; or use MonteCarlo.",
        )
    subject = f"gain of {part}" if part else "gain"
    long_name = f"largest {subject} that is stable in the moment {moment}"
    return _result("stability_limit", root, long_name, found + caveats)


def _is_scalar(problem: Problem) -> bool:
    """Whether any moment of its linearisation has an exact rate."""
    return problem.size == 1 and not features(problem, _SIMULATED)


def _almost_sure_limit(
    problem: Problem, point: Floats, fixed: Floats, speeds: Floats, start: float
) -> Estimate:
    """By simulation. At a small gain the exponent is that of the mean, which no run could tell."""
    linear = LinearMap(problem, point)

    def gains(gain: float) -> Floats:
        return fixed + gain * speeds

    present = float(problem.gains(np.zeros(1, int))[0] @ speeds)
    if linear.jacobian is not None:
        rates = gains(_SLOW * start)[problem.layout.owners, None] * np.nan_to_num(linear.jacobian)
        if np.linalg.eigvals(rates).real.max() > NEUTRAL * _SLOW * _FIRST_GAIN:
            if np.all(fixed == problem.fast) or linear.exponent(gains(present), 1).is_positive:
                return Estimate(0.0, 0.0)
            start = present  # it must keep up with another part

    def in_mean_square() -> float | None:
        growth = _exact_growth(problem, point, 2)
        return growth and _first_root(lambda x: growth(gains(x)), start, 2, _WIDEST_RANGE * start)

    return linear.limit(gains, start, in_mean_square)


def _exact_growth(problem: Problem, point: Floats, degree: int) -> Growth | None:
    """Of an even moment, less rounding, if it can be found. It knows of the rarest data."""
    if features(problem, [Feature.RESHUFFLED_DATA]):
        return None
    try:
        with counted(_EXACT_SECONDS):
            growth, *_ = growth_of(problem, point, degree)
            growth(problem.gains(np.zeros(1, int))[0])
    except (UnsupportedError, OutOfWork):
        return None
    return lambda gains: growth(gains) - NEUTRAL


def _largest_slope(problem: Problem, point: Floats, is_varied: Array) -> float:
    """About how strongly the parts whose gains vary pull, in natural units."""
    is_varied = is_varied[problem.layout.owners]
    if problem.size <= _FEW_COMPONENTS and not features(problem, _ONLY_AFFINE):
        jacobian = MeanField(problem, point, 1).jacobian(point)
        units = natural_units(jacobian)
        return float(abs((jacobian * units / units[:, None])[is_varied]).max())
    # Otherwise by a small step in an irregular direction, for a few data.
    step = 1e-3 * np.sin(1.0 + np.arange(problem.size))
    rows = problem.probed
    rows[:, : problem.size] = point
    before = evaluate_rows(problem.increment_graph.program, rows)
    rows[:, : problem.size] += step
    change = evaluate_rows(problem.increment_graph.program, rows) - before
    return float(np.nanmean(np.linalg.norm(change[:, is_varied], axis=1)) / np.linalg.norm(step))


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
    problem, point, found = _linearised(model, "tail_index", _ANY, True)
    refuse(problem, "tail_index", [Feature.VARYING_GAIN])
    index, caveats = (_exact_index if _is_scalar(problem) else _simulated_index)(problem, point)
    sources = problem.increment_graph.needed.values()
    own = min((_power_of_tail(x) for x in sources if isinstance(x, Continuous)), default=np.inf)
    is_heavier = own < index.value
    if own < np.inf or _is_scalar(problem):
        power = max(int(min(index.value, 16)) - 1, 1)  # it may be inf, and high powers are dear
        try:
            require_moments(problem.summand, power, start_moments(problem)[0][None])
        except UnsupportedError:
            is_heavier = True
    if is_heavier:
        message = "The data have a heavy tail of their own, so the true index may be lower."
        found.append(Diagnostic("heavy_tail", message))
    result = _result("tail_index", index, "tail index", found + caveats)
    return result.assign_coords(uncertainty=index.value) if is_heavier else result


def _no_law(problem: Problem) -> ConvergenceError:
    return ConvergenceError(
        f"At gain {problem.rates[problem.lead]:g} there is no stationary law: a typical run does "
        "not contract. Keep the gain below stability_limit(model, moment=0)."
    )


def _exact_index(problem: Problem, point: Floats) -> tuple[Estimate, list[Diagnostic]]:
    growth = ScalarGrowth(problem, point)
    gain = problem.gains_at(0).item()
    if growth(gain, 0, growth.levels[-1]) >= 0:
        raise _no_law(problem)
    by_level = [functools.partial(growth, gain, level=k) for k in growth.levels]
    return _converged([_first_root(x, 1.0, 2, _LARGEST_INDEX) for x in by_level], "tail index")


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
    index, _ = noisy_root(functools.partial(linear.moment_rate, gains), 2.0, _SIMULATED_INDICES)
    if not index.value:
        raise _no_law(problem)
    least = index.value - index.uncertainty / 3
    growth = _exact_growth(problem, point, 2) if least > 2 else None
    is_contradicted = growth and growth(gains) > 0
    if is_contradicted or not np.isfinite(least) or _has_unmet_outliers(linear.rule.graph):
        raise UnsupportedError(
            "Data that are too rare for a simulation to meet decide this tail index. That is so "
            "for a light tail, for outliers, and sooner the fewer weights share a step.",
            "The index falls as the gain rises towards stability_limit(model, moment=0).",
        )
    return index, []
