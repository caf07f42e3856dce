"""Integrate over continuous sources one after another, splitting each where the rule switches.

If the rule switches at z_1 < z_2 < ... as the source z varies, and F is its distribution function,

    E f(z) = sum_i p_i int_0^1 f(F^-1(F(z_i) + p_i u)) du,    p_i = F(z_(i+1)) - F(z_i).

F is counted from the nearer tail, so that a tiny p_i keeps its digits. The integrals over u are
smooth, and take tanh-sinh nodes, or Sobol points in many dimensions. They are needed only if
something reads the value of z, and not just the piece that it is in.
"""

import functools
import math
from collections.abc import Collection

import attrs
import numpy as np
import scipy

from masterflow._averaging.samples import Samples
from masterflow._cost import in_numpy, spend
from masterflow._expression import structure
from masterflow._expression.graph import Program
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.operations import Form
from masterflow._expression.switches import switches
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.cubature.crossings import crossings
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._sources import Continuous, Flat, Gaussian

_COUNTS = (13, 19, 29, 43, 65, 97, 145, 217, 325, 487, 731, 1097)  # nodes a piece, by level
_MOST_GRID_NODES = 2**15  # in one piece of all sources
_MOST_GRID_DIMENSIONS = 3  # with more, only the coarsest grid would fit
_SOBOL_COUNTS = (2**9, 2**11, 2**13, 2**15)  # by level
_SEARCH_LEVELS = 5  # where only the search for the switches is refined; found by trial
_FAR_SCORES = (10, 14, 22, 37)  # normal scores; the tail beyond the last is about 1e-300
_LEAST_TAIL = 1e-320  # has a finite quantile, which 0 has not
_ROUNDING = 1e-12  # of a break, relative to its size


@attrs.frozen(eq=False, slots=False)
class Switch:
    """A form, as a program with one output, whose sign or whole part the rule reads."""

    form: Program
    rounds: bool  # it switches at every whole number, and not just at 0

    @classmethod
    def all_of(cls, program: Program, sources: Collection[int]) -> "list[Switch]":
        """Those that these sources move, in a program that is `in_sign_form`."""
        inputs, nodes = program.nodes()
        found = []
        for position in switches(program, sources):
            node = nodes[position]
            form = node.operands[0] + (0.5 if node.name == "rint" else 0.0)
            found.append(cls(Program.of(inputs, [form]), node.name != "sign"))
        return found

    @functools.cached_property
    def reads(self) -> set[int]:
        """The inputs on which it depends."""
        return structure.used_inputs(self.form)

    def is_affine(self, inputs: set[int]) -> bool:
        """Whether it is the sign of an affine function of these inputs together."""
        is_polynomial = not inputs & structure.non_polynomial_inputs(self.form)
        return is_polynomial and not self.rounds and structure.degree(self.form, inputs) <= 1

    def is_multiplied(self, k: int) -> bool:
        """Whether an input multiplies input k, whose coefficient might then vanish."""
        masks = structure.dependencies(self.form)
        for _, instruction in self.form.body():
            if structure.form_of(instruction) is Form.PRODUCT:
                left, right = instruction.operands
                if masks[left] and masks[right] and (masks[left] | masks[right]) >> k & 1:
                    return True
        return False

    def values(self, rows: Floats, k: int, z: Floats | float) -> Floats:
        """The form, with z for input k."""
        shape = np.broadcast_shapes(rows.shape[1:], np.shape(z))
        return np.asarray(evaluate(self.form, [*rows[:k], z, *rows[k + 1 :]], shape)[0])


