"""The moment equations for data that are a list of atoms, independent or on a Markov chain."""

import functools
from typing import Any

import numpy as np
import scipy

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import DataAtoms, Moves, require_entries
from masterflow._moments.entries import Entries
from masterflow._moments.equations import CentralMoments, Equations, IndependentEquations, Step
from masterflow._moments.table_rule import NUMBERS_AT_ONCE, TableRule
from masterflow._numerics.arrays import Floats, Integers, padded, pieces
from masterflow._numerics.matrices import fastest

_MANY_NUMBERS = 4_096  # in a table whose passes cost more than their calls; found by trial


def table_equations(rule: AffineRule, atoms: DataAtoms) -> Equations:
    """Those that fit the data."""
    numbers = atoms.moves.states * rule.problem.size**2
    require_entries(numbers, "The covariances, one for each state of the data,")
    table = TableRule.of(rule, atoms)
    numbers += table.fields.size
    cost = in_numpy(50, 0) + in_numpy(3, numbers) + 3 * PRODUCT * numbers * rule.problem.size
    if atoms.moves.states == 1:
        return TableEquations(table, rule.problem.batch, cost)
    return MarkovEquations(table, atoms.moves, cost)


def _images(seen: Floats, fields: Floats, directions: Floats, added: Floats | float = 0.0) -> Any:
    """``(V S V' + added) U`` for each atom, from ``V S``. Only a single field has ``added``."""
    if fields.shape[1] == 1:
        return (np.vecdot(seen, fields) + added)[..., None] * directions
    return seen @ fields.mT @ directions


