"""A search for the other wells that noise can reach, at a cost that does not depend on the gain.

Members are pushed out of their well by data that could occur: the same datum for many steps, from
ever further out in any tail that has no end. Then they are let go, each beside a twin that stayed
at home and gets the same data. One that does not rejoin its twin has found another well. A small
gain is raised for this, as far as the time demands and the steps stay stable.
"""

import math
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._cost import in_numpy, spend
from masterflow._expression.affine import exceeds
from masterflow._model.schedules import Constant
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem, Request
from masterflow._simulation.simulator import Block, Simulator, sample_cost
from masterflow._simulation.unmet import is_random

_SECONDS = 0.1  # of one run, unless even the fewest pairs and steps need more
_FEWEST, _MOST = 16, 128  # pairs
_SHORTEST, _AMPLE = 64, 1_000  # steps after which members are looked at
_LOOKS, _STORED = 32, 2**24  # in a run; and the numbers in them, past which there are fewer
_RELAXATIONS = 15  # in which a member comes back from afar
_STIFFNESS = 10  # steps at the largest gain, for an unknown relaxation; more would melt the wells
_STARTS, _SCALARS = 4_096, 2**17  # of a random start, from which the outlying ones are taken
_STABLE = 0.25  # the largest raised gain, times the slope of Q
_HOLDS, _HELD = 6, 24  # data in a push, and the steps of each
_GROWTH = 1.15  # of an unbounded datum in a step, which makes 5e8 in a whole push
_FAR = 6.0  # standard deviations within a well
_REPELLED = 1.2  # times the push, to which the drift beyond a barrier carries a member on
_TINY = 1e-300


class Wells(NamedTuple):
    """What the search found. Spans are between wells, as (statistic, component)."""

    places: Floats | None = None  # in other wells, as (component, member)
    spans: Floats | None = None
    tipped: float = 0.0  # the share of the members that go there from the start
    ridge: Floats | None = None  # the nearest way across from home, if noise can take any
    barrier: Floats | None = None  # the nearest one that repels, as a flat valley does not
    runs_off: bool = False  # beyond some ridge the drift leads away for ever
    relaxation: float = np.nan  # the least, in steps at the true gain
    is_searched: bool = True  # else no noise was seen, or the members failed


class _Twins(NamedTuple):
    """Pairs at the end of a run. The first of each began at home."""

    states: Floats  # (look, row, member), with all the first ones first
    unit: Floats  # (component, 1): the spread at home
    distances: Floats  # within each pair
    has_moved: Array  # whether the second rests elsewhere

    @property
    def places(self) -> Floats:
        """Where they do, as (component, member)."""
        return self.states[-1, : len(self.unit), len(self.distances) :][:, self.has_moved]


def is_affine(problem: Problem) -> bool:
    """Such a rule has one well at most."""
    program = problem.increment_graph.program
    inputs = program.nodes()[0]
    return not exceeds(1, program.inline(inputs), inputs[: len(problem.state)])


def _is_slow(problem: Problem) -> Array:
    """For each part: whether it is neither fast nor an average."""
    return np.append(np.logical_not(problem.fast), np.zeros(len(problem.averages), bool))


def with_raised_gain(problem: Problem, factor: float) -> Problem:
    """Its first gains are held, and those of the slow parts multiplied."""
    gains = problem.gains(np.zeros(1, int))[0] * np.where(_is_slow(problem), factor, 1)
    return attrs.evolve(problem, schedules=tuple(map(Constant, gains)))


@np.errstate(all="ignore")
def find_wells(
    problem: Problem, request: Request, homes: Floats, relaxation: float, *, from_start: bool
) -> Wells:
    """From states of one well, as (member, component), which relaxes in so many steps, or NaN.

    With ``from_start`` some members begin at the start instead of being pushed; for a local law,
    all do.
    """
    if is_affine(problem) or not is_random(problem, request)[1, : problem.size].any():
        return Wells()
    each = 2 * sample_cost(problem.increment_graph) + in_numpy(1, problem.size) - in_numpy(1, 0)
    pairs = int(np.clip(_SECONDS / (each * _AMPLE), _FEWEST, _MOST)) // 16 * 16
    search = _Search(problem, attrs.evolve(request, covariance=False), homes, pairs)
    try:
        return search.run(relaxation, max(_SECONDS / (each * pairs), _SHORTEST), from_start)
    except Exception:  # an untraced function need not be defined where no run ever comes
        if not search.simulator.calls_python:
            raise
        return Wells(is_searched=False)


