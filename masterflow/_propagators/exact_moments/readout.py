"""From means and covariance matrices to the quantities that are asked for, and their errors."""

import itertools
from collections.abc import Iterable, Sequence

import attrs
import numpy as np
import scipy

from masterflow._expression.affine import HUGE
from masterflow._moments.atoms import Nodes
from masterflow._moments.entries import BlockEntries
from masterflow._moments.equations import CentralMoments, Equations
from masterflow._moments.observables import Observables
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.chains.stepping import power_of
from masterflow._numerics.matrices import Matrix, dense, fastest, product, stacked
from masterflow._problem import Law, Request, Uncertainty
from masterflow._problem.lags import with_autocovariance
from masterflow._propagators.exact_moments.long_run import BLIND

EPSILON = 1e-15  # the rounding of a few operations
AMPLIFIED = 10  # from one sign of an error, as in a quadrature or a second solve, to a bound
_NUMBERS_AT_ONCE = 2**16  # they stay in the cache


def with_quadrature_errors(law: Law, used: Sequence[Nodes], repeated: Sequence[Nodes] = ()) -> Law:
    """With the caveats of all, and the errors of those that were not also ``repeated`` in parts."""
    share = AMPLIFIED * max((x.error for x in used if x not in repeated), default=0.0)
    errors = Uncertainty.relative(law, share)
    errors = attrs.evolve(errors, mean=errors.mean + share * np.nan_to_num(abs(law.mean), posinf=0))
    largest = max((x.error for x in used), default=0.0)
    found = (x for nodes in used for x in nodes.diagnostics)
    return law.uncertain_by(errors).noting(*found, quadrature_error=largest)


