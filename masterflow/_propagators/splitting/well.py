"""Plain simulation from the start, until the members have left or forgotten where they were.

Those that remain are then in the quasi-stationary law of their well. The test is not that of
`Halves`, which passes over a component that never moves. Here such a component must count as
unsettled if it differs between members, since they may then leave at different rates.
"""

from typing import NamedTuple

import numpy as np

from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Array, Floats
from masterflow._propagators.splitting.excursions import CLOCK, INSIDE, Excursions
from masterflow._simulation.block import Block
from masterflow._simulation.tails import WATCHED, evenly_spaced

_SIGMAS = 4.5  # noise passes it about once in 150,000 tests, and there are up to a thousand
# These values were found by trial.
_FIRST_STEPS = 8
_FEWEST = 50  # members that show a well
_PATIENCE = 5.0  # seconds of work, after which it gives up
_LEAST_WAIT = 2**14  # steps before that, if the rule compiles


class Well(NamedTuple):
    """The members that stay in it."""

    block: Block
    forgetting: int  # steps, which are at least two relaxation times
    lifetime: float  # from those that left at the end; inf if none did, and 0 if all have
    is_settled: bool = True  # else only the quantities that have bounds are


def _is_zero_on_average(samples: Floats, rounding: Floats) -> Array:
    stderr = samples.std(axis=-1) / samples.shape[-1] ** 0.5
    return np.asarray(abs(samples.mean(axis=-1)) <= _SIGMAS * stderr + rounding)


def _has_forgotten(values: Floats) -> Array:
    """For each component: its law is the same, and a member's new value tells nothing of its old.

    The values are (before or after, component, member). Their deviations from the mean are tested,
    and the sizes of those.
    """
    centre = values[1].mean(axis=1)
    rounding = 1e-12 * abs(centre) + 1e-150
    deviations = values - centre[:, None]
    statistics = np.stack([deviations, abs(deviations)], axis=1)
    products = np.prod(statistics - statistics.mean(axis=-1, keepdims=True), axis=0)
    is_steady = _is_zero_on_average(statistics[1] - statistics[0], rounding)
    return np.asarray(np.all(is_steady & _is_zero_on_average(products, rounding**2), axis=0))


def settled(excursions: Excursions, members: slice) -> Well:
    """It doubles the time between two looks until they agree."""
    simulator = excursions.simulator
    request = simulator.request
    bounded = [x.component for x in request.leaves]
    watched = [*bounded, *evenly_spaced(request.state_size, WATCHED)]
    steps = _FIRST_STEPS
    block = excursions.run(simulator.start(members), steps)
    work = 0.0
    partly = None  # the first well since which the bounded quantities have been settled
    while block.rows[INSIDE].any():
        before = excursions.branched(block.where(block.rows[INSIDE]))
        block = excursions.run(before, steps)
        stays = block.rows[INSIDE] != 0
        if stays.sum() >= _FEWEST:
            values = [request.measure(x.seen[:, stays])[watched] for x in (before, block)]
            has_forgotten = _has_forgotten(np.array(values))
            exposure = np.sum(block.rows[CLOCK] - before.rows[CLOCK])
            well = Well(block.where(stays), steps, exposure / np.sum(~stays), all(has_forgotten))
            if well.is_settled:
                return well
            partly = (partly or well) if all(has_forgotten[: len(bounded)]) else None
        work += simulator.cost * steps * max(len(stays), _FEWEST)
        steps *= 2
        if stays.any() and work > _PATIENCE and (steps > _LEAST_WAIT or not simulator.is_compiled):
            if partly:
                return partly
            raise ConvergenceError(
                f"After {steps:,} steps, {stays.sum():,} members are still inside, and have not "
                "settled in one well. They drift, lie in several wells, or are too few to show "
                "one. Start in one well, and bound that; or raise `members`."
            )
    return Well(block, steps, 0.0)
