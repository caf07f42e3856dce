"""Observables and bins under a law of the state that is given by its cumulants."""

import functools

import attrs
import numpy as np

from masterflow._averaging import average
from masterflow._errors import UnsupportedError
from masterflow._expansion import remainder
from masterflow._expansion.observables import Observable, observables
from masterflow._expression.graph import Node, Program, new_inputs
from masterflow._expression.numpy_reader import evaluate
from masterflow._numerics.arrays import Array, Floats, pieces
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.edgeworth import Edgeworth, hermite_sum
from masterflow._problem import Diagnostic, Histogram, Law, Request, Uncertainty
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Gaussian

MAX_HERMITE_TERMS = 20_000
_MARGIN = 3  # from the change between two quadratures to a bound
_MOST_MOMENTS = 50_000
_BINNED_POINTS = 2**18  # where there is no formula for the cells


@attrs.frozen(eq=False, slots=False)
class _OfGaussian(RandomMap):
    """``f(mean + L z) W(z)`` and ``(f - f(mean))^2 W``, where W is the Hermite series.

    A point is the number of a law. `program` only shows the structure, with every z in every
    component: one matrix product is far quicker than the graph of one.
    """

    observable: Program
    law: Edgeworth
    weight: poly.Polynomial

    @classmethod
    def under(cls, observable: Program, law: Edgeworth) -> "_OfGaussian":
        z = new_inputs(law.size)
        outputs = observable.inline([sum(z[1:], z[0])] * len(z))
        bulk = Node("exp", (sum(z[1:], z[0]),)) if law.terms else 1.0
        program = Program.of(z, [x * bulk for x in outputs] + [x * x * bulk for x in outputs])
        weight = poly.total(x for term in _hermite_series(law) for x in term.items())
        return cls(program, (Gaussian(),) * len(z), observable, law, weight)

    def centre(self, rows: Floats) -> Floats:
        """``f(mean)`` where that is finite, as (output, row)."""
        mean = self.law.mean[rows[:, 0].astype(int)]
        return np.nan_to_num(evaluate(self.observable, mean.T, (len(mean),)), posinf=0, neginf=0)

    def values(self, points: Floats, nodes: Floats) -> Floats:
        rows = points[:, 0].astype(int)
        states = (self.law.mean[rows, :, None] + self.law.factor[rows] @ nodes).swapaxes(0, 1)
        values = evaluate(self.observable, states, states.shape[1:])
        weight = 1 + hermite_sum({n: form[rows] for n, form in self.weight.items()}, nodes)
        return np.vstack([values, (values - self.centre(points)[..., None]) ** 2]) * weight


def _hermite_series(law: Edgeworth) -> list[poly.Polynomial]:
    if (count := poly.count(law.size, 3 * len(law.terms))) > MAX_HERMITE_TERMS:
        raise UnsupportedError(
            f"At this order, the joint density of {law.size} components has {count:,} terms, past "
            f"the limit of {MAX_HERMITE_TERMS:,}.",
            "Lower the order, or bin one or two components of the state.",
        )
    return law.hermite_series(law.factor)


def _integrate(observable: Observable, law: Edgeworth) -> tuple[Floats, list[Diagnostic]]:
    function = _OfGaussian.under(observable.function.program, law)
    rows = np.arange(len(law.mean), dtype=float)[:, None]
    expectation = average(function, 1, rows[-1:])
    expectation.refine(rows)
    found = [*expectation.check(f"the observable {observable.name!r} over the law")]
    mean, square = np.split(expectation.mean(rows), 2, axis=1)
    errors = _MARGIN * expectation.error * np.array([np.sqrt(abs(square)), abs(square)])
    return np.array([mean, square - (mean - function.centre(rows).T) ** 2, *errors]), found


def _from_moments(observable: Observable, law: Edgeworth) -> tuple[Floats, Floats]:
    """The mean and variance of a polynomial, which need no density."""
    d, degree = law.size, int(observable.degree)
    series = observable.function.series(law.mean, np.zeros((0, 1)), degree)[..., 0]
    series, moments = series.transpose(2, 0, 1), law.moments(2 * degree)[:, None]
    deviation = {n: series[..., poly.span(d, n)] for n in range(1, degree + 1)}
    shift, square = (
        sum((np.vecdot(x, moments[..., poly.span(d, n)]) for n, x in p.items()), 0 * series[..., 0])
        for p in (deviation, poly.multiply(deviation, deviation, d))
    )
    return series[..., 0] + shift, square - shift**2


