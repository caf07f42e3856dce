"""The recursions along the mean path: of a covariance, or of all moments up to some degree."""

import abc
from collections.abc import Callable

import numpy as np
import scipy

from masterflow._averaging import Driver, Expectation, JumpMoments, state_degree
from masterflow._dynamics.linearisation import Linearisation
from masterflow._expansion.closure import Closure
from masterflow._expansion.mean_path import mean_path
from masterflow._expansion.truncation import Truncation
from masterflow._expression.taylor import nudged
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.paths import along, recur, roughly_along
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.edgeworth import Edgeworth

_NUMBERS_AT_ONCE = 2**20  # in one array of steps: 8 MB
_OVERFLOWN = 1e200  # a moment is held at this, which leaves room for one more step
_MOST_FLATTENED = 3  # components of a covariance whose entries `recur` takes as one banded system
_TRANSITIONS = 8  # of a chain, to which the quadrature is fitted; found by trial


class MomentRecursion(abc.ABC):
    """A linear recursion whose coefficients depend on the path."""

    model: Linearisation
    start: Floats
    chunk: int  # the steps that fit in memory at once
    average: Expectation  # of the highest powers of Q that it needs
    is_exact = False

    @abc.abstractmethod
    def advance(self, state: Floats, first: int, gains: Floats, path: Floats) -> Floats:
        """What is carried after the steps from ``first`` on, from the points of ``path``."""

    @abc.abstractmethod
    def laws(self, centres: Floats, carried: Floats) -> tuple[Edgeworth, Floats]:
        """The laws, and the relative sizes of the last terms in their moments, as (row, term)."""

    def refine(self, points: Floats) -> bool:
        """Fit the quadratures to these points; returns whether they changed."""
        return self.model.refine(points)

    def errors(self, steps: Integers) -> Floats | None:
        """As (statistic, step, component), where its coefficients are only estimates."""
        return None

    @np.errstate(all="ignore")
    def solve(
        self, mean: Floats, steps: Integers, *, may_refine: bool = False
    ) -> tuple[Edgeworth, Floats]:
        """The `laws` at these steps, along the path from a mean."""
        state = self.start
        centres = np.full((len(steps), len(mean)), np.nan)
        carried = np.full((len(steps), *state.shape), np.nan)
        centres[steps == 0] = mean
        carried[steps == 0] = state
        # A path may start on a kink, where it has no width yet. Later ones are left to the checks.
        may_kink = state_degree(self.model.problem.summand) == np.inf
        for first, gains, path in mean_path(self.model, mean, int(steps[-1]), self.chunk):
            states = self.advance(state, first, gains, nudged(path[:-1]) if may_kink else path[:-1])
            here = slice(*np.searchsorted(steps, [first + 1, first + len(path)]))
            centres[here] = path[steps[here] - first]
            carried[here] = states[steps[here] - first - 1]
            state = states[-1]
        if may_refine and self.refine(centres):
            return self.solve(mean, steps)
        return self.laws(centres, carried)

    def _along(self, path: Floats, function: Callable[[Floats], Floats]) -> Floats:
        """A coefficient at each point of a path, as exactly as the problem asks."""
        tolerance = self.model.problem.tolerance
        return roughly_along(path, function, tolerance) if tolerance else along(path, function)


class CovarianceRecursion(MomentRecursion):
    """``S <- (I + aJ) S (I + aJ)' + a^2 Cov Q``."""

    def __init__(self, model: Linearisation, covariance: Floats) -> None:
        self.model = model
        self.start = covariance
        self.average = model.second
        self.chunk = _NUMBERS_AT_ONCE // (4 * covariance.size)

    def coefficients(self, first: int, path: Floats) -> Floats:
        """J and Cov Q at the steps from ``first`` on, as (2, step, component, component)."""

        def flat(points: Floats) -> Floats:
            both = np.hstack([self.model.jacobian(points), self.model.diffusion(points)])
            return both.reshape(len(points), -1)

        return self._along(path, flat).reshape(-1, 2, *self.start.shape).swapaxes(0, 1)

    def advance(self, state: Floats, first: int, gains: Floats, path: Floats) -> Floats:
        d = len(state)
        jacobian, noise = self.coefficients(first, path)
        maps = np.eye(d) + gains[:, :, None] * jacobian
        states = gains[:, :, None] * noise * gains[:, None, :]
        if d <= _MOST_FLATTENED:
            both = np.einsum("nik,njl->nijkl", maps, maps).reshape(-1, d * d, d * d)
            return recur(both, state.ravel(), states.reshape(-1, d * d)).reshape(-1, d, d)
        for matrix, new in zip(maps, states, strict=True):
            new += matrix @ state @ matrix.T
            state = new
        return np.asarray(states)

    def laws(self, centres: Floats, carried: Floats) -> tuple[Edgeworth, Floats]:
        return Edgeworth(centres, carried), np.ones((len(centres), 1))


