"""From means and covariance matrices to the quantities that are asked for."""

import itertools
from collections.abc import Iterable, Sequence

import attrs
import numpy as np
import scipy

from masterflow._moments.atoms import Nodes
from masterflow._moments.entries import BlockEntries
from masterflow._moments.equations import Equations, Moments
from masterflow._moments.observables import Observables
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.matrices import Matrix, fastest, product, stacked
from masterflow._problem import Law, Request, Uncertainty

EPSILON = 1e-15  # the rounding of a few operations
_NUMBERS_AT_ONCE = 2**16  # they stay in the cache
CALM = 1e-7  # a diffusing figure changes by over 1e-2 in a step towards rest, and rounding by 1e-9
AMPLIFIED = 10  # from one sign of an error, as in a quadrature or a second solve, to a bound


def with_quadrature_errors(law: Law, used: Sequence[Nodes]) -> Law:
    """Those that no repetition has shown."""
    share = AMPLIFIED * max((x.error for x in used if not x.is_sampled), default=0.0)
    errors = Uncertainty.relative(law, share)
    errors = attrs.evolve(errors, mean=errors.mean + share * np.nan_to_num(abs(law.mean), posinf=0))
    largest = max((x.error for x in used), default=0.0)
    found = (x for nodes in used for x in nodes.diagnostics)
    return law.uncertain_by(errors).noting(*found, quadrature_error=largest)


