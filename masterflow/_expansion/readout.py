"""Observables and bins under a law of the state that is given by its cumulants."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from masterflow._averaging import average
from masterflow._errors import UnsupportedError
from masterflow._expansion.observables import StateFunction, observables
from masterflow._expansion.remainder import in_pairs, next_term
from masterflow._expression.graph import Node, Program, new_inputs
from masterflow._expression.numpy_reader import evaluate
from masterflow._numerics.arrays import Array, Floats, pieces
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.edgeworth import Edgeworth, hermite_sum
from masterflow._problem import TOLERATED, Diagnostic, Histogram, Law, Request, Uncertainty
from masterflow._problem.law import ROUNDING
from masterflow._sources import Gaussian
from masterflow._sources.random_map import RandomMap

# These were found by trial.
MAX_HERMITE_TERMS = 20_000  # of a density
_MOST_MOMENTS = 50_000  # a polynomial that needs more is integrated as any other function
_NUMBERS_AT_ONCE = 2**22
_MARGIN = 3  # from the change between two quadratures to a bound
_BINNED_POINTS = 2**18  # where there is no formula for the cells
_SINGULAR = 1e-6  # a determinant of the correlations below which that formula fails
_NEGATIVE_MASS = 1e-2  # less than this is the usual ripple of a Hermite series

_REMEDY = "Lower the order or the gain."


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
        """For an observable of all the components of these laws."""
        z = new_inputs(law.size)
        mixed = sum(z[1:], z[0])
        outputs = observable.inline([mixed] * len(z))
        bulk = Node("exp", (mixed,)) if law.terms else 1.0  # stands for W: of no low degree
        program = Program.of(z, [x * bulk for x in outputs] + [x * x * bulk for x in outputs])
        weight = poly.total(x for term in hermite_series(law) for x in term.items())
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


def hermite_series(law: Edgeworth) -> list[poly.Polynomial]:
    """That of the density, unless it has too many terms."""
    count = poly.count(law.size, 3 * len(law.terms))
    if count > MAX_HERMITE_TERMS:
        raise UnsupportedError(
            f"At this order, the joint density of {law.size} components has {count:,} terms, past "
            f"the limit of {MAX_HERMITE_TERMS:,}.",
            "Lower the order, or bin one or two components of the state.",
        )
    return law.hermite_series(law.factor)


def _integrate(observable: StateFunction, law: Edgeworth) -> tuple[Floats, list[Diagnostic]]:
    """As `_observe`, by quadrature over the density."""
    function = _OfGaussian.under(observable.function.program, law)
    rows = np.arange(len(law.mean), dtype=float)[:, None]
    expectation = average(function, 1, rows[-1:])
    expectation.refine(rows)
    found = [*expectation.check(f"the observable {observable.name!r} over the law")]
    mean, square = np.split(expectation.mean(rows), 2, axis=1)
    errors = _MARGIN * expectation.error * np.array([np.sqrt(abs(square)), abs(square)])
    return np.array([mean, square - (mean - function.centre(rows).T) ** 2, *errors]), found


def _from_moments(observable: StateFunction, law: Edgeworth) -> tuple[Floats, Floats]:
    """The mean and variance of a polynomial, which need no density."""
    d = law.size
    degree = int(observable.degree)
    series = observable.function.series(law.mean, np.zeros((0, 1)), degree)[..., 0]
    series = series.transpose(2, 0, 1)  # Taylor's, as (row, output, term)
    moments = law.moments(2 * degree)[:, None]
    at_mean = series[..., 0]

    def expected(p: poly.Polynomial) -> Floats:
        terms = (np.vecdot(form, moments[..., poly.span(d, n)]) for n, form in p.items())
        return sum(terms, 0 * at_mean)

    deviation = {n: series[..., poly.span(d, n)] for n in range(1, degree + 1)}
    shift = expected(deviation)
    return at_mean + shift, expected(poly.multiply(deviation, deviation, d)) - shift**2


def _observe(observable: StateFunction, law: Edgeworth) -> tuple[Floats, list[Diagnostic]]:
    """The mean and the variance, then their quadrature errors, as (4, row, component)."""
    law = law.marginal(observable.reads)
    degree = observable.degree
    if degree == np.inf or poly.count(law.size, 2 * int(degree)) > _MOST_MOMENTS:
        return _integrate(observable, law)
    width = poly.count(law.size, int(degree)) ** 2 * len(observable.function.program.outputs)
    rows = pieces(len(law.mean), _NUMBERS_AT_ONCE // width)
    moments = np.concatenate([_from_moments(observable, law.rows(x)) for x in rows], axis=1)
    return np.concatenate([moments, np.zeros(moments.shape)]), []


def _shares(request: Request, law: Edgeworth) -> tuple[Floats, bool]:
    """For one law, each order's share of each cell, as (order, cell); and if points gave them."""
    binned = [axis.component for axis in request.axes]
    if max(binned) < law.size:
        reads = binned
        law = law.marginal(reads)
        variance = abs(law.covariance[0].diagonal())
        if not variance.any():
            law = attrs.evolve(law, terms=())
        is_regular = not law.terms or np.linalg.det(law.covariance[0]) > _SINGULAR * variance.prod()
        if len(binned) <= 2 and is_regular:
            # A law as narrow as rounding is a point, which may have to count as on an edge.
            pairs = zip(request.axes, np.sqrt(variance) > ROUNDING * abs(law.mean[0]), strict=True)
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
    weights = [None, *(hermite_sum(term, z) for term in hermite_series(law))]
    counts = np.array([request.histogram(values, x)[0, :-1] for x in weights])
    return counts / _BINNED_POINTS, bool(law.covariance.any())


