"""`stationary` by simulation: a time average for each member, after a burn-in that is checked.

Members are independent, so the scatter of their time averages gives an honest standard error,
however correlated the steps are.
"""

import functools
import math
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Uncertainty
from masterflow._problem.lags import at_lag_zero
from masterflow._simulation.block import Block
from masterflow._simulation.halves import Halves
from masterflow._simulation.sample import Sample, coverage_factor, sampling_error
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.tails import Tails, watched
from masterflow._simulation.tally import Tally, added
from masterflow._simulation.unmet import UNMET
from masterflow._simulation.windows import SHORTEST, Windows, WindowTally
from masterflow._simulation.workers import Workers

# All these values were found by trial. The search for a burn-in is bounded by:
LONGEST = SHORTEST * 2**11  # steps in a window; it gives up after about four times as many
_LONGEST_UNCOMPILED = SHORTEST * 2**4
FEWEST_SEARCHERS = 128  # members
_MOST_SEARCHERS = 1024
_MOST_HELD = 2**24  # numbers in all the searchers
_JUDGED = 2**12  # components of one part, by which a drift is judged
_PATIENCE = 4  # doublings that members get to forget their start, once nothing drifts
_SMALL_DRIFT = 0.05  # standard deviations; when the search ends, a larger one is refused
# The search is strict, since a false alarm only makes it go on. The final check warns, and is lax.
_SEARCH_FALSE_ALARM = 0.02
_SEARCH_CORRELATION = 0.25
_CHECK_FALSE_ALARM = 1e-5
_CHECK_CORRELATION = 0.6
_ENOUGH = 64  # members, for that check and for a variance
_LAGS_IN_A_WINDOW = 3  # the longest then has five sixths of the pairs that lag 0 has
_RELAXATIONS = 10  # that a burn-in is taken to last


