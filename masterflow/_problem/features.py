"""The features of a model that decide which methods can treat it."""

import enum
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from masterflow._model.momentum import readers
from masterflow._problem.problem import Problem
from masterflow._sources import Chain, Controlled, Cycle, Shuffle, StepCount
from masterflow._sources.long_run import needs_record, why_unaveraged


class Feature(enum.Enum):
    """What a model may have that a method cannot treat. Each value describes it in words.

    Examples
    --------
    >>> mf.extend.Feature.PROJECTION in mf.PerturbativeOU.features
    False
    """

    SEVERAL_COMPONENTS = "a state with several components"
    VARYING_GAIN = "a gain that varies"
    GAIN_PER_PART = "one gain per part"
    FAST_PART = "a fast part (momentum, or gain 1 beside other parts)"
    MARKOV_DATA = "data that depend on earlier data (a MarkovChain)"
    RECORDED_DATA = "data in a recorded order (a Trajectory)"
    SEVERAL_CHAINS = "data from several chains or trajectories (join chains into one, with np.kron)"
    SPLITTING_DATA = "a Markov chain that can end up in more than one closed class of states"
    PROJECTION = "a projection"
    RANDOM_START = "a random start"
    JUMP = "a rule that is not smooth in the state (a jump that no continuous datum blurs)"
    BRANCH = "a Python `if` on the state (write it with np.where)"
    FILTERED_DATA = "filtered data (filtered, delay_line, or a minibatch of consecutive data)"
    CONTROLLED_DATA = "data that the state steers (a ControlledChain)"
    RESHUFFLED_DATA = "data without replacement (Reshuffled)"
    CLOCK = "a step that depends on its number (a Clock, adam, or `step` in transformed)"
    ADAPTIVE_STEP = "a step that is divided by a fast part (as in adam or rmsprop)"
    PERIODIC = "a phase that wraps round (Periodic)"


SMOOTH_AND_INDEPENDENT = frozenset(
    {Feature.SEVERAL_COMPONENTS, Feature.VARYING_GAIN, Feature.GAIN_PER_PART, Feature.RANDOM_START}
)
# These have no smooth mean field on a flat space.
ROUGH = (Feature.JUMP, Feature.BRANCH, Feature.SPLITTING_DATA, Feature.CLOCK, Feature.PERIODIC)
# With these, the state and that of one finite chain do not fix the law of a step.
BEYOND_A_CHAIN = (
    Feature.FILTERED_DATA,
    Feature.CONTROLLED_DATA,
    Feature.RESHUFFLED_DATA,
    Feature.CLOCK,
)


def _divides_by_fast_part(problem: Problem) -> bool:
    if not any(problem.fast):
        return False
    inputs, nodes = problem.increment_graph.program.nodes()
    moving = readers(nodes, list(itertools.compress(inputs, problem.fast)))
    return any(x.name == "divide" and x.operands[1] in moving for x in moving)


def features(problem: Problem, among: Collection[Feature] = tuple(Feature)) -> set[Feature]:
    """The features that a model has. Some take long to find, so only those asked for are."""
    graph = problem.increment_graph
    sources = graph.needed.values()
    is_filtered = problem.batch == 1 and needs_record(graph)

    def count(kind: Any) -> int:
        return sum(isinstance(x, kind) for x in sources)

    def jumps() -> bool:
        """Whether some test reads the state, and no continuous datum."""
        return not why_unaveraged(graph) and (True, False) in problem.summand.tests

    present = {
        Feature.SEVERAL_COMPONENTS: problem.size > 1,
        Feature.VARYING_GAIN: not problem.is_steady,
        Feature.GAIN_PER_PART: any(x != problem.schedules[0] for x in problem.schedules),
        Feature.FAST_PART: any(problem.fast),
        Feature.MARKOV_DATA: count(Chain),
        Feature.RECORDED_DATA: count(Cycle),
        Feature.SEVERAL_CHAINS: count(Chain | Cycle) > 1 and not is_filtered,
        Feature.SPLITTING_DATA: any(isinstance(x, Chain) and len(x.classes) > 1 for x in sources),
        Feature.PROJECTION: (np.isfinite([problem.low, problem.high]) & ~problem.is_phase).any(),
        Feature.PERIODIC: problem.phases,
        Feature.RANDOM_START: Feature.RANDOM_START in among and problem.start.used,
        Feature.JUMP: Feature.JUMP in among and jumps(),
        Feature.BRANCH: any(call.branches_on_state for call in graph.program.calls),
        Feature.FILTERED_DATA: is_filtered,
        Feature.CONTROLLED_DATA: count(Controlled),
        Feature.RESHUFFLED_DATA: count(Shuffle),
        Feature.CLOCK: count(StepCount),
        Feature.ADAPTIVE_STEP: Feature.ADAPTIVE_STEP in among and _divides_by_fast_part(problem),
    }
    return {feature for feature in among if present[feature]}
