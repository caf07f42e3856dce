"""The late behaviour about a stable fixed point (Leen 1998, section 4.2)."""

import functools
from collections.abc import Iterator

import numpy as np
import scipy
import xarray as xr

from masterflow._averaging import state_degree
from masterflow._dynamics.equilibria import Equilibria
from masterflow._dynamics.fixed_point import locate
from masterflow._dynamics.linearisation import Linearisation, start_moments
from masterflow._dynamics.lyapunov import continuous_covariance
from masterflow._dynamics.validity import check_corner
from masterflow._ensemble import Ensemble
from masterflow._errors import UnsupportedError
from masterflow._model.schedules import PowerLaw, constant_rate
from masterflow._model.states import as_about
from masterflow._model.types import States
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem import ROUGH, Diagnostic, Feature, Problem
from masterflow._reductions.momentum import at_zero_velocity, overdamped
from masterflow._results.dataset import entry
from masterflow._results.record import record
from masterflow._sources.sources import is_dependent
from masterflow._storing import storable
from masterflow._tasks import watched
from masterflow.analysis._field import admitted, location_error, unaveraged
from masterflow.analysis._long_run import LongRun

_REFUSED = (*ROUGH, Feature.FAST_PART, Feature.RESHUFFLED_DATA, Feature.SEVERAL_CHAINS)


def _power_laws(problem: Problem) -> tuple[Floats, Floats]:
    """Each component's rate and exponent. The exponent of any other schedule is NaN."""
    laws = []
    for schedule in problem.schedules:
        if type(schedule) is PowerLaw:
            laws.append((schedule.rate, schedule.exponent))
        else:
            laws.append((schedule(0), np.nan if constant_rate(schedule) is None else 0.0))
    rates, exponents = np.array(laws, float)[problem.layout.owners].T
    if not rates.all():
        raise UnsupportedError("A part with gain 0 has no late behaviour.", "Give it a gain.")
    return rates, exponents


def _slowest(rates: Floats) -> float:
    if (slowest := -np.linalg.eigvals(rates).real.max()) <= 0:
        raise UnsupportedError(
            "The fixed point is unstable on one of the time scales.", "Use MonteCarlo."
        )
    return float(slowest)


def _one_scale(rates: Floats, noise: Floats, exponent: float) -> tuple[Floats, Floats]:
    """The decays and the limit of ``n**exponent * Cov``. The rates of the gain are in J and D."""
    memory, ones = 2 * _slowest(rates), np.ones(len(rates))  # under 1/n, the start's decay
    if not exponent <= 1:  # the summed gain is finite, or unknown
        return 0 * exponent * ones, np.full(noise.shape, np.inf * exponent)
    has_noise = abs(noise).max() > 1e-24 * memory**2
    if exponent < 1:
        return (exponent if has_noise else np.inf) * ones, continuous_covariance(rates, noise)

    def split(rate: float) -> tuple[Floats, Floats]:
        """Bases for the modes that relax no faster than this, and for the rest."""
        _, basis, count = scipy.linalg.schur(rates, sort=lambda real, _: -real <= rate * (1 + 1e-9))
        return basis[:, :count], basis[:, count:]

    decay = (1.0 if has_noise else np.inf) * ones
    for rate in np.unique(-np.linalg.eigvals(rates).real):
        if 2 * rate < decay.max():
            decay = np.where(
                (abs(split(rate)[0]) > 1e-10).any(axis=1), np.minimum(decay, 2 * rate), decay
            )
    slow, fast = split(0.5)
    is_slow, covariance = (abs(slow) > 1e-10).any(axis=1), np.zeros(noise.shape)
    if fast.size:
        shifted = fast.T @ rates @ fast + np.eye(fast.shape[1]) / 2
        covariance = fast @ continuous_covariance(shifted, fast.T @ noise @ fast) @ fast.T
    return decay, np.where(np.logical_or.outer(is_slow, is_slow), np.inf, covariance)