@np.errstate(all="ignore")
def _labels(rule: TableRule) -> Floats | None:
    """The numbers y with ``b = y U``, as in least squares, if there are many atoms."""
    if rule.fields.shape[1] != 1 or rule.offsets.size < _MANY_NUMBERS:
        return None
    u = rule.directions[:, 0]
    y = np.nan_to_num(np.vecdot(u, rule.offsets) / np.vecdot(u, u))
    rows = pieces(len(y), NUMBERS_AT_ONCE // u.shape[1])
    return (
        y if all(np.allclose(y[k, None] * u[k], rule.offsets[k], 2e-15, 0) for k in rows) else None
    )


class TableEquations(IndependentEquations):
    """With ``R = E U' V``, the noise is ``N = E[U' V S V' U] - R S R' + Cov Q(m)``."""

    def __init__(self, rule: TableRule, batch: int, cost: float) -> None:
        _, rank, size = rule.fields.shape
        self._rule = rule
        self._cost = cost  # of a pass over the atoms, in seconds
        self._labels = _labels(rule)
        self._pieces = list(pieces(len(rule.weights), NUMBERS_AT_ONCE // max(rank * size, 1)))
        self._weighted = (rule.directions * rule.weights[:, None, None]).reshape(-1, size).T
        random = self._weighted @ rule.fields.reshape(-1, size)
        super().__init__(rule.plain + random, Entries(size), batch, [(-random, random)])

    def _noise(self, second: Floats, added: Floats | None = None) -> Floats:
        spend(self._cost)
        _, rank, size = self._rule.fields.shape
        total = np.zeros((size, size))
        for k in self._pieces:
            fields = self._rule.fields[k]
            seen = (fields.reshape(-1, size) @ second.reshape(size, size)).reshape(fields.shape)
            images = _images(
                seen, fields, self._rule.directions[k], 0.0 if added is None else added[k]
            )
            total += self._weighted[:, k.start * rank : k.stop * rank] @ images.reshape(-1, size)
        return total.ravel()

    def _jump(self, mean: Floats, second: Floats) -> tuple[Floats, Floats]:
        rule = self._rule
        if self._labels is not None:
            # Then Q = P s + residual U, and the squared residuals share the products for S.
            residuals = rule.fields[:, 0] @ mean + self._labels
            random = self._weighted @ residuals
            noise = self._noise(second, residuals[:, None] ** 2)
            noise -= self.entries.outer(random, random)
            return random + rule.plain @ mean, noise
        spend(self._cost)
        q = rule.q(mean)
        drift = rule.weights @ q
        q -= drift
        return drift, self._noise(second) + (q.T * rule.weights @ q).ravel()


def _by_state(states: Integers, count: int) -> Integers:
    """The atoms that have each state, in rows that are filled up with -1."""
    order = np.argsort(states, kind="stable")
    return padded(states[order], order, count, -1).astype(int)


class MarkovEquations(Equations):
    """Those of a jump linear system (Hu and Syed, 2019), with moments for each state of a chain.

    An atom of weight p takes the chain from i to j, and v to ``(I + G A) v + G Q(mean)``, where
    ``A = P + U' V``. So it adds p times the moments of that, given those in i, to those in j.
    The atoms are grouped by i and by j, so that each sum over them is a product of matrices.
    """

    def __init__(self, rule: TableRule, moves: Moves, cost: float) -> None:
        self.moves = moves
        self.entries = Entries(len(rule.plain))
        self._rule = rule
        self._cost = cost  # of a pass over the atoms, in seconds
        self._mixing = fastest(moves.transition.T)
        self._origins = moves.origins[rule.move]
        targets = moves.targets[rule.move]
        leaving = _by_state(self._origins, moves.states)
        self._places = np.argsort(leaving.ravel())[-len(targets) :]  # of the atoms in that table
        self._arriving = _by_state(targets, moves.states)
        self._weights = np.append(rule.weights, 0.0)[self._arriving, None]
        self._sum = scipy.sparse.csr_array(
            (rule.weights, (targets, np.arange(len(targets)))), (moves.states, len(targets))
        )
        self._fields = rule.fields[leaving]
        weighted = rule.directions[self._arriving] * self._weights[..., None]
        self._weighted = self._stacked(weighted).mT
        shares = moves.long_run[self._origins] * rule.weights
        self.slope = rule.plain + np.tensordot(
            shares[:, None, None] * rule.directions, rule.fields, axes=([0, 1], [0, 1])
        )

    def _stacked(self, grouped: Floats) -> Floats:
        """For each state, the rows of its atoms one below another."""
        return grouped.reshape(self.moves.states, -1, self.entries.size)

    def _seen(self, matrices: Floats) -> Any:
        """For each atom, V times the matrix of the state that it leaves."""
        states, slots, rank, _ = self._fields.shape
        products = self._stacked(self._fields) @ matrices
        return products.reshape(states * slots, rank, matrices.shape[-1])[self._places]

    def _pulled(self, first: Floats) -> Any:
        """For each atom, A times the vector of the state that it leaves."""
        random = np.einsum(
            "kf,kfc->kc", self._seen(first[..., None])[..., 0], self._rule.directions
        )
        return random + (first @ self._rule.plain.T)[self._origins]

    def first_change(self, first: Floats, gains: Floats) -> Floats:
        spend(self._cost / 4)
        mixed = self._mixing @ first
        return np.asarray(mixed - first + gains * (self._sum @ self._pulled(first)))

    def second_change(self, second: Floats, gains: Floats) -> Floats:
        spend(self._cost)
        rule = self._rule
        mixed = self._mixing @ second
        once = rule.plain @ self.entries.square(mixed)  # the sum of p A S
        twice = once @ rule.plain.T  # the sum of p A S A'
        if rule.fields.size:
            seen = self._seen(self.entries.square(second))
            images = _images(seen, rule.fields, rule.directions)
            random = self._weighted @ self._stacked(seen[self._arriving])
            twice += self._weighted @ self._stacked(images[self._arriving])
            twice += 2 * random @ rule.plain.T
            once += random
        change = gains[:, None] * (2 * once + twice * gains)
        return np.asarray(mixed - second + self.entries.symmetric(change.reshape(second.shape)))

    def changes(
        self, now: CentralMoments, gains: Floats, recentres: bool = False
    ) -> tuple[Floats, Floats]:
        """If it ``recentres``, the new second moments are taken about the new mean."""
        spend(self._cost)
        shares = now.shares[self._origins, None]
        jumps = gains * self._rule.q(now.mean)
        first = self._sum @ (shares * jumps) + self.first_change(now.first, gains)
        if recentres:
            jumps -= (now.first + first).sum(axis=0)
        moved = now.first[self._origins] + gains * self._pulled(now.first)
        partners = (shares * jumps + 2 * moved)[self._arriving] * self._weights
        added = (partners.mT @ jumps[self._arriving]).reshape(now.second.shape)
        return first, self.second_change(now.second, gains) + self.entries.symmetric(added)

    def _step(self, gains: Floats, now: CentralMoments) -> CentralMoments:
        first, second = self.changes(now, gains, recentres=True)
        first += now.first
        shift = first.sum(axis=0)
        shares = self._mixing @ now.shares
        first -= np.outer(shares, shift)
        return CentralMoments(now.mean + shift, shares, first, now.second + second)

    def stepper(self, gains: Floats) -> Step:
        return functools.partial(self._step, gains)
