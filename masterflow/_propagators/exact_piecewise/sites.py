"""The sites that the start can reach within a window, and the matrix of moves among them.

A move out of the window is not made: it is *held*. Cutting it short instead would open sites of the
wrong parity. A box is an array (end, component); its *sides* are the low ends, then the high ones.
"""

import math
from typing import Any, NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._averaging import Driver, JumpLaw, continuous_causes, rough_moments, shuffled
from masterflow._cost import in_numpy, spend
from masterflow._dynamics.quasi_potential import QuasiPotential
from masterflow._errors import UnsupportedError
from masterflow._grids.bounds import hull, require_within, with_margin
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats, Integers, pieces, ranks
from masterflow._numerics.chains.absorption import stopped
from masterflow._numerics.chains.structure import reachable
from masterflow._numerics.commensurate import NEGLIGIBLE, is_whole
from masterflow._problem import Problem, Request
from masterflow._problem.request import ON_THE_EDGE
from masterflow._propagators.exact_piecewise.lattice import LatticeAxis

MAX_SITES = 2_500_000
MAX_MOVES = 12_000_000
# The mass that may be held at the edge is that of rounding. On a few sites, where it costs little,
# the far tails are kept too.
ROUNDING = 1e-16
_FAR_TAIL = 1e-100
FEW_SITES = 2_000
# The rest were found by trial.
_WHOLE_WINDOW = 20_000_000  # outcomes; up to here, trying every site beats searching
_OUTCOMES_AT_ONCE = 2**20
_FIRST_LOOK = 64  # starts, whose jumps give the first lattice
_LONGEST_DEAD_END = 200  # sites
_TIE = 1e-5  # a change between the two sides of a site, as a share of the largest value
_BOTH_WAYS = 1.8  # moves from a site for each dimension, if they fill a window


@attrs.frozen(eq=False)
class SiteLaw:
    """A law on finitely many states."""

    states: Floats  # (component, site)
    memory: Integers  # the state of the data's chain
    mass: Floats

    @property
    def likeliest(self) -> Floats:
        """The state with the most mass."""
        return np.asarray(self.states[:, self.mass.argmax()])

    def where(self, kept: Array) -> "SiteLaw":
        """Some of the states."""
        return SiteLaw(self.states[:, kept], self.memory[kept], self.mass[kept])


@attrs.frozen(eq=False)
class Sites(SiteLaw):
    """A finite Markov chain, with the mass of its start. Sites outside `leaves` have no moves."""

    places: Integers  # (axis, site); the last axis is the data's chain
    is_inside: Array
    moves: Any  # sparse (site, site)
    held: Any  # sparse (site, side): the part of the moves that is held
    axes: list[LatticeAxis]

    @property
    def count(self) -> int:
        """The number of sites."""
        return len(self.mass)

    def without_dead_ends(self) -> "Sites":
        """A site whose every move is held would be a false trap. Hold the moves into it instead."""
        moves = self.moves
        held = self.held
        is_known = np.zeros(self.count, bool)
        for _ in range(_LONGEST_DEAD_END):
            is_dead = (held.sum(axis=1) > 1 - NEGLIGIBLE) & ~is_known
            if not is_dead.any():
                break
            is_known |= is_dead
            entering = stopped(moves, is_dead).multiply(is_dead).tocsr()
            moves = moves - entering + scipy.sparse.diags_array(entering.sum(axis=1))
            held = held + entering @ held
        return attrs.evolve(self, moves=moves, held=held)


