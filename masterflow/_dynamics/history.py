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
from masterflow._dynamics.mean_field import TINY
from masterflow._dynamics.roots import ROUNDING
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Problem
from masterflow._sources import (
    Chain,
    Controlled,
    Cycle,
    Dependent,
    Finite,
    Flat,
    RandomGraph,
    Record,
)
from masterflow._sources.lags import FOR_EVER, Lags, Transitions
from masterflow._sources.random_map import RandomMap
from masterflow._sources.record_error import STRETCHES, STUDENT

# Numbers that a `History` may evaluate. These trade accuracy for time, and were found by trial.
FOR_ANSWERS = 2**23  # at a single state
ALONG_A_PATH = 2**19  # at each of many

MAX_DENSE = 2_000  # states of a chain, whose matrix is held whole

# These were found by trial.
_FEWEST_SAMPLES = 2**11  # of Q at one state
_MOST_NODES = 2**12  # of the independent sources, for one datum
# The standard errors in the error of a noise. That of a drift has `STUDENT` of them, which is
# more, since `Correction` puts its own margin on a noise.
_NOISE_ERRORS = 1.5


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
        """That of the dependent source among the sources."""
        kinds = Cycle, Chain, Controlled
        places = [k for k, x in self.graph.needed.items() if isinstance(x, kinds)]
        if len(places) != 1:
            raise UnsupportedError("The data come from several chains or trajectories.")
        return places[0]

    @property
    def source(self) -> Finite:
        """The dependent source."""
        source = self.graph.sources[self._place]
        assert isinstance(source, Finite)
        return source

    @functools.cached_property
    def _function(self) -> RandomMap:
        return RandomMap.of(self.graph)

    @functools.cached_property
    def _samples(self) -> int:
        return max(self.numbers // self.graph.program.sizes[1], _FEWEST_SAMPLES)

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
        rows = self._rows.ravel()
        sources = list(self._function.sources)
        own = next(k for k, x in enumerate(sources) if x is self.source)
        sources[own] = Finite(1)
        free = attrs.evolve(self._function, sources=tuple(sources))
        most = 2 ** int(math.log2(np.clip(self._samples / len(rows), 2, _MOST_NODES)))
        if exact := exact_nodes(free, 2, most):
            nodes = np.repeat(exact.nodes[:, None], len(rows), axis=1)
            weights = exact.weights
        else:  # each row has its own, with their mirror images, so that errors average out
            count = 2 ** math.ceil(math.log2(len(rows)))
            nodes = sobol_nodes(free, count * most, stretch=False).nodes
            nodes = np.concatenate(np.split(nodes.reshape(len(nodes), 2 * count, -1), 2, 1), 2)
            nodes = nodes[:, np.random.default_rng(0).permutation(count)[: len(rows)]]
            weights = np.full(most, 1 / most)
        nodes[own] = rows[:, None]
        return nodes, weights

    def _values(self, point: Floats) -> Floats:
        """The outputs, as (output, row, node)."""
        nodes = self._nodes[0]
        values = self._function.values(point[None], nodes.reshape(len(nodes), -1))
        return values.reshape(-1, *nodes.shape[1:])

    def _means(self, point: Floats) -> Floats:
        """The mean outputs given each row, as (output, row)."""
        return self._values(point) @ self._nodes[1]

    def _means_at(self, states: Floats) -> Floats:
        """As `_means`, where each row has its own state. Those are (component, row)."""
        nodes, weights = self._nodes
        sources = (Flat(),) * len(states) + self._function.sources  # the state is fed as sources
        inputs = np.vstack([states.repeat(len(weights), axis=1), nodes.reshape(len(nodes), -1)])
        values = attrs.evolve(self._function, sources=sources).values(np.zeros((1, 0)), inputs)
        return values.reshape(-1, *nodes.shape[1:]) @ weights

    def _past(self, point: Floats) -> Lags:
        """The order of the rows, while the state stands at a point."""
        source = self.source
        assert isinstance(source, Dependent)
        states = len(source.stationary) if isinstance(source, Chain) else 0
        if states > MAX_DENSE:
            raise UnsupportedError(f"{states:,} states are past the limit of {MAX_DENSE:,}.")
        return source.lags(self._rows, self.graph.fed(self._place, point[None]))

    def samples(self, points: Floats) -> tuple[Floats, Floats]:
        """Values as (point, output, sample), and weights as (point, sample)."""
        values = np.array([self._values(x) for x in points])
        weights = [np.outer(self._past(x).chances, self._nodes[1]).ravel() for x in points]
        return values.reshape(*values.shape[:2], -1), np.array(weights)

    def _pushes(self, point: Floats, gains: Floats) -> tuple[Lags, Floats, Floats]:
        """The past; e for each row and node; and its mean over the nodes."""
        past = self._past(point)
        q = self._values(point)[: len(point)]
        spend(in_numpy(120, 0) + in_numpy(10, q.size))
        means = q @ self._nodes[1]
        drift = means @ past.chances
        means -= drift[:, None]
        means[abs(means).max(axis=1) <= ROUNDING * abs(q).max(axis=(1, 2))] = 0.0
        return past, gains[:, None, None] * (q - drift[:, None, None]), gains[:, None] * means

    def noise(self, point: Floats, gains: Floats, rates: Floats, step: int = FOR_EVER) -> Noise:
        """What the step that leaves from this one adds to a covariance.

        Its errors are the scatter between the stretches of a record, the lags that those are too
        short for, and the `_relative_error`.
        """
        past, e, means = self._pushes(point, gains)
        d = len(point)
        step_map = np.eye(d) + rates
        stretches = len(self._rows)

        def by_stretch(a: Floats, b: Floats) -> Floats:
            """Each stretch's estimate of the sum of ``a b'`` over all rows."""
            a = a.reshape(d, stretches, -1).swapaxes(0, 1)
            b = b.reshape(d, stretches, -1).swapaxes(0, 1)
            return np.asarray(stretches * a @ b.mT)

        def lagged(lags: int) -> Floats:
            half = step_map @ by_stretch(past.summed(means, step_map, lags), means * past.chances)
            return np.asarray(half + half.mT)

        instant = by_stretch(e * np.outer(past.chances, self._nodes[1]), e)
        lags, is_cut = past.count(means, step_map, step)
        from_lags = lagged(lags)
        each = instant + from_lags
        covariance = each.mean(axis=0)
        errors = np.zeros((STRETCHES + 2, d, d))
        drift_errors = np.zeros((STRETCHES, d))
        if stretches > 1:
            unit = 1 / math.sqrt(stretches * (stretches - 1))
            errors[:-2] = _NOISE_ERRORS * unit * (each - covariance)
            if is_cut:
                errors[-2] = (from_lags - lagged(lags // 2)).mean(axis=0)
            if isinstance(self.source, Record) and self.source.gives_mean:
                share = math.sqrt(self._rows.size / self.source.size)
                drift_errors = STUDENT * unit * share * means.reshape(d, stretches, -1).mean(2).T
        errors[-1] = covariance * self._relative_error(rates, step)
        return Noise(covariance, instant.mean(axis=0).diagonal(), errors, drift_errors)

    def _relative_error(self, rates: Floats, step: int) -> float:
        """Of a noise: that of the whole record, and that of a state that remembers a period."""
        source = self.source
        error = source.error if isinstance(source, Record) else 0.0
        period = source.period if isinstance(source, Record) else source.size
        if not isinstance(source, Cycle) or period == math.inf or self.is_once:
            return error
        relaxation = relaxation_time(rates)
        share = 2 * math.sqrt(min(step, relaxation, period) / period)
        if len(self._rows) == 1:  # a whole period is summed exactly, so only the start is in doubt
            share *= math.exp(-step / relaxation)
        return error + share

    def _force(self, point: Floats, past: Lags, moved: Floats) -> Floats:
        """``E[dQ/ds h]``, by central differences. ``moved`` is h, as (component, row)."""
        ends = point[:, None] + moved, point[:, None] - moved
        up, down = map(self._means_at, ends)
        if not (isinstance(self.source, Controlled) and isinstance(past, Transitions)):
            return np.asarray((up - down) @ past.chances / 2)
        # The move changes which transition is taken, and with it all later data.
        later = past.later(self._means(point))
        origins = np.arange(len(past.law))
        for states, means in zip(ends, (up, down), strict=True):
            fed = self.graph.fed(self._place, states[:, :: len(origins)].T)
            chances = past.law[:, None] * self.source.rows_at(origins, fed)
            means[:] = (means + later) * chances.ravel()
        return np.asarray((up - down).sum(axis=1) / 2)

    def force(self, point: Floats, gains: Floats, rates: Floats, step: int = FOR_EVER) -> Floats:
        """``E[dQ/ds h]`` at a step, and the same for any further outputs."""
        past, _, means = self._pushes(point, gains)
        step_map = np.eye(len(point)) + rates
        lags = past.count(means, step_map, step)[0]
        return self._force(point, past, past.summed(means, step_map, lags))

    def defect(
        self, mean: Floats, offsets: Floats, gains: Floats, rates: Floats
    ) -> tuple[Floats, Floats]:
        """What the lags add to the shift and the spread of a `Defect`, for probes about a mean."""
        points = np.vstack([mean, mean + offsets])
        step_map = np.eye(len(mean)) + rates
        pushes = [self._pushes(x, gains) for x in points]
        # All points sum the same lags, so that their differences are smooth.
        lags = max(past.count(means, step_map, FOR_EVER)[0] for past, _, means in pushes[:2])
        forces = []
        noises = []
        for point, (past, _, means) in zip(points, pushes, strict=True):
            moved = past.summed(means, step_map, lags)
            forces.append(gains * self._force(point, past, moved))
            noises.append(step_map @ moved @ (means * past.chances).T)
        pull = np.transpose(forces[1:]) @ offsets / len(offsets)
        half = np.mean(noises[1:], axis=0) - noises[0] + pull
        return forces[0], half + half.T

    def memory(self, point: Floats) -> float:
        """Roughly, the steps in which the data forget by a factor e."""
        means = self._means(point)
        return self._past(point).memory(means - means.mean(axis=1, keepdims=True))

    def imbalance(self, start: Floats) -> float:
        """The most, in standard deviations, by which the first data can be off their long run."""
        if not isinstance(self.source, Controlled):
            return 1.0
        past = self._past(start)
        assert isinstance(past, Transitions)
        chi_square = np.sum((self.source.initial - past.law) ** 2 / (past.law + TINY))
        return min(math.sqrt(chi_square), 1.0)

    def phases(self, point: Floats, gains: Floats) -> tuple[Floats, Floats]:
        """The mean of e for each row, as (component, row); and its covariance about those."""
        past, e, means = self._pushes(point, gains)
        rest = (e - means[..., None]) * np.sqrt(past.chances[:, None])
        return means, np.tensordot(rest * self._nodes[1], rest, ([1, 2], [1, 2]))
