"""The features of a model that decide which methods can treat it."""

import enum

import numpy as np

from masterflow._model.sources import Chain, Cycle
from masterflow._problem.problem import Problem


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
    FAST_PART = "a fast part (gain 1 beside other parts), which small-gain theory does not describe"
    MARKOV_DATA = "data that depend on earlier data (a MarkovChain)"
    RECORDED_DATA = "data in a recorded order (a Trajectory)"
    SEVERAL_CHAINS = "data from several chains or trajectories (join chains into one, with np.kron)"
    SPLITTING_DATA = "a Markov chain that can end up in more than one closed class of states"
    PROJECTION = "a projection"
    RANDOM_START = "a random start"
    JUMP = "a rule that is not smooth in the state (a jump that no continuous datum blurs)"
    BRANCH = "a Python `if` on the state (write it with np.where)"


SMOOTH_AND_INDEPENDENT = frozenset(
    {Feature.SEVERAL_COMPONENTS, Feature.VARYING_GAIN, Feature.GAIN_PER_PART, Feature.RANDOM_START}
)
ROUGH = (Feature.JUMP, Feature.BRANCH, Feature.SPLITTING_DATA)  # these have no smooth mean field


def features(problem: Problem) -> set[Feature]:
    """The features that a model has."""
    rule, sources = problem.summand.program, problem.summand.used.values()
    present = {
        Feature.SEVERAL_COMPONENTS: problem.size > 1,
        Feature.VARYING_GAIN: None in problem.rates or problem.averages,
        Feature.GAIN_PER_PART: any(x != problem.schedules[0] for x in problem.schedules),
        Feature.FAST_PART: any(problem.fast),
        Feature.MARKOV_DATA: any(isinstance(x, Chain) for x in sources),
        Feature.RECORDED_DATA: any(isinstance(x, Cycle) for x in sources),
        Feature.SEVERAL_CHAINS: sum(isinstance(x, Chain | Cycle) for x in sources) > 1,
        Feature.SPLITTING_DATA: any(isinstance(x, Chain) and len(x.classes) > 1 for x in sources),
        Feature.PROJECTION: np.isfinite([problem.low, problem.high]).any(),
        Feature.RANDOM_START: problem.start.used,
        Feature.JUMP: (True, False) in problem.summand.tests,
        Feature.BRANCH: any(call.branches_on_state for call in rule.calls),
    }
    return {feature for feature, is_present in present.items() if is_present}