def _histogram(series: Edgeworth, alive: Array, request: Request) -> Histogram:
    mass = np.zeros((len(alive), request.slots))
    sizes = np.zeros((len(alive), len(series.terms) + 1))  # each order's absolute mass
    is_sampled = np.zeros((len(alive), 1), bool)
    for row in np.flatnonzero(alive):
        shares, is_sampled[row] = _shares(request, series.rows(slice(row, row + 1)))
        mass[row, :-1] = shares.sum(axis=0)
        sizes[row, : len(shares)] = abs(shares).sum(axis=1)
    outside = 1 - mass.sum(axis=1)
    mass[:, -1] = np.where(abs(outside) < 1e-14, 0.0, outside)  # that much is rounding
    # The error of a count is that of Poisson's law, and 3 for an empty cell.
    sampling = np.where(is_sampled, np.sqrt(abs(mass) * _BINNED_POINTS) + 3, 0) / _BINNED_POINTS
    following = next_term(in_pairs(sizes))
    caveats = [*_check_density(request, mass, following)]
    return Histogram(mass, caveats, sampling + abs(mass) * following[:, None])


def _when(request: Request, rows: Array) -> str:
    if request.steps is None:
        return ""
    first, last = request.steps[rows][[0, -1]]
    return f" at step {first}" if first == last else f" at some steps from {first} to {last}"


def _check_density(request: Request, mass: Floats, following: Floats) -> Iterator[Diagnostic]:
    """``following`` is the share of the mass that the next term would move, in each row."""
    negative = -np.minimum(mass, 0).sum(axis=1)
    rows = negative > _NEGATIVE_MASS
    if rows.any():
        yield Diagnostic(
            "negative_mass",
            f"The density has negative mass, {negative.max():.2g}{_when(request, rows)}. {_REMEDY}",
        )
    rows = following > TOLERATED
    if rows.any():
        yield Diagnostic(
            "series_unsettled",
            f"The series for the density has not settled{_when(request, rows)}: its next term "
            f"would move about {following.max():.0%} of the mass. {_REMEDY}",
        )


@np.errstate(all="ignore")
def read_out(request: Request, series: Edgeworth, exact: Edgeworth | None = None) -> Law:
    """The law of the quantities. A row whose mean is NaN has diverged.

    Bins take the series as it is given. Observables take it about its true mean and covariance, so
    that polynomials agree with the cumulants; or they take the ``exact`` cumulants, if given.
    """
    law = exact or series.recentred()
    alive = ~np.isnan(law.mean.sum(axis=1))
    covariance = np.where(alive[:, None, None], law.covariance, np.nan)
    figures = np.zeros((4, len(alive), request.quantities.size))  # as from `_observe`
    figures[:2] = np.nan
    figures[:2, :, : law.size] = law.mean, covariance.diagonal(0, 1, 2)
    caveats = []
    if alive.any():
        for observable in observables(request):
            figures[:, alive, observable.here], found = _observe(observable, law.rows(alive))
            caveats += found
    means, variances = figures[:2]

    rounding = np.maximum(1e-14 * means**2, ROUNDING * np.fmax.reduce(abs(variances)))
    variances[(variances < 0) & (variances >= -rounding)] = 0.0
    negative: Any = variances < 0  # a truncated series need not be a law
    if negative.any():
        name = request.quantities.labels[negative.any(axis=0).argmax()]
        when = _when(request, negative.any(axis=1))
        message = f"The variance of {name} is negative{when}. {_REMEDY}"
        caveats.append(Diagnostic("negative_variance", message))
    answer = Law(
        mean=means,
        variance=variances,
        diverged=np.where(alive, 0.0, 1.0),
        covariance=covariance if request.covariance else None,
        histogram=functools.partial(_histogram, series, alive),
    )
    return answer.uncertain_by(Uncertainty(*figures[2:])).noting(*caveats)
