"""Whether means and covariances stay bounded at constant gains, and where they settle.

Both questions come down to ``damping x - L x = b``, where L gives the change of the first or of the
second moments in a step. GMRES (Saad and Schultz, 1986) solves that without writing L out. Its
preconditioner is the same equation for the mean slope alone, whose solution is a sum over steps.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._expression.affine import HUGE
from masterflow._moments.entries import Map
from masterflow._moments.equations import CentralMoments, Equations
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.doubling import doubled, doublings
from masterflow._numerics.matrices import Matrix, fastest, log_radius, slowest_rate

NEUTRAL = 1e-11  # growth in a step below this is rounding, along a continuum of fixed points
MAX_UNKNOWNS = 2_000  # whose matrix is written out; it is factorised in about a second
_ROUNDING = 1e-14  # of the change in a step

# All the others were found by trial.
# A solve is damped by a share of the slowest rate. A direction that nothing moves then keeps its
# start, and its rounding grows by no more than the inverse.
_DAMPING_BESIDE_NEUTRAL = 1e-4
_NEGLIGIBLE_DAMPING = 1e-11
_LEAST_GROWTH_BESIDE_NEUTRAL = 1e-9  # that can be told from the rounding in such a direction
_SOLVED = 1e-12  # a relative residual
_USABLE = 1e-6  # likewise
_FEW_UNKNOWNS = 100  # for which elimination is faster than GMRES
_KRYLOV_LENGTHS = (20, 60, 300, 300)  # of the successive cycles of GMRES
_KRYLOV_NUMBERS = 2**26  # in the basis of one cycle
_MOST_PULL = 100.0  # of one component on another, in natural units, over the most on itself


def damping_for(rate: float, has_neutral: bool) -> float:
    """For the solves that lead to a stationary law."""
    return rate * (_DAMPING_BESIDE_NEUTRAL if has_neutral else _NEGLIGIBLE_DAMPING)


class ConstantGains:
    """The equations at some gains. A direction is *neutral* if the mean slope does not move it."""

    def __init__(self, equations: Equations, gains: Floats) -> None:
        self._equations = equations
        self._entries = equations.entries
        self._moves = equations.moves
        self._gains = gains
        self.change = fastest(scipy.sparse.diags_array(gains) @ equations.slope)  # of the mean
        self._strongest = abs(self.change.diagonal()).max()
        self._units = self._natural_units()
        self.rate, self.has_neutral = slowest_rate(self._balanced(self.change))

    @property
    def rounding(self) -> float:
        """What it can add to a variance in a step `towards_rest`, over the squared mean."""
        if not self.has_neutral:
            return 0.0
        pull = abs(self._balanced(self.change)).sum(axis=1).max()
        return float(_ROUNDING * pull**2 / damping_for(self.rate, True))

    def _squared_pull(self, variances: Floats) -> Any:
        """The diagonal of ``E[G A diag(variances) A' G]``, for the random slope A."""
        second = np.outer(self._moves.long_run, self._entries.of_diagonal(variances))
        change = self._equations.second_change(second, HUGE * self._gains)
        return self._entries.diagonal(change).sum(axis=0) / HUGE**2

    def _natural_units(self) -> Floats:
        """Those in which no component pulls on another far more strongly than any on itself."""
        squares = np.ones(self._entries.size)
        for _ in range(8 if self._strongest else 0):
            pulls = self._squared_pull(squares) / (_MOST_PULL * self._strongest) ** 2
            needed = np.maximum(squares, pulls)
            if np.ptp(np.log(needed / squares)) < 1:
                break
            squares = needed
        return np.sqrt(squares)

    def _balanced(self, matrix: Matrix) -> Matrix:
        diagonal = scipy.sparse.diags_array
        return diagonal(1 / self._units) @ matrix @ diagonal(self._units)

    def _preconditioner(self, degree: int, damping: float) -> Map:
        """The damped sum of all later images under the mean slope, by Smith's doubling (1968)."""
        entries = self._entries
        identity = fastest(scipy.sparse.eye_array(entries.size))
        changes = doublings(self.change, doubled)
        mixings = doublings(fastest(self._moves.transition.T), lambda x: fastest(x @ x))
        levels = []
        for k, (change, mixing) in enumerate(zip(changes, mixings, strict=True)):
            step = change + identity
            # Later terms have died out, or else they are blowing up.
            if damping * 2.0**k >= 10 or not 1e-3 < abs(self._balanced(step)).max() < 1e6:
                break
            sandwich = entries.sandwich([(step, step)]) if degree == 2 else None
            levels.append((np.exp(-damping * 2.0**k) * mixing, step, sandwich))

        def apply(total: Floats) -> Floats:
            spend(len(levels) * (in_numpy(12, total.size) + PRODUCT * total.size * entries.size))
            for mixing, step, sandwich in levels:
                total = total + mixing @ (sandwich(total) if sandwich else (step @ total.T).T)
            return entries.symmetric(total) if degree == 2 else total

        return apply

    def _damped(self, degree: int, damping: float) -> Map:
        """From x to ``damping x - L x``."""
        change = self._equations.second_change if degree == 2 else self._equations.first_change
        return lambda x: damping * x - change(x, self._gains)

    def _solver(self, degree: int, damping: float) -> Callable[[Floats, Floats], Floats]:
        """From b, and the sizes of x, to the x with ``damping x - L x = b``."""
        share = 1e-2 if self.has_neutral else 1e-5  # or the preconditioner would amplify rounding
        precondition = self._preconditioner(degree, share * self.rate)
        damped = self._damped(degree, damping)
        project: Map = self._entries.symmetric if degree == 2 else np.asarray

        def solve(source: Floats, sizes: Floats) -> Floats:
            apply = _in_units(lambda x: precondition(damped(x)), sizes)
            goal = precondition(source) / sizes
            unit = abs(goal).max() or 1.0
            goal /= unit
            for x in _gmres(apply, goal, rtol=_SOLVED):
                residual = abs(apply(x) - goal).max() / (1 + abs(x).max())
                if residual < 10 * _SOLVED:
                    break
            return unit * x * sizes if residual < _USABLE else _eliminated(damped, source, project)

        return solve

    def mean_growth(self) -> float:
        """The logarithm of the factor by which the mean grows in a step."""
        if self._moves.states == 1:
            return log_radius(self.change)
        size = self._entries.size
        kept = np.flatnonzero(np.repeat(self._moves.long_run, size) > 0)
        if len(kept) > MAX_UNKNOWNS:
            raise UnsupportedError(
                f"The components times the states of the chain are {len(kept):,}. The growth of "
                f"the mean is found for at most {MAX_UNKNOWNS:,}."
            )
        units = (np.eye(1, self._moves.states * size, k).reshape(-1, size) for k in kept.tolist())
        images = [self._equations.first_change(x, self._gains).take(kept) for x in units]
        return log_radius(np.transpose(images))

    def square_growth(self) -> float:
        """Negative if the second moments stay bounded, and continuous through that limit.

        By Lyapunov's theorem they grow more slowly than a damping just if the damped response to a
        positive definite source is positive definite. Any such source will do, so a rough solve
        decides it. The damping is tiny, and lets a neutral direction count as stable.
        """
        entries = self._entries
        is_chain = self._moves.states > 1
        growth = 0.0 if is_chain else self.mean_growth()
        if growth > 1e3 * _NEGLIGIBLE_DAMPING * self.rate + 1e-15:
            return 2 * growth / self.rate  # a square grows at least twice as fast as its mean
        is_visited = self._moves.long_run > 0
        source = np.outer(is_visited, entries.of_diagonal(np.ones(entries.size)))
        units = entries.outer(self._units, self._units)

        def spectrum(x: Floats) -> Floats:
            return np.hstack([np.linalg.eigvalsh(y).ravel() for y in entries.blocks(x[is_visited])])

        speed = abs(self._equations.second_change(source * units, self._gains) / units).max()
        if not speed:
            return -1.0
        is_slow = self.has_neutral or self.rate < _LEAST_GROWTH_BESIDE_NEUTRAL
        least = _LEAST_GROWTH_BESIDE_NEUTRAL if is_slow else _ROUNDING
        least *= max(speed, self._strongest, 0.1 if is_chain else 0.0)
        for damping in (least, 100 * least):  # the first may meet a rate of growth
            for response, residual in self._responses(source, damping, units):
                values = speed * spectrum(response)
                rounding = _ROUNDING * abs(values).max()
                # Then it is the exact response to another source that is positive definite.
                if abs(spectrum(residual)).max() < 0.5 + 100 * rounding:
                    is_growing = values.min() < -rounding
                    return float(NEUTRAL - 1 / values.min() if is_growing else -1 / values.max())
        raise _unsolved()

    def _responses(
        self, source: Floats, damping: float, units: Floats
    ) -> Iterator[tuple[Floats, Floats]]:
        """Ever better second moments with ``damping x - L x = source``, and their residuals."""
        damped = _in_units(self._damped(2, damping), units)
        if source.size > _FEW_UNKNOWNS:
            precondition = _in_units(self._preconditioner(2, damping), units)
            iterates = _gmres(lambda x: damped(precondition(x)), source, rtol=0, atol=1e-2)
            for x in map(precondition, iterates):
                if np.isfinite(x).all():
                    yield x, damped(x) - source
        if source.size <= MAX_UNKNOWNS:
            x = _eliminated(damped, source, self._entries.symmetric)
            yield x, damped(x) - source

    def stable_components(self) -> Array:
        """Of an unstable model: those that read only components which are stable on their own."""
        feeds = np.column_stack([self._squared_pull(x) != 0 for x in np.eye(self._entries.size)])
        reads = np.isfinite(scipy.sparse.csgraph.shortest_path(feeds))
        is_stable = np.zeros(len(reads), bool)
        for is_read in np.unique(reads, axis=0):
            if is_read.all():
                continue
            if ConstantGains(self._equations, self._gains * is_read).square_growth() < 0:
                is_stable |= is_read
        return is_stable

    def towards_rest(self, start: CentralMoments, degree: int) -> Iterator[CentralMoments]:
        """Implicit steps of the moments up to a degree, each far longer than their relaxation."""
        entries = self._entries
        damping = damping_for(self.rate, self.has_neutral)
        shares = self._moves.long_run
        now = start._replace(shares=shares, second=np.outer(shares, start.second.sum(axis=0)))
        solvers = [self._solver(k + 1, damping) for k in range(degree)]
        spread = self._units
        while True:
            earlier = now.first
            first = earlier + solvers[0](self._equations.changes(now, self._gains)[0], self._units)
            shift = first.sum(axis=0)
            now = now._replace(mean=now.mean + shift, first=first - np.outer(shares, shift))
            if degree == 2:
                # The second moments before this step are taken about the new mean too.
                recentring = entries.outer(np.outer(shares, shift) - 2 * earlier, shift[None])
                source = self._equations.changes(now, self._gains)[1]
                source += damping * entries.symmetric(recentring)
                second = now.second + solvers[1](source, entries.outer(spread, spread))
                now = now._replace(second=second)
                # The next solve measures its errors in these standard deviations.
                natural = np.sqrt(abs(entries.diagonal(second).sum(axis=0))) / self._units
                spread = self._units * np.maximum(natural, 1e-4 * natural.max() or 1.0)
            yield now


def _in_units(apply: Map, units: Floats) -> Map:
    return lambda x: apply(x * units) / units


def _gmres(apply: Map, goal: Floats, **tolerances: Any) -> Iterator[Floats]:
    """Ever better solutions of ``apply(x) = goal``, which may have any shape."""
    operator = scipy.sparse.linalg.LinearOperator(
        (goal.size, goal.size), lambda x: apply(x.reshape(goal.shape)).ravel(), dtype=float
    )
    x = None
    for length in _KRYLOV_LENGTHS:
        restart = min(length, _KRYLOV_NUMBERS // goal.size + 5)
        x, _ = scipy.sparse.linalg.gmres(
            operator, goal.ravel(), x, restart=restart, maxiter=1, **tolerances
        )
        yield x.reshape(goal.shape)


def _eliminated(apply: Map, goal: Floats, project: Map) -> Floats:
    """The solution of ``apply(x) = goal`` within the range of a projection, by elimination."""
    if goal.size > MAX_UNKNOWNS:
        raise _unsolved()
    units: Any = np.eye(goal.size).reshape(-1, *goal.shape)
    pairs = zip(units, map(project, units), strict=True)
    matrix = np.reshape([apply(kept) + (x - kept) for x, kept in pairs], (goal.size, -1))
    factors, pivots, _ = scipy.linalg.lapack.dgetrf(matrix.T)
    # At a stability limit it may be singular.
    factors[np.diag(factors.diagonal() == 0)] = 1e-17 * abs(matrix).max()
    return project(scipy.linalg.lu_solve((factors, pivots), goal.ravel()).reshape(goal.shape))


def _unsolved() -> ConvergenceError:
    return ConvergenceError(
        "The linear equations for the moments are too large and ill-conditioned to solve. "
        "Standardise the inputs, or use evolve."
    )
