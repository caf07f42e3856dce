"""A look for wells that a simulation never visits, and that a series knows nothing of.

Members are put far from the stationary law. Those that do not come back have found another well.
"""

from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._expression.affine import exceeds
from masterflow._model.values import roughly
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Diagnostic, Law, Problem, Request
from masterflow._simulation.simulator import Simulator, sample_cost

_SECONDS = 0.4
_HOME, _SCATTERED, _LOOKS = 32, 96, 8  # members; and samples of each in a window
_FAR = 8.0  # standard deviations
_ALIKE = 5.0  # standard deviations of the time averages at home


class _Found(NamedTuple):
    """Where members stayed, as (component, member); and which show other values of what is kept."""

    places: Floats
    differs: Array


def is_affine(problem: Problem) -> bool:
    """Such a rule has one well at most."""
    program = problem.increment_graph.program
    inputs = program.nodes()[0]
    return not exceeds(1, program.inline(inputs), inputs[: len(problem.state)])


def steps_to_settle(relaxation: float) -> int:
    """From a start that is far from the stationary law."""
    return int(10 * np.nan_to_num(relaxation, posinf=2**58) + 100)


def check_other_wells(problem: Problem, request: Request, law: Law) -> Iterator[Diagnostic]:
    """For a law of one well. Another matters only if it would change what is reported."""
    found = _scatter(problem, request, law.relaxation, 0.0)
    if found and found.differs.any():
        yield Diagnostic(
            "several_basins",
            f"The state can also rest near {roughly(found.places[:, found.differs.argmax()])}. "
            "This is the law of the well that the start leads to, and holds only until noise "
            "carries it across; first_passage says when.",
        )


def has_one_well(problem: Problem, request: Request, relaxation: float, reach: Floats) -> bool:
    """Whether that is known, at least within this distance of the origin in each component."""
    if is_affine(problem):
        return True
    found = _scatter(problem, request, relaxation, reach[:, None])
    return found is not None and not found.places.size


@np.errstate(all="ignore")
def _scatter(
    problem: Problem, request: Request, relaxation: float, reach: Floats | float
) -> _Found | None:
    """None if it would take too long, or no noise is left to carry a member anywhere."""
    length, size = steps_to_settle(relaxation), problem.size
    cost = 3 * length * (_HOME + _SCATTERED) * sample_cost(problem.increment_graph)
    if not (problem.increment_graph.needed and cost < _SECONDS):
        return None
    simulator = Simulator(problem, attrs.evolve(request, axes=(), covariance=False), 0)
    block = simulator.start(slice(0, _HOME + _SCATTERED))

    def window() -> Floats:
        steps = block.step + length - np.arange(_LOOKS)[::-1] * (length // (2 * _LOOKS) | 1)
        return np.concatenate([*simulator.visit(block, steps, lambda _: None)])

    home = window()[:, :size]
    if not np.ptp(home, axis=0).any():
        return None
    centre, spread = home.mean(axis=(0, 2))[:, None], home.std(axis=(0, 2))[:, None]
    near = abs(centre) + _FAR * spread
    distances = np.geomspace(
        0.3 * near + 1e-300, 4 * np.fmax(near, reach) + 1e-300, _SCATTERED, axis=1
    )
    far = centre + distances[..., 0] * np.random.default_rng(0).normal(size=(size, _SCATTERED))
    block.rows[:size, _HOME:] = np.clip(far, problem.low[:, None], problem.high[:, None])
    try:
        early, late = window(), window()
        differs = _differs(request, late) | bool(request.axes)
    except Exception:  # an untraced function need not be defined where no run ever comes
        if not simulator.calls_python:
            raise
        return None
    places = [x[:, :size, _HOME:].mean(axis=0) for x in (early, late)]
    unit = spread + 1e-6 * abs(centre).max() + 1e-300
    before, after = (np.max(abs(x - centre) / unit, axis=0) for x in places)
    stays = (after > _FAR) & (abs(after - before) < 0.1 * after)
    return _Found(places[1][:, stays], differs[stays])


def _differs(request: Request, states: Floats) -> Array:
    """For each scattered member, whether a kept quantity is unlike that of the members at home."""
    means = request.narrowed(request.measure(states)).mean(axis=0)
    home, others = means[:, :_HOME], means[:, _HOME:]
    margin = _ALIKE * home.std(axis=1) + np.ptp(home, axis=1) + 1e-6 * abs(home).max(axis=1)
    return np.asarray((abs(others - home.mean(axis=1)[:, None]) > margin[:, None]).any(axis=0))
