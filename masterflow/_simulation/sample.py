"""An ensemble that can grow. Member m has the same fate however many others are run.

Its uncertainty has two parts. `Sample.shown` has the sampling error that the members show.
`Sample.law` adds what they are too few to show: rare data, unmet events and heavy tails.
"""

import abc
import functools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._backend.moments import Moments
from masterflow._cost import counted
from masterflow._expression.operations import Form
from masterflow._expression.structure import inputs_through
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.paths import between
from masterflow._problem import TOLERATED, Diagnostic, Law, Request, Uncertainty
from masterflow._simulation.quantiles import with_quantiles
from masterflow._simulation.rare_data import Effects, RareData
from masterflow._simulation.seams import with_unmet_crossings
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.sketch import Sketch
from masterflow._simulation.tails import Tails, evenly_spaced, heavy_tail
from masterflow._simulation.tally import Tally
from masterflow._simulation.unmet import UNMET, bounds_of, is_random, nearest_change, unmet_jumps
from masterflow._simulation.workers import Workers

MAX_MEMBERS = 10**9
_MARGIN = 10  # a value that is expected 30 times is as good as never missed
_TRIED_ROWS = 4  # at which rare data are forced; found by trial
_FEW = 100  # independent values; with fewer, any datum may be missed, and the errors show it
_DOMINATED = (
    "A few members dominate the moments of {}: the tail is heavy. If the data have no such tail, "
    "the gain may be too large."
)
_RARE_DATA = Diagnostic(
    "rare_data",
    "Some data come too seldom for this ensemble, but make such large steps that they add to the "
    "variances. The uncertainties allow for them. Raise `members`.",
)


def coverage_factor(members: int) -> float:
    """The standard errors that hold the truth 19 times in 20: two, or Student's if that is more."""
    return max(float(scipy.special.stdtrit(max(members - 1, 1), 0.975)), 2.0)


@np.errstate(all="ignore")
def sampling_error(moments: Moments, **others: Any) -> Uncertainty:
    """Of the mean and variance of n independent values, beside those of ``others`` figures.

    The mean of a skewed sample is skewed, which its standard error does not show. So with t the
    coverage factor, and m2 and m3 the central moments, Johnson's (1978) term is added:

        t * stderr + (2 t**2 + 1) / 6 * abs(m3) / (m2 n).

    A variance gets the same with m4 in place of m3. Its estimate is always skewed, so one more term
    gives Student's interval of its logarithm, for a few normal values.
    """
    count = max(moments.count, 2)
    factor = coverage_factor(count)
    johnson = (2 * factor**2 + 1) / 6
    assert moments.higher is not None
    third, fourth = np.nan_to_num(abs(moments.higher) / moments.squares) / count
    is_skewed = count * third > 3 * np.sqrt(6 / count * moments.variance)  # beyond a normal sample
    logarithmic = np.expm1(factor * min(np.sqrt(2 / (count - 1)), 8 / count)) * moments.variance
    return Uncertainty(
        factor * moments.stderr + johnson * third * is_skewed,
        np.hypot(factor * moments.variance_stderr + johnson * fourth, logarithmic),
        **others,
    )