class TimeAverages(Sample):
    """The members over two windows of ``length`` steps, which begin at ``burn_in``.

    Before it can grow, the windows are found by `search`, or set by `take_burn_in`.
    """

    _total: WindowTally

    def __init__(self, simulator: Simulator, searchers: int, paths: int = 0) -> None:
        super().__init__(simulator, simulator.request, paths)
        most = _MOST_SEARCHERS if simulator.is_compiled else FEWEST_SEARCHERS
        self.searchers = min(searchers, most, max(_MOST_HELD // self.problem.size, 16))
        self.burn_in = self.length = SHORTEST
        self.is_settled = False
        self.halves: Halves | None = None  # of the latest round of the search
        self._judged = watched(self.request.of_state, _JUDGED)
        self._longest = LONGEST if simulator.is_compiled else _LONGEST_UNCOMPILED
        self._blocks: list[Block] = []  # the searchers, which go on as the first members
        self._scale = np.zeros(0)  # the sizes of their judged components at the start
        self._rounds_without_drift = 0
        self._found: list[Diagnostic] = []

    @property
    def steps(self) -> int:
        return self.burn_in + 2 * self.length

    @property
    def _windows(self) -> Windows:
        sees_all = self.is_settled and self.request.lags is not None
        return Windows(self.simulator, self._judged, self.burn_in, self.length, sees_all)

    @property
    def _steps_done(self) -> int:
        """By all the searchers together."""
        return sum(len(x.members) * x.step for x in self._blocks)

    @property
    def round_cost(self) -> float:
        """The seconds of taking the searchers through the next two windows."""
        steps = self.searchers * self.steps - self._steps_done
        return steps * self.simulator.cost + self._windows.cost(self.searchers)

    def _round(self, workers: Workers) -> Halves:
        """Take the searchers through the windows."""
        if not self._blocks:
            self._blocks = [*map(self.simulator.start, self.simulator.blocks(0, self.searchers))]
            self._scale = abs(np.hstack([x.state[self._judged] for x in self._blocks])).max(axis=1)
        updates = self.searchers * self.steps - self._steps_done
        results = list(workers.map(self._windows.watch, self._blocks, updates))
        self._blocks = [block for _, block in results]
        halves: Halves = functools.reduce(added, (own for own, _ in results))
        return attrs.evolve(halves, scale=np.maximum(self._scale, halves.scale))

    @np.errstate(all="ignore")
    def search(self, workers: Workers, seconds: float = math.inf) -> None:
        """Double the windows until they agree and members forget their places, or time is up.

        The burn-in then includes those windows, as a margin.
        """
        while not self.is_settled and self.round_cost <= seconds:
            seconds -= self.round_cost
            self.halves = self._round(workers)
            self.burn_in = self.steps
            drifts = self.halves.drifts(_SEARCH_FALSE_ALARM)
            self._rounds_without_drift = 0 if drifts else self._rounds_without_drift + 1
            if not drifts and not self.halves.remembers(_SEARCH_CORRELATION):
                self._settle()
            elif self._rounds_without_drift > _PATIENCE or self.length >= self._longest:
                self._give_up()
            else:
                self.length *= 2

    def end_search(self) -> None:
        """Make do with the last windows, for lack of time."""
        self.length //= 2
        self._give_up()

    def _give_up(self) -> None:
        assert self.halves
        if self._rounds_without_drift:
            self._found.append(_slow_mixing(self.burn_in))
        elif self.halves.change < _SMALL_DRIFT:
            message = (
                f"After {self.burn_in:,} steps, averages over long windows still differ by "
                f"{self.halves.change:.1g} standard deviations. The result is no better than that."
            )
            self._found.append(Diagnostic("still_drifting", message))
        else:
            raise ConvergenceError(
                f"The ensemble still drifts or spreads after {self.burn_in:,} steps: it has no "
                "stationary law, or reaches it later. Follow it with evolve, or give MonteCarlo a "
                "burn_in."
            )
        self._settle()

    @functools.cached_property
    def _settling(self) -> int:
        """The steps in which the chains of the data forget their start."""
        state = self._blocks[0].state[:, 0] if self._blocks else self._total.states[0, 0]
        return self.problem.increment_graph.frozen_at(state).settling

    def _settle(self) -> None:
        """Wait for the data too: members that all sit in one regime of a chain look settled."""
        self.is_settled = True
        if self.burn_in < self._settling <= 4 * self._longest:
            self.burn_in = self._settling
            self.length = max(self.length, self.burn_in // (8 * SHORTEST) * SHORTEST)
        self._make_room_for_lags()

    def _make_room_for_lags(self) -> None:
        if self.request.lags is not None:
            self.length *= _power_of_two(_LAGS_IN_A_WINDOW * self.request.lags[-1] / self.length)

    @np.errstate(all="ignore")
    def take_burn_in(self, burn_in: int, members: int, workers: Workers) -> None:
        """The user's. If the members are too few to check it by, the searchers do that."""
        self.burn_in = burn_in
        self.length *= _power_of_two(burn_in / (2 * SHORTEST))
        if members < _ENOUGH:
            self._found += _check_windows(self._round(workers), burn_in)
            self._blocks = []  # they are past the burn-in
        self.is_settled = True
        self._make_room_for_lags()

    def _looking(self, members: int) -> float:
        windows = self._windows
        looking = windows.looks * members * self.simulator.look_cost
        if self.request.quantiles or windows.sees_all:  # the windows are replayed
            looking += looking + 2 * self.length * members * self.simulator.cost
        return windows.cost(members) + looking

    def _tallies(self, members: int, workers: Workers) -> Iterator[Tally]:
        if not self.members:
            # A variance about the mean of a few members lacks the variance of that mean. So they
            # make up for their number with time.
            self.length *= _power_of_two(_ENOUGH / members)
        if members < self.searchers:
            self._blocks = []
        first = self.searchers if self._blocks else self.members
        blocks: list[Block | slice] = [*self._blocks, *self.simulator.blocks(first, members)]
        updates = (members - self.members) * self.steps - self._steps_done
        self._blocks = []
        work = functools.partial(self._windows.tally, self.paths, members)
        return workers.map(work, blocks, updates)

    @property
    @np.errstate(all="ignore")
    def independent(self) -> float:
        """The effective sample size, variance / stderr**2, of the slowest component."""
        sizes = self._total.moments.variance[0] / self._total.averages.stderr[0] ** 2
        return float(max(min(sizes[np.isfinite(sizes)], default=0), self.members))

    def _tails(self, law: Law) -> Tails:
        total = self._total
        return total.extremes.tails(
            self.request, law.mean, law.variance, total.moments.count, total.averages.stderr[1:]
        )

    def _mass_errors(self) -> Floats:
        """From the scatter of the groups of members, since successive steps are alike."""
        counts = self._total.counts[: self.members]
        shares = counts / counts.sum(axis=1, keepdims=True)
        stderr = shares.std(axis=0, keepdims=True) / np.sqrt(len(counts) - 1)
        return np.asarray(np.hypot(coverage_factor(len(counts)) * stderr, UNMET / self.independent))

    def _rank_noise(self) -> Floats:
        """The standard error of the share below each quantile, from the members' own shares."""
        total = self._total
        p = self.request.levels
        if total.scatter is None or not total.freedom:  # then at worst a member is one value
            return np.sqrt(p * (1 - p) / self.members)
        student = coverage_factor(total.freedom + 1) / 2
        shown = student * np.sqrt(total.scatter / total.freedom / self.members)
        # A far tail is met in a few long excursions, whose scatter says little.
        independent = np.fmax(total.moments.variance / total.averages.stderr[:1] ** 2, self.members)
        return np.asarray(np.hypot(shown, UNMET / 2 / independent.T))

    def _with_autocovariance(self, law: Law) -> Law:
        """Products are taken about each block's own mean, which lowers them alike at all lags."""
        lagged = self._total.lagged
        if not lagged:
            return law
        values = at_lag_zero(law.variance, self.request.partners) + lagged.mean[1:] - lagged.mean[0]
        # A mean over T steps keeps the share 2 tau / T of a variance.
        slowest = round(self._total.halves.persistence * self.length / 2, 1)
        law = attrs.evolve(law, autocovariance=values[None])
        law = law.noting(members=self.members, correlation_time=slowest)
        return law.at_least(autocovariance=sampling_error(lagged).mean[None, 1:])

    @np.errstate(all="ignore")
    def shown(self) -> Law:
        total = self._total
        found = list(self._found)
        if self._settling > self.burn_in:
            message = (
                f"The chain of the data needs about {self._settling:,} steps to forget its start, "
                f"and the burn-in had {self.burn_in:,}. Start it in its stationary law, or give "
                "MonteCarlo a longer burn_in."
            )
            found.append(Diagnostic("still_drifting", message))
        if self.members >= _ENOUGH:
            found += [x for x in _check_windows(total.halves, self.burn_in) if x not in found]
        of_means, of_variances = sampling_error(total.averages).mean[:, None]
        law = self._law_of(
            total.moments,
            diverged=np.zeros(1),
            mass=total.counts.sum(axis=0, keepdims=True) / total.moments.count,
            mean_stderr=total.averages.stderr[:1],
            uncertainty=Uncertainty(
                of_means,
                of_variances,
                mass=self.is_random * self._mass_errors(),
                diverged=self.is_random * UNMET / self.members,
            ),
            relaxation=self.burn_in / _RELAXATIONS,
            sees_one_well=True,
            states=total.states,
        )
        law = self._with_autocovariance(self._with_quantiles(law, total.sketch, self._rank_noise()))
        return law.noting(*found, burn_in=self.burn_in, averaged_steps=2 * self.length)


def _power_of_two(least: float) -> int:
    """The first of 1, 2, 4, ... that is no less."""
    return 1 << math.ceil(math.log2(max(least, 1)))


def _check_windows(halves: Halves, burn_in: int) -> Iterator[Diagnostic]:
    if halves.drifts(_CHECK_FALSE_ALARM):
        yield Diagnostic(
            "still_drifting",
            f"The ensemble still drifts after a burn-in of {burn_in:,} steps, so this is not yet "
            "its stationary law, if it has one. Give MonteCarlo a longer burn_in.",
        )
    if halves.remembers(_CHECK_CORRELATION):
        yield _slow_mixing(burn_in)


def _slow_mixing(burn_in: int) -> Diagnostic:
    return Diagnostic(
        "slow_mixing",
        f"After a burn-in of {burn_in:,} steps the members still keep their places. If they can "
        "never mix, this is the right mixture. If they mix slowly, as between deep wells, it is "
        "not yet the stationary law: give MonteCarlo a longer burn_in.",
    )
