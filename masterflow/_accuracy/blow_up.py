"""A look for blow-ups that are too rare for a sample to meet.

Where Q grows faster than the state, a step from far out overshoots, and the next one more. One
outlying datum can take a member there. Ordinary noise does so exponentially seldom, so a slightly
higher gain makes that much more common.
"""

import attrs
import numpy as np

from masterflow._accuracy.pilot import Pilot
from masterflow._expression.affine import degrees
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Diagnostic, Law, Problem, Request
from masterflow._simulation.rare_data import NEGLIGIBLE, RareData
from masterflow._simulation.simulator import Simulator, sample_cost
from masterflow._simulation.wells import is_affine, with_raised_gain

_SECONDS = 0.05
_RAISED = 1.2  # times the gain; on a cubic rule, blow-ups then come some hundred times as often
_FEWEST, _MOST = 16, 2_048  # members
_CONFIRMING, _SCALARS = 32, 2**19  # times as many for a second look; and the most numbers in them
_WATCHED = 3  # times the burn-in
_SHORTEST = 100  # steps, to which a look at a long run may be cut
_EVIDENT = 3  # blow-ups; fewer put the rate at the true gain below about 1e-8 a step
_EXPLODED = 1e30  # a state of this size overflows within a few steps
_ON_THE_WAY = 3.0  # steps before that, in which it already carries the moments
_LONG = 1_000  # steps, for which a stationary law should hold at least


def _may_overshoot(problem: Problem) -> bool:
    """Whether Q holds a product of the state with itself, a power or an exponential."""
    program = problem.increment_graph.program
    inputs = program.nodes()[0]
    found = degrees(program.inline(inputs), inputs[: len(problem.state)])
    return any(
        1 < degree < np.inf or (degree and node.name in ("power", "exp", "expm1"))
        for node, degree in found.items()
    )


def _exploded(
    problem: Problem, request: Request, steps: Integers, factor: float, members: int
) -> Integers:
    """The members that have, by each step, at so many times the gain."""
    request = attrs.evolve(request, axes=(), covariance=False)
    simulator = Simulator(with_raised_gain(problem, factor), request, 0)
    block = attrs.evolve(simulator.start(slice(0, members)), failure=(0, 0))
    visits = simulator.visit(block, steps, lambda _: None)
    sizes = np.concatenate([abs(x[:, : problem.size]).max(axis=1) for x in visits])
    return np.asarray(np.sum(~(sizes < _EXPLODED), axis=1))


def _at_a_raised_gain(problem: Problem, request: Request, relaxation: float) -> float:
    """The first step by which noise makes some members overshoot for good; inf if it does not."""
    graph = problem.increment_graph
    if not graph.needed or graph.program.calls or not problem.is_steady:
        return np.inf
    work = _SECONDS / sample_cost(graph)  # in steps of one member
    burn_in = 10 * np.nan_to_num(relaxation, posinf=2**58) + _SHORTEST
    wanted = (1 + _WATCHED) * burn_in if request.steps is None else max(request.last_step, 1)
    if (last := int(min(wanted, work / _FEWEST))) < min(wanted, _SHORTEST):
        return np.inf
    looks = [last // (1 + _WATCHED), last] if request.steps is None else np.geomspace(1, last, 24)
    steps, affordable = np.union1d(0, np.array(looks, int)), int(work / last)
    members = min(affordable, _MOST)
    lost = _exploded(problem, request, steps, _RAISED, members)
    if (lost[1] if request.steps is None else np.diff(lost).max()) > members / 2:
        # Most leave at once. The start may overshoot, and that has a sharp threshold.
        lost = _exploded(problem, request, steps, 1.0, members)
    elif request.steps is None:
        lost = np.maximum(lost - lost[1], 0)  # those lost on the way there say nothing of the noise
    elif lost[-1] >= _EVIDENT:
        # The logarithm of the share is continued to the true gain, from half way there.
        more = min(2 * affordable, _CONFIRMING * _MOST, max(_SCALARS // problem.size, members))
        halfway = (_exploded(problem, request, steps, _RAISED**0.5, more)[-1] + 0.5) / more
        if halfway**2 / (lost[-1] / members) < NEGLIGIBLE:
            return np.inf
    return max(steps[(lost > 0).argmax()] - _ON_THE_WAY, 2.0) if lost[-1] >= _EVIDENT else np.inf


def _by_one_datum(problem: Problem, request: Request, states: Floats) -> float:
    """The step by which outlying data make a share diverge that is not negligible.

    The raised gain stands for the states that are nearer to a blow-up than these few.
    """
    rare = RareData(with_raised_gain(problem, _RAISED), request.of_state)
    if not (rare.has_any and np.isfinite(states).all()):
        return np.inf
    rate = rare.chance(rare.effects(states, 0).explodes)
    step = NEGLIGIBLE / rate if rate else np.inf
    return np.inf if request.steps is None and step > _LONG else max(step, 2)


def _typical_states(whole: Law, pilot: Pilot) -> Floats:
    """Those of members, if any have been run. A theory that fails may have none that are true."""
    if whole.states is None and pilot.witnesses:
        whole = pilot.law_of(pilot.witnesses[0])
    row, size = max(np.sum(whole.diverged == 0) - 1, 0), pilot.problem.size
    if whole.states is not None:
        return np.asarray(whole.states[row])
    spread = np.sqrt(abs(whole.variance[row, :size]))
    return np.asarray(whole.mean[row, :size] + np.outer([-1, 0, 1], spread))


@np.errstate(all="ignore")
def with_blow_ups(law: Law, whole: Law, pilot: Pilot) -> Law:
    """Once members diverge there are no moments, however few they are."""
    problem, request = pilot.problem, pilot.request
    is_chosen = request.is_local or whole.ignores_start or request.leaves
    if is_chosen or pilot.chain or is_affine(problem) or not _may_overshoot(problem):
        return law
    if pilot.blow_up is None:
        states = _typical_states(whole, pilot)
        pilot.blow_up = min(
            _by_one_datum(problem, request, np.clip(states, problem.low, problem.high)),
            _at_a_raised_gain(problem, request, law.relaxation),
        )
    if request.steps is None:
        message = (
            "Now and then noise takes a member so far out that its steps overshoot, and it "
            "diverges. So there is no stationary law, and the uncertainty is inf. The figures are "
            "those before any blow-up, which local=True asks for; first_passage says how long "
            "they hold."
        )
        is_new = np.isfinite(pilot.blow_up) and not law.has({"metastable", "diverged"})
        return law.noting(*[Diagnostic("metastable", message)] * bool(is_new))
    # A sample's own trials of rare data follow the first steps of an overshoot.
    first = max(pilot.blow_up, 1 + _ON_THE_WAY) if law.mean_stderr is not None else pilot.blow_up
    if request.last_step < first:
        return law
    unbounded = np.where(request.steps >= first, np.inf, np.nan)[:, None]
    message = (
        f"From about step {first:,.0f} on, noise may take a rare member so far out that "
        "its steps overshoot, and it diverges. The uncertainty of the moments is then inf. "
        "Probabilities from `bins` remain sound."
    )
    found = [] if law.has({"diverged"}) else [Diagnostic("heavy_tail", message)]
    return law.at_least(mean=unbounded, variance=unbounded).noting(*found)