class Sample(abc.ABC):
    """What is kept of the members so far, for one request. The first few keep their ``paths``."""

    _total: Tally  # once there are members
    _checked = np.zeros(1, int)  # the rows of the law at which extremes and witnesses are kept
    _data = 1  # that an observable reads for each member

    def __init__(self, simulator: Simulator, request: Request, paths: int) -> None:
        self.simulator = simulator
        self.problem = simulator.problem
        self.request = request
        self.paths = paths
        self.members = 0
        graphs = self.problem.increment_graph, self.problem.start_graph
        self.is_random = any(x.needed for x in graphs) or bool(request.fields)
        self._correction = 1.0  # the counted cost of the last members over their stated cost

    @property
    @abc.abstractmethod
    def steps(self) -> float:
        """Those that a member takes."""

    @abc.abstractmethod
    def _looking(self, members: int) -> float:
        """Roughly the seconds that go into observing one block of so many members."""

    @abc.abstractmethod
    def _tallies(self, members: int, workers: Workers) -> Iterator[Tally]:
        """Those of further blocks, in order, up to so many members in all."""

    @abc.abstractmethod
    def _tails(self, law: Law) -> Tails:
        """What the extremes show at the checked rows."""

    @abc.abstractmethod
    def shown(self) -> Law:
        """The law of the members so far, with the errors that they show."""

    def cost(self, count: int) -> float:
        """The seconds that so many more members would take."""
        size = self.simulator.block_size(count)
        stepping = self.simulator.start_cost + self.steps * self.simulator.cost
        return self._correction * count * (stepping + self._looking(size) / size)

    def affordable(self, seconds: float) -> int:
        """How many more members can be run in this time, to within 5%."""
        counts = np.geomspace(1, MAX_MEMBERS - self.members + 1, 400).astype(int).tolist()
        return max((x for x in set(counts) if self.cost(x) <= seconds), default=0)

    def grow(self, members: int, workers: Workers) -> None:
        """Run more members, up to so many in all. If work runs out, the finished blocks count."""
        count = members - self.members
        with np.errstate(all="ignore"), counted() as meter:
            for tally in self._tallies(members, workers):
                self._total = self._total + tally if self.members else tally
                self.members = self._total.members
        self._correction *= meter.spent / self.cost(count)

    @property
    def independent(self) -> float:
        """The number of independent values that the members are worth."""
        return self.members

    @property
    def _steps_by_row(self) -> Floats:
        """Those that lead up to each row of the law."""
        return np.full(1, self.steps)

    @functools.cached_property
    def _can_differ(self) -> Array:
        """Whether members can, as (row, component) over all components."""
        found = is_random(self.problem, self.request, self.request.verb == "stationary")
        return np.asarray(found[(self._steps_by_row > 0).astype(int)])

    def _law_of(self, moments: Moments, **fields: Any) -> Law:
        paths = self._total.paths
        return Law(
            mean=moments.mean,
            variance=moments.variance,
            covariance=moments.covariance if self.request.covariance else None,
            paths=paths.mT if paths.size else None,
            **fields,
        )

    def _with_quantiles(self, law: Law, sketch: Sketch | None, noise: Floats | float = 0.0) -> Law:
        if not sketch:
            return law
        can_differ = self._can_differ[:, self.request.kept]
        return with_quantiles(law, sketch, can_differ, self._bounds, noise)

    @functools.cached_property
    def _trials(self) -> dict[RareData, dict[int, Effects]]:
        """What rare steps and starts do at some rows. The witnesses stay as the sample grows."""
        is_transient = self.request.verb == "evolve"
        count = len(self._checked)
        trials: dict[RareData, dict[int, Effects]] = {}
        for of_start in {False, is_transient}:
            rare = RareData(self.problem, self.request, of_start)
            if not rare.has_any:
                continue
            if of_start:
                places = [0]
            elif rare.is_expensive:
                places = [-1]
            else:  # with the second, since the first may be the start
                places = sorted({*evenly_spaced(count, _TRIED_ROWS), min(1, count - 1)})
            trials[rare] = {}
            for k in places:
                row = self._checked[k]
                steps = self._steps_by_row[row] if is_transient else np.inf
                last = int(max(steps - 1, 0)) if is_transient else 0
                trials[rare][row] = rare.effects(self._total.states[k], last, steps)
        return trials

    @np.errstate(all="ignore")
    def _missed(self, law: Law, members: float) -> Floats:
        """What rare data may add to so many members' figures, as (statistic, row, component)."""
        rows = np.arange(len(law.mean))
        sizes = np.stack([np.sqrt(law.variance), law.variance], axis=1)
        total = np.zeros(sizes.shape)
        steps = self._steps_by_row
        for rare, trials in self._trials.items():
            errors = np.array(
                [rare.missed(x, members, steps[row], self._data) for row, x in trials.items()]
            )
            if rare.of_start:  # how fast it fades is not known, so only an outlying one counts
                variances = errors[0, 1, self.request.kept < self.problem.size]
                if not variances.size or any(variances > self._total.states[0].var(axis=0).max()):
                    total += errors
                continue
            # Between the rows they count as shares of the spreads, which may fall by decades.
            known = np.array([*trials])
            shares = between(rows, known, np.where(errors > 0, errors / sizes[known], 0.0))
            found = np.where(shares < 1, shares * sizes, between(rows, known, errors))
            total += np.nan_to_num(found, posinf=np.inf)
        return np.where(self._can_differ[:, self.request.kept], total.swapaxes(0, 1), 0.0)

    def may_miss_data(self) -> bool:
        """Whether its law may be too narrow, for lack of any rare datum or start."""
        law = self.shown()
        missed = self._missed(law, self.independent / _MARGIN)
        return bool((missed[1] > TOLERATED * law.variance).any())

    @functools.cached_property
    def _bounds(self) -> Floats:
        return bounds_of(self.problem, self.request)

    def _reach(self, law: Law) -> Floats:
        """How far an unmet event may move each component, as (row, component).

        That is to its bounds if it has any. Otherwise a part moves by one step, and an observable
        to its next value.
        """
        problem = self.problem
        request = self.request
        rows = self._checked
        farthest = abs(self._bounds[:, None] - law.mean).max(axis=0)
        is_part = request.kept < problem.size
        is_sought = (law.variance == 0) & ~is_part & ~np.isfinite(farthest)
        change = nearest_change(
            problem, request, self._total.states, law.mean[rows], is_sought[rows]
        )
        change[:, is_part] = problem.typical_step[request.kept[is_part]]
        nearest = between(np.arange(len(law.mean)), rows, change)
        return np.where(np.isfinite(farthest), farthest, nearest)

    def _with_unmet_jumps(self, law: Law, most: float) -> Law:
        """For observables of the state. The parts, and those with no spread, have their own."""
        places = evenly_spaced(len(self._checked), _TRIED_ROWS)
        states = self._total.states[places]
        found = np.array([unmet_jumps(self.problem, self.request, x, most) for x in states])
        found = between(np.arange(len(law.mean)), self._checked[places], found).swapaxes(0, 1)
        found = found * (self.request.kept >= self.problem.size) * (law.variance > 0)
        errors = law.errors
        return law.at_least(
            mean=np.hypot(errors.mean, found[0]), variance=np.hypot(errors.variance, found[1])
        )

    def _moments_of_parts(self, law: Law) -> Floats:
        """As (statistic, row, component). For a part that is not kept, those of a few members."""
        states = self._total.states
        rows = np.arange(len(law.mean))
        few = states.mean(axis=1), states.var(axis=1, ddof=min(states.shape[1] - 1, 1))
        moments = np.array([between(rows, self._checked, x) for x in few])
        kept = self.request.kept[self.request.kept < self.problem.size]
        moments[..., kept] = np.array([law.mean, law.variance])[..., : len(kept)]
        return moments

    @np.errstate(all="ignore")
    def law(self) -> Law:
        """That of `shown`, with an allowance for what the members do not show."""
        request = self.request
        law = self.shown()
        independent = self.independent
        spread_over_rows = functools.partial(between, np.arange(len(law.mean)), self._checked)
        tails = self._tails(law)
        is_bounded = np.isfinite(self._bounds).all(axis=0)

        missed = np.zeros((2, *law.mean.shape))
        if not request.is_trial:
            missed = self._missed(law, independent)
        assert law.uncertainty
        errors = law.uncertainty.combined(Uncertainty(*missed), np.hypot)
        law = attrs.evolve(law, uncertainty=errors)

        is_unmet = (law.variance == 0) | (spread_over_rows(tails.rests_on_few) & is_bounded)
        is_unmet &= self._can_differ[:, request.kept]
        if is_unmet.any():
            reach = is_unmet * self._reach(law)
            chance = UNMET / independent
            law = law.at_least(mean=chance * reach, variance=chance * reach**2)

        if self.problem.phases:
            states = self._total.states[-1]
            moments = self._moments_of_parts(law)
            most = UNMET / independent
            law = with_unmet_crossings(law, self.problem, request, moments, states, most)

        if request.verb != "first_passage" and inputs_through(request.graph, Form.JUMP):
            law = self._with_unmet_jumps(law, UNMET / independent)

        is_lost = np.array([*map(spread_over_rows, tails.is_lost)])
        is_lost &= ~is_bounded & (law.variance != 0)
        mean, variance = np.where(is_lost, np.inf, np.nan)
        law = law.at_least(mean=mean, variance=variance)
        law = law.noting(*heavy_tail(request, is_lost, _DOMINATED))

        variance = np.maximum(law.variance, law.variance[:, request.partners])
        is_short = (missed[1] > variance) & (request.kept < request.state_size) & ~is_lost[1]
        if is_short.any() and independent >= _FEW and request.verb != "first_passage":
            return law.noting(_RARE_DATA)
        return law
