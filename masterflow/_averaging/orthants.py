"""Rules that read only the signs of a few affine forms of Gaussian data.

The forms are jointly normal, so they are ``mean + L z`` with a triangular L. However many sources
there are, k forms then need at most k normal numbers z. Up to three forms of mean 0 need no
quadrature at all: two agree in sign with probability ``1 - angle / pi`` (Sheppard, 1899).
"""

import functools
import itertools

import numpy as np

from masterflow._averaging.iterated import IteratedQuadrature, Switch
from masterflow._averaging.samples import Samples
from masterflow._expression import structure
from masterflow._expression.graph import Program, apply, new_inputs
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.switches import switches
from masterflow._numerics.arrays import Floats
from masterflow._sources import Continuous, Gaussian

_MOST_CLOSED = 3  # forms, whose orthants have a closed form
_ROUNDING = 1e-13  # of an entry of L, relative to its row
_IMPOSSIBLE = 1e-15  # a sum of angles that is no more than rounding


def _orthant_probabilities(directions: Floats, signs: Floats) -> Floats:
    """As (sample, orthant), from unit vectors (form, sample, source) and signs (form, orthant).

    With the angle t between two forms, let their share be ``(pi - t) / 2 pi`` in an orthant where
    their signs agree, and ``t / 2 pi`` in one where they differ. For two forms that is the
    probability. For three, it is half of what the sum of the three shares exceeds 1/2 by.
    """
    total = np.zeros((directions.shape[1], signs.shape[1]))
    if len(signs) == 1:
        return total + 0.5
    for i, j in itertools.combinations(range(len(signs)), 2):
        # Half angles from chords keep their digits, which arccos would lose near 0 and pi.
        apart = np.linalg.norm(directions[i] - directions[j], axis=1, keepdims=True)
        together = np.linalg.norm(directions[i] + directions[j], axis=1, keepdims=True)
        agree = signs[i] == signs[j]
        total += np.where(agree, np.arctan2(together, apart), np.arctan2(apart, together)) / np.pi
    if len(signs) == 3:
        total = (total - 0.5) / 2
    return np.where(total > _IMPOSSIBLE, total, 0.0)


def _triangular(slopes: Floats) -> Floats:
    """L as (form, column, sample), by Gram and Schmidt, from slopes as (form, sample, source).

    Unlike in NumPy's QR, a form that depends on the earlier ones takes no column of its own.
    """
    forms, samples, sources = slopes.shape
    columns = min(forms, sources)
    factor = np.zeros((forms, columns, samples))
    basis = np.zeros((columns, samples, sources))
    rank = np.zeros(samples, int)
    for row, rest in zip(factor, slopes, strict=True):
        least = _ROUNDING * np.linalg.norm(rest, axis=1)
        for _ in range(2):  # once leaves rounding errors that look like a new direction
            shares = np.einsum("csv,sv->cs", basis, rest)
            row += shares
            rest = rest - np.einsum("csv,cs->sv", basis, shares)
        row[abs(row) <= least] = 0.0
        length = np.linalg.norm(rest, axis=1)
        new = np.flatnonzero((length > least) & (rank < columns))
        row[rank[new], new] = length[new]
        basis[rank[new], new] = rest[new] / length[new, None]
        rank[new] += 1
    return factor


