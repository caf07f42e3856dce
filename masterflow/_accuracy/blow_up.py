"""A look for blow-ups that are too rare for a sample to meet.

Where Q grows faster than the state, a step from far out overshoots, and the next one more. One
outlying datum can take a member there. Ordinary noise does so exponentially seldom, so a slightly
higher gain makes that much more common.
"""

import attrs
import numpy as np

from masterflow._accuracy.moments import widened
from masterflow._accuracy.pilot import Pilot
from masterflow._expression.graph import Node
from masterflow._expression.ranges import ranges_of
from masterflow._expression.structure import degrees
from masterflow._numerics.arrays import Integers
from masterflow._problem import Diagnostic, Law, Problem
from masterflow._simulation.raised_gain import RAISED, with_raised_gain
from masterflow._simulation.rare_data import NEGLIGIBLE, RareData
from masterflow._simulation.simulator import Simulator, sample_cost

_EVIDENT = 3  # blow-ups; fewer put the rate at the true gain below about 1e-8 a step
_EXPLODED = 1e30  # a state of this size overflows within a few steps
# The others were found by trial.
_ON_THE_WAY = 3.0  # steps before that, in which it already carries the moments
_SECONDS = 0.05  # of one trial
_FEWEST = 16  # members in it
_MOST = 2_048
_MOST_AGAIN = 65_536  # members in a second trial
_SCALARS = 2**19  # the most numbers in the members of either
_LOOKS = 24  # steps of a run at which members are counted
_SHORTEST = 100  # steps, to which a trial of a long run may be cut
_RELAXATIONS = 10  # in a burn-in, beyond those steps
_BURN_INS = 4  # in a trial of a stationary law
_LONG = 1_000  # steps, for which a stationary law should hold at least


def _may_overshoot(problem: Problem) -> bool:
    """Whether Q holds a power, an exponential, or a product of terms that grow with the state."""
    program = problem.increment_graph.program
    inputs = program.new_inputs()
    q = program.inline(inputs)
    found = degrees(q, inputs[: len(problem.state)])
    ranges = ranges_of(q)

    def grows(node: Node) -> bool:
        return bool(found[node]) and not np.isfinite(ranges[node]).all()

    return any(
        (node.name == "multiply" and all(map(grows, node.operands)))
        or (degree and node.name in ("power", "exp", "expm1"))
        for node, degree in found.items()
    )


