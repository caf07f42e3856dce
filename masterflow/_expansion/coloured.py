"""The Gaussian along the mean path for data with a `History`, and what their sampling costs it."""

import functools
from collections.abc import Callable

import numpy as np
import scipy

from masterflow._dynamics.history import History, Noise
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import discrete_covariance
from masterflow._expansion.mean_path import mean_path
from masterflow._expansion.recursions import CovarianceRecursion, MomentRecursion
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.doubling import propagated_moments
from masterflow._numerics.paths import checkpoints
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._sources.lags import FOR_EVER
from masterflow._sources.sources import Cycle, RandomGraph, is_stationary

FOR_ANSWERS, ALONG_A_PATH = 2**23, 2**19  # numbers that a `History` may evaluate at one state
_KNOTS, _FIRST_STEPS = 30, 5
_MOST_PHASES, _CALL = 3e7, 1_000  # numbers in all steps; those that one step costs anyway
_NUMBERS_AT_ONCE = 2**20
_FAINT = 1e-30  # stands in for a gain of 0, and for the share of no noise


def start_memory(graph: RandomGraph, history: History, start: Floats) -> float:
    """The steps for which the data of a graph are not yet stationary."""
    sources = graph.needed.values()
    if any(isinstance(x, Cycle) and x.start is not None for x in sources):
        return FOR_EVER
    return 0.0 if all(map(is_stationary, sources)) else history.memory(start)


def sampling_errors(
    steps: Integers, rates: Floats, noises: list[Noise], memory: float, share: float, *more: Floats
) -> tuple[Floats, Floats]:
    """Of the means and the variances at these steps, from the errors of each one's noise.

    Data that are not stationary for a ``memory`` of some steps give a push of a ``share`` of their
    noise in that time. ``more`` are further errors of the noises, as (step, component, component).
    """
    covariances = np.array([x.covariance for x in noises])
    late = covariances[min(int(np.searchsorted(steps, 2 * memory)), len(steps) - 1)]
    pushes = late * np.exp(-steps / (memory or 1))[:, None, None] * bool(memory) * share
    errors = np.concatenate([[x.errors for x in noises], np.stack([*more, pushes], axis=1)], axis=1)
    means, spreads = propagated_moments(
        steps, rates, np.array([x.drift_errors.T for x in noises]), errors
    )
    variances = spreads.diagonal(0, 2, 3)
    mean = np.sqrt((means**2).sum(axis=2) + share * abs(variances[:, -1]))
    return mean, np.hypot.reduce(variances, axis=1)


def stationary_errors(rates: Floats, noise: Noise) -> tuple[Floats, Floats]:
    """Of the stationary means and variances."""
    variances = [discrete_covariance(rates, x).diagonal() for x in noise.errors]
    means = np.linalg.solve(rates, noise.drift_errors.T)
    return np.hypot.reduce(means, axis=1), np.hypot.reduce(variances)