def _check_gains(
    linear: Linearisation, point: Floats, rates: Floats, exponents: Floats, decay: Floats
) -> Iterator[Diagnostic]:
    """Where the leading linear term is not the whole story."""
    problem = linear.problem
    if not exponents.any():
        jacobian = linear.jacobian(point[None])[0]
        step = np.linalg.eigvals(np.eye(len(point)) + rates[:, None] * jacobian)
        if abs(step).max() > 1 + 1e-9:
            message = "This constant gain is unstable. The covariance is that of a small gain."
            yield Diagnostic("unstable_gain", message)
        else:
            yield from linear.check_mean_square(
                point, rates, "of this model", 2 / max(1 + step.real.min(), 1e-9)
            )
    elif np.ptp(exponents) > 0:
        is_biased = state_degree(problem.summand) > 1 or any(
            map(is_dependent, problem.increment_graph.needed.values())
        )
        if (decay > exponents).any() or (is_biased and 2 * exponents.min() <= decay.max()):
            yield Diagnostic(
                "coupled_time_scales",
                "The fast part's spread can bias or shake the slow part by more than the leading "
                "order holds, so the true decay may be slower. Check with MonteCarlo.",
            )


def _time_scales(
    jacobian: Floats, noise: Floats, rates: Floats, exponents: Floats
) -> tuple[Floats, Floats, float]:
    """Each component's decay, the covariance, and the slowest scale's critical rate.

    A faster scale has settled before a slower one moves, so it is eliminated from J and from D.
    """
    decay, covariance, coupled = np.zeros(len(rates)), np.zeros(noise.shape), jacobian != 0
    for exponent in np.unique(exponents):
        own = (exponents == exponent) | np.isnan(exponent)
        block, gains = np.ix_(own, own), rates[own]
        scaled = gains[:, None] * jacobian[block]
        decay[own], covariance[block] = _one_scale(
            scaled, np.outer(gains, gains) * noise[block], exponent
        )
        follows = np.flatnonzero(coupled[:, own].any(axis=1) & ~own & (decay > decay[own].min()))
        decay[follows], covariance[follows, follows] = decay[own].min(), np.inf
        reduction = np.eye(len(rates))
        reduction[:, own] -= jacobian[:, own] @ np.linalg.inv(jacobian[block])
        jacobian, noise = reduction @ jacobian, reduction @ noise @ reduction.T
    return decay, covariance, gains[0] / (2 * _slowest(scaled))


