"""The step of the moments: of each mode, and of the small parts.

With the gains a, the mean step E[Q | s] and its noise N,

    m <- m + a E Q,        C <- Cov(s + a E[Q | s]) + a N a.

The mean of an input is a constant vector. Along it the noise moves all modes together, and c pulls
them back together. So the deviation of each row along such a *direction* e is a small part of its
own, xi. A mode's covariance is e Cov(xi) e, plus a rest that takes the step above without them.
"""

import functools
import itertools
from collections.abc import Sequence

import attrs

from masterflow._expression.affine import substituted
from masterflow._expression.graph import Node, new_inputs
from masterflow._modes.forms import NOTHING, ONE, ZERO, Kind, Linear, Noisy, times, total
from masterflow._modes.reading import Reading


class Moments:
    """Of some scalars of the state: their means, their variances, then the other covariances."""

    def __init__(self, means: Sequence[Node], forms: Sequence[Linear]) -> None:
        self.forms = forms
        self.count = len(forms)
        self.variables = variables = [next(iter(x.slopes)) for x in forms]
        self.random = [k for k, x in enumerate(variables) if x.kind is Kind.STATE]
        self.pairs = [(k, k) for k in range(self.count)]
        self.pairs += itertools.combinations(self.random, 2)
        self.inputs = [*means, *new_inputs(len(self.pairs))]
        for (j, k), node in zip(self.pairs, self.inputs[self.count :], strict=True):
            variables[j].covariances[variables[k]] = node
            variables[k].covariances[variables[j]] = node

    def moved(
        self, drifts: Sequence[Linear], gains: Sequence[Node]
    ) -> tuple[list[Node], list[Node]]:
        """The means and the covariances after the mean step."""
        new = [s + x.scaled(a) for s, x, a in zip(self.forms, drifts, gains, strict=True)]
        return [x.unshifted for x in new], [new[j].covariance(new[k]) for j, k in self.pairs]


class MomentStep:
    """That of the `modes`, and of the `small` parts, which end with the xi."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._rows = rows = len(reading.mode.large)
        self._along = list(reading.deviations)  # the row and the direction of each xi
        self.modes = Moments(reading.mode.state[:rows], reading.state[:rows])
        forms = [*reading.state[rows:], *reading.deviations.values()]
        means = [x.mean.operands[0] for x in reading.deviations.values()]
        self.small = Moments([*reading.mode.state[rows:], *means], forms)
        self._parts = len(reading.state) - rows
        self.projections: dict[Node, Node] = {}  # sums over the modes within a step, with terms
        self._projected = functools.cache(self._new_projection)

    def _new_projection(self, term: Node, directions: frozenset[Node], power: int = 1) -> Node:
        if term is ZERO:
            return ZERO
        node = Node("input")
        own = [e for e in self._reading.directions if e in directions]
        self.projections[node] = functools.reduce(times, own * power, term)
        return node

    def _between(self, e: Node, term: Node, f: Node) -> Node:
        """The sum of ``e term f`` over the modes."""
        return self._projected(term, frozenset([e, f]), 1 + (e is f))

    def _split(self, q: Noisy, drift: Linear) -> tuple[Noisy, dict[Node, Noisy]]:
        """The noise of a row that is left to each mode, and the step of each of its xi."""
        rest = list(q.terms)
        steps = {}
        for e in self._reading.directions:
            steady = NOTHING
            for (row, f), deviation in self._reading.deviations.items():
                slope = drift.slopes.get(self.modes.variables[row], ZERO)
                steady += deviation.scaled(self._between(e, slope, f))
            terms = []
            for k, term in enumerate(q.terms):
                if term.white is None and not term.sign:
                    share = self._projected(term.factor.mean, frozenset([e]))
                    terms.append(attrs.evolve(term, factor=Linear(share)))
                    left = rest[k].factor + Linear(-share * e, is_long=True)
                    rest[k] = attrs.evolve(term, factor=left)
            steps[e] = Noisy(steady, tuple(terms))
        # A sign or a running square turns the shared noise out of the directions. What is left of
        # it is then neither independent of the xi nor free of their pull, so a twin doubles it.
        wider = 1 + self._reading.stein.doubt
        rest = [
            x if x is whole else attrs.evolve(x, factor=x.factor.scaled(wider))
            for x, whole in zip(rest, q.terms, strict=True)
        ]
        return Noisy(NOTHING, tuple(rest)), steps

    def _in_a_mode(self, covariances: Sequence[Node]) -> list[Node]:
        """``e Cov(xi) e`` for each pair of rows, from the covariances of the small parts."""
        terms: dict[tuple[int, int], list[Node]] = {pair: [] for pair in self.modes.pairs}
        for (j, k), entry in zip(self.small.pairs, covariances, strict=True):
            if j >= self._parts:
                (r, e), (s, f) = self._along[j - self._parts], self._along[k - self._parts]
                terms[r, s].append(e * f * (2 * entry if r == s and j != k else entry))
        return [*map(total, terms.values())]

    def __call__(self, q: Sequence[Noisy], gains: Sequence[Node]) -> list[Node]:
        """The inputs of both after a step, given Q and the gain for each scalar of the state."""
        stein = self._reading.stein
        rows = self._rows
        drifts = [*map(stein.drift, q[:rows])]
        rests, steps = zip(*map(self._split, q, drifts), strict=True)
        noises = {
            (j, k): times(gains[j] * gains[k], stein.noise(rests[j], rests[k]))
            for j, k in self.modes.pairs
        }

        small_q = [*q[rows:], *(steps[row][e] for row, e in self._along)]
        own = [*gains[rows:], *(gains[row] for row, _ in self._along)]
        small_means, small = self.small.moved([*map(stein.drift, small_q)], own)
        small_means[self._parts :] = [ZERO] * len(self._along)  # the modes carry the mean
        for n, (j, k) in enumerate(self.small.pairs):
            terms = [small[n], times(own[j] * own[k], stein.noise(small_q[j], small_q[k]))]
            if j >= self._parts:
                (r, e), (s, f) = self._along[j - self._parts], self._along[k - self._parts]
                terms.append(self._between(e, noises[r, s], f))
            small[n] = total(terms)

        means, spreads = self.modes.moved(drifts, gains[:rows])
        before = self._in_a_mode(self.small.inputs[self.small.count :])
        entries = zip(self.modes.inputs[rows:], before, strict=True)
        spreads = substituted(spreads, {x: x - own for x, own in entries if own is not ZERO})
        left = total([ONE, *(-e * e for e in self._reading.directions)])
        terms_of = zip(spreads, noises.values(), self._in_a_mode(small), strict=True)
        covariances = [total([x, times(left, noise), shared]) for x, noise, shared in terms_of]
        return means + covariances + small_means + small
