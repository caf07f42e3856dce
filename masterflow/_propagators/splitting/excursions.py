"""Members that run on the kernels until their score passes a level, or falls back."""

import functools

import attrs
import numpy as np

from masterflow._backend.streams import seed_streams
from masterflow._expression.graph import apply, as_node, new_inputs
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Array, Integers
from masterflow._propagators.splitting.scores import Score
from masterflow._simulation.block import Block
from masterflow._simulation.programs import Carried, programs_of
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.workers import Tick

# The last carried rows:
#   INSIDE, CLOCK         those of any first passage
#   RUNNING               0 once the member has stopped, which freezes all that it carries
#   SCORE, PEAK           its score, and the highest so far; that is inf once it has left
#   ARMED                 1 from a visit to the BOTTOM until it passes the LEVEL
#   PASSES                it stops after so many more of those, or when it falls to the FLOOR
INSIDE, CLOCK, RUNNING, SCORE, PEAK, ARMED, PASSES, LEVEL, BOTTOM, FLOOR = range(-10, 0)


def _with_stops(score: Score, carried: Carried) -> Carried:
    """With the rows from `RUNNING` on."""
    rows = new_inputs(-RUNNING)
    running, _, peak, armed, passes, level, bottom, floor = map(Traced, rows)
    now = score.of(carried.new)
    is_inside = Traced(carried.new[-2]) != 0
    is_armed = armed != 0
    has_passed = is_armed & ((now > level) | ~is_inside)
    passes = passes - has_passed
    new = [
        *carried.new,
        is_inside & (passes > 0) & ~(now <= floor),
        now,
        np.where(is_inside, np.maximum(peak, now), np.inf),
        (is_armed & ~has_passed) | (now <= bottom),
        passes,
    ]
    old = carried.old + rows
    is_running = (running != 0).node
    held = [apply("where", is_running, Traced(x).node, y) for x, y in zip(new, old, strict=False)]
    first = [as_node(0.0)] * len(rows)
    first[SCORE] = score.of(carried.first).node
    return Carried(carried.first + first, old, held + rows[LEVEL:])


def scored(plain: Simulator, score: Score, members: int) -> Simulator:
    """The same first passage, for members that stop by a score."""
    programs = programs_of(plain.problem, plain.request, functools.partial(_with_stops, score))
    return Simulator(plain.problem, plain.request, plain.seed, members, programs)


@attrs.frozen(eq=False)
class Excursions:
    """Those of a `scored` simulator. Each method leaves its block as it is, and returns a copy."""

    simulator: Simulator
    rng: np.random.Generator
    tick: Tick

    def branched(self, block: Block, parents: Integers | None = None) -> Block:
        """Copies of these members, or of all, each with a fresh random stream."""
        if parents is None:
            parents = np.arange(len(block.members))
        # The block may come from the simulator of another score, which has the other kernel.
        new = attrs.evolve(block, by_member=self.simulator.by_member).select(parents)
        new.streams = seed_streams(int(self.rng.integers(2**63)), 0, new.streams.shape[1])
        new.step = -self.simulator.programs.lead  # a stream begins with a whole pair of normals
        return new

    def run(
        self,
        block: Block,
        steps: int,
        level: float = np.inf,
        bottom: float = -np.inf,
        passes: Array | float = np.inf,
        floor: float = -np.inf,
    ) -> Block:
        """For so many steps, unless a member leaves, makes its passes, or falls to the floor."""
        new = block.copy()
        new.rows[RUNNING] = new.rows[INSIDE] * (passes > 0)
        new.rows[PASSES] = passes
        new.rows[LEVEL:] = [[level], [bottom], [floor]]
        self.simulator.advance_while(new, RUNNING, steps, self.tick)
        return new
