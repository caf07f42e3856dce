"""Moment equations by search: substitute one step, average, and add each monomial that appears.

That is the method of Douglas and Pan (1995) for delay lines, whose taps are correlated with the
weights. It gives one explicit matrix, so it also serves fourth moments and very long runs.
"""

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy

from masterflow._cost import PRODUCT, PYTHON_CALL, in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._expression.affine import degrees
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._moments.atoms import Nodes
from masterflow._moments.polynomials import (
    Polynomial,
    PolynomialStep,
    plus,
    powers,
    times,
    variable,
)
from masterflow._moments.relaxation import damping_for
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.matrices import (
    dense,
    factorised,
    fastest,
    log_radius,
    slowest_rate,
    sparse,
)
from masterflow._problem.problem import followed
from masterflow._sources.sources import Filter, Signal, is_stationary

MAX_MOMENTS = 10_000  # monomials times the states of a chain
_TERMS_PER_MOMENT = 200  # products that the search may take, for each moment that it may have
_HIGHEST_POWER = 48
_LAST_BITS = 2.0**-51
_MULTIPLIED, _SQUARED = 24, 400  # the most moments for which steps are composed as matrices


def require_moments(count: int, most: int = MAX_MOMENTS) -> None:
    """Refuse more."""
    if count > most:
        raise UnsupportedError(
            f"The moment equations need more than {most:,} moments, or too many terms in them. "
            "With white input, a delay line may have 5 taps."
        )


def monomials(size: int, degree: int) -> list[Polynomial]:
    """All of one degree in the state."""
    require_moments(math.comb(size + degree - 1, degree))
    chosen = itertools.combinations_with_replacement(range(size), degree)
    return [{sum(map(variable, own)): 1.0} for own in chosen]


