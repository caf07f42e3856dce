"""Quantiles under a series, and what the terms that it drops do to them.

A cumulant c_k that is left out moves the point z of a standard normal law by ``c_k He_(k-1)(z) /
k!`` (Cornish and Fisher, 1938). So each quantile is also read at levels that are moved by as much.
"""

import functools

import attrs
import numpy as np
import scipy

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._expansion.observables import StateFunction, observables
from masterflow._expansion.readout import hermite_series
from masterflow._expression.numpy_reader import evaluate
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cells import envelopes, heavy_levels
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.quantiles import BULK_LEVELS, bulk, first_reaching, running_mass
from masterflow._numerics.series.edgeworth import Edgeworth, hermite_sum
from masterflow._problem import Extent, Law, Request
from masterflow._sources import Gaussian

POINTS = 2**14  # of a Gaussian, at which an observable is read; a median is then good to 0.02 sigma
_EDGES = np.linspace(-8, 8, 3201)  # in z, between which a series is interpolated
_INTERPOLATED = 0.005**2 / 8  # the error of that, over the slope of the density's logarithm


@functools.lru_cache(maxsize=2)
def _normal_points(size: int) -> Floats:
    return quadratures.sobol([Gaussian().quantile] * size, POINTS, seed=0).nodes


def _of_part(series: Edgeworth, levels: Floats) -> Floats:
    """For laws of one variable, as (row, level)."""
    z = scipy.special.ndtri(levels)
    if series.terms:
        spend(in_numpy(10, len(z) * len(_EDGES)))
        cumulative = running_mass(series.standard_cells(_EDGES))
        z = np.array([np.interp(p, x, _EDGES[1:]) for p, x in zip(levels, cumulative, strict=True)])
    return np.asarray(series.mean + np.sqrt(abs(series.covariance[:, 0])) * z)


def _of_observable(observable: StateFunction, series: Edgeworth, levels: Floats) -> Floats:
    """For one law of the components that it reads, as (level, entry)."""
    z = _normal_points(series.size)
    program = observable.function.program
    spend(PRODUCT * series.size * z.size + in_numpy(len(program.instructions) + 20, POINTS))
    values = evaluate(program, series.mean.T + series.factor[0] @ z, (POINTS,))
    weights = sum((hermite_sum(x, z)[0] for x in hermite_series(series)), np.ones(POINTS))
    order = values.argsort()
    places = first_reaching(running_mass(weights[order] / weights.sum()), levels)
    found = np.take_along_axis(values, np.take_along_axis(order, places, 1), 1)
    return np.where(np.isnan(values).any(axis=1), np.nan, found.T)


def _read(request: Request, series: Edgeworth, levels: Floats) -> Floats:
    """As (row, level, component), for levels as (row, level). A row that has diverged is NaN."""
    found = np.full((*levels.shape, request.quantities.size), np.nan)
    alive = np.flatnonzero(~np.isnan(series.mean.sum(axis=1)))
    if not len(alive):
        return found
    series = series.rows(alive)
    for k in range(series.size):
        found[alive, :, k] = _of_part(series.marginal([k]), levels[alive])
    for observable in observables(request):
        is_wanted = np.isin(np.r_[observable.here], request.kept).any()
        if not (is_wanted or request.quantiles):
            continue
        read = series.marginal(observable.reads)
        for k, row in enumerate(alive):
            own = read.rows(slice(k, k + 1))
            found[row, :, observable.here] = _of_observable(observable, own, levels[row])
    return found


@np.errstate(all="ignore")
def with_quantiles(law: Law, request: Request, series: Edgeworth) -> Law:
    """With any that are asked for. The errors of the moments are left to the judge."""
    if request.wants_extent:
        levels = np.tile(BULK_LEVELS, (len(law.mean), 1))
        gaussian = attrs.evolve(series, terms=())  # the others may ripple far out
        law = attrs.evolve(law, extent=Extent(*bulk(_read(request, gaussian, levels))))
    if not request.quantiles:
        return law
    p = request.levels
    z = scipy.special.ndtri(p)
    dropped = np.zeros((len(law.mean), 2)) if law.dropped is None else law.dropped
    skewness, kurtosis = dropped.T[..., None]
    _, second, third, _ = envelopes(z)
    shift = skewness * second / 6 + (kurtosis + 2 * skewness**2) * third / 24
    if series.terms:
        shift += _INTERPOLATED * second
    low, high = scipy.special.ndtr([z - shift, z + shift])
    heavier = np.minimum((kurtosis + skewness**2) / 6, 1) * heavy_levels(p)
    low = np.minimum(low, p + heavier)
    high = np.maximum(high, p + heavier)
    # The points of an observable are at worst as good as random ones.
    sampling = np.sqrt(p * (1 - p) / POINTS) + 2 / POINTS
    levels = np.array([p + 0 * low, low, high, low - sampling, high + sampling])
    found = np.array(np.split(_read(request, series, np.hstack([*levels])), len(levels), axis=1))
    distances = abs(found[1:] - found[0])
    has_spread = (law.variance != 0)[:, None]
    distances[((levels[1:] <= 0) | (levels[1:] >= 1))[..., None] & has_spread] = np.inf
    is_part = np.arange(law.mean.shape[1]) < series.size
    errors = np.where(is_part, distances[:2].max(axis=0), distances[2:].max(axis=0))
    return attrs.evolve(law, quantiles=found[0]).at_least(quantiles=errors)
