"""The late behaviour about a stable fixed point (Leen 1998, section 4.2)."""

import functools
from collections.abc import Iterator

import numpy as np
import xarray as xr

from masterflow._averaging import state_degree
from masterflow._dynamics.equilibria import Equilibria
from masterflow._dynamics.fixed_point import locate
from masterflow._dynamics.linearisation import MARGINAL, Linearisation, start_moments
from masterflow._dynamics.lyapunov import continuous_covariance, discrete_covariance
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
from masterflow._sources import is_dependent
from masterflow._storing import storable
from masterflow._tasks import watched
from masterflow.analysis._field import admitted, location_error, unaveraged
from masterflow.analysis._long_run import LongRun, long_run
from masterflow.analysis._time_scales import time_scales

_REFUSED = (*ROUGH, Feature.FAST_PART, Feature.RESHUFFLED_DATA, Feature.SEVERAL_CHAINS)
_SEPARATION = 1e-3  # the speed of each time scale beside the next, on the way to rest; by trial
_NOTABLE = 1 / 3  # of a variance; one that is too large by half gets a warning
_MARGIN = 1.5  # on that share, which leaves out the lags of dependent data
_VECTOR = ("component",)
_MATRIX = ("component", "other_component")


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


def _across_symmetries(jacobian: Floats, units: Floats, symmetries: int) -> tuple[Floats, Floats]:
    """Matrices B and C for coordinates ``z = C s`` of like size, with ``s = B z``.

    B spans the range of J, and C projects on that along a continuum of fixed points.
    """
    basis = np.diag(units)
    coordinates = np.diag(1 / units)
    if not symmetries:
        return basis, coordinates
    left, _, right = np.linalg.svd(coordinates @ jacobian @ basis)
    columns = left[:, :-symmetries]
    rows = right[:-symmetries]
    return basis @ columns, np.linalg.solve(rows @ columns, rows) @ coordinates


def _require_linear_theory(search: Equilibria, point: Floats) -> int:
    """Raise unless the Jacobian describes a stable point. Returns the number of its symmetries."""
    problem = search.field.problem
    if corners := check_corner(search.field, point):
        raise UnsupportedError(corners[0].message, "Use MonteCarlo.")
    found = search.classify(point)
    is_on_wall = problem.touches(point).any()
    has_one_gain = all(x == problem.schedules[0] for x in problem.schedules)
    if not found.is_stable or found.flat or is_on_wall or (found.symmetries and not has_one_gain):
        raise UnsupportedError(
            f"The fixed point {brief(point)} ({'on a wall' if is_on_wall else found.kind}) has no "
            "linear theory here.",
            "Choose another with about=, or use MonteCarlo.",
        )
    return found.symmetries


def _check_constant_gain(linear: Linearisation, point: Floats) -> Iterator[Diagnostic]:
    """Whether it is too large for the theory of a small gain."""
    gains = linear.problem.gains_at(0)
    factors = 1 + np.linalg.eigvals(gains[:, None] * linear.jacobian(point[None])[0])
    if abs(factors).max() > 1 + MARGINAL:
        message = "This constant gain is unstable. The covariance is that of a small gain."
        yield Diagnostic("unstable_gain", message)
    else:  # a mode that is multiplied by m in each step has 2 / (1 + m) times that variance
        ratio = 2 / max(1 + factors.real.min(), MARGINAL)
        yield from linear.check_mean_square(point, gains, "of this model", ratio)


@np.errstate(all="ignore")
def _share_from_velocity(
    whole: Linearisation, state: Floats, slow: Linearisation, point: Floats
) -> float:
    """The largest relative change of a variance, if the velocity is not taken to be at rest."""

    def variances(model: Linearisation, at: Floats) -> Floats:
        gains = model.problem.gains_at(0)[:, None]
        noise = gains * model.diffusion(at[None])[0] * gains.T
        solve = discrete_covariance if model is whole else continuous_covariance
        return solve(gains * model.jacobian(at[None])[0], noise).diagonal()

    at_rest = variances(slow, point)
    gap = abs(variances(whole, state)[~whole.problem.is_velocity] - at_rest)
    return float(np.max(gap / at_rest, where=at_rest > 1e-12 * at_rest.max(), initial=0.0))


def _check_time_scales(problem: Problem, exponents: Floats, decay: Floats) -> Iterator[Diagnostic]:
    """Whether a fast scale disturbs a slow one by more than the leading order."""
    sources = problem.increment_graph.needed.values()
    is_biased = state_degree(problem.summand) > 1 or any(map(is_dependent, sources))
    if (decay > exponents).any() or (is_biased and 2 * exponents.min() <= decay.max()):
        yield Diagnostic(
            "coupled_time_scales",
            "The fast part's spread can bias or shake the slow part by more than the leading "
            "order holds, so the true decay may be slower. Check with MonteCarlo.",
        )