class Explorer:
    """Finds the lattice of a model as its jumps come to light, and keeps the window.

    `begin` sets the start and the gains, for which the rest holds until it is called again.
    """

    def __init__(self, problem: Problem, request: Request, bounds: Floats) -> None:
        self.problem = problem
        self.request = request
        self.bounds = bounds
        self.is_free = np.isinf(bounds.ravel())  # the sides that may move
        self.driver = Driver.of(problem.increment)
        self.law = JumpLaw(self.driver.function)
        # If Q moves continuously with the state, each site may bring a new jump.
        self.is_stepwise = not continuous_causes(self.driver.function)
        starts = JumpLaw(problem.start)
        chances = starts.at(np.zeros((1, 0))).tocoo()
        mass = np.outer(chances.data, self.driver.initial)
        atom, memory = np.nonzero(mass)
        self.initial = SiteLaw(starts.jumps[chances.col[atom]].T, memory, mass[atom, memory])
        require_within(self.initial.states.T, bounds)

    def begin(self, start: SiteLaw, step: int) -> None:
        """Take the gains of a step, and learn the jumps at a few of the likeliest starts."""
        self.start = start
        self.gains = self.problem.gains_at(step)
        self.jumps = np.zeros((0, self.problem.size))  # those that are really made
        some = start.where(np.argsort(-start.mass)[:_FIRST_LOOK])
        site, jump, _, _ = self.outcomes(some.states, some.memory, rough=True)
        self.learn(jump, some.states[:, site])

    def learn(self, numbers: Integers, states: Floats) -> None:
        """Take note of jumps that are made from these states, given as (component, jump)."""
        jumps = self.law.jumps[numbers] * self.gains
        is_finite = np.isfinite(jumps).all(axis=1)
        if not is_finite.all():
            raise UnsupportedError(
                f"Q is inf or NaN for some datum at {brief(states[:, is_finite.argmin()])}, which "
                "can be reached.",
                "Guard the rule.",
            )
        self.jumps = np.unique(np.vstack([self.jumps, jumps]), axis=0)
        self.stride: Floats = abs(self.jumps).max(axis=0)  # the largest jump of each component
        self.dimension = int(np.count_nonzero(self.stride))  # the components that move

    def outcomes(
        self, states: Floats, memory: Integers, *, rough: bool = False
    ) -> tuple[Integers, Integers, Integers, Floats]:
        """For each way to go on from some sites: the site, jump's number, next memory, chance."""
        chain = self.driver.chain.transition
        counts = np.diff(chain.indptr)[memory]
        site = np.arange(len(memory)).repeat(counts)
        transition = chain.indptr[memory].repeat(counts) + ranks(counts)
        points = np.column_stack([states.T[site], transition])
        chances = (self.law.at_level(points, 0) if rough else self.law.at(points)).tocoo()
        transition = transition[chances.row]
        chance = chances.data * chain.data[transition]
        return site[chances.row], chances.col, chain.indices[transition], chance

    def has_ties(self, sites: Sites) -> bool:
        """Whether Q or an observable jumps right at one of these sites."""
        size = self.problem.size
        # The nudge is oblique, so that it runs along no jump.
        nudge = ON_THE_EDGE * self.problem.typical_step * np.sqrt(np.arange(2.0, size + 2))
        sides = []
        for states in (sites.states - nudge[:, None], sites.states + nudge[:, None]):
            site, jump, _, chance = self.outcomes(states, sites.memory, rough=True)
            drifts = [np.bincount(site, chance * q[jump], sites.count) for q in self.law.jumps.T]
            sides.append(np.vstack([drifts, self.request.measure(states)[size:]]))
        below, above = np.nan_to_num(sides)
        return bool((abs(above - below).max(axis=1) > _TIE * abs(above).max(axis=1)).any())

    def potential(self) -> QuasiPotential:
        """For the jumps that are known."""
        moments = rough_moments(shuffled(self.problem.increment))
        return QuasiPotential(
            self.problem, self.request, moments, self.gains, self.stride, is_lattice=True
        )

    def cover(self, box: Floats) -> None:
        """Put the free sides of the window around a box, and a stride from the start."""
        around = with_margin(hull(self.start.states.T), self.stride)
        self.window = np.where(np.isinf(self.bounds), hull(box, around), self.bounds)

    def grow(self, held: Floats, sites: Sites) -> bool:
        """Move the free sides that hold too much outwards. Returns whether there were any."""
        moves = self.is_free & (held > (_FAR_TAIL if sites.count < FEW_SITES else ROUNDING))
        step = np.maximum(np.ptp(self.window, axis=0) / (1 + self.dimension), self.stride)
        self.window = with_margin(self.window, step * moves.reshape(2, -1))
        return bool(moves.any())

    def sites(self, start: SiteLaw) -> Sites:
        """Those that it reaches within the window."""
        sites = None
        while not sites:  # each time that it meets a new jump, the lattice changes
            sites = _SiteSearch(self, start).run()
        return sites


