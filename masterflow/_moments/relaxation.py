"""Whether moments stay bounded, and where they settle."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._expression.affine import HUGE
from masterflow._moments.entries import Map
from masterflow._moments.equations import Equations, Moments
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import Matrix, fastest, log_radius, slowest_rate

# A solve is damped by this share of the slowest rate. A direction that nothing moves then keeps its
# start, and its rounding grows by no more than the inverse.
BESIDE_NEUTRAL, NEGLIGIBLE = 1e-4, 1e-11
NEUTRAL = 1e-11  # growth in a step below this is rounding, along a continuum of fixed points
MAX_MEANS = 2_000  # unknowns whose matrix is written out
_SOLVED, _USABLE = 1e-12, 1e-6  # relative residuals
_BESIDE_STILL = 1e-9  # the slowest growth that shows beside a direction that nothing moves
_FEW_UNKNOWNS = 100  # these are found by elimination
_KRYLOV_LENGTHS, _KRYLOV_NUMBERS = (20, 60, 300, 300), 2**26


def damping_for(rate: float, has_neutral: bool) -> float:
    """For the solves that lead to a stationary law."""
    return rate * (BESIDE_NEUTRAL if has_neutral else NEGLIGIBLE)


class Relaxation:
    """The equations at constant gains."""

    def __init__(self, equations: Equations, gains: Floats) -> None:
        self.equations, self.gains = equations, gains
        self.change = fastest(scipy.sparse.diags_array(gains) @ equations.slope)
        self.units = self._natural_units()
        self.rate, self.has_neutral = slowest_rate(self._balanced(self.change))

    @property
    def rounding(self) -> float:
        """What it can add to a variance in a step `towards_rest`, over the squared mean."""
        pull = abs(self._balanced(self.change)).sum(axis=1).max()
        return float(1e-14 * pull**2 / damping_for(self.rate, True) * self.has_neutral)

    def _squared_pull(self, squares: Floats) -> Floats:
        """``E[A diag(squares) A']``, for the random slope A of a step."""
        equations = self.equations
        diagonal = equations.entries.of(scipy.sparse.diags_array(squares, format="csr"))
        pull = equations.spread(np.outer(equations.moves.long_run, diagonal), HUGE * self.gains)
        return np.asarray(pull / HUGE / HUGE)

    def _natural_units(self) -> Floats:
        """Those in which no component pulls on another far more strongly than any on itself."""
        entries = self.equations.entries
        squares, most = np.ones(entries.size), 1e4 * abs(self.change.diagonal()).max() ** 2
        for _ in range(8 * bool(most)):
            needed = entries.diagonal(self._squared_pull(squares)).sum(axis=0) / most
            if np.ptp(np.log(np.maximum(needed / squares, 1))) < 1:
                break
            squares = np.maximum(squares, needed)
        return np.sqrt(squares)

    def _balanced(self, matrix: Matrix) -> Matrix:
        scale = scipy.sparse.diags_array
        return scale(1 / self.units) @ matrix @ scale(self.units)

    def _sum_over_steps(self, degree: int, damping: float) -> Map:
        """The damped sum of all later images under the mean slope, by Smith's doubling."""
        moves, entries, levels = self.equations.moves, self.equations.entries, []
        change, mixing, steps = self.change, fastest(moves.transition.T), 1.0
        while damping * steps < 10:
            whole = change + fastest(scipy.sparse.eye_array(entries.size))
            if not 1e-3 < abs(self._balanced(whole)).max() < 1e6:
                break
            sandwich = entries.sandwich([(whole, whole)]) if degree == 2 else None
            levels.append((np.exp(-damping * steps) * mixing, whole, sandwich))
            change, mixing, steps = (
                2 * change + change @ change,
                fastest(mixing @ mixing),
                2 * steps,
            )

        def apply(total: Floats) -> Floats:
            spend(len(levels) * (in_numpy(12, total.size) + PRODUCT * total.size * entries.size))
            for mixing, whole, sandwich in levels:
                total = total + mixing @ (sandwich(total) if sandwich else (whole @ total.T).T)
            return entries.symmetric(total) if degree == 2 else total

        return apply

    def solver(self, degree: int, damping: float) -> Callable[[Floats, Floats], Floats]:
        """From b, and the sizes of x, to the x with ``damping x - change(x) = b``."""
        share = 1e-2 if self.has_neutral else 1e-5  # or it would amplify rounding
        equations, precondition = self.equations, self._sum_over_steps(degree, share * self.rate)
        change = equations.spread if degree == 2 else equations.drift

        def solve(source: Floats, sizes: Floats) -> Floats:
            def apply(flat: Floats) -> Floats:
                x = flat.reshape(source.shape) * sizes
                return (precondition(damping * x - change(x, self.gains)) / sizes).ravel()

            goal, count = (precondition(source) / sizes).ravel(), source.size
            if not (unit := abs(goal).max()):
                return np.zeros(source.shape)
            operator = scipy.sparse.linalg.LinearOperator((count, count), apply, dtype=float)
            x, goal = np.zeros(count), goal / unit
            for length in _KRYLOV_LENGTHS:
                restart = min(length, _KRYLOV_NUMBERS // count + 5)
                x, _ = scipy.sparse.linalg.gmres(
                    operator, goal, x, rtol=_SOLVED, restart=restart, maxiter=1
                )
                if (residual := abs(apply(x) - goal).max() / (1 + abs(x).max())) < 10 * _SOLVED:
                    break
            if residual < _USABLE:
                return np.asarray(unit * x.reshape(source.shape) * sizes)
            if count > MAX_MEANS:
                raise _unsolved()
            projected: Map = equations.entries.symmetric if degree == 2 else np.asarray
            return _directly(lambda x: damping * x - change(x, self.gains), source, projected)

        return solve

    def mean_growth(self) -> float:
        """The logarithm of the factor by which the mean grows in a step."""
        moves, size = self.equations.moves, self.equations.entries.size
        if moves.states == 1:
            return log_radius(self.change)
        is_kept = np.repeat(moves.long_run > 0, size)
        if (count := is_kept.sum()) > MAX_MEANS:
            raise UnsupportedError(
                f"The components times the states of the chain are {count:,}. The growth of the "
                f"mean is found for at most {MAX_MEANS:,}."
            )
        units = (np.arange(len(is_kept)) == k for k in np.flatnonzero(is_kept))
        images = [self.equations.drift(1.0 * x.reshape(-1, size), self.gains) for x in units]
        return log_radius(np.reshape(images, (len(images), -1))[:, is_kept].T)

    def square_growth(self) -> float:
        """Negative if the second moments stay bounded, and continuous through that limit.

        By Lyapunov's theorem they grow more slowly than a damping just if the damped response to a
        positive definite source is positive definite. Any such source will do, so a rough solve
        decides it. The damping is tiny, and lets a direction that nothing moves count as stable.
        """
        equations, entries, rate = self.equations, self.equations.entries, self.rate
        is_chain, is_visited = equations.moves.states > 1, equations.moves.long_run > 0
        if not is_chain and (growth := self.mean_growth()) > 1e3 * NEGLIGIBLE * rate + 1e-15:
            return 2 * growth / rate
        source = np.outer(
            is_visited, entries.of(scipy.sparse.eye_array(entries.size, format="csr"))
        )
        units = entries.outer(self.units, self.units)
        if not (speed := abs(equations.spread(source * units, self.gains) / units).max()):
            return -1.0
        least = _BESIDE_STILL if self.has_neutral or rate < _BESIDE_STILL else 1e-14
        least *= max(speed, abs(self.change.diagonal()).max(), 0.1 * is_chain)

        def spectrum(x: Floats) -> Floats:
            return np.hstack([np.linalg.eigvalsh(y).ravel() for y in entries.blocks(x[is_visited])])

        for damping in (least, 100 * least):  # the first may meet a rate of growth
            for response, residual in self._responses(source, damping):
                rounding = 1e-14 * abs(values := speed * spectrum(response)).max()
                if abs(spectrum(residual)).max() < 0.5 + 100 * rounding:
                    is_growing = values.min() < -rounding
                    return float(NEUTRAL - 1 / values.min() if is_growing else -1 / values.max())
        raise _unsolved()

    def _responses(self, source: Floats, damping: float) -> Iterator[tuple[Floats, Floats]]:
        """Ever dearer stationary second moments in natural units, each with its residual."""
        entries, summed = self.equations.entries, self._sum_over_steps(2, damping)
        units, count, y = entries.outer(self.units, self.units), source.size, np.zeros(source.size)

        def apply(x: Floats) -> Floats:
            return damping * x - self.equations.spread(x * units, self.gains) / units

        def precondition(flat: Floats) -> Floats:
            return summed(flat.reshape(source.shape) * units) / units

        operator = scipy.sparse.linalg.LinearOperator(
            (count, count), lambda flat: apply(precondition(flat)).ravel(), dtype=float
        )
        for length in _KRYLOV_LENGTHS * (count > _FEW_UNKNOWNS):
            restart = min(length, _KRYLOV_NUMBERS // count + 5)
            y, _ = scipy.sparse.linalg.gmres(
                operator, source.ravel(), y, rtol=0, atol=1e-2, restart=restart, maxiter=1
            )
            if np.isfinite(x := precondition(y)).all():
                yield x, apply(x) - source
        if count <= MAX_MEANS:
            yield (x := _directly(apply, source, entries.symmetric)), apply(x) - source

    def towards_rest(self, start: Moments, with_second: bool) -> Iterator[Moments]:
        """Implicit steps, each far longer than the time in which the moments relax."""
        equations, entries = self.equations, self.equations.entries
        damping = damping_for(self.rate, self.has_neutral)
        shares = equations.moves.long_run
        now = Moments(start.mean, shares, start.first, np.outer(shares, start.second.sum(axis=0)))
        solve_first, solve_second = (self.solver(k, damping) for k in (1, 1 + with_second))
        sizes = entries.outer(self.units, self.units)
        while True:
            pushed = equations.forcing(now, self.gains)[0]
            first = now.first + solve_first(pushed, self.units)
            shift, second = first.sum(axis=0), now.second
            first -= np.outer(shares, shift)
            # The moments before this step, about the new mean.
            crossed = entries.outer(np.outer(shares, shift / 2) - now.first, shift[None])
            now = Moments(now.mean + shift, shares, first, second)
            if with_second:
                source = equations.forcing(now, self.gains)[1]
                source += 2 * damping * entries.symmetric(crossed)
                second = second + solve_second(source + equations.spread(second, self.gains), sizes)
                spread = np.sqrt(abs(entries.diagonal(second).sum(axis=0))) / self.units
                spread = self.units * np.maximum(spread, 1e-4 * spread.max() or 1.0)
                sizes = entries.outer(spread, spread)
            yield (now := now._replace(second=second))


def _directly(apply: Map, source: Floats, projected: Map) -> Floats:
    """By elimination, within the range of a projection."""
    units: Any = np.eye(source.size).reshape(-1, *source.shape)
    matrix = np.reshape([apply(own := projected(x)) + (x - own) for x in units], (source.size, -1))
    factors = scipy.linalg.lapack.dgetrf(matrix.T)[:2]  # at a limit it may be singular
    factors[0][np.diag(factors[0].diagonal() == 0)] = 1e-17 * abs(matrix).max()
    return projected(scipy.linalg.lu_solve(factors, source.ravel()).reshape(source.shape))


def _unsolved() -> ConvergenceError:
    return ConvergenceError(
        "The linear equations for the moments are too large and ill-conditioned to solve. "
        "Standardise the inputs, or use evolve."
    )
