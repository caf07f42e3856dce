"""How one step ``v <- (I + gain A(x)) v`` of a linearised rule makes the moments of v grow."""

import functools
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._averaging import Driver, JumpMoments, Outcomes, Samples, differences, sobol_nodes
from masterflow._errors import UnsupportedError
from masterflow._expansion.closure import Closure
from masterflow._expansion.truncation import MAX_MOMENTS
from masterflow._expression.graph import Node, Program, apply, new_inputs
from masterflow._numerics.arrays import Floats
from masterflow._numerics.series import polynomials as poly
from masterflow._problem import Problem
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Finite


def _log_radius(driver: Driver, blocks: Floats) -> float:
    """Of the map on (chain state, moment), from one matrix for each transition."""
    chain, size = driver.chain, blocks.shape[-1]
    whole = np.zeros((driver.states, size, driver.states, size))
    whole[driver.targets, :, chain.origins] = chain.transition.data[:, None, None] * blocks
    kept = np.concatenate(chain.classes)
    matrix = whole[kept][:, :, kept].reshape(len(kept) * size, -1)
    return float(np.log(abs(np.linalg.eigvals(matrix)).max() + 1e-300))


def _require_size(count: int) -> None:
    if count > MAX_MOMENTS:
        raise UnsupportedError(
            f"That needs {count:,} moments, past the limit of {MAX_MOMENTS:,}.",
            "Ask for a lower moment.",
        )


class PolynomialGrowth:
    """The moments of one degree, which close on themselves in any dimension."""

    def __init__(self, problem: Problem, point: Floats, degree: int) -> None:
        self.driver, self.top = Driver.of(problem.summand), poly.span(len(point), degree)
        _require_size(self.driver.states * poly.count(len(point), degree))
        pairs = self.driver.paired(point[None])
        function, powers = self.driver.function, range(1, degree + 1)
        jumps = JumpMoments(function, powers, pairs[:8], batch=problem.batch, linearised=True)
        self.closure = Closure(len(point), degree, jumps.derivatives)
        self.coefficients = Closure.flatten(jumps.at(pairs))[None]
        self.average = jumps.average

    def __call__(self, gains: Floats) -> float:
        """The logarithm of the factor by which they grow in a step."""
        changes = self.closure.changes(self.coefficients, gains[None])[0, :, self.top, self.top]
        return _log_radius(self.driver, np.eye(changes.shape[-1]) + changes)


@attrs.frozen(eq=False)
class _Slope:
    """The payload of a node that gives dQ/dw from the transition and just the sources it needs."""

    function: RandomMap
    point: float
    needed: list[int]
    others: Floats  # any values of all sources

    def on_rows(self, rows: Floats) -> Floats:
        transition, *values = rows.T
        nodes = np.repeat(self.others[:, None], transition.size, axis=1)
        nodes[self.needed] = np.reshape(values, (len(values), transition.size))
        # The transition becomes a source, so that each sample has its own.
        function = RandomMap(self.function.program, (Finite(1), *self.function.sources))
        nodes, point = np.vstack([transition.ravel(), nodes]), np.array([[self.point]])
        if function.is_opaque:
            at = functools.partial(function.values, nodes=nodes)
            return differences(at, point, 1, abs(at(point))).reshape(-1, 1)
        return function.series(point, nodes, 1)[:, 1].reshape(-1, 1)


class ScalarGrowth:
    """Any real moment of one component. Quadrature splits where ``1 + gain A`` changes sign."""

    def __init__(self, problem: Problem, point: Floats) -> None:
        self.driver = Driver.of(problem.increment)
        _require_size(self.driver.states)
        function, count = self.driver.function, len(problem.increment.sources)
        samples = sobol_nodes(function, 64).nodes if function.used else np.zeros((count, 2))
        whole = _Slope(function, point.item(), list(range(count)), samples[:, 0])
        transitions = np.arange(samples.shape[1]) * 7.0 % self.driver.chain.size

        def matters(k: int) -> bool:
            moved = np.where(np.arange(count)[:, None] == k, np.roll(samples, 1, axis=1), samples)
            before = whole.on_rows(np.vstack([transitions, samples]).T)
            return not np.allclose(
                whole.on_rows(np.vstack([transitions, moved]).T), before, 1e-9, 0
            )

        needed = [k for k in range(count) if k + function.given in function.finite or matters(k)]
        gain, transition, *sources = inputs = new_inputs(2 + count)
        call = Node(
            "call", (transition, *(sources[k] for k in needed)), attrs.evolve(whole, needed=needed)
        )
        factor = apply("absolute", 1.0 + gain * Node("item", (call,), 0))
        self.outcomes = Outcomes(RandomMap(Program.of(inputs, [factor]), function.sources, fixed=1))
        self.levels = range(min(self.outcomes.levels, 8))[-2:]
        self._factors = functools.lru_cache(maxsize=2)(self._sample)

    def _sample(self, gain: float, level: int) -> Samples:
        found = self.outcomes.at(self.driver.paired(np.array([[gain]])), level)
        return Samples.join([x._replace(owner=x.owner + rows.start) for rows, x in found])

    @np.errstate(divide="ignore", invalid="ignore")
    def __call__(self, gain: float, moment: float, level: int) -> float:
        """The logarithm of the growth of ``E |v|**moment``; at 0, Lyapunov's exponent."""
        owner, (factors,), weights = self._factors(gain, level)
        logs = np.log(np.maximum(factors, 1e-300))
        if not moment:
            return float(self.driver.chain.probabilities[owner] * weights @ logs)
        terms = moment * logs + np.log(weights)
        sums = np.bincount(owner, np.exp(terms - terms.max()))
        return float(terms.max()) + _log_radius(self.driver, sums[:, None, None].astype(float))


def first_root(growth: Any, start: float, ratio: float, largest: float) -> float:
    """Where a function first turns positive: 0 if it is so from the outset, and inf if never."""
    low = high = start
    while growth(low) > 0:
        high, low = low, low / 4
        if low < 1e-6 * start:
            return 0.0
    while growth(high) <= 0:
        low, high = high, high * ratio
        if high > largest:
            return np.inf
    return float(scipy.optimize.brentq(growth, low, high, xtol=1e-13 * low))
