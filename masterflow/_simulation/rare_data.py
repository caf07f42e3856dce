"""Data that an ensemble is too small to meet: far tails, and outlying rows.

Each is forced on a few states, and the quantities are compared with those after ordinary data. That
shows what such data would add to the moments, and which moments they make infinite.
"""

import functools
import math
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._backend.kernel import work_of
from masterflow._backend.streams import padded, seed_streams
from masterflow._cost import NUMPY_ENTRY, PYTHON_CALL
from masterflow._expression.graph import Node, Program, apply
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.structure import degree, non_polynomial_inputs
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._problem import Problem, Request
from masterflow._simulation.unmet import UNMET
from masterflow._simulation.wells import is_affine
from masterflow._sources.outliers import oddness
from masterflow._sources.sampler import Sampler
from masterflow._sources.sources import (
    Chain,
    Continuous,
    Controlled,
    Filter,
    Finite,
    Flat,
    Gaussian,
    RandomGraph,
)

_LEVELS = np.logspace(-2, -14, 7)  # chances in a tail; further out SciPy's quantiles often fail
_COMMON = 0.1  # an atom with this chance is as good as never missed
_FEWEST, _MOST = 8, 32  # atoms that are tried
_FEWEST_STEPS = 3  # in which a datum reaches every part, by way of a velocity and an average
_STEPS, _MOST_STEPS = 8, 64  # in which a blow-up comes to pass; with the delay of a filter
_EXPLOSIVE = 1e3  # growth in one step, of a state that is already far out
NEGLIGIBLE = 1e-6  # a share of the members; fewer that diverge leave the others' moments alone
_SECONDS = 0.01  # for one set of states
_INFINITE = 0.95  # if a power grows as chance**-1 it has no mean; the margin is for rounding


class _Values(NamedTuple):
    """Of one source. Each stands for a ``chance``, and those further out for ``beyond``."""

    values: Floats
    chance: Floats
    beyond: Floats


def _tails(source: Continuous, levels: Floats) -> _Values:
    values = np.append(source.quantile(levels), source.upper_quantile(levels))
    ratio = levels[0] / levels[1]
    beyond = np.tile(levels, 2) / ratio**0.5
    return _Values(np.where(np.isfinite(values), values, np.nan), (ratio - 1) * beyond, beyond)


def _rare_atoms(source: Finite, programs: list[Program], count: int) -> _Values:
    """At most so many: the most outlying, and ever fewer of the others."""
    chances = source.probabilities
    rare = np.flatnonzero((chances < _COMMON) & (chances > 0))
    if len(rare) <= count:
        return _Values(rare.astype(float), chances[rare], np.zeros(len(rare)))
    rare = rare[np.argsort(-oddness(programs, chances)[rare], kind="stable")]
    ranks = np.unique(np.geomspace(1, len(rare) + 1, count).round().astype(int)) - 1
    beyond = np.append(0, np.cumsum(chances[rare]))[ranks]
    return _Values(rare[ranks[:-1]].astype(float), np.diff(beyond), beyond[:-1])


