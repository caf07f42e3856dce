"""Data that an ensemble is too small to meet: far tails, and outlying rows.

Each is forced on a few states, and the quantities are compared with those after ordinary data. A
datum with the chance p that moves a quantity by d adds p d to its mean, and p d**2 to its variance,
for each step that the state remembers. If d**k grows as fast as p falls, the moment k is infinite.

A *case* is one value of one scalar of the data.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._backend.kernel import work_of
from masterflow._backend.streams import padded, seed_streams
from masterflow._cost import NUMPY_ENTRY, PYTHON_CALL, counted_apart
from masterflow._expression.graph import Node, Program, apply, new_inputs
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.structure import degree, non_polynomial_inputs
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem, Request
from masterflow._simulation.tails import by_quantity, evenly_spaced
from masterflow._simulation.unmet import UNMET
from masterflow._simulation.wells import is_affine
from masterflow._sources import (
    Chain,
    Continuous,
    Controlled,
    Filter,
    Finite,
    Flat,
    Gaussian,
)
from masterflow._sources.outliers import oddness
from masterflow._sources.sampler import Sampler
from masterflow._sources.stream import WarmUp

NEGLIGIBLE = 1e-6  # a share of the members; fewer that diverge leave the others' moments alone
_LEVELS = np.logspace(-2, -14, 7)  # chances in a tail; further out SciPy's quantiles often fail
_COMMON = 0.1  # an atom with this chance is as good as never missed
_INFINITE = 0.95  # if a power grows as chance**-1 it has no mean; the margin is for rounding
_ROUNDING = 1e-9  # a smaller relative change is none
_FEWEST_STEPS = 3  # in which a datum reaches every part, by way of a velocity and an average

# These values were found by trial.
_SECONDS = 0.01  # for one set of states
_FEWEST_ATOMS = 8  # that are tried, of one source
_MOST_ATOMS = 32
_FEWEST_SOURCES = 8  # that are tried
_MOST_SCALARS = 64
_PASTS = 16  # of any signals
_STEPS = 8  # in which a blow-up comes to pass
_MOST_STEPS = 64  # with the delay of a filter
_EXPLOSIVE = 1e3  # growth in one step, of a state that is already far out


class _Cases(NamedTuple):
    """Each array runs over the cases."""

    scalar: Floats  # its position among those of all sources
    copies: Floats  # the number of scalars that it stands for, since not all may be tried
    value: Floats
    chance: Floats  # of the values that it stands for
    beyond: Floats  # the chance of those further out


class Effects(NamedTuple):
    """How far each forced datum moves each kept component, as (case, component)."""

    first: Floats  # the mean square, at the first step that shows any
    shifts: Floats  # the mean, at that step
    largest: Floats  # the mean square, at any step
    is_direct: Array  # whether an observable reads the datum itself
    explodes: Floats  # (case,): the share of the states that it makes diverge
    memory: float  # the steps of noise that the states hold


class _Forcing(Sampler):
    """Each source has one more input, which replaces its sample wherever it is not NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.forced: list[Node] = []

    def __call__(self, source: Any, shape: Any, *feed: Node) -> Node:
        forced = Node("input", shape=shape)
        self.forced.append(forced)
        return apply(
            "where", apply("isnan", forced), super().__call__(source, shape, *feed), forced
        )


