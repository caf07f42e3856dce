"""A look for wells that a simulation never visits, and that a series knows nothing of."""

from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._expression.affine import exceeds
from masterflow._model.values import roughly
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Problem, Request
from masterflow._simulation.simulator import Simulator, sample_cost

_SECONDS = 0.4
_HOME, _SCATTERED, _LOOKS = 32, 96, 8  # members; and samples of each in a window
_FAR = 8.0  # standard deviations
_ALIKE = 5.0  # standard errors


def is_affine(problem: Problem) -> bool:
    """Such a rule has one well at most."""
    program = problem.increment_graph.program
    inputs = program.nodes()[0]
    return not exceeds(1, program.inline(inputs), inputs[: len(problem.state)])


@np.errstate(all="ignore")
def check_other_wells(problem: Problem, request: Request, law: Law) -> Iterator[Diagnostic]:
    """Members are put far from the stationary law. Those that do not come back have found one."""
    if is_affine(problem) or not problem.increment_graph.needed:  # or no noise to leave it by
        return
    length, size = 10 * np.nan_to_num(law.relaxation) + 100, problem.size
    if not 3 * length * sample_cost(problem.increment_graph) * (_HOME + _SCATTERED) < _SECONDS:
        return
    simulator = Simulator(problem, attrs.evolve(request, axes=(), covariance=False), 0)
    block, length = simulator.start(slice(0, _HOME + _SCATTERED)), int(length)

    def window() -> Floats:
        steps = block.step + length - np.arange(_LOOKS)[::-1] * (length // (2 * _LOOKS) | 1)
        return np.concatenate([*simulator.visit(block, steps, lambda _: None)])

    home = window()[:, :size]
    centre, spread = home.mean(axis=(0, 2))[:, None], home.std(axis=(0, 2))[:, None]
    reach = np.geomspace(0.3, 4, _SCATTERED) * (abs(centre) + _FAR * spread)
    far = centre + reach * np.random.default_rng(0).normal(size=reach.shape)
    block.rows[:size, _HOME:] = np.clip(far, problem.low[:, None], problem.high[:, None])
    try:
        early, late = window(), window()
    except Exception:  # an untraced function need not be defined where no run ever comes
        if not simulator.calls_python:
            raise
        return
    places = [x[:, :size, _HOME:].mean(axis=0) for x in (early, late)]
    unit = spread + 1e-6 * abs(centre).max() + 1e-300
    before, after = (np.max(abs(x - centre) / unit, axis=0) for x in places)
    stays = (after > _FAR) & (abs(after - before) < 0.1 * after)
    if stays.any() and (request.axes or (stays := stays & _differs(request, late)).any()):
        yield Diagnostic(
            "several_basins",
            f"The state can also rest near {roughly(places[1][:, stays.argmax()])}. This is the "
            "law of the well that the start leads to, and holds only until noise carries it "
            "across; first_passage says when.",
        )


def _differs(request: Request, states: Floats) -> Floats:
    """Whether a scattered member shows other values of what is kept than those at home do."""
    means = request.narrowed(request.measure(states)).mean(axis=0)
    home, others = means[:, :_HOME], means[:, _HOME:]
    margin = _ALIKE * home.std(axis=1) + np.ptp(home, axis=1) + 1e-6 * abs(home).max(axis=1)
    return np.asarray((abs(others - home.mean(axis=1)[:, None]) > margin[:, None]).any(axis=0))
