"""Advance blocks of members through steps, on the compiled kernel or on the plain route.

Both routes run the same program on the same random numbers.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from masterflow._backend.jit import WIDTH
from masterflow._backend.kernel import Kernel, Leg, Ports
from masterflow._backend.moments import Moments
from masterflow._backend.streams import draw, seed_streams
from masterflow._backend.tiles import SUMS
from masterflow._expression.batch import evaluate
from masterflow._expression.graph import Node, Program, apply, new_inputs
from masterflow._expression.tracing import MAX_OPERATIONS
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._problem import Problem, Request
from masterflow._propagators.monte_carlo.readout import readout
from masterflow._propagators.monte_carlo.sampling import Sampler

_MOST_COMPILED = 3 * MAX_OPERATIONS  # instructions, with the sampling and the update
_RECORD_BUFFER, _SUM_BUFFER, _DRAW_BUFFER = 2**18, 2**15, 2**16  # numbers in one call
_FEW_ROWS = 9  # NumPy can tally this many steps in less time than a readout takes to compile
# Costs in compiled additions, as measured side by side.
_DRAW, _DEAR, _UNCOMPILED, _QUANTILE, PYTHON_CALL = 20, 20, 100, 5_000, 100_000
_DEAR_OPERATIONS = ("divide", "sqrt", "exp", "log", "tanh", "sin", "cos", "power", "lookup")
_NONE = np.zeros(0, np.int64)


@attrs.define(eq=False)
class Block:
    """Some members at one step. Their arrays are padded to whole vectors with further members."""

    members: Integers
    carried: Floats  # (row, member)
    streams: Array
    step: int = 0
    failure: tuple[int, int] | None = None  # the first step and member to be inf or NaN

    @property
    def rows(self) -> Floats:
        """The carried values, without the padding."""
        return self.carried[:, : len(self.members)]

    def copy(self) -> "Block":
        """The same members, to be advanced apart."""
        return attrs.evolve(self, carried=self.carried.copy(), streams=self.streams.copy())

    def select(self, positions: Integers) -> "Block":
        """A copy with some of the members."""
        padded = np.resize(positions, _padded(len(positions)))
        carried, streams = self.carried.take(padded, axis=1), self.streams.take(padded, axis=1)
        return Block(self.members[positions], carried, streams, self.step, self.failure)


def _padded(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


def _draws(sampler: Sampler, streams: Array, steps: range) -> Floats:
    """The random inputs of a program, as (step, row, member)."""
    numbers = draw(streams, len(sampler.normals), len(sampler.uniforms), steps)
    for row, quantile in sampler.quantiles.items():
        numbers[:, len(sampler.normals) + row] = quantile(numbers[:, len(sampler.normals) + row])
    return numbers


def _is_inside(request: Request, new: list[Node], old: list[Node]) -> Node:
    """Whether a step from ``old`` ends, finite, inside the open box of a first passage."""
    values = new + request.observables.inline(new)
    watched = dict.fromkeys([*new, *(values[x.component] for x in request.leaves)])
    is_finite = apply("equal", sum(x - x for x in watched), 0.0)
    return apply("logical_and", is_finite, request.stays_inside(new, old))


class Simulator:
    """One model with one seed.

    The carried rows are the state, then the memory of dependent data. For a first passage two more
    follow: whether the member is still inside, and its steps so far. Leaving freezes its state.
    """

    def __init__(self, problem: Problem, request: Request, seed: int) -> None:
        self.problem, self.request, self.seed = problem, request, seed
        self._sampler, self._start_sampler = Sampler(), Sampler()
        self._program, self._ports = self._step_program()
        self._start = self._start_program()
        self._is_fed = bool(self._sampler.quantiles)
        is_worth_it = request.rows > _FEW_ROWS and not request.covariance
        reader = readout(request) if is_worth_it and not self.calls_python else None
        reader = reader if reader and len(reader.instructions) <= _MOST_COMPILED else None
        kernel = Kernel(self._program, self._ports, reader, is_fed=self._is_fed)
        self.is_compiled = not self._program.calls and kernel.operations <= _MOST_COMPILED
        self._kernel, self._operations = kernel if self.is_compiled else None, kernel.operations
        self.can_tally = self.is_compiled and reader is not None

    @property
    def calls_python(self) -> bool:
        """Whether a user's function is called member by member."""
        return bool(self._program.calls or self.request.observables.calls)

    @property
    def cost(self) -> float:
        """Of one member's step, in compiled additions, of which ten take about a nanosecond."""
        names = Counter(x.name for _, x in self._program.body())
        operations = self._operations + _DEAR * sum(names[x] for x in _DEAR_OPERATIONS)
        draws = _DRAW * self._ports.draws + _QUANTILE * len(self._sampler.quantiles)
        calls = PYTHON_CALL * len(self._program.calls)
        return operations * (1 if self.is_compiled else _UNCOMPILED) + draws + calls + 1

    def why_slow(self) -> str:
        """What keeps this run from the speed of the kernel, if anything does."""
        causes = {x.why_uncompiled for x in self._program.calls + self.request.observables.calls}
        if causes:
            return " ".join([*sorted(causes), "It is called member by member."])
        return (not self.is_compiled) * (
            f"One step has {len(self._program.instructions):,} operations, past the "
            f"{_MOST_COMPILED:,} that are compiled. It runs on NumPy instead."
        )

    def _step_program(self) -> tuple[Program, Ports]:
        problem, sampler = self.problem, self._sampler
        old = new_inputs(problem.size)
        gains = [Node("input") for _ in problem.schedules]
        q = problem.increment.program.inline([*old, *map(sampler, problem.increment.sources)])
        new = problem.stepped(old, [gains[part] for part in problem.layout.owners], q)
        carried, outputs = old + sampler.memory, new + sampler.next_memory
        if self.request.leaves:
            inside, time = Node("input"), Node("input")
            outputs[: len(old)] = [apply("where", inside, *x) for x in zip(new, old, strict=True)]
            stays = apply("logical_and", inside, _is_inside(self.request, new, old))
            outputs += [stays, time + inside]
            carried += [inside, time]
        draws = len(sampler.normals), len(sampler.uniforms)
        ports = Ports(len(carried), len(gains), *draws, len(old))
        return Program.of(carried + gains + sampler.normals + sampler.uniforms, outputs), ports

    def _start_program(self) -> Program:
        sampler, start = self._start_sampler, self.problem.start
        state = start.program.inline([*map(sampler, start.sources)])
        outputs = [*state, *map(sampler, self._sampler.first_memory)]
        if self.request.leaves:
            outputs += [_is_inside(self.request, state, state), Node("constant", payload=0.0)]
        return Program.of(sampler.normals + sampler.uniforms, outputs)

    def start(self, members: slice) -> Block:
        """These members at step 0."""
        width = _padded(members.stop - members.start)
        streams = seed_streams(self.seed, members.start, width)
        carried = evaluate(self._start, _draws(self._start_sampler, streams, range(1))[0], (width,))
        return Block(np.arange(members.start, members.stop), carried, streams)

    def steps_at_once(self, block: Block) -> int:
        """A number of steps that take some hundredths of a second, so that Ctrl-C is heard."""
        width = block.carried.shape[1]
        steps = min(int(2**28 / (width * self.cost)), 2**16) if self.is_compiled else 2**14 // width
        if self._is_fed or not self.is_compiled:
            steps = min(steps, _DRAW_BUFFER // (width * self._ports.draws + 1))
        return max(steps, 1)

    def _take(self, block: Block, steps: int, keep: Integers) -> Leg:
        """The next steps."""
        numbers, randomness = range(block.step, block.step + steps), block.streams
        block.step += steps
        if self._is_fed or not self._kernel:
            randomness = _draws(self._sampler, block.streams, numbers)
        gains = self.problem.gains(np.arange(numbers.start, numbers.stop))
        return Leg(block.carried, randomness, gains, numbers.start, keep)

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
        most_records = _SUM_BUFFER // (self.request.quantities.size * SUMS + slots)
        for count, keep in self._legs(block, steps, most_records):
            trial = block.copy()
            sums = self._kernel.tally(self._take(trial, count, keep), members, slots)
            if self._failed(trial).any():
                return
            block.carried, block.streams, block.step = trial.carried, trial.streams, trial.step
            tick(count * members)
            yield sums

    def advance(self, block: Block, steps: int, keep: Integers = _NONE) -> Floats:
        """Take steps, and return the state after those at the positions ``keep``."""
        count, leg = len(block.members), self._take(block, steps, keep)
        if self._kernel:
            return self._kernel.advance(leg)[..., :count]
        records = np.empty((len(keep), self.problem.size, count))
        slots = {n: slot for slot, n in enumerate(keep)}
        for n, draws in enumerate(leg.randomness[..., :count]):
            block.rows[:] = evaluate(self._program, [*block.rows, *leg.gains[n], *draws], (count,))
            if n in slots:
                records[slots[n]] = block.rows[: self.problem.size]
        return records

    def visit(self, block: Block, steps: Integers, tick: Callable[[int], None]) -> Iterator[Floats]:
        """Go through increasing steps. Yields the states there, some steps at a time.

        States are (step, component, member). ``tick`` hears of the member-steps that are done.
        """
        if now := int(block.step in steps[:1]):
            yield block.rows[None, : self.problem.size].copy()
        most_records = _RECORD_BUFFER // (self.request.quantities.size * len(block.members))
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
