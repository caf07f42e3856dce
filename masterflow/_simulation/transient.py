"""`evolve` by simulation: the moments and histograms of the members at each requested step."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from masterflow._backend.moments import Moments
from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Law, Problem, Request
from masterflow._simulation.block import Failure
from masterflow._simulation.fresh_data import FreshData, fresh_data
from masterflow._simulation.quantiles import lost_values
from masterflow._simulation.sample import Sample, coverage_factor, sampling_error
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.sketch import Sketch
from masterflow._simulation.tails import Extremes, Tails, watched
from masterflow._simulation.tally import Tally, divergence, witnesses
from masterflow._simulation.unmet import binomial_error
from masterflow._simulation.workers import Tick, Workers

_MERGING = 60  # passes of NumPy over the figures of a block, to join them to the others
_CHECKING = 150  # calls of NumPy, for the extremes and witnesses of one row


@attrs.frozen(eq=False)
class _StepTally(Tally):
    """With one row for each requested step."""

    moments: Moments
    counts: Integers  # (row, slot)
    diverged: Floats  # members
    failures: list[Failure]  # the first of each block that has any
    within: Moments | None  # of the variances over `FreshData`, as (row, column)
    sketch: Sketch | None


class Transient(Sample):
    """The members at each requested step. About ``expected`` of them will be run."""

    _total: _StepTally

    def __init__(
        self, problem: Problem, request: Request, seed: int, expected: int, paths: int = 0
    ) -> None:
        self._fresh = fresh = fresh_data(problem, request)
        stepped = request
        if fresh:
            self._data = fresh.count
            # These see the datum that the step uses. Without them it need not be carried.
            bins_data = any(x.component >= problem.size for x in request.axes)
            if fresh.is_all and not (paths or bins_data or request.quantiles):
                stepped = request.without_data
        simulator = Simulator(problem, stepped, seed, expected, tallies=not (fresh or paths))
        super().__init__(simulator, request, paths)
        # A few early rows and a few late ones, with the first and the last.
        spaced = np.append(np.geomspace(1, request.rows, 5), np.linspace(1, request.rows, 4))
        self._checked = np.unique(spaced.round().astype(int)) - 1

    @property
    def steps(self) -> int:
        return self.request.last_step

    @property
    def _steps_by_row(self) -> Floats:
        return np.asarray(self.request.steps, float)

    def _looking(self, members: int) -> float:
        each = self.simulator.look_cost + (self._fresh.cost if self._fresh else 0.0)
        return self.request.rows * members * each + _merging_cost(self.request, self._checked)

    def _tallies(self, members: int, workers: Workers) -> Iterator[Tally]:
        simulator = self.simulator
        work = functools.partial(_tally, simulator, self._fresh, self._checked, self.paths, members)
        blocks = simulator.blocks(self.members, members)
        return workers.map(work, blocks, (members - self.members) * self.steps)

    def _tails(self, law: Law) -> Tails:
        mean = law.mean[self._checked]
        variance = self._total.moments.variance[self._checked] + 0 * mean  # NaN beside a NaN
        return self._total.extremes.tails(self.request, mean, variance, self.members)

    @np.errstate(all="ignore")
    def shown(self) -> Law:
        total = self._total
        members = self.members
        request = self.request
        mass = total.counts / members
        diverged = total.diverged / members
        binned = [axis.component for axis in request.axes]
        has_chances: Any = self._can_differ[:, binned].any(axis=1, keepdims=True)
        can_diverge = self._can_differ[:, : self.problem.size].any(axis=1)
        errors = sampling_error(
            total.moments,
            mass=has_chances * binomial_error(mass, members),
            diverged=can_diverge * (self._steps_by_row > 0) * binomial_error(diverged, members),
        )
        last_sound = total.states[max(np.sum(diverged[self._checked] == 0) - 1, 0)]
        law = self._law_of(
            total.moments,
            diverged=diverged,
            mass=mass,
            mean_stderr=total.moments.stderr,
            uncertainty=errors,
            states=np.broadcast_to(last_sound, (request.rows, *last_sound.shape)),
        ).masked()
        law = self._with_quantiles(law, total.sketch)
        if self._fresh and total.within:  # Var f = Var m + E v
            columns = self._fresh.columns
            law.variance[:, columns] += total.within.mean
            errors.variance[:, columns] += coverage_factor(members) * total.within.stderr
        if total.failures:
            return law.noting(divergence(min(total.failures), diverged[-1]))
        return law


def _merging_cost(request: Request, checked: Integers) -> float:
    """The seconds for each block, whatever its members."""
    figures = request.rows * (len(request.kept) + (request.crossed**2 + request.slots) / 8)
    return in_numpy(_MERGING, figures) + in_numpy(_CHECKING, 0) * len(checked)


def _joined(pieces: list[Moments]) -> Moments:
    """Those of the same members at consecutive rows."""
    counts, *arrays, higher = zip(*(attrs.astuple(x, recurse=False) for x in pieces), strict=True)
    mean, squares, products = map(np.concatenate, arrays)
    return Moments(counts[0], mean, squares, products, np.hstack(higher))


def _tally(
    simulator: Simulator,
    fresh: FreshData | None,
    checked: Integers,
    paths: int,
    members: int,
    own: slice,
    tick: Tick,
) -> _StepTally:
    """That of one block, among so many members."""
    request = simulator.request
    assert request.steps is not None
    block = simulator.start(own)
    spend(_merging_cost(request, checked))
    if fresh:
        average = fresh.for_members(simulator.seed, own)
    crossed = request.crossed
    looked_at = watched(request)
    # These grow by some rows at a time.
    moments: list[Moments] = []
    counts = []
    followed = []
    sketches = []
    within = []
    diverged: list[int] = []  # from the first failure on
    # These grow by one checked row at a time.
    sampled = []
    states = []

    def sketch(values: Floats) -> Sketch:
        return Sketch.of(values, request.levels, request.rows * len(request.kept))

    lost = functools.cache(lambda: lost_values(simulator.problem, request)[:, None])
    for steps in np.split(request.steps, checked[:-1] + 1):  # each piece ends at a checked row
        if simulator.can_tally and moments and not block.failure:
            for sums, histogram, kept in simulator.tally(block, steps, tick):
                moments.append(sums)
                counts.append(histogram)
                if kept is not None and len(kept):
                    sketches.append(sketch(kept))
            values = request.narrowed(request.measure(block.seen[None]))
            steps = steps[steps > block.step]  # none are left, unless a member has failed
        for seen in simulator.visit(block, steps, tick):
            spend(len(seen) * len(block.members) * simulator.look_cost + in_numpy(40, 0))
            values = request.measure(seen)
            counts.append(request.histogram(values))
            values = request.narrowed(values)
            followed.append(values[..., : max(paths - own.start, 0)].copy())
            parts = seen[:, : block.size]
            if block.failure:
                has_failed = ~np.isfinite(parts).all(axis=1, keepdims=True)
                diverged.extend(has_failed.sum(axis=(1, 2)))
            if request.quantiles:
                sketches.append(
                    sketch(np.where(has_failed, lost(), values) if block.failure else values)
                )
            if fresh:
                means, variances = np.stack([*map(average, parts)], axis=1)
                values[:, fresh.columns] = means
                within.append(simulator.moments(variances))
            products = Moments.of(values[:, :crossed], crossed).products
            moments.append(attrs.evolve(simulator.moments(values), products=products))
        sampled.append(values[-1, looked_at])
        if own.start == 0:
            states.append(witnesses(block.state))
    extremes = np.array(sampled)
    return _StepTally(
        states=np.array(states),
        paths=np.concatenate(followed),
        members=len(block.members),
        extremes=Extremes.of(extremes, extremes, members),
        moments=_joined(moments),
        counts=np.concatenate(counts),
        diverged=np.append(np.zeros(request.rows - len(diverged)), diverged),
        failures=[block.failure] if block.failure else [],
        within=_joined(within) if fresh else None,
        sketch=Sketch.joined(sketches) if sketches else None,
    )
