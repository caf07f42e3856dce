"""The slow drift along a valley of minima, on the time scale ``1 / gain**2``.

The mean path comes to rest on the valley, and noise then moves it on. The centre of the law
follows the drift of `SlowManifold`, with a Gaussian about it: stiff across the valley, and carried
by the drift's own Jacobian along it. That holds while the law is narrow beside the valley's bends.
"""

import contextlib
import functools
from typing import NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._errors import ConvergenceError
from masterflow._expansion.descent import MOST_SOLVER_STEPS, Landed, Valley, after_descent
from masterflow._expansion.next_term import MARGIN, Correction, observed, response
from masterflow._expansion.probes import Probes
from masterflow._expansion.quantiles import with_quantiles
from masterflow._expansion.readout import read_out
from masterflow._expansion.remainder import with_remainder
from masterflow._expansion.transient import transient
from masterflow._expansion.truncation import Truncation
from masterflow._grids.point_masses import joined
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.cubature.gaussian import square_root
from masterflow._numerics.doubling import propagated_moments
from masterflow._numerics.paths import between
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._problem import Diagnostic, Law, Problem, Request, Uncertainty
from masterflow._reductions.slow_manifold import Slow, SlowManifold

# These were found by trial. Lengths are shares of the size of the state.
_TOLERANCE = 1e-7  # of each of the solver's steps along the path
_KNOTS = 24  # of the covariance, at least
_INTERPOLATED = 1e-3  # its relative error from so few
_PROBE = 3e-3  # along the valley, for the Jacobian of the drift
_WIDE = 0.25  # the variance along the valley, over the square of the length on which it changes


def _path(manifold: SlowManifold, start: Floats, last: int) -> scipy.integrate.OdeSolution:
    """The centre at each step, as far as the valley can be followed."""

    def drift(_: float, point: Floats) -> Floats:
        frame = manifold.frame(point)
        return manifold.at(manifold.landed(point[None], frame), frame)[0].drift

    atol = _TOLERANCE * manifold.length / 10
    solver = scipy.integrate.LSODA(
        drift, 0, start, last, max_step=last / _KNOTS, rtol=_TOLERANCE, atol=atol
    )
    times = [0.0]
    pieces = []
    with contextlib.suppress(ConvergenceError):
        while solver.status == "running" and len(times) < MOST_SOLVER_STEPS and not solver.step():
            times.append(solver.t)
            pieces.append(solver.dense_output())
    return scipy.integrate.OdeSolution(times, pieces)


class _Knot(NamedTuple):
    """What the covariance and the errors need at one point of the path."""

    slow: Slow
    shift: Floats  # of the mean
    rates: Floats  # the Jacobian of the drift
    noise: Floats  # along the valley
    noise_error: Floats
    error: float  # the share by which the next order may change S and the drift
    pushes: Floats  # the size of the terms in the drift, which may cancel
    beyond: Floats  # what the fourth derivative of the rule adds to it
    roughness: Floats  # for each direction, 1 over the square of the length on which it changes


def _knot(manifold: SlowManifold, point: Floats) -> _Knot:
    frame = manifold.frame(point)
    probes = _PROBE * np.vstack([0 * point, frame.along.T, -frame.along.T])
    slow, *near = manifold.at(manifold.landed(point + probes, frame), frame)
    up, down = np.split(np.array([x.drift for x in near]), 2)
    rates = (up - down).T / (2 * _PROBE) @ frame.dual_along
    along, squared, in_all, shift = manifold.next_order(slow, frame)

    changes = []
    units = np.outer(manifold.length, manifold.length)
    for name, unit in ("projector", units / manifold.length**2), ("noise", units), ("stiff", units):
        values = np.array([getattr(x, name) / unit for x in (slow, *near)])
        up, down = np.split((values[1:] - values[0]) / (abs(values[0]).max() + 1e-300), 2)
        changes.append((abs(up + down) + (up - down) ** 2 / 4).max(axis=(1, 2)) / _PROBE**2)
    terms = manifold.bends(slow.point, slow.stiff + slow.cross + slow.cross.T, reach=2)
    return _Knot(
        slow=slow,
        shift=shift + slow.offset(slow.push),
        rates=rates,
        noise=slow.diffusion + along + squared,
        noise_error=3 * squared,
        error=manifold.stiff_error(slow, in_all),
        pushes=abs(terms).sum(axis=0),
        beyond=abs(terms.sum(axis=0) - slow.push),
        roughness=frame.dual_along.T * np.max(changes, axis=0) @ frame.dual_along,
    )


