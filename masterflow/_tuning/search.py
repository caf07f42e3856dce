"""The lowest point by one method: a scan, and then a race of descents from its hollows.

In each round the stencils narrow where they still resolve something. Where they do not, a
simulation gets more members. So precision is spent only near the best.
"""

import math

import attrs
import numpy as np

from masterflow._accuracy.methods import inner, named
from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Floats
from masterflow._order_parameters import OrderParameters
from masterflow._problem import Propagator
from masterflow._tuning.descent import Descent
from masterflow._tuning.space import Point
from masterflow._tuning.trials import Trial, Trials

# These were found by trial.
_SCANNED = 16  # points along one range; twice as many for each further one
_MOST_SCANNED = 256
_CROWDING = 6  # the power of the shares in a second scan, which looks near the bounds
_HOLLOWS = 3  # of one branch, from which descents start
_FLAT = 1e-3  # of the objective: a rise across the stencil that leaves far less to be gained
_FINE = 0.1  # the widest last stencil; its parabola finds a gain to about the square of this
_NARROWING = 4  # times, in one round at most
_GROWTH = 4  # times the members, in one round
_WALKED = 20  # steps to the next choice, in which a walk must gain something that can be resolved
_MARGIN = 1.3  # times the members that seem needed
_MOST_ROUNDS = 24


@attrs.frozen
class Effort:
    """How far a simulation may grow: to ``most`` members, an ``aim`` or so many counted seconds."""

    most: int = 0
    aim: float = 0.0
    enough: float = math.inf  # for the winner, which gets as many seconds again
    seconds: float = math.inf


def members_of(method: Propagator) -> int:
    """0 for a theory."""
    return getattr(inner(method), "members", 0)


def resampled(method: Propagator, **settings: object) -> Propagator:
    """A simulation with other settings."""
    changed = attrs.evolve(inner(method), **settings)  # type: ignore[misc]
    return attrs.evolve(method, method=changed) if isinstance(method, OrderParameters) else changed


