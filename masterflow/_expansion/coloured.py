"""The Gaussian along the mean path for data with a `History`, and what their sampling costs it."""

import numpy as np
import scipy

from masterflow._dynamics.history import History, Noise
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import discrete_covariance
from masterflow._expansion.mean_path import mean_path
from masterflow._expansion.next_term import piled_up
from masterflow._model.sources import is_stationary
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.paths import checkpoints
from masterflow._problem import Problem

FOR_ANSWERS, ALONG_A_PATH = 2**23, 2**19  # numbers that a `History` may evaluate at one state
_KNOTS, _FIRST_STEPS = 30, 5
_SETTLED = 64  # the step at which the memory of the data is read
_FAINT = 1e-30  # stands in for a gain of 0, and for the share of no noise


def sampling_errors(
    problem: Problem, steps: Integers, rates: Floats, noises: list[Noise], *more: Floats
) -> tuple[Floats, Floats]:
    """Of the means and the variances at these steps, from the errors of each one's noise.

    ``more`` are further errors of those noises, each as (step, component, component).
    """
    errors = np.array([x.errors for x in noises])
    kicks = np.zeros(rates.shape)
    if not all(map(is_stationary, problem.increment_graph.needed.values())):
        # Until data forget their own start, they push as hard as over one memory time.
        late = noises[min(int(np.searchsorted(steps, _SETTLED)), len(steps) - 1)]
        ratios = late.covariance.diagonal() / np.where(late.instant > 0, late.instant, np.inf)
        kicks[0] = late.covariance * max(ratios.max(), 1) / max(np.diff(steps[:2]).sum(), 1)
    errors = np.concatenate([errors, np.stack([*more, kicks], axis=1)], axis=1)
    means, covariances = piled_up(
        steps, rates, np.array([x.drift_errors.T for x in noises]), errors
    )
    variances = covariances.diagonal(0, 2, 3)
    return np.sqrt((means**2).sum(axis=2) + abs(variances[:, -1])), np.hypot.reduce(
        variances, axis=1
    )


def stationary_errors(rates: Floats, noise: Noise) -> tuple[Floats, Floats]:
    """Of the stationary means and variances."""
    variances = [discrete_covariance(rates, x).diagonal() for x in noise.errors]
    means = np.linalg.solve(rates, noise.drift_errors.T)
    return np.hypot.reduce(means, axis=1), np.hypot.reduce(variances)


class NoiseAlongPath:
    """The covariance that each step adds, interpolated between some steps of the mean path."""

    def __init__(self, model: Linearisation, start: Floats, checked: Integers) -> None:
        problem, last = model.problem, int(checked[-1])
        first = np.arange(min(_FIRST_STEPS, last) + 1)
        knots = np.union1d(np.union1d(checked, checkpoints(checked[-1:], _KNOTS)), first)
        states = np.full((len(knots), len(start)), np.nan)
        states[0] = start
        for begin, _, path in mean_path(model, start, last, 2**15):
            here = (knots >= begin) & (knots < begin + len(path))
            states[here] = path[knots[here] - begin]
        history = History(problem.recorded_graph, ALONG_A_PATH)
        gains = problem.gains(np.minimum(knots, max(last - 1, 0)))[:, problem.layout.owners]
        gains = np.maximum(gains, _FAINT)
        rates, self._noises = [], []
        for n, state, gain in zip(knots.tolist(), states, gains, strict=True):
            if not np.isfinite(own := gain[:, None] * model.field.slope_beside(state)).all():
                break
            if not np.isfinite((noise := history.noise(state, gain, own, n)).covariance).all():
                break
            rates.append(own)
            self._noises.append(noise)
        self.problem, self.knots, self._rates = problem, knots[: len(rates)], np.array(rates)
        self._gains = gains[: len(rates)]

    def _interpolated(self, steps: Integers, known: Integers | slice = slice(None)) -> Floats:
        """Per squared gain. The noise may fall by decades, so its size goes by the logarithm."""
        gains, knots = self._gains[known], self.knots[known]
        instant = np.array([x.instant for x in self._noises])[known] / gains**2
        widths = np.sqrt(np.maximum(instant, _FAINT * instant.max(axis=0) + 1e-150))
        units = (widths * gains)[:, :, None] * (widths * gains)[:, None]
        shapes = np.array([x.covariance for x in self._noises])[known] / units

        def through(values: Floats) -> Floats:
            if len(knots) == 1:
                return values[np.zeros(len(steps), int)]
            curve = scipy.interpolate.PchipInterpolator(np.log1p(knots), values, extrapolate=False)
            return np.asarray(curve(np.log1p(steps)))

        widths = np.exp(through(np.log(widths)))
        return np.asarray(widths[:, :, None] * through(shapes) * widths[:, None])

    def __call__(self, steps: Integers) -> Floats:
        """Per squared gain, as (step, component, component); NaN once the path has blown up."""
        size = self.problem.size
        return (
            self._interpolated(steps) if self._noises else np.full((len(steps), size, size), np.nan)
        )

    def errors(self, steps: Integers) -> tuple[Floats, Floats]:
        """Of the means and the variances, at steps that are among the knots."""
        count = len(self.knots)
        half = np.union1d(np.arange(0, count, 2), [*range(min(_FIRST_STEPS, count)), count - 1])
        gap = self._interpolated(self.knots, half) - self._interpolated(self.knots)
        gap *= self._gains[:, :, None] * self._gains[:, None] / 2
        found = sampling_errors(self.problem, self.knots, self._rates, self._noises, gap)
        rows = np.minimum(np.searchsorted(self.knots, steps), count - 1)
        return found[0][rows], found[1][rows]
