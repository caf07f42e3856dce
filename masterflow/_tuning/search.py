"""The lowest point by one method: a scan, and then a race of descents from its hollows.

In each round the stencils narrow where they still resolve something. Where they do not, a
simulation gets more members. So precision is spent only near the best.
"""

import itertools
import math

import attrs
import numpy as np

from masterflow._accuracy.methods import inner, is_sampling, named
from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Floats
from masterflow._order_parameters import OrderParameters
from masterflow._problem import Propagator
from masterflow._tuning.descent import Descent
from masterflow._tuning.scan import Scan
from masterflow._tuning.space import GRAIN, Branch, Point
from masterflow._tuning.trials import Trial, Trials

# These were found by trial.
_FLAT = 1e-3  # of the objective: a rise across the stencil that leaves far less to be gained
_FINE = 0.1  # the widest last stencil; its parabola finds a gain to about the square of this
_NARROWING = 4  # times, in one round at most
_GROWTH = 4  # times the members, in one round
_CHALLENGERS = 3  # points outside the race that may join it at once
_OUTSIDERS = 32  # that are looked at again with more members, or as many as one scan has
_MARGIN = 1.3  # on the members that seem needed, and on the cost of a round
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
    return getattr(inner(method), "members", 0) if is_sampling(method) else 0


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
        self._scan = Scan(trials.space)
        self._tuned: dict[Branch, Point] = {}  # the lowest point of each branch that has descended
        self.doubt = ""  # why the best point may lie elsewhere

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
        racing = self._first_descents()
        outsiders = None
        for rounds in itertools.count():
            before = self._work
            racing = self._round(racing) or self._round(self._first_descents())
            best = racing[0]
            if rounds == _MOST_ROUNDS:
                break
            is_narrowed = [self._narrow(x) for x in racing]
            if any(is_narrowed):
                continue
            round_cost = self._work - before
            if outsiders is None:
                others = list(self._scan.between(self._tuned))
                outsiders = [*self._scan.points, *others]
                if challengers := self._challengers(others, racing, math.inf):
                    racing += challengers
                    continue
            # The few members so far could not tell these from the best.
            outsiders = self._lowest(outsiders, best.value + 2 * self._noise(best))
            del outsiders[max(_OUTSIDERS, len(self._scan.shares)) :]
            if not self._grow(best, round_cost):
                break
            racing += self._challengers(outsiders, racing, self._trial(best.point).value)
        self._doubt(best)
        return best.point

    def _descents(self, points: list[Point]) -> list[Descent]:
        widths = np.maximum(self._scan.spacing / 2 * self._space.span, _FINE)
        return [Descent(self._space, x, widths) for x in points]

    def _first_descents(self) -> list[Descent]:
        """Also after more members have met a divergence that the few missed."""
        hollows = self._scan.hollows(self._objective)
        if not hollows:
            done = self._trials.done[named(self.method)].values()
            reason = next((f" The method says: {x.failure}" for x in done if x.failure), "")
            raise ConvergenceError(
                f"Every point diverges, or has no finite objective, in {len(done):,} trials by "
                f"{named(self.method)}. Let the range of the gain reach lower, or see whether the "
                f"objective can be NaN.{reason}"
            )
        return self._descents(hollows)

    def _round(self, racing: list[Descent]) -> list[Descent]:
        """Let each descend. Those that may still win are left, the lowest first."""
        self._objective([x.point for x in racing])  # together, for the executor
        for descent in racing:
            descent.descend(self._objective, self._noise(descent))
        racing = sorted((x for x in racing if np.isfinite(x.value)), key=lambda x: x.value)
        self._tuned |= {x.point.branch: x.point for x in reversed(racing)}
        left = racing[:1]
        for x in racing[1:]:
            hope = x.rises.sum() + self._noise(x) + self._noise(left[0])
            may_win = np.any(x.is_at_edge) or x.value - hope < left[0].value
            if may_win and not any(better.covers(x.point) for better in left):
                left.append(x)
        return left

    def _lowest(self, points: list[Point], limit: float) -> list[Point]:
        """Those whose objective is finite and at most the limit, the lowest first."""
        values = self._objective(points)
        order = np.argsort(values, kind="stable")
        return [points[k] for k in order if values[k] <= limit and values[k] < math.inf]

    def _challengers(
        self, points: list[Point], racing: list[Descent], limit: float
    ) -> list[Descent]:
        """From the lowest few below the limit that no descent stands for."""
        apart = [x for x in points if not any(descent.covers(x) for descent in racing)]
        return self._descents(self._lowest(apart, np.nextafter(limit, -np.inf))[:_CHALLENGERS])

    def scanned(self) -> list[Point]:
        """The finite points of the first scan, the lowest first."""
        done = self._trials.done[named(self._methods[0])]
        finite = [x for x in self._scan.points if x in done and done[x].value < math.inf]
        return sorted(finite, key=lambda x: done[x].value)

    def _doubt(self, best: Descent) -> None:
        done = [x for own in self._methods for x in self._trials.done[named(own)].values()]
        finite = [x.value for x in done if x.value < math.inf]
        if failure := max((self._trial(x).failure for x in best.stencil), default=""):
            self.doubt = f"The best point found lies beside some that gave no answer. {failure}"
            if is_sampling(self.method):  # its burn-in gave up, which says nothing of the objective
                raise ConvergenceError(
                    f"The objective is least at {self._trials.describe(best.point)}, beside points "
                    "that the simulation cannot answer and that may be better. Narrow the range to "
                    f"leave those out, or give `steps`. There: {failure}"
                )
        elif self._space.span.any() and len(finite) > 1 and min(finite) == max(finite):
            self.doubt = (
                "The objective was the same wherever it was finite, so this point is arbitrary."
            )

    def _noise(self, descent: Descent) -> float:
        """The sampling error at its point. A theory has none, and a lone member shows none."""
        return self._trial(descent.point).error if members_of(self.method) > 1 else 0.0

    def _narrow(self, descent: Descent) -> bool:
        """Narrow the stencil where there is more to resolve. False if there is nowhere."""
        noise = self._noise(descent)
        is_rough = descent.rises > max(2 * noise, _FLAT * abs(descent.value))
        fine = _FINE * np.sqrt(self._space.sizes)  # an entry of a vector matters less
        is_rough |= (descent.is_at_edge | (not noise)) & (descent.widths > fine)
        is_rough &= descent.widths > GRAIN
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
        wanted = min(most, members * max(_times_needed(self._trial(best.point), aim), 2))
        if wanted >= 2 * _GROWTH * members:
            wanted = _GROWTH * members
        affordable = members * (seconds - self._work) / (_MARGIN * round_cost + 1e-9)
        more = int(min(wanted, affordable))
        if more < min(2 * members, most):
            return False
        self._methods.append(resampled(self.method, members=more))
        return True

    def members_to_confirm(self, point: Point) -> int:
        """Those of the search; or more, if one run of them can make the objective good enough."""
        if not self._effort.aim:  # the user named the members
            return self._effort.most
        trial = self._trial(point)
        times = min(_times_needed(trial, self._effort.enough), self._effort.seconds / trial.work)
        return int(min(members_of(self.method) * max(1, times), self._effort.most))


@np.errstate(all="ignore")
def _times_needed(trial: Trial, share: float) -> float:
    """The members, for the error to become this share of the objective."""
    return float(_MARGIN * np.divide(trial.error, share * abs(trial.value)) ** 2)