class Search:
    """It begins with ``method``, which then stands for the latest and finest one."""

    def __init__(self, trials: Trials, method: Propagator, effort: Effort) -> None:
        self._trials = trials
        self._space = trials.space
        self._effort = effort
        self._methods = [method]
        self.failure = ""  # why a point beside the winner gave no answer

    @property
    def method(self) -> Propagator:
        """The finest so far."""
        return self._methods[-1]

    def _objective(self, points: list[Point]) -> Floats:
        return self._trials.values(self.method, points)

    def _trial(self, point: Point) -> Trial:
        self._objective([point])
        return self._trials.done[named(self.method)][point]

    def run(self) -> Point:
        """The winner."""
        best = self._walk(self._race())
        self.failure = max((self._trial(x).failure for x in best.stencil), default="")
        return best.point

    def _race(self) -> Descent:
        racing = self._scan()
        for _ in range(_MOST_ROUNDS):
            before = self._work
            self._objective([x.point for x in racing])  # together, for the executor
            for descent in racing:
                descent.descend(self._objective, self._noise(descent))
            racing = sorted((x for x in racing if np.isfinite(x.value)), key=lambda x: x.value)
            if not racing:  # more members have met a divergence that the few missed
                racing = self._scan()
                continue
            reach = racing[0].value + self._noise(racing[0])
            racing = [
                x
                for k, x in enumerate(racing)
                if np.any(x.is_at_edge) or x.value - x.rises.sum() - self._noise(x) <= reach
                if not any(better.covers(x.point) for better in racing[:k])
            ]
            is_narrowed = [self._narrow(x) for x in racing]
            if not (any(is_narrowed) or self._grow(racing[0], self._work - before)):
                break
        return racing[0]

    def _walk(self, best: Descent) -> Descent:
        """Along long lists of choices. The next may be better only once the rest is tuned to it."""
        space = self._space
        while True:
            noise = self._noise(best)
            others = [
                Descent(space, x, best.widths, space.is_continuous)
                for x in space.beside(best.point)
            ]
            for descent in others:
                descent.descend(self._objective, noise)
            lowest = min([best, *others], key=lambda x: x.value)
            if lowest.value >= best.value - max(noise, _FLAT * abs(best.value)) / _WALKED:
                return lowest
            best = lowest

    def _scan(self) -> list[Descent]:
        """If all of a branch diverges, it is looked at again, closer to the bounds."""
        space = self._space
        count = min(_SCANNED * 2 ** max(len(space.ranges) - 1, 0), _MOST_SCANNED)
        shares = space.spread(count)
        spacing = count ** (-1 / shares.shape[1])
        self._objective([space.at_shares(b, own) for b in space.branches for own in shares])
        found = []
        for branch in space.branches:
            for own in (shares, np.vstack([shares**_CROWDING, 1 - shares**_CROWDING])):
                points = [space.at_shares(branch, x) for x in own]
                if hollows := _hollows(own, self._objective(points), 1.5 * spacing):
                    widths = np.maximum(spacing / 2 * space.span, _FINE)
                    found += [
                        Descent(space, x, widths) for x in dict.fromkeys(points[k] for k in hollows)
                    ]
                    break
        if not found:
            done = self._trials.done[named(self.method)].values()
            reason = next((f" The method says: {x.failure}" for x in done if x.failure), "")
            raise ConvergenceError(
                f"Every point diverges, or has no finite objective, in {len(done):,} trials by "
                f"{named(self.method)}. Let the range of the gain reach lower.{reason}"
            )
        return found

    def _noise(self, descent: Descent) -> float:
        """The sampling error at its point. A theory has none, and a lone member shows none."""
        return self._trial(descent.point).error if members_of(self.method) > 1 else 0.0

    def _narrow(self, descent: Descent) -> bool:
        """Narrow the stencil where there is more to resolve. False if there is nowhere."""
        noise = self._noise(descent)
        is_rough = descent.rises > max(2 * noise, _FLAT * abs(descent.value))
        fine = _FINE * np.sqrt(self._space.sizes)  # an entry of a vector matters less
        is_rough |= (descent.is_at_edge | (not noise)) & (descent.widths > fine)
        is_rough &= descent.widths > self._space.grain(descent.point)
        # A rise goes as the width squared, and must not sink into the noise.
        factors = np.where(descent.rises > _NARROWING**2 * noise, _NARROWING, _NARROWING**0.5)
        descent.widths = np.where(is_rough, descent.widths / factors, descent.widths)
        return bool(is_rough.any())

    @property
    def _work(self) -> float:
        done = self._trials.done
        return sum(x.work for method in self._methods for x in done.get(named(method), {}).values())

    def _grow(self, best: Descent, round_cost: float) -> bool:
        """Take more members, if they are wanted and one more round of them fits."""
        most, aim, _, seconds = attrs.astuple(self._effort)
        members = members_of(self.method)
        if members >= most or self._noise(best) <= aim * abs(best.value):
            return False
        wanted = most if most < 2 * _GROWTH * members else _GROWTH * members
        affordable = members * (seconds - self._work) / (round_cost + 1e-9)
        more = int(min(wanted, affordable))
        if more < min(2 * members, most):
            return False
        self._methods.append(resampled(self.method, members=more))
        return True

    def members_to_confirm(self, point: Point) -> int:
        """Those of the search; or more, if one run of them can make the objective good enough."""
        trial = self._trial(point)
        needed = _MARGIN * (trial.error / (self._effort.enough * abs(trial.value) + 1e-100)) ** 2
        times = min(needed, self._effort.seconds / trial.work)
        return int(min(members_of(self.method) * max(1, times), self._effort.most))


def _hollows(shares: Floats, values: Floats, radius: float) -> list[int]:
    """The lowest few of the finite points that have no lower or earlier equal one nearby."""
    order = np.argsort(values, kind="stable")[: np.isfinite(values).sum()]
    is_near = abs(shares[order, None] - shares[order]).max(axis=2) < radius
    return [int(k) for k in order[~np.tril(is_near, -1).any(axis=1)][:_HOLLOWS]]
