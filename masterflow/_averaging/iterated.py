"""Integrate over continuous sources one after another, splitting each where the rule switches.

The probability of a piece comes from the distribution function, counted from the nearer tail. A
source needs quadrature nodes within its pieces only if something later reads its value.
"""

import functools
import math
from typing import NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._cost import in_numpy, spend
from masterflow._expression import structure
from masterflow._expression.graph import Program, apply
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.operations import Form
from masterflow._expression.switches import switches
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.cubature.crossings import crossings
from masterflow._sources.sources import Continuous, Flat, Gaussian

_COUNTS = (13, 19, 29, 43, 65, 97, 145, 217, 325, 487, 731, 1097)  # nodes a piece, by level
_MOST_GRID_NODES, _MOST_GRID_DIMENSIONS = 2**15, 3
_SOBOL_COUNTS = (2**9, 2**11, 2**13, 2**15)
_ROUNDING = 1e-12


class Samples(NamedTuple):
    """Weighted samples, each of which belongs to one point."""

    owner: Integers
    rows: Floats  # (variable, sample)
    weights: Floats

    def take(self, index: Array, factor: Floats | float = 1.0) -> "Samples":
        """Some of them, perhaps repeated, with their weights multiplied."""
        return Samples(self.owner[index], self.rows[:, index], self.weights[index] * factor)

    @classmethod
    def join(cls, parts: "list[Samples]") -> "Samples":
        """One after another."""
        return cls(*(np.concatenate(x, axis=-1) for x in zip(*parts, strict=True)))


@attrs.frozen(eq=False, slots=False)
class Switch:
    """A form, as a program with one output, whose sign or whole part the rule reads."""

    form: Program
    rounds: bool

    @classmethod
    def at(cls, program: Program, position: int) -> "Switch":
        """That of an instruction."""
        name, (operand,), _ = program.instructions[position]
        inputs, nodes = program.nodes()
        form = nodes[operand] + 0.5 if name == "rint" else nodes[operand]
        return cls(Program.of(inputs, [apply("add", form, 0.0)]), name != "sign")

    @functools.cached_property
    def reads(self) -> set[int]:
        """The inputs on which it depends."""
        return structure.used_inputs(self.form)

    def is_affine(self, inputs: set[int]) -> bool:
        """Whether it is the sign of an affine function of these inputs together."""
        is_polynomial = not inputs & structure.non_polynomial_inputs(self.form)
        return is_polynomial and not self.rounds and structure.degree(self.form, inputs) <= 1

    def multipliers(self, k: int) -> int:
        """The number of inputs that multiply input k, and so might make it vanish."""
        masks, found = structure.dependencies(self.form), 0
        for _, instruction in self.form.body():
            if structure.form_of(instruction) is Form.PRODUCT:
                a, b = (masks[x] for x in instruction.operands)
                found |= b * (a >> k & 1) | a * (b >> k & 1)
        return found.bit_count()

    def values(self, rows: Floats, k: int, z: Floats | float) -> Floats:
        """The form, with z for input k."""
        shape = np.broadcast_shapes(rows.shape[1:], np.shape(z))
        inputs = [*rows[:k], z, *rows[k + 1 : self.form.inputs]]
        return np.asarray(evaluate(self.form, inputs, shape)[0])


