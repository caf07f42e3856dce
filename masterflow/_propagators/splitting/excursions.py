"""Members that run on the compiled kernels until their score passes a level, or falls back."""

from collections.abc import Callable

import attrs
import numpy as np

from masterflow._backend.streams import seed_streams
from masterflow._expression.graph import Node, Program, apply, as_node
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._problem import Problem, Request
from masterflow._simulation.programs import Programs, programs_of
from masterflow._simulation.simulator import Block, Simulator
from masterflow._simulation.workers import Tick

Score = Callable[[list[Node]], Node]  # from the inputs of `Request.graph`
# The last carried rows. A member is armed from a visit to the bottom until it passes the level. It
# stops after so many passes, or at the floor.
INSIDE, CLOCK, RUNNING, SCORE, PEAK, ARMED, PASSES, LEVEL, BOTTOM, FLOOR = range(-10, 0)


def _with_stops(programs: Programs, score: Score, seen: int) -> Programs:
    """A member that has stopped keeps all that it carries, the memory of its data too."""
    inputs, opened = programs.step.nodes()[0], programs.opening
    count, rows = len(programs.step.outputs), [Node("input") for _ in range(-RUNNING)]
    running, _, peak, armed, passes, level, bottom, floor = map(Traced, rows)
    running, armed = running != 0, armed != 0
    moved = programs.step.inline(inputs)
    now, is_inside = Traced(score(moved[:seen])), Traced(moved[-2]) != 0
    has_passed = armed & ((now > level) | ~is_inside)
    moved += [
        Traced(x).node
        for x in (
            is_inside & (passes - has_passed > 0) & ~(now <= floor),
            now,
            np.where(is_inside, np.maximum(peak, now), np.inf),
            (armed & ~has_passed) | (now <= bottom),
            passes - has_passed,
        )
    ]
    held = zip(moved, inputs[:count] + rows, strict=False)
    outputs = [apply("where", running.node, *x) for x in held] + rows[LEVEL:]
    assert opened
    given = opened.nodes()[0]
    first = opened.inline(given)
    first += [first[-2], score(first[:seen]), *(as_node(0.0) for _ in rows[2:])]
    return attrs.evolve(
        programs,
        opening=Program.of(given, first),
        step=Program.of(inputs[:count] + rows + inputs[count:], outputs),
        ports=attrs.evolve(programs.ports, carried=programs.ports.carried + len(rows)),
    )


class Excursions:
    """Those of one score."""

    def __init__(
        self, problem: Problem, request: Request, score: Score, seed: int, members: int
    ) -> None:
        programs = _with_stops(programs_of(problem, request), score, request.graph.inputs)
        self.simulator = Simulator(problem, request, seed, members, programs)
        inputs = request.graph.nodes()[0]
        self.score = Program.of(inputs, [score(inputs)])

    def branched(self, block: Block, parents: Integers, rng: np.random.Generator) -> Block:
        """Copies, each with a fresh random stream."""
        new = block.select(parents)
        new.streams = seed_streams(int(rng.integers(2**63)), 0, new.streams.shape[1])
        new.step = -self.simulator.lead  # a stream begins with a whole pair of normal numbers
        return new

    def run(self, block: Block, steps: int, tick: Tick) -> None:
        """For at most so many steps. The block's own streams stay, so that a copy can replay."""
        places, done = np.flatnonzero(block.rows[RUNNING]), 0
        active = block.select(places) if len(places) else block
        while len(places) and done < steps:
            count = min(steps - done, self.simulator.steps_at_once(active), 16 + done // 2)
            self.simulator.advance(active, count)
            tick(count * len(places))
            done += count
            block.rows[:, places] = active.rows
            if not (going := np.flatnonzero(active.rows[RUNNING])).size:
                return
            active, places = active.select(going), places[going]

    def aimed(self, block: Block, level: float, bottom: float, passes: Array | float) -> Block:
        """A copy that counts its passes of a level, and goes on from the bottom."""
        new = block.copy()
        new.rows[RUNNING], new.rows[PASSES] = new.rows[INSIDE], passes
        new.rows[LEVEL:] = [[level], [bottom], [-np.inf]]
        return new

    def climbed(self, block: Block, level: float, patience: int, tick: Tick) -> Block:
        """A copy that has passed a level, left, or fallen back; or that is still running."""
        new = block.copy()
        rows = new.rows
        rows[RUNNING] = rows[INSIDE] * (rows[SCORE] <= level)
        rows[PEAK] = np.where(rows[INSIDE], rows[SCORE], np.inf)
        rows[ARMED], rows[PASSES], rows[LEVEL], rows[FLOOR] = 1, 1, level, rows[BOTTOM]
        self.run(new, patience, tick)
        return new

    def seen(self, block: Block) -> Floats:
        """As `Request.measure` takes it."""
        return self.simulator.seen(block)
