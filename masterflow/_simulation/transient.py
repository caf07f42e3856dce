"""`evolve` by simulation."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from masterflow._backend.moments import Moments
from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Problem, Request, Uncertainty
from masterflow._simulation.fresh_data import FreshData
from masterflow._simulation.sample import Sample, coverage_factor, sampling_error
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.tails import Extremes, tails_of, watched
from masterflow._simulation.tally import Tally, divergence
from masterflow._simulation.unmet import binomial_error
from masterflow._simulation.unseen import Seen, witnesses
from masterflow._simulation.workers import Tick, Workers

_MERGING = 60  # passes over the moments of a block, to join them to the others


class Transient(Sample):
    """The members at each requested step. About ``expected`` of them will be run."""

    def __init__(
        self, problem: Problem, request: Request, seed: int, expected: int, paths: int = 0
    ) -> None:
        self._fresh = fresh = FreshData.of(problem, request)
        # Paths and bins see the datum that the step uses. Without them it need not be carried.
        is_seen = paths or any(axis.component >= problem.size for axis in request.axes)
        stepped = request.without_data if fresh and fresh.is_all and not is_seen else request
        simulator = Simulator(problem, stepped, seed, expected, tallies=not (fresh or paths))
        super().__init__(simulator, request, paths)
        # Tails are looked at in a few rows only, early ones and late ones.
        spaced = np.append(np.geomspace(1, request.rows, 5), np.linspace(1, request.rows, 4))
        self._checked = np.unique(spaced.round().astype(int)) - 1
        self._total: Tally | None = None

    @property
    def steps(self) -> int:
        return self.request.last_step

    @property
    def _merging(self) -> float:
        request = self.request
        figures = request.rows * (len(request.kept) + request.crossed**2 / 8 + request.slots / 8)
        return in_numpy(_MERGING, figures) + in_numpy(150, 0) * len(self._checked)

    def _looking(self, members: int) -> float:
        each = self.simulator.look_cost + (self._fresh.cost if self._fresh else 0.0)
        return self.request.rows * members * each + self._merging

    def _run(self, blocks: Sequence[slice], workers: Workers) -> None:
        members = blocks[-1].stop
        work = functools.partial(self._tally, members)
        for tally in workers.map(work, blocks, (members - self.members) * self.steps):
            self._total = self._total + tally if self._total else tally
            self.members = self._total.moments.count

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_total": None}  # a worker needs nothing of the other members

    def _seen(self, law: Law) -> Seen:
        tally, rows, request = self._total, self._checked, self.request
        assert tally
        assert request.steps is not None
        mean, variance = law.mean[rows], tally.moments.variance[rows]
        tails = tails_of(request, tally.extremes, mean, variance + 0 * mean, self.members)
        data = self._fresh.count if self._fresh else 1
        return Seen(rows, tally.states, tails, self.members, request.steps.astype(float), data)

    @np.errstate(all="ignore")
    def shown(self) -> Law:
        tally, members, request = self._total, self.members, self.request
        assert tally
        law = tally.law(request, members)
        if tally.failure:
            law = law.noting(divergence(tally.failure, law.diverged[-1]))
        steps = np.asarray(request.steps, float)
        is_random = self.unseen.is_random(steps)
        has_chances: Any = is_random[:, [axis.component for axis in request.axes]].any(axis=1)
        can_diverge = is_random[:, : self.problem.size].any(axis=1) & (steps > 0)
        errors = attrs.evolve(
            sampling_error(tally.moments),
            mass=has_chances[:, None] * binomial_error(tally.counts / members, members),
            diverged=can_diverge * binomial_error(law.diverged, members),
        )
        latest = tally.states[max(np.sum(tally.diverged[self._checked] == 0) - 1, 0)]
        states = np.broadcast_to(latest, (request.rows, *latest.shape))
        law = attrs.evolve(law, uncertainty=errors, states=states)
        if self._fresh and tally.within:
            within, doubt = np.zeros((2, *law.variance.shape))
            within[:, self._fresh.columns] = tally.within.mean
            doubt[:, self._fresh.columns] = coverage_factor(members) * tally.within.stderr
            errors += Uncertainty(np.zeros(doubt.shape), doubt)
            law = attrs.evolve(law, variance=law.variance + within, uncertainty=errors)
        return law

    def _tally(self, members: int, own: slice, tick: Tick) -> Tally:
        """Of one block, among so many members."""
        simulator, fresh, checked = self.simulator, self._fresh, self._checked
        request, block = simulator.request, simulator.start(own)
        assert request.steps is not None
        spend(self._merging)
        rows, size, count = request.rows, len(request.kept), len(block.members)
        crossed, looked_at = request.crossed, watched(request)
        mean, squares, cubes, fourths = np.empty((4, rows, size))
        products = np.empty((rows, crossed, crossed))
        sampled = np.empty((len(checked), len(looked_at), count))
        counts = np.empty((rows, request.slots), np.int64)
        diverged = np.zeros(rows, np.int64)
        followed = np.empty((rows, size, np.count_nonzero(block.members < self.paths)))
        streams = fresh.streams(simulator.seed, own) if fresh else np.empty(0)
        within = np.empty((2, rows, len(fresh.columns) if fresh else 0))

        def keep(here: slice, moments: Moments) -> None:
            assert moments.higher is not None
            mean[here], squares[here] = moments.mean, moments.squares
            cubes[here], fourths[here] = moments.higher

        def look(here: slice, states: Floats) -> Floats:
            """Keep what these states show, and return the values at the last of them."""
            spend(len(states) * count * simulator.look_cost + in_numpy(40, 0))
            values = request.measure(states)
            counts[here] = request.histogram(values)
            values = request.narrowed(values)
            followed[here] = values[..., : followed.shape[-1]]
            parts = states[:, : request.state_size]
            if fresh:
                for row, now, seen in zip(range(here.start, here.stop), parts, values, strict=True):
                    seen[fresh.columns], scatter = fresh.moments(now, streams, row)
                    spread = Moments.of(scatter)
                    within[:, row] = spread.mean, spread.squares
            keep(here, simulator.moments(values))
            products[here] = Moments.of(values[:, :crossed], crossed).products
            if block.failure:
                diverged[here] = (~np.isfinite(parts).all(axis=1)).sum(axis=1)
            return np.asarray(values[-1])

        done, kept = 0, []
        for place, row in enumerate(checked):  # the last row is among them
            last = None
            if simulator.can_tally and row and not block.failure:
                for moments, cells in simulator.tally(block, request.steps[done : row + 1], tick):
                    here = slice(done, done := done + len(cells))
                    keep(here, moments)
                    counts[here] = cells
            for states in simulator.visit(block, request.steps[done : row + 1], tick):
                last = look(slice(done, done := done + len(states)), states)
            if last is None:
                last = request.narrowed(request.measure(simulator.seen(block)))
            sampled[place] = last[looked_at]
            kept.append(witnesses(block.rows[: self.problem.size, : count * (own.start == 0)]))
        return Tally(
            moments=Moments(count, mean, squares, products, np.array([cubes, fourths])),
            counts=counts,
            diverged=diverged,
            extremes=Extremes.of(sampled, sampled, members),
            paths=followed,
            failure=block.failure,
            states=np.array(kept),
            within=Moments(count, within[0], within[1], np.empty((rows, 0, 0))) if fresh else None,
        )
