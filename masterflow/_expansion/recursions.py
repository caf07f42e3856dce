"""The recursions along the mean path: of a covariance, or of all moments up to some degree."""

import abc
import functools
from collections.abc import Callable

import numpy as np
import scipy

from masterflow._averaging import Driver, Expectation, JumpMoments
from masterflow._dynamics.linearisation import Linearisation
from masterflow._expansion.closure import Closure
from masterflow._expansion.truncation import Truncation
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.paths import along, recur, roughly_along
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.edgeworth import Edgeworth

_NUMBERS_AT_ONCE = 2**20
_OVERFLOWN = 1e200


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

    def _along(self, path: Floats, function: Callable[[Floats], Floats]) -> Floats:
        return (
            roughly_along(path, function) if self.model.problem.tolerance else along(path, function)
        )

    def refine(self, points: Floats) -> bool:
        """Fit its own quadrature to these points; returns whether that changed."""
        return False

    def errors(self, steps: Integers) -> tuple[Floats, Floats] | None:
        """Of the means and the variances, where its coefficients are only estimates."""
        return None


class CovarianceRecursion(MomentRecursion):
    """``S <- (I + aJ) S (I + aJ)' + a^2 Cov Q``."""

    def __init__(self, model: Linearisation, covariance: Floats) -> None:
        self.model, self.start, self.average = model, covariance, model.second
        self.chunk = _NUMBERS_AT_ONCE // (4 * covariance.size)

    def _coefficients(self, points: Floats) -> Floats:
        both = self.model.jacobian(points), self.model.diffusion(points)
        return np.hstack(both).reshape(len(points), -1)

    def coefficients(self, first: int, path: Floats) -> Floats:
        """J and Cov Q at the steps from ``first`` on, as (2, step, component, component)."""
        d = path.shape[1]
        return np.asarray(self._along(path, self._coefficients).reshape(-1, 2, d, d).swapaxes(0, 1))

    def advance(self, state: Floats, first: int, gains: Floats, path: Floats) -> Floats:
        d = len(state)
        jacobian, noise = self.coefficients(first, path)
        maps = np.eye(d) + gains[:, :, None] * jacobian
        states = gains[:, :, None] * noise * gains[:, None, :]
        if d <= 3:
            both = np.einsum("nik,njl->nijkl", maps, maps).reshape(-1, d * d, d * d)
            return recur(both, state.ravel(), states.reshape(-1, d * d)).reshape(-1, d, d)
        for matrix, new in zip(maps, states, strict=True):
            state = np.add(new, matrix @ state @ matrix.T, out=new)
        return np.asarray(states)

    def laws(self, centres: Floats, carried: Floats) -> tuple[Edgeworth, Floats]:
        return Edgeworth(centres.copy(), carried), np.ones((len(centres), 1))