class _Search:
    """With so many pairs of members. States are (component, member)."""

    most: float  # times the gain, at which steps are still stable
    factor: float  # times the gain, at which members are let go
    steps: int  # for which they are followed

    def __init__(self, problem: Problem, request: Request, homes: Floats, pairs: int) -> None:
        self.problem, self.request, self.pairs = problem, request, pairs
        self.simulator = Simulator(problem, request, 0)
        self.rng, self.size = np.random.default_rng(0), problem.size
        self.homes = np.resize(homes, (pairs, self.size)).T
        self.is_slow = _is_slow(problem)[problem.layout.owners]
        self.begun = 0  # the number of the first member in the latest run

    def _numbers(self) -> Floats:
        return self.simulator.far_numbers(self.rng, self.pairs)(1.0)

    def _step(self, block: Block, states: Floats, factor: float, numbers: Floats) -> Floats:
        """From these states, with the data's memory of the block."""
        rows = np.vstack([states, block.rows[self.size :]])
        gains = with_raised_gain(self.problem, factor).gains(np.zeros(1, int))[0]
        return self.simulator.step_with(rows, gains, numbers)[: self.size]

    def _stable_factor(self, block: Block, states: Floats) -> float:
        """By how much the gain may be raised. The slope is read across a few steps' length."""
        numbers, factor = self._numbers(), 1.0
        direction = self.rng.normal(size=states.shape) * self.is_slow[:, None]
        while factor < 1e15:
            new = self._step(block, states, 2 * factor, numbers)
            length = 3 * np.linalg.norm((new - states)[self.is_slow]) / self.pairs**0.5
            length += 1e-6 * abs(states).max() + 1e-100
            for _ in range(1 + (factor == 1)):  # power iteration
                offset = length * direction / np.linalg.norm(direction, axis=0)
                change = self._step(block, states + offset, 2 * factor, numbers) - new - offset
                change = change * self.is_slow[:, None]
                slopes = np.linalg.norm(change, axis=0) / length
                direction = np.where(slopes > 1e-8, change, direction)
            if not slopes.mean() < _STABLE:
                break
            factor *= 2 if slopes.mean() > _STABLE / 16 else 16
        return factor

    def _starts(self, count: int) -> tuple[Floats, Floats]:
        """Some of many, the outlying ones above all; and the share that each stands for."""
        many = int(np.clip(_SCALARS // self.size, count, _STARTS))
        many = many if self.problem.start_graph.sources else count
        starts = self.simulator.start(slice(0, many)).rows[: self.size]
        scores = np.nan_to_num((starts.T - starts.mean(axis=1)) / starts.std(axis=1))
        ranks = np.arange(count + 1) + np.geomspace(1, many - count + 1, count + 1).astype(int) - 1
        return starts[:, np.argsort(-abs(scores).max(axis=1))[ranks[:-1]]], np.diff(ranks) / many

    def _pushed(self, block: Block) -> Floats:
        """Each member, as far as its own radius, if the data can take it there."""
        home = block.rows[: self.size].copy()
        spread, centre = home.std(axis=1), abs(home).max(axis=1)
        near = 2 * spread + 1e-6 * centre + _TINY
        far = 10 * np.maximum(np.maximum(spread * (self.most / self.factor) ** 0.5, centre), 1)
        radii = np.geomspace(near, far, self.pairs, axis=1)
        radii = np.where(self.is_slow[:, None], radii[:, self.rng.permutation(self.pairs)], np.inf)
        gains = with_raised_gain(self.problem, self.most).gains(np.zeros(1, int))[0]
        rows, states = block.rows.copy(), home.copy()
        is_going = np.ones(self.pairs, bool)
        for step in range(_HOLDS * _HELD):
            if step % _HELD == 0:
                numbers = self.simulator.far_numbers(self.rng, self.pairs)
            rows = self.simulator.step_with(rows, gains, numbers(_GROWTH**step))
            spend(in_numpy(12, home.size))
            way = np.max(abs(rows[: self.size] - home) / radii, axis=0)
            is_going &= np.isfinite(way)
            shortened = home + (rows[: self.size] - home) / np.maximum(way, 1)
            states = np.where(is_going & self.is_slow[:, None], shortened, states)
            is_going &= way < 1
            if not is_going.any():
                break
        return states

    def _released(self, first: Floats, second: Floats) -> _Twins:
        """Twins from these states, with data that no earlier ones had."""
        self.begun += self.pairs
        block = self.simulator.start(slice(self.begun, self.begun + self.pairs))
        block = block.select(np.tile(np.arange(self.pairs), 2))
        block.rows[: self.size] = np.hstack([first, second])
        block.failure = (0, 0)  # some will fail, and it does not matter when
        count = int(np.clip(_STORED // block.rows.size, 4, _LOOKS)) // 4 * 4
        looks = self.steps - (self.steps // (2 * count) - 1 | 1) * np.arange(count)[::-1]
        states = np.concatenate([*self.simulator.visit(block, looks, lambda _: None)])
        spend(in_numpy(10, states.size))
        at_home, released = np.split(states[:, : self.size], 2, axis=-1)
        spread = np.median(np.nan_to_num(at_home.std(axis=0), nan=np.inf), axis=1)
        spread += 1e-6 * abs(first).max() + _TINY
        unit = np.where(self.is_slow, spread, np.inf)[:, None]
        gaps = (released - at_home).reshape(4, -1, self.size, self.pairs).mean(axis=1)
        distances = np.linalg.norm(gaps[:, self.is_slow], axis=1)
        # On its way back, a member would be nearer to its twin at each look.
        stays = distances[-1] >= (1 - 1e-9) * distances[:-1].min(axis=0)
        is_out = np.max(abs(gaps[-1]) / unit, axis=0) > _FAR
        has_moved = stays & is_out & np.isfinite(distances[-1])
        return _Twins(states, unit, distances[-1], has_moved)

    def _scattered(self, home: Floats, pushed: Floats, places: Floats) -> Floats:
        """Among the wells found so far, in every direction in which the data can move the state.

        Pushes favour a few directions, but noise that can leave one well can leave the next.
        """
        directions = np.nan_to_num((pushed - home) / np.linalg.norm(pushed - home, axis=0))
        axes, lengths, _ = np.linalg.svd(directions, full_matrices=False)
        axes = axes[:, lengths > 1e-8 * lengths[0]]
        offsets = axes @ self.rng.normal(size=(axes.shape[1], self.pairs))
        ways = places[:, self.rng.integers(places.shape[1], size=self.pairs)] - home
        ways = ways * self.is_slow[:, None]
        offsets *= np.linalg.norm(ways, axis=0) / np.linalg.norm(offsets, axis=0)
        states = home + ways / 2 + self.rng.uniform(0.5, 1.5, self.pairs) * offsets
        return np.asarray(np.clip(states.T, self.problem.low, self.problem.high).T)

    def _runs_off(self, block: Block, home: Floats, away: Floats) -> bool:
        """Whether the drift points outwards all along one of these rays. Overshoots point in."""
        for origin, ray in [*zip(home.T, (away - home).T, strict=True)][:4]:
            speeds = []
            for stretch in 1, 4, 16:
                states = np.tile(origin + stretch * ray, (self.pairs, 1)).T
                speeds.append(ray @ (self._step(block, states, 1, self._numbers()) - states))
            if (
                np.mean(speeds, axis=1)[1:] > 3 * np.std(speeds, axis=1)[1:] / self.pairs**0.5
            ).all():
                return True
        return False

    def _settled(self, block: Block, relaxation: float, affordable: float, starts: Floats) -> Block:
        """Choose the gain and the length of a run, and let the members at home adapt to it."""
        self.most = self._stable_factor(block, self.homes)
        highest = min(self.most, self._stable_factor(block, starts))
        relaxation = _STIFFNESS * self.most if np.isnan(relaxation) else min(relaxation, 1e30)
        needed = 100 + _RELAXATIONS * relaxation
        # A local law is looked at in the cold, where members keep to their wells.
        self.factor = np.clip(needed / affordable, 1 / 4 if self.request.is_local else 1, highest)
        self.steps = int(np.clip(needed / self.factor, _SHORTEST, affordable))
        self.simulator = self.simulator.with_problem(with_raised_gain(self.problem, self.factor))
        block.rows[: self.size] = self.homes
        block.failure = (0, 0)
        [*self.simulator.visit(block, np.array([self.steps // 4]), lambda _: None)]
        is_lost = ~np.isfinite(block.rows).all(axis=0)
        return block.select(np.where(is_lost, is_lost.argmin(), np.arange(self.pairs)))

    def run(self, relaxation: float, affordable: float, from_start: bool) -> Wells:
        """In runs of at most so many steps."""
        size, is_local = self.size, self.request.is_local
        is_pushed = ((np.arange(self.pairs) % 4 > 0) | (not from_start)) & (not is_local)
        starts, chances = self.homes.copy(), np.zeros(self.pairs)
        if from_start:
            starts[:, ~is_pushed], chances[~is_pushed] = self._starts(int(np.sum(~is_pushed)))
        block = self.simulator.start(slice(0, self.pairs))
        block = self._settled(block, relaxation, affordable, starts)
        if not np.isfinite(home := block.rows[:size].copy()).all():
            return Wells(is_searched=False)
        has_noise = (home.std(axis=1) > 1e-9 * abs(home).max(axis=1))[self.is_slow].any()
        pushed = self._pushed(block) if has_noise and not is_local else home
        twins = self._released(home, np.where(is_pushed, pushed, starts))
        is_leaving = is_pushed & ~(twins.distances < 2 * np.linalg.norm(pushed - home, axis=0))
        found = Wells(
            runs_off=self._runs_off(block, home[:, is_leaving], pushed[:, is_leaving]),
            tipped=float(chances @ twins.has_moved),
            relaxation=self.most / _STABLE,
            is_searched=bool(has_noise),
        )
        if not twins.has_moved.any():
            return found
        places = twins.places
        if (has_crossed := twins.has_moved & is_pushed).any():
            ways = abs(pushed - home)
            is_repelled = twins.distances > _REPELLED * np.linalg.norm(ways, axis=0)
            found = found._replace(
                ridge=_nearest(ways[:, has_crossed], twins.unit),
                barrier=_nearest(ways[:, has_crossed & is_repelled], twins.unit),
            )
            further = self._released(home, self._scattered(home, pushed, places)).places
            places = np.hstack([places, further])
        spaced = np.linspace(0, places.shape[1] - 1, self.pairs).round().astype(int)
        states = self._released(home, places[:, spaced]).states
        return found._replace(places=places, spans=_spans(self.request.measure(states)))


def _nearest(ways: Floats, unit: Floats) -> Floats | None:
    return ways[:, np.max(ways / unit, axis=0).argmin()] if ways.size else None


def _spans(values: Floats) -> Floats:
    """How far the means and variances differ between wells, where that is beyond doubt.

    The values are (look, component, member), and the first half of the members are at home.
    """
    halves = values.reshape(2, -1, *values.shape[1:])
    early, late = np.ma.masked_invalid(np.stack([halves.mean(axis=1), halves.var(axis=1)], axis=1))
    both, size = (early + late) / 2, abs(early).max(axis=-1)
    noise = ((early - late) ** 2).mean(axis=-1) ** 0.5 / 2 + 1e-6 * size[[0]] ** [[1], [2]]
    # A member in another well differs in both halves of its time.
    lasting = np.ma.minimum(early, late).max(axis=-1) - np.ma.maximum(early, late).min(axis=-1)
    at_home, elsewhere = (x.mean(axis=-1) for x in np.split(both, 2, axis=-1))
    pooled = abs(elsewhere - at_home)
    is_shifted = pooled > _FAR * noise * 2 / math.sqrt(both.shape[-1])
    is_lasting = lasting > 2 * _FAR * noise
    spans = is_lasting * both.ptp(axis=-1) + ~is_lasting * is_shifted * 2 * pooled
    return np.asarray(spans.filled(0.0))