class _Forcing(Sampler):
    """Each source has one more input, which replaces its sample wherever it is not NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.forced: list[Node] = []

    def _sample(self, source: Any, shape: Any, *feed: Node) -> Node:
        self.forced.append(odd := Node("input", shape=shape))
        usual = super()._sample(source, shape, *feed)
        return apply("where", apply("isnan", odd), usual, odd)


class Effects(NamedTuple):
    """How far each forced datum moves each kept component, as (case, component)."""

    first: Floats  # the mean square, at the first step that shows any
    shifts: Floats  # the mean, at that step
    largest: Floats  # the mean square, at any step
    is_direct: Array  # whether an observable reads the datum itself
    explodes: Floats  # (case,): the share of the states that it makes diverge
    memory: float  # the steps of noise that the states hold


@attrs.define(eq=False, slots=False)
class RareData:
    """Those of the steps; or, with ``of_start``, those of a random start."""

    problem: Problem
    request: Request
    of_start: bool = False
    levels: Floats = _LEVELS

    @property
    def _graph(self) -> RandomGraph:
        return self.problem.start_graph if self.of_start else self.problem.increment_graph

    @functools.cached_property
    @np.errstate(all="ignore")
    def _suspects(self) -> dict[int, Any]:
        """By number. Gaussians hold no surprise for a rule that is linear in them or in the state.

        Nor does one among the thousands of a large model.
        """
        graph, fields = self._graph, None if self.of_start else self.request.fields
        seen = attrs.evolve(graph, program=fields or graph.program)
        programs = [graph.program, *graph.feeds.values(), *filter(None, [fields])]
        is_plain = all(max(non_polynomial_inputs(x), default=-1) < graph.given for x in programs)
        data = range(graph.given, graph.program.inputs)
        is_plain &= degree(graph.program, data) <= 1 or is_affine(self.problem)
        is_plain &= not (fields and non_polynomial_inputs(self.request.graph))
        found: dict[int, Any] = {}
        for k, source in (graph.needed | seen.needed).items():
            if isinstance(source, Gaussian | Flat):
                found |= {} if is_plain or self.is_dear else {k: source}
            elif isinstance(source, Continuous):
                found[k] = source
            elif isinstance(source, Controlled) or not isinstance(source, Finite):
                continue
            elif not (isinstance(source, Chain) and len(source.classes) > 1):
                found |= {k: source} if source.probabilities.min() < _COMMON else {}
        return found

    @property
    def is_dear(self) -> bool:
        """Whether only the fewest trials can be made, on one set of states."""
        return 4 * _MOST * _FEWEST_STEPS * self._cost > _SECONDS

    @property
    def _steps(self) -> int:
        if self.of_start or self.is_dear:
            return 1 if self.of_start else _FEWEST_STEPS
        filters = (x for x in self._graph.needed.values() if isinstance(x, Filter))
        return min(_STEPS + sum(x.memory(0.3) for x in filters), _MOST_STEPS)

    @property
    def has_any(self) -> bool:
        """Whether there is any to try."""
        return bool(self._suspects)

    @property
    def has_tails(self) -> bool:
        """Whether any is continuous."""
        return any(isinstance(x, Continuous) for x in self._suspects.values())

    @functools.cached_property
    def _step(self) -> tuple[Program, _Forcing]:
        """From state, memory, gains, numbers and forced data to the first two, and observables."""
        problem, request, graph = self.problem, self.request, self._graph
        sampler, state = (
            _Forcing(),
            problem.increment_graph.program.nodes()[0][: len(problem.state)],
        )
        gains = [Node("input") for _ in problem.schedules]
        inputs = state[: graph.given] + sampler.samples(graph, state[: graph.given])
        new = graph.program.inline(inputs)
        if self.of_start:
            observed = request.without_data.graph.inline(new)
        else:
            new = problem.stepped(state, gains, new)
            fields = request.fields.inline(inputs) if request.fields else []
            observed = request.graph.inline(state + fields)
        given = [*state, *(x.now for x in sampler.memory), *gains, *sampler.inputs, *sampler.forced]
        return Program.of(given, [*new, *(x.next for x in sampler.memory), *observed]), sampler

    @functools.cached_property
    def _cost(self) -> float:
        """Of one step of one case on one state."""
        programs = self._graph.program, self.request.graph
        each = sum(NUMPY_ENTRY * (work_of(x) / 8 + 8 * x.sizes[0]) for x in programs)
        return each + PYTHON_CALL * sum(len(x.calls) for x in programs)

    @property
    def _trials(self) -> int:
        """The states and cases that it can afford, multiplied."""
        return int(_SECONDS / (self._steps * self._cost))

    @functools.cached_property
    @np.errstate(all="ignore")
    def _cases(self) -> tuple[Integers, Floats, _Values]:
        """For each: the forced column, the number of columns that it stands for, and its value."""
        graph = self._graph
        starts = np.cumsum([0, *(math.prod(shape) for _, shape in graph.drawn)])
        programs = [graph.program, *graph.feeds.values(), *filter(None, [self.request.fields])]
        most = int(np.clip(self._trials // (4 * _MOST), 1, 64))  # columns
        atoms = _FEWEST if self.is_dear else _MOST
        numbers = _spaced(np.array([*self._suspects]), max(most, 8))
        columns, copies, values = [], [], []
        for k in numbers.tolist():
            source, entries = self._suspects[k], np.arange(starts[k], starts[k + 1])
            is_tail = isinstance(source, Continuous)
            own = _tails(source, self.levels) if is_tail else _rare_atoms(source, programs, atoms)
            tried = _spaced(entries, max(most // len(numbers), 1))
            columns.append(tried.repeat(len(own.values)))
            share = len(tried) / len(entries) * len(numbers) / len(self._suspects)
            copies.append(np.full(len(columns[-1]), 1 / share))
            values.append(np.tile(own, len(tried)))
        return np.concatenate(columns), np.concatenate(copies), _Values(*np.hstack(values))

    @np.errstate(all="ignore")
    def effects(self, states: Floats, step: int, longest: float = np.inf) -> Effects:
        """On states as (member, component), under the gains of a step, for at most so many."""
        problem, kept, (program, sampler) = self.problem, self.request.kept, self._step
        columns, _, (values, _, _) = self._cases
        members = int(np.clip(self._trials // len(columns), 2, len(states)))
        spread, states = states.var(axis=0), np.resize(states, (members, problem.size))
        # The last two cases force nothing, and the very last has other random numbers.
        cases, width = len(columns) + 2, sum(x.size for x in sampler.forced)
        remembered = sum(x.now.size for x in sampler.memory)
        carried = np.tile(np.hstack([states, np.zeros((members, remembered))]), (cases, 1, 1))
        gains = np.tile(problem.gains(np.array([step])), (cases, members, 1))
        streams = seed_streams(0, 0, padded(2 * members))
        count = int(min(self._steps, longest + 1))  # an observable sees a state one step later
        numbers = sampler.numbers.draw(streams, range(count)).mT
        first, shifts, largest = np.zeros((3, len(columns), len(kept)))
        for n in range(count):
            forced = np.full((cases, members, width), np.nan)
            forced[np.arange(len(columns)), :, columns] = values[:, None] if n == 0 else np.nan
            drawn = np.tile(numbers[n, :members], (cases, 1, 1))
            drawn[-1] = numbers[n, members : 2 * members]
            rows = np.concatenate([carried, gains, drawn, forced], axis=-1)
            rows = evaluate_rows(program, rows.reshape(cases * members, -1))
            before = carried[..., : problem.size]
            carried, observed = np.split(rows.reshape(cases, members, -1), [carried.shape[-1]], -1)
            found = np.concatenate([carried[..., : problem.size], observed], axis=-1)[..., kept]
            change = found[:-2] - found[-2]
            is_due = (n < longest) | (kept >= problem.size) | self.of_start
            change = np.where(is_due & (abs(change) > 1e-9 * abs(found[-2])), change, 0.0)  # no NaN
            squares = np.mean(change**2, axis=1)
            shifts = np.where(first == 0, change.mean(axis=1), shifts)
            first = np.where(first == 0, squares, first)
            largest = np.maximum(largest, squares)
            if n == 0:
                is_direct = (squares > 0) & (kept >= problem.size)
        size = np.maximum(abs(before).max(axis=-1), abs(carried[-2]).max() + 1e-300)
        is_sound: Any = abs(carried[..., : problem.size]).max(axis=-1) < _EXPLOSIVE * size
        explodes = np.mean(~is_sound[:-2] & is_sound[-2] & is_sound[-1], axis=1)
        noise = np.mean((carried[-1] - carried[-2])[:, : problem.size] ** 2, axis=0) / 2
        memory = np.median((spread / noise)[noise > 0]) if (noise > 0).any() else np.inf
        return Effects(first, shifts, largest, is_direct, explodes, float(memory * count))

    def _shared(self, values: Floats, how: Any) -> Floats:
        """Where only some entries of an array were forced, those of a quantity fare alike."""
        if self._cases[1].max() == 1:
            return values
        owners = self.request.quantities.owners[self.request.kept]
        pieces = np.split(values, np.flatnonzero(np.diff(owners)) + 1)
        return np.concatenate([np.full(len(x), how(x)) for x in pieces])

    @np.errstate(all="ignore")
    def missed(self, effects: Effects, members: float, steps: float, data: int = 1) -> Floats:
        """What a sample may lack of each mean and variance, as (statistic, component).

        The members have taken so many steps, and an observable has read so many data of each.
        """
        _, copies, (_, chance, beyond) = self._cases
        # A datum shows in the mean for twice as long as in the variance. The rest is a margin.
        memory = min(steps, 4 * max(effects.memory, 1 / self.problem.slowest_gain))
        past, now = (
            copies * np.clip(UNMET / count - times * beyond, 0, times * chance)
            for count, times in ((members, memory), (members * data, 1))
        )
        chances = np.where(effects.is_direct | self.of_start, now[:, None], past[:, None])
        # A step far enough out overshoots under any superlinear rule, and is judged by its chance.
        is_plain = (effects.explodes == 0) | (steps < _STEPS)  # early on it has not diverged yet
        is_plain &= memory * chance > NEGLIGIBLE
        squares = np.where(is_plain[:, None], effects.largest, effects.first)
        squares = np.where(chances > 0, squares, 0.0)
        variance = self._shared(np.sum(chances * squares, axis=0), np.mean)
        mean = self._shared(np.sum(chances * np.sqrt(squares), axis=0), np.mean)
        count = np.where(effects.is_direct.any(axis=0), members * data, members)
        return np.array([np.minimum(mean, np.sqrt(variance * UNMET / count)), variance])

    @property
    def rarity(self) -> Floats:
        """For each case, the chance of its value or of one further out."""
        _, _, (_, chance, beyond) = self._cases
        return np.asarray(chance + beyond)

    def chance(self, shares: Array) -> float:
        """That of a datum in one step, with each case counted for its share."""
        _, copies, (_, chance, _) = self._cases
        return float((copies * chance) @ shares)

    @np.errstate(all="ignore")
    def infinite(self, effects: Effects) -> Array:
        """Which means and variances a tail makes infinite, as (statistic, component)."""
        beyond, growth = self._cases[2].beyond, np.zeros(len(self.request.kept))
        for k in np.flatnonzero(beyond == _LEVELS[-1] / 10):
            near, middle, far = np.log10(effects.first[k - 2 : k + 1]) / 2
            # The power of the chance. Two slopes tell a tail from the onset of a rare event.
            slopes = np.where(middle == np.inf, np.inf, np.minimum(middle - near, far - middle) / 2)
            growth = np.fmax(growth, slopes)
        return np.asarray(np.outer([1, 2], self._shared(growth, np.max)) > _INFINITE)


def _spaced(items: Integers, count: int) -> Integers:
    return np.asarray(items[np.unique(np.linspace(0, len(items) - 1, count).round().astype(int))])