class Readout:
    """The mean of a quadratic f with the Hessian F is ``f(mean) + tr(F S) / 2``.

    If f depends on the state i of a chain, it is the sum over i of

        shares[i] f[i](mean) + grad f[i](mean) . first[i] + tr(F[i] second[i]) / 2.

    The columns of a law are the kept components of the state, and then the observables.
    """

    def __init__(
        self,
        equations: Equations,
        observables: Observables,
        hessians: list[Matrix],
        request: Request,
    ) -> None:
        """The Hessians are those of the observables' forms, in the basis of the equations."""
        entries = equations.entries
        basis = equations.basis
        states = equations.moves.states
        self.equations = equations
        self.observables = observables
        self._hessians = hessians
        self._request = request
        self._basis = None if basis is None else fastest(basis)
        self._parts = request.kept[request.kept < entries.size]
        self._squared = len(self._parts) + observables.squared
        rows = (
            scipy.sparse.kron([(np.arange(states) == k) | (k < 0)], entries.of(x)[None] / 2)
            for x, k in zip(hessians, observables.states, strict=True)
        )
        self._traces = fastest(stacked(rows, states * len(entries)))
        self._chained = np.flatnonzero(observables.states >= 0)
        forms = (observables.forms[k] for k in self._chained)
        self._chained_forms = fastest(stacked(forms, entries.size + 1))
        self._gradients = None
        if len(observables.affine) and not isinstance(entries, BlockEntries):
            gradients = observables.gradients
            self._gradients = fastest(gradients if basis is None else product(gradients, basis))

    def _row(self, now: CentralMoments) -> list[Floats]:
        """The mean and the shares; what the spread adds to observables; variances; covariance."""
        observables = self.observables
        entries = self.equations.entries
        parts = self._parts
        added = self._traces @ now.second.ravel()
        if len(self._chained):
            slopes = (self._chained_forms @ np.append(now.mean, 1.0)).reshape(-1, entries.size)
            added[self._chained] += np.vecdot(slopes, now.first[observables.states[self._chained]])
        added = np.bincount(observables.owners, added, observables.width)
        variances = np.full(len(parts) + observables.size, np.nan)
        covariance = np.empty((0, 0))
        if self._gradients is not None:
            images = self._gradients @ entries.square(now.second.sum(axis=0))
            variances[len(parts) + observables.affine] = (images * self._gradients).sum(axis=1)
        if len(parts):
            second = now.second.sum(axis=0)
            if self._basis is not None:
                second = (self._basis @ (self._basis @ entries.square(second)).T).ravel()
            variances[: len(parts)] = entries.diagonal(second)[parts]
            if self._request.covariance:
                covariance = entries.square(second)[np.ix_(parts, parts)]
        return [now.mean, now.shares, added, variances, covariance]

    def law(self, moments: Iterable[CentralMoments]) -> Law:
        """With one row for each, and no uncertainty."""
        observables = self.observables
        rows = map(self._row, moments)
        pieces = []
        while piece := list(
            itertools.islice(rows, _NUMBERS_AT_ONCE // self.equations.entries.size + 1)
        ):
            means, shares, added, variances, covariance = (
                np.array(x) if len(x) > 1 else x[0][None] for x in zip(*piece, strict=True)
            )
            if self._basis is not None:
                means = (self._basis @ means.T).T
            observed, squares = np.hsplit(
                observables.at_means(means, shares) + added, [observables.size]
            )
            mean = np.hstack([means[:, self._parts], observed])
            variances[:, self._squared] = squares - mean[:, self._squared] ** 2
            pieces.append((mean, variances, covariance))
        mean, variance, covariance = map(np.concatenate, zip(*pieces, strict=True))
        return Law(
            mean=mean,
            variance=np.maximum(variance, 0.0),
            diverged=np.zeros(len(mean)),
            covariance=covariance if self._request.covariance else None,
        )

    def at_rest(self, now: CentralMoments, gains: Floats) -> Law:
        """As `law`. For independent data and affine quantities, ``C(k) = (1 + G J)**k S``."""
        law = self.law([now])
        request = self._request
        equations = self.equations
        is_affine = len(self.observables.affine) == self.observables.size
        if request.lags is None or equations.moves.states > 1 or not is_affine:
            return law
        identity = scipy.sparse.eye_array(len(gains), format="csr")
        rows = [(identity if equations.basis is None else equations.basis)[self._parts]]
        if self._gradients is not None:
            rows.append(self._gradients)
        gradients = np.vstack([*map(dense, rows)]).T
        weighted = equations.entries.square(now.second[0]) @ gradients
        advance = power_of(fastest(identity + scipy.sparse.diags_array(gains) @ equations.slope))
        return with_autocovariance(
            law, request.lags, request.partners, gradients, weighted, advance
        )

    def rounding(self, law: Law, steps: Array) -> Uncertainty:
        """That of so many steps, and that of a jump which is the difference of large numbers."""
        share = EPSILON * np.minimum(steps, 1e6)[:, None] * (1 if self._basis is None else 100)
        size, spread = np.nan_to_num([abs(law.mean), np.sqrt(law.variance)], posinf=0)
        variance = share * spread * (spread + size)
        variance[:, self._squared] += (share + EPSILON) * size[:, self._squared] ** 2
        return Uncertainty(share * (size + spread), variance)

    def with_infinities(
        self, law: Law, is_lost: Array, has_mean: bool, change: Uncertainty | None
    ) -> Law:
        """For components whose second moments grow without bound, and for all that reads them.

        The last ``change`` of the law clears an observable that is blind to the growing direction.
        """
        observables = self.observables
        count = len(self._parts)
        is_lost = is_lost | (self._basis is not None)
        # A form that reads their squares tends to inf or -inf; or to NaN, if its sign is not clear.
        limits = np.zeros(observables.width)
        for entry, hessian in zip(observables.owners, self._hessians, strict=True):
            if abs(hessian).sum(axis=1)[is_lost].any():
                signs = set(np.sign(hessian.diagonal()[is_lost])) - {0}
                limits[entry] += np.inf * signs.pop() if len(signs) == 1 else np.nan
        limits, of_squares = np.split(np.append(np.zeros(count), limits), [law.mean.size])
        # Whatever reads them at all becomes huge with them.
        rng = np.random.default_rng(0)
        far = HUGE * is_lost * rng.random((1, len(is_lost)))
        probed = observables.at_means(far, rng.random((1, self.equations.moves.states)))
        is_reading = np.append(is_lost[self._parts], abs(probed[0, : observables.size]) > HUGE**0.5)
        is_reading[self._squared] |= of_squares != 0
        is_unbounded = is_reading | (limits != 0)
        if not has_mean:
            limits[is_reading & (limits == 0)] = np.nan
        if change:
            is_blind = (change.mean <= BLIND * abs(law.mean))[0]
            limits[is_blind] = 0.0
            is_blind = np.where(
                np.isnan(law.variance), is_blind, change.variance <= BLIND * law.variance
            )
            is_unbounded[count:] &= ~is_blind[0, count:]
        variance = np.where(is_unbounded, np.inf, law.variance)
        covariance = law.covariance
        if covariance is not None:
            covariance = np.where(
                is_unbounded[:count] | is_unbounded[:count, None], np.nan, covariance
            )
            np.fill_diagonal(covariance[0], variance[0, :count])
        mean = np.where(limits == 0, law.mean, limits)
        return attrs.evolve(law, mean=mean, variance=variance, covariance=covariance)
