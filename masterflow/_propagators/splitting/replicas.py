"""Independent estimates, and the law that they give together.

Members that are still inside at a step t, long after the start, are in the quasi-stationary law.
From there they leave at a constant rate r, so that ``E T = E min(T, t) + P(T > t) / r``.
"""

from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Diagnostic, Law, Passage, Request, Uncertainty
from masterflow._propagators.splitting.excursions import CLOCK, INSIDE
from masterflow._propagators.splitting.ladder import Ladder, Rates
from masterflow._propagators.splitting.well import free
from masterflow._simulation.unmet import binomial_error
from masterflow._simulation.workers import Tick

REPLICAS = 32
_SETTLING = 4  # times in which the well forgets


class Replica(NamedTuple):
    """Its sums hold the weight, then the first and the second moments of the state at the exit."""

    times: Floats  # of those that left early; inf for the others
    early: Floats  # sums, over all the members
    late: Floats  # sums, in a step
    rates: Rates  # without states
    extremes: Floats  # of the state at a late exit, as (end, component)


@attrs.frozen(eq=False)
class Replicas:
    """The work of each. Moments are taken about ``origin``."""

    ladders: list[Ladder]
    members: int
    seed: int
    origin: Floats

    @property
    def settling(self) -> int:
        """The step t."""
        return _SETTLING * self.ladders[0].forgetting

    @property
    def request(self) -> Request:
        """What is asked."""
        return self.ladders[0].excursions.simulator.request

    def _sums(self, states: Floats, weight: float) -> Floats:
        values = self.request.narrowed(self.request.measure(states)) - self.origin[:, None]
        sums = [states.shape[1]], values.sum(axis=1), np.vecdot(values, values)
        return np.asarray(weight * np.concatenate(sums))

    def __call__(self, number: int, tick: Tick) -> Replica:
        own, rng = self.ladders[0].excursions, np.random.default_rng([self.seed, 1, number])
        start = own.simulator.start(slice(number * self.members, (number + 1) * self.members))
        block, total = free(own, start, self.settling, tick), Rates()
        stays = block.rows[INSIDE] != 0
        early = self._sums(own.seen(block)[:, ~stays], 1 / self.members)
        late, extremes = (
            np.zeros(len(early)),
            np.outer([np.inf, -np.inf], np.ones(len(own.seen(block)))),
        )
        for ladder in self.ladders if stays.any() else ():
            well = block.select(np.resize(np.flatnonzero(stays), self.members))
            found = ladder.rates(well, rng, tick)
            total.add(found)
            if found.states is not None:
                late += self._sums(found.states, found.exits / found.states.shape[1])
                total.duration += found.exits * found.duration
                extremes[0] = np.minimum(extremes[0], found.states.min(axis=1))
                extremes[1] = np.maximum(extremes[1], found.states.max(axis=1))
        return Replica(np.where(stays, np.inf, block.rows[CLOCK]), early, late, total, extremes)

    def _figures(self, sums: Floats) -> Floats:
        """The rate, the mean and variance of the time, and those of the state at the exit."""
        (stays, time, square, duration), (early, late) = sums[:4], np.split(sums[4:], 2)
        # An exit comes from a pass some steps ago, when there were more members inside.
        rate = late[0] * (1 + duration / (1 - min(duration, 0.5)) ** 1.5)
        mean = time + stays / rate
        variance = square + stays * (2 * self.settling + (2 - rate) / rate) / rate - mean**2
        first, second = np.split(early[1:] + stays * late[1:] / late[0], 2)
        spread = np.maximum(second - first**2, 0)
        return np.concatenate([[rate, mean, variance], first + self.origin, spread])

    @np.errstate(all="ignore")
    def law(self, found: list[Replica], steps: Integers | None) -> Law:
        """Its errors are the jackknife's."""
        times = np.array([x.times for x in found])
        waits = np.minimum(times, self.settling)
        columns = np.isinf(times).mean(axis=1), waits.mean(axis=1), np.mean(waits**2, axis=1)
        sums = np.column_stack([*columns, [[x.rates.duration, *x.early, *x.late] for x in found]])
        figures = self._figures(sums.mean(axis=0))
        others = [self._figures(np.delete(sums, k, 0).mean(axis=0)) for k in range(len(sums))]
        stderr = np.std(others / (scale := np.maximum(abs(figures), 1e-300)), axis=0) * scale
        stderr = np.nan_to_num(stderr * np.sqrt(len(sums) - 1), nan=np.inf, posinf=np.inf)
        (rate, mean, variance), student = figures[:3], scipy.special.stdtrit(len(sums) - 1, 0.975)
        (means, variances), errors = (x[3:].reshape(2, 1, -1) for x in (figures, stderr))
        factors = np.expm1(student * stderr[:3] / figures[:3])  # their logarithms scatter evenly
        survival, doubt = None, np.zeros(1)
        if steps is not None:
            gone = np.searchsorted(np.sort(times, axis=None), steps, side="right") / times.size
            decay = np.log1p(-rate) * np.maximum(steps - self.settling, 0)
            survival = (1 - gone) * np.exp(decay)
            # The rate is known far better than the few early exits are, unless there were any.
            early = binomial_error(gone, times.size) if gone.any() else rate * self.settling
            doubt = early + (1 - gone) * (np.exp(decay / (1 + factors[0])) - np.exp(decay))
        return Law(
            mean=means,
            variance=variances,
            mean_stderr=errors[0],
            diverged=np.zeros(1 if steps is None else len(steps)),
            uncertainty=Uncertainty(
                student * errors[0],
                student * errors[1],
                passage=mean * factors[1],
                passage_variance=variance * factors[2],
                survival=doubt,
            ),
            passage=Passage(mean, variance, 1.0, survival, stderr[1]),
        ).noting(*_check_spread(np.array([x.late[0] for x in found])))


def _check_spread(rates: Floats) -> Iterator[Diagnostic]:
    """With a poor score their law is very skewed, and their mean tends to be low."""
    shares = rates / rates.sum()
    if (effective := 1 / np.sum(shares**2)) < 0.7 * len(rates):
        yield Diagnostic(
            "poor_score",
            f"About {effective:.0f} of the {len(rates)} replicas carry the estimate, so the time "
            "may be too long by more than its uncertainty. Raise `members`; or, unless the exit "
            "comes in a few large jumps, give a `score` that follows the way out more closely.",
        )
