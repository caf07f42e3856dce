"""The whole search for a rare exit: the well, the levels, the replicas, and the checks."""

import contextlib
import functools
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._cost import seconds_left
from masterflow._errors import ConvergenceError
from masterflow._expression.graph import Program
from masterflow._model.values import roughly
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Uncertainty
from masterflow._propagators.splitting.excursions import INSIDE, Excursions, scored
from masterflow._propagators.splitting.ladder import Climb, Rates, first_level
from masterflow._propagators.splitting.replicas import REPLICAS, Replicas
from masterflow._propagators.splitting.scores import Score, nearness_scores, scout_scores
from masterflow._propagators.splitting.well import settled
from masterflow._simulation.passage import Exits
from masterflow._simulation.rare_data import RareData
from masterflow._simulation.seams import with_unmet_crossings
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.tally import witnesses
from masterflow._simulation.unmet import UNMET
from masterflow._simulation.workers import Workers
from masterflow._sources import RandomGraph

_LEAST_RATE = 1e-150  # past its inverse, the variance of the time would overflow
_SEEN_EXITS = 5  # that tell the time to a factor of two
_HORIZON = 50  # mean times; an exponential wait is longer once in 5e21
_RARER = np.geomspace(1, 1e-30, 61)  # chances of a datum, over that which a replica meets once
# These values were found by trial.
_NEGLIGIBLE = 1e-3  # the share of the exits for which a bound gets no levels
_NOTABLE = 0.05  # what happens at this share of the rate of exits is reported
_FASTER = 3  # times that rate, past which the scouts have found a better way to a known exit
_MARGIN = 1.5  # times the range of the known exits, beyond which an exit is a new one
_EXPLORERS = 512  # members that place the levels
_SCOUTS = 384  # members
_SETTLING = 4  # times in which the well forgets; by then the exits have their constant rate
_COMMON = 300  # the same times; an exit that comes sooner is simply waited for
DIRECT = 4  # times the members, for that
_WAITING = 20.0  # seconds that plain simulation may take in place of a doubtful answer


