"""How large the gain may be."""

import functools

import numpy as np
import xarray as xr

from masterflow._dynamics.lyapunov import natural_units
from masterflow._dynamics.mean_field import MeanField
from masterflow._ensemble import Ensemble
from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._model.inputs import as_real
from masterflow._model.trees import whole_of
from masterflow._moments.growth import growth_of, is_opaque
from masterflow._moments.relaxation import NEUTRAL
from masterflow._moments.scalar_growth import ScalarGrowth
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import (
    Diagnostic,
    Problem,
    features,
)
from masterflow._tasks import watched
from masterflow.analysis._field import relative_gains
from masterflow.analysis._linear_map import LinearMap
from masterflow.analysis._linearised import (
    ONLY_AFFINE,
    SOLVED,
    as_result,
    converged,
    first_root,
    is_scalar,
    linearised,
    square_growth,
)
from masterflow.analysis._noisy_root import Estimate

_FEW_COMPONENTS = 32  # whose whole Jacobian is cheap
_SLOW = 1e-3  # of the first gain: one at which the mean decides
# The search for a limit, in gains times the strongest slope. One step overshoots at about 2.
_FIRST_GAIN = 0.05
_WIDEST_RANGE = 1e9  # past the first gain; a rule that is stable so far has no limit
_MARGIN = 4  # from the error of the averages to that of a limit, which is a ratio of two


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
    problem, point, found = linearised(
        model,
        "stability_limit",
        is_whole=is_whole,
        may_simulate=not power,
        of_spread=moment not in ("mean", 0),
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
        limit = first_root(lambda gain: growth(gain) - NEUTRAL, start, 2, _WIDEST_RANGE * start)
        if limit < np.inf and not part and growth(limit / 2) > NEUTRAL / 100:
            limit = 0.0  # it grew all along
        root = Estimate(limit, (_MARGIN * error + SOLVED) * np.nan_to_num(limit, posinf=0))
    elif is_scalar(problem):
        scalar = ScalarGrowth(problem, point)
        # Below the power 1 the growth is not convex in the gain, and may turn negative again.
        ratio = 2 if power >= 1 else 1.15
        by_level = [functools.partial(scalar, moment=power, level=k) for k in scalar.levels]
        roots = [first_root(x, start, ratio, _WIDEST_RANGE * start) for x in by_level]
        root, caveats = converged(roots, "limit")
    elif not (power or is_opaque(problem)):
        root, caveats = _almost_sure_limit(problem, point, fixed, speeds, start), []
    else:
        raise UnsupportedError(
            f"With {problem.size} components, the moment {moment} has no exact limit.",
            "Ask for 'mean' or, if the rule can be traced, 0 or an even moment; or use MonteCarlo.",
        )
    subject = f"gain of {part}" if part else "gain"
    long_name = f"largest {subject} that is stable in the moment {moment}"
    return as_result("stability_limit", root, long_name, found + caveats)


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
        growth = square_growth(problem, point)
        return growth and first_root(lambda x: growth(gains(x)), start, 2, _WIDEST_RANGE * start)

    return linear.limit(gains, start, in_mean_square)


def _largest_slope(problem: Problem, point: Floats, is_varied: Array) -> float:
    """About how strongly the parts whose gains vary pull, in natural units."""
    is_varied = is_varied[problem.layout.owners]
    if problem.size <= _FEW_COMPONENTS and not features(problem, ONLY_AFFINE):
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
