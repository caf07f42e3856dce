"""A small seeded simulation beside an approximate answer.

At a small gain the next term is a good guide, and simulation is dear. At a large gain, or far from
equilibrium, the next term misleads, but members forget quickly and simulation is cheap. The work
is counted and never timed, so results repeat. The answer itself never changes.
"""

import functools
from typing import Any

import attrs
import numpy as np
import scipy.special

from masterflow._averaging import state_degree
from masterflow._backend.kernel import work_of
from masterflow._backend.moments import Moments
from masterflow._backend.tiles import moments_by_tile
from masterflow._expansion.remainder import along_steps
from masterflow._numerics.arrays import Floats
from masterflow._numerics.paths import checkpoints
from masterflow._problem import Diagnostic, Law, Problem, Request, Uncertainty
from masterflow._problem.costs import PYTHON_CALL
from masterflow._propagators.monte_carlo.passage import follow
from masterflow._propagators.monte_carlo.simulator import Block, Simulator
from masterflow._propagators.monte_carlo.transient import evolve
from masterflow._propagators.monte_carlo.windows import Halves
from masterflow._propagators.monte_carlo.workers import Workers
from masterflow._strategies.scales import least_spread

_WORK = 2e9  # in the units of `Simulator.cost`: about a fifth of a second
_SEED = 1998  # not one that users would choose, so their own simulation is independent of this
_FEWEST, _MOST = 64, 32_768  # members; the most give a variance to 0.8%
_ROWS = 48  # steps that are compared
_TALLY = 150  # the cost of recording one value
_FALSE_ALARM = 2e-3  # the chance that sampling noise alone widens any figure of an answer
_ONCE_REFUTED = 2.5  # standard errors that suffice for the other figures after that
_DOMINATED = 0.3  # a variance that is this uncertain rests on a few members, and tends to be low
_AVERAGERS, _SAMPLES = 256, 96  # members of a stationary run, and samples in each window
_RELAXATIONS = 8  # in the first window
_LONGEST = 4_096  # relaxation times
_EXPLOSIVE = 100  # growth of a variance in twice the time; diffusion gives 2
_STRAY = 5.0  # standard deviations between a member's time average and the others'


def _quiet(_: int) -> None:
    """No progress is shown."""


def _diverged(step: int) -> Diagnostic:
    return Diagnostic(
        "diverged",
        f"In a small simulation of this model, members became inf or NaN by step {step:,}. The "
        "answer does not show them, and the true moments may be infinite.",
    )


