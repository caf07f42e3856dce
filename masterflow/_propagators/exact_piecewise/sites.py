"""The sites that the start can reach within a window, and the matrix of moves among them.

A move out of the window is not made. Cutting it short instead would open sites of the wrong parity.
"""

import math
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._averaging import Driver, JumpLaw, continuous_causes
from masterflow._cost import in_numpy, spend
from masterflow._dynamics.quasi_potential import QuasiPotential
from masterflow._errors import UnsupportedError
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats, Integers, pieces, ranks
from masterflow._numerics.chains.structure import reachable
from masterflow._numerics.commensurate import is_whole
from masterflow._problem import Problem, Request
from masterflow._problem.request import ON_THE_EDGE
from masterflow._propagators.exact_piecewise.lattice import Line

MAX_SITES, MAX_MOVES = 2_500_000, 12_000_000
_WHOLE_WINDOW = 20_000_000  # outcomes; up to here, trying every site beats searching


@attrs.frozen(eq=False)
class Atoms:
    """A law on finitely many states."""

    states: Floats  # (component, atom)
    memory: Integers  # the state of the data's chain
    mass: Floats

    @property
    def likeliest(self) -> Floats:
        """The state with the most mass."""
        return np.asarray(self.states[:, self.mass.argmax()])

    def where(self, kept: Array) -> "Atoms":
        """Some of them."""
        return Atoms(self.states[:, kept], self.memory[kept], self.mass[kept])


@attrs.frozen(eq=False)
class Sites:
    """A finite Markov chain. Sites outside `leaves` have no moves."""

    atoms: Atoms  # with the start's mass
    places: Integers  # (axis, site); the last axis is the data's chain
    is_inside: Array
    moves: Any  # sparse (site, site)
    held: Any  # sparse (site, side), the part of the moves that is held: low sides, then high sides
    lines: list[Line]

    @property
    def count(self) -> int:
        """The number of sites."""
        return len(self.is_inside)

    def without_dead_ends(self) -> "Sites":
        """A site whose every move is held would be a false trap. Hold the moves into it instead."""
        moves, held, known = self.moves, self.held, np.zeros(self.count, bool)
        for _ in range(200):
            if not (is_dead := (held.sum(axis=1) > 1 - 1e-12) & ~known).any():
                break
            entering = moves.multiply(~is_dead[:, None]).multiply(is_dead).tocsr()
            known = known | is_dead
            moves = (moves - entering + scipy.sparse.diags_array(entering.sum(axis=1))).tocsr()
            held = held + entering @ held
        return attrs.evolve(self, moves=moves, held=held)

    @property
    def matrix(self) -> Any:
        """The stochastic matrix, in which what has left stays."""
        return self.moves + scipy.sparse.diags_array(1.0 * ~self.is_inside)


class Explorer:
    """Finds the lattice of a model at fixed gains, as its jumps come to light."""

    def __init__(
        self, problem: Problem, request: Request, driver: Driver, law: JumpLaw, gains: Floats
    ) -> None:
        self.problem, self.request, self.driver, self.law = problem, request, driver, law
        self.gains, self.jumps = gains, np.zeros((0, problem.size))
        # Otherwise each site may bring a new jump.
        self.is_stepwise = not continuous_causes(driver.function)

    @property
    def stride(self) -> Floats:
        """The largest known jump of each component."""
        return np.asarray(abs(self.jumps).max(axis=0, initial=0))

    def moves(
        self, states: Floats, memory: Integers, *, rough: bool = False
    ) -> tuple[Integers, Integers, Integers, Floats]:
        """For each move from some sites: its site, jump's number, next memory and chance."""
        chain = self.driver.chain.transition
        counts = np.diff(chain.indptr)[memory]
        site = np.arange(len(memory)).repeat(counts)
        transition = chain.indptr[memory].repeat(counts) + ranks(counts)
        points = np.column_stack([states.T[site], transition])
        chances = (self.law.at_level(points, 0) if rough else self.law.at(points)).tocoo()
        transition = transition[chances.row]
        chance = chances.data * chain.data[transition]
        return site[chances.row], chances.col, chain.indices[transition], chance

    def learn(self, numbers: Integers, states: Floats) -> None:
        """Take note of jumps that are really made, from states as (component, jump)."""
        jumps = self.law.jumps[numbers] * self.gains
        if not (is_finite := np.isfinite(jumps).all(axis=1)).all():
            raise UnsupportedError(
                f"Q is inf or NaN for some datum at {brief(states[:, is_finite.argmin()])}, which "
                "can be reached.",
                "Guard the rule.",
            )
        self.jumps = np.unique(np.vstack([self.jumps, jumps]), axis=0)

    def look_from(self, start: Atoms) -> None:
        """Learn the jumps at a few of the likeliest starts."""
        start = start.where(np.argsort(-start.mass)[:64])
        site, jump, _, _ = self.moves(start.states, start.memory, rough=True)
        self.learn(jump, start.states[:, site])

    def has_ties(self, atoms: Atoms) -> bool:
        """Whether Q or an observable jumps right at one of these sites."""
        size, count = atoms.states.shape
        nudge = ON_THE_EDGE * self.problem.typical_step * np.sqrt(np.arange(2.0, size + 2))
        sides = []
        for states in (atoms.states - nudge[:, None], atoms.states + nudge[:, None]):
            site, jump, _, chance = self.moves(states, atoms.memory, rough=True)
            drifts = [np.bincount(site, chance * q[jump], count) for q in self.law.jumps.T]
            sides.append(np.vstack([drifts, self.request.measure(states)[size:]]))
        below, above = np.nan_to_num(sides)
        return bool((1e-5 * abs(above).max(axis=1) < abs(above - below).T).any())

    def potential(self) -> QuasiPotential:
        """For the jumps that are known."""
        problem, request = self.problem, self.request
        return QuasiPotential.of(problem, request, self.gains, self.stride, is_lattice=True)

    def sites(self, start: Atoms, low: Floats, high: Floats) -> Sites:
        """Those between ``low`` and ``high``."""
        while not (sites := _Search(self, start, low, high).run()):
            pass  # it met a new jump, and the lattice has changed
        return sites


