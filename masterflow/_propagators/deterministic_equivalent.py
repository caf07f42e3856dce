"""Learning curves for many Gaussian inputs of any covariance, from the moments of each mode."""

import attrs
import numpy as np

from masterflow._model.inputs import as_flag
from masterflow._modes.readout import Readout
from masterflow._modes.recursion import Recursion
from masterflow._problem import Feature, Law, Problem, Propagator, Request

_NO_BINS = "DeterministicEquivalent gives moments, and no bins."
_HORIZON = 2**40  # steps, by which a stationary law is reached; later, rounding would add up
_MOVING = 0.01  # of a figure's scale: its change in the last half of that time


@attrs.frozen(slots=False, repr=False, kw_only=True)
class DeterministicEquivalent(Propagator):
    """Doc."""

    cross_check: bool = True

    _verbs = frozenset({"evolve", "stationary"})
    features = frozenset(Feature).difference(
        {
            Feature.MARKOV_DATA,
            Feature.RECORDED_DATA,
            Feature.SEVERAL_CHAINS,
            Feature.SPLITTING_DATA,
            Feature.PROJECTION,
            Feature.BRANCH,
            Feature.FILTERED_DATA,
            Feature.CONTROLLED_DATA,
            Feature.RESHUFFLED_DATA,
        }
    )

    def __attrs_post_init__(self) -> None:
        self._convert(as_flag, "cross_check")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        return []

    def _solve(self, problem: Problem, request: Request) -> Law:
        recursion = Recursion(problem, request)
        readout = Readout(recursion, request, may_leap=True)
        steps = np.array([_HORIZON // 2, _HORIZON]) if request.steps is None else request.steps
        law = readout.law(steps, "DeterministicEquivalent")
        return law.rows(slice(1, 2)) if request.steps is None else law