@attrs.define(eq=False)
class _Check:
    """One answer, and the simulation of its model."""

    problem: Problem
    request: Request
    law: Law

    @functools.cached_property
    def own(self) -> Uncertainty:
        unknown = np.nan * self.law.mean
        return self.law.uncertainty or Uncertainty(unknown, unknown, np.nan)

    def simulator(self, **changes: Any) -> Simulator:
        bare = attrs.evolve(
            self.request, axes=(), covariance=False, wants_extent=False, columns=None, **changes
        )
        return Simulator(self.problem, bare, _SEED)

    @property
    def recording(self) -> float:
        """The cost of looking at one member."""
        observables = self.request.graph
        values = self.request.quantities.size + work_of(observables) / 10
        return _TALLY * values + PYTHON_CALL * len(observables.calls)

    def gaps(self, rows: Any, sample: Law) -> Floats:
        """What a sample shows of the errors at some rows, as (row, statistic, component)."""
        assert sample.uncertainty
        stacked = ((x.mean, x.variance) for x in (self.law, self.own, sample, sample.uncertainty))
        theory, own, found, noise = (np.stack(x, axis=1) for x in stacked)
        theory, own, noise = theory[rows], own[rows], noise / 2
        # A sample that has missed a tail is too narrow, and so are its errors.
        widening = np.nan_to_num(np.maximum(theory[:, 1] / found[:, 1], 1.0), nan=1.0, posinf=1.0)
        is_dominated = (noise[:, 1] > _DOMINATED / 2 * found[:, 1])[:, None]
        doubt = noise * np.stack([np.sqrt(widening), widening], axis=1).clip(
            max=np.where(is_dominated, np.inf, 1.5)
        )
        # But a few members cannot make a variance large unless it is.
        excess = np.log(found[:, 1] / (theory[:, 1] + np.nan_to_num(own[:, 1])))
        gap = abs(found - theory)
        score = np.nan_to_num(gap / doubt)
        score[:, 1] = np.fmax(
            score[:, 1], np.where(excess > 1, np.exp(excess), excess) * found[:, 1] / noise[:, 1]
        )
        least = -scipy.special.ndtri(_FALSE_ALARM / (2 * gap.size))
        if ((gap - np.nan_to_num(own)) > least * doubt).any():
            least = _ONCE_REFUTED
        # A gap that is only just significant is itself more likely too large than too small.
        margin = np.clip(score - least + 0.5, 0, 2.5) * noise
        return np.where(np.isnan(own), gap + 2 * noise, np.where(score > least, gap + margin, 0.0))

    def widened(self, mean: Floats, variance: Floats, passage: float = 0.0) -> Law:
        own = self.own
        wider = (
            np.fmax(own.mean, mean),
            np.fmax(own.variance, variance),
            np.fmax(own.passage, passage),
        )
        return attrs.evolve(self.law, uncertainty=Uncertainty(*wider))

    def exploded(self, step: int, rows: Any = True) -> Law:
        unbounded = np.where(rows, np.inf, np.nan)
        return self.widened(unbounded, unbounded).noting(_diverged(step))

    def evolve(self) -> Law:
        """As many members as can reach the last step, or else the fewest, as far as they get."""
        steps, cost = self.request.steps, self.simulator().cost
        assert steps is not None
        reach = int(min(_WORK / (cost * _FEWEST), steps[-1]))
        near = steps[steps <= reach]
        if len(near) > _ROWS:
            near = np.unique(near[checkpoints(np.array([len(near) - 1]), _ROWS)])
        members = _WORK / (cost * reach + self.recording * (len(near) + 1))
        visited = np.union1d(near, [reach // 2, reach] if reach < steps[-1] else reach)
        with Workers(1, None, False, 0) as workers:
            sample = evolve(
                self.simulator(steps=visited), workers, int(np.clip(members, _FEWEST, _MOST)), 0
            )
        gaps = np.full((len(steps), 2, self.request.quantities.size), np.nan)
        if len(near):
            rows, kept = np.searchsorted(steps, near), np.searchsorted(visited, near)
            assert sample.uncertainty
            noise = Uncertainty(sample.uncertainty.mean[kept], sample.uncertainty.variance[kept])
            found = np.nan_to_num(
                self.gaps(rows, attrs.evolve(sample.rows(kept), uncertainty=noise)), posinf=np.inf
            )
            sizes = np.where(self.law.variance > 0, self.law.variance, self.own.variance)
            spread = along_steps(
                attrs.evolve(self.law, variance=sizes), steps, near, found, sizes[rows]
            )
            gaps[steps <= reach] = np.stack([spread.mean, spread.variance], axis=1)[steps <= reach]
        if reach < steps[-1]:  # with no estimate for later steps, a spread that explodes tells
            both = np.searchsorted(visited, [reach // 2, reach])
            half, last = sample.variance[both, : self.problem.size].sum(axis=1)
            if last > _EXPLOSIVE * half > 0:
                is_lost = (steps > reach)[:, None] & np.isnan(self.own.mean)
                gaps = np.where(is_lost[:, None], np.inf, gaps)
        self.law = self.widened(gaps[:, 0], gaps[:, 1])
        del self.own
        if not sample.diverged.any() or self.law.diverged.any():
            return self.law
        is_sound = sample.diverged == 0
        return self.exploded(
            visited[is_sound.argmin()], (steps > visited[is_sound].max(initial=-1))[:, None]
        )

    def _window(self, simulator: Simulator, block: Block, length: int) -> Floats:
        """Means and variances over the next steps, as (statistic, component, member)."""
        count = int(np.clip(_WORK / (16 * self.recording * len(block.members)), 4, _SAMPLES))
        # Uneven gaps, so that no period of the chain is met in one phase only.
        places = np.random.default_rng(_SEED).choice(length, min(count, length), replace=False)
        if length > count:
            places = places // 12 * 12 + np.arange(count) % 12
        visited = simulator.visit(block, block.step + 1 + np.unique(places), _quiet)
        values = self.request.measure(np.concatenate([*visited]))
        return np.array([values.mean(axis=0), values.var(axis=0)])

    def _settle(
        self, simulator: Simulator, block: Block, first: int, last: float
    ) -> tuple[Halves, bool]:
        """Pairs of ever longer windows, up to a step. The last pair, and whether it drifts."""
        length, size = first, self.problem.size
        self._window(simulator, block, length)
        while True:
            windows = np.array([self._window(simulator, block, length) for _ in range(2)])
            scale = abs(windows[:, 0]).max(axis=(0, 2)) + 1e7 * least_spread(
                self.problem, self.request, self.law
            )
            halves = Halves(windows[:, 0], windows[:, 1], scale)
            if block.failure:
                return halves, False
            length = int(min(4 * length, (last - block.step) / 2))
            if length < max(block.step / 2, first):
                state = Halves(halves.means[:, :size], halves.variances[:, :size], scale[:size])
                return halves, state.drifts(false_alarm=0.01)

    def stationary(self) -> Law:
        """From the true start; or, if that does not settle in time, from the answer's own mean."""
        simulator, size = self.simulator(), self.problem.size
        first = _RELAXATIONS * max(self.law.relaxation, 3)
        members = min(_WORK / (simulator.cost * 6 * first), _AVERAGERS)
        if not members >= _FEWEST / 4:
            return self.law
        members, first = int(members), int(first)
        last = max(
            min(_WORK / (simulator.cost * members), _LONGEST * first / _RELAXATIONS), 3 * first
        )
        for from_start in (True, False)[self.law.ignores_start :]:
            block = simulator.start(slice(0, members))
            if not from_start:
                block.carried[:size] = self.law.mean[0, :size, None]
            halves, drifts = self._settle(
                simulator, block, first, last * (0.7 if from_start else 0.5)
            )
            if block.failure or not np.isfinite(halves.variances[:, :size]).all():
                return self.exploded(block.failure[0] if block.failure else block.step)
            if not drifts:
                break
        means = halves.means.mean(axis=0)
        squares = (halves.variances + (halves.means - means.mean(axis=1)[:, None]) ** 2).mean(
            axis=0
        )
        sample = Moments.of(np.array([[means], [squares]]))
        noise = 2 * Uncertainty(*sample.stderr)
        law = attrs.evolve(
            self.law, mean=sample.mean[0], variance=sample.mean[1], uncertainty=noise
        )
        gaps = self.gaps(slice(None), law)[0]

        # While members still leave for another basin, there is no telling how many will.
        distance = abs(means - np.median(means, axis=1, keepdims=True))
        usual = np.sqrt(np.median(halves.variances, axis=(0, 2))) + 1e-7 * halves.scale
        is_stray = (distance > _STRAY * (usual + np.median(distance, axis=1))[:, None])[:size].any(
            axis=0
        )
        is_far = (distance > _STRAY * np.sqrt(self.law.variance.T))[:size].any(axis=0)
        if (is_stray := is_stray & is_far).any() and (drifts or is_stray.sum() < 10):
            farthest = distance[:, is_stray].max(axis=1)
            gaps = np.fmax(gaps, [farthest, farthest**2 / 2])
        law = self.widened(gaps[:1], gaps[1:])
        if is_stray.any() and state_degree(self.problem.summand) > 1:
            message = (
                f"In a small simulation, noise took {is_stray.mean():.0%} of the members far from "
                "the others, as into another basin, which the answer leaves out."
            )
            return law.noting(Diagnostic("several_basins", message))
        return law

    def first_passage(self) -> Law:
        """Members that are still inside at the end count as for an exponential law."""
        assert self.law.passage
        expected, cost = self.law.passage.mean, self.simulator().cost
        members = int(np.clip(_WORK / (3 * cost * (expected + 100)), _FEWEST, _MOST))
        horizon = max(int(2 * _WORK / (cost * members)), 1)
        times, values = follow(self.simulator(steps=np.array([horizon])), slice(0, members), _quiet)
        has_left = np.isfinite(times)
        if not np.isfinite(values[: self.problem.size, has_left]).all():
            return self.exploded(int(times[has_left].max()))
        times, count, unknown = np.minimum(times, horizon), has_left.sum(), np.nan * self.law.mean
        if not count:  # three would most likely have left, if the time were below this
            is_refuted = 10 * expected < times.sum() / 3
            return self.widened(unknown, unknown, np.inf if is_refuted else 0.0)
        mean = times.sum() / count
        spread = times.std() / mean if count == members else 1.0
        error = spread / np.sqrt(count)  # of its logarithm
        is_refuted = abs(np.log((mean + 1e-9) / (expected + 1e-9))) > 3 * error
        gap = (
            abs(mean * np.exp(2.5 * error * np.array([-1, 1])) - expected).max()
            if is_refuted
            else 0.0
        )
        if count < max(0.95 * members, _FEWEST):  # the early ones may not be typical
            return self.widened(unknown, unknown, gap)
        moments = moments_by_tile(values[None, :, has_left])
        noise = 2 * Uncertainty(moments.stderr, moments.variance_stderr)
        sample = attrs.evolve(
            self.law, mean=moments.mean, variance=moments.variance, uncertainty=noise
        )
        gaps = self.gaps(slice(None), sample)
        return self.widened(gaps[:, 0], gaps[:, 1], gap)


@np.errstate(all="ignore")
def cross_checked(problem: Problem, request: Request, law: Law) -> Law:
    """The same answer, less certain where a simulation disagrees."""
    try:
        checked: Law = getattr(_Check(problem, request, law), request.verb)()
    except Exception as error:  # an untraced function may raise anything where theory never looked
        if not (problem.increment_graph.program.calls or request.graph.calls):
            raise
        message = f"In a small simulation of this model, one of its functions raised {error!r}."
        return law.noting(Diagnostic("not_finite", message))
    return checked


@np.errstate(all="ignore")
def rough_passage_time(problem: Problem, request: Request) -> float:
    """From a small simulation; inf if nobody leaves in it."""
    check = _Check(
        problem, request, Law(mean=np.zeros(0), variance=np.zeros(0), diverged=np.zeros(0))
    )
    horizon = max(int(_WORK / (check.simulator().cost * _FEWEST)), 1)
    times, _ = follow(check.simulator(steps=np.array([horizon])), slice(0, _FEWEST), _quiet)
    return float(np.minimum(times, horizon).sum() / np.isfinite(times).sum())