class ColouredRecursion(CovarianceRecursion):
    """With the noise of a `History`. It is dear, so it is interpolated between some knots."""

    def __init__(
        self, model: Linearisation, start: Floats, covariance: Floats, checked: Integers
    ) -> None:
        super().__init__(model, covariance)
        problem, last = model.problem, int(checked[-1])
        first = np.arange(min(_FIRST_STEPS, last) + 1)
        knots = np.union1d(np.union1d(checked, checkpoints(checked[-1:], _KNOTS)), first)
        states = np.full((len(knots), len(start)), np.nan)
        states[0] = start
        for begin, _, path in mean_path(model, start, last, 2**15):
            here = (knots >= begin) & (knots < begin + len(path))
            states[here] = path[knots[here] - begin]
        gains = problem.gains(np.minimum(knots, max(last - 1, 0)))[:, problem.layout.owners]
        gains, self._first = np.maximum(gains, _FAINT), start
        self._history = History(problem.recorded_graph, ALONG_A_PATH)
        jacobians, self._noises = [], []
        for n, state, gain in zip(knots.tolist(), states, gains, strict=True):
            with np.errstate(all="ignore"):
                if not np.isfinite(jacobian := model.field.slope_beside(state)).all():
                    break
                noise = self._history.noise(state, gain, gain[:, None] * jacobian, n)
            if not np.isfinite(noise.covariance).all():
                break
            jacobians.append(jacobian)
            self._noises.append(noise)
        self._knots, self._gains = knots[: len(jacobians)], gains[: len(jacobians)]
        self._jacobians = np.array(jacobians)

    def _curve(self, known: Integers) -> Callable[[Integers], Floats]:
        """From steps to J and the noise. That may fall by decades, so its size goes by the log."""
        gains, knots = self._gains[known], self._knots[known]
        instant = np.array([x.instant for x in self._noises])[known] / gains**2
        widths = np.sqrt(np.maximum(instant, _FAINT * instant.max(axis=0) + 1e-150))
        units = (widths * gains)[:, :, None] * (widths * gains)[:, None]
        shapes = np.array([x.covariance for x in self._noises])[known] / units
        values = np.concatenate([self._jacobians[known], shapes, np.log(widths)[:, None]], axis=1)
        if len(knots) == 1:
            knots, values = np.append(knots, knots + 1), values.repeat(2, axis=0)
        spline = scipy.interpolate.PchipInterpolator(np.log1p(knots), values, extrapolate=False)

        def curve(steps: Integers) -> Floats:
            jacobian, shape, size = np.split(spline(np.log1p(steps)), [gains.shape[1], -1], axis=1)
            return np.array([jacobian, np.exp(size).mT * shape * np.exp(size)])

        return curve

    @functools.cached_property
    def _through_all(self) -> Callable[[Integers], Floats]:
        return self._curve(np.arange(len(self._knots)))

    def coefficients(self, first: int, path: Floats) -> Floats:
        if not self._noises:
            return np.full((2, len(path), *self.start.shape), np.nan)
        return self._through_all(first + np.arange(len(path)))

    def errors(self, steps: Integers) -> tuple[Floats, Floats]:
        if not (count := len(self._knots)):
            return np.zeros((len(steps), len(self.start))), np.zeros((len(steps), len(self.start)))
        gains, knots = self._gains, self._knots
        half = np.union1d(np.arange(0, count, 2), [*range(min(_FIRST_STEPS, count)), count - 1])
        gap = (self._curve(half)(knots) - self._through_all(knots))[1]
        gap *= gains[:, :, None] * gains[:, None] / 2
        rates = gains[:, :, None] * self._jacobians
        memory = start_memory(self.model.problem.increment_graph, self._history, self._first)
        share = self._history.imbalance(self._first)
        found = sampling_errors(knots, rates, self._noises, memory, share, gap)
        rows = np.minimum(np.searchsorted(knots, steps), count - 1)
        return found[0][rows], found[1][rows]


class PhaseRecursion(MomentRecursion):
    """For a short Trajectory: ``v <- (I + aJ) v + e``, for the members at each of its rows.

    What is carried is v, as (component, row); then the covariance that other noise adds.
    """

    def __init__(self, model: Linearisation, covariance: Floats, rows: int) -> None:
        self.model, self.average, self.rows = model, model.first, rows
        self.start = np.hstack([np.zeros((len(covariance), rows)), covariance])
        self.chunk = _NUMBERS_AT_ONCE // self.start.size
        self._history = History(model.problem.recorded_graph, FOR_ANSWERS)

    def advance(self, state: Floats, first: int, gains: Floats, path: Floats) -> Floats:
        states = np.empty((len(path), *state.shape))
        for gain, point, jacobian, new in zip(
            gains, path, self.model.jacobian(path), states, strict=True
        ):
            moved = state + gain[:, None] * jacobian @ state
            pushes, noise = self._history.phases(point, gain)
            new[:, : self.rows] = np.roll(moved[:, : self.rows] + pushes, 1, axis=1)
            spread = moved[:, self.rows :]
            new[:, self.rows :] = spread + spread @ (gain * jacobian.T) + noise
            state = new
        return states

    def laws(self, centres: Floats, carried: Floats) -> tuple[Edgeworth, Floats]:
        v, rest = np.split(carried, [self.rows], axis=2)
        return Edgeworth(centres.copy(), v @ v.mT / self.rows + rest), np.ones((len(centres), 1))


def recursion_for(
    model: Linearisation, start: Floats, covariance: Floats, checked: Integers
) -> MomentRecursion:
    """The one that suits data with a `History`, up to the last of the steps that are checked."""
    for source in model.problem.recorded_graph.needed.values():
        if type(source) is Cycle:
            numbers = (source.size + _CALL) * len(start) * checked[-1]
            if numbers <= _MOST_PHASES and source.size * len(start) <= FOR_ANSWERS:
                return PhaseRecursion(model, covariance, source.size)
    return ColouredRecursion(model, start, covariance, checked)
