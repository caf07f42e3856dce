"""The law along the mean path: a Gaussian at order 0, and the moment closure above it."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from masterflow._averaging import state_degree
from masterflow._dynamics.history import has_history
from masterflow._dynamics.linearisation import Linearisation, start_moments
from masterflow._dynamics.validity import check_corner
from masterflow._expansion import remainder, shape
from masterflow._expansion.coloured import recursion_for
from masterflow._expansion.dropped import with_dropped
from masterflow._expansion.mean_path import mean_path
from masterflow._expansion.next_term import MARGIN, Correction, Probes, observed
from masterflow._expansion.readout import read_out
from masterflow._expansion.recursions import ClosureRecursion, CovarianceRecursion, MomentRecursion
from masterflow._expansion.truncation import Truncation
from masterflow._expression.taylor import nudged
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.doubling import propagated_moments
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._problem import Diagnostic, Law, Problem, Request, Uncertainty


def transient(problem: Problem, request: Request, truncation: Truncation) -> Law:
    """The law at each requested step."""
    steps = request.steps
    assert steps is not None
    mean, covariance = start_moments(problem)
    model, last = Linearisation(problem, mean), int(steps[-1])
    probes = Probes(model.field, with_history=has_history(problem))
    checked = probes.checkpoints(steps)
    known = np.union1d(steps, checked)
    degree = truncation.closure_degree(problem, request)
    closure = ClosureRecursion(model, mean, degree, truncation) if degree else None

    def gaussian(covariance: Floats) -> MomentRecursion:
        if probes.history:
            return recursion_for(model, mean, covariance, checked)
        return CovarianceRecursion(model, covariance)

    recursion = closure or gaussian(covariance)
    centres, carried = _carry(recursion, model, mean, known)
    if any([model.refine(centres), recursion.refine(centres)]):
        centres, carried = _carry(recursion, model, mean, known)
    with np.errstate(all="ignore"):
        law, sizes = recursion.laws(centres, carried)
    rows = np.searchsorted(known, steps)
    is_finite = np.isfinite(law.mean).all(axis=1) & np.isfinite(law.covariance).all(axis=(1, 2))
    found = [*model.check_averages()]
    of_start: Floats | float = 0.0
    if degree:
        found += recursion.average.check("the powers of Q over the data")
    if not is_finite.all():
        message = (
            f"The mean path or its covariance is inf or NaN by step {known[is_finite.argmin()]}. "
            "From there on `diverged` is 1 and the moments are NaN."
        )
        found.append(Diagnostic("diverged", message))
        law.mean[~is_finite] = np.nan
    if is_finite.all() and last and not recursion.is_exact:
        found += _check_end(model, last, law.rows(slice(-1, None)), not degree)
    if is_finite.all() and shape.needs_density(request, truncation):
        found += shape.check_memory(model, law.mean[-1], last)
        if (excess := shape.start_excess(problem, mean, covariance)).any():
            from_a_point = gaussian(0 * covariance)
            own = from_a_point.laws(*_carry(from_a_point, model, mean, steps))[0].covariance
            of_start = shape.start_shape(excess, own, law.covariance[rows])
            found += shape.check_start(request, of_start)
    error = max(model.error, recursion.average.error)
    answer = read_out(request, law.rows(rows)).noting(*found, quadrature_error=error)
    answer = attrs.evolve(answer, sees_one_well=True)
    checked = checked[np.logical_and.accumulate(is_finite)[np.searchsorted(known, checked)]]
    if not len(checked):
        return answer
    order = remainder.EXACT if recursion.is_exact else max(degree - 2, 0)
    there = law.rows(np.searchsorted(known, checked))
    corrections = _corrections(probes, checked, there, recursion.errors(checked))
    if probes.crosses_corner(there.mean[-1], there.covariance[-1]):
        order = 0
    shape_order = min(order, truncation.cumulants - 2)
    errors = _errors(request, truncation, (order, shape_order), checked, corrections)
    answer = answer.uncertain_by(
        remainder.along_steps(answer, steps, checked, *errors),
        Uncertainty.relative(answer, error + 2 * remainder.next_term(sizes[rows])[:, None]),
    )
    return with_dropped(answer, request, checked, corrections, shape_order, of_start)


@np.errstate(all="ignore")
def _corrections(
    probes: Probes, steps: Integers, law: Edgeworth, estimated: tuple[Floats, Floats] | None
) -> list[Correction]:
    """At these steps."""
    problem = probes.problem
    gains = problem.gains(np.minimum(steps, max(steps[-1] - 1, 0)))[:, problem.layout.owners]
    defects = [*map(probes.defect, law.mean, law.covariance, gains)]
    drives = (np.array([getattr(x, k) for x in defects]) for k in ("rates", "shift", "spread"))
    corrections = map(
        Correction, law.mean, law.covariance, *propagated_moments(steps, *drives), defects
    )
    return [*(map(Correction.widened, corrections, *estimated) if estimated else corrections)]


@np.errstate(all="ignore")
def _errors(
    request: Request,
    truncation: Truncation,
    orders: tuple[int, int],
    steps: Integers,
    corrections: list[Correction],
) -> tuple[Floats, Floats]:
    """At these steps, the errors as (step, statistic, component), and the rough variances."""
    errors = np.array([remainder.series_uncertainty(request, x, *orders) for x in corrections])
    figures = np.array([observed(request, x.mean, x.covariance) for x in corrections])
    if truncation.jumps:  # updates at Poisson times lag behind, and spread along the path
        mean = np.array([x.mean for x in corrections])
        covariance = np.array([x.covariance for x in corrections])
        defects = [x.defect for x in corrections]
        rates, drifts = (np.array([getattr(x, k) for x in defects]) for k in ("rates", "drift"))
        noises = np.array([x.noise + x.spread for x in defects])
        change = rates @ covariance + covariance @ rates.mT + noises
        drives = drifts[:, None] * drifts[..., None] + (rates @ change + change @ rates.mT) / 2
        lags, extra = propagated_moments(steps, rates, np.matvec(rates, drifts) / 2, drives)
        true = zip(mean - lags, covariance - extra, strict=True)
        errors += MARGIN * abs(figures - [observed(request, *x) for x in true])
    return errors, figures[:, 1]


def _carry(
    recursion: MomentRecursion, model: Linearisation, start: Floats, steps: Integers
) -> tuple[Floats, Floats]:
    """At the steps: the mean path, and what is carried along it."""
    state = recursion.start
    centres, carried = (np.full((len(steps), *x.shape), np.nan) for x in (start, state))
    centres[steps == 0], carried[steps == 0] = start, state
    # A path may start on a kink, where it has no width yet. Later ones are left to the checks.
    off_kinks: Any = nudged if state_degree(model.problem.summand) == np.inf else np.asarray
    for first, gains, path in mean_path(model, start, int(steps[-1]), recursion.chunk):
        with np.errstate(all="ignore"):
            states = recursion.advance(state, first, gains, off_kinks(path[:-1]))
        here = slice(*np.searchsorted(steps, [first + 1, first + len(path)]))
        centres[here], carried[here] = path[steps[here] - first], states[steps[here] - first - 1]
        state = states[-1]
    return centres, carried


def _check_end(
    model: Linearisation, last: int, law: Edgeworth, is_gaussian: bool
) -> Iterator[Diagnostic]:
    """The causes of a large error that can be named."""
    if law.covariance[0].any():
        yield from check_corner(model.field, law.mean[0])
    if is_gaussian:
        gains = model.problem.gains_at(last - 1)
        yield from model.check_mean_square(law.mean[0], gains, f"of step {last}")