class RareExit:
    """The first passage of a plain simulator, by the user's score or the nearness to the bounds."""

    def __init__(
        self, simulator: Simulator, members: int, score: Score | None, workers: Workers
    ) -> None:
        self.simulator = simulator
        self.problem = simulator.problem
        self.request = simulator.request
        self.members = members
        self.score = score
        self.workers = workers
        self.rng = np.random.default_rng([simulator.seed, 0])
        parts = self.problem.state_nodes
        any_score = score or Score(Program.of(parts, parts[:1]))
        self.excursions = Excursions(scored(simulator, any_score, members), self.rng, workers.tick)
        first = REPLICAS * members  # the earlier ones belong to the replicas
        self.well = settled(self.excursions, slice(first, first + 2 * max(members, _EXPLORERS)))
        self.settling = _SETTLING * self.well.forgetting

    def law(self) -> Law:
        """By splitting. By plain simulation if the exit is common, or if that can mend a doubt."""
        well = self.well
        if well.lifetime < _COMMON * well.forgetting:
            return self._waited_for(well.lifetime)
        law = None
        nearness = nearness_scores(self.problem, self.request, well.block.seen)
        for scores in [[self.score]] if self.score else nearness:
            law = self._split(scores)
            if law:
                break
        if not law or law.has({"poor_score", "slow_mixing"}):
            lifetime = self._affordable_lifetime()
            if lifetime:
                with contextlib.suppress(ConvergenceError):
                    return self._waited_for(lifetime)
        if not law:
            raise ConvergenceError(
                "No member gets out. The exit is out of reach, takes over "
                f"{1 / _LEAST_RATE:.0e} steps, or comes in one rare jump; or the score does not "
                "rise on the way to it."
            )
        return law

    @functools.cached_property
    def _data(self) -> RandomGraph:
        """As they are in the well."""
        return self.problem.increment_graph.frozen_at(self.well.block.state[:, 0])

    def _affordable_lifetime(self) -> float | None:
        """Roughly the mean time, if plain simulation can follow all members for so long."""
        cost = self.excursions.simulator.cost * DIRECT * self.members  # of a step of them all
        longest = min(_WAITING, seconds_left() / 2) / cost
        count = len(self.well.block.members)
        steps = int(2 * _SEEN_EXITS * longest / count) + 1
        exits = np.sum(self.excursions.run(self.well.block, steps).rows[INSIDE] == 0)
        lifetime = count * steps / exits + self._data.memory / 2
        return lifetime if exits >= _SEEN_EXITS and lifetime <= longest else None

    def _waited_for(self, lifetime: float) -> Law:
        """An exit that is not rare needs no splitting."""
        exits = Exits(self.simulator, int(_HORIZON * (lifetime + 2 * self.well.forgetting)))
        exits.grow(DIRECT * self.members, self.workers)
        inside = np.isinf(exits.times).mean()
        if inside:
            raise ConvergenceError(
                f"Most members soon leave, but {inside:.2%} are still inside after "
                f"{exits.horizon:,} steps. A well holds them, and may rule the mean time. Start in "
                "that well, or use MonteCarlo for the survival curve."
            )
        return exits.law().noting(levels=[])

    def _explored(self, score: Score, count: int, least: float) -> Climb:
        """So many members place the levels of a score, down to a least rate."""
        block = self.well.block
        block = block.select(np.arange(len(block.members))[: 4 * count])
        simulator = scored(self.simulator, score, self.members)
        ladder = first_level(simulator, score, block, self.well.forgetting)
        climb = Climb(ladder, block, count, self.rng, self.workers.tick)
        climb.explore(least)
        return climb

    def _split(self, scores: list[Score]) -> Law | None:
        """The estimate of the replicas, with its checks. None if no score leads out."""
        request = self.request
        climbs = []
        total = Rates()
        for score in scores:
            climb = self._explored(score, _EXPLORERS, max(_LEAST_RATE, _NEGLIGIBLE * total.exits))
            climbs.append(climb)
            total += climb.rates
        _require_one_well(total)
        if not total.exits:
            return None
        climbs = [x for x in climbs if x.rates.exits > _NEGLIGIBLE * total.exits]
        ladders = [x.ladder for x in climbs]
        levels = [len(x.levels) for x in ladders]
        origin = request.narrowed(request.measure(climbs[0].exits.seen)).mean(axis=1)
        replicas = Replicas(ladders, self.members, self.settling, origin)
        updates = REPLICAS * self.members * self.well.forgetting * (sum(levels) + 10 * len(levels))
        found = list(self.workers.map(replicas, range(REPLICAS), updates))

        total = sum((x.rates for x in found), Rates())
        if not total.exits:
            raise ConvergenceError("No replica got out. Raise `members`, or give a better `score`.")
        _require_one_well(total)
        rate = total.exits / REPLICAS
        law = replicas.law(found)
        if self.problem.phases:
            exits = climbs[0].exits.state
            moments = np.array([exits.mean(axis=1), exits.var(axis=1)])[:, None]
            most = UNMET / self.members
            law = with_unmet_crossings(law, self.problem, request, moments, witnesses(exits), most)
        share = min(self._rate_of_jumps() / rate, 1.0)
        if share > _NOTABLE:
            law = law.uncertain_by(Uncertainty.relative(law, share))
            law = law.at_least(mean=np.inf, variance=np.inf, survival=share)
        checks = [
            *_check_ends(total, total.exits),
            *self._check_by_scouts(rate, np.array([y for x in found for y in x.corners])),
            *self._check_mixing(rate),
        ]
        return law.noting(*{x.code: x for x in checks}.values(), levels=levels)

    def _rate_of_jumps(self) -> float:
        """That of exits by one datum which is too rare for the replicas."""
        request = self.request
        block = self.well.block
        columns = np.unique([x.component for x in request.leaves])
        levels = _RARER / (self.members * self.settling)
        rare = RareData(self.problem, attrs.evolve(request, columns=columns), levels=levels)
        if not rare.has_any:
            return 0.0
        shifts = rare.effects(witnesses(block.state), 0).shifts
        ends = request.measure(block.seen).mean(axis=1)[columns] + shifts
        stays = [x.holds(ends[:, np.searchsorted(columns, x.component)], 0) for x in request.leaves]
        return rare.chance(~np.all(stays, axis=0) & (rare.rarity <= levels[0]))

    def _check_mixing(self, rate: float) -> Iterator[Diagnostic]:
        """The rate is a mean over the regimes of the data, which must change before the exit."""
        memory = self._data.memory
        if memory > self.settling and (
            memory * rate > _NOTABLE or self._data.settling > self.settling
        ):
            yield Diagnostic(
                "slow_mixing",
                f"The data remember their state for about {memory:,} steps. The time takes no "
                "account of that, and holds only if their regimes are alike. Use MonteCarlo.",
            )
        if not self.well.is_settled:
            yield Diagnostic(
                "still_drifting",
                "Some components never settle. The time holds only if they do not affect it.",
            )

    def _check_by_scouts(self, rate: float, known: Floats) -> Iterator[Diagnostic]:
        """Split along other scores, as far as anything is about as likely as the exit.

        The states at the ``known`` exits are (exit, component).
        """
        centre = (known.max(axis=0) + known.min(axis=0)) / 2
        radius = _MARGIN * np.ptp(known, axis=0) / 2
        for score in scout_scores(self.problem, self.well.block.state):
            for count in _SCOUTS, 4 * _SCOUTS:  # a few may be lucky, so more must confirm it
                climb = self._explored(score, count, _NOTABLE * rate)
                yield from _check_ends(climb.rates, rate)
                found = climb.rates.exits
                if not found:
                    break
                is_new = np.any(abs(climb.exits.state.T - centre) > radius, axis=1)
                if found < _FASTER * rate and found * is_new.mean() < 2 * _NOTABLE * rate:
                    break
            else:
                yield Diagnostic(
                    "poor_score",
                    f"A search in another direction found a way out that the score misses, near "
                    f"{roughly(np.median(climb.exits.state, axis=1))}, in about "
                    f"{1 / found:.1g} steps. Give a `score` that rises along both.",
                )


def _require_one_well(rates: Rates) -> None:
    if rates.trapped > _NOTABLE * rates.exits:
        raise ConvergenceError(
            f"On the way out, members are trapped near {roughly(rates.traps[0])}: the box "
            "holds a second well. Bound one well at a time."
        )


def _check_ends(rates: Rates, exits: float) -> Iterator[Diagnostic]:
    """Whether excursions often end otherwise, beside this rate of exits."""
    if rates.trapped > _NOTABLE * exits:
        yield Diagnostic(
            "several_basins",
            f"Before they leave, members can fall into a second well, near "
            f"{roughly(rates.traps[0])}, or drift off. The time leaves that out.",
        )
    if rates.diverged > _NOTABLE * exits:
        yield Diagnostic(
            "diverged",
            "Before they leave, members can become inf or NaN. The time leaves that out.",
        )
