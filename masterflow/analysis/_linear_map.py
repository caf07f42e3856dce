"""How fast the linearised rule ``v <- (I + gain dQ/ds) v`` grows, by simulating it.

After each step v is rescaled to length 1, and the logarithm of the factor is added up. The mean of
that sum gives Lyapunov's exponent. Rare runs carry the mean of ``|v|**k``, so for that the members
are weighted by it and resampled (Vanneste, 2010).
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._dynamics.mean_field import MeanField
from masterflow._dynamics.roots import ROUNDING
from masterflow._errors import UnsupportedError
from masterflow._expression.affine import reverse_program
from masterflow._expression.graph import Node, Program, as_node
from masterflow._expression.traced import Traced
from masterflow._model.layout import Layout
from masterflow._model.schedules import Constant
from masterflow._moments.affine_rule import AffineRule
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem, Request
from masterflow._simulation.block import Block
from masterflow._simulation.programs import Carried, programs_of
from masterflow._simulation.simulator import Simulator
from masterflow._sources import Gaussian, RandomGraph
from masterflow._sources.stream import stretches_of
from masterflow.analysis._noisy_root import Estimate, noisy_root

# These were found by trial.
_RUNS = 8  # for an exponent; few and long, since each must forget its first direction
_FIRST_STEPS = 2**11
_POPULATIONS = 8  # for a moment
_FIRST_MEMBERS = 256  # in each
_MANY_COMPONENTS = 32  # past which there are fewer
_FIRST_ROUNDS = 48  # of resampling, in which the weights scatter by
_SCATTER = 0.5
_FEWEST_CARRIERS = 8  # effective members of a population, below which it misses the mean
_MOST_DENSE = 512  # components of the norm; with more it is diagonal
_MOST_AVERAGED = 128  # components whose mean Jacobian is found
_FLOOR = 1e-6  # the least weight of a direction in it, over the mean weight


def _rescaled(layout: Layout, idle: Floats, carried: Carried) -> Carried:
    """With v of length 1 and across the ``idle`` rows; and then the sum of log(length)."""
    parts = len(layout.shapes)
    v: list[Any] = [Traced(x) for x in carried.new[:parts]]
    if len(idle):
        whole = np.concatenate([x.reshape(-1) for x in v])
        v = [*layout.split(whole - (idle @ whole) @ idle).values()]
    length = np.sqrt(sum((x * x).sum() for x in v) + 1e-300)
    total = Node("input")
    new = [*((x / length).node for x in v), *carried.new[parts:], total + np.log(length).node]
    return Carried([*carried.first, as_node(0.0)], [*carried.old, total], new)


class LinearMap:
    """That of a traced rule at a point. Each estimate has fresh random numbers."""

    def __init__(self, problem: Problem, point: Floats) -> None:
        whole_step = attrs.evolve(problem, summand_graph=problem.increment_graph, batch=1)
        self.rule = AffineRule.of(whole_step).linearised(point)
        self._problem = attrs.evolve(problem, increment_graph=self.rule.graph)
        graph = Program.of(self.rule.state, [])
        self._request = Request(verb="stationary", quantities=problem.layout, graph=graph)
        is_small = problem.size <= _MOST_AVERAGED
        self.jacobian = MeanField(problem, point, 1).jacobian(point) if is_small else None
        rescaled = functools.partial(_rescaled, problem.layout, self._idle())
        self._programs = programs_of(self._problem, self._request, rescaled)
        self._first_steps = max(_FIRST_STEPS, 16 * problem.increment_graph.delay)
        self._seeds = itertools.count()
        self._rng = np.random.default_rng(0)

    def _idle(self) -> Floats:
        """As rows, the directions on which no step depends. They would keep every rate at 0."""
        if self.jacobian is None or not np.isfinite(self.jacobian).all():
            return np.zeros((0, self._problem.size))
        null = scipy.linalg.null_space(self.jacobian, ROUNDING).T
        is_idle = (
            abs(self._kicks @ null.T).max(initial=0) <= 1e3 * ROUNDING * abs(self._kicks).max()
        )
        return null if is_idle and len(null) < self._problem.size else null[:0]

    @functools.cached_property
    def _kicks(self) -> Floats:
        """Samples of ``w' dQ/ds``, for standard normal w, as rows."""
        graph = self.rule.graph
        reverse = reverse_program(self.rule.q, self.rule.state, *self.rule.sources)
        feeds = {graph.given + k: x for k, x in graph.feeds.items()}
        sampled = RandomGraph(reverse, (Gaussian(),) * graph.given + graph.sources, feeds)
        size = self._problem.size
        steps = 256 if size <= _MOST_DENSE else max(2**17 // size, 4)
        return np.hstack([x.reshape(32 * steps, -1) for x in stretches_of(sampled, 32, steps, 0)])

    @functools.cached_property
    def _norm(self) -> Floats:
        """R, or its diagonal, such that ``|R v|**2`` is about ``E |dQ/ds v|**2``.

        Any norm has the same rates. This one weighs a direction by the kicks that it causes, so
        directions that hardly move do not hide those that grow.
        """
        rows = self._kicks
        size = self._problem.size
        floor = _FLOOR * np.sum(rows**2) / size or 1.0
        if size <= _MOST_DENSE:
            return np.asarray(np.linalg.cholesky(rows.T @ rows + floor * np.eye(size)).T)
        return np.asarray(np.sqrt(np.sum(rows**2, axis=0) + floor))

    def _started(self, gains: Floats, members: int) -> Callable[[int], tuple[Block, Floats]]:
        """A function that takes so many steps, and gives the growth of each ``log |R v|``."""
        problem = attrs.evolve(self._problem, schedules=tuple(map(Constant, gains)))
        request = attrs.evolve(self._request, is_trial=True)
        simulator = Simulator(problem, request, next(self._seeds), members, self._programs)
        block = simulator.start(slice(0, members))
        block.state[:] = self._rng.normal(size=block.state.shape)
        norm = self._norm

        def size() -> Floats:
            spend(members * PRODUCT * norm.size + in_numpy(8, block.state.size))
            v = norm @ block.state if norm.ndim > 1 else norm[:, None] * block.state
            return np.asarray(block.rows[-1] + np.log(np.vecdot(v.T, v.T) + 1e-300) / 2)

        def advance(steps: int) -> tuple[Block, Floats]:
            before = size()
            end = block.step + steps
            while block.step < end:
                simulator.advance(block, min(end - block.step, simulator.steps_at_once(block)))
            growth = size() - before
            if np.isnan(growth).any():
                raise UnsupportedError("The slope of the rule is inf or NaN for some datum.")
            return block, growth

        return advance

    def exponent(self, gains: Floats, effort: int) -> Estimate:
        """Lyapunov's, for gains by part.

        Beside a direction that stays, a finite run is biased by up to half the scatter between
        runs. So that scatter is the uncertainty, and not the standard error.
        """
        steps = effort * self._first_steps
        advance = self._started(gains, _RUNS)
        advance(steps // 4)
        growth = advance(steps)[1]
        return Estimate(growth.mean() / steps, (growth.std(ddof=1) + 1) / steps)

    def limit(
        self, gains: Callable[[float], Floats], start: float, safe: Callable[[], float | None]
    ) -> Estimate:
        """The gain at which the exponent turns positive. ``gains`` gives those of the parts.

        If the runs below it do not shrink either, some direction is too slow for them to judge, and
        may grow. So the uncertainty reaches down to a gain that is known to be ``safe``. Failing
        that, it reaches to where the mean length of the others grows, whose bursts kick the slow
        one. There, their exponent is minus half the variance of a step's growth.
        """

        def exponent(gain: float, effort: int) -> Estimate:
            return self.exponent(gains(gain), effort)

        (gain, error), effort = noisy_root(exponent, start, (1e-6 * start, 1e9 * start))
        if not 0 < gain < np.inf:
            return Estimate(gain, error)
        below = exponent(np.clip(gain - 2 * error, gain / 2, 0.8 * gain), effort)
        if below.value < -below.uncertainty:
            return Estimate(gain, error)
        if (least := safe()) is not None:
            return Estimate(gain, max(error, gain - least))
        above = exponent(gain + 3 * error, effort)
        variance = above.uncertainty**2 * effort * self._first_steps
        return Estimate(gain, error + min(3 * error * variance / (2 * max(above)), gain))

    @np.errstate(all="ignore")
    def moment_rate(self, gains: Floats, k: float, effort: int) -> Estimate:
        """The growth of ``log E |v|**k`` in a step, over k. It is the exponent at k = 0."""
        fewer = np.clip(self._problem.size / _MANY_COMPONENTS, 1, 4)  # the weights are more alike
        members = int(_FIRST_MEMBERS * math.sqrt(effort) / fewer)
        rounds = int(_FIRST_ROUNDS * math.sqrt(effort) * max(k / 2, 1))
        advance = self._started(gains, _POPULATIONS * members)
        steps = 1
        while k * advance(steps)[1].std() < _SCATTER * 0.7 and steps < _FIRST_STEPS:
            steps *= 2
        logs = np.zeros((rounds, _POPULATIONS))
        crowding = np.zeros(rounds)
        for n in range(rounds):
            block, growth = advance(steps)
            growth = k * growth.reshape(_POPULATIONS, members)
            weights = np.exp(growth - growth.max(axis=1, keepdims=True))
            total = weights.sum(axis=1, keepdims=True)
            logs[n] = growth.max(axis=1) + np.log(total[:, 0] / members)
            weights /= total
            crowding[n] = np.sum(weights**2) / _POPULATIONS
            # Systematic resampling. A copy keeps its own stream, and so takes another way.
            ends = np.floor(members * weights.cumsum(axis=1) + self._rng.random((_POPULATIONS, 1)))
            ends[:, -1] = members
            copies = np.diff(ends.clip(max=members), prepend=0).astype(int).ravel()
            block.rows[:] = block.rows.take(np.repeat(np.arange(len(copies)), copies), axis=1)
            spend(in_numpy(30, len(copies)) + in_numpy(3, block.rows.size))
        late = slice(rounds // 4, None)
        if crowding[late].mean() > 1 / _FEWEST_CARRIERS:
            return Estimate(np.nan, np.nan)
        sums = logs[late].sum(axis=0)
        # The product of the mean weights is unbiased, so its logarithm is low by half its variance.
        # It is lower still where single members have outweighed a whole population.
        pooled = scipy.special.logsumexp(logs[late], b=1 / logs[late].size)
        bias = max(sums.var(ddof=1) / 2, len(logs[late]) * pooled - sums.mean() - sums.std())
        unit = k * steps * len(logs[late])
        return Estimate((sums.mean() + bias) / unit, (sums.std(ddof=1) + bias) / unit)
