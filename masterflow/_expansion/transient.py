"""The law along the mean path: a Gaussian at order 0, and the moment closure above it."""

import numpy as np

from masterflow._errors import warn
from masterflow._expansion import doubts, shape
from masterflow._expansion.carriers import Carrier, GaussianCarrier, MomentCarrier
from masterflow._expansion.linearisation import Linearisation, start_moments, warn_of_misfit
from masterflow._expansion.mean_path import mean_path
from masterflow._expansion.readout import read_out
from masterflow._expansion.truncation import Truncation
from masterflow._expansion.validity import fast_part_doubt
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.edgeworth import Edgeworth
from masterflow._problem.law import Law
from masterflow._problem.problem import Problem
from masterflow._problem.request import Request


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
    carrier: Carrier = (
        MomentCarrier(model, mean, degree, truncation)
        if degree
        else GaussianCarrier(model, covariance)
    )
    centres, carried, elapsed = _carry(carrier, model, mean, known)
    if any([model.refine(centres), carrier.refine(centres)]):
        centres, carried, elapsed = _carry(carrier, model, mean, known)
    with np.errstate(all="ignore"):
        law, sizes = carrier.laws(centres, carried)
    rows = np.searchsorted(known, steps)
    is_finite = np.isfinite(law.mean).all(axis=1) & np.isfinite(law.covariance).all(axis=(1, 2))
    if not is_finite.all():
        warn(
            f"The mean path or its covariance is inf or NaN by step {known[is_finite.argmin()]}. "
            "From there on `diverged` is 1 and the moments are NaN."
        )
        law.mean[~is_finite] = np.nan
    else:
        if last and not (
            carrier.is_exact
            or doubts.check_terms(request, sizes[rows], "the moments")
            or shape.check_basins(model, last, law.rows(slice(-1, None)))
        ):
            at = np.searchsorted(known, checked)
            _check_linearisation(model, checked, law.rows(at), elapsed[at], is_gaussian=not degree)
        shape.check_tails(model, request, mean)
        if shape.needs_density(request, truncation):
            shape.check_memory(model, law.mean[-1], last)
            if (excess := shape.start_excess(problem, mean, covariance)).any():
                _, own, _ = _carry(GaussianCarrier(model, 0 * covariance), model, mean, steps)
                shape.check_start(request, excess, own, law.covariance[rows])
    error = max(model.report(), carrier.report())
    return read_out(request, law.rows(rows)).noting(quadrature_error=error)


def _carry(
    carrier: Carrier, model: Linearisation, start: Floats, steps: Integers
) -> tuple[Floats, Floats, Floats]:
    """At the steps: the mean path, what is carried along it, and each component's summed gain."""
    state, time = carrier.start, np.zeros(len(start))
    records = [np.full((len(steps), *x.shape), np.nan) for x in (start, state, time)]
    for record, value in zip(records, (start, state, time), strict=True):
        record[steps == 0] = value
    for first, gains, path in mean_path(model, start, int(steps[-1]), carrier.chunk):
        with np.errstate(all="ignore"):
            states, times = carrier.advance(state, gains, path[:-1]), time + gains.cumsum(axis=0)
        here = slice(*np.searchsorted(steps, [first + 1, first + len(path)]))
        for record, values in zip(records, (path[1:], states, times), strict=True):
            record[here] = values[steps[here] - first - 1]
        state, time = states[-1], times[-1]
    return records[0], records[1], records[2]


def _check_linearisation(
    model: Linearisation, steps: Integers, law: Edgeworth, elapsed: Floats, *, is_gaussian: bool
) -> None:
    gains = model.problem.gains(steps - 1)[:, model.problem.layout.owners]
    for step, *state in zip(steps, law.mean, law.covariance, gains, elapsed, strict=True):
        if model.misfit(*state) > 1:
            warn_of_misfit(f"at step {step}")
            return
    noise = model.second if is_gaussian else None  # a closure carries the growth of the noise
    if doubt := fast_part_doubt(model.field, law.mean[-1], averages_chain=False, noise=noise):
        warn(f"{doubt} Check with MonteCarlo.")
    elif is_gaussian:
        model.check_mean_square(law.mean[-1], gains[-1], f"of step {steps[-1]}")