class Orthants:
    """For a program `in_sign_form` that `fits`. It is used as an `IteratedQuadrature` is."""

    def __init__(self, program: Program, sources: dict[int, Continuous]) -> None:
        self._sources = sorted(sources.keys() & structure.used_inputs(program))
        inputs, nodes = program.nodes()
        signs = [nodes[k] for k in switches(program, sources)]
        self._count = len(signs)
        self._forms = Program.of(inputs, [sign.operands[0] for sign in signs])
        self._given_signs = Program.of(inputs + signs, [nodes[k] for k in program.outputs])
        self._reduced = functools.cache(self._reduce)
        full = np.tri(self._count, min(self._count, len(self._sources)), dtype=bool)
        self.general = self._reduced(tuple(full.flat))  # where no entry of L vanishes

    @staticmethod
    def fits(program: Program, sources: dict[int, Continuous]) -> bool:
        """Whether the program has this shape, and some form mixes several sources."""
        used = sources.keys() & structure.used_inputs(program)
        is_normal = all(isinstance(sources[k], Gaussian) for k in used)
        if not is_normal or used & structure.non_stepwise_inputs(program):
            return False
        forms = Switch.all_of(program, used)
        return all(x.is_affine(used) for x in forms) and any(len(x.reads & used) > 1 for x in forms)

    def size(self, level: int) -> int:
        """About how many samples one point becomes. At level 0 it counts on a closed form."""
        is_closed = self._count <= _MOST_CLOSED and not level
        return self.general.branches if is_closed else self.general.size(level)

    def _reduce(self, pattern: tuple[bool, ...]) -> IteratedQuadrature:
        """For an L whose entries are 0 off this pattern. The inputs gain the means, L and z."""
        given = new_inputs(self._forms.inputs)
        means = new_inputs(self._count)
        entries = new_inputs(len(pattern))
        z = new_inputs(len(pattern) // self._count)
        forms = list(means)
        for k in np.flatnonzero(pattern):
            row, column = divmod(k, len(z))
            forms[row] += entries[k] * z[column]
        signs = [apply("sign", form) for form in forms]
        inputs = given + means + entries + z
        program = Program.of(inputs, self._given_signs.inline(given + signs))
        return IteratedQuadrature(program, {inputs.index(x): Gaussian() for x in z})

    def outputs(self, samples: Samples, level: int) -> Samples:
        """The outputs, from samples whose rows are the inputs."""
        # The forms are affine, so their values at 0 and at each unit vector tell all.
        corners = np.eye(len(self._sources) + 1)
        inputs = list(samples.rows[:, :, None])
        for k, corner in zip(self._sources, corners[1:], strict=True):
            inputs[k] = corner
        values = evaluate(self._forms, inputs, (len(samples.owner), len(corners)))
        means = values[..., 0]
        slopes = values[..., 1:] - values[..., :1]
        lengths = np.linalg.norm(slopes, axis=2)
        is_closed = ((means == 0) & (lengths > 0)).all(axis=0) & (self._count <= _MOST_CLOSED)
        parts = []
        if is_closed.any():
            own = np.flatnonzero(is_closed)
            parts.append(self._closed(samples.take(own), slopes[:, own] / lengths[:, own, None]))
        if not is_closed.all():
            own = np.flatnonzero(~is_closed)
            parts += self._integrated(samples.take(own), means[:, own], slopes[:, own], level)
        return Samples.join(parts)

    def _closed(self, samples: Samples, directions: Floats) -> Samples:
        signs = np.transpose(list(itertools.product([-1.0, 1.0], repeat=self._count)))
        chances = _orthant_probabilities(directions, signs)
        values = evaluate(self._given_signs, [*samples.rows[:, :, None], *signs], chances.shape)
        sample, orthant = np.nonzero(chances)
        weights = samples.weights[sample] * chances[sample, orthant]
        return Samples(samples.owner[sample], values[:, sample, orthant], weights)

    def _integrated(
        self, samples: Samples, means: Floats, slopes: Floats, level: int
    ) -> list[Samples]:
        """One part for each pattern of zeros in L, which decides the order of integration."""
        factor = _triangular(slopes)
        z = np.zeros_like(factor[0])
        samples = samples._replace(rows=np.vstack([samples.rows, means, *factor, z]))
        patterns = factor.reshape(-1, len(samples.owner)).T != 0
        # Sorting bytes is far quicker than sorting rows.
        packed = np.ascontiguousarray(np.packbits(patterns, axis=1))
        keys = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
        return [
            self._reduced(tuple(pattern)).outputs(samples.take(np.flatnonzero(kinds == k)), level)
            for k, pattern in enumerate(patterns[firsts])
        ]
