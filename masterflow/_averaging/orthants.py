"""Rules that read only the signs of a few affine forms of Gaussian data.

However many sources there are, k forms need at most k. Up to three forms of mean 0 need no
quadrature at all: two agree in sign with probability ``1 - angle / pi``, which is the arcsine law.
"""

import functools
import itertools

import numpy as np

from masterflow._averaging.iterated import IteratedQuadrature, Samples, Switch
from masterflow._expression import structure
from masterflow._expression.graph import Node, Program, apply, new_inputs
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.switches import switches
from masterflow._numerics.arrays import Floats
from masterflow._sources.sources import Continuous, Gaussian

_ROUNDING = 1e-13


def sign_probabilities(directions: Floats, signs: Floats) -> Floats:
    """As (sample, pattern), from unit vectors (form, sample, source) and signs (form, pattern)."""
    if len(signs) == 1:
        return np.full((directions.shape[1], 2), 0.5)
    total = np.zeros((directions.shape[1], signs.shape[1]))
    for i, j in itertools.combinations(range(len(signs)), 2):
        first, second = directions[i], directions[j]
        apart, together = np.linalg.norm([first - second, first + second], axis=2)
        shares = np.arctan2([apart, together], [together, apart]) / np.pi  # angle / (2 pi)
        total += shares[(signs[i] == signs[j]).astype(int)].T
    total = total if len(signs) == 2 else (total - 0.5) / 2
    return np.where(total > 1e-15, total, 0.0)


class Orthants:
    """A program `in_sign_form`, with the signs of its forms as further inputs."""

    def __init__(self, program: Program, sources: list[int]) -> None:
        positions = switches(program, sources)
        self.sources, self.count = sources, len(positions)
        inputs, nodes = program.nodes()
        signs = [nodes[k] for k in positions]
        self.forms = Program.of(inputs, [sign.operands[0] for sign in signs])
        self.outputs = Program.of(inputs + signs, [nodes[k] for k in program.outputs])
        self._reduced = functools.cache(self._reduce)

    @classmethod
    def of(cls, program: Program, sources: dict[int, Continuous]) -> "Orthants | None":
        """None unless the program has this shape, and some form mixes several sources."""
        used = {k for k in structure.used_inputs(program) if k in sources}
        if used & structure.non_stepwise_inputs(program):
            return None
        forms = [Switch.at(program, position) for position in switches(program, used)]
        is_gaussian = all(isinstance(sources[k], Gaussian) for k in used)
        if not (is_gaussian and all(form.is_affine(used) for form in forms)):
            return None
        return cls(program, sorted(used)) if any(len(x.reads & used) > 1 for x in forms) else None

    @functools.cached_property
    def general(self) -> IteratedQuadrature:
        """The integration where nothing is special."""
        return self._reduced(
            tuple(np.tri(self.count, min(self.count, len(self.sources)), dtype=bool).flat)
        )

    def _reduce(self, pattern: tuple[bool, ...]) -> IteratedQuadrature:
        """For the forms ``mean + L z``, where L has this pattern of entries."""
        given = new_inputs(self.forms.inputs)
        mean = new_inputs(self.count)
        z = new_inputs(len(pattern) // self.count)
        factor = np.array([Node("input") for _ in pattern]).reshape(self.count, -1)
        forms = zip(mean, factor, np.reshape(pattern, factor.shape), strict=True)
        signs = [apply("sign", sum(row[used] * np.array(z)[used], m)) for m, row, used in forms]
        inputs = [*given, *mean, *factor.flat, *z]
        program = Program.of(inputs, self.outputs.inline(given + signs))
        return IteratedQuadrature(
            program, dict.fromkeys(range(len(inputs) - len(z), len(inputs)), Gaussian())
        )

    def outcomes(self, samples: Samples, level: int) -> Samples:
        """The outputs, from samples whose rows are the inputs, with 0 for the sources."""
        rows, shape = list(samples.rows), (len(samples.owner), len(self.sources) + 1)
        inputs = [row[:, None] for row in rows]
        for column, k in enumerate(self.sources, 1):
            inputs[k] = np.eye(shape[1])[column]
        values = evaluate(self.forms, inputs, shape)
        mean, slopes = values[..., 0], values[..., 1:] - values[..., :1]
        lengths = np.linalg.norm(slopes, axis=2)
        is_closed = ((mean == 0) & (lengths > 0)).all(axis=0) & (self.count <= 3)
        directions = slopes[:, is_closed] / lengths[:, is_closed, None]
        parts = [self._closed(samples.take(is_closed), directions)] if is_closed.any() else []
        if not is_closed.all():
            rest, mean = samples.take(~is_closed), mean[:, ~is_closed]
            factor = _triangular(slopes[:, ~is_closed])
            rest = rest._replace(rows=np.vstack([rest.rows, mean, *factor, 0 * factor[0]]))
            patterns = (factor != 0).reshape(-1, len(rest.owner)).T
            packed = np.ascontiguousarray(np.packbits(patterns, axis=1))
            _, first, kind = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], True, True)
            for k, pattern in enumerate(patterns[first]):
                iterated = self._reduced(tuple(pattern))
                own = iterated.expand(rest.take(kind == k), level)
                parts.append(
                    own._replace(rows=evaluate(iterated.program, own.rows, own.owner.shape))
                )
        return Samples.join(parts)

    def _closed(self, samples: Samples, directions: Floats) -> Samples:
        signs = np.array(list(itertools.product([-1.0, 1.0], repeat=self.count))).T
        chances = sign_probabilities(directions, signs)
        values = evaluate(self.outputs, [*samples.rows[:, :, None], *signs], chances.shape)
        sample, pattern = np.nonzero(chances)
        weights = samples.weights[sample] * chances[sample, pattern]
        return Samples(samples.owner[sample], values[:, sample, pattern], weights)


def _triangular(slopes: Floats) -> Floats:
    """Gram and Schmidt's L, as (form, column, sample), from slopes as (form, sample, source)."""
    forms, samples, sources = slopes.shape
    factor = np.zeros((forms, min(forms, sources), samples))
    basis = np.zeros((samples, min(forms, sources), sources))
    rank = np.zeros(samples, int)
    for row, slope in zip(factor, slopes, strict=True):
        least, rest = _ROUNDING * np.linalg.norm(slope, axis=1), slope
        for _ in range(2):  # once leaves rounding errors that look like a new direction
            shares = np.einsum("scv,sv->cs", basis, rest)
            row, rest = np.add(row, shares, out=row), rest - np.einsum("scv,cs->sv", basis, shares)
        row[abs(row) <= least] = 0.0
        length = np.linalg.norm(rest, axis=1)
        new = np.flatnonzero((length > least) & (rank < len(row)))
        row[rank[new], new], basis[new, rank[new]] = length[new], rest[new] / length[new, None]
        rank[new] += 1
    return factor