@attrs.frozen(eq=False, slots=False)
class _Integral:
    """One source, with the switches that read no later one."""

    position: int
    source: Continuous
    switches: dict[Switch, bool]  # with whether each is affine in the source
    is_read: bool  # other than through these switches

    @functools.cached_property
    def _scale(self) -> float:
        return float(abs(self.source.quantile(np.array([0.25, 0.75]))).sum())

    def _margin(self, z: Floats) -> Floats:
        """A distance from a break that rounding does not cross."""
        return _ROUNDING * (abs(z) + self._scale)

    def _affine_root(self, switch: Switch, rows: Floats) -> Floats:
        """By the secant through 0, as (sample, 1)."""
        at_zero = switch.values(rows, self.position, 0.0)

        def secant(z: Floats | float) -> Floats:
            return z * at_zero / (at_zero - switch.values(rows, self.position, z))

        root = secant(self._scale)
        is_far = abs(root) > 100 * self._scale  # then the slope has lost digits
        if is_far.any():
            better = secant(root)
            root = np.where(is_far & np.isfinite(better), better, root)
        return root[:, None]

    def _searched_roots(self, switch: Switch, rows: Floats, known: Floats, count: int) -> Floats:
        """As (sample, root). It looks over the whole law, and on either side of known breaks."""
        tails = scipy.special.ndtr(-np.append(np.linspace(0.05, 8, 2 * count), _FAR_SCORES))
        nodes = np.union1d(self.source.quantile(tails), self.source.upper_quantile(tails))
        nodes = nodes[np.isfinite(nodes)]
        known = np.clip(known, nodes[0], nodes[-1])
        margin = self._margin(known)
        grid = np.hstack([np.tile(nodes, (len(known), 1)), known - margin, known + margin])

        def form(z: Floats, sample: Integers) -> Floats:
            return switch.values(rows[:, sample], self.position, z)

        return crossings(form, np.sort(grid), whole_numbers=switch.rounds)

    def _ends(self, rows: Floats, count: int) -> Floats:
        """The ends of the pieces, as (sample, end)."""
        ends = np.tile([-np.inf, np.inf], (rows.shape[1], 1))
        for switch, is_affine in self.switches.items():
            if is_affine:
                roots = self._affine_root(switch, rows)
            else:
                roots = self._searched_roots(switch, rows, ends[:, 2:], count)
            ends = np.hstack([ends, np.fmin(roots, np.inf)])  # NaN is no root
        return np.sort(ends)

    def _quantile(self, below: Floats, above: Floats) -> Floats:
        """The value with these chances below and above it, from the smaller of the two."""
        z = np.maximum(np.minimum(below, above), _LEAST_TAIL)
        is_low = below <= above
        z[is_low] = self.source.quantile(z[is_low])
        z[~is_low] = self.source.upper_quantile(z[~is_low])
        return z

    def _moved_inside(self, end: Floats, middle: Floats) -> Floats:
        margin = self._margin(end)
        return np.where(np.isinf(end), end, end + np.clip((middle - end) / 2, -margin, margin))

    @np.errstate(all="ignore")
    def split(self, samples: Samples, count: int) -> Samples:
        """One sample for each piece. The source's row holds the log odds of u, and gets z."""
        ends = self._ends(samples.rows, count)
        spend(in_numpy(200, 0) + in_numpy(50, ends.size))
        below = self.source.below(ends)
        above = self.source.above(ends)
        mass = np.where(below[:, :-1] > 0.5, -np.diff(above), np.diff(below))
        is_sliver = np.diff(ends) < _ROUNDING * np.minimum(abs(ends[:, :-1]), abs(ends[:, 1:]))
        sample, piece = np.nonzero((mass > 0) & ~is_sliver)
        mass = mass[sample, piece]
        below = below[sample, piece]
        above = above[sample, piece + 1]
        samples = samples.take(sample, mass)
        z = self._quantile(below + mass / 2, above + mass / 2)
        if self.is_read:
            odds = np.exp(samples.rows[self.position])
            node = self._quantile(below + mass * odds / (1 + odds), above + mass / (1 + odds))
            # Rounding must not carry a node over the end of its piece.
            low = self._moved_inside(ends[sample, piece], z)
            high = self._moved_inside(ends[sample, piece + 1], z)
            node = np.clip(node, low, high)
            z = np.where(np.isfinite(node), node, z)
        samples.rows[self.position] = z
        return samples