@watched
def asymptotics(model: Ensemble, *, about: States | None = None) -> xr.Dataset:
    """How fast a model converges under the gain ``rate / n**p``, and with what spread.

    J is the Jacobian of the mean of Q at the fixed point, and D the covariance of Q, summed over
    all lags for dependent data. Momentum divides Q by ``1 - decay``, and adds no part.
    Directions along a continuum of fixed points are projected out. Parts
    with different exponents are separate time scales. A constant gain counts as p = 0.

    Parameters
    ----------
    model
        A matrix gain is a rule's `preconditioned`.
    about
        A state near the fixed point. By default it is the one that the mean flow reaches.

    Returns
    -------
    xarray.Dataset
        ``critical_rate``
            ``1 / (2 min Re eig(-J))``, Leen's (4.23): with p = 1, a lower rate is slower than 1/n.
        ``decay``, ``component_decay``
            The mean square error falls as ``n**-decay``. At the critical rate it is 1, with a
            further factor ``log n``.
        ``covariance``
            The limit of ``n**p Cov``. With p = 1 it is inf wherever a mode at or below its
            critical rate enters. For a constant gain it is of the lowest order in that gain.
        ``averaged_covariance``
            ``inv(J) D inv(J)'``, the limit of ``n Cov`` for Polyak and Ruppert's average.
        ``bias``
            At a small constant gain a, the stationary mean is ``location + a * bias``.
        ``location_uncertainty``, ``covariance_uncertainty``, ``averaged_covariance_uncertainty``
            From the errors of the averages over the data, which may rest on a sampled record.

    Examples
    --------
    >>> rule, data = mf.rule(lambda w, x: x - 0.1 * w), mf.Independent(x=mf.Normal())
    >>> late = mf.analysis.asymptotics(mf.Ensemble(rule, data, mf.PowerLaw(1), initial=0))
    >>> round(late.critical_rate.item(), 9), round(late.decay.item(), 9), late.covariance.item()
    (5.0, 0.2, inf)
    """
    whole = unaveraged(model)
    problem = admitted(overdamped(whole), "asymptotics", _REFUSED)
    rates, exponents = _power_laws(problem)
    is_alike = all(x == problem.schedules[0] for x in problem.schedules)
    found = problem.check()
    if np.isnan(exponents).any():
        message = "Only Constant and PowerLaw have a known decay and covariance; these are NaN."
        found.append(Diagnostic("unknown_schedule", message))
        exponents = np.full(len(rates), np.nan)
    speeds = rates / rates.max() * 1e-3 ** np.unique(exponents, return_inverse=True)[1]  # late on
    if about is not None:
        about = whole.slow_states(functools.partial(as_about, about=about))
    linear, point = locate(problem, speeds, about)
    search = Equilibria(linear.field, speeds, start_moments(problem)[0])
    for corner in check_corner(linear.field, point):
        raise UnsupportedError(corner.message, "Use MonteCarlo.")
    kind = search.classify(point)
    is_on_wall = np.any((point <= problem.low) | (point >= problem.high))
    if not kind.is_stable or kind.flat or is_on_wall or (kind.symmetries and not is_alike):
        raise UnsupportedError(
            f"The fixed point {brief(point)} ({'on a wall' if is_on_wall else kind.kind}) has no "
            "linear theory here.",
            "Choose another with about=, or use MonteCarlo.",
        )
    long_run = LongRun(linear, point, whole)
    jacobian, noise = linear.jacobian(point[None])[0], long_run.diffusion
    units = search.units(point)
    jacobian, noise = jacobian * units / units[:, None], noise / np.outer(units, units)
    basis = coordinates = np.eye(len(point))
    if kind.symmetries:  # keep the range of J, and project on it along the continuum
        left, _, right = np.linalg.svd(jacobian)
        basis, rows = left[:, : -kind.symmetries], right[: -kind.symmetries]
        coordinates = np.linalg.solve(rows @ basis, rows)
        jacobian, noise = coordinates @ jacobian @ basis, coordinates @ noise @ coordinates.T
        rates, exponents = rates[: len(noise)], exponents[: len(noise)]
    decay, covariance, critical = _time_scales(jacobian, noise, rates, exponents)
    if kind.symmetries:
        is_finite, shape = np.isfinite(covariance).all(), (len(point),) * 2
        covariance = basis @ covariance @ basis.T if is_finite else np.full(shape, covariance.max())
        decay = np.full(len(point), decay.min())
    if whole.momentum and not exponents.any():  # its velocity decides which gains are stable
        at = at_zero_velocity(whole, point)
        found += _check_gains(Linearisation(whole, at), at, *_power_laws(whole), decay)
    else:
        found += _check_gains(linear, point, *_power_laws(problem), decay)
    found += [*linear.check_averages(), *long_run.check()]
    inverse, ratios = basis @ np.linalg.inv(jacobian), rates / rates[0]
    spread = continuous_covariance(ratios[:, None] * jacobian, np.outer(ratios, ratios) * noise)
    spread, covariance = (
        x * np.outer(units, units) for x in (basis @ spread @ basis.T, covariance)
    )
    force = long_run.force(np.ones(len(point)) if kind.symmetries else ratios, spread)
    matrix = "component", "other_component"
    averaged = inverse @ noise @ inverse.T * np.outer(units, units)
    bias = 0.0 - units * (inverse @ coordinates @ (force / units))
    falls = "exponent with which the mean square error falls"
    variables = {
        "critical_rate": entry((), critical, "critical rate of the gain rate / n"),
        "decay": entry((), decay.min(), falls),
        "component_decay": entry(matrix[:1], decay, falls),
        "covariance": entry(matrix, covariance, "limit of the covariance times n^p"),
        "averaged_covariance": entry(matrix, averaged, "limit of the average's covariance times n"),
        "bias": entry(matrix[:1], bias, "stationary bias over the constant gain"),
    }
    for name, values in (("covariance", covariance), ("averaged_covariance", averaged)):
        width = np.sqrt(abs(values.diagonal()))
        with np.errstate(invalid="ignore"):
            errors = long_run.error * np.outer(width, width)
        variables[f"{name}_uncertainty"] = entry(matrix, errors, f"uncertainty of {name}")
    errors = location_error(linear.field, point)
    variables["location_uncertainty"] = entry(matrix[:1], errors, "uncertainty of the location")
    coords = {**dict.fromkeys(matrix, problem.layout.labels), "location": (matrix[0], point)}
    result = storable(xr.Dataset(variables, coords, record("asymptotics", found)))
    return result.assign_attrs(symmetries=kind.symmetries, quadrature_error=linear.error)