class ClosureRecursion(MomentRecursion):
    """The moments about the path, jointly with the state of the data's chain.

    What is carried is (closure, chain state, monomial). Beside the closure that is asked for, up to
    two lower ones run, to show whether the moments have settled.
    """

    def __init__(
        self, model: Linearisation, mean: Floats, degree: int, truncation: Truncation
    ) -> None:
        problem = model.problem
        self.model = model
        self.truncation = truncation
        self.driver = driver = Driver.of(problem.summand)
        derivatives = [degree] * min(degree, truncation.jumps or degree)
        near = driver.paired(mean[None], _TRANSITIONS)
        self.moments = JumpMoments(driver.function, derivatives, near, batch=problem.batch)
        self.average = self.moments.average
        self.closure = Closure(problem.size, degree, self.moments.derivatives)
        self.is_exact = self.moments.degree <= 1  # an affine rule's moments close
        self.degrees = [degree] if self.is_exact else range(degree, 0, -2)[:3]
        self.chunk = _NUMBERS_AT_ONCE // (driver.states * self.closure.size) ** 2

        no_state = np.zeros((1, 0))
        scaled = JumpMoments(problem.start, [0] * degree, no_state).at(no_state, mean[None])
        moments = [x[0, :, 0] * poly.factorials(problem.size, k) for k, x in enumerate(scaled, 1)]
        joint = np.outer(driver.initial, np.hstack([1.0, *moments]))
        self.start = np.array([joint] * len(self.degrees))

    def refine(self, points: Floats) -> bool:
        has_changed = super().refine(points)
        return self.average.refine(self.driver.paired(points, _TRANSITIONS)) or has_changed

    def _coefficients(self, points: Floats) -> Floats:
        """The jump moments of each transition; about the drift, unless the clock is Poisson's."""
        drift = np.repeat(self.model.first.mean(points), self.driver.chain.size, axis=0)
        centre = None if self.truncation.jumps else drift
        moments = self.moments.at(self.driver.paired(points), centre)
        return Closure.flatten(moments).reshape(len(points), -1)

    def _steps(self, coefficients: Floats, gains: Floats) -> Floats:
        """The maps of the moments, as (step, transition, moment, moment)."""
        closure = self.closure
        changes = closure.changes(coefficients, gains)
        if not self.truncation.jumps:
            return np.eye(closure.size) + changes
        # A unit of Poisson time about a fixed centre, which then takes its step.
        drifts = np.arange(closure.d) * poly.count(closure.d, self.moments.derivatives[0])
        shift = np.zeros(coefficients.shape)
        shift[..., drifts] = -coefficients[..., drifts]
        recentring = scipy.linalg.expm(closure.changes(shift, gains))
        return np.asarray(recentring @ scipy.linalg.expm(changes))

    def advance(self, state: Floats, first: int, gains: Floats, path: Floats) -> Floats:
        chain = self.driver.chain
        states = self.driver.states
        coefficients = self._along(path, self._coefficients).reshape(len(path), chain.size, -1)
        steps = self._steps(coefficients, gains)
        # The maps are (step, new chain state, moment, old chain state, moment).
        maps = steps[:, :, :, None]
        if states > 1:
            maps = np.zeros((len(path), states, states, *steps.shape[2:]))
            chances = chain.transition.data[:, None, None]
            maps[:, self.driver.targets, chain.origins] = chances * steps
            maps = maps.swapaxes(2, 3)
        carried = np.zeros((len(path), *state.shape))
        for k, degree in enumerate(self.degrees):
            n = poly.count(self.closure.d, degree)
            own = maps[:, :, :n, :, :n].reshape(len(path), states * n, -1)
            carried[:, k, :, :n] = _recur(own, state[k, :, :n].ravel()).reshape(-1, states, n)
        return carried

    def laws(self, centres: Floats, carried: Floats) -> tuple[Edgeworth, Floats]:
        d = self.closure.d
        moments = carried.sum(axis=2)
        moments[abs(moments) > np.sqrt(_OVERFLOWN)] = np.inf
        # How far each closure moves the mean and the variance from those of the one below it.
        mean = moments[..., poly.span(d, 1)]
        variance = moments[..., d + 1 + poly.products(d, 1, 1).diagonal()] - mean**2
        width = (
            np.sqrt(abs(variance[:, :1])) + 1e-9 * abs(centres[:, None]) + 1e-150
        )  # not rounding
        shifts = abs(np.diff(mean, axis=1)) / width
        spreads = abs(np.diff(variance, axis=1)) / width**2
        changes = np.maximum(shifts, spreads).max(axis=2)
        sizes = np.insert(changes[:, ::-1], 0, 1.0, axis=1)
        return Edgeworth.from_moments(centres, moments[:, 0], self.truncation.cumulants), sizes


def _recur(maps: Floats, start: Floats) -> Floats:
    """A high moment may overflow where the low ones exist, and ``0 * inf`` must not spoil them."""
    states = recur(maps, start)
    if not abs(states).max() < _OVERFLOWN:
        for matrix, state in zip(maps, states, strict=True):
            start = np.clip(matrix @ start, -_OVERFLOWN, _OVERFLOWN, out=state)
    return states
