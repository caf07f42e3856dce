"""The whole search for a rare exit: the well, the levels, the replicas and the scouts."""

import contextlib
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._cost import seconds_left
from masterflow._errors import ConvergenceError
from masterflow._model.values import roughly
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Problem, Request, Uncertainty
from masterflow._propagators.splitting.excursions import INSIDE, Excursions, Score
from masterflow._propagators.splitting.ladder import Ladder, Rates
from masterflow._propagators.splitting.replicas import REPLICAS, Replicas
from masterflow._propagators.splitting.scores import Route, any_exit, routes, scouts
from masterflow._propagators.splitting.well import Well, free, settled
from masterflow._simulation.passage import Exits
from masterflow._simulation.rare_data import RareData
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.unseen import witnesses
from masterflow._simulation.workers import Workers
from masterflow._sources.sources import RandomGraph

LEAST_RATE = 1e-150  # past its inverse, the variance of the time would overflow
_NEGLIGIBLE = 1e-3  # the share of the exits for which a bound gets no levels
_TELLING = 0.05  # what happens at this share of the rate of exits is reported
_PILOTS, _SCOUTS = 512, 384  # members
_COMMON = 300  # times in which the well forgets; an exit that comes sooner is simply waited for
DIRECT = 4  # times the members, for that
_MENDED_BY_WAITING = ("poor_score", "slow_mixing")
_WAITING = 20.0  # seconds that plain simulation may take in place of a doubtful answer
_SEEN_EXITS = 5  # that tell the time to a factor of two