class _Links(NamedTuple):
    """Moves between keys. One that is held, or whose jump is not yet known, stays where it is."""

    source: Integers
    target: Integers
    chance: Floats
    side: Array  # at which it is held, or -1
    unknown: Integers  # the number of its jump if the lattice does not hold that, or -1

    @classmethod
    def joined(cls, parts: "list[_Links]") -> "_Links":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class _SiteSearch:
    """One search on one lattice.

    A site's *place* is its number on each axis and its memory. Its *key* is its flat index in a
    frame, which is the window with room for the steps that leave.
    """

    def __init__(self, explorer: Explorer, start: SiteLaw) -> None:
        self.explorer = explorer
        self.start = start
        problem = explorer.problem
        self.walls = walls = np.array([problem.low, problem.high])
        points = np.hstack([start.states, walls.T])
        self.axes = [*map(LatticeAxis.through, points, explorer.jumps.T, problem.layout.labels)]
        self.units = np.array([axis.unit for axis in self.axes])
        self.per_unit = np.array([len(axis.offsets) for axis in self.axes])  # points
        allowed = hull(walls, start.states.T)
        frame = window = np.clip(explorer.window, *allowed)
        if explorer.request.leaves:  # to leave is not to be held
            frame = np.clip(with_margin(window, explorer.stride), *allowed)
        self.wall_numbers = self._ends(walls)
        self.window = self._ends(window)
        low, high = self._ends(frame)
        self.corner = np.vstack([low, [0]])
        self.shape = (*(high - low + 1).ravel().tolist(), explorer.driver.states)
        self.volume = math.prod(self.shape)

    def _numbers(self, states: Floats, *, upwards: bool = False) -> Integers:
        pairs = zip(self.axes, states, strict=True)
        return np.array([axis.number(x, upwards=upwards) for axis, x in pairs])

    def _ends(self, box: Floats) -> Integers:
        """The numbers of the outermost points in it, as (end, component, 1)."""
        return np.array([self._numbers(box[0], upwards=True), self._numbers(box[1])])[..., None]

    def _keys(self, numbers: Integers, memory: Integers) -> Integers:
        """Only a site that nothing reaches can jump past the frame, so its end may be clipped."""
        places = np.vstack([numbers, memory]) - self.corner
        return np.asarray(np.ravel_multi_index(tuple(places), self.shape, mode="clip"))

    def _places(self, keys: Integers) -> Integers:
        return np.asarray(np.unravel_index(keys, self.shape) + self.corner)

    def _states(self, places: Integers) -> Floats:
        """A point that rounding has put just past a wall is on it."""
        states = np.array([axis.position(x) for axis, x in zip(self.axes, places, strict=False)])
        within = np.clip(states, *self.walls[..., None])
        is_on_wall = abs(states - within) < 10 * ON_THE_EDGE * self.units[:, None]
        return np.where(is_on_wall, within, states)

    def _is_inside(self, places: Integers) -> Array:
        return self.explorer.request.is_inside(self._states(places), self.units.min())

    def _links(self, keys: Integers, *, rough: bool = False) -> _Links:
        """The moves from these sites."""
        explorer = self.explorer
        keys = keys[self._is_inside(self._places(keys))]
        if not len(keys):
            return _Links(keys, keys, np.zeros(0), keys, keys)
        places = self._places(keys)
        site, jump, memory, chance = explorer.outcomes(
            self._states(places), places[-1], rough=rough
        )
        spend(in_numpy(400, 0) + in_numpy(40 * len(self.axes), len(site)))
        jumps = explorer.law.jumps * explorer.gains
        fits = is_whole(jumps / self.units) & (abs(jumps) <= explorer.stride * (1 + ON_THE_EDGE))
        is_known = np.asarray((fits | (abs(jumps) <= NEGLIGIBLE * explorer.stride)).all(axis=1))
        steps = np.rint(np.where(is_known[:, None], jumps, 0) / self.units).astype(np.int64)
        ends = np.clip(places[:-1, site] + (steps * self.per_unit).T[:, jump], *self.wall_numbers)
        beyond = np.vstack([ends < self.window[0], ends > self.window[1]])
        held = np.flatnonzero(beyond.any(axis=0))
        held = held[self._is_inside(ends[:, held])]
        side = np.full(len(site), -1, np.int8)
        side[held] = beyond[:, held].argmax(axis=0)
        ends[:, held] = places[:-1, site[held]]  # only the data's chain goes on
        target = np.where(is_known[jump], self._keys(ends, memory), keys[site])
        return _Links(keys[site], target, chance, side, np.where(is_known[jump], -1, jump))

    def _too_large(self) -> UnsupportedError:
        return UnsupportedError(
            f"The lattice would span {' x '.join(f'{n:,}' for n in self.shape if n > 1)} = "
            f"{float(self.volume):.2g} sites; the limits are {MAX_SITES:,} reachable sites and "
            f"{MAX_MOVES:,} moves.",
            "Raise the gain, or give narrower bounds.",
        )

    def _require_room(self) -> None:
        """Refuse before searching, if moves go both ways all over a window that is too large."""
        if self.volume > 2**62:  # a key would overflow
            raise self._too_large()
        stride = self.explorer.stride
        rank = np.linalg.matrix_rank(self.explorer.jumps / self.units)
        spans = np.ptp(self.window[..., 0], axis=0) // self.per_unit * self.units
        lengths = np.sort(spans[stride > 0] / (2 * stride[stride > 0]))
        sites = np.prod(lengths[len(lengths) - rank :] + 1)  # at least
        if sites > MAX_SITES / 8:
            probes = np.random.default_rng(0).integers(self.volume, size=8)
            moves = len(self._links(probes, rough=True).source) / len(probes)
            if moves >= _BOTH_WAYS * rank and sites * moves > MAX_MOVES:
                raise self._too_large()

    @np.errstate(invalid="ignore")  # a jump may be NaN
    def run(self) -> Sites | None:
        """Try every site of a small frame, or else search by breadth. None after new jumps."""
        self._require_room()
        explorer = self.explorer
        first = self._keys(self._numbers(self.start.states), self.start.memory)
        outcomes = explorer.driver.chain.size / self.shape[-1] * explorer.law.outcomes.size(0)
        tries_all = explorer.is_stepwise and self.volume <= min(_WHOLE_WINDOW / outcomes, MAX_SITES)
        keys = pending = np.arange(self.volume) if tries_all else np.unique(first)
        layers = []
        moves = 0
        while len(pending):
            batches = pieces(len(pending), int(_OUTCOMES_AT_ONCE / outcomes))
            layer = _Links.joined([self._links(pending[own]) for own in batches])
            layers.append(layer)
            if tries_all:
                break
            moves += len(layer.source)
            if len(keys) > MAX_SITES or moves > MAX_MOVES:
                raise self._too_large()
            targets = np.unique(layer.target)
            at = np.searchsorted(keys, targets)
            is_new = keys.take(at, mode="clip") != targets
            pending = targets[is_new]
            keys = np.insert(keys, at[is_new], pending)
            # Longer jumps can wait to be learnt together, but a finer lattice changes all keys.
            unknown = explorer.law.jumps[layer.unknown[layer.unknown >= 0]]
            if not is_whole(unknown * explorer.gains / self.units).all():
                break
        return self._assemble(keys, np.searchsorted(keys, first), _Links.joined(layers))

    def _assemble(self, keys: Integers, first: Integers, links: _Links) -> Sites | None:
        """The chain among the keys that can be reached from those numbered ``first``."""
        count = len(keys)
        source = np.searchsorted(keys, links.source)
        target = np.searchsorted(keys, links.target)
        moves = scipy.sparse.csr_array((links.chance, (source, target)), (count, count))
        kept = reachable(moves, first)
        is_new = (links.unknown >= 0) & kept[source]
        if is_new.any():
            states = self._states(self._places(links.source[is_new]))
            self.explorer.learn(links.unknown[is_new], states)
            return None
        is_held = links.side >= 0
        entries = links.chance[is_held], (source[is_held], links.side[is_held])
        places = self._places(keys[kept])
        return Sites(
            states=self._states(places),
            memory=places[-1],
            mass=np.bincount(first, self.start.mass, count)[kept].astype(float),
            places=places,
            is_inside=self._is_inside(places),
            moves=moves[kept][:, kept],
            held=scipy.sparse.csr_array(entries, (count, 2 * len(self.axes)))[kept],
            axes=self.axes,
        )
