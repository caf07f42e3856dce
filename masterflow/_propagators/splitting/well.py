"""Plain simulation from the start, until the members have left or forgotten where they were."""

import attrs
import numpy as np

from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Array, Floats
from masterflow._propagators.splitting.excursions import CLOCK, INSIDE, Excursions
from masterflow._simulation.simulator import Block
from masterflow._simulation.workers import Tick

_PATIENCE = 10.0  # seconds
_FIRST, _LEAST_WAIT = 8, 2**14  # steps
_FEWEST, _WATCHED = 50, 256  # members that show a well; components


@attrs.frozen(eq=False)
class Well:
    """The members that stay in it."""

    block: Block | None  # None if all have left
    forgetting: int  # steps, which are at least two relaxation times
    lifetime: float  # from those that left at the end; inf if none did
    is_settled: bool = True  # else only the quantities that have bounds are


def free(excursions: Excursions, block: Block, steps: int, tick: Tick) -> Block:
    """A copy, so many steps later."""
    excursions.run(later := excursions.aimed(block, np.inf, -np.inf, np.inf), steps, tick)
    return later


def _has_forgotten(before: Floats, after: Floats) -> Array:
    """For each row: the law is the same, and a member's new place is independent of its old one."""
    count, centre = before.shape[1], after.mean(axis=1, keepdims=True)
    rounding = 1e-12 * abs(centre[:, 0]) + 1e-150
    answer = np.ones(len(before), bool)
    for old, new in (before - centre, after - centre), (abs(before - centre), abs(after - centre)):
        shift = abs(np.mean(new - old, axis=1))
        answer &= shift <= 4.5 * np.std(new - old, axis=1) / count**0.5 + rounding
        product = (old - old.mean(axis=1)[:, None]) * (new - new.mean(axis=1)[:, None])
        noise = 4.5 * product.std(axis=1) / count**0.5
        answer &= abs(product.mean(axis=1)) <= noise + rounding**2
    return answer


def settled(excursions: Excursions, members: slice, rng: np.random.Generator, tick: Tick) -> Well:
    """It doubles the time until two looks agree."""
    simulator = excursions.simulator
    request, size = simulator.request, simulator.problem.size
    bounded = [x.component for x in request.leaves]
    watched = [*bounded, *np.unique(np.linspace(0, size - 1, _WATCHED).astype(int))]
    block = free(excursions, simulator.start(members), steps := _FIRST, tick)
    work, partly = 0.0, None
    while (inside := np.flatnonzero(block.rows[INSIDE])).size:
        before = excursions.branched(block, inside, rng)
        block = free(excursions, before, steps, tick)
        stays = block.rows[INSIDE] != 0
        exposure = (block.rows[CLOCK] - before.rows[CLOCK]).sum()
        if stays.sum() >= _FEWEST:
            pair = (request.measure(excursions.seen(x)[:, stays])[watched] for x in (before, block))
            has_forgotten = _has_forgotten(*pair)
            lifetime = np.inf if stays.all() else exposure / np.sum(~stays)
            well = Well(block.select(np.flatnonzero(stays)), steps, lifetime, all(has_forgotten))
            if well.is_settled:
                return well
            partly = (partly or well) if has_forgotten[: len(bounded)].all() else None
        work, steps = work + simulator.cost * steps * max(len(inside), _FEWEST), 2 * steps
        if stays.any() and work > _PATIENCE / 2 and steps > _LEAST_WAIT * simulator.is_compiled:
            if partly:
                return partly
            raise ConvergenceError(
                f"After {steps:,} steps, {stays.sum():,} members are still inside, and have not "
                "settled in one well. They drift, lie in several wells, or are too few to show "
                "one. Start in one well, and bound that; or raise `members`."
            )
    return Well(None, steps, 0.0)