@attrs.frozen(eq=False, slots=False)
class _Integral:
    """One source, with the switches that read no later one."""

    position: int
    source: Continuous
    switches: list[Switch]
    is_read: bool  # other than through these switches

    @functools.cached_property
    def affine(self) -> list[bool]:
        return [switch.is_affine({self.position}) for switch in self.switches]

    @functools.cached_property
    def scale(self) -> float:
        return float(abs(self.source.quantile(np.array([0.25, 0.75]))).sum())

    def _breaks(self, rows: Floats, count: int) -> Floats:
        """The ends of the pieces, as (sample, end)."""
        k, ends = self.position, np.tile([-np.inf, np.inf], (rows.shape[1], 1))
        for switch, is_affine in zip(self.switches, self.affine, strict=True):
            if is_affine:
                at_zero, further = (switch.values(rows, k, z) for z in (0.0, self.scale))
                roots = self.scale * at_zero / (at_zero - further)
                if (is_far := abs(roots) > 100 * self.scale).any():  # the slope lost digits
                    better = roots * at_zero / (at_zero - switch.values(rows, k, roots))
                    roots = np.where(is_far & np.isfinite(better), better, roots)
                roots = roots[:, None]
            else:
                roots = crossings(
                    lambda z, sample, own=switch: own.values(rows[:, sample], k, z),  # type: ignore[misc]
                    self._grid(ends[:, 2:], count),
                    whole_numbers=switch.rounds,
                )
            ends = np.hstack([ends, np.where(np.isnan(roots), np.inf, roots)])
        return np.sort(ends)

    def _grid(self, known: Floats, count: int) -> Floats:
        """Nodes to look between: over the whole law, and on either side of the known breaks."""
        tails = scipy.special.ndtr(-np.append(np.linspace(0.05, 8, 2 * count), [10, 14, 22, 37]))
        nodes = np.concatenate([self.source.quantile(tails), self.source.upper_quantile(tails)])
        nodes = np.unique(nodes[np.isfinite(nodes)])
        known = np.clip(known, nodes[0], nodes[-1])
        margin = _ROUNDING * (abs(known) + self.scale)
        return np.sort(np.hstack([np.tile(nodes, (len(known), 1)), known - margin, known + margin]))

    def _quantile(self, below: Floats, above: Floats) -> Floats:
        z, is_low = np.empty(below.shape), below <= above
        z[is_low] = self.source.quantile(np.maximum(below[is_low], 1e-320))
        z[~is_low] = self.source.upper_quantile(np.maximum(above[~is_low], 1e-320))
        return z

    def split(self, samples: Samples, axis: int, count: int) -> Samples:
        """One sample for each piece. Rows ``axis`` and the next hold its place u and ``1 - u``."""
        ends = self._breaks(samples.rows, count)
        spend(in_numpy(200, 0) + in_numpy(50, ends.size))
        below, above = self.source.below(ends), self.source.above(ends)
        mass = np.where(below[:, :-1] > 0.5, -np.diff(above), np.diff(below))
        is_sliver = np.diff(ends) < _ROUNDING * np.minimum(abs(ends[:, :-1]), abs(ends[:, 1:]))
        sample, piece = np.nonzero((mass > 0) & ~is_sliver)
        mass, below, above = mass[sample, piece], below[sample, piece], above[sample, piece + 1]
        samples, z = samples.take(sample, mass), self._quantile(below + mass / 2, above + mass / 2)
        if self.is_read:  # rounding must not carry a node over the end of its piece
            low, high = ends[sample, piece], ends[sample, piece + 1]
            low, high = (
                np.where(np.isinf(x), x, x + np.clip((z - x) / 2, -margin, margin))
                for x in (low, high)
                for margin in [_ROUNDING * (abs(x) + self.scale)]
            )
            u, rest = samples.rows[axis : axis + 2]
            node = np.clip(self._quantile(below + mass * u, above + mass * rest), low, high)
            z = np.where(np.isfinite(node), node, z)
        samples.rows[self.position] = z
        return samples