def _limits(
    jacobian: Floats,
    sums: LongRun,
    rates: Floats,
    exponents: Floats,
    units: Floats,
    symmetries: int,
) -> xr.Dataset:
    """The figures of `asymptotics` that follow from J, the sums over lags and the gains."""
    basis, coordinates = _across_symmetries(jacobian, units, symmetries)
    jacobian = coordinates @ jacobian @ basis
    noise = coordinates @ sums.diffusion @ coordinates.T
    kept = len(noise)  # with symmetries all gains are equal, so any of them will do
    decay, covariance, critical = time_scales(jacobian, noise, rates[:kept], exponents[:kept])
    if symmetries:  # every mode enters every component
        decay = np.full(len(units), decay.min())
        if np.isfinite(covariance).all():
            covariance = basis @ covariance @ basis.T
        else:
            covariance = np.full(sums.diffusion.shape, covariance.max())
    else:
        covariance *= np.outer(units, units)

    inverse = basis @ np.linalg.inv(jacobian)
    ratios = rates / rates[0]
    gain = np.diag(ratios[:kept])
    spread = basis @ continuous_covariance(gain @ jacobian, gain @ noise @ gain) @ basis.T
    bias = 0.0 - inverse @ coordinates @ sums.force(ratios, spread)  # never -0.0
    falls = "exponent with which the mean square error falls"
    variables = {
        "critical_rate": entry((), critical, "critical rate of the gain rate / n"),
        "decay": entry((), decay.min(), falls),
        "component_decay": entry(_VECTOR, decay, falls),
        "bias": entry(_VECTOR, bias, "stationary bias over the constant gain"),
    }
    averaged = inverse @ noise @ inverse.T
    for name, values, long_name in (
        ("covariance", covariance, "limit of the covariance times n^p"),
        ("averaged_covariance", averaged, "limit of the average's covariance times n"),
    ):
        width = np.sqrt(abs(values.diagonal()))
        with np.errstate(invalid="ignore"):
            errors = sums.error * np.outer(width, width)
        variables[name] = entry(_MATRIX, values, long_name)
        variables[f"{name}_uncertainty"] = entry(_MATRIX, errors, f"uncertainty of {name}")
    return xr.Dataset(variables)


@watched
def asymptotics(model: Ensemble, *, about: States | None = None) -> xr.Dataset:
    """How fast a model converges under the gain ``rate / n**p``, and with what spread.

    J is the Jacobian of the mean of Q at the fixed point, and D the covariance of Q, summed over
    all lags for dependent data. Momentum divides Q by ``1 - decay``, and adds no part.
    Directions along a continuum of fixed points are projected out. Parts with different exponents
    are separate time scales. A constant gain counts as p = 0.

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
    problem = admitted(overdamped(whole), "asymptotics", _REFUSED, is_local=True)
    found = problem.check()
    rates, exponents = _power_laws(problem)
    if np.isnan(exponents).any():
        message = "Only Constant and PowerLaw have a known decay and covariance; these are NaN."
        found.append(Diagnostic("unknown_schedule", message))
        exponents[:] = np.nan

    speeds = rates / rates.max() * _SEPARATION ** np.unique(exponents, return_inverse=True)[1]
    if about is not None:
        about = whole.slow_states(functools.partial(as_about, about=about))
    linear, point = locate(problem, speeds, about)
    search = Equilibria(linear.field, speeds, start_moments(problem)[0])
    symmetries = _require_linear_theory(search, point)
    sums = long_run(linear, point, whole)
    jacobian = linear.jacobian(point[None])[0]
    result = _limits(jacobian, sums, rates, exponents, search.units(point), symmetries)

    if np.ptp(exponents) > 0:
        found += _check_time_scales(problem, exponents, result.component_decay.values)
    elif not exponents.any():  # a velocity too decides which gains are stable
        state = at_zero_velocity(whole, point)
        stepped = Linearisation(whole, state) if whole.momentum else linear
        found += (unsafe := [*_check_constant_gain(stepped, state)])
        if whole.momentum and not (symmetries or unsafe):
            share = _share_from_velocity(stepped, state, linear, point)
            width = np.sqrt(result.covariance.values.diagonal())
            if share > _NOTABLE:
                result["covariance_uncertainty"] += _MARGIN * share * np.outer(width, width)
                message = "The velocity does not keep up with the weights at this gain. Lower it."
                found.append(Diagnostic("slow_velocity", message))
    found += [*linear.check_averages(), *sums.diagnostics]

    errors = location_error(linear.field, point)
    result["location_uncertainty"] = entry(_VECTOR, errors, "uncertainty of the location")
    labels = dict.fromkeys(_MATRIX, problem.layout.labels)
    result = result.assign_coords(labels | {"location": (_VECTOR, point)})
    notes = record("asymptotics", found)
    return storable(result).assign_attrs(
        notes, symmetries=symmetries, quadrature_error=linear.error
    )
