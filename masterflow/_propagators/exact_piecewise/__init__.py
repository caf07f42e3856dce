"""The master equation on a lattice, without approximation."""

import contextlib

import attrs
import numpy as np

from masterflow._averaging import average_cost, has_lattice, why_not_finite
from masterflow._cost import on_a_grid
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._grids.bounds import as_bounds, limits, with_margin
from masterflow._model.inputs import as_flag
from masterflow._model.types import Bounds
from masterflow._problem import (
    BEYOND_A_CHAIN,
    Diagnostic,
    Feature,
    Law,
    Problem,
    Propagator,
    Request,
    Uncertainty,
)
from masterflow._propagators.exact_piecewise.long_run import LatticeLongRun
from masterflow._propagators.exact_piecewise.readout import LatticeAnswer
from masterflow._propagators.exact_piecewise.sites import Explorer
from masterflow._propagators.exact_piecewise.transient import MAX_STAIRS, LatticeWalk, stairs

MAX_COMPONENTS = 30  # a window with 4 sites along each has 2**60, near the largest integer
_NOTABLE_LEAK = 1e-9  # less is below the error of the jump probabilities
_MARGIN = 10  # on the estimate of that error; by trial


@attrs.frozen(slots=False, eq=False, repr=False, kw_only=True)
class ExactPiecewise(Propagator):
    """The exact law of a rule whose Q takes finitely many values (Leen 1998, section 3).

    With the jumps q_i and their probabilities f_i(w), the law obeys
    ``P(w, n + 1) = sum_i f_i(w - a q_i) P(w - a q_i, n)`` on a lattice. The jumps, their
    probabilities and the lattice are found from the rule. Stationary laws and passage times come
    from an elimination that never subtracts, so they keep their digits in deep wells.

    Parameters
    ----------
    bounds
        A window, as ``{"w": (low, high)}``. A move out of it is not made, and counts in
        ``leaked``. Where no bound is given, the window grows until that mass is negligible.
    cross_check
        Whether a small simulation checks the answer. It can only widen the uncertainty.

    References
    ----------
    T. K. Leen, Exact and perturbation solutions for the ensemble dynamics (1998), section 3.

    Examples
    --------
    >>> rule = mf.rule(lambda w, x: x - w).signed()
    >>> model = mf.Ensemble(rule, mf.Independent(x=mf.Normal()), mf.Constant(0.1), initial=0)
    >>> time = model.first_passage(mf.ExactPiecewise(), leaves={"w": (-3, 3)}).passage_mean
    >>> f"{time.item():.2e}"
    '4.83e+36'
    """

    bounds: Bounds | None = None
    cross_check: bool = True

    _verbs = frozenset({"evolve", "stationary", "first_passage"})
    _gives = frozenset({"quantiles", "lags"})
    _most_components = MAX_COMPONENTS
    features = frozenset(Feature) - {Feature.SEVERAL_CHAINS, Feature.PERIODIC, *BEYOND_A_CHAIN}

    def __attrs_post_init__(self) -> None:
        self._convert(as_bounds, "bounds")
        self._convert(as_flag, "cross_check")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        reasons = super()._refusals(problem, request)
        reasons += why_not_finite(problem.increment, "Q")
        reasons += why_not_finite(problem.start, "The start")
        if problem.size > MAX_COMPONENTS:
            reasons.append(f"{problem.size:,} components are past the limit of {MAX_COMPONENTS}.")
        if problem.averages:
            reasons.append("An averaged part lies on no lattice.")
        elif None in problem.rates and request.verb == "first_passage":
            reasons.append("ExactPiecewise needs a constant gain for first_passage.")
        elif not stairs(problem, request.last_step):
            reasons.append(
                f"This schedule leaves the lattice. The gain may change up to {MAX_STAIRS} times, "
                "by a simple factor such as 1/2, as in a Staircase."
            )
        return reasons

    def _cost(self, problem: Problem, request: Request) -> float:
        """A rule of thumb; the numbers were found by trial."""
        sites = on_a_grid(5, problem.size) * (1 + min(request.last_step, 10**5) / 3000)
        if problem.size > 3 or not has_lattice(problem.increment):  # it may keep to one by chance
            return 10 * sites
        return (0.1 + 10 * average_cost(problem)) * sites

    def _solve(self, problem: Problem, request: Request) -> Law:
        explorer = Explorer(problem, request, limits(self.bounds, problem.layout))
        law, sites, leak = _answer(explorer)
        error = explorer.law.error
        # The logarithm of a long time is a sum over the barrier of those of the probabilities.
        height = np.log(np.clip(law.passage.mean, 1, 1e300)) if law.passage else 1.0
        law = law.uncertain_by(Uncertainty.relative(law, _MARGIN * (1 + height) * error))
        if self.bounds and leak and request.wants_extent:
            law = attrs.evolve(law, histogram=None)  # the bounds act on the bins too
        elif self.bounds and leak:
            law = law.uncertain_by(_effect_of_bounds(explorer, law, leak))
        if leak > _NOTABLE_LEAK:
            message = (
                f"A mass of {leak:.2g} was held at the edge of the bounds, which can change the "
                "answer. Widen them or leave them out; or make them a Box, if they are walls."
            )
            law = law.noting(Diagnostic("leaked", message))
        law = attrs.evolve(law, has_ties=lambda: explorer.has_ties(sites))
        return law.noting(*explorer.law.check(), quadrature_error=error, sites=sites.count)


def _answer(explorer: Explorer) -> LatticeAnswer:
    if explorer.request.verb == "evolve":
        return LatticeWalk(explorer).evolve()
    long_run = LatticeLongRun(explorer)
    return long_run.first_passage() if explorer.request.leaves else long_run.stationary()


def _effect_of_bounds(explorer: Explorer, law: Law, leak: float) -> Uncertainty:
    """From a window that is twice as wide, if that holds back much less."""
    problem = explorer.problem
    distances = abs(explorer.bounds - explorer.initial.states.mean(axis=1))
    margin = np.nan_to_num(distances, posinf=0).mean(axis=0) + problem.typical_step
    bounds = with_margin(explorer.bounds, margin)
    with contextlib.suppress(UnsupportedError, ConvergenceError):
        wider = _answer(Explorer(problem, explorer.request, bounds))
        if wider.leak < leak / 4:
            return 2 * Uncertainty.between(law, wider.law)
    if leak > _NOTABLE_LEAK:
        return Uncertainty.everywhere(law, np.inf)
    return Uncertainty.relative(law, np.sqrt(leak))