class IteratedQuadrature:
    """The order of integration for a program `in_sign_form` over some of its inputs."""

    def __init__(self, program: Program, sources: dict[int, Continuous]) -> None:
        self.program, self.integrals = program, list[_Integral]()
        left = [Switch.at(program, position) for position in switches(program, sources)]
        read = structure.non_stepwise_inputs(program)
        sources = {k: x for k, x in sources.items() if k in structure.used_inputs(program)}

        def awkwardness(k: int) -> tuple[int, ...]:
            own = [switch for switch in left if k in switch.reads]
            return (
                not own,
                sum(not switch.is_affine({k}) for switch in own),
                any(switch.multipliers(k) for switch in own),
                len(own),
                isinstance(sources[k], Flat),  # the ends of its range put kinks in the average
            )

        while sources:  # from the inside out
            k = min(sources, key=awkwardness)
            own = [switch for switch in left if k in switch.reads]
            self.integrals.insert(0, _Integral(k, sources.pop(k), own, k in read))
            left = [switch for switch in left if k not in switch.reads]
            read = read.union(*(structure.non_stepwise_inputs(switch.form) for switch in own))
        self._plain = [integral for integral in self.integrals if not integral.switches]
        self._outer = functools.cache(self._outer_samples)
        self.dimensions = sum(integral.is_read for integral in self.integrals)
        self.branches = math.prod(1 + len(integral.switches) for integral in self.integrals)
        self.is_scanned = not all(all(integral.affine) for integral in self.integrals)
        self.is_sampled = self.dimensions > _MOST_GRID_DIMENSIONS

    @property
    def levels(self) -> int:
        """The number of ever finer quadratures; 1 if the first is exact."""
        if self.is_sampled:
            return len(_SOBOL_COUNTS)
        if not self.dimensions:
            return 5 if self.is_scanned else 1
        return sum(count**self.dimensions <= _MOST_GRID_NODES for count in _COUNTS)

    def nodes(self, level: int) -> int:
        """About how many samples one point becomes."""
        counts = _SOBOL_COUNTS if self.is_sampled else [n**self.dimensions for n in _COUNTS]
        return int(counts[min(level, self.levels - 1)] * self.branches)

    def _descend(self, samples: Samples, integrals: list[_Integral], level: int) -> Samples:
        """Three rows follow the inputs: u and 1 - u in a piece, and a Sobol point's number."""
        axis = self.program.inputs
        read = [integral for integral in self.integrals if integral.is_read]
        for integral in integrals:
            if integral.is_read and self.is_sampled:
                numbers = samples.rows[-1].astype(int)
                u = _sobol(self.dimensions, level)[read.index(integral), numbers]
                samples.rows[axis : axis + 2] = u, 1 - u
            elif integral.is_read:
                places = quadratures.unit_tanh_sinh(_COUNTS[level])
                samples = times(samples, [axis, axis + 1], places)
            with np.errstate(all="ignore"):
                samples = integral.split(samples, axis, _COUNTS[level])
        return samples

    def _outer_samples(self, level: int) -> Samples:
        """The sources that no switch needs split come first, and are the same for every point."""
        count, plain = _SOBOL_COUNTS[level] if self.is_sampled else 1, self._plain
        rows = np.zeros((self.program.inputs + 3, count))
        rows[-1] = np.arange(count)
        samples = Samples(np.zeros(count, int), rows, np.full(count, 1 / count))
        samples = self._descend(samples, plain, level)
        normal = [integral.position for integral in plain if isinstance(integral.source, Gaussian)]
        if self.is_sampled and 0 < len(normal) < count / 4:  # make their covariance exact
            z = samples.rows[normal]
            samples.rows[normal] = np.linalg.solve(np.linalg.cholesky(z @ z.T / count), z)
        return samples

    def expand(self, samples: Samples, level: int) -> Samples:
        """Fill in the sources. The rows of the samples are the inputs of the program."""
        outer = self._outer(level := min(level, self.levels - 1))
        given = np.pad(samples.rows, ((0, 3), (0, 0)))
        given[[integral.position for integral in self.integrals]] = 0.0
        rows = (given[:, :, None] + outer.rows[:, None]).reshape(len(given), -1)
        weights = np.outer(samples.weights, outer.weights).ravel()
        samples = Samples(samples.owner.repeat(len(outer.weights)), rows, weights)
        samples = self._descend(samples, self.integrals[len(self._plain) :], level)
        return samples._replace(rows=samples.rows[:-3])


@functools.lru_cache(maxsize=8)
def _sobol(dimensions: int, level: int) -> Floats:
    return quadratures.sobol([np.asarray] * dimensions, _SOBOL_COUNTS[level], seed=level).nodes


def times(samples: Samples, rows: list[int], quadrature: quadratures.Quadrature) -> Samples:
    """Each sample with each node, which fills these rows."""
    count, (nodes, weights) = len(samples.owner), quadrature
    samples = samples.take(np.arange(count).repeat(len(weights)), np.tile(weights, count))
    samples.rows[rows] = np.tile(nodes, count)
    return samples
