"""The law along the mean path: a Gaussian at order 0, and the moment closure above it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from masterflow._averaging import state_degree
from masterflow._dynamics.linearisation import Linearisation, poor_linearisation, start_moments
from masterflow._dynamics.validity import check_corner, check_fast_part
from masterflow._expansion import remainder, shape
from masterflow._expansion.mean_path import mean_path
from masterflow._expansion.readout import read_out
from masterflow._expansion.recursions import ClosureRecursion, CovarianceRecursion, MomentRecursion
from masterflow._expansion.truncation import Truncation
from masterflow._expression.taylor import nudged
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._problem import Diagnostic, Law, Problem, Request


def transient(problem: Problem, request: Request, truncation: Truncation) -> Law:
    """The law at each requested step."""
    steps = request.steps
    assert steps is not None
    mean, covariance = start_moments(problem)
    model, last = Linearisation(problem, mean), int(steps[-1])
    spaced = np.concatenate([np.geomspace(1, last or 1, 8), np.linspace(0, last, 6)])
    checked = np.unique(np.minimum(spaced.round().astype(int), last))[1:]
    known = np.union1d(steps, checked)
    degree = truncation.closure_degree(problem, request)
    closure = ClosureRecursion(model, mean, degree, truncation) if degree else None
    recursion = closure or CovarianceRecursion(model, covariance)
    centres, carried, elapsed = _carry(recursion, model, mean, known)
    if any([model.refine(centres), recursion.refine(centres)]):
        centres, carried, elapsed = _carry(recursion, model, mean, known)
    with np.errstate(all="ignore"):
        law, sizes = recursion.laws(centres, carried)
    rows = np.searchsorted(known, steps)
    is_finite = np.isfinite(law.mean).all(axis=1) & np.isfinite(law.covariance).all(axis=(1, 2))
    found = [*model.check_averages(), *shape.check_tails(model, request, mean)]
    if degree:
        found += recursion.average.check("the powers of Q over the data")
    if not is_finite.all():
        message = (
            f"The mean path or its covariance is inf or NaN by step {known[is_finite.argmin()]}. "
            "From there on `diverged` is 1 and the moments are NaN."
        )
        found.append(Diagnostic("diverged", message))
        law.mean[~is_finite] = np.nan
    # The other checks read the law at the last step.
    if is_finite.all() and last and not recursion.is_exact:
        at = np.searchsorted(known, checked)
        found += remainder.check_terms(request, sizes[rows], "the moments")
        found += shape.check_basins(model, last, law.rows(slice(-1, None)))
        found += _check_linearisation(model, checked, law.rows(at), elapsed[at], not degree)
    if is_finite.all() and shape.needs_density(request, truncation):
        found += shape.check_memory(model, law.mean[-1], last)
        if (excess := shape.start_excess(problem, mean, covariance)).any():
            _, own, _ = _carry(CovarianceRecursion(model, 0 * covariance), model, mean, steps)
            found += shape.check_start(request, excess, own, law.covariance[rows])
    error = max(model.error, recursion.average.error)
    return read_out(request, law.rows(rows)).noting(*found, quadrature_error=error)


def _carry(
    recursion: MomentRecursion, model: Linearisation, start: Floats, steps: Integers
) -> tuple[Floats, Floats, Floats]:
    """At the steps: the mean path, what is carried along it, and each component's summed gain."""
    state, time = recursion.start, np.zeros(len(start))
    records = [np.full((len(steps), *x.shape), np.nan) for x in (start, state, time)]
    for record, value in zip(records, (start, state, time), strict=True):
        record[steps == 0] = value
    # A path may start on a kink, where it has no width yet. Later ones are left to the checks.
    off_kinks: Any = nudged if state_degree(model.problem.summand) == np.inf else np.asarray
    for first, gains, path in mean_path(model, start, int(steps[-1]), recursion.chunk):
        with np.errstate(all="ignore"):
            states, times = (
                recursion.advance(state, gains, off_kinks(path[:-1])),
                time + gains.cumsum(axis=0),
            )
        here = slice(*np.searchsorted(steps, [first + 1, first + len(path)]))
        for record, values in zip(records, (path[1:], states, times), strict=True):
            record[here] = values[steps[here] - first - 1]
        state, time = states[-1], times[-1]
    return records[0], records[1], records[2]


def _check_linearisation(
    model: Linearisation, steps: Integers, law: Edgeworth, elapsed: Floats, is_gaussian: bool
) -> Iterator[Diagnostic]:
    gains = model.problem.gains(steps - 1)[:, model.problem.layout.owners]
    for step, *state in zip(steps, law.mean, law.covariance, gains, elapsed, strict=True):
        if model.misfit(*state) > 1:
            yield poor_linearisation(f"at step {step}")
            break
    if law.covariance[-1].any():
        yield from check_corner(model.field, law.mean[-1])
    noise = model.second if is_gaussian else None  # a closure carries the growth of the noise
    yield from check_fast_part(model.field, law.mean[-1], averages_chain=False, noise=noise)
    if is_gaussian:
        yield from model.check_mean_square(law.mean[-1], gains[-1], f"of step {steps[-1]}")
