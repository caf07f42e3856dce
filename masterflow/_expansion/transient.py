"""The law along the mean path: a Gaussian at order 0, and the moment closure above it."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from masterflow._dynamics.history import has_history
from masterflow._dynamics.linearisation import Linearisation, start_moments
from masterflow._dynamics.validity import check_corner
from masterflow._expansion import remainder, shape
from masterflow._expansion.coloured import gaussian_recursion
from masterflow._expansion.mean_path import gains_along
from masterflow._expansion.next_term import MARGIN, Correction, accumulated, observed
from masterflow._expansion.observables import degree_needed
from masterflow._expansion.probes import Probes
from masterflow._expansion.quantiles import with_quantiles
from masterflow._expansion.readout import read_out
from masterflow._expansion.recursions import ClosureRecursion, MomentRecursion
from masterflow._expansion.truncation import Truncation
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.cubature.gaussian import square_root
from masterflow._numerics.doubling import propagated_moments
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._problem import Diagnostic, Law, Problem, Request, Uncertainty


def transient(problem: Problem, request: Request, truncation: Truncation) -> Law:
    """The law at each requested step."""
    steps = request.steps
    assert steps is not None
    mean, covariance = start_moments(problem)
    model = Linearisation(problem, mean)
    probes = Probes(model.field, with_history=has_history(problem))
    checked = probes.checkpoints(steps)
    known = np.union1d(steps, checked)
    rows = np.searchsorted(known, steps)

    gaussian = functools.partial(gaussian_recursion, model, mean, checked)
    degree = truncation.closure_degree(problem, request)
    recursion = (
        ClosureRecursion(model, mean, degree, truncation) if degree else gaussian(covariance)
    )
    laws, sizes = recursion.solve(mean, known, may_refine=True)
    is_finite = np.isfinite(laws.mean).all(axis=1) & np.isfinite(laws.covariance).all(axis=(1, 2))
    laws.mean[~is_finite] = np.nan
    caveats = [*_check_path(recursion, laws, known, is_finite)]

    of_start = None
    if is_finite.all() and degree_needed(request) > truncation.cumulants:
        caveats += shape.check_memory(model, laws.mean[-1], request.last_step)
        start_shape = shape.start_shape(problem, mean, covariance)
        if start_shape.any():
            from_a_point, _ = gaussian(0 * covariance).solve(mean, steps)
            of_start = shape.remaining(start_shape, from_a_point.covariance, laws.covariance[rows])
            caveats += shape.check_start(steps, of_start)

    error = max(model.error, recursion.average.error)
    law = read_out(request, laws.rows(rows)).noting(*caveats, quadrature_error=error)
    law = attrs.evolve(law, sees_one_well=True)
    checked = np.intersect1d(checked, known[np.logical_and.accumulate(is_finite)])
    if not len(checked):
        return with_quantiles(law, request, laws.rows(rows))
    corrections = _corrections(probes, recursion, checked, laws.rows(np.isin(known, checked)))
    order = remainder.EXACT if recursion.is_exact else max(degree - 2, 0)
    if probes.crosses_corner(corrections[-1]):
        order = 0
    shape_order = min(order, truncation.cumulants - 2)
    of_clock = _poisson_errors(request, checked, corrections) if truncation.jumps else 0.0
    unsettled = 2 * remainder.next_term(sizes[rows])[:, None]
    law = law.uncertain_by(Uncertainty.relative(law, error + unsettled))
    law = remainder.with_remainder(
        law, request, checked, corrections, order, shape_order, of_clock, of_start
    )
    return with_quantiles(law, request, laws.rows(rows))


def _check_path(
    recursion: MomentRecursion, laws: Edgeworth, steps: Integers, is_finite: Any
) -> Iterator[Diagnostic]:
    """The causes of a large error that can be named."""
    model = recursion.model
    last = int(steps[-1])
    is_closure = isinstance(recursion, ClosureRecursion)
    yield from model.check_averages()
    if is_closure:
        yield from recursion.average.check("the powers of Q over the data")
    if not is_finite.all():
        yield Diagnostic(
            "diverged",
            f"The mean path or its covariance is inf or NaN by step {steps[is_finite.argmin()]}. "
            "From there on `diverged` is 1 and the moments are NaN.",
        )
    elif last and not recursion.is_exact:
        if laws.covariance[-1].any():
            yield from check_corner(model.field, laws.mean[-1])
        if not is_closure:
            gains = model.problem.gains_at(last - 1)
            yield from model.check_mean_square(laws.mean[-1], gains, f"of step {last}")


@np.errstate(all="ignore")
def _corrections(
    probes: Probes, recursion: MomentRecursion, steps: Integers, laws: Edgeworth
) -> list[Correction]:
    """At these steps, with the recursion's own errors."""
    defects = map(probes.defect, laws.mean, laws.covariance, gains_along(probes.problem, steps))
    corrections = accumulated(steps, list(defects))
    errors = recursion.errors(steps)
    return corrections if errors is None else list(map(Correction.widened, corrections, *errors))


@np.errstate(all="ignore")
def _poisson_errors(request: Request, steps: Integers, gaussians: list[Correction]) -> Floats:
    """What updates at Poisson times change, as (step, statistic, component).

    A unit of that time maps a moment by ``exp(L)``, and a step by ``1 + L``: the defect is L^2 / 2.
    With the drift f and ``A = gain * J``, the members lag by ``A f / 2`` and spread by ``f f'``.
    """
    fields = ((x.covariance, x.rates, x.drift, x.noise) for x in gaussians)
    covariances, rates, drifts, noises = map(np.array, zip(*fields, strict=True))
    change = rates @ covariances + covariances @ rates.mT + noises
    spreads = drifts[:, None] * drifts[..., None] + (rates @ change + change @ rates.mT) / 2
    lags, extras = propagated_moments(steps, rates, np.matvec(rates, drifts) / 2, spreads)
    errors = [
        observed(request, x.mean - lag, square_root(covariance)) - observed(request, x.mean, x.root)
        for x, lag, covariance in zip(gaussians, lags, covariances - extras, strict=True)
    ]
    return MARGIN * np.abs(errors)