@attrs.frozen(eq=False)
class Search:
    """For one request."""

    problem: Problem
    request: Request
    members: int
    seed: int
    workers: Workers
    rng: np.random.Generator

    def _excursions(self, score: Score) -> Excursions:
        return Excursions(self.problem, self.request, score, self.seed, self.members)

    def law(self, score: Score | None) -> Law:
        """With the user's score, or the nearness to the bounds."""
        plain = self._excursions(
            score or (lambda inputs: self.request.components(inputs, [0])[0].node)
        )
        first = REPLICAS * self.members
        own = slice(first, first + max(2 * self.members, 2 * _PILOTS))
        well = settled(plain, own, self.rng, self.workers.tick)
        if well.block is None or well.lifetime < _COMMON * well.forgetting:
            return self._waited_for(well)
        states = plain.seen(well.block)
        ways = [[Route(score, any_exit)]] if score else routes(self.problem, self.request, states)
        climbs = next(filter(None, (self._ladders(x, well) for x in ways)), None)
        law = self._split(*climbs, well, states) if climbs else None
        is_doubtful = not law or any(x.code in _MENDED_BY_WAITING for x in law.diagnostics)
        if is_doubtful and (lifetime := self._affordable_wait(plain, well)):
            with contextlib.suppress(ConvergenceError):
                return self._waited_for(attrs.evolve(well, lifetime=lifetime))
        if not law:
            raise ConvergenceError(
                "No member gets out. The exit is out of reach, takes over "
                f"{1 / LEAST_RATE:.0e} steps, or comes in one rare jump; or the score does not "
                "rise on the way to it."
            )
        return law

    def _data_in(self, well: Well) -> RandomGraph:
        assert well.block
        return self.problem.increment_graph.frozen_at(well.block.rows[: self.problem.size, 0])

    def _affordable_wait(self, plain: Excursions, well: Well) -> float | None:
        """Roughly the mean time, if plain simulation can follow all members for so long."""
        assert well.block
        longest = min(_WAITING, seconds_left() / 2) / (plain.simulator.cost * DIRECT * self.members)
        count, graph = len(well.block.members), self._data_in(well)
        steps = int(2 * _SEEN_EXITS * longest / count) + 1
        exits = np.sum(free(plain, well.block, steps, self.workers.tick).rows[INSIDE] == 0)
        lifetime = count * steps / max(exits, 1) + graph.memory / 2
        return lifetime if exits >= _SEEN_EXITS and lifetime <= longest else None

    def _split(self, ladders: list[Ladder], exits: Floats, well: Well, states: Floats) -> Law:
        """The estimate of the replicas, with its checks."""
        origin = self.request.narrowed(self.request.measure(exits)).mean(axis=1)
        replicas = Replicas(ladders, self.members, self.seed, origin)
        stages = sum(len(x.levels) + 10 for x in ladders)
        updates = REPLICAS * self.members * stages * well.forgetting
        found = list(self.workers.map(replicas, range(REPLICAS), updates))
        if not (rate := np.mean([x.late[0] for x in found])):
            raise ConvergenceError("No replica got out. Raise `members`, or give a better `score`.")
        total = Rates(
            exits=float(rate),
            trap=next((x.rates.trap for x in found if x.rates.trap is not None), None),
        )
        total.trapped, total.diverged = np.mean(
            [[x.rates.trapped, x.rates.diverged] for x in found], axis=0
        )
        self._require_one_well(total)
        ends = np.array([x.extremes for x in found])
        usual = np.array([ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)])
        law = replicas.law(found, self.request.steps)
        if (share := self._share_of_jumps(states, float(rate), replicas.settling)) > _TELLING:
            law = law.uncertain_by(Uncertainty.relative(law, min(share, 1.0)))
            law = law.at_least(mean=np.inf, variance=np.inf, survival=min(share, 1.0))
        if not all(np.isfinite(x.early).all() for x in found):
            total.diverged = np.inf
        checks = [
            *self._check_ends(total, total.exits),
            *self._scouted(well, states, total.exits, usual),
            *self._check_data(total.exits, replicas.settling, well),
        ]
        if not well.is_settled:
            message = "Some components never settle. The time holds only if they do not affect it."
            checks.append(Diagnostic("still_drifting", message))
        return law.noting(
            *{x.code: x for x in checks}.values(), levels=[len(x.levels) for x in ladders]
        )

    def _share_of_jumps(self, states: Floats, rate: float, steps: int) -> float:
        """The rate of exits by one datum that is too rare for the replicas, over their own rate."""
        request, size = self.request, self.problem.size
        columns = np.unique([x.component for x in request.leaves])
        levels = np.geomspace(1, 1e-30, 61) / (self.members * steps)
        rare = RareData(self.problem, attrs.evolve(request, columns=columns), levels=levels)
        if not rare.has_any:
            return 0.0
        effects = rare.effects(witnesses(states[:size]), 0)
        ends = request.measure(states).mean(axis=1)[columns] + effects.shifts
        is_out = [
            ~x.holds(ends[:, np.searchsorted(columns, x.component)], 0) for x in request.leaves
        ]
        return rare.chance(np.any(is_out, axis=0) & (rare.rarity <= levels[0])) / rate

    def _waited_for(self, well: Well) -> Law:
        """An exit that is not rare needs no splitting."""
        horizon = int(50 * (well.lifetime + 2 * well.forgetting))
        members = DIRECT * self.members
        exits = Exits(Simulator(self.problem, self.request, self.seed, members), horizon)
        exits.grow(members, self.workers)
        if inside := np.isinf(exits.times).mean():
            raise ConvergenceError(
                f"Most members soon leave, but {inside:.2%} are still inside "
                f"after {horizon:,} steps. A well holds them, and may rule the mean time. Start in "
                "that well, or use MonteCarlo for the survival curve."
            )
        return exits.law().noting(levels=[])

    def _explored(self, route: Route, well: Well, count: int, least: float) -> tuple[Ladder, Rates]:
        assert well.block
        ladder = Ladder(self._excursions(route.score), route.credited, well.forgetting)
        some = well.block.select(np.arange(min(4 * count, len(well.block.members))))
        return ladder.explored(some, count, least, self.rng, self.workers.tick)

    def _ladders(self, ways: list[Route], well: Well) -> tuple[list[Ladder], Floats] | None:
        """Those that lead out often enough to matter, if any; and some states at the exit."""
        found, total = [], Rates()
        for route in ways:
            least = max(LEAST_RATE, _NEGLIGIBLE * total.exits)
            ladder, rates = self._explored(route, well, _PILOTS, least)
            total.add(rates)
            found += [(ladder, rates)] * bool(rates.exits)
        self._require_one_well(total)
        if not found:
            return None
        kept = [x for x, rates in found if rates.exits > _NEGLIGIBLE * total.exits]
        return kept, np.hstack([x.states for _, x in found if x.states is not None])

    def _require_one_well(self, rates: Rates) -> None:
        if rates.trapped > _TELLING * rates.exits and rates.trap is not None:
            raise ConvergenceError(
                f"On the way out, members are trapped near {self._place(rates.trap)}: the box "
                "holds a second well. Bound one well at a time."
            )

    def _place(self, state: Floats) -> str:
        return roughly(state[: self.problem.size])

    def _check_ends(self, rates: Rates, exits: float) -> Iterator[Diagnostic]:
        if rates.trapped > _TELLING * exits and rates.trap is not None:
            yield Diagnostic(
                "several_basins",
                f"Before they leave, members can fall into a second well, near "
                f"{self._place(rates.trap)}, or drift off. The time leaves that out.",
            )
        if rates.diverged > _TELLING * exits:
            yield Diagnostic(
                "diverged",
                "Before they leave, members can become inf or NaN. The time leaves that out.",
            )

    def _check_data(self, rate: float, settling: int, well: Well) -> Iterator[Diagnostic]:
        """The rate is a mean over the regimes of the data, which must change before the exit."""
        graph = self._data_in(well)
        if (memory := graph.memory) > settling and (
            memory * rate > _TELLING or graph.settling > settling
        ):
            yield Diagnostic(
                "slow_mixing",
                f"The data remember their state for about {memory:,} steps. The time takes no "
                "account of that, and holds only if their regimes are alike. Use MonteCarlo.",
            )

    def _scouted(
        self, well: Well, states: Floats, exits: float, usual: Floats
    ) -> Iterator[Diagnostic]:
        """Split along other scores, as far as anything is about as likely as the exit."""
        margin, size = (usual[1] - usual[0])[:, None] / 4, self.problem.size
        for score in scouts(self.problem, states):
            for count in (_SCOUTS, 4 * _SCOUTS):  # a few may be lucky
                rates = self._explored(Route(score, any_exit), well, count, _TELLING * exits)[1]
                yield from self._check_ends(rates, exits)
                if rates.states is None:
                    break
                is_new = (rates.states < usual[:1].T - margin) | (
                    rates.states > usual[1:].T + margin
                )
                elsewhere = rates.exits * is_new[:size].any(axis=0).mean()
                if rates.exits < 3 * exits and elsewhere < 2 * _TELLING * exits:
                    break
            else:
                assert rates.states is not None
                yield Diagnostic(
                    "poor_score",
                    f"A search in another direction found a way out that the score misses, near "
                    f"{self._place(np.median(rates.states, axis=1))}, in about "
                    f"{1 / rates.exits:.1g} steps. Give a `score` that rises along both.",
                )
