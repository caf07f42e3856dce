"""Where the mean of Q vanishes."""

import contextlib
from typing import Any

import numpy as np
import xarray as xr

from masterflow._dynamics.equilibria import Equilibria, Equilibrium
from masterflow._dynamics.linearisation import start_moments
from masterflow._dynamics.mean_field import MeanField
from masterflow._dynamics.validity import check_corner, check_fast_part
from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError
from masterflow._model.states import as_states
from masterflow._model.types import States
from masterflow._numerics.arrays import Floats
from masterflow._reductions.momentum import overdamped
from masterflow._results.dataset import entry
from masterflow._results.record import record
from masterflow._tasks import watched
from masterflow.analysis._field import (
    admitted,
    location_error,
    relative_gains,
    unaveraged,
)
from masterflow.analysis._points import at_points


def _guesses(field: MeanField, start: Floats, speeds: Floats) -> Floats:
    """The start, where it flows to, the origin, the walls, and points at several distances."""
    units = field.units(start)
    size, typical = abs(start / units).max(), field.sizes.max()
    usual = 1.0 if typical > 1e-2 and units.min() == 1 else typical
    size = size or usual
    count = 48 if len(start) <= 4 else 16 if len(start) <= 30 else 4
    radii = np.geomspace(0.2 * min(size, usual), 4 * max(size, usual), count)[:, None]
    directions = np.random.default_rng(0).normal(size=(count // 2, len(start)))
    scattered = radii * units * directions.repeat(2, axis=0)
    scattered[::2] *= -1
    walls = [np.where(np.isfinite(x), x, start) for x in (field.problem.low, field.problem.high)]
    guesses = [start, 0 * start, *walls, *(start + scattered)]
    with contextlib.suppress(ConvergenceError):
        guesses.insert(0, field.rest(start, speeds))
    return np.array(guesses)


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
    problem = admitted(overdamped(whole), "fixed_points")
    given = None
    if guesses is not None:
        given = whole.slow_states(lambda layout: as_states(layout, guesses, "guesses"))
    start, speeds = start_moments(problem)[0], relative_gains(problem)
    field = MeanField(problem, start if given is None else given[0], derivatives=1)
    search, found = Equilibria(field, speeds, start), list[Equilibrium]()
    for guess in _guesses(field, start, speeds) if given is None else given:
        if (point := field.root_near(guess)) is None:
            continue
        if field.average.refine(point[None]):
            point = field.polish(point)
        wide = 1e-3 * (field.length(point) + search.scale * field.units(point))
        narrow = 1e-6 * field.length(point) + 1e-12 * field.sizes
        if any((abs(point - x.location) <= (wide if x.flat else narrow)).all() for x in found):
            continue
        new = search.classify(point)
        found += [] if any(search.are_one(old, new) for old in found) else [new]
    if not found:
        raise ConvergenceError(
            "The search found no fixed point. If there is one, give guesses near it."
        )
    found.sort(key=lambda x: (x.location / field.sizes).round(9).tolist())
    caveats = [*problem.check(), *field.average.check("Q over the data")]
    errors = np.array([location_error(field, x.location) for x in found])
    for x, error in zip(found, errors, strict=True):
        caveats += (noisy := check_fast_part(field, x.location))
        error += np.inf if noisy else 0.0
        caveats += check_corner(field, x.location)
    result = at_points(problem.layout, np.array([x.location for x in found]))
    values = np.array([x.eigenvalues for x in found])
    variables: dict[str, tuple[Any, str]] = {
        "eigenvalue_real": (values.real, "real part of an eigenvalue of the Jacobian"),
        "eigenvalue_imag": (values.imag, "imaginary part of an eigenvalue of the Jacobian"),
        "stable": ([x.is_stable for x in found], "whether the mean flow returns"),
        "unstable_directions": ([x.unstable for x in found], "unstable directions"),
        "flat_directions": ([x.flat for x in found], "directions with no linear force"),
        "symmetries": ([x.symmetries for x in found], "dimension of the continuum"),
    }
    for name, (array, long_name) in variables.items():
        result[name] = ("point", "mode")[: np.ndim(array)], array, {"long_name": long_name}
    result["location_uncertainty"] = entry(
        ("point", "component"), errors, "uncertainty of the location"
    )
    result = result.assign_coords(kind=("point", [x.kind for x in found]))
    notes = record("fixed_points", caveats)
    return result.assign_attrs(notes, quadrature_error=field.average.error)
