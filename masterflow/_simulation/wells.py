"""A search for the other wells that noise can reach, at a cost that does not depend on the gain.

1. A small gain is raised, as far as the time demands and the steps stay stable.
2. Members are pushed out of their well, *home*, by data that could occur: the same datum for many
   steps, from ever further out in any tail that has no end.
3. Each is let go beside a *twin* that stayed at home and gets the same data. One that does not
   rejoin its twin has found another well.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from masterflow._cost import NUMPY_ENTRY, in_numpy, spend
from masterflow._expression.affine import exceeds
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._problem import Problem, Request
from masterflow._simulation.block import Block
from masterflow._simulation.raised_gain import raised_gains, slow_parts, with_raised_gain
from masterflow._simulation.simulator import Simulator, sample_cost
from masterflow._simulation.twins import (
    FAR,
    MANY,
    RESOLUTION,
    Twins,
    lengths,
    nearest_barrier,
    shortest,
    spans_between,
)
from masterflow._simulation.unmet import is_random

# All these values were found by trial. The first ones bound the work.
_SECONDS = 0.1  # of one run, unless even the fewest pairs and steps need more
_FEWEST_PAIRS = 16
_LEAN_PAIRS = 4  # in place of those, beside a run that is too short to pay for them
_SHARE = 0.01  # of such a run, which one of the search may cost
_LEAN_KEPT = 0.8  # of a distance that lasts; among so many components, some always hop back
_LEAN_RANGE = 4  # the ratio of their longest push to the shortest
_LEAN_ATTEMPTS = 4  # each with pushes that are shorter by that ratio
_MOST_PAIRS = 128
_FEWEST_STEPS = 64  # of a run
_AMPLE_STEPS = 1_000  # there are as many pairs as can take these in the time
_MOST_LOOKS = 32  # in a run
_MOST_STORED = 2**21  # numbers in those looks
_MOST_STARTS = 4_096  # of a random start, from which the outlying ones are taken
_MOST_STARTED = 2**17  # numbers in them

_RELAXATIONS = 15  # in which a member comes back from afar
_STIFFNESS = 10  # steps at the largest gain, for an unknown relaxation; more would melt the wells
_STABLE = 0.25  # the largest raised gain, times the slope of Q
_MOST_PUSHES = 6  # data in a push
_HELD = 24  # steps for each of them
_STRETCH = 5e8  # by which an unbounded datum grows in a whole push
_ROUNDING = 1e-9  # a smaller relative difference is none
_FLAT = 1e-8  # a smaller slope, or share of a singular value, gives no direction
_LARGEST_FACTOR = 1e15  # by which the gain is raised
_TINY = 1e-300


class Survey(NamedTuple):
    """A closer look at the wells, which costs more than finding the first."""

    places: Floats  # in all that were found, as (component, member)
    spans: Floats  # between them, as (statistic, component)


class Wells(NamedTuple):
    """What the search found."""

    places: Floats | None = None  # in other wells, as (component, member)
    survey: Callable[[], Survey] = NotImplemented  # if there are any; it runs at most once
    tipped: float = 0.0  # the share of the members that go there from the start
    ridge: Floats | None = None  # the nearest way across from home, if noise can take any
    barrier: Floats | None = None  # the nearest one that repels, as a flat valley does not
    variance: Floats | float = 0.0  # at home, at the first gain
    runs_off: bool = False  # beyond some ridge the drift leads away for ever
    relaxation: float = np.nan  # the least, in steps at the true gain
    is_searched: bool = True  # else no noise was seen, or the members failed


def is_affine(problem: Problem) -> bool:
    """Such a rule has one well at most."""
    program = problem.increment_graph.program
    inputs = program.new_inputs()
    return not problem.phases and not exceeds(
        1, program.inline(inputs), inputs[: len(problem.state)]
    )


@np.errstate(all="ignore")
def find_wells(
    problem: Problem,
    request: Request,
    homes: Floats,
    relaxation: float,
    *,
    from_start: bool,
    beside: float = np.inf,
) -> Wells:
    """From states of one well, as (member, component), which relaxes in so many steps, or NaN.

    With ``from_start`` some members begin at the start instead of being pushed; for a local law,
    all do. A large model gets fewer pairs ``beside`` a run of few member-steps.
    """
    if is_affine(problem) or not is_random(problem, request)[1, : problem.size].any():
        return Wells()
    simulator = Simulator(problem, request, 0)
    try:
        wells = _WellSearch(simulator, homes, relaxation, from_start, beside).wells()
        if simulator.calls_python and wells.places is not None:
            wells.survey()  # it too may fail
        return wells
    except Exception:  # an untraced function need not be defined where no run ever comes
        if not simulator.calls_python:
            raise
        return Wells(is_searched=False)


class _WellSearch:
    """All states are (component, member), with one member for each pair.

    A phase is unwrapped to lie near home, so one that has made a whole turn is back there.
    """

    def __init__(
        self,
        simulator: Simulator,
        homes: Floats,
        relaxation: float,
        from_start: bool,
        beside: float,
    ) -> None:
        """Choose the gain and the length of a run, and let the members at home adapt to it."""
        self.simulator = simulator
        self.problem = problem = simulator.problem
        self.rng = np.random.default_rng(0)
        self.is_slow = slow_parts(problem)[problem.layout.owners, None]
        cost = 2 * sample_cost(problem.increment_graph) + NUMPY_ENTRY * problem.size  # of a pair
        pairs = int(np.clip(_SECONDS / (cost * _AMPLE_STEPS), _FEWEST_PAIRS, _MOST_PAIRS))
        pairs -= pairs % _FEWEST_PAIRS
        least_steps = pairs * _MOST_PUSHES * _HELD
        if least_steps > max(_SECONDS / (2 * cost), _SHARE * beside) and simulator.by_member:
            pairs = _LEAN_PAIRS
        self.pairs = pairs
        self._used = 0  # the number of the first member of the latest run

        is_local = simulator.request.is_local
        homes = np.resize(homes, (pairs, problem.size)).T
        self.is_pushed = np.full(pairs, not is_local)
        self.starts = homes.copy()  # of the others
        self.shares = np.zeros(pairs)  # of the ensemble, for which those stand
        if from_start:
            self.is_pushed[::4] = False
            self._draw_starts(~self.is_pushed)

        self.block = block = simulator.start(slice(0, pairs))
        affordable = max(_SECONDS / (cost * pairs), _FEWEST_STEPS)  # steps in a run
        self.pushing_steps = _HELD * min(int(affordable) // _HELD, _MOST_PUSHES)
        self._advance = simulator.fed_step(pairs * self.pushing_steps)
        self.most = self._stable_factor(homes)  # times the gain, at which members are pushed
        highest = min(self.most, self._stable_factor(self.starts))
        relaxation = _STIFFNESS * self.most if np.isnan(relaxation) else min(relaxation, 1e30)
        needed = 100 + _RELAXATIONS * relaxation
        # The gain at which they are let go. A local law needs a low one, to keep them in the well.
        self.factor = np.clip(needed / affordable, 1 / 4 if is_local else 1, highest)
        self.steps = int(np.clip(needed / self.factor, _FEWEST_STEPS, affordable))
        simulator.problem = with_raised_gain(problem, self.factor)

        # Those that fail on the way are replaced by one that does not.
        self._followed(block, homes, np.array([self.steps // 4]))
        is_lost = ~np.isfinite(block.rows).all(axis=0)
        self.block = block.select(np.where(is_lost, is_lost.argmin(), np.arange(pairs)))
        self.home = problem.near(self.block.state, self.block.state[:, :1])

    def _draw_starts(self, is_chosen: Array) -> None:
        """Give these members some of many random starts, the outlying ones above all."""
        many = count = int(is_chosen.sum())
        if self.problem.start_graph.sources:
            many = int(np.clip(_MOST_STARTED // self.problem.size, count, _MOST_STARTS))
        starts = self.simulator.start(slice(0, many)).state
        scores = np.nan_to_num((starts.T - starts.mean(axis=1)) / starts.std(axis=1))
        ranks = np.arange(count + 1) + np.geomspace(1, many - count + 1, count + 1).astype(int) - 1
        self.starts[:, is_chosen] = starts[:, np.argsort(-abs(scores).max(axis=1))[ranks[:-1]]]
        self.shares[is_chosen] = np.diff(ranks) / many

    def _numbers(self) -> Floats:
        """The random numbers of one ordinary step."""
        return self.simulator.programs.numbers.stretchable(self.rng, self.pairs)(1.0)

    def _step(self, states: Floats, factor: float, numbers: Floats) -> Floats:
        """These states after one step, with the memory of the members at home."""
        carried = self.block.rows.copy("F")
        carried[: len(states)] = self.problem.wrap(states.T).T
        self._advance(carried, raised_gains(self.problem, factor), numbers)
        return self.problem.near(carried[: len(states)], states)

    def _followed(self, block: Block, states: Floats, steps: Integers) -> Floats:
        """What is seen at some steps, of members that begin in these states."""
        block.state[:] = self.problem.wrap(states.T).T
        block.failure = (0, 0)  # some will fail, and it does not matter when
        return np.concatenate([*self.simulator.visit(block, steps)])

    def _stable_factor(self, states: Floats) -> float:
        """By how much the gain may be raised.

        The largest slope of a step is found by power iteration, across a few steps' length.
        """
        numbers = self._numbers()
        direction = self.rng.normal(size=states.shape) * self.is_slow
        factor = 1.0
        while factor < _LARGEST_FACTOR:
            new = self._step(states, 2 * factor, numbers)
            length = 3 * np.linalg.norm(np.where(self.is_slow, new - states, 0)) / self.pairs**0.5
            length += RESOLUTION * abs(states).max() + 1e-100
            for _ in range(2 if factor == 1 else 1):
                offset = length * direction / lengths(direction)
                change = self._step(states + offset, 2 * factor, numbers) - new - offset
                change *= self.is_slow
                slopes = lengths(change) / length
                direction = np.where(slopes > _FLAT, change, direction)
            if not slopes.mean() < _STABLE:
                break
            factor *= 2 if slopes.mean() > _STABLE / 16 else 16
        return factor

    def _pushed(self, reach: float) -> Floats:
        """Each member as far as its own radius times ``reach``, if the data can take it there."""
        home = self.home
        spread = home.std(axis=1)
        size = abs(home).max(axis=1)
        near = 2 * spread + RESOLUTION * size + _TINY
        far = 10 * np.maximum(spread * (self.most / self.factor) ** 0.5, size.clip(1))
        far *= max(np.log(len(home)) / 2, 1)  # among many components, most go a small part of that
        if self.pairs == _LEAN_PAIRS:  # too few to try short pushes too
            near = far / _LEAN_RANGE
        radii = reach * np.geomspace(near, far, self.pairs, axis=1)
        # With too few pairs for each component, neighbours try all both ways, equally far.
        is_even = len(home) > min(MANY, self.pairs)
        radii = radii[:, np.arange(self.pairs) | 1 if is_even else self.rng.permutation(self.pairs)]
        radii = np.asfortranarray(np.where(self.is_slow, radii, np.inf))
        rows = self.block.rows.copy("F")
        gains = raised_gains(self.problem, self.most)
        pushes = np.zeros_like(radii)  # in units of the radii
        offsets = np.zeros_like(radii)
        numbers = self.simulator.programs.numbers
        is_going = np.ones(self.pairs, bool)
        for step in range(self.pushing_steps):
            if step % _HELD == 0:
                stretched = numbers.stretchable(self.rng, self.pairs, is_even=is_even)
            self._advance(rows, gains, stretched(_STRETCH ** (step / self.pushing_steps)))
            spend(in_numpy(12, home.size))
            reached = self.problem.near(rows[: len(home)], home)
            np.subtract(reached, home, out=offsets)  # in place, for a large model's sake
            offsets /= radii
            progress = np.maximum(offsets.max(axis=0), -offsets.min(axis=0))
            is_going &= np.isfinite(progress)
            np.divide(offsets, progress.clip(1), out=pushes, where=is_going)
            is_going &= progress < 1
            if not is_going.any():
                break
        return np.asarray(home + np.where(self.is_slow, pushes * radii, 0))

    def _released(self, states: Floats) -> Twins:
        """Members from these states beside their twins, with data that no earlier ones had."""
        pairs = self.pairs
        self._used += pairs
        block = self.simulator.start(slice(self._used, self._used + pairs))
        block = block.select(np.tile(np.arange(pairs), 2))
        count = int(np.clip(_MOST_STORED // block.rows.size, 4, _MOST_LOOKS)) // 4 * 4
        spacing = (self.steps // (2 * count) - 1) | 1  # odd, so that a period of 2 shows
        looks = self.steps - spacing * np.arange(count)[::-1]
        seen = self._followed(block, np.hstack([self.home, states]), looks)
        spend(in_numpy(10, seen.size))
        at_home, released = np.split(seen[:, : block.size], 2, axis=-1)
        last_seen = released[-1]
        at_home = self.problem.near(at_home, self.home)
        released = self.problem.near(released, at_home)
        spreads = np.nan_to_num(at_home.std(axis=0, ddof=1), nan=np.inf)
        spread = np.median(spreads, axis=1, keepdims=True)
        spread = np.where(self.is_slow, spread + RESOLUTION * abs(self.home).max() + _TINY, np.inf)
        gaps = np.mean(np.split(released - at_home, 4), axis=1)  # in each quarter of the looks
        distances = lengths(np.where(self.is_slow, gaps[-1], 0))
        # On its way back, a member would be nearer at every late look than in any earlier quarter.
        *earlier, late = np.split(lengths(np.where(self.is_slow, released - at_home, 0)), 4)
        kept = _LEAN_KEPT if pairs == _LEAN_PAIRS else 1 - _ROUNDING
        stays = np.isfinite(distances) & (late.max(axis=0) >= kept * np.mean(earlier, 1).min(0))
        last = gaps[-1] / spread
        has_moved = stays & (abs(last).max(axis=0) > FAR)
        return Twins(seen, spread, distances, last, has_moved, last_seen[:, has_moved])

    def _tried(self, *, is_pushing: bool) -> tuple[Floats, Twins]:
        """The pushes, and where they lead. If the steps overshoot, a few pairs try shorter ones."""
        best = None
        for attempt in range(_LEAN_ATTEMPTS if self.pairs == _LEAN_PAIRS else 1):
            pushed = self._pushed(float(_LEAN_RANGE) ** -attempt) if is_pushing else self.home
            twins = self._released(np.where(self.is_pushed, pushed, self.starts))
            # The shortest pushes are the best, unless only longer ones reach another well.
            if best is None or twins.has_moved.any() or not best[1].has_moved.any():
                best = pushed - self.home, twins
            if np.isfinite(twins.distances).all():
                break
        assert best is not None
        return best

    def _drawn(self, vectors: Floats) -> Floats:
        """One of these for each member."""
        return vectors[:, self.rng.integers(vectors.shape[1], size=self.pairs)]

    def _scattered(self, pushes: Floats, places: Floats) -> Floats:
        """Among the wells found so far, in every direction in which the data can move the state.

        Pushes favour a few directions, but noise that can leave one well can leave the next.
        """
        rng = self.rng
        axes, sizes, _ = np.linalg.svd(np.nan_to_num(pushes / lengths(pushes)), full_matrices=False)
        axes = axes[:, sizes > _FLAT * sizes[0]]
        offsets = axes @ rng.normal(size=(axes.shape[1], self.pairs))
        ways = (self.problem.near(self._drawn(places), self.home) - self.home) * self.is_slow
        offsets *= lengths(ways) / lengths(offsets)
        states = self.home + ways / 2 + rng.uniform(0.5, 1.5, self.pairs) * offsets
        return self.problem.project(states.T).T

    def _runs_off(self, origin: Floats, ray: Floats) -> bool:
        """Whether the drift points outwards, by three standard errors, far along a ray.

        That of a step which overshoots points inwards.
        """
        ray = np.where(self.problem.is_phase, 0.0, ray)  # no way along a circle leads far
        for stretch in 4, 16:
            states = np.tile(origin + stretch * ray, (self.pairs, 1)).T
            speeds = ray @ (self._step(states, 1, self._numbers()) - states)
            if not speeds.mean() > 3 * speeds.std() / self.pairs**0.5:
                return False
        return True

    def wells(self) -> Wells:
        """Push the members, and let them go."""
        home = self.home
        request = self.simulator.request
        if not np.isfinite(home).all():
            return Wells(is_searched=False)
        has_noise = any((home.std(axis=1) > _ROUNDING * abs(home).max(axis=1)) & self.is_slow[:, 0])
        pushes, twins = self._tried(is_pushing=has_noise and not request.is_local)
        leaving = np.flatnonzero(self.is_pushed & ~(twins.distances < 2 * lengths(pushes)))
        found = Wells(
            runs_off=any(self._runs_off(home[:, k], pushes[:, k]) for k in leaving[:4]),
            tipped=float(self.shares @ twins.has_moved),
            relaxation=self.most / _STABLE,
            is_searched=has_noise,
        )
        places = twins.places
        if not places.size:
            return found
        has_crossed = twins.has_moved & self.is_pushed
        barrier = nearest_barrier(pushes, twins, self.is_pushed)
        if has_crossed.any() and request.verb == "evolve":  # nothing else reads the barrier
            # A push may be too long, or move components in vain. So try parts of the straight way.
            gaps = np.where(self.is_slow, twins.gaps * twins.spread, 0)[:, twins.has_moved]
            ways = self._drawn(gaps) * np.linspace(0.3, 0.75, self.pairs)
            nearer = nearest_barrier(ways, self._released(home + ways), True)
            if both := [x for x in (barrier, nearer) if x is not None]:
                barrier = shortest(np.transpose(both), twins.spread)
        return found._replace(
            places=places,
            variance=np.where(self.is_slow, twins.spread**2 / self.factor, 0)[:, 0],
            survey=functools.cache(lambda: self._survey(pushes, places, has_crossed.any())),
            ridge=shortest(pushes[:, has_crossed], twins.spread),
            barrier=barrier,
        )

    @np.errstate(all="ignore")
    def _survey(self, pushes: Floats, places: Floats, can_cross: np.bool) -> Survey:
        """Look beyond the wells found, if noise can cross to them, and compare all with home."""
        if can_cross:
            further = self._released(self._scattered(pushes, places)).places
            places = np.hstack([places, further])
        spaced = np.linspace(0, places.shape[1] - 1, self.pairs).round().astype(int)
        seen = self._released(places[:, spaced]).seen
        return Survey(places, spans_between(self.simulator.request.measure(seen)))
