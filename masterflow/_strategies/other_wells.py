"""A look for wells that a simulation never visits, and that a series knows nothing of."""

from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._expression.affine import exceeds
from masterflow._model.values import roughly
from masterflow._problem import Diagnostic, Law, Problem, Request
from masterflow._propagators.monte_carlo.simulator import Simulator

_WORK = 4e9  # in the units of `Simulator.cost`
_HOME, _SCATTERED, _LOOKS = 32, 96, 8  # members; and samples of each in a window
_FAR = 8.0  # standard deviations


@np.errstate(all="ignore")
def check_other_wells(problem: Problem, request: Request, law: Law) -> Iterator[Diagnostic]:
    """Members are put far from the stationary law. Those that do not come back have found one."""
    program, size = problem.increment_graph.program, problem.size
    inputs = program.nodes()[0]
    is_affine = not exceeds(1, program.inline(inputs), inputs[: len(problem.state)])
    if is_affine or not problem.increment_graph.needed:  # one well, or no noise to leave it by
        return
    bare = attrs.evolve(request, axes=(), covariance=False, columns=None)
    simulator, rng = Simulator(problem, bare, 0), np.random.default_rng(0)
    length = law.details.get("burn_in", 10 * np.nan_to_num(law.relaxation) + 100)
    if not 3 * length * simulator.cost * (_HOME + _SCATTERED) < _WORK:
        return
    block, length = simulator.start(slice(0, _HOME + _SCATTERED)), int(length)

    def window() -> np.ndarray:
        steps = block.step + length - np.arange(_LOOKS)[::-1] * (length // (2 * _LOOKS) | 1)
        return np.concatenate([*simulator.visit(block, steps, lambda _: None)])[:, :size]

    home = window()
    centre, spread = home.mean(axis=(0, 2))[:, None], home.std(axis=(0, 2))[:, None]
    reach = np.geomspace(0.3, 4, _SCATTERED) * (abs(centre) + _FAR * spread)
    far = centre + reach * rng.normal(size=reach.shape)
    block.rows[:size, _HOME:] = np.clip(far, problem.low[:, None], problem.high[:, None])
    early, late = (window().mean(axis=0)[:, _HOME:] for _ in range(2))
    unit = spread + 1e-6 * abs(centre).max() + 1e-300
    before, after = (np.max(abs(x - centre) / unit, axis=0) for x in (early, late))
    if (stays := (after > _FAR) & (abs(after - before) < 0.1 * after)).any():
        place = roughly(late[:, stays.argmax()])
        yield Diagnostic(
            "several_basins",
            f"The state can also rest near {place}. This is the law of the well that the start "
            "leads to, and holds only until noise carries it across; first_passage says when.",
        )
