"""Wells inside the box of a first passage, which few members enter but which hold them for long.

A share p that stays for the time T adds p T to the mean, however small p is.
"""

import attrs
import numpy as np

from masterflow._accuracy.pilot import Pilot
from masterflow._model.values import roughly
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.wells import find_wells, is_affine

_MEMBERS = 16
_PATIENCE = 20  # times the long passages of the answer; one member in 5e8 takes more by chance
_SECONDS = 1.0


def _places(pilot: Pilot, simulator: Simulator) -> Floats:
    """In other wells inside the box, as (component, member). They are sought once."""
    problem, request = pilot.problem, pilot.request
    if True not in pilot.wells:
        starts = simulator.start(slice(0, _MEMBERS)).rows[: problem.size]
        free = attrs.evolve(request.of_state, verb="stationary", leaves=(), steps=None, axes=())
        pilot.wells[True] = find_wells(problem, free, starts.T, np.nan, from_start=True)
    if (places := pilot.wells[True].places) is None:
        return np.zeros((problem.size, 0))
    return places[:, request.is_inside(places, 0.0)]


def _trapped(simulator: Simulator, places: Floats, steps: float) -> Floats:
    """Those from which a member has not left in so many steps, or in the time there is."""
    places = places[:, np.linspace(0, places.shape[1] - 1, _MEMBERS).round().astype(int)]
    block = simulator.start(slice(0, _MEMBERS))
    block.rows[: len(places)] = places
    last = min(steps, _SECONDS / (_MEMBERS * simulator.cost))
    while (is_inside := block.rows[-2] > 0).any() and block.step < last:
        simulator.advance(block, min(simulator.steps_at_once(block), block.step // 2 + 32))
    return places[:, is_inside]


@np.errstate(all="ignore")
def with_traps(law: Law, pilot: Pilot) -> Law:
    """For a sampled answer. The survival curve is off by at most p, which it allows for."""
    problem, passage = pilot.problem, law.passage
    if not (passage and 0 < passage.mean < np.inf and problem.is_steady):
        return law
    if pilot.chain or is_affine(problem) or law.has({"several_basins", "diverged"}):
        return law
    simulator = Simulator(problem, pilot.request, 0)
    if not (places := _places(pilot, simulator)).size:
        return law
    longest = passage.mean + passage.variance / passage.mean  # times, weighted by themselves
    if not (places := _trapped(simulator, places, _PATIENCE * longest)).size:
        return law
    message = (
        f"Inside the box the state can also rest in another basin, near {roughly(places[:, 0])}. "
        "A member that falls in may stay so long that it carries the mean time, whose uncertainty "
        "is therefore inf. Put a bound in front of that basin, or use `survival`."
    )
    law = law.at_least(passage=np.inf, passage_variance=np.inf)
    return law.noting(Diagnostic("several_basins", message))
