"""The default method."""

import math

import attrs
import numpy as np

from masterflow._accuracy.goal import Goal
from masterflow._accuracy.methods import named
from masterflow._accuracy.search import MethodSearch
from masterflow._cost import counted
from masterflow._model.inputs import as_real, as_seed
from masterflow._problem import TOLERATED, Diagnostic, Feature, Law, Problem, Propagator, Request
from masterflow._simulation.sampling import entropy

# The defaults that the docstring promises, as shares of a target's scale and in seconds.
_DEFAULT = Goal(aim=0.01, usual=3.0, enough=0.05, longest=30.0)
# A range for the bins needs no accuracy. It gets these parts of the two times; by trial.
_RANGE_USUAL = 1 / 6
_RANGE_LONGEST = 1 / 3
# Warnings that already say why a target is not met.
_EXPLAINED = {"uncertain", "censored", "diverged", "several_basins", "metastable"}


@attrs.frozen(slots=False, repr=False, kw_only=True)
class Auto(Propagator):
    """The quickest way to what was asked for. It is the default of each verb.

    It takes an exact method if that needs about a second. Otherwise it starts to simulate, and
    tries a theory only if that is cheaper than the rest of the simulation.

    It works for the *targets*: the means of the observables, and the mean passage time. The means
    and variances of the parts are targets if ``keep`` names them, or if there is no other. With a
    mean go any quantiles and autocovariances of that quantity. By default it aims at 1%, and stops
    short of that after 3 s, or as soon after as all targets are within 5%, or after 30 s.

    The result's attribute ``method`` names the choice. Its ``runs`` have the settings under
    ``chosen``, and all attempts under ``tried``.

    Parameters
    ----------
    rtol
        The aim for the uncertainty of each target, for which it works up to 30 s. It is a share of
        the target's scale: a variance or a passage time itself, the standard deviation for the mean
        of a part, and for that of an observable the larger of its size and its standard deviation.
        A quantile has the interquartile range in place of that, and an autocovariance the variance.
    seconds
        When to stop, whatever has been reached. They are counted work on one ordinary core, never
        the clock, so the same call gives the same answer.
    seed
        For any simulation.

    Raises
    ------
    UnsupportedError, ConvergenceError
        From a verb, if no method can answer in time. The message has the reason of each.

    Warns
    -----
    AccuracyWarning
        If a target is worse than ``rtol``, or by default worse than 10%.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, 0.1, initial=0)
    >>> law = model.stationary()
    >>> law.method, round(19 * law.w_variance.item(), 9)
    ('ExactMoments', 1.0)
    """

    rtol: float | None = None
    seconds: float | None = None
    seed: int | np.random.Generator | None = 0

    _verbs = frozenset({"evolve", "stationary", "first_passage"})
    features = frozenset(Feature)

    def __attrs_post_init__(self) -> None:
        given = [name for name in ("rtol", "seconds") if getattr(self, name) is not None]
        self._convert(as_real, *given, positive=True)
        self._convert(as_seed, "seed")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        return []

    def _goal(self, wants_extent: bool = False) -> Goal:
        goal = _DEFAULT
        if self.rtol:
            goal = Goal(self.rtol, goal.longest, self.rtol, goal.longest)
        if self.seconds:
            goal = goal._replace(usual=self.seconds, longest=self.seconds)
        if wants_extent:
            usual = _RANGE_USUAL * min(goal.usual, _DEFAULT.usual)
            return Goal(TOLERATED, usual, math.inf, _RANGE_LONGEST * goal.longest)
        return goal

    @np.errstate(all="ignore")
    def _solve(self, problem: Problem, request: Request) -> Law:
        goal = self._goal(request.wants_extent)
        with counted() as clock:
            search = MethodSearch(problem, request, goal, entropy(self.seed), clock)
            best = search.run()
        law = best.law
        if request.wants_extent:
            return attrs.evolve(law, histogram=None)
        name = named(best.method)
        tolerated = self.rtol or TOLERATED
        share = max(best.share, best.target.share) if request.quantiles else best.share
        if share > tolerated and not law.has(_EXPLAINED):
            unresolved = "There are too few members to resolve a probability, or a rare event."
            cause = best.target if best.target.share > tolerated else unresolved
            limit = f"rtol={self.rtol:g}" if self.rtol else f"{tolerated:.0%}"
            remedy = "Give it more `seconds`."
            if best.share <= tolerated:
                remedy = "The law has a gap just at this level, so ask for one beside it."
            message = (
                f"{cause} That is short of {limit}, and the best that Auto found in its time, by "
                f"{name}. {remedy}"
            )
            law = law.noting(Diagnostic("uncertain", message))
        work = round(clock.spent, 3)
        return law.noting(
            chosen=name, tried=search.tried, work=work, budget=round(search.budget, 3)
        )
