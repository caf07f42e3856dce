"""What the past of dependent data adds to the noise and to the drift, about one state.

With ``e = gain * (Q - E Q)`` and ``M = 1 + gain * J``, the past has moved the state by
``h(n) = sum over k > 0 of M**(k - 1) e(n - k)``. So a step adds ``Cov e + M E[h e'] + E[e h'] M'``
to a covariance, and ``E[dQ/ds h]`` to the drift. At a small gain the first is Green and Kubo's sum
over all lags. `GreenKubo` finds that sum for a sparse chain of any size.
"""

import functools
import math
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._averaging import exact_nodes, sobol_nodes
from masterflow._cost import in_numpy, spend
from masterflow._dynamics.lyapunov import relaxation_time
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Problem
from masterflow._sources.lags import FOR_EVER, Lags, Transitions
from masterflow._sources.random_map import RandomMap
from masterflow._sources.record_error import STRETCHES, STUDENT
from masterflow._sources.sources import (
    Chain,
    Controlled,
    Cycle,
    Dependent,
    Finite,
    Flat,
    RandomGraph,
    Record,
)

MAX_DENSE = 2_000  # states of a chain
_MOST_NODES = 2**12  # of the independent sources, for one datum
# Standard errors. That of a noise is lower, since `Correction` puts a margin on it.
_OF_A_DRIFT, _OF_A_NOISE = STUDENT, 1.5


class Noise(NamedTuple):
    """Of one step. Each error is a stack of independent ones, whose squares add up."""

    covariance: Floats
    instant: Floats  # its diagonal, without the lags
    errors: Floats
    drift_errors: Floats


def has_history(problem: Problem) -> bool:
    """Whether its data are recorded or controlled. A `MarkovChain` has its own exact methods."""
    needed = problem.recorded_graph.needed.values()
    return any(isinstance(x, Cycle | Controlled) for x in needed)