class Hierarchy:
    """The unknowns are the means of monomials, each times the indicator of a state of the chain."""

    def __init__(
        self, step: PolynomialStep, wanted: Sequence[Polynomial], most: int = MAX_MOMENTS
    ) -> None:
        self.step, self.states, self._most, self._work = step, step.moves.states, most, 0
        gains = (variable(step.carried + int(k)) for k in step.problem.layout.owners)
        moved = (
            plus({variable(k): 1.0}, times({gain: 1.0}, q))
            for k, (gain, q) in enumerate(zip(gains, step.q, strict=True))
        )
        self._next, self._products = [*moved, *step.following], {0: {0: 1.0}}
        self._numbers: dict[int, int] = {0: 0}
        self.monomials = [0]
        try:
            read = self._collected(map(step.averaged, wanted))
            terms = self._collected(map(self._image, self.monomials))
        except UnsupportedError as refusal:
            raise self._blamed() or refusal from None
        origins, targets, count = step.moves.origins, step.moves.targets, len(self.monomials)
        self.readout: Any = scipy.sparse.csr_array((len(wanted), count * self.states))
        for (_, chained), entries in read.items():
            means = np.bincount(origins, step.by_move(chained), self.states)
            self.readout += scipy.sparse.kron(
                _matrix(entries, len(wanted), count), means[None], "csr"
            )
        self._terms: dict[int, Any] = {
            0: -scipy.sparse.eye_array(count * self.states, format="csr")
        }
        for (gain, chained), entries in terms.items():
            mixing = scipy.sparse.csr_array(
                (step.by_move(chained), (targets, origins)), (self.states,) * 2
            )
            own = scipy.sparse.kron(_matrix(entries, count, count), mixing, "csr")
            self._terms[gain] = self._terms.get(gain, 0) + own
        self.degrees: Integers = np.repeat([step.degree([x]) for x in self.monomials], self.states)

    def nudged(self) -> "Hierarchy":
        """The same equations, with each entry moved in its last bits. A whole number is exact."""
        other, rng = copy.copy(self), np.random.default_rng(0)
        other._terms = {gain: x.copy() for gain, x in self._terms.items()}
        for matrix in other._terms.values():
            is_rounded = matrix.data % 1 != 0
            matrix.data *= 1 + _LAST_BITS * rng.choice([-1, 1], matrix.nnz) * is_rounded
        return other

    def _blamed(self) -> UnsupportedError | None:
        """If the state is multiplied by signals, and a recursive filter is among them."""
        rule = self.step.rule
        signals = [node for node, x in rule.sources.items() if isinstance(x, Signal)]
        moving, filtered = degrees(rule.q, rule.state), degrees(rule.q, signals)
        products = (x for x in moving if x.name == "multiply" and moving[x] and filtered[x])
        term, needed = next(products, None), rule.graph.needed.values()
        if term is None or not any(isinstance(x, Filter) and len(x.a) > 1 for x in needed):
            return None
        text = rule.problem.formula(term, [*rule.state, *rule.sources])
        return UnsupportedError(
            f"The moment equations do not close: in the term {text}, a recursive filter brings in "
            "ever higher powers of the past."
        )

    def _number(self, monomial: int) -> int:
        if monomial not in self._numbers:
            self._numbers[monomial] = len(self.monomials)
            self.monomials.append(monomial)
            is_high = any(power > _HIGHEST_POWER for _, power in powers(monomial))
            require_moments(len(self.monomials) * self.states + self._most * is_high, self._most)
            self._number(monomial - monomial % variable(self.step.size))  # for its start
        return self._numbers[monomial]

    def _collected(self, rows: Iterable[Polynomial]) -> dict[tuple[int, int], list[Any]]:
        """The entries of a matrix for each monomial in the gains and the chain's coefficients."""
        found: dict[tuple[int, int], list[Any]] = defaultdict(list)
        gains, coefficients = variable(self.step.carried), variable(self.step.first_coefficient)
        for row, polynomial in enumerate(rows):
            for monomial, x in polynomial.items():
                low = monomial % coefficients
                if x:
                    key = low // gains, monomial - low
                    found[key].append((x, row, self._number(low % gains)))
        return found

    def _times(self, a: Polynomial, b: Polynomial) -> Polynomial:
        self._work += len(a) * len(b)
        spend(PYTHON_CALL * (2 + len(a) * len(b) / 10))
        require_moments(self._work // _TERMS_PER_MOMENT, self._most)
        return times(a, b)

    def _product(self, monomial: int) -> Polynomial:
        """After a step."""
        if monomial not in self._products:
            k = next(powers(monomial))[0]
            self._products[monomial] = self._times(
                self._product(monomial - variable(k)), self._next[k]
            )
        return self._products[monomial]

    def _image(self, monomial: int) -> Polynomial:
        """Its mean after a step."""
        step, own = self.step, monomial % variable(self.step.size)
        image = step.averaged(self._times(self._product(own), self._product(monomial - own)))
        if (batch := step.problem.batch) == 1:
            return image
        # Two factors see the same datum of a minibatch one time in `batch`.
        factors = [step.averaged(self._next[k]) for k, n in powers(monomial) for _ in range(n)]
        assert len(factors) <= 2
        apart = functools.reduce(times, factors, {0: 1.0})
        return plus(apart, plus(image, apart, -1.0), 1 / batch)

    def _factors(self, gains: Floats) -> Floats:
        """Of the terms, from gains as (step, part)."""
        own = (
            math.prod(gains[:, k] ** n for k, n in powers(x)) + 0 * gains[:, 0] for x in self._terms
        )
        return np.column_stack([*own])

    def change(self, gains: Floats) -> Any:
        """The matrix of one step, less the identity. Gains are by part."""
        terms = zip(self._factors(gains[None])[0], self._terms.values(), strict=True)
        return sparse(sum(factor * x for factor, x in terms))

    def block(self, gains: Floats, degree: int) -> Any:
        """That of `change` for the moments of one degree, which no higher one feeds."""
        own = np.flatnonzero(
            (self.degrees == degree) & np.resize(self.step.moves.long_run > 0, len(self.degrees))
        )
        return self.change(gains)[own][:, own]

    def growth(self, gains: Floats, degree: int) -> float:
        """The logarithm of the factor by which the moments of one degree grow in a step."""
        block = self.block(gains, degree)
        return log_radius(block) if block.shape[0] else -math.inf

    def _start_of_state(self) -> tuple[dict[int, float], Nodes]:
        step, graph = self.step, self.step.problem.start_graph
        inputs = graph.program.nodes()[0]
        outputs = graph.program.inline(inputs)
        sources: dict[Any, Any] = dict(zip(inputs, graph.sources, strict=True))
        nodes = Nodes.of(outputs, sources, max(int(self.degrees.max()), 1))
        values = (evaluate_rows(graph.program, nodes.values) - step.origin).T
        own = {x % variable(step.size) for x in self.monomials}
        return {
            x: np.sum(nodes.weights * math.prod(values[k] ** n for k, n in powers(x))) for x in own
        }, nodes

    def start(self, is_settled: bool = False) -> Floats:
        """The unknowns at step 0; or, if the data are settled, as they are in the long run."""
        means, self.start_nodes = self._start_of_state()
        return self._beside_data(means, is_settled)

    def white(self) -> Floats:
        """The second moments of a state with unit covariance, and 0 for all others."""
        squares = {2 * variable(k): 1.0 for k in range(self.step.size)}
        return self._beside_data(defaultdict(float, squares), True)

    def _beside_data(self, means: dict[int, float], is_settled: bool) -> Floats:
        """For a state with these moments that is independent of the data."""
        step, shares = self.step, self.step.moves.long_run
        data, others = np.zeros(len(self.degrees)), np.flatnonzero(self.degrees == 0)[self.states :]
        data[: self.states] = shares
        if len(others):
            change = self._terms[0][others]
            data[others] = scipy.sparse.linalg.spsolve(-change[:, others].tocsc(), change @ data)
        table = data.reshape(-1, self.states)
        if not is_settled and not all(map(is_stationary, step.rule.chains.values())):
            if len(step.rule.chains) > 1 and len(others):
                raise UnsupportedError(
                    "Beside filtered data, several chains must all start in their stationary laws."
                )
            table = np.outer(table.sum(axis=1), step.moves.initial)
        rows = []
        for monomial in self.monomials:
            memory = monomial - (own := monomial % variable(step.size))
            is_filled = is_settled or all(
                step.is_stationary[k - step.size] for k, _ in powers(memory)
            )
            rows.append(means[own] * is_filled * table[self._numbers[memory]])
        return np.concatenate(rows)

    def towards_rest(self, gains: Floats, degree: int) -> Iterator[Floats]:
        """As for `Relaxation`, up to some degree."""
        change, now = self.change(gains), self.start(is_settled=True)
        own = np.flatnonzero((self.degrees > 0) & (self.degrees <= degree))
        damping, rows = damping_for(*slowest_rate(self.block(gains, 1))), change[own]
        solve = factorised(damping * scipy.sparse.eye_array(len(own)) - rows[:, own])
        while True:
            now = now.copy()
            now[own] += solve(rows @ now)
            yield now

    def evolve(self, steps: Integers) -> Iterator[Floats]:
        """The unknowns at increasing steps."""
        problem, now, count = self.step.problem, self.start(), len(self.degrees)
        if problem.is_steady and count <= _SQUARED:
            doubled = [dense(self.change(problem.gains(np.zeros(1, int))[0]))]
            for gap in np.diff(steps, prepend=0).tolist():
                spend(in_numpy(6 + 2 * gap.bit_count(), count**2 / 8))
                while len(doubled) < gap.bit_length():
                    spend(PRODUCT * count**3)
                    doubled.append(2 * doubled[-1] + doubled[-1] @ doubled[-1])
                for k in (k for k in range(gap.bit_length()) if gap >> k & 1):
                    now = now + doubled[k] @ now
                yield now
            return
        terms, wanted = fastest(scipy.sparse.vstack([*self._terms.values()])), set(steps.tolist())
        if 0 in wanted:
            yield now
        for piece in followed(int(steps[-1]), 2**12, "ExactMoments"):
            factors = self._factors(problem.gains(np.arange(piece.start, piece.stop)))
            each = PRODUCT * 4 * count**3 if count <= _MULTIPLIED else in_numpy(5, terms.size / 4)
            spend(len(factors) * each)
            ends = steps[(steps > piece.start) & (steps < piece.stop)]
            for end, own in zip(
                [*ends, piece.stop], np.split(factors, ends - piece.start), strict=True
            ):
                if count <= _MULTIPLIED and len(own) > 8:
                    now = (
                        now
                        + _composed(np.tensordot(own, dense(terms).reshape(-1, count, count), 1))
                        @ now
                    )
                else:
                    for row in own:
                        now = now + row @ (terms @ now).reshape(-1, count)
                if end in wanted:
                    yield now


def _matrix(entries: list[Any], rows: int, columns: int) -> Any:
    values, *places = zip(*entries, strict=True)
    return scipy.sparse.csr_array((values, tuple(places)), (rows, columns))


def _composed(changes: Floats) -> Floats:
    """The change over all of several steps, pair by pair."""
    while len(changes) > 1:
        later, earlier = changes[1::2], changes[: len(changes) - 1 : 2]
        changes = np.concatenate([earlier + later + later @ earlier, changes[2 * len(later) :]])
    return np.asarray(changes[0])
