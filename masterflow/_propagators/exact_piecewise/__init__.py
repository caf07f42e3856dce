"""The master equation on a lattice, without approximation."""

import contextlib
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._averaging import Driver, JumpLaw, average_cost, has_lattice, why_not_finite
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._grids.bounds import as_bounds, limits, require_one_well, require_within
from masterflow._model.inputs import as_flag
from masterflow._model.types import Bounds
from masterflow._numerics.arrays import Floats
from masterflow._numerics.commensurate import simple_fraction
from masterflow._problem import (
    BEYOND_A_CHAIN,
    Diagnostic,
    Feature,
    Law,
    Passage,
    Problem,
    Propagator,
    Request,
    Uncertainty,
)
from masterflow._propagators.exact_piecewise.long_run import LongRun
from masterflow._propagators.exact_piecewise.readout import read_out
from masterflow._propagators.exact_piecewise.sites import Atoms, Explorer, Sites
from masterflow._propagators.exact_piecewise.transient import MAX_STAIRS, stairs, walk
from masterflow._propagators.exact_piecewise.window import Window

MAX_COMPONENTS = 30
_NOTABLE_LEAK = 1e-9  # less is below the error of the jump probabilities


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
    _most_components = MAX_COMPONENTS
    features = frozenset(Feature) - {Feature.SEVERAL_CHAINS, *BEYOND_A_CHAIN}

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
        elif request.steps is not None and not _keeps_a_lattice(problem, int(request.steps[-1])):
            reasons.append(
                f"This schedule leaves the lattice. The gain may change up to {MAX_STAIRS} times, "
                "by a simple factor such as 1/2, as in a Staircase."
            )
        return reasons

    def _cost(self, problem: Problem, request: Request) -> float:
        sites = 5.0 ** (problem.size - 1) * (1 + min(request.last_step, 10**5) / 3000)
        if problem.size > 3 or not has_lattice(problem.increment):  # it may keep to one by chance
            return 10 * sites
        return (0.1 + 10 * average_cost(problem)) * sites

    def _solve(self, problem: Problem, request: Request) -> Law:
        bounds = limits(self.bounds, problem.layout)
        run = _Run(problem, request, Window.of(bounds))
        law = run.answer()
        # The logarithm of a long time is a sum over the barrier of those of the probabilities.
        height = np.log(np.clip(law.passage.mean, 1, 1e300)) if law.passage else 1.0
        law = law.uncertain_by(Uncertainty.relative(law, 10 * (1 + height) * run.law.error))
        if self.bounds and run.leak and request.wants_extent:
            law = attrs.evolve(law, histogram=None)  # the bounds act on the bins too
        elif self.bounds and run.leak:
            law = law.uncertain_by(_effect_of_bounds(run, law, bounds))
        if run.leak > _NOTABLE_LEAK:
            message = (
                f"A mass of {run.leak:.2g} was held at the edge of the bounds, which can change "
                "the answer. Widen them or leave them out; or make them a Box, if they are walls."
            )
            law = law.noting(Diagnostic("leaked", message))
        return law.noting(*run.law.check(), quadrature_error=run.law.error, sites=run.sites)


def _effect_of_bounds(run: "_Run", law: Law, bounds: Floats) -> Uncertainty:
    """From a window that is twice as wide, if that holds back much less."""
    start = run.start.states.mean(axis=1)
    margin = np.nan_to_num(abs(bounds - start), posinf=0).sum(axis=0) / 2 + run.problem.typical_step
    wider = _Run(run.problem, run.request, Window.of(bounds + np.outer([-1, 1], margin)))
    with contextlib.suppress(UnsupportedError, ConvergenceError):
        other = wider.answer()
        if wider.leak < run.leak / 4:
            return 2 * Uncertainty.between(law, other)
    if run.leak > _NOTABLE_LEAK:
        return Uncertainty.everywhere(law, np.inf)
    return Uncertainty.relative(law, np.sqrt(run.leak))


