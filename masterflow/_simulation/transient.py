"""`evolve` by simulation."""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from masterflow._backend.moments import Moments
from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Problem, Request, Uncertainty
from masterflow._simulation.fresh_data import FreshData
from masterflow._simulation.rare_data import check_atoms
from masterflow._simulation.sample import Sample, coverage_factor
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.tails import Extremes, check_tails, watched
from masterflow._simulation.tally import Tally, divergence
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
    def remembered(self) -> float:
        return min(self.steps, 1 / self.problem.slowest_gain)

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

    @np.errstate(all="ignore")
    def law(self) -> Law:
        tally, members, checked = self._total, self.members, self._checked
        assert tally
        law = tally.law(self.request, members)
        if tally.failure:
            law = law.noting(divergence(tally.failure, law.diverged[-1]))
        law = law.noting(
            *check_atoms(self.problem, members * self.remembered),
            *check_tails(
                self.request, tally.extremes, law.mean[checked], law.variance[checked], members
            ),
        )
        assert law.uncertainty
        if self._fresh and tally.within:
            within, errors = np.zeros((2, *law.variance.shape))
            within[:, self._fresh.columns] = tally.within.mean
            errors[:, self._fresh.columns] = coverage_factor(members) * tally.within.stderr
            uncertainty = law.uncertainty + Uncertainty(np.zeros(errors.shape), errors)
            law = attrs.evolve(law, variance=law.variance + within, uncertainty=uncertainty)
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

        done = 0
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
        return Tally(
            moments=Moments(count, mean, squares, products, np.array([cubes, fourths])),
            counts=counts,
            diverged=diverged,
            extremes=Extremes.of(sampled, sampled, members),
            paths=followed,
            failure=block.failure,
            within=Moments(count, within[0], within[1], np.empty((rows, 0, 0))) if fresh else None,
        )