class RareData:
    """Those of the steps; or, with ``of_start``, those of a random start.

    The tails of continuous data are tried at the chances ``levels``, which fall by equal factors.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, problem: Problem, request: Request, of_start: bool = False, levels: Floats = _LEVELS
    ) -> None:
        self.problem = problem
        self.request = request = request.without_data if of_start else request
        self.of_start = of_start
        self._levels = levels
        self._graph = graph = problem.start_graph if of_start else problem.increment_graph
        seen = attrs.evolve(graph, program=request.fields or graph.program)
        self._programs = [graph.program, *graph.feeds.values(), seen.program]

        cost = sum(  # of one step of one case on one state
            NUMPY_ENTRY * (work_of(x) / 8 + 8 * x.sizes[0]) + PYTHON_CALL * len(x.calls)
            for x in (graph.program, request.graph)
        )
        # Then only the fewest trials can be made, on one set of states.
        self.is_expensive = 4 * _MOST_ATOMS * _FEWEST_STEPS * cost > _SECONDS
        if of_start:
            self._steps = 1
        elif self.is_expensive:
            self._steps = _FEWEST_STEPS
        else:
            delay = sum(x.memory(0.3) for x in graph.needed.values() if isinstance(x, Filter))
            self._steps = min(_STEPS + delay, _MOST_STEPS)
        self._affordable = int(_SECONDS / (self._steps * cost))  # states times cases

        sources = graph.needed | seen.needed
        self._suspects = [k for k, source in sources.items() if self._is_suspect(source)]
        self.has_any = bool(self._suspects)
        self.has_tails = any(isinstance(sources[k], Continuous) for k in self._suspects)

    @functools.cached_property
    def _is_linear(self) -> bool:
        """Whether all are polynomials in the data, and Q is linear in them or in the state."""
        graph = self._graph
        data = range(graph.given, graph.program.inputs)
        if any(non_polynomial_inputs(x).intersection(data) for x in self._programs):
            return False
        if self.request.fields and non_polynomial_inputs(self.request.graph):
            return False
        return degree(graph.program, data) <= 1 or is_affine(self.problem)

    def _is_suspect(self, source: object) -> bool:
        match source:
            case Gaussian() | Flat():
                # They hold no surprise for a linear rule. Nor does one among thousands.
                return not (self.is_expensive or self._is_linear)
            case Controlled():
                return False
            case Chain() if len(source.classes) > 1:
                return False
            case Finite():
                return bool(source.probabilities.min() < _COMMON)
        return isinstance(source, Continuous)

    def _rare_values(self, source: Any) -> list[Array]:
        """The last three arrays of `_Cases`."""
        if isinstance(source, Continuous):
            levels = self._levels
            values = np.append(source.quantile(levels), source.upper_quantile(levels))
            ratio = levels[0] / levels[1]
            beyond = np.tile(levels, 2) / ratio**0.5
            return [np.where(np.isfinite(values), values, np.nan), (ratio - 1) * beyond, beyond]
        chances = source.probabilities
        rare = np.flatnonzero((chances < _COMMON) & (chances > 0))
        most = _FEWEST_ATOMS if self.is_expensive else _MOST_ATOMS
        if len(rare) <= most:
            return [rare, chances[rare], np.zeros(len(rare))]
        # The most outlying atoms, and ever fewer of the others.
        rare = rare[np.argsort(-oddness(self._programs, chances)[rare], kind="stable")]
        ranks = np.unique(np.geomspace(1, len(rare) + 1, most).round().astype(int)) - 1
        beyond = np.append(0, np.cumsum(chances[rare]))[ranks]
        return [rare[ranks[:-1]], np.diff(beyond), beyond[:-1]]

    @functools.cached_property
    @np.errstate(all="ignore")
    def _cases(self) -> _Cases:
        drawn = self._graph.drawn
        sizes = [math.prod(shape) for _, shape in drawn]
        suspects = self._suspects
        most = np.clip(self._affordable // (4 * _MOST_ATOMS), 1, _MOST_SCALARS)
        tried = np.take(suspects, evenly_spaced(len(suspects), max(most, _FEWEST_SOURCES)))
        cases = []
        for k in tried:
            scalars = sum(sizes[:k]) + evenly_spaced(sizes[k], max(most // len(tried), 1))
            copies = sizes[k] * len(suspects) / (len(scalars) * len(tried))
            values = np.transpose(self._rare_values(drawn[k][0]))
            cases += [[scalar, copies, *x] for scalar in scalars for x in values]
        return _Cases(*np.transpose(cases))

    @functools.cached_property
    def _step(self) -> tuple[Program, _Forcing]:
        """From state, memory, gains, numbers and forced data to observables, state and memory."""
        problem = self.problem
        request = self.request
        graph = self._graph
        sampler = _Forcing()
        state = request.graph.new_inputs()[: len(problem.state)]
        gains = new_inputs(len(problem.schedules))
        given = state[: graph.given]
        given += sampler.samples(graph, given)
        new = seen = graph.program.inline(given)
        if not self.of_start:
            new = problem.stepped(state, gains, new)
            seen = state + (request.fields.inline(given) if request.fields else [])
        inputs = state + [x.now for x in sampler.memory] + gains + sampler.inputs + sampler.forced
        outputs = request.graph.inline(seen) + new + [x.next for x in sampler.memory]
        return Program.of(inputs, outputs), sampler

    @functools.cached_property
    def _memory(self) -> Floats:
        """Of the data, as (member, scalar). An empty delay line would make any datum look large."""
        sampler = Sampler()
        sampler.samples(self._graph, self._graph.program.new_inputs()[: self._graph.given])
        memory = np.zeros((_PASTS, sum(x.now.size for x in sampler.memory)))
        if sampler.lead:
            with counted_apart():  # a second call finds it done, and must count the same
                WarmUp(sampler)(memory, seed_streams(1, 0, padded(_PASTS)))
        return memory

    @np.errstate(all="ignore")
    def effects(self, states: Floats, step: int, longest: float = np.inf) -> Effects:
        """On states as (member, component), under the gains of a step, for at most so many."""
        program, sampler = self._step
        cases = self._cases
        size = self.problem.size
        kept = self.request.kept
        count = len(cases.value)
        members = min(max(self._affordable // count, 2), len(states))
        steps = int(min(self._steps, longest + 1))  # an observable sees a state one step later

        # Arrays are (run, member, scalar). After the cases come two runs that force nothing. The
        # first has the same random numbers as the cases, and the second has others.
        shape = count + 2, members
        streams = np.arange(members) + members * (np.arange(count + 2) > count)[:, None]
        numbers = sampler.numbers.draw(seed_streams(0, 0, padded(2 * members)), range(steps)).mT
        gains = np.tile(self.problem.gains(np.array([step])), (*shape, 1))
        carried = np.zeros((*shape, size + sum(x.now.size for x in sampler.memory)))
        carried[..., :size] = states[:members]
        carried[..., size:] = self._memory[np.arange(members) % _PASTS]
        forced = np.full((*shape, sum(x.size for x in sampler.forced)), np.nan)
        forced[range(count), :, cases.scalar.astype(int)] = cases.value[:, None]

        is_observed = kept >= size
        observed = self.request.graph.sizes[1]
        columns = np.where(is_observed, kept - size, kept + observed)  # among the outputs
        first, shifts, largest = np.zeros((3, count, len(kept)))
        for n in range(steps):
            before = carried[..., :size]
            inputs = np.dstack([carried, gains, numbers[n, streams], forced])
            outputs = evaluate_rows(program, inputs.reshape(-1, inputs.shape[-1]))
            outputs = outputs.reshape(*shape, -1)
            forced[:] = np.nan
            carried = outputs[..., observed:]
            usual = outputs[count].take(columns, -1)
            change = outputs[:count].take(columns, -1) - usual
            is_due = is_observed | (n < longest or self.of_start)
            change = np.where(is_due & (abs(change) > _ROUNDING * abs(usual)), change, 0.0)
            squares = np.mean(change**2, axis=1)
            shifts = np.where(first == 0, change.mean(axis=1), shifts)
            first = np.where(first == 0, squares, first)
            largest = np.maximum(largest, squares)
            if n == 0:
                is_direct = is_observed & (squares > 0)

        after = carried[..., :size]
        scale = np.maximum(abs(before).max(axis=-1), abs(carried[count]).max() + 1e-300)
        is_sound: Any = abs(after).max(axis=-1) < _EXPLOSIVE * scale
        explodes = np.mean(~is_sound[:count] & is_sound[count:].all(axis=0), axis=1)
        noise = np.mean((after[-1] - after[count]) ** 2, axis=0) / (2 * steps)  # of one step
        memories = (states.var(axis=0) / noise)[noise > 0]
        memory = np.median(memories) if memories.size else np.inf
        return Effects(first, shifts, largest, is_direct, explodes, memory)

    def _pooled(self, values: Floats, how: Callable[[Floats], Any]) -> Floats:
        """Where only some scalars were forced, the components of a quantity fare alike."""
        if self._cases.copies.max() == 1 or not values.size:
            return values
        return np.concatenate([np.full(len(x), how(values[x])) for x in by_quantity(self.request)])

    @np.errstate(all="ignore")
    def missed(self, effects: Effects, members: float, steps: float, data: int = 1) -> Floats:
        """What a sample may lack of each mean and variance, as (statistic, component).

        The members have taken so many steps, and an observable has read so many data of each.
        """
        cases = self._cases
        # A datum shows in the mean for twice as long as in the variance. The rest is a margin.
        memory = min(steps, 4 * max(effects.memory, 1 / self.problem.slowest_gain))
        is_single = effects.is_direct | self.of_start  # one datum counts, and no earlier one
        times = np.where(is_single, 1, memory)
        samples = np.where(is_single, members * data, members)
        _, copies, _, chance, beyond = np.array(cases)[..., None]
        # The data that may have gone unmet are the furthest out, up to the chance 3 / n.
        chances = copies * np.clip(UNMET / samples - times * beyond, 0, times * chance)
        # A step far enough out overshoots under any superlinear rule, and is judged by its chance.
        is_followed = (effects.explodes[:, None] == 0) | (steps < _STEPS)  # or is yet to diverge
        is_followed &= memory * chance > NEGLIGIBLE
        squares = np.where(is_followed, effects.largest, effects.first)
        squares = np.where(chances > 0, squares, 0.0)
        variance = self._pooled(np.sum(chances * squares, axis=0), np.mean)
        mean = self._pooled(np.sum(chances * np.sqrt(squares), axis=0), np.mean)
        samples = np.where(effects.is_direct.any(axis=0), members * data, members)
        return np.array([np.minimum(mean, np.sqrt(variance * UNMET / samples)), variance])

    @property
    def rarity(self) -> Floats:
        """For each case, the chance of its value or of one further out."""
        return np.asarray(self._cases.chance + self._cases.beyond)

    def chance(self, shares: Array) -> float:
        """That of a datum in one step, with each case counted for its share."""
        return float((self._cases.copies * self._cases.chance) @ shares)

    @np.errstate(all="ignore")
    def infinite(self, effects: Effects) -> Array:
        """Which means and variances a tail makes infinite, as (statistic, component)."""
        power = np.zeros(len(self.request.kept))  # d grows as chance**-power
        for end in np.flatnonzero(self._cases.beyond == _LEVELS[-1] / 10):
            near, middle, far = np.log10(effects.first[end - 2 : end + 1]) / 2
            # Levels are two decades apart. Two slopes tell a tail from the onset of a rare event.
            slopes = np.minimum(middle - near, far - middle) / 2
            power = np.fmax(power, np.where(middle == np.inf, np.inf, slopes))
        return np.asarray(np.outer([1, 2], self._pooled(power, np.max)) > _INFINITE)