def _integrals(program: Program, sources: dict[int, Continuous]) -> list[_Integral]:
    """From the outside in. Each switch is resolved by the innermost source that it reads."""
    unresolved = Switch.all_of(program, sources)
    read = structure.non_stepwise_inputs(program)
    left = sorted(sources.keys() & structure.used_inputs(program))

    def awkwardness(k: int) -> tuple[int, ...]:
        own = [switch for switch in unresolved if k in switch.reads]
        return (
            not own,
            sum(not switch.is_affine({k}) for switch in own),
            any(switch.is_multiplied(k) for switch in own),
            len(own),
            isinstance(sources[k], Flat),  # the ends of its range put kinks in the average
        )

    integrals = []
    while left:
        k = min(left, key=awkwardness)
        left.remove(k)
        own = {switch: switch.is_affine({k}) for switch in unresolved if k in switch.reads}
        integrals.append(_Integral(k, sources[k], own, k in read))
        for switch in own:
            unresolved.remove(switch)
            read |= structure.non_stepwise_inputs(switch.form)
    return integrals[::-1]


class IteratedQuadrature:
    """For a program `in_sign_form`, over some of its inputs. It has levels of growing accuracy."""

    def __init__(self, program: Program, sources: dict[int, Continuous]) -> None:
        self.program = program
        integrals = _integrals(program, sources)
        self._outer = [integral for integral in integrals if not integral.switches]
        self._inner = integrals[len(self._outer) :]
        self._read = [integral.position for integral in integrals if integral.is_read]
        self._outer_nodes = functools.cache(self._find_outer_nodes)
        self.branches = math.prod(1 + len(integral.switches) for integral in integrals)
        self.is_searched = not all(all(integral.switches.values()) for integral in integrals)
        self.is_sampled = len(self._read) > _MOST_GRID_DIMENSIONS
        self._sizes = [n ** len(self._read) for n in _COUNTS]  # nodes a branch, by level
        if self.is_sampled:
            self._sizes = list(_SOBOL_COUNTS)
        self.levels = sum(size <= _MOST_GRID_NODES for size in self._sizes)
        if not self._read:
            self.levels = _SEARCH_LEVELS if self.is_searched else 1

    def size(self, level: int) -> int:
        """About how many samples one point becomes."""
        return int(self._sizes[min(level, self.levels - 1)] * self.branches)

    def _integrated(self, samples: Samples, integrals: list[_Integral], level: int) -> Samples:
        count = _COUNTS[level]
        reach = min(1.1 + 0.6 * math.log(count), 4.6)  # more nodes reach further; found by trial
        for integral in integrals:
            if integral.is_read and not self.is_sampled:
                places = quadratures.log_odds(-reach, reach, count)
                samples = samples.times([integral.position], places)
            samples = integral.split(samples, count)
        return samples

    def _origin(self) -> Samples:
        """One sample, at which all inputs are 0."""
        return Samples(np.zeros(1, int), np.zeros((self.program.inputs, 1)), np.ones(1))

    def _find_outer_nodes(self, level: int) -> tuple[list[int], Quadrature]:
        """What is the same for every point: the sources with no switch, and Sobol's places u."""
        samples = self._origin()
        positions = [integral.position for integral in self._outer]
        if self.is_sampled:
            logits = [scipy.special.logit] * len(self._read)
            places = quadratures.sobol(logits, _SOBOL_COUNTS[level], seed=level)
            samples = samples.times(self._read, places)
            positions = list({*positions, *self._read})
        _, rows, weights = self._integrated(samples, self._outer, level)
        normal = [x.position for x in self._outer if isinstance(x.source, Gaussian)]
        if self.is_sampled and 0 < len(normal) < len(weights) / 4:  # make their covariance exact
            z = rows[normal]
            rows[normal] = np.linalg.solve(np.linalg.cholesky(z * weights @ z.T), z)
        return positions, Quadrature(rows[positions], weights)

    def expand(self, samples: Samples, level: int) -> Samples:
        """Fill in the sources. The rows of the samples are the inputs of the program."""
        level = min(level, self.levels - 1)
        return self._integrated(samples.times(*self._outer_nodes(level)), self._inner, level)

    def outputs(self, samples: Samples, level: int) -> Samples:
        """As `expand`, but the rows become the outputs of the program."""
        owner, rows, weights = self.expand(samples, level)
        return Samples(owner, evaluate(self.program, rows, owner.shape), weights)

    def quadrature(self, level: int) -> Quadrature:
        """With a row for each input, where the switches read nothing but the sources."""
        return Quadrature(*self.expand(self._origin(), level)[1:])
