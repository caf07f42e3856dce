"""The moments through the steps, in stretches between which the averages are found afresh."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from masterflow._cost import ADDITION, in_numpy
from masterflow._errors import ConvergenceError
from masterflow._expression.graph import walk
from masterflow._modes import long_steps
from masterflow._modes.averages import Expansion
from masterflow._modes.recursion import Recursion
from masterflow._modes.scatter import Scatter
from masterflow._modes.start import first_state
from masterflow._modes.stepping import Setting, Stepper
from masterflow._modes.strays import IN_A_DIRECTION, strays_of
from masterflow._numerics.arrays import Floats, Integers, pieces
from masterflow._problem.problem import MAX_FOLLOWED, require_followed
from masterflow._tasks import progress_bar

TOLERANCE = 2e-3  # of the averages, at the end of a stretch
EXACT_TOLERANCE = 1e-12  # where they are linear in B, and only rounding is left
# These were found by trial.
_LOOSER = 6  # times the tolerance, for a twin
_FINEST = 30  # stretches in which the steps double; no twin can ask for more
_FEW = 6  # coordinates of the point; with more, expansions are dear, and the tolerance grows
_CALM = 4_096  # steps since the drivers last changed fast, after which the moments are smooth
_FAST = 1e-4  # a relative change of a driver in one step
_CURRICULUM = 0.05  # of its range: the most that a function of a Clock changes in a stretch
_PROMPT = 1.0  # seconds, within which every step is taken
_MOST_STRETCHES = 1_500  # of a run that is too long to follow step by step
_PIECE = 2**16  # steps at once
_RECORDS = 2**23  # numbers in the records of a stretch


def cost_of_run(recursion: Recursion, steps: int) -> float:
    """Roughly the seconds of a `Run`, with its compilation."""
    operations = sum(1 for _ in walk([*recursion.new, *recursion.sums.values()]))
    is_straying = bool(recursion.problem.start_graph.sources) and not recursion.is_exact
    members = recursion.members + IN_A_DIRECTION * is_straying
    step = ADDITION * operations * recursion.mode.size
    leaps = math.log2(1 + steps / _CALM) * long_steps.cost_of(recursion) * 3
    walking = min(steps * step, max(_CALM * step + leaps, _PROMPT / members))
    averages = recursion.averages
    nodes = members * averages.nodes.count(0) * (averages.size + 3) * len(averages.functions)
    stretches = math.log2(steps + 2) * (1 if recursion.is_exact else 5)
    return (
        0.1
        + 1e-3 * operations
        + members * walking
        + stretches * (in_numpy(2_000, 0) + in_numpy(10, nodes))
    )


class Stretch(NamedTuple):
    """The records at the wanted steps within it, and at its end."""

    steps: Integers
    records: Floats  # (step, member, entry)
    expansion: Expansion  # at its end


class Run:
    """The answer's member comes first. Unless the recursion is exact, twins and strays follow."""

    def __init__(self, stepper: Stepper, may_leap: bool) -> None:
        self.stepper = stepper
        self.recursion = r = stepper.recursion
        self.scatter = Scatter(stepper) if not r.is_exact else None
        self.tolerance = TOLERANCE * np.clip(r.averages.size / _FEW, 1, 3)
        if r.is_exact:
            self.tolerance = EXACT_TOLERANCE
        self.has_leapt = False
        first = first_state(stepper)
        self.states = np.tile(first, (r.members, 1))  # after the latest stretch
        if not r.is_exact:
            self.states = np.vstack([self.states, strays_of(stepper, first)])
        self.members = len(self.states)
        self._may_leap = may_leap
        self._last_rough = 0
        # The members with slopes of their own. Where those are dear, others must first err.
        self._leaders = self.members if r.averages.size < _FEW else 1

    def _refreshed(self, states: Floats, n: int) -> Setting:
        """It also brings the observables in the states up to date."""
        stepper = self.stepper
        r = self.recursion
        drivers = r.drivers_at(np.array([n]))[0]
        shifts = np.zeros((self.members, len(r.shifts)))
        unshifted = stepper.point(stepper.numbers(states, shifts, drivers), self.members)
        if self.scatter:
            self.scatter.look(states[0], drivers)
            shifts[1 : 1 + r.twins] = self.scatter.shifts(unshifted[1 : 1 + r.twins])
        numbers = stepper.numbers(states, shifts, drivers)
        point = stepper.point(numbers, self.members)
        expansion = r.averages.expansion(point, unshifted, self._leaders)
        states[:, stepper.observed] = stepper.observe(numbers, expansion)
        return Setting(shifts, np.eye(self.members, len(r.doubts), -1 - r.twins), expansion)

    def stretches(self, wanted: Integers, label: str) -> Iterator[Stretch]:
        """Up to the last of some steps. The first has only step 0. An overflow ends them early."""
        stepper = self.stepper
        last = int(wanted[-1])
        if not (self._may_leap and self.recursion.problem.is_steady) or self.recursion.curriculum:
            require_followed(last)
        states = self.states
        setting = self._refreshed(states, 0)
        yield Stretch(np.zeros(1, int), states[None, :, : stepper.recorded], setting.expansion)
        tolerances = self.tolerance * np.where(np.arange(self.members), _LOOSER, 1)
        most_rows = _RECORDS // (self.members * stepper.recorded + 1) + 1
        n = 0
        length = 1.0
        tries = itertools.count()
        with progress_bar(label, "steps", None) as bar:
            bar.total = last
            while n < last and np.isfinite(states[0, stepper.small.start :]).all():
                later = wanted[np.searchsorted(wanted, n, "right") :][:most_rows]
                end, is_leap = self._reach(n, min(n + int(length), int(later[-1])), last)
                steps = np.append(later[later < end], end)
                found = (self._leap if is_leap else self._walk)(states, setting, n, steps)
                if next(tries) > _MOST_STRETCHES and last > MAX_FOLLOWED:
                    raise ConvergenceError(
                        f"The moments do not come to rest by step {n:,}. Use evolve, for at most "
                        f"{MAX_FOLLOWED:.0e} steps."
                    )
                if not found:
                    length = (end - n) / 4
                    continue
                new, records = found
                fresh = self._refreshed(new, end)
                errors = self.recursion.averages.error_of(
                    setting.expansion, fresh.expansion, tolerances
                )
                is_alive = np.asarray(np.isfinite(states[:, stepper.small.start :]).all(axis=1))
                is_alive[1:] &= _FINEST * (end - n) > n
                error = np.nan_to_num(errors[is_alive], nan=np.inf, posinf=np.inf).max()
                # The error grows as the square of the length.
                growth = np.clip(0.85 / math.sqrt(error + 1e-9), 0.2, 3)
                length = max(min(length, end - n + 1) * growth, 1.0)
                if error > 1 and end > n + 1:
                    if errors[0] < 1 and self._leaders == 1:
                        self._leaders = self.members
                        setting = self._refreshed(states, n)
                    length = min(length, end - n - 1)
                    continue
                if self.scatter:  # it has to be looked at while it grows
                    length = min(length, end + 1)
                records[-1] = new[:, : stepper.recorded]
                bar.update(end - n)
                n = end
                states = self.states = new
                setting = fresh
                yield Stretch(steps, records, fresh.expansion)

    def _reach(self, n: int, end: int, last: int) -> tuple[int, bool]:
        """Where a stretch ends at the latest, and whether long steps pay in it."""
        r = self.recursion
        cost = self.stepper.cost
        is_long = self._may_leap and (last - n) * cost * self.members > _PROMPT
        shortest = long_steps.cost_of(r) / cost
        is_calm = is_long and n >= self._last_rough + _CALM
        if r.curriculum or (is_long and not r.problem.is_steady):
            start = r.drivers_at(np.array([n]))[:, r.curriculum]
            for piece in pieces(end - n, _PIECE):
                steps = np.arange(n + piece.start, n + piece.stop + 1)
                drivers = r.drivers_at(steps)
                own = drivers[:, r.curriculum]
                is_far = (abs(own - start) > _CURRICULUM * abs(own).max(axis=0)).any(axis=1)
                is_fast = (abs(np.diff(drivers, axis=0)) > _FAST * abs(drivers[1:])).any(axis=1)
                rough = steps[:-1][is_fast]
                end = min(end, steps[is_far].min(initial=end))
                if is_calm and len(rough) and rough[0] > n + shortest:
                    end = min(end, rough[0])
                self._last_rough = rough[rough < end].max(initial=self._last_rough)
                if end <= steps[-1]:
                    break
        return int(end), is_calm and self._last_rough <= n and end - n > shortest

    def _walk(
        self, states: Floats, setting: Setting, n: int, steps: Integers
    ) -> tuple[Floats, Floats]:
        """The states at the last of some steps, and the records at all."""
        carried = np.hstack([states, setting.rows()])
        records = []
        for piece in pieces(steps[-1] - n, min(_PIECE, int(0.1 / self.stepper.cost))):
            first = n + piece.start
            drivers = self.recursion.drivers_at(np.arange(first, n + piece.stop + 1))
            own = steps[(steps > first) & (steps <= n + piece.stop)]
            records.append(self.stepper.advance(carried, drivers, own - first - 1))
        return carried[:, : states.shape[1]], np.concatenate(records)

    def _leap(
        self, states: Floats, setting: Setting, n: int, steps: Integers
    ) -> tuple[Floats, Floats] | None:
        """As `_walk`; None if the ODE gives up."""
        paths = []
        for k, state in enumerate(states):
            path = long_steps.LongSteps(self.stepper, setting, k).advance(state, n, steps)
            if path is None and not k:
                return None
            if path is None:  # a twin has run off
                path = np.full((len(steps), len(state)), np.nan)
            paths.append((path[-1], path[:, : self.stepper.recorded]))
        self.has_leapt = True
        new, records = zip(*paths, strict=True)
        return np.array(new), np.stack(records, axis=1)
