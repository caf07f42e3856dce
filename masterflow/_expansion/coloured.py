"""The Gaussian along the mean path for data with a `History`, and what their sampling costs it."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

from masterflow._dynamics.history import ALONG_A_PATH, FOR_ANSWERS, History, Noise, has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._expansion.mean_path import MOST_STEPS_AT_ONCE, gains_along, mean_path
from masterflow._expansion.recursions import CovarianceRecursion, MomentRecursion
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.doubling import propagated_moments
from masterflow._numerics.paths import checkpoints
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._sources import Cycle, RandomGraph, is_stationary
from masterflow._sources.lags import FOR_EVER

# These trade accuracy for time, and were found by trial.
_KNOTS = 30  # steps at which the noise is found, besides the first and the checked ones
_FIRST_STEPS = 5  # the noise changes quickly while the first lags come in
_PHASE_WORK = 3e7  # numbers that `PhaseRecursion` may handle in all steps
_STEP_OVERHEAD = 1_000  # such numbers that one step costs anyway, for each component

_NEARLY_ZERO = 1e-30  # stands in for a gain of 0, and for the share of no noise


def start_memory(graph: RandomGraph, history: History, start: Floats) -> float:
    """The steps for which the data of a graph are not yet stationary."""
    sources = graph.needed.values()
    if any(isinstance(x, Cycle) and x.start is not None for x in sources):
        return FOR_EVER
    return 0.0 if all(map(is_stationary, sources)) else history.memory(start)


def sampling_errors(
    steps: Integers,
    rates: Floats,
    noises: Sequence[Noise],
    memory: float = 0.0,
    imbalance: float = 1.0,
    *more: Floats,
) -> Floats:
    """As (statistic, step, component), from the errors of the noise at each of these steps.

    Each error is carried along as a defect is, and their squares add up. Data that are not yet
    stationary, for a ``memory`` of some steps, give a push of ``imbalance`` times their noise in
    that time. ``more`` are further errors of the noises, as (step, component, component).
    """
    pushes = np.zeros(rates.shape)
    if memory:
        late = noises[min(int(np.searchsorted(steps, 2 * memory)), len(steps) - 1)]
        pushes += np.multiply.outer(imbalance * np.exp(-steps / memory), late.covariance)
    errors = np.hstack([[x.errors for x in noises], np.stack([*more, pushes], axis=1)])
    drift_errors = np.array([x.drift_errors.T for x in noises])
    means, spreads = propagated_moments(steps, rates, drift_errors, errors)
    variances = spreads.diagonal(0, 2, 3)
    mean = np.sqrt(np.vecdot(means, means) + imbalance * abs(variances[:, -1]))
    return np.array([mean, np.hypot.reduce(variances, axis=1)])


class ColouredRecursion(CovarianceRecursion):
    """With the noise of a `History`. It is dear, so it is interpolated between some knots."""

    def __init__(
        self, model: Linearisation, mean: Floats, checked: Integers, covariance: Floats
    ) -> None:
        super().__init__(model, covariance)
        last = int(checked[-1])
        first = np.arange(min(_FIRST_STEPS, last) + 1)
        knots = np.unique(np.hstack([first, checked, checkpoints(checked[-1:], _KNOTS)]))
        states = np.full((len(knots), len(mean)), np.nan)
        states[0] = mean
        for begin, _, path in mean_path(model, mean, last, MOST_STEPS_AT_ONCE):
            here = (knots >= begin) & (knots < begin + len(path))
            states[here] = path[knots[here] - begin]
        gains = np.maximum(gains_along(model.problem, knots), _NEARLY_ZERO)

        self.mean = mean
        self.history = History(model.problem.recorded_graph, ALONG_A_PATH)
        self.noises: list[Noise] = []
        jacobians = []
        with np.errstate(all="ignore"):  # the knots end where the path diverges
            for step, state, gain in zip(knots.tolist(), states, gains, strict=True):
                jacobian = model.field.slope_beside(state)
                if not np.isfinite(jacobian).all():
                    break
                noise = self.history.noise(state, gain, gain[:, None] * jacobian, step)
                if not np.isfinite(noise.covariance).all():
                    break
                jacobians.append(jacobian)
                self.noises.append(noise)
        count = len(jacobians)
        self.knots = knots[:count]
        self.gains = gains[:count]
        self.jacobians = np.array(jacobians)
        self.curve = self._through(np.arange(count)) if count else None

    def _through(self, used: Integers) -> Callable[[Integers], Floats]:
        """From steps to J and the noise, by a monotone cubic in log(1 + step) through some knots.

        The noise may fall by decades, so it is split into a shape and the logarithm of a size.
        """
        gains = self.gains[used]
        knots = self.knots[used]
        instant = np.array([x.instant for x in self.noises])[used] / gains**2
        widths = np.sqrt(np.maximum(instant, _NEARLY_ZERO * instant.max(axis=0) + 1e-150))
        units = (widths * gains)[:, None]
        shapes = np.array([x.covariance for x in self.noises])[used] / (units.mT * units)
        values = np.hstack([self.jacobians[used], shapes, np.log(widths)[:, None]])
        if len(knots) == 1:
            knots = np.append(knots, knots + 1)
            values = values.repeat(2, axis=0)
        spline = scipy.interpolate.PchipInterpolator(np.log1p(knots), values, extrapolate=False)

        def curve(steps: Integers) -> Floats:
            jacobian, shape, size = np.hsplit(spline(np.log1p(steps)), [len(self.mean), -1])
            return np.array([jacobian, np.exp(size).mT * shape * np.exp(size)])

        return curve

    def coefficients(self, first: int, path: Floats) -> Floats:
        if not self.curve:
            return np.full((2, len(path), *self.start.shape), np.nan)
        return self.curve(first + np.arange(len(path)))

    def errors(self, steps: Integers) -> Floats | None:
        if not self.curve:
            return None
        knots = self.knots
        gains = self.gains[:, :, None]
        # The error of the interpolation is half of what leaving out every other knot changes.
        last = len(knots) - 1
        half = np.unique([*range(0, last, 2), *range(min(_FIRST_STEPS, last)), last])
        gap = (self._through(half)(knots) - self.curve(knots))[1] * gains * gains.mT / 2
        memory = start_memory(self.model.problem.increment_graph, self.history, self.mean)
        imbalance = self.history.imbalance(self.mean)
        errors = sampling_errors(knots, gains * self.jacobians, self.noises, memory, imbalance, gap)
        return errors[:, np.minimum(np.searchsorted(knots, steps), last)]


class PhaseRecursion(CovarianceRecursion):
    """For a short Trajectory: ``v <- (I + aJ) v + e``, for the members at each of its rows.

    What is carried is v, as (component, row); then the covariance that other noise adds.
    """

    def __init__(self, model: Linearisation, covariance: Floats, rows: int) -> None:
        super().__init__(model, np.hstack([np.zeros((len(covariance), rows)), covariance]))
        self.rows = rows
        self.history = History(model.problem.recorded_graph, FOR_ANSWERS)

    def advance(self, state: Floats, first: int, gains: Floats, path: Floats) -> Floats:
        states = []
        for gain, point, jacobian in zip(gains, path, self.model.jacobian(path), strict=True):
            rates = gain[:, None] * jacobian
            v, spread = np.hsplit(state + rates @ state, [self.rows])
            pushes, noise = self.history.phases(point, gain)
            state = np.hstack([np.roll(v + pushes, 1, axis=1), spread + spread @ rates.T + noise])
            states.append(state)
        return np.array(states)

    def laws(self, centres: Floats, carried: Floats) -> tuple[Edgeworth, Floats]:
        v, rest = np.dsplit(carried, [self.rows])
        return super().laws(centres, v @ v.mT / self.rows + rest)


def gaussian_recursion(
    model: Linearisation, mean: Floats, checked: Integers, covariance: Floats
) -> MomentRecursion:
    """The one that suits the data, from a start up to the last of the checked steps."""
    if not has_history(model.problem):
        return CovarianceRecursion(model, covariance)
    for source in model.problem.recorded_graph.needed.values():
        if type(source) is Cycle:
            numbers = (source.size + _STEP_OVERHEAD) * len(mean) * checked[-1]
            if numbers <= _PHASE_WORK and source.size * len(mean) <= FOR_ANSWERS:
                return PhaseRecursion(model, covariance, source.size)
    return ColouredRecursion(model, mean, checked, covariance)
