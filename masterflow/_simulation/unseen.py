"""What a sample does not show, as part of its uncertainty: rare data, unmet events, far tails."""

import functools
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.paths import between
from masterflow._problem import Diagnostic, Law, Problem, Request, Uncertainty
from masterflow._simulation.rare_data import Effects, RareData
from masterflow._simulation.tails import Tails, heavy_tail
from masterflow._simulation.unmet import UNMET, bounds_of, is_random

_WITNESSES, _WITNESSED = 16, 2**17  # states that are kept of a row, and numbers in them
_WIDER = 2.0 ** np.arange(1, 11)  # times the spread of the states
_TRIED_ROWS = 4
_FEW = 100  # independent values; with fewer, any datum may be missed, and the errors show it
_DOMINATED = (
    "A few members dominate the moments of {}: the tail is heavy. If the data have no such tail, "
    "the gain may be too large."
)


def witnesses(states: Floats) -> Floats:
    """A few of the states, from (component, member) to (member, component)."""
    return states[:, : int(np.clip(_WITNESSED // len(states), 2, _WITNESSES))].T.copy()


class Seen(NamedTuple):
    """A sample at some of its ``rows``."""

    rows: Integers
    states: Floats  # (row, member, component): its `witnesses`
    tails: Tails
    independent: float  # the values that the members are worth
    steps: Floats  # that lead up to each row of the law
    data: int = 1  # that an observable reads for each member


@attrs.define(eq=False, slots=False)
class Unseen:
    """For one sample. Its first members are the witnesses, so their trials are made once."""

    problem: Problem
    request: Request
    _effects: dict[tuple[bool, int], Effects] = attrs.field(factory=dict, init=False)

    def __getstate__(self) -> dict[str, object]:
        return {"problem": self.problem, "request": self.request}  # for a worker

    @functools.cached_property
    def _rare(self) -> list[RareData]:
        starts = (False, True) if self.request.verb == "evolve" else (False,)
        return [x for k in starts if (x := RareData(self.problem, self.request, k)).has_any]

    @functools.cached_property
    def _bounds(self) -> Floats:
        return bounds_of(self.problem, self.request)[:, self.request.kept]

    @functools.cached_property
    def _is_random(self) -> Array:
        return is_random(self.problem, self.request)

    def is_random(self, steps: Floats) -> Array:
        """Whether members can differ after so many steps, as (row, component)."""
        return np.asarray(self._is_random[(steps > 0).astype(int)])

    def _effects_at(self, rare: RareData, seen: Seen, place: int) -> Effects:
        row = int(seen.rows[place])
        if (key := (rare.of_start, row)) not in self._effects:
            taken = seen.steps[row] if self.request.verb == "evolve" else np.inf
            step = int(max(taken - 1, 0)) if taken < np.inf else 0
            self._effects[key] = rare.effects(seen.states[place], step, taken)
        return self._effects[key]

    @np.errstate(all="ignore")
    def missed(self, law: Law, seen: Seen, members: float) -> Floats:
        """What rare data may add to so many members' figures, as (statistic, row, component)."""
        total, rows = np.zeros((2, *law.mean.shape)), np.arange(len(law.mean))
        sizes = np.array([np.sqrt(law.variance), law.variance]).swapaxes(0, 1)
        places = np.unique(np.linspace(0, len(seen.rows) - 1, _TRIED_ROWS).round().astype(int))
        places = np.union1d(places, min(1, len(seen.rows) - 1))  # the first may be the start
        for rare in self._rare:
            own = places[:1] if rare.of_start else places[-1:] if rare.is_dear else places
            known = seen.rows[own]
            errors = np.array(
                [
                    rare.missed(self._effects_at(rare, seen, k), members, steps, seen.data)
                    for k, steps in zip(own, seen.steps[known], strict=True)
                ]
            )
            if rare.of_start:  # how fast it fades is not known, so only an outlying one counts
                usual = seen.states[0].var(axis=0).max()
                is_outlying = errors[0, 1, self.request.kept < self.problem.size] > usual
                total += errors[0, :, None] * (is_outlying.any() or not is_outlying.size)
                continue
            # As shares of the spreads, which may fall by decades between the rows.
            shares = between(rows, known, np.where(errors > 0, errors / sizes[known], 0.0))
            found = np.where(shares < 1, shares * sizes, between(rows, known, errors))
            total += np.nan_to_num(found, posinf=np.inf).swapaxes(0, 1)
        return np.where(self.is_random(seen.steps)[:, self.request.kept], total, 0.0)

    def _reach(self, law: Law, seen: Seen) -> Floats:
        """How far an unmet event may move each component: as far as the bounds, or wider states."""
        problem, request = self.problem, self.request
        centre = seen.states.mean(axis=1, keepdims=True)
        deviations = np.concatenate([seen.states - centre, centre - seen.states], axis=1)
        nearest = np.zeros((len(seen.rows), len(request.kept)))
        is_open = (law.variance[seen.rows] == 0) & (request.kept >= problem.size)
        is_open &= ~np.isfinite(self._bounds).all(axis=0) & (
            np.ptp(deviations, axis=(1, 2))[:, None] > 0
        )
        for factor in _WIDER:
            if not (is_open & (nearest == 0)).any():
                break
            states = np.clip(centre + factor * deviations, problem.low, problem.high)
            values = request.narrowed(request.measure(states.mT))
            moved = np.fmax.reduce(abs(values - law.mean[seen.rows, :, None]), axis=-1)
            nearest = np.where(nearest > 0, nearest, np.nan_to_num(moved) * is_open)
        nearest = between(np.arange(len(law.mean)), seen.rows, nearest)
        parts = request.kept[request.kept < problem.size]
        if (law.variance[:, : len(parts)] == 0).any():
            nearest[:, : len(parts)] = problem.typical_step[parts]
        farthest = abs(self._bounds[:, None] - law.mean).max(axis=0)
        return np.where(np.isfinite(farthest), farthest, nearest)

    @np.errstate(all="ignore")
    def covered(self, law: Law, seen: Seen) -> Law:
        """The sample's law, with all this in its uncertainty."""
        request, rows = self.request, np.arange(len(law.mean))
        missed = self.missed(law, seen, seen.independent)
        assert law.uncertainty
        law = attrs.evolve(
            law, uncertainty=law.uncertainty.combined(Uncertainty(*missed), np.hypot)
        )
        is_bounded = np.isfinite(self._bounds).all(axis=0)
        rests_on_few = between(rows, seen.rows, seen.tails.rests_on_few)
        is_unmet = (law.variance == 0) | (rests_on_few & is_bounded)
        is_unmet &= self.is_random(seen.steps)[:, request.kept]
        if is_unmet.any():
            reach, chance = is_unmet * self._reach(law, seen), UNMET / seen.independent
            law = law.at_least(mean=chance * reach, variance=chance * reach**2)
        is_lost = np.array([between(rows, seen.rows, x) for x in seen.tails.is_lost])
        is_lost &= ~is_bounded & (law.variance != 0)
        mean, variance = np.where(is_lost, np.inf, np.nan)
        law = law.at_least(mean=mean, variance=variance).noting(
            *heavy_tail(request, is_lost, _DOMINATED)
        )
        is_short = (missed[1] > law.variance) & (request.kept < request.state_size) & ~is_lost[1]
        if is_short.any() and seen.independent >= _FEW and request.verb != "first_passage":
            message = (
                "Some data come too seldom for this ensemble, but make such large steps that they "
                "add to the variances. The uncertainties allow for them. Raise `members`."
            )
            law = law.noting(Diagnostic("rare_data", message))
        return law