def _observe(observable: Observable, law: Edgeworth) -> tuple[Floats, list[Diagnostic]]:
    """The mean and the variance, then their quadrature errors, as (4, row, component)."""
    law, degree = law.marginal(observable.reads), observable.degree
    if degree == np.inf or poly.count(law.size, 2 * int(degree)) > _MOST_MOMENTS:
        return _integrate(observable, law)
    width = poly.count(law.size, int(degree)) ** 2 * len(observable.function.program.outputs)
    rows = pieces(len(law.mean), 2**22 // width)
    moments = np.concatenate([_from_moments(observable, law.rows(x)) for x in rows], axis=1)
    return np.concatenate([moments, np.zeros(moments.shape)]), []


def _shares(request: Request, law: Edgeworth) -> tuple[Floats, bool]:
    """For one law, each order's share of each cell, as (order, cell); and if points gave them."""
    binned = [axis.component for axis in request.axes]
    if max(binned) < law.size:
        law, reads = law.marginal(binned), binned
        spread = np.sqrt(abs(law.covariance[0].diagonal()))
        if not spread.any():
            law = attrs.evolve(law, terms=())
        is_regular = not law.terms or np.linalg.det(law.covariance[0]) > 1e-6 * spread.prod() ** 2
        if len(binned) <= 2 and is_regular:
            pairs = zip(request.axes, spread > 1e-12 * abs(law.mean[0]), strict=True)
            shares = law.cells([x.edges if is_wide else x.thresholds for x, is_wide in pairs])
            return shares.reshape(len(shares), -1), False
    else:
        own = [x.reads for x in observables(request) if np.isin(binned, np.r_[x.here]).any()]
        reads = sorted({k for k in binned if k < law.size}.union(*own))
        law = law.marginal(reads)
    z = quadratures.sobol([Gaussian().quantile] * law.size, _BINNED_POINTS, seed=0).nodes
    states = np.zeros((1, request.state_size, _BINNED_POINTS))
    states[0, reads] = law.mean.T + law.factor[0] @ z
    values = request.measure(states)
    weights = [None, *(hermite_sum(term, z) for term in _hermite_series(law))]
    counts = np.array([request.histogram(values, x)[0, :-1] for x in weights])
    return counts / _BINNED_POINTS, bool(law.covariance.any())


def _histogram(series: Edgeworth, alive: Array, request: Request) -> Histogram:
    mass, is_sampled = np.zeros((len(alive), request.slots)), np.zeros((len(alive), 1), bool)
    sizes = np.zeros((len(alive), len(series.terms) + 1))
    for row in np.flatnonzero(alive):
        shares, is_sampled[row] = _shares(request, series.rows(slice(row, row + 1)))
        mass[row, :-1], sizes[row, : len(shares)] = shares.sum(axis=0), abs(shares).sum(axis=1)
    mass[:, -1] = 1 - mass.sum(axis=1)
    mass[abs(mass[:, -1]) < 1e-14, -1] = 0.0
    error = is_sampled * (np.sqrt(abs(mass) * _BINNED_POINTS) + 3) / _BINNED_POINTS
    error += abs(mass) * remainder.next_term(remainder.in_pairs(sizes))[:, None]
    return Histogram(mass, [*remainder.check_density(request, mass, sizes)], error)


def read_out(request: Request, series: Edgeworth, exact: Edgeworth | None = None) -> Law:
    """The law of the quantities. A row whose mean is NaN has diverged.

    Bins take the series as it is given. Observables take it about its true mean and covariance, so
    that polynomials agree with the cumulants; or they take the ``exact`` cumulants, if given.
    """
    law, size = exact or series.recentred(), series.size
    alive = ~np.isnan(law.mean.sum(axis=1))
    means, variances = np.full((2, len(alive), request.quantities.size), np.nan)
    covariance = np.where(alive[:, None, None], law.covariance, np.nan)
    means[:, :size], variances[:, :size] = law.mean, covariance.diagonal(0, 1, 2)
    found: list[Diagnostic] = []
    errors = np.zeros((2, *means.shape))
    with np.errstate(all="ignore"):
        for observable in observables(request) if alive.any() else ():
            here = observable.here
            moments, own = _observe(observable, law.rows(alive))
            means[alive, here], variances[alive, here] = moments[:2]
            errors[:, alive, here] = moments[2:]
            found += own
        rounding = np.maximum(1e-14 * means**2, 1e-12 * np.fmax.reduce(abs(variances)))
    variances[(variances < 0) & (variances >= -rounding)] = 0.0
    answer = Law(
        mean=means,
        variance=variances,
        diverged=np.where(alive, 0.0, 1.0),
        covariance=covariance if request.covariance else None,
        histogram=functools.partial(_histogram, series, alive),
    )
    answer = answer.uncertain_by(Uncertainty(errors[0], errors[1]))
    return answer.noting(*found, *remainder.check_variances(request, variances))