class Readout:
    """The mean of a quadratic f is ``f(mean) + tr(F covariance) / 2``."""

    def __init__(
        self,
        equations: Equations,
        observables: Observables,
        forms: Sequence[Matrix],
        request: Request,
    ) -> None:
        self._entries, self._observables, self._request = equations.entries, observables, request
        entries, basis, states = equations.entries, equations.basis, equations.moves.states
        self._basis = None if basis is None else fastest(basis)
        self._parts = request.kept[request.kept < entries.size]
        self._forms = forms
        pairs = zip(forms, observables.state, strict=True)
        rows = (
            scipy.sparse.kron(
                np.eye(1, states, k) if k >= 0 else np.ones((1, states)), entries.of(x)[None] / 2
            )
            for x, k in pairs
        )
        self._traces = fastest(stacked(rows, states * len(entries)))
        self._chained = np.flatnonzero(observables.state >= 0)
        self._slopes = fastest(
            stacked((observables.slopes[k] for k in self._chained), entries.size + 1)
        )
        gradients = {} if isinstance(entries, BlockEntries) else observables.gradients
        self._gradients = {
            k: fastest(x if basis is None else product(x, basis)) for k, x in gradients.items()
        }

    def _row(self, now: Moments) -> list[Floats]:
        """The mean and the shares; what the spread adds to observables; variances; covariance."""
        own, entries, parts = self._observables, self._entries, self._parts
        added = self._traces @ now.second.ravel()
        if len(chained := self._chained):
            slopes = (self._slopes @ np.append(now.mean, 1.0)).reshape(len(chained), -1)
            added[chained] += np.vecdot(slopes, now.first[own.state[chained]])
        variances, covariance = np.full(len(parts) + own.size, np.nan), np.empty((0, 0))
        if len(parts) or self._gradients:
            second = now.second.sum(axis=0)
            for k, x in self._gradients.items():
                spread = (x @ second.reshape(entries.size, -1) * x).sum(axis=1)
                variances[len(parts) + k :][: len(spread)] = spread
            if self._basis is not None and len(parts):
                second = (self._basis @ (self._basis @ second.reshape(entries.size, -1)).T).ravel()
            variances[: len(parts)] = entries.diagonal(second)[parts]
            if self._request.covariance:
                covariance = second.reshape(entries.size, -1)[np.ix_(parts, parts)]
        return [
            now.mean,
            now.shares,
            np.bincount(own.entry, added, own.width),
            variances,
            covariance,
        ]

    def law(self, moments: Iterable[Moments], steps: Integers | Floats) -> Law:
        """With one row for each."""
        own, rows, pieces = self._observables, map(self._row, moments), []
        while piece := list(itertools.islice(rows, _NUMBERS_AT_ONCE // self._entries.size + 1)):
            means, shares, added, variances, covariance = (
                np.array(x) if len(x) > 1 else x[0][None] for x in zip(*piece, strict=True)
            )
            means = means if self._basis is None else (self._basis @ means.T).T
            observed = own.at_means(means, shares) + added
            for k, squares in own.squares.items():
                first = observed[:, k:][:, : squares.stop - squares.start]
                variances[:, len(self._parts) + k :][:, : first.shape[1]] = (
                    observed[:, squares] - first**2
                )
            pieces.append(
                (np.hstack([means[:, self._parts], observed[:, : own.size]]), variances, covariance)
            )
        mean, variance, covariance = map(np.concatenate, zip(*pieces, strict=True))
        law = Law(
            mean=mean,
            variance=np.maximum(variance, 0.0),
            diverged=np.zeros(len(mean)),
            covariance=covariance if self._request.covariance else None,
        )
        return self.with_rounding(law, steps)

    def with_rounding(self, law: Law, steps: Integers | Floats) -> Law:
        """That of so many steps, and that of a jump which is the difference of large numbers."""
        share = EPSILON * np.minimum(steps, 1e6)[:, None] * (1 if self._basis is None else 100)
        size, spread = np.nan_to_num([abs(law.mean), np.sqrt(law.variance)], posinf=0)
        variance = share * spread * (spread + size)
        for k, squares in self._observables.squares.items():
            own = slice(start := len(self._parts) + k, start + squares.stop - squares.start)
            variance[:, own] += (share + EPSILON) * size[:, own] ** 2
        return law.uncertain_by(Uncertainty(share * (size + spread), variance))

    def without(self, law: Law, is_lost: Array, has_mean: bool, change: Uncertainty | None) -> Law:
        """With inf for the second moments of some components, and for all that reads them.

        The last ``change`` of the law clears an observable that is blind to the growing direction.
        """
        own, count = self._observables, len(self._parts)
        is_lost = is_lost | (self._basis is not None)
        added, reads = np.zeros((2, own.width))
        for entry, form, slopes in zip(own.entry, self._forms, own.slopes, strict=True):
            signs = set(np.sign(form.diagonal()[is_lost])) - {0}
            if abs(form).sum(axis=1)[is_lost].any():
                added[entry] += np.inf * signs.pop() if len(signs) == 1 else np.nan
            reads[entry] += abs(slopes).sum(axis=1)[is_lost].any()
        spread = np.where(added[: own.size] == 0, 0.0, np.inf)
        for k, x in own.gradients.items():
            reads[k:][: x.shape[0]] = abs(x) @ is_lost
            spread[k:][: x.shape[0]] = np.where(abs(x) @ is_lost, np.inf, 0.0)
        for k, squares in own.squares.items():
            reads[k:][: squares.stop - squares.start] = reads[squares]
            spread[k:][: squares.stop - squares.start] = abs(added[squares])
        is_moved = np.append(is_lost[self._parts], (reads > 0)[: own.size]) & (not has_mean)
        added = np.append(np.zeros(count), added[: own.size])
        mean = np.where(np.isinf(added), added, np.where(is_moved, np.nan, law.mean + added))
        spread = np.append(np.where(is_lost[self._parts], np.inf, 0.0), spread)
        variance, covariance = (
            np.where(np.isinf(spread), np.inf, law.variance + spread),
            law.covariance,
        )
        if change:
            is_calm = change.mean <= CALM * abs(law.mean)
            mean = np.where(is_calm, law.mean, mean)
            is_calm = np.where(
                np.isnan(law.variance), is_calm, change.variance <= CALM * law.variance
            )
            variance[:, count:] = np.where(is_calm, law.variance, variance)[:, count:]
        if covariance is not None:
            covariance = np.where(
                np.isinf(spread[:count] + spread[:count, None]), np.nan, covariance
            )
            np.fill_diagonal(covariance[0], variance[0, :count])
        return attrs.evolve(law, mean=mean, variance=variance, covariance=covariance)