class _Search:
    """One search on one lattice. A site's key is its flat index in the window."""

    def __init__(self, explorer: Explorer, start: Atoms, low: Floats, high: Floats) -> None:
        problem = explorer.problem
        self.explorer, self.start, self.stride = explorer, start, explorer.stride
        walls = np.array([problem.low, problem.high])
        points = [
            np.append(x, ends[np.isfinite(ends)])
            for x, ends in zip(start.states, walls.T, strict=True)
        ]
        self.lines = [*map(Line.through, points, explorer.jumps.T, problem.layout.labels)]
        self.units = np.array([line.unit for line in self.lines])
        self.counts = np.array([len(line.offsets) for line in self.lines])
        margin = self.stride * bool(explorer.request.leaves)  # to leave is not to be held
        lowest, highest = start.states.min(axis=1), start.states.max(axis=1)
        hull = np.minimum(walls[0], lowest), np.maximum(walls[1], highest)
        outer = np.maximum(low - margin, hull[0]), np.minimum(high + margin, hull[1])
        self.walls, self.window, self.box = (
            np.array([self._numbers(a, upwards=True), self._numbers(b)])
            for a, b in (walls, np.clip([low, high], *outer), outer)
        )
        self.corner = np.append(self.box[0], 0)[:, None]
        self.shape = (*(self.box[1] - self.box[0] + 1).tolist(), explorer.driver.states)
        self.volume = math.prod(self.shape)

    def _numbers(self, states: Floats, *, upwards: bool = False) -> Integers:
        pairs = zip(self.lines, states, strict=True)
        return np.array([line.number(x, upwards=upwards) for line, x in pairs])

    def _keys(self, numbers: Integers, memory: Integers) -> Integers:
        keys = np.zeros(len(memory), np.int64)
        for row, length in zip(np.vstack([numbers, memory]) - self.corner, self.shape, strict=True):
            keys = keys * length + row
        return keys

    def _places(self, keys: Integers) -> Integers:
        return np.asarray(np.unravel_index(keys, self.shape) + self.corner)

    def _states(self, numbers: Integers) -> Floats:
        states = np.array([x.position(y) for x, y in zip(self.lines, numbers, strict=False)])
        problem = self.explorer.problem
        within = np.clip(states, problem.low[:, None], problem.high[:, None])
        return np.where(abs(states - within) < 1e-8 * self.units[:, None], within, states)

    def _is_inside(self, numbers: Integers) -> Array:
        return self.explorer.request.is_inside(self._states(numbers), self.units.min())

    def _too_large(self) -> UnsupportedError:
        return UnsupportedError(
            f"The lattice would span {' x '.join(f'{n:,}' for n in self.shape if n > 1)} = "
            f"{float(self.volume):.2g} sites; the limits are {MAX_SITES:,} reachable sites and "
            f"{MAX_MOVES:,} moves.",
            "Raise the gain, or give narrower bounds.",
        )

    def _moves(self, keys: Integers, *, rough: bool = False) -> tuple[Integers, Integers, Floats]:
        """Source, target and chance. Target ``-1 - side`` is held; lower ones are unknown jumps."""
        places, d = self._places(keys), len(self.lines)
        is_inside = self._is_inside(places)
        keys, places = keys[is_inside], places[:, is_inside]
        if not len(keys):
            return keys, keys, np.zeros(0)
        states = self._states(places)
        site, jump, memory, chance = self.explorer.moves(states, places[-1], rough=rough)
        spend(in_numpy(400, 0) + in_numpy(40 * d, len(site)))
        jumps = self.explorer.law.jumps * self.explorer.gains
        with np.errstate(invalid="ignore"):
            fits = is_whole(jumps / self.units) & (abs(jumps) <= self.stride * (1 + 1e-9))
            is_known = np.asarray((fits | (abs(jumps) <= 1e-12 * self.stride)).all(axis=1))
        steps = np.rint(np.where(is_known[:, None], jumps, 0) / self.units).astype(np.int64)
        ends = np.clip(places[:-1, site] + (steps * self.counts).T[:, jump], *self.walls[..., None])
        # Only a site in the margin, which nothing reaches, can jump past the margin.
        target = self._keys(np.clip(ends, *self.box[..., None]), memory)
        beyond = np.vstack([ends < self.window[0, :, None], ends > self.window[1, :, None]])
        out = np.flatnonzero(beyond.any(axis=0))
        out = out[self._is_inside(ends[:, out])]
        target[out] = -1 - beyond[:, out].argmax(axis=0)
        target = np.where(is_known[jump], target, -1 - 2 * d - jump)
        # A held move is listed again, as what happens: only the data's chain goes on.
        own = keys[site[out]], self._keys(places[:-1, site[out]], memory[out]), chance[out]
        return tuple(map(np.concatenate, zip((keys[site], target, chance), own, strict=True)))  # type: ignore[return-value]

    def _check_size(self) -> None:
        """Refuse before searching, if moves go both ways all over a window that is too large."""
        if self.volume > 2**62:
            raise self._too_large()
        rank = np.linalg.matrix_rank(self.explorer.jumps / self.units)
        spans = np.ptp(self.window, axis=0) // self.counts * self.units
        lengths = np.sort(spans / np.maximum(2 * self.stride, 1e-300) * (self.stride > 0))
        sites = np.prod(lengths[len(lengths) - rank :] + 1)
        if sites > MAX_SITES / 8:
            probes = np.random.default_rng(0).integers(self.volume, size=8)
            moves = len(self._moves(probes, rough=True)[0]) / len(probes)
            if moves >= 1.8 * rank and sites * moves > MAX_MOVES:
                raise self._too_large()

    def run(self) -> Sites | None:
        """None if the lattice has to change."""
        self._check_size()
        first = self._keys(self._numbers(self.start.states), self.start.memory)
        cost = self.explorer.driver.chain.size / self.shape[-1] * self.explorer.law.outcomes.size(0)
        is_small = self.explorer.is_stepwise and self.volume <= min(_WHOLE_WINDOW / cost, MAX_SITES)
        keys = pending = np.arange(self.volume) if is_small else np.unique(first)
        found, count = list[tuple[Array, ...]](), 0
        while len(pending):
            layer = [self._moves(pending[own]) for own in pieces(len(pending), int(2**20 / cost))]
            found, count = [*found, *layer], count + sum(len(x[0]) for x in layer)
            if is_small:
                break
            if len(keys) > MAX_SITES or count > MAX_MOVES:
                raise self._too_large()
            targets = np.unique(np.concatenate([x[1] for x in layer]))
            at = np.searchsorted(keys, targets)
            is_new = (targets >= 0) & (keys[np.minimum(at, len(keys) - 1)] != targets)
            pending, keys = targets[is_new], np.insert(keys, at[is_new], targets[is_new])
            unknown = -1 - 2 * len(self.lines) - targets[targets < -2 * len(self.lines)]
            with np.errstate(invalid="ignore"):
                if not is_whole(
                    self.explorer.law.jumps[unknown] * self.explorer.gains / self.units
                ).all():
                    break
        return self._assemble(keys, first, *map(np.concatenate, zip(*found, strict=True)))

    def _assemble(
        self, keys: Integers, first: Integers, source: Integers, target: Integers, chance: Floats
    ) -> Sites | None:
        count, sides, is_made = len(keys), 2 * len(self.lines), target >= 0
        source, first = np.searchsorted(keys, source), np.searchsorted(keys, first)
        entries = source[is_made], np.searchsorted(keys, target[is_made])
        moves = scipy.sparse.csr_array((chance[is_made], entries), (count, count))
        kept = reachable(moves, first)
        if (is_new := (target < -sides) & kept[source]).any():
            states = self._states(self._places(keys[source[is_new]]))
            self.explorer.learn(-1 - sides - target[is_new], states)
            return None
        is_held = ~is_made & (target >= -sides)
        held = scipy.sparse.csr_array(
            (chance[is_held], (source[is_held], -1 - target[is_held])), (count, sides)
        )
        places = self._places(keys[kept])
        mass = np.bincount(first, self.start.mass, count)[kept].astype(float)
        atoms = Atoms(self._states(places), places[-1], mass)
        return Sites(
            atoms, places, self._is_inside(places), moves[kept][:, kept], held[kept], self.lines
        )
