"""Independent estimates, and the law that they give together.

Members that are still inside at a step t, long after the start, are in the quasi-stationary law.
From there they leave at a constant rate r, so the rest of their time is geometric. The law at the
exit is a mixture of these *late* exits and the *early* ones before t. For example,

    E T = E min(T, t) + P(T > t) / r.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Passage, Uncertainty
from masterflow._propagators.splitting.excursions import CLOCK, INSIDE, Excursions
from masterflow._propagators.splitting.ladder import Climb, Ladder, Rates
from masterflow._simulation.block import Block
from masterflow._simulation.passage import share_by_step
from masterflow._simulation.unmet import binomial_error
from masterflow._simulation.workers import Tick

REPLICAS = 32  # their scatter gives a standard error to 13%
_EVEN = 0.7  # the least share of the replicas that should carry the estimate; found by trial


class Replica(NamedTuple):
    """One estimate."""

    times: Floats  # of the early exits; inf for the other members
    # As (early or late, power, value). The powers are 0 to 2. The values are the member's clock,
    # and the kept components at its exit. Early sums are for one member, and late ones for a step.
    sums: Floats
    rates: Rates
    corners: list[Floats]  # the lowest and the highest components of the states at late exits


@attrs.frozen(eq=False)
class Replicas:
    """The work of each. Sums are taken about ``origin``, so that they do not cancel."""

    ladders: list[Ladder]
    members: int
    settling: int  # the step t
    origin: Floats

    def _sums(self, exits: Block) -> Floats:
        request = self.ladders[0].simulator.request
        deviations = request.narrowed(request.measure(exits.seen)) - self.origin[:, None]
        values = np.vstack([exits.rows[CLOCK], deviations])
        return np.array([np.sum(values**power, axis=1) for power in range(3)])

    def __call__(self, number: int, tick: Tick) -> Replica:
        simulator = self.ladders[0].simulator
        members = self.members
        rng = np.random.default_rng([simulator.seed, 1, number])
        start = simulator.start(slice(number * members, (number + 1) * members))
        block = Excursions(simulator, rng, tick).run(start, self.settling)
        stays = block.rows[INSIDE] != 0
        early = self._sums(block.where(~stays)) / members
        late = np.zeros(early.shape)
        rates = Rates()
        if block.has_failed.any() or not np.isfinite(early).all():
            rates.diverged = np.inf
        corners = []
        for ladder in self.ladders if stays.any() else ():
            well = block.select(np.resize(np.flatnonzero(stays), members))
            climb = Climb(ladder, well, members, rng, tick)
            climb.follow()
            rates += climb.rates
            if climb.rates.exits:
                exits = climb.exits
                late += self._sums(exits) * climb.rates.exits / len(exits.members)
                corners += [exits.state.min(axis=1), exits.state.max(axis=1)]
        times = np.where(stays, np.inf, block.rows[CLOCK])
        return Replica(times, np.array([early, late]), rates, corners)

    def _moments(self, sums: Floats) -> Floats:
        """As (mean or variance, value), for the time and then the kept components."""
        early, late = sums
        rate = _rate(sums)
        time = self.settling + 1 / rate
        late = late / late[0, 0]
        late[1:, 0] = time, time**2 + (1 - rate) / rate**2
        _, mean, square = early + (1 - early[0, 0]) * late
        return np.array([mean + np.append(0, self.origin), np.maximum(square - mean**2, 0)])

    @np.errstate(all="ignore")
    def law(self, found: list[Replica]) -> Law:
        """The errors of rates and times are factors, since their logarithms scatter evenly."""
        sums = np.array([x.sums for x in found])
        student = scipy.special.stdtrit(REPLICAS - 1, 0.975)
        moments, stderr = _jackknife(self._moments, sums)
        time = moments[:, 0]
        time_errors = time * np.expm1(student * stderr[:, 0] / time)
        steps = self.ladders[0].simulator.request.steps
        survival = None
        doubt = np.zeros(1)
        if steps is not None:
            rate, rate_stderr = _jackknife(_rate, sums)
            times = np.concatenate([x.times for x in found])
            gone = share_by_step(times, steps)
            decay = np.log1p(-rate) * np.maximum(steps - self.settling, 0)
            survival = (1 - gone) * np.exp(decay)
            slowest = (1 - gone) * np.exp(decay / np.exp(student * rate_stderr / rate))
            # The rate is known far better than the few early exits are, unless there were any.
            early = binomial_error(gone, times.size) if gone.any() else rate * self.settling
            doubt = slowest - survival + early
        law = Law(
            mean=moments[:1, 1:],
            variance=moments[1:, 1:],
            mean_stderr=stderr[:1, 1:],
            diverged=np.zeros(len(doubt)),
            uncertainty=Uncertainty(
                mean=student * stderr[:1, 1:],
                variance=student * stderr[1:, 1:],
                passage=time_errors[0],
                passage_variance=time_errors[1],
                survival=doubt,
            ),
            passage=Passage(time[0], time[1], 1.0, survival, stderr[0, 0]),
        )
        return law.noting(*_check_spread(sums[:, 1, 0, 0]))


def _rate(sums: Floats) -> Any:
    """That of late exits. Each comes from a pass some steps ago, when more members were inside."""
    flux, under_way = sums[1, :2, 0]  # the second is the flux times the duration of an excursion
    return flux * (1 + under_way / (1 - min(under_way, 0.5)) ** 1.5)


def _jackknife(estimate: Callable[[Floats], Any], sums: Floats) -> tuple[Floats, Floats]:
    """A function of the mean over the replicas, and its standard error (Tukey, 1958)."""
    value = estimate(sums.mean(axis=0))
    scale = np.maximum(abs(value), 1e-300)  # its square may overflow
    others = [estimate(np.delete(sums, k, 0).mean(axis=0)) / scale for k in range(REPLICAS)]
    stderr = np.std(others, axis=0) * scale * np.sqrt(REPLICAS - 1)
    return value, np.nan_to_num(stderr, nan=np.inf, posinf=np.inf)


def _check_spread(rates: Floats) -> Iterator[Diagnostic]:
    """With a poor score their law is very skewed, and their mean tends to be low."""
    effective = 1 / np.sum((rates / rates.sum()) ** 2)
    if effective < _EVEN * REPLICAS:
        yield Diagnostic(
            "poor_score",
            f"About {effective:.0f} of the {REPLICAS} replicas carry the estimate, so the time "
            "may be too long by more than its uncertainty. Raise `members`; or, unless the exit "
            "comes in a few large jumps, give a `score` that follows the way out more closely.",
        )