def _keeps_a_lattice(problem: Problem, last: int) -> bool:
    if (steps := stairs(problem, last)) is None:
        return False
    gains = problem.gains(steps)
    factors = np.divide(gains[1:], gains[:-1], out=np.zeros_like(gains[1:]), where=gains[:-1] > 0)
    return all(simple_fraction(x).denominator <= 100 for x in factors.ravel().tolist())


class _Run:
    """One request. `leak` and `sites` are known afterwards."""

    def __init__(self, problem: Problem, request: Request, window: Window) -> None:
        self.problem, self.request, self.window = problem, request, window
        self.driver = Driver.of(problem.increment)
        self.law, self.leak, self.sites = JumpLaw(self.driver.function), 0.0, 0
        self._atoms: Atoms | None = None  # the latest sites
        starts = JumpLaw(problem.start)
        chances = starts.at(np.zeros((1, 0))).tocoo()
        mass = np.outer(chances.data, self.driver.initial)
        atom, memory = np.nonzero(mass)
        self.start = Atoms(starts.jumps[chances.col[atom]].T, memory, mass[atom, memory])
        require_within(self.start.states, window.low, window.high)

    def _explorer(self, step: int) -> Explorer:
        gains = self.problem.gains_at(step)
        return Explorer(self.problem, self.request, self.driver, self.law, gains)

    def _walk(self, leaked: list[float]) -> Iterator[tuple[Sites, Floats]]:
        steps = self.request.steps
        assert steps is not None
        changes = stairs(self.problem, int(steps[-1]))
        assert changes is not None
        for sites, mass, held, total in walk(
            self._explorer, self.start, self.window, steps, changes
        ):
            leaked.append(held)
            self.leak, self.sites = max(self.leak, total), max(self.sites, len(mass))
            self._atoms = sites.atoms
            yield sites, mass

    def answer(self) -> Law:
        verbs = {"evolve": self.evolve, "stationary": self.stationary}
        law = verbs.get(self.request.verb, self.passage)()
        return attrs.evolve(law, has_ties=self._has_ties)

    def _has_ties(self) -> bool:
        return bool(self._atoms and self._explorer(0).has_ties(self._atoms))

    def evolve(self) -> Law:
        leaked: list[float] = []
        law = read_out(self.request, self._walk(leaked))
        return attrs.evolve(law, leaked=np.array(leaked))

    def stationary(self) -> Law:
        long_run = LongRun(self._explorer(0), self.start, self.window)
        require_one_well(self.request, long_run.wells)
        sites, mass, self.leak = long_run.stationary()
        self._atoms = sites.atoms
        self.sites, leaked = len(mass), (mass @ sites.held).sum(keepdims=True)
        law = read_out(self.request, [(sites, mass)]).noting(*long_run.check(sites))
        return attrs.evolve(law, leaked=leaked)

    def passage(self) -> Law:
        long_run = LongRun(self._explorer(0), self.start, self.window)
        sites, escape, self.leak = long_run.passage()
        self._atoms = sites.atoms
        self.sites, leaked, survival = len(sites.is_inside), [self.leak], None
        with np.errstate(invalid="ignore"):
            law = read_out(self.request, [(sites, escape.arrival / escape.arrival.sum())])
        if self.request.steps is not None:
            leaked = []
            survival = np.array([mass @ x.is_inside for x, mass in self._walk(leaked)])
        if np.isinf(escape.variance) and np.isfinite(escape.mean):
            message = "The variance of the passage time is too large for a floating-point number."
            law = law.noting(Diagnostic("overflow", message))
        passage = Passage(escape.mean, escape.variance, escape.probability, survival)
        law = attrs.evolve(law, diverged=np.zeros(len(leaked)), leaked=np.array(leaked))
        return attrs.evolve(law, passage=passage).noting(*long_run.check(sites))
