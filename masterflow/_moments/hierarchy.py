"""Moment equations by search: substitute one step, average, and add each monomial that appears.

That is the method of Douglas and Pan (1995) for delay lines, whose taps are correlated with the
weights. It gives one explicit matrix, so it also serves fourth moments and very long runs:

    x <- x + C(gains) x,

where x holds the means of the monomials, and C is a polynomial in the gains.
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
from masterflow._expression.structure import degrees
from masterflow._moments.affine_rule import AffineRule, start_of
from masterflow._moments.atoms import Nodes, law_of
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
from masterflow._numerics.doubling import binary_factors, composed, doubled, doublings
from masterflow._numerics.matrices import (
    Matrix,
    dense,
    factorised,
    fastest,
    log_radius,
    slowest_rate,
    sparse,
)
from masterflow._problem.problem import followed
from masterflow._sources import Filter, is_stationary

MAX_MOMENTS = 10_000  # monomials times the states of a chain; the search for them takes seconds
LAST_BITS = 2.0**-51  # a relative change of two units in the last place
TERMS_PER_MOMENT = 200  # products of terms that the search may take, for each allowed moment
_HIGHEST_POWER = 48  # of one variable; a search that passes it is taken to have no end
# The most moments for which it pays to multiply the matrices of steps; found by trial.
_MOST_COMPOSED = 24  # when the gains vary
MOST_DOUBLED = 400  # when they are constant


def require_moments(count: float, most: int = MAX_MOMENTS) -> None:
    """Refuse more."""
    if count > most:
        raise UnsupportedError(
            f"The moment equations need more than {most:,} moments, or too many terms in them. "
            "With white input, a delay line may have 5 taps."
        )


def monomials(size: int, degree: int) -> list[Polynomial]:
    """All of one degree in the state."""
    require_moments(math.comb(size + degree - 1, degree))
    choices = itertools.combinations_with_replacement(range(size), degree)
    return [{sum(map(variable, factors)): 1.0} for factors in choices]


def _blame_filter(rule: AffineRule) -> None:
    """Refuse by name a product of the state with signals, if a recursive filter is among them."""
    if any(isinstance(x, Filter) and len(x.a) > 1 for x in rule.signals.values()):
        in_state = degrees(rule.q, rule.state)
        in_signals = degrees(rule.q, rule.signals)
        for term in in_state:
            if term.name == "multiply" and in_state[term] and in_signals[term]:
                raise UnsupportedError(
                    f"The moment equations do not close: in the term {rule.formula(term)}, a "
                    "recursive filter brings in ever higher powers of the past."
                ) from None


class _Search:
    """Numbers the monomials as they appear, and writes polynomials as rows over them."""

    def __init__(self, step: PolynomialStep, most: int) -> None:
        self.monomials = [0]
        self.numbers = {0: 0}
        self._step = step
        self._most = most
        self._work = 0  # products of terms
        gains = step.first_gain + step.rule.problem.layout.owners
        moved = [
            plus({variable(k): 1.0}, times({variable(gain): 1.0}, step.q[k]))
            for k, gain in enumerate(gains.tolist())
        ]
        self._next = moved + step.next_memory  # of each variable
        self._products = {0: {0: 1.0}}

    def _number(self, monomial: int) -> int:
        if monomial not in self.numbers:
            self.numbers[monomial] = len(self.monomials)
            self.monomials.append(monomial)
            count = len(self.monomials) * self._step.moves.states
            is_endless = any(n > _HIGHEST_POWER for _, n in powers(monomial))
            require_moments(math.inf if is_endless else count, self._most)
            self._number(monomial - self._step.in_state(monomial))  # its start needs this one
        return self.numbers[monomial]

    def entries(self, rows: Iterable[Polynomial]) -> dict[tuple[int, int], list[Any]]:
        """(value, row, column), for each monomial in the gains and in the chain's coefficients."""
        found: dict[tuple[int, int], list[Any]] = defaultdict(list)
        first_gain = variable(self._step.first_gain)
        first_coefficient = variable(self._step.first_coefficient)
        for row, polynomial in enumerate(rows):
            for monomial, x in polynomial.items():
                if x:
                    rest = monomial % first_coefficient
                    gains, carried = divmod(rest, first_gain)
                    found[gains, monomial - rest].append((x, row, self._number(carried)))
        return found

    def matrix(self, entries: list[Any], rows: int, chain: Matrix) -> Matrix:
        """With a copy of a matrix over the chain's states for each entry."""
        values, i, j = zip(*entries, strict=True)
        matrix: Matrix = scipy.sparse.csr_array(
            (np.array(values), (i, j)), (rows, len(self.monomials))
        )
        return scipy.sparse.kron(matrix, chain, "csr")

    def _times(self, a: Polynomial, b: Polynomial) -> Polynomial:
        self._work += len(a) * len(b)
        spend(PYTHON_CALL * (2 + len(a) * len(b) / 10))
        require_moments(self._work // TERMS_PER_MOMENT, self._most)
        return times(a, b)

    def product(self, monomial: int) -> Polynomial:
        """Its value after a step."""
        if monomial not in self._products:
            k, _ = next(powers(monomial))
            others = self.product(monomial - variable(k))
            self._products[monomial] = self._times(others, self._next[k])
        return self._products[monomial]

    def image(self, monomial: int) -> Polynomial:
        """Its mean after a step."""
        step = self._step
        state = step.in_state(monomial)
        image = step.averaged(self._times(self.product(state), self.product(monomial - state)))
        batch = step.rule.problem.batch
        if batch == 1:
            return image
        # Two factors see the same datum of a minibatch one time in `batch`.
        factors = [step.averaged(self._next[k]) for k, n in powers(monomial) for _ in range(n)]
        assert len(factors) <= 2
        apart = functools.reduce(times, factors, {0: 1.0})
        return plus(apart, plus(image, apart, -1.0), 1 / batch)


class Hierarchy:
    """The unknowns are the means of monomials, each times the indicator of a state of the chain.

    ``readout`` takes them to the means of the wanted polynomials.
    """

    def __init__(
        self, step: PolynomialStep, wanted: Sequence[Polynomial], most: int = MAX_MOMENTS
    ) -> None:
        search = _Search(step, most)
        try:
            read = search.entries(map(step.averaged, wanted))
            terms = search.entries(map(search.image, search.monomials))  # a list that grows
        except UnsupportedError:
            _blame_filter(step.rule)
            raise
        self.step = step
        self._numbers = search.numbers
        self.degrees = np.repeat([step.degree([x]) for x in self._numbers], step.moves.states)
        self.readout: Matrix = sum(
            search.matrix(entries, len(wanted), step.mixing(chained).sum(axis=1)[None])
            for (_, chained), entries in read.items()
        )
        self._read = read
        self._search = search
        # The matrices of C, by the monomial in the gains.
        self._terms: dict[int, Matrix] = defaultdict(int)
        self._terms[0] = -scipy.sparse.eye_array(len(self.degrees), format="csr")
        for (gains, chained), entries in terms.items():
            self._terms[gains] += search.matrix(entries, len(self._numbers), step.mixing(chained).T)

    @functools.cached_property
    def arrivals(self) -> Matrix:
        """As ``readout``, with a row for each state of the chain after the step."""
        return sum(
            self._search.matrix(entries, self.readout.shape[0], self.step.mixing(chained).T)
            for (_, chained), entries in self._read.items()
        )

    def after_a_step(self, gains: Floats) -> list[Polynomial]:
        """Each monomial, not yet averaged over the data. Gains are by part."""
        first_gain = variable(self.step.first_gain)
        found = []
        for monomial in self._numbers:
            stepped: Polynomial = defaultdict(float)
            for term, x in self._search.product(monomial).items():
                own = term % variable(self.step.first_coefficient) // first_gain
                factor = math.prod(gains[k] ** n for k, n in powers(own))
                stepped[term - own * first_gain] += x * factor
            found.append(stepped)
        return found

    def nudged(self) -> "Hierarchy":
        """The same equations, with each entry moved in its last bits. A whole number is exact."""
        other = copy.copy(self)
        other._terms = copy.deepcopy(self._terms)
        rng = np.random.default_rng(0)
        for matrix in other._terms.values():
            is_rounded = matrix.data % 1 != 0
            matrix.data *= 1 + LAST_BITS * rng.choice([-1, 1], matrix.nnz) * is_rounded
        return other

    def _factors(self, gains: Floats) -> Floats:
        """Of the terms, as (step, term), from gains as (step, part)."""
        ones = np.ones(len(gains))
        return np.column_stack(
            [math.prod((gains[:, k] ** n for k, n in powers(x)), start=ones) for x in self._terms]
        )

    def change(self, gains: Floats) -> Matrix:
        """The matrix C. Gains are by part."""
        terms = zip(self._factors(gains[None])[0], self._terms.values(), strict=True)
        return sparse(sum(factor * x for factor, x in terms))

    def block(self, gains: Floats, degree: int) -> Matrix:
        """That of C for the moments of one degree, which no higher one feeds."""
        is_visited = np.tile(self.step.moves.long_run > 0, len(self._numbers))
        kept = np.flatnonzero((self.degrees == degree) & is_visited)
        return self.change(gains)[kept][:, kept]

    def growth(self, gains: Floats, degree: int) -> float:
        """The logarithm of the factor by which the moments of one degree grow in a step."""
        block = self.block(gains, degree)
        return log_radius(block) if block.shape[0] else -math.inf

    @functools.cached_property
    def first_states(self) -> Nodes:
        """The law of the start."""
        return law_of(*start_of(self.step.rule.problem), int(self.degrees.max()))

    def start(self, is_settled: bool = False) -> Floats:
        """The unknowns at step 0; or with the data as they are in the long run."""
        law = self.first_states
        values = (law.values - self.step.origin).T
        means = {
            x: np.sum(law.weights * math.prod(values[k] ** n for k, n in powers(x)))
            for x in set(map(self.step.in_state, self._numbers))
        }
        return self._beside_data(means, is_settled)

    def white(self) -> Floats:
        """The second moments of a state with unit covariance, and 0 for all others."""
        return self._beside_data({2 * variable(k): 1.0 for k in range(self.step.size)}, True)

    def _beside_data(self, means: dict[int, float], is_settled: bool) -> Floats:
        """The unknowns for a state that has these moments, and is independent of the data."""
        step = self.step
        states = step.moves.states
        data = np.zeros(len(self.degrees))
        data[:states] = step.moves.long_run
        in_memory = np.flatnonzero(self.degrees == 0)[states:]
        if len(in_memory):
            change = self._terms[0][in_memory]
            matrix = -change[:, in_memory].tocsc()
            data[in_memory] = scipy.sparse.linalg.spsolve(matrix, change @ data)
        table = data.reshape(-1, states)
        if not is_settled and not all(map(is_stationary, step.rule.chains.values())):
            if len(step.rule.chains) > 1 and len(in_memory):
                raise UnsupportedError(
                    "Beside filtered data, several chains must all start in their stationary laws."
                )
            table = np.outer(table.sum(axis=1), step.moves.initial)
        rows = []
        for monomial in self._numbers:
            state = step.in_state(monomial)
            memory = monomial - state
            # A signal that is not stationary starts with zeros in its memory.
            is_filled = is_settled or all(
                step.is_stationary[k - step.size] for k, _ in powers(memory)
            )
            mean = means.get(state, 0.0) if is_filled else 0.0
            rows.append(mean * table[self._numbers[memory]])
        return np.concatenate(rows)

    def towards_rest(self, gains: Floats, degree: int) -> Iterator[Floats]:
        """Implicit steps of the moments up to a degree, each far longer than their relaxation."""
        now = self.start(is_settled=True)
        moving = np.flatnonzero((self.degrees > 0) & (self.degrees <= degree))
        rows = self.change(gains)[moving]
        damping = damping_for(*slowest_rate(self.block(gains, 1)))
        solve = factorised(damping * scipy.sparse.eye_array(len(moving)) - rows[:, moving])
        while True:
            now = now.copy()
            now[moving] += solve(rows @ now)
            yield now

    def evolve(self, steps: Integers) -> Iterator[Floats]:
        """The unknowns at increasing steps."""
        is_doubled = self.step.rule.problem.is_steady and len(self.degrees) <= MOST_DOUBLED
        return self._by_doubling(steps) if is_doubled else self._by_steps(steps)

    def _by_doubling(self, steps: Integers) -> Iterator[Floats]:
        now = self.start()
        gaps = np.diff(steps, prepend=0).tolist()
        levels = max(gaps).bit_length()
        spend(PRODUCT * len(now) ** 3 * levels)
        first = dense(self.change(self.step.rule.problem.gains(np.zeros(1, int))[0]))
        changes = list(itertools.islice(doublings(first, doubled), levels))
        for gap in gaps:
            spend(in_numpy(6 + 2 * gap.bit_count(), len(now) ** 2 / 8))
            for change in binary_factors(gap, changes):
                now = now + change @ now
            yield now

    def _by_steps(self, steps: Integers) -> Iterator[Floats]:
        now = self.start()
        count = len(now)
        terms = fastest(scipy.sparse.vstack([*self._terms.values()]))
        is_small = count <= _MOST_COMPOSED
        cost = PRODUCT * 4 * count**3 if is_small else in_numpy(5, terms.size / 4)  # of a step
        wanted = set(steps.tolist())
        if 0 in wanted:
            yield now
        for piece in followed(int(steps[-1]), 2**12, "ExactMoments"):
            factors = self._factors(
                self.step.rule.problem.gains(np.arange(piece.start, piece.stop))
            )
            spend(len(factors) * cost)
            ends = steps[(steps > piece.start) & (steps < piece.stop)]
            stretches = np.split(factors, ends - piece.start)
            for end, stretch in zip([*ends, piece.stop], stretches, strict=True):
                if is_small and len(stretch) > 8:
                    changes = stretch @ dense(terms).reshape(-1, count**2)
                    now = now + composed(changes.reshape(-1, count, count)) @ now
                else:
                    for row in stretch:
                        now = now + row @ (terms @ now).reshape(-1, count)
                if end in wanted:
                    yield now
