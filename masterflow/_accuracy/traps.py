"""Wells inside the box of a first passage, which few members enter but which hold them for long.

A share p that stays for the time T adds p T to the mean, however small p is.
"""

import attrs
import numpy as np

from masterflow._accuracy.pilot import Pilot
from masterflow._model.values import roughly
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Diagnostic, Law
from masterflow._simulation.block import Block
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.wells import find_wells

_PATIENCE = 20  # times the long passages of the answer; one member in 5e8 takes more by chance
# The others were found by trial.
_MEMBERS = 16  # that are put into the wells
_SECONDS = 1.0  # for which they are followed at most
_FIRST_LOOK = 32  # steps after which they are first looked at


def _is_inside(simulator: Simulator, block: Block) -> Array:
    """For each member. One that has left is held where it was then."""
    states = block.seen
    step = simulator.problem.typical_step.max()
    return simulator.request.is_inside(states, step) & np.isfinite(states).all(axis=0)


def _traps(pilot: Pilot, steps: float) -> Floats:
    """Places in other wells from which a member does not leave in so many steps, one a column."""
    problem = pilot.problem
    request = pilot.request
    simulator = Simulator(problem, request, 0)
    block = simulator.start(slice(0, _MEMBERS))
    starts = block.rows[: problem.size].T
    free = attrs.evolve(request.of_state, verb="stationary", leaves=(), steps=None, axes=())
    wells = pilot.once("traps", lambda: find_wells(problem, free, starts, np.nan, from_start=True))
    places = np.zeros((problem.size, 0)) if wells.places is None else wells.survey().places
    places = places[:, request.is_inside(places, 0.0)]
    if not places.size:
        return places
    places = places[:, np.linspace(0, places.shape[1] - 1, _MEMBERS).round().astype(int)]
    is_inside = _is_inside(simulator, block)  # one that starts outside never moves
    block.rows[: problem.size] = places
    last = min(steps, _SECONDS / (_MEMBERS * simulator.cost))
    while is_inside.any() and block.step < last:
        simulator.advance(block, min(simulator.steps_at_once(block), block.step // 2 + _FIRST_LOOK))
        is_inside &= _is_inside(simulator, block)
    return places[:, is_inside]


def with_traps(law: Law, pilot: Pilot) -> Law:
    """For a sampled answer. The survival curve is off by at most p, which it allows for."""
    passage = law.passage
    if not (passage and 0 < passage.mean < np.inf and pilot.problem.is_steady):
        return law
    if not pilot.is_searchable or law.has({"several_basins", "diverged"}):
        return law
    long_passage = passage.mean + passage.variance / passage.mean  # E T**2 / E T
    places = _traps(pilot, _PATIENCE * long_passage)
    if not places.size:
        return law
    message = (
        f"Inside the box the state can also rest in another basin, near {roughly(places[:, 0])}. "
        "A member that falls in may stay so long that it carries the mean time, whose uncertainty "
        "is therefore inf. Put a bound in front of that basin, or use `survival`."
    )
    law = law.at_least(passage=np.inf, passage_variance=np.inf)
    return law.noting(Diagnostic("several_basins", message))