@attrs.frozen(eq=False, slots=False)
class History:
    """For a graph from `recorded` with one dependent source, whose first outputs are Q.

    It evaluates about ``numbers`` outputs for one state, and so may use only part of a record.
    """

    graph: RandomGraph
    numbers: int
    is_once: bool = attrs.field(default=False, kw_only=True)  # whether a period is read just once

    @functools.cached_property
    def _place(self) -> int:
        """Of the dependent source."""
        kinds = Cycle, Chain, Controlled
        places = [k for k, x in self.graph.needed.items() if isinstance(x, kinds)]
        if len(places) != 1:
            raise UnsupportedError("The data come from several chains or trajectories.")
        return places[0]

    @property
    def source(self) -> Finite:
        """The dependent one."""
        source = self.graph.sources[self._place]
        assert isinstance(source, Finite)
        return source

    @property
    def error(self) -> float:
        """The relative sampling error of an average over the whole record."""
        return self.source.error if isinstance(self.source, Record) else 0.0

    @functools.cached_property
    def _function(self) -> RandomMap:
        return RandomMap.of(self.graph)

    @functools.cached_property
    def _samples(self) -> int:
        return max(self.numbers // self.graph.program.sizes[1], 2**11)

    @functools.cached_property
    def _rows(self) -> Integers:
        """The atoms that are used, as (stretch, step) for a record."""
        source = self.source
        is_whole = source.size <= (STRETCHES**2 if self.is_once else self._samples)
        if not isinstance(source, Cycle) or (type(source) is Cycle and is_whole):
            return np.arange(source.size)[None]
        spacing = source.size // STRETCHES
        length = min(spacing, self._samples // STRETCHES)
        return np.add.outer(spacing * np.arange(STRETCHES), np.arange(length))

    @functools.cached_property
    def _nodes(self) -> tuple[Floats, Floats]:
        """For all the sources, as (source, row, node); and the weights of the nodes."""
        function, rows = self._function, self._rows.ravel()
        own = next(k for k, x in enumerate(function.sources) if x is self.source)
        sources = (Finite(1) if x is self.source else x for x in function.sources)
        free = attrs.evolve(function, sources=tuple(sources))
        most = 2 ** int(math.log2(np.clip(self._samples / len(rows), 2, _MOST_NODES)))
        if exact := exact_nodes(free, 2, most):
            nodes, weights = np.repeat(exact.nodes[:, None], len(rows), axis=1), exact.weights
        else:  # each row has its own, with their mirror images, so that errors average out
            count = 2 ** math.ceil(math.log2(len(rows)))
            nodes = sobol_nodes(free, count * most, stretch=False).nodes
            nodes = np.concatenate(np.split(nodes.reshape(len(nodes), 2 * count, -1), 2, 1), 2)
            nodes = nodes[:, np.random.default_rng(0).permutation(count)[: len(rows)]]
            weights = np.full(most, 1 / most)
        nodes[own] = rows[:, None]
        return nodes, weights

    def _values(self, point: Floats, offsets: Floats | None = None) -> Floats:
        """The outputs as (output, row, node); with each row's own offset from the point."""
        function, (nodes, weights) = self._function, self._nodes
        flat = nodes.reshape(len(nodes), -1)
        if offsets is None:
            return function.values(point[None], flat).reshape(-1, *nodes.shape[1:])
        states = np.repeat(point[:, None] + offsets, len(weights), axis=1)
        pointwise = attrs.evolve(function, sources=(Flat(),) * len(point) + function.sources)
        values = pointwise.values(np.zeros((1, 0)), np.vstack([states, flat]))
        return values.reshape(-1, *nodes.shape[1:])

    def _past(self, point: Floats) -> Lags:
        source = self.source
        assert isinstance(source, Dependent)
        if isinstance(source, Chain) and (states := len(source.stationary)) > MAX_DENSE:
            raise UnsupportedError(f"{states:,} states are past the limit of {MAX_DENSE:,}.")
        return source.lags(self._rows, self.graph.fed(self._place, point[None]))

    def samples(self, points: Floats) -> tuple[Floats, Floats]:
        """Values as (point, output, sample), and weights as (point, sample)."""
        values = np.array([self._values(x) for x in points])
        weights = [np.outer(self._past(x).chances, self._nodes[1]).ravel() for x in points]
        return values.reshape(*values.shape[:2], -1), np.array(weights)

    def _pushes(self, point: Floats, gains: Floats) -> tuple[Lags, Floats, Floats]:
        """The past; e for each row and node; and its mean over the nodes."""
        past, q = self._past(point), self._values(point)[: len(point)]
        spend(in_numpy(120, 0) + in_numpy(10, q.size))
        means = q @ self._nodes[1]
        drift = means @ past.chances
        e, mean = q - drift[:, None, None], means - drift[:, None]
        mean[abs(mean).max(axis=1) <= 1e-13 * abs(q).max(axis=(1, 2))] = 0.0  # only rounding
        return past, gains[:, None, None] * e, gains[:, None] * mean

    def noise(self, point: Floats, gains: Floats, rates: Floats, step: int = FOR_EVER) -> Noise:
        """Of the step that leaves from this one."""
        (past, e, means), step_map = self._pushes(point, gains), np.eye(len(point)) + rates
        d, stretches = len(point), len(self._rows)

        def by_stretch(a: Floats, b: Floats) -> Floats:
            a, b = (x.reshape(d, stretches, -1).swapaxes(0, 1) for x in (a, b))
            return np.asarray(stretches * a @ b.mT)

        def lagged(lags: int) -> Floats:
            half = step_map @ by_stretch(past.summed(means, step_map, lags), means * past.chances)
            return np.asarray(half + half.mT)

        instant = by_stretch(e * np.outer(past.chances, self._nodes[1]), e)
        lags, is_cut = past.count(means, step_map, step)
        each = instant + (from_lags := lagged(lags))
        covariance, errors = each.mean(axis=0), np.zeros((STRETCHES + 2, d, d))
        drift_errors = np.zeros((STRETCHES, d))
        if stretches > 1:
            unit = 1 / math.sqrt(stretches * (stretches - 1))
            errors[:-2] = _OF_A_NOISE * unit * (each - covariance)
            errors[-2] = (from_lags - lagged(lags // 2)).mean(axis=0) if is_cut else 0.0
            if isinstance(self.source, Record):
                share = math.sqrt(self._rows.size / self.source.size)
                drift_errors = (
                    _OF_A_DRIFT * unit * share * means.reshape(d, stretches, -1).mean(2).T
                )
        errors[-1] = covariance * (self.error + self._repetition(rates, step, stretches == 1))
        return Noise(covariance, instant.mean(axis=0).diagonal(), errors, drift_errors)

    def _repetition(self, rates: Floats, step: int, is_whole: bool) -> float:
        """The share of a noise that is in doubt, since the state remembers across a period."""
        source = self.source
        period = source.period if isinstance(source, Record) else source.size
        if not isinstance(source, Cycle) or period == math.inf or self.is_once:
            return 0.0
        relaxation = relaxation_time(rates)
        share = 2 * math.sqrt(min(step, relaxation) / period)
        return min(share, 2.0) * (math.exp(-step / relaxation) if is_whole else 1.0)

    def _force(self, point: Floats, past: Lags, moved: Floats) -> Floats:
        """``E[dQ/ds h]``, by differences."""
        up, down = (self._values(point, side * moved) @ self._nodes[1] for side in (1, -1))
        if not (isinstance(self.source, Controlled) and isinstance(past, Transitions)):
            return np.asarray((up - down) @ past.chances / 2)
        # The move changes which transition is taken, and with it all later data.
        later = past.later(self._values(point) @ self._nodes[1])
        states = np.arange(len(past.law))
        for side, values in ((1, up), (-1, down)):
            fed = self.graph.fed(self._place, point + side * moved[:, :: len(states)].T)
            chances = past.law[:, None] * self.source.rows_at(states, fed)
            values[:] = (values + later) * chances.ravel()
        return np.asarray((up - down).sum(axis=1) / 2)

    def force(self, point: Floats, gains: Floats, rates: Floats, step: int = FOR_EVER) -> Floats:
        """``E[dQ/ds h]`` at a step, and the same for any further outputs."""
        (past, _, means), step_map = self._pushes(point, gains), np.eye(len(point)) + rates
        moved = past.summed(means, step_map, past.count(means, step_map, step)[0])
        return self._force(point, past, moved)

    def defect(
        self, mean: Floats, offsets: Floats, gains: Floats, rates: Floats
    ) -> tuple[Floats, Floats]:
        """What the lags add to the shift and the spread of a `Defect`, for probes about a mean."""
        points, step_map = mean + np.vstack([0 * mean, offsets]), np.eye(len(mean)) + rates
        pushes = [self._pushes(x, gains) for x in points]
        lags = max(past.count(means, step_map, FOR_EVER)[0] for past, _, means in pushes[:2])
        forces, noises = [], []
        for point, (past, _, means) in zip(points, pushes, strict=True):
            moved = past.summed(means, step_map, lags)
            forces.append(gains * self._force(point, past, moved))
            noises.append(step_map @ moved @ (means * past.chances).T)
        pull = np.transpose(forces[1:]) @ offsets / len(offsets)
        half = np.mean(noises[1:], axis=0) - noises[0] + pull
        return forces[0], half + half.T

    def memory(self, point: Floats) -> float:
        """Roughly, the steps in which the data forget by a factor e."""
        values = self._values(point) @ self._nodes[1]
        return self._past(point).memory(values - values.mean(axis=1, keepdims=True))

    def imbalance(self, start: Floats) -> float:
        """The most, in standard deviations, by which the first data can be off their long run."""
        if not isinstance(source := self.source, Controlled):
            return 1.0
        past = self._past(start)
        assert isinstance(past, Transitions)
        chi_square = np.sum((source.initial - past.law) ** 2 / (past.law + 1e-300))
        return min(math.sqrt(chi_square), 1.0)

    def phases(self, point: Floats, gains: Floats) -> tuple[Floats, Floats]:
        """The mean of e for each row, as (component, row); and its covariance about those."""
        past, e, means = self._pushes(point, gains)
        rest = (e - means[..., None]) * np.sqrt(past.chances[:, None])
        return means, np.tensordot(rest * self._nodes[1], rest, ([1, 2], [1, 2]))