class _Drift:
    """The Gaussians at the knots of the path, with their errors."""

    def __init__(self, manifold: SlowManifold, landed: Landed, steps: Integers) -> None:
        self.manifold = manifold
        self.path = path = _path(manifold, landed.mean, int(steps[-1]))
        times = np.unique(np.round(path.ts).astype(np.int64))
        if len(steps) <= _KNOTS:
            times = np.union1d(times, steps[steps <= times[-1]])
        knots = [_knot(manifold, landed.mean)]
        with contextlib.suppress(ConvergenceError):
            knots.extend(_knot(manifold, path(x)) for x in times[1:])
        self.times = times = times[: len(knots)]
        self.slows, self.shifts, *fields = zip(*knots, strict=True)
        rates, noises, noise_errors, errors, pushes, beyond, roughness = map(np.array, fields)
        projectors = np.array([x.projector for x in self.slows])

        def carried(first: Floats, noises: Floats) -> Floats:
            found = propagated_moments(times, rates, 0 * pushes, noises, first)[1]
            return np.asarray(projectors @ found @ projectors.mT)

        self.along = carried(landed.covariance, noises)
        self.width = np.maximum.accumulate(abs((roughness * self.along).sum(axis=(1, 2))))
        self.share = MARGIN * (np.maximum.accumulate(errors) + self.width)
        # Each component's error of the drift is a steady push, whose sign is not known.
        doubts = projectors * (self.share[:, None] * pushes + beyond)[:, None]
        shifts = propagated_moments(times, rates, doubts, 0 * noises)[0]
        self.mean_error = 2 * (shifts @ shifts.mT + carried(landed.mean_error, 0 * noises))
        self.covariance_error = carried(landed.covariance_error, noise_errors)
        self._probes = Probes(manifold.model.field, with_history=False)

    def gaussian(self, k: int, request: Request) -> tuple[Correction, Floats]:
        """That of a knot, with the errors of its figures as (statistic, component)."""
        manifold = self.manifold
        slow = self.slows[k]
        share = self.share[k]
        covariance = slow.stiff + self.along[k] + slow.cross + slow.cross.T
        # A spread along a bend puts the mean off the valley, and is no Gaussian.
        bends = slow.offset(manifold.bends(slow.point, self.along[k]).T)
        mean = slow.point + self.shifts[k] + bends.sum(axis=1)
        wider = covariance * (1 + 2 * share + _INTERPOLATED) + self.covariance_error[k]
        wider += 4 * manifold.dimension * bends @ bends.T + share * np.diag(covariance.diagonal())
        offsets = abs(np.linalg.solve(slow.rates, slow.push)) + abs(bends).sum(axis=1)
        moves = np.sqrt(share) * offsets + share * np.sqrt(abs(covariance.diagonal()))
        moves += 10 * _TOLERANCE * manifold.length
        doubt = square_root(self.mean_error[k] + np.diag(moves**2))

        figures = functools.partial(observed, request)
        errors = response(figures, mean, square_root(covariance), doubt.T, square_root(wider))
        errors[0] += np.sqrt(figures(mean, doubt)[1])
        defect = self._probes.defect(mean, covariance, manifold.gains)
        skewness = np.fmin(defect.skewness, np.sqrt(share)) + 3 * np.sqrt(self.width[k])
        shape = attrs.evolve(defect, skewness=skewness, kurtosis=6 * share, curvature=0.0)
        return attrs.evolve(shape, shift=0 * mean, spread=0 * covariance), errors


def _late_law(request: Request, manifold: SlowManifold, landed: Landed) -> Law:
    """At steps after the descent."""
    steps = np.asarray(request.steps)
    drift = _Drift(manifold, landed, steps)
    times = drift.times
    if len(times) == 1:
        raise ConvergenceError("The valley cannot be followed.")
    gaussians, errors = zip(*(drift.gaussian(k, request) for k in range(len(times))), strict=True)
    reached = np.minimum(steps, times[-1])
    offsets = np.array([x.mean for x in gaussians]) - drift.path(times).T
    covariances = np.array([x.covariance for x in gaussians])
    series = Edgeworth(
        drift.path(reached).T + scipy.interpolate.CubicSpline(times, offsets)(reached),
        scipy.interpolate.CubicSpline(times, covariances)(reached),
    )
    law = read_out(request, series).noting(quadrature_error=manifold.model.error)
    law = law.uncertain_by(Uncertainty.relative(law, manifold.model.error))
    shape = np.tile(landed.shape, (len(steps), 1)) if landed.shape.any() else None
    law = with_remainder(law, request, times, [*gaussians], 0, 0, np.array(errors), shape)
    law = with_quantiles(law, request, series)
    return _marked(law, steps, steps > times[-1], ~(between(steps, times, drift.width) <= _WIDE))


def _marked(law: Law, steps: Integers, is_lost: Array, is_wide: Array) -> Law:
    """With no bound on the errors where the theory has ended."""
    if not (is_lost | is_wide).any():
        return law
    first = (is_lost | is_wide).argmax()
    cause = (
        "noise has spread the members along the valley, about as far as it bends"
        if is_wide[first]
        else "the valley can no longer be followed: it has a corner, or its walls are not stiff"
    )
    message = f"By step {steps[first]:,}, {cause}. From there on the uncertainties are inf."
    ends = np.where(np.arange(len(steps)) < first, 0, np.inf)
    wide = {name: (ends + np.zeros(np.shape(x)).T).T for name, x in law.figures.items()}
    return law.at_least(**wide).noting(Diagnostic("valley", message))


@np.errstate(all="ignore")
def valley_law(problem: Problem, request: Request, valley: Valley) -> Law | None:
    """By the series during the descent, and then by the drift. None if that cannot begin."""
    steps = np.asarray(request.steps)
    is_early = steps <= valley.settled
    landed = after_descent(problem, valley)
    if not landed:
        return None
    try:
        law = _late_law(attrs.evolve(request, steps=steps[~is_early]), valley.manifold, landed)
    except ConvergenceError:
        return None
    if is_early.any():
        early = attrs.evolve(request, steps=steps[is_early])
        first = transient(problem, early, Truncation.of(0, early))
        # A path that the series loses on the way down does not reach the valley.
        if first.diverged.any():
            return None
        law = joined([first, law])
    law = law.noting(*valley.manifold.model.check_averages(), valley=valley.manifold.dimension)
    return attrs.evolve(law, sees_one_well=True)
