"""Where the mean of Q vanishes."""

import contextlib

import numpy as np
import xarray as xr

from masterflow._dynamics.equilibria import Equilibria, Equilibrium
from masterflow._dynamics.linearisation import start_moments
from masterflow._dynamics.mean_field import MeanField
from masterflow._dynamics.roots import polish, rest, root_near
from masterflow._dynamics.validity import check_corner, check_fast_part
from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError
from masterflow._model.states import as_states
from masterflow._model.types import States
from masterflow._numerics.arrays import Floats
from masterflow._problem.law import ROUNDING
from masterflow._reductions.momentum import overdamped
from masterflow._results.dataset import entry
from masterflow._results.record import record
from masterflow._tasks import watched
from masterflow.analysis._field import admitted, location_error, relative_gains, unaveraged
from masterflow.analysis._points import at_points

# All of these were found by trial.
_LEAST_ORDINARY = 1e-2  # a model whose typical size is above this is also searched at the size 1
_RADII = 0.2, 4  # of the guesses: times the least and the largest size
_SAME_FLAT = 1e-3  # the distance within which a root is a known flat point, as a share of its size
_SAME = 1e-6  # and any other known point


def _guesses(search: Equilibria) -> Floats:
    """Where the start flows to, the start, the origin, the walls, and points at many distances."""
    field = search.field
    start = search.start
    units = field.units(start)
    typical = field.sizes.max()
    if typical > _LEAST_ORDINARY and units.min() == 1:
        typical = 1.0
    nearest, farthest = np.sort([field.length(start).max() or typical, typical]) * _RADII
    count = 48 if len(start) <= 4 else 16 if len(start) <= 30 else 4  # a search costs d^3
    radii = np.geomspace(nearest, farthest, count)[:, None]
    directions = np.random.default_rng(0).normal(size=(count // 2, len(start)))
    scattered = radii * units * directions.repeat(2, axis=0)
    scattered[::2] *= -1
    walls = [np.where(np.isfinite(x), x, start) for x in (field.problem.low, field.problem.high)]
    guesses = [start, 0 * start, *walls, *(start + scattered)]
    with contextlib.suppress(ConvergenceError):
        guesses.insert(0, rest(field, start, search.speeds))
    return np.array(guesses)


def _distinct_roots(search: Equilibria, guesses: Floats) -> list[Equilibrium]:
    """Those that the guesses lead to, by rising location. A continuum counts once."""
    field = search.field
    found: list[Equilibrium] = []
    for guess in guesses:
        point = root_near(field, guess)
        if point is None:
            continue
        if field.refine(point[None]):
            point = polish(field, point)
        wide = _SAME_FLAT * (field.length(point) + search.scale * field.units(point))
        narrow = _SAME * field.length(point) + ROUNDING * field.sizes
        if any((abs(point - x.location) <= (wide if x.flat else narrow)).all() for x in found):
            continue
        new = search.classify(point)
        if not any(search.are_one(old, new) for old in found):
            found.append(new)
    if not found:
        raise ConvergenceError(
            "The search found no fixed point. If there is one, give guesses near it."
        )
    return sorted(found, key=lambda x: (x.location / field.sizes).round(9).tolist())


@watched
def fixed_points(model: Ensemble, *, guesses: States | None = None) -> xr.Dataset:
    """The zeros of the mean of Q that a search finds, with their stability under the mean ODE.

    A direction in which the Jacobian vanishes is probed. If fixed points go on along it, it is a
    symmetry, and the continuum is listed once; otherwise it is flat, as at a quartic minimum.

    Parameters
    ----------
    model
        With one gain per part, each part flows in proportion to its first gain. Momentum divides
        the mean of Q by ``1 - decay``, and adds no part.
    guesses
        States to search from. By default: the start, the origin and seeded points around them. No
        search can promise to find all.

    Returns
    -------
    xarray.Dataset
        Along ``point``: the coordinates ``location`` and ``kind``; ``eigenvalue_real`` and
        ``eigenvalue_imag`` of the Jacobian, by falling real part (-inf where a wall holds a
        component); ``stable``; and the counts ``unstable_directions``, ``flat_directions`` and
        ``symmetries``. ``location_uncertainty`` is what the error of the average over the data does
        to the location.

    Raises
    ------
    ConvergenceError
        If it finds none.

    Examples
    --------
    >>> wells = mf.rule(lambda w, x: w - w**3 + x)
    >>> model = mf.Ensemble(wells, mf.Independent(x=mf.Normal()), mf.Constant(0.1), initial=0)
    >>> points = mf.analysis.fixed_points(model)
    >>> points.location.values.ravel().round(9) + 0, points.stable.values
    (array([-1.,  0.,  1.]), array([ True, False,  True]))
    """
    whole = unaveraged(model)
    problem = admitted(overdamped(whole), "fixed_points", is_local=True)
    start = start_moments(problem)[0]
    given = None
    if guesses is not None:
        given = whole.slow_states(lambda layout: as_states(layout, guesses, "guesses"))
    field = MeanField(problem, start if given is None else given[0], derivatives=1)
    search = Equilibria(field, relative_gains(problem), start)
    found = _distinct_roots(search, _guesses(search) if given is None else given)

    locations = np.array([x.location for x in found])
    caveats = [*problem.check(), *field.average.check("Q over the data")]
    errors = []
    for point in locations:
        noisy = check_fast_part(field, point)
        errors.append(location_error(field, point) + (np.inf if noisy else 0.0))
        caveats += noisy + check_corner(field, point)

    values = np.array([x.eigenvalues for x in found])
    modes = "point", "mode"
    result = at_points(problem.layout, locations).assign(
        eigenvalue_real=entry(modes, values.real, "real part of an eigenvalue of the Jacobian"),
        eigenvalue_imag=entry(
            modes, values.imag, "imaginary part of an eigenvalue of the Jacobian"
        ),
        location_uncertainty=entry(["point", "component"], errors, "uncertainty of the location"),
    )
    for name, attribute, long_name in (
        ("stable", "is_stable", "whether the mean flow returns"),
        ("unstable_directions", "unstable", "unstable directions"),
        ("flat_directions", "flat", "directions with no linear force"),
        ("symmetries", "symmetries", "dimension of the continuum"),
    ):
        result[name] = entry(["point"], [getattr(x, attribute) for x in found], long_name)
    result.coords["kind"] = "point", [x.kind for x in found]
    notes = record("fixed_points", caveats)
    return result.assign_attrs(notes, quadrature_error=field.average.error)
