"""Advance blocks of members through steps, on the compiled kernel or on the plain route.

Both routes run the same program on the same random numbers.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from masterflow._backend.choice import advance_in_numpy, kernel_for
from masterflow._backend.jit import WIDTH
from masterflow._backend.kernel import Leg, work_of
from masterflow._backend.moments import Moments, moments_by_member
from masterflow._backend.streams import padded, seed_streams
from masterflow._backend.tiles import SUMS, moments_by_tile
from masterflow._cost import (
    ADDITION,
    DRAW,
    NUMPY_ENTRY,
    PRODUCT,
    PYTHON_CALL,
    QUANTILE,
    counted_apart,
    in_numpy,
    spend,
)
from masterflow._expression.graph import Program
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._numerics.arrays import Array, Floats, Integers, pieces
from masterflow._problem import Problem, Request
from masterflow._simulation.programs import Programs, programs_of
from masterflow._simulation.readout import readout
from masterflow._sources.sources import Continuous, RandomGraph

_RECORD_BUFFER, _SUM_BUFFER, _DRAW_BUFFER = 2**18, 2**15, 2**16  # numbers in one call
_BLOCK = 2**21  # numbers that the members of a block carry
_FEW_ROWS = 9  # NumPy can tally this many steps in less time than a readout takes to compile
_UNCOMPILED = 100  # times as long as in machine code, as measured side by side
_NONE = np.zeros(0, np.int64)


def _python_cost(program: Program) -> float:
    """Of its calls of functions that were not traced."""
    calls = (math.prod(program.shapes[k][:-1]) for k, x in program.body() if x.name == "call")
    return PYTHON_CALL * sum(calls)


def _is_fed(source: object) -> bool:
    """Whether it is sampled by a quantile function of SciPy."""
    return type(source) is Continuous and not source.from_normal


def sample_cost(graph: RandomGraph) -> float:
    """Roughly, of one sample of a graph in machine code."""
    draws = sum(math.prod(graph.drawn[k][1]) for k in graph.needed)
    fed = sum(math.prod(graph.drawn[k][1]) for k, x in graph.needed.items() if _is_fed(x))
    drawing = DRAW * draws + QUANTILE * fed
    return ADDITION * (work_of(graph.program) + 10) + drawing + _python_cost(graph.program)


@attrs.define(eq=False)
class Block:
    """Some members at one step. Further members pad the streams to whole vectors.

    They pad the carried values too, unless those lie ``by_member``, as `Kernel` has it.
    """

    members: Integers
    carried: Floats  # (row, member)
    streams: Array
    by_member: bool
    step: int = 0
    failure: tuple[int, int] | None = None  # the first step and member to be inf or NaN

    @property
    def rows(self) -> Floats:
        """The carried values, without the padding."""
        return self.carried[:, : len(self.members)]

    def copy(self) -> "Block":
        """The same members, to be advanced apart."""
        return attrs.evolve(self, carried=self.carried.copy("K"), streams=self.streams.copy())

    def select(self, positions: Integers) -> "Block":
        """A copy with some of the members."""
        lanes = np.resize(positions, padded(len(positions)))
        carried = self.carried.T[positions].T if self.by_member else self.carried.take(lanes, 1)
        streams = self.streams.take(lanes, axis=1)
        return attrs.evolve(self, members=self.members[positions], carried=carried, streams=streams)


class Simulator:
    """One model with one seed, for an ensemble of about so many members.

    With ``tallies``, its kernel sums the moments of many rows as it goes, if it can.
    """

    def __init__(
        self,
        problem: Problem,
        request: Request,
        seed: int,
        members: int = 1000,
        programs: Programs | None = None,
        *,
        tallies: bool = False,
    ) -> None:
        self.problem, self.request, self.seed = problem, request, seed
        self._programs = programs = programs or programs_of(problem, request)
        self._program, self._ports, self._numbers = programs.step, programs.ports, programs.numbers
        # Random numbers have been drawn for so many steps before step 0.
        self.lead = (programs.warm_up.steps if programs.warm_up else 0) + bool(request.fields)
        self._is_fed = bool(self._numbers.quantiles)
        self._kernel, self.can_tally, self._steady_gains = None, False, np.empty(0)
        if tallies and request.rows > _FEW_ROWS and not request.covariance:
            self._kernel = kernel_for(
                self._program, self._ports, readout(request), members, self._is_fed
            )
        self.can_tally = self._kernel is not None
        self._kernel = self._kernel or kernel_for(
            self._program, self._ports, None, members, self._is_fed
        )
        self.is_compiled = self._kernel is not None
        self.by_member = self._kernel.by_member if self._kernel else True
        spend(self._kernel.compile_cost if self._kernel else 0.0)

    @property
    def calls_python(self) -> bool:
        """Whether a user's function is called member by member."""
        return bool(self._program.calls or self.request.graph.calls)

    @functools.cached_property
    def cost(self) -> float:
        """Of one member's step."""
        if self._kernel:
            return self._kernel.cost + self._numbers.cost
        work = _UNCOMPILED * ADDITION * work_of(self._program)
        return work + self._numbers.cost + _python_cost(self._program)

    @functools.cached_property
    def start_cost(self) -> float:
        """Of bringing one member to step 0."""
        return NUMPY_ENTRY * (20 + 4 * self._ports.carried) + self.lead * self.cost

    @functools.cached_property
    def look_cost(self) -> float:
        """Of recording one member once, with its observables."""
        request, graph = self.request, self.request.graph
        if self.can_tally:
            return ADDITION * (work_of(graph) + 10 * len(request.kept) + 30 * len(request.axes))
        entries = self._ports.recorded + len(request.kept) + 12 * len(request.axes)
        entries += 3 * request.crossed * (request.crossed > 1)
        observing = 3 * ADDITION * work_of(graph) + _python_cost(graph)
        return NUMPY_ENTRY * entries + PRODUCT * request.crossed**2 + observing

    def why_slow(self) -> str:
        """What keeps this run from the speed of the kernel, if anything does."""
        causes = {x.why_uncompiled for x in self._program.calls + self.request.graph.calls}
        if causes:
            return " ".join([*sorted(causes), "It is called member by member."])
        return (not self.is_compiled) * (
            f"One step has {len(self._program.instructions):,} operations on arrays, too many to "
            "compile. It runs on NumPy instead. Use whole arrays, and no Python loop."
        )

    def blocks(self, members: int, first: int = 0) -> list[slice]:
        """So many members, from the first on."""
        cut = pieces(members, self.block_size(members))
        return [slice(first + own.start, first + own.stop) for own in cut]

    def block_size(self, members: int) -> int:
        """The cut ignores the workers, so that sums are rounded alike on any."""
        rounded = 2 ** (max(members, 1).bit_length() - 1)
        if self._kernel and self.by_member:
            size = max(min(rounded // 2, 16), min(rounded // 8, 1024))
        else:
            size = max(min(rounded // 2, 256), min(rounded // 8, 8192), 16)
        most = _BLOCK // (self._ports.carried + self._ports.draws)
        return max(min(size, most), 1 if self.by_member else 2 * WIDTH)

    def start(self, members: slice) -> Block:
        """These members at step 0."""
        count = members.stop - members.start
        streams, programs = seed_streams(self.seed, members.start, padded(count)), self._programs
        spend(count * (self.start_cost - self.lead * self.cost))  # a warm-up counts its own
        own = slice(count if self.by_member else None)
        rows = evaluate_rows(
            programs.start, programs.start_numbers.draw(streams, range(1))[0].T[own]
        )
        if programs.warm_up:
            programs.warm_up(rows[:, self.problem.size :], streams)
        if self.request.fields:
            numbers = self._numbers.draw(streams, range(self.lead - 1, self.lead))
            rows = np.hstack([rows, numbers[0].T[own]])
        if programs.opening:
            rows = evaluate_rows(programs.opening, rows)
        carried = rows.T if self.by_member else np.ascontiguousarray(rows.T)
        return Block(np.arange(members.start, members.stop), carried, streams, self.by_member)

    def steps_at_once(self, block: Block) -> int:
        """A number of steps that take about a tenth of a second, so that Ctrl-C is heard."""
        width = block.carried.shape[1]
        steps = min(int(0.1 / (width * self.cost)), 2**16) if self.is_compiled else 2**14 // width
        if self._is_fed or not self.is_compiled:
            steps = min(steps, _DRAW_BUFFER // (padded(width) * self._ports.draws + 1))
        return max(steps, 1)

    def _take(self, block: Block, steps: int, keep: Integers) -> Leg:
        """The next steps."""
        numbers, randomness = range(block.step, block.step + steps), block.streams
        block.step += steps
        width = block.carried.shape[1]
        spend(steps * width * self.cost + in_numpy(30, 0) + in_numpy(3, block.carried.size))
        drawn = range(numbers.start + self.lead, numbers.stop + self.lead)
        if self._is_fed or not self._kernel:
            randomness = self._numbers.draw(block.streams, drawn)
        return Leg(block.carried, randomness, self._gains(numbers), drawn.start, keep)

    def _gains(self, steps: range) -> Floats:
        """For a lone member, even constant gains take a while to write out."""
        if not self.problem.is_steady:
            return self.problem.gains(np.arange(steps.start, steps.stop))
        if len(gains := self._steady_gains) < len(steps):
            gains = self._steady_gains = self.problem.gains(np.arange(len(steps)))
        return gains[: len(steps)]

    def _legs(
        self, block: Block, steps: Integers, most_records: int
    ) -> Iterator[tuple[int, Integers]]:
        """Cut the way through later steps: how many to take, and which of those to keep."""
        done = 0
        while done < len(steps):
            wanted = steps[done : done + max(most_records, 1)]
            count = int(min(wanted[-1] - block.step, self.steps_at_once(block)))
            keep = wanted[wanted <= block.step + count] - block.step - 1
            yield count, keep
            done += len(keep)

    def tally(
        self, block: Block, steps: Integers, tick: Callable[[int], None]
    ) -> Iterator[tuple[Moments, Integers]]:
        """As `visit`, but yield only moments and histograms, which the kernel sums as it goes.

        If a member fails, it stops, with the block as it was at the last yield.
        """
        assert self._kernel
        members, slots = len(block.members), self.request.slots
        if self.by_member:
            most_records = _RECORD_BUFFER // ((len(self.request.kept) + 1) * members + slots)
        else:
            most_records = _SUM_BUFFER // max(len(self.request.kept) * SUMS + slots, 1)
        for count, keep in self._legs(block, steps, most_records):
            trial = block.copy()
            spend(len(keep) * members * self.look_cost + in_numpy(40, 0))
            sums = self._kernel.tally(self._take(trial, count, keep), members, slots)
            if self._failed(trial).any():
                return
            block.carried, block.streams, block.step = trial.carried, trial.streams, trial.step
            tick(count * members)
            yield sums

    def moments(self, values: Floats) -> Moments:
        """Of values as (record, row, member), rounded just as `tally` would round them."""
        return moments_by_member(values) if self.by_member else moments_by_tile(values)

    def advance(self, block: Block, steps: int, keep: Integers = _NONE) -> Floats:
        """Take steps, and return the state after those at the positions ``keep``."""
        count, leg = len(block.members), self._take(block, steps, keep)
        if self._kernel:
            return self._kernel.advance(leg)[..., :count]
        with counted_apart():  # `cost` has it
            return advance_in_numpy(self._program, self._ports, leg)

    def with_problem(self, problem: Problem) -> "Simulator":
        """The same programs, under the gains of another problem."""
        other = copy.copy(self)
        other.problem, other._steady_gains = problem, np.empty(0)
        return other

    def far_numbers(self, rng: np.random.Generator, members: int) -> Callable[[float], Floats]:
        """The random numbers of a step, as a function of a factor that stretches them."""
        return self._numbers.stretchable(rng, members)

    def step_with(self, rows: Floats, gains: Floats, numbers: Floats) -> Floats:
        """The carried values after a step with these numbers, all as (row, member)."""
        gains = np.tile(gains[:, None], rows.shape[1])
        return evaluate_rows(self._program, np.vstack([rows, gains, numbers]).T).T

    def seen(self, block: Block) -> Floats:
        """The state, and any fields that observables read, as `Request.measure` takes them."""
        return block.rows[: self._ports.recorded]

    def visit(self, block: Block, steps: Integers, tick: Callable[[int], None]) -> Iterator[Floats]:
        """Go through increasing steps. Yields the states there, some steps at a time.

        States are (step, component, member). ``tick`` hears of the member-steps that are done.
        """
        if now := int(block.step in steps[:1]):
            yield self.seen(block)[None].copy("K")
        size = max(self.request.quantities.size, self._ports.recorded)
        most_records = _RECORD_BUFFER // (size * len(block.members))
        for count, keep in self._legs(block, steps[now:], most_records):
            before = block.copy()
            records = self.advance(block, count, keep)
            if block.failure is None and self._failed(block).any():
                block.failure = self._first_failure(before, block)
            tick(count * len(block.members))
            if len(keep):
                yield records

    def _failed(self, block: Block) -> Array:
        return np.asarray(~np.isfinite(block.rows[: self.problem.size]).all(axis=0))

    def _first_failure(self, good: Block, bad: Block) -> tuple[int, int]:
        """Bisect by replaying the streams. Once inf or NaN, a member stays so."""
        while bad.step - good.step > 1:
            middle = good.copy()
            self.advance(middle, (bad.step - good.step) // 2)
            good, bad = (good, middle) if self._failed(middle).any() else (middle, bad)
        return bad.step, int(bad.members[self._failed(bad).argmax()])
