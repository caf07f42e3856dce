"""The moment equations for Gaussian data that enter through a few inner products.

With z standard normal, and a 1 appended to both z and s, a `GaussianRule` is

    Q = P s + sum over the fields r of (U[r] z) (z . V[r] s).

Let ``W[r, q] = U[r] V[q]`` and ``M = E s s'``, and let c[r] be the last column of U[r], and p[r]
the last row of V[r]. The theorem of Isserlis (1918) gives the mean and the noise

    E Q = (P + sum of W[r, r]) s,
    N = sum of W[r, q] M W[q, r]' + U[r] U[q]' tr(V[r] M V[q]') - 2 c[r] c[q]' p[r] M p[q].

In the eigenbasis of the input's covariance these matrices usually fall into one small block for
each mode. The diagonal blocks of M then close on themselves, at a cost linear in the dimension.
For least squares with the gain a, a minibatch of B and the eigenvalues e[k], the errors obey

    M[k] <- ((1 - a e[k])**2 + (a e[k])**2 / B) M[k] + a**2 e[k] (e . M + label noise) / B,

so the modes meet only in the risk ``e . M``. A label that is no polynomial adds a term of low rank
to N; see `teachers`.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from masterflow._cost import in_numpy, spend
from masterflow._moments.entries import Entries, fewest_entries
from masterflow._moments.equations import IndependentEquations
from masterflow._moments.gaussian_rule import FEW_COMPONENTS, GaussianRule
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import Matrix, fastest, multiplier, product, stacked


class GaussianEquations(IndependentEquations):
    """They carry the entries that some quadratic forms need; or, without forms, all.

    The last two terms of N are each a fixed matrix, its *shape*, times a *trace* of M. In all
    terms, the shares of the mean m and of the covariance S in ``M = m m' + S`` are found apart.
    """

    def __init__(self, rule: GaussianRule, forms: Sequence[Matrix] | None) -> None:
        self.basis = rule.basis
        self._teacher = rule.teacher
        self._plain = multiplier(rule.plain) if rule.plain.nnz or not rule.fields else None
        self._directions = [*map(multiplier, rule.directions)]
        self._fields = [*map(multiplier, rule.fields)]
        self._pairs = list(itertools.product(range(len(rule.fields)), repeat=2))
        u = rule.directions
        v = [x[:, :-1] for x in rule.fields]  # S has no entries for the appended 1
        w = {(r, q): product(u[r], v[q]) for r, q in self._pairs}
        shapes = []
        traces = []
        for r, q in self._pairs:
            shapes += [product(u[r], u[q].T), -2 * product(u[r][:, [-1]], u[q][:, [-1]].T)]
            traces += [product(v[r].T, v[q]), product(v[r][[-1]].T, v[q][[-1]])]
        slope = sum((w[r, r] for r in range(len(u))), rule.plain[:, :-1])

        if forms is None or slope.shape[0] <= FEW_COMPONENTS:
            entries = Entries(slope.shape[0])
        else:
            entries = fewest_entries([slope, *w.values(), *traces[::2], *forms])
        crossed = [(w[r, q], w[q, r]) for r, q in self._pairs if w[r, q].nnz and w[q, r].nnz]
        super().__init__(slope, entries, rule.batch, crossed)
        self._used = [k for k, x in enumerate(shapes) if x.nnz]
        self._shapes = self._as_rows(shapes)
        self._traces = self._as_rows(traces)
        self._cost = in_numpy(25, 0) + in_numpy(8 * len(self._pairs), len(entries))  # of a step
        if rule.teacher:
            self._coordinates = rule.coordinates
            self._along_teacher = np.vstack([self._coordinates @ x.T for x in u])

    def _as_rows(self, matrices: list[Matrix]) -> Matrix:
        rows = (self.entries.of(matrices[k])[None] for k in self._used)
        return fastest(stacked(rows, len(self.entries)))

    def _noise(self, second: Floats, added: Floats | float = 0.0) -> Floats:
        spend(self._cost)
        traces = self._traces @ second + added
        if len(traces) == 1 and isinstance(self._shapes, np.ndarray):  # BLAS is slow at one term
            return np.asarray(traces[0] * self._shapes[0])
        return np.asarray(traces @ self._shapes)

    def _jump(self, mean: Floats, second: Floats) -> tuple[Floats, Floats]:
        # V m is formed first, so that a far target cancels before it is squared.
        point = np.append(mean, 1.0)
        fields = [v(point) for v in self._fields]
        images = {(r, q): self._directions[r](fields[q]) for r, q in self._pairs}  # W[r, q] m
        traces = [(fields[r] @ fields[q], fields[r][-1] * fields[q][-1]) for r, q in self._pairs]
        noise = self._noise(second, np.ravel(traces)[self._used])
        for r, q in self._pairs:
            noise += self.entries.outer(images[r, q], images[q, r])
        if self._teacher:
            seen = np.array(fields) @ self._coordinates.T
            excess = np.einsum("abcd,rb,qd->raqc", self._teacher.excess, seen, seen)
            partners = excess.reshape(seen.size, -1) @ self._along_teacher
            noise += sum(map(self.entries.outer, self._along_teacher, partners))
        terms = [images[r, r] for r in range(len(fields))]
        if self._plain:
            terms.append(self._plain(point))
        return sum(terms[1:], terms[0]), noise
