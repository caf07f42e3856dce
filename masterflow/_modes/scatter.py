"""The scatter of the sums between members, which the closure drops, and what it would change.

The closure's error is of second order in that scatter. So a few *twins* are run, in which the sums
and the small parts are shifted by about their standard deviation. Their shifts add up to 0, so the
mean of the twins differs from the answer only in second order. Where nothing restores a shift, or
at a saddle, they drift apart as the members do. Further twins try the approximations of `stein`.

Twins miss two effects. A mode's own deviation moves B, and so the force on that mode. Its variance
errs by its *leverage* E V' B^-1 V, times the relative change of G with B. And a small part that is
quickly restored undoes its shift. Its mean errs by its spread, times the change of G across that.
"""

import numpy as np
import scipy

from masterflow._modes.averages import Expansion, cholesky, whitening
from masterflow._modes.moments import Moments
from masterflow._modes.stepping import Stepper
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.cubature.gaussian import square_root

_DRAWS = 16  # of a member, for the covariance of the sums; they give a deviation to 18%
_LEADING = 128  # modes that are all drawn; as many again stand for the others
_DEEPEST = 0.8  # the share of B that a shift may take away, in any direction
_UNRESOLVED = 1e-10  # a pivot of B below this share is too near its rounding to be shifted
_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)


def _covariance(own: Moments, moments: Floats) -> Floats:
    """As (..., scalar, scalar), from moments as (moment, ...). A mean square is taken as sharp."""
    covariance = np.zeros((*moments.shape[1:], own.count, own.count))
    for (j, k), entry in zip(own.pairs, moments[own.count :], strict=True):
        covariance[..., j, k] = covariance[..., k, j] = entry * (j in own.random)
    return covariance


class Scatter:
    """That about one state of the answer."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        r = stepper.recursion
        rng = np.random.default_rng(0)
        self._normals = rng.standard_normal((r.modes.count, _DRAWS, stepper.size), np.float32)
        self._shifted = [[*r.small.inputs[: r.small.count], *r.sums].index(x) for x in r.shifted]
        # Over the twins, any few shifts in a row are uncorrelated waves of variance 1.
        pair, is_sine = np.divmod(np.arange(len(r.shifts)), 2)
        turn, frequency = np.divmod(pair, r.twins // 2)
        phases = np.outer(np.arange(r.twins), frequency + 1) * 2 * np.pi / r.twins
        self._pattern = 2**0.5 * np.cos(phases + np.pi / 2 * is_sine + _GOLDEN_ANGLE * turn)

    def look(self, state: Floats, drivers: Floats) -> None:
        """Find the scatter of the sums, and each mode's `leverage`."""
        stepper = self._stepper
        r = stepper.recursion
        count = len(r.sums)
        self._state = state
        self._drivers = drivers
        numbers = stepper.numbers(state, np.zeros(len(r.shifts)), drivers)
        moments = stepper.moments(state)
        terms = stepper.terms(numbers, moments)
        products = r.averages.square(terms[count:].sum(axis=1))
        inverse = self._inverse = whitening(cholesky(products, _UNRESOLVED))
        weights = inverse.T @ inverse * (2 - np.eye(len(inverse)))
        self.leverage = (weights[r.averages.pairs] @ terms[count:]).clip(0, 1)
        self._chosen, self._weights = _sample(self.leverage)
        self._terms = terms[:count, self._chosen]

        some = moments[:, self._chosen]
        drawn = np.zeros((len(some), _DRAWS, some.shape[1]))
        small = _covariance(r.small, state[stepper.small])
        along = np.zeros((some.shape[1], r.modes.count, r.small.count))
        for k, (row, direction) in enumerate(r.along, len(r.mode.small)):
            along[:, row, k] = direction[self._chosen]
        # What the modes share is shifted with the small parts.
        factors = cholesky(_covariance(r.modes, some) - along @ small @ along.mT)
        drawn[: r.modes.count] = np.einsum(
            "ijk,kdi->jdi", factors, self._normals[..., self._chosen]
        )
        drawn[: r.modes.count] += some[: r.modes.count, None]
        changes = stepper.terms(numbers, drawn, self._chosen)[:count] - self._terms[:, None]
        draws = changes @ np.sqrt(self._weights)
        covariance = scipy.linalg.block_diag(small, draws @ draws.T / _DRAWS)
        self._shifts = self._pattern @ square_root(covariance[np.ix_(*[self._shifted] * 2)]).T

    def shifts(self, points: Floats) -> Floats:
        """For twins at these points. A shift of B turns and stretches with each twin's own B."""
        averages = self._stepper.recursion.averages
        shifts = self._shifts.copy()
        of_products = shifts[:, shifts.shape[1] - len(averages.pairs[0]) :]
        relative = np.nan_to_num(self._inverse @ averages.square(of_products) @ self._inverse.T)
        relative /= max(-np.linalg.eigvalsh(relative).min(initial=0) / _DEEPEST, 1)
        factors = cholesky(averages.square(points))
        of_products[:] = (factors @ relative @ factors.mT)[:, *averages.pairs]
        return np.asarray(shifts)

    def cavity(self, expansion: Expansion) -> tuple[Floats, Floats]:
        """The relative error of each mode's variance, and what that does to the observables."""
        stepper = self._stepper
        r = stepper.recursion
        shares = np.minimum(expansion.bend[0] * self.leverage, 1)
        zeros = np.zeros(len(r.shifts))
        wider = stepper.moments(self._state)[:, self._chosen].copy()
        wider[r.modes.count :] *= 1 + shares[self._chosen]
        terms = stepper.terms(
            stepper.numbers(self._state, zeros, self._drivers), wider, self._chosen
        )
        changes = (terms[: len(r.sums)] - self._terms) @ self._weights
        small = self._state[stepper.small]
        sums = self._state[stepper.sums] + np.outer([0, 1], changes)
        numbers = [*small, *sums.T, *zeros, *np.zeros(len(r.doubts)), *self._drivers]
        observed = stepper.observe(numbers, Expansion(*(x[[0, 0]] for x in expansion)))
        return shares, abs(observed[1] - observed[0])


def _sample(leverage: Floats) -> tuple[Integers, Floats]:
    """Some modes, and how many each stands for."""
    stride = len(leverage) // _LEADING
    weights = np.zeros(len(leverage))
    weights[:: max(stride, 1)] = max(stride, 1)
    if stride > 1:
        weights[np.argpartition(leverage, -_LEADING)[-_LEADING:]] = 1
    chosen = np.flatnonzero(weights)
    return chosen, weights[chosen]
