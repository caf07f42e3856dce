"""Advance blocks of members through steps, in machine code or else in NumPy.

Both routes run the same program on the same random numbers. All costs are in seconds, and the
numbers in their formulas are rough counts of operations.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from masterflow._backend.choice import advance_in_numpy, kernel_for
from masterflow._backend.jit import WIDTH
from masterflow._backend.kernel import KernelCall, counts_of, work_of
from masterflow._backend.loop_kernel import LoopKernel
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
from masterflow._numerics.arrays import Floats, Integers, pieces
from masterflow._problem import Problem, Request
from masterflow._simulation.block import Block, Failure
from masterflow._simulation.lagged import TRANSFORMING, held
from masterflow._simulation.programs import Programs, programs_of
from masterflow._simulation.quantiles import SORTING
from masterflow._simulation.readout import readout
from masterflow._simulation.workers import Tick
from masterflow._sources import Continuous, RandomGraph

# These sizes bound the memory of one call of a kernel. Their values were found by trial.
_MOST_CARRIED = 2**21  # numbers in the members of a block
_LAGS_BESIDE = 4  # times as many may wait there for their lagged products
_MOST_RECORDED = 2**18  # numbers in the recorded states
_MOST_SUMS = 2**15  # numbers in the sums of a lane kernel
_MOST_DRAWN = 2**16  # random numbers that are drawn beforehand
_MOST_STEPS = 2**16

_PAUSE = 0.1  # seconds between two calls, so that Ctrl-C is heard
_RESIDENT = 32  # steps, which pay for copying a large state in and out of a kernel
_LONGEST_PAUSE = 1.0  # seconds, to make room for those
_UNCOMPILED_PAUSE = 2**14  # a pause in NumPy, in steps of one member
_FIRST_PAUSE = 16  # steps before members that have stopped are first dropped; found by trial
_FEW_ROWS = 9  # NumPy can tally this many steps in less time than a readout takes to compile
_UNCOMPILED = 100  # times as long as in machine code, as measured side by side
_NO_RECORDS = np.zeros(0, np.int64)


def _python_cost(program: Program) -> float:
    """Of its calls of functions that were not traced."""
    calls = (math.prod(program.shapes[k][:-1]) for k, x in program.body() if x.name == "call")
    return PYTHON_CALL * sum(calls)


def sample_cost(graph: RandomGraph) -> float:
    """Roughly, of one sample of a graph in machine code. Nothing is compiled for this."""
    cost = ADDITION * (work_of(graph.program) + 10) + _python_cost(graph.program)
    for k, source in graph.needed.items():
        calls_scipy = type(source) is Continuous and not source.from_normal
        cost += math.prod(graph.drawn[k][1]) * (DRAW + QUANTILE if calls_scipy else DRAW)
    return cost


class Simulator:
    """One model with one seed, for an ensemble of about so many members.

    With ``tallies``, its kernel sums the moments of many rows as it goes, if it can. Until the
    first step, `problem` may be replaced by one that differs only in its gains.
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
        self.problem = problem
        self.request = request
        self.seed = seed
        self.programs = programs = programs or programs_of(problem, request)
        self._ports = ports = programs.ports
        step = programs.step
        self._calls = step.calls + request.graph.calls
        self.calls_python = bool(self._calls)  # a user's function, member by member

        has_quantiles = bool(programs.numbers.quantiles)
        kernel = None
        if tallies and request.rows > _FEW_ROWS and not request.covariance:
            kernel = kernel_for(step, ports, readout(request), members, has_quantiles)
        self.can_tally = kernel is not None
        self._kernel = kernel = kernel or kernel_for(step, ports, None, members, has_quantiles)
        self.is_compiled = kernel is not None
        self.by_member = not kernel or kernel.by_member
        self._is_fed = has_quantiles or not kernel  # with random numbers that are drawn beforehand

        if kernel:
            spend(0.0 if request.is_trial else kernel.compile_cost)  # a search compiles once
            stepping = kernel.cost
        else:
            stepping = _UNCOMPILED * ADDITION * work_of(step) + _python_cost(step)
        self.cost = stepping + programs.numbers.cost  # of one member's step
        self._placing = NUMPY_ENTRY * (20 + 4 * ports.carried)
        self.start_cost = self._placing + programs.lead * self.cost  # of bringing it to step 0

    @functools.cached_property
    def look_cost(self) -> float:
        """Of recording one member once, with its observables."""
        request = self.request
        observing = ADDITION * work_of(request.graph)
        each = (SORTING if request.quantiles else 0) + (0 if request.lags is None else TRANSFORMING)
        ordering = each * len(request.kept)
        if self.can_tally:
            return (
                ordering + observing + ADDITION * (10 * len(request.kept) + 30 * len(request.axes))
            )
        entries = self._ports.recorded + len(request.kept) + 12 * len(request.axes)
        if request.crossed > 1:
            entries += 3 * request.crossed
        summing = NUMPY_ENTRY * entries + PRODUCT * request.crossed**2
        return ordering + 3 * observing + _python_cost(request.graph) + summing

    def why_slow(self) -> str:
        """What keeps this run from the speed of the kernel, if anything does."""
        if self._calls:
            causes = sorted({x.why_uncompiled for x in self._calls})
            return " ".join([*causes, "It is called member by member."])
        if self.is_compiled:
            return ""
        return (
            f"One step has {len(self.programs.step.instructions):,} operations on arrays, too many "
            "to compile. It runs on NumPy instead. Use whole arrays, and no Python loop."
        )

    def block_size(self, members: int) -> int:
        """About an eighth of the members, or a half of a few, within bounds found by trial.

        It ignores the workers, so that sums are rounded alike on any.
        """
        rounded = 2 ** (max(members, 1).bit_length() - 1)
        if self._kernel and self.by_member:
            size = max(min(rounded // 2, 16), min(rounded // 8, 1024))
        else:
            size = max(min(rounded // 2, 256), min(rounded // 8, 8192), 16)
        lagged = held(self.request) // _LAGS_BESIDE
        most = _MOST_CARRIED // (self._ports.carried + self._ports.draws + lagged)
        return max(min(size, most), 1 if self.by_member else 2 * WIDTH)

    def blocks(self, first: int, stop: int) -> list[slice]:
        """The members with the numbers in this range."""
        cut = pieces(stop - first, self.block_size(stop - first))
        return [slice(first + own.start, first + own.stop) for own in cut]

    def start(self, members: slice) -> Block:
        """These members at step 0."""
        programs = self.programs
        numbers = np.arange(members.start, members.stop)
        spend(len(numbers) * self._placing)  # a warm-up counts its own cost
        streams = seed_streams(self.seed, members.start, padded(len(numbers)))
        own = slice(len(numbers) if self.by_member else None)
        drawn = programs.start_numbers.draw(streams, range(1))
        rows = evaluate_rows(programs.start, drawn[0].T[own])
        size = self.problem.size
        if programs.warm_up:
            programs.warm_up(rows[:, size:], streams)
        if self.request.fields:
            drawn = programs.numbers.draw(streams, range(programs.lead - 1, programs.lead))
            rows = np.hstack([rows, drawn[0].T[own]])
        if programs.opening:
            rows = evaluate_rows(programs.opening, rows)
        carried = rows.T if self.by_member else np.ascontiguousarray(rows.T)
        return Block(numbers, carried, streams, self.by_member, size, self._ports.recorded)

    def steps_at_once(self, block: Block) -> int:
        """The most that one call of `advance` should take."""
        width = block.carried.shape[1]
        steps = int(_PAUSE / self.cost if self._kernel else _UNCOMPILED_PAUSE) // width
        if self._kernel:
            steps = max(steps, min(_RESIDENT, int(_LONGEST_PAUSE / (self.cost * width))))
        if self._is_fed:
            steps = min(steps, _MOST_DRAWN // (padded(width) * self._ports.draws + 1))
        return min(max(steps, 1), _MOST_STEPS)

    @functools.cached_property
    def _steady_gains(self) -> Floats:
        """For a lone member, even constant gains take a while to write out for each call."""
        return self.problem.gains(np.arange(_MOST_STEPS))

    def _next_steps(self, block: Block, count: int, keep: Integers) -> KernelCall:
        """What a kernel needs to take them. The block counts them as taken."""
        width = block.carried.shape[1]
        spend(count * width * self.cost + in_numpy(30, 0) + in_numpy(3, block.carried.size))
        if count <= _MOST_STEPS and self.problem.is_steady:
            gains = self._steady_gains[:count]
        else:
            gains = self.problem.gains(block.step + np.arange(count))
        first = block.step + self.programs.lead
        block.step += count
        randomness = block.streams
        if self._is_fed:
            randomness = self.programs.numbers.draw(randomness, range(first, first + count))
        return KernelCall(block.carried, randomness, gains, first, keep)

    def advance(self, block: Block, steps: int, keep: Integers = _NO_RECORDS) -> Floats:
        """Take steps, and return what is seen after those at the positions ``keep``."""
        next_steps = self._next_steps(block, steps, keep)
        if self._kernel:
            return self._kernel.advance(next_steps)[..., : len(block.members)]
        with counted_apart():  # `cost` has it
            return advance_in_numpy(self.programs.step, self._ports, next_steps)

    def fed_step(self, samples: int) -> Callable[[Floats, Floats, Floats], None]:
        """One step in place, for carried values, gains and random numbers that the caller chooses.

        It is compiled if that is quicker for so many samples in all.
        """
        advance: Callable[[KernelCall], Floats]
        advance = functools.partial(advance_in_numpy, self.programs.step, self._ports)
        kernel = self._kernel
        if kernel and self.by_member and _UNCOMPILED * kernel.cost * samples > kernel.compile_cost:
            advance = LoopKernel(self.programs.step, self._ports, is_fed=True).advance

        def step(rows: Floats, gains: Floats, numbers: Floats) -> None:
            advance(KernelCall(rows, numbers[None], gains[None], 0, _NO_RECORDS))

        return step

    def advance_while(self, block: Block, flag: int, steps: int, tick: Tick) -> None:
        """Take so many steps, but drop each member soon after its row ``flag`` has become 0.

        Only the block's carried values change. Its streams stay, so that a copy can replay.
        """
        places = np.arange(len(block.members))
        running = block
        done = 0
        while done < steps and running.rows[flag].any():
            remaining = np.flatnonzero(running.rows[flag])
            places = places[remaining]
            running = running.select(remaining)
            patience = done // 2 + (_FIRST_PAUSE if self._kernel else 1)
            count = min(steps - done, self.steps_at_once(running), patience)
            self.advance(running, count)
            tick(count * len(places))
            done += count
            block.rows[:, places] = running.rows

    def _stretches(
        self, block: Block, steps: Integers, most_records: int
    ) -> Iterator[tuple[int, Integers]]:
        """Cut the way through later steps: how many to take, and which of those to keep."""
        while len(steps):
            ahead = steps[: max(most_records, 1)] - block.step
            count = min(int(ahead[-1]), self.steps_at_once(block))
            keep = ahead[ahead <= count] - 1
            yield count, keep
            steps = steps[len(keep) :]

    def visit(self, block: Block, steps: Integers, tick: Tick = lambda _: None) -> Iterator[Floats]:
        """Go through increasing steps, and yield what is seen there, as (step, component, member).

        The block notes its first failure, unless it has one already.
        """
        if block.step in steps[:1]:
            yield block.seen[None].copy("K")
            steps = steps[1:]
        members = len(block.members)
        size = max(self.request.quantities.size, block.recorded)
        for count, keep in self._stretches(block, steps, _MOST_RECORDED // (size * members)):
            before = block.copy()
            records = self.advance(block, count, keep)
            if not block.failure and block.has_failed.any():
                block.failure = self._first_failure(before, block)
            tick(count * members)
            if len(keep):
                yield records

    def _first_failure(self, good: Block, bad: Block) -> Failure:
        """Bisect by replaying the streams. Once inf or NaN, a member stays so."""
        while bad.step - good.step > 1:
            middle = good.copy()
            self.advance(middle, (bad.step - good.step) // 2)
            if middle.has_failed.any():
                bad = middle
            else:
                good = middle
        return bad.step, int(bad.members[bad.has_failed.argmax()])

    def tally(
        self, block: Block, steps: Integers, tick: Tick
    ) -> Iterator[tuple[Moments, Integers, Floats | None]]:
        """As `visit`, but yield only moments and histograms, which the kernel sums as it goes.

        For quantiles it yields the kept components too. If a member fails, it stops, with the block
        as it was at the last yield.
        """
        assert self._kernel
        members = len(block.members)
        size = len(self.request.kept)
        slots = self.request.slots
        if self.by_member or self.request.quantiles:
            most_records = _MOST_RECORDED // ((size + 1) * members + slots)
        else:
            most_records = _MOST_SUMS // max(size * SUMS + slots, 1)
        for count, keep in self._stretches(block, steps, most_records):
            trial = block.copy()
            spend(len(keep) * members * self.look_cost + in_numpy(40, 0))
            call = self._next_steps(trial, count, keep)
            values = None
            if self.request.quantiles:
                readouts = self._kernel.read(call)[..., :members]
                values = readouts[:, 1:]
                sums = self.moments(values), counts_of(readouts, slots)
            else:
                sums = self._kernel.tally(call, members, slots)
            if trial.has_failed.any():
                return
            block.carried = trial.carried
            block.streams = trial.streams
            block.step = trial.step
            tick(count * members)
            yield *sums, values

    def moments(self, values: Floats) -> Moments:
        """Of values as (record, row, member), rounded just as `tally` would round them."""
        return moments_by_member(values) if self.by_member else moments_by_tile(values)