class ClosureRecursion(MomentRecursion):
    """The moments about the path, jointly with the state of the data's chain.

    What is carried is (closure, chain state, monomial). Beside the closure that is asked for, up to
    two lower ones run, to show whether the moments have settled.
    """

    def __init__(
        self, model: Linearisation, mean: Floats, degree: int, truncation: Truncation
    ) -> None:
        problem = model.problem
        self.model, self.truncation, self.driver = model, truncation, Driver.of(problem.summand)
        derivatives = [degree] * min(degree, truncation.jumps or degree)
        near = self.driver.paired(mean[None], 8)
        self.moments = JumpMoments(self.driver.function, derivatives, near, batch=problem.batch)
        self.average = self.moments.average
        self.closure = Closure(problem.size, degree, self.moments.derivatives)
        self.is_exact = self.moments.degree <= 1  # an affine rule's moments close
        self.degrees = [degree] if self.is_exact else list(range(degree, 0, -2))[:3]
        self.chunk = _NUMBERS_AT_ONCE // (self.driver.states * self.closure.size) ** 2
        start = JumpMoments(problem.start, [0] * degree, np.zeros((1, 0)))
        scaled = enumerate(start.at(np.zeros((1, 0)), mean[None]), 1)
        moments = [np.ones(1), *(x[0, :, 0] * poly.factorials(problem.size, k) for k, x in scaled)]
        joint = np.outer(self.driver.initial, np.concatenate(moments))
        self.start = np.array([joint] * len(self.degrees))

    def refine(self, points: Floats) -> bool:
        return self.average.refine(self.driver.paired(points, 8))

    def _coefficients(self, points: Floats) -> Floats:
        drift = np.repeat(self.model.first.mean(points), self.driver.chain.size, axis=0)
        centre = None if self.truncation.jumps else drift
        moments = self.moments.at(self.driver.paired(points), centre)
        return Closure.flatten(moments).reshape(len(points), -1)

    def _steps(self, coefficients: Floats, gains: Floats) -> Floats:
        """The maps of the moments, as (step, transition, moment, moment)."""
        changes = self.closure.changes(coefficients, gains)
        if not self.truncation.jumps:
            return np.eye(self.closure.size) + changes
        # A unit of Poisson time about a fixed centre, which then takes its step.
        shift, d = np.zeros(coefficients.shape), self.closure.d
        drifts = np.arange(d) * poly.count(d, self.moments.derivatives[0])
        shift[..., drifts] = -coefficients[..., drifts]
        return np.asarray(
            scipy.linalg.expm(self.closure.changes(shift, gains)) @ scipy.linalg.expm(changes)
        )

    def advance(self, state: Floats, first: int, gains: Floats, path: Floats) -> Floats:
        chain, states, size = self.driver.chain, self.driver.states, self.closure.size
        coefficients = self._along(path, self._coefficients).reshape(len(path), chain.size, -1)
        steps = self._steps(coefficients, gains)
        if states > 1:
            maps = np.zeros((len(path), states, states, size, size))
            chances = chain.transition.data[:, None, None]
            maps[:, self.driver.targets, chain.origins] = chances * steps
            maps = maps.swapaxes(2, 3)
        else:
            maps = steps[:, :, :, None]
        carried = np.zeros((len(path), *state.shape))
        for k, degree in enumerate(self.degrees):
            n = poly.count(self.closure.d, degree)
            own = maps[:, :, :n, :, :n].reshape(len(path), states * n, -1)
            carried[:, k, :, :n] = _recur(own, state[k, :, :n].ravel()).reshape(-1, states, n)
        return carried

    def laws(self, centres: Floats, carried: Floats) -> tuple[Edgeworth, Floats]:
        d, moments = self.closure.d, carried.sum(axis=2)
        moments[abs(moments) > np.sqrt(_OVERFLOWN)] = np.inf
        degrees = range(1, self.closure.degree + 1)
        generating = [{n: moments[..., poly.span(d, n)] / poly.factorials(d, n)} for n in degrees]
        cumulants = poly.logarithm(generating[: self.truncation.cumulants], d)
        mean, covariance = cumulants[0][1], poly.hessian(cumulants[1][2], d)
        terms = [{n: form[:, 0] for n, form in term.items()} for term in cumulants[2:]]
        variance = covariance.diagonal(0, 2, 3)
        unit = np.sqrt(abs(variance[:, :1])) + 1e-9 * abs(centres[:, None]) + 1e-150
        shifts, spreads = abs(np.diff(mean, axis=1)), abs(np.diff(variance, axis=1))
        changes = np.maximum(shifts / unit, spreads / unit**2)
        sizes = np.column_stack([np.ones(len(mean)), changes.max(axis=2)[:, ::-1]])
        return Edgeworth(centres + mean[:, 0], covariance[:, 0], terms), sizes


def _recur(maps: Floats, start: Floats) -> Floats:
    """A high moment may overflow where the low ones exist, and ``0 * inf`` must not spoil them."""
    states = recur(maps, start)
    if not abs(states).max() < _OVERFLOWN:
        hold = functools.partial(np.clip, min=-_OVERFLOWN, max=_OVERFLOWN)
        for matrix, state in zip(maps, states, strict=True):
            start = hold(matrix @ start, out=state)
    return states