def _affordable(problem: Problem, wanted: float) -> tuple[int, int]:
    """The steps and members of a trial, for so many steps wanted. With no members there is none."""
    graph = problem.increment_graph
    work = _SECONDS / sample_cost(graph)  # in steps of one member
    steps = int(min(wanted, work / _FEWEST))
    is_possible = graph.needed and not graph.program.calls and problem.is_steady
    if not is_possible or steps < min(wanted, _SHORTEST):
        return steps, 0
    return steps, min(int(work / steps), max(_SCALARS // problem.size, _FEWEST))


def _exploded(pilot: Pilot, steps: Integers, factor: float, members: int) -> Integers:
    """The number of members that have, by each step, at so many times the gain."""
    request = attrs.evolve(pilot.request, axes=(), covariance=False)
    simulator = Simulator(with_raised_gain(pilot.problem, factor), request, 0)
    block = attrs.evolve(simulator.start(slice(0, members)), failure=(0, 0))  # no matter when
    visits = simulator.visit(block, steps)
    sizes = np.concatenate([abs(x[:, : pilot.problem.size]).max(axis=1) for x in visits])
    return np.asarray(np.sum(~(sizes < _EXPLODED), axis=1))


def _blows_up_at_rest(pilot: Pilot, relaxation: float) -> bool:
    """Whether ordinary noise makes members of a stationary law overshoot for good."""
    burn_in = _RELAXATIONS * np.nan_to_num(relaxation, posinf=np.inf) + _SHORTEST
    last, members = _affordable(pilot.problem, _BURN_INS * burn_in)
    if not members:
        return False
    members = min(members, _MOST)
    steps = np.array([last // _BURN_INS, last])
    early, late = _exploded(pilot, steps, RAISED, members)
    if early > members / 2:  # the start itself overshoots, and that has a sharp threshold
        return bool(_exploded(pilot, steps, 1.0, members)[-1] >= _EVIDENT)
    return bool(late - early >= _EVIDENT)  # those lost in the burn-in say nothing of the noise


def _step_by_noise(pilot: Pilot) -> float:
    """The step of a run from which ordinary noise makes members overshoot for good; or inf."""
    last, affordable = _affordable(pilot.problem, max(pilot.request.last_step, 1))
    if not affordable:
        return np.inf
    members = min(affordable, _MOST)
    steps = np.unique(np.geomspace(1, last, _LOOKS).astype(int))
    lost = _exploded(pilot, steps, RAISED, members)
    if np.diff(lost, prepend=0).max() > members / 2:  # most at once, so it is the start again
        lost = _exploded(pilot, steps, 1.0, members)
    elif lost[-1] >= _EVIDENT:
        # The logarithm of the share is continued to the true gain, from half way there.
        more = min(2 * affordable, _MOST_AGAIN, max(_SCALARS // pilot.problem.size, members))
        halfway = (_exploded(pilot, steps, RAISED**0.5, more)[-1] + 0.5) / more
        if halfway**2 / (lost[-1] / members) < NEGLIGIBLE:
            return np.inf
    return steps[(lost > 0).argmax()] - _ON_THE_WAY if lost[-1] >= _EVIDENT else np.inf


def _step_by_one_datum(pilot: Pilot, whole: Law) -> float:
    """The step by which outlying data make a share diverge that is not negligible; or inf.

    They are tried on members, if any have been run, since a theory that fails may have no state
    that is true. The raised gain stands for states that are nearer to a blow-up than these few.
    """
    problem = pilot.problem
    if whole.states is None and pilot.samples:
        whole = pilot.samples[0].shown()
    row = max(np.sum(whole.diverged == 0) - 1, 0)
    if whole.states is None:
        states = whole.mean[row] + np.outer([-1, 0, 1], np.sqrt(abs(whole.variance[row])))
    else:
        states = whole.states[row]
    states = np.clip(states[:, : problem.size], problem.low, problem.high)
    rare = RareData(with_raised_gain(problem, RAISED), pilot.request.of_state)
    if not (rare.has_any and np.isfinite(states).all()):
        return np.inf
    return float(np.divide(NEGLIGIBLE, rare.chance(rare.effects(states, 0).explodes)))


def _stationary(law: Law, whole: Law, pilot: Pilot) -> Law:
    """The judge makes all uncertainties inf after this diagnostic."""
    if law.has({"metastable", "diverged"}):
        return law

    def blows_up() -> bool:
        return _step_by_one_datum(pilot, whole) <= _LONG or _blows_up_at_rest(pilot, law.relaxation)

    if not pilot.once("blow-up", blows_up):
        return law
    message = (
        "Now and then noise takes a member so far out that its steps overshoot, and it diverges. "
        "So there is no stationary law, and the uncertainty is inf. The figures are those before "
        "any blow-up, which local=True asks for; first_passage says how long they hold."
    )
    return law.noting(Diagnostic("metastable", message))


def _evolve(law: Law, whole: Law, pilot: Pilot) -> Law:
    # Step 1 can only lead far out. A sample's own trials of rare data follow a few steps more.
    earliest = 2 if law.mean_stderr is None else 1 + _ON_THE_WAY
    if pilot.request.last_step < earliest:
        return law
    first = pilot.once(
        "blow-up", lambda: min(_step_by_one_datum(pilot, whole), _step_by_noise(pilot))
    )
    first = max(first, earliest)
    if pilot.request.last_step < first:
        return law
    law = widened(law, np.inf, np.asarray(pilot.request.steps)[:, None] >= first)
    message = (
        f"From about step {first:,.0f} on, noise may take a rare member so far out that its steps "
        "overshoot, and it diverges. The uncertainty of the moments is then inf. Probabilities "
        "from `bins` remain sound, and so do `quantiles`."
    )
    return law if law.has({"diverged"}) else law.noting(Diagnostic("heavy_tail", message))


def with_blow_ups(law: Law, whole: Law, pilot: Pilot) -> Law:
    """Once members diverge there are no moments, however few they are."""
    request = pilot.request
    if request.is_local or request.leaves:  # these ask for the time before any blow-up
        return law
    if not (pilot.is_searchable and _may_overshoot(pilot.problem)):
        return law
    return (_stationary if request.verb == "stationary" else _evolve)(law, whole, pilot)
