"""The checked answer at a point; and the way back from one at which rare members blow up.

Near that edge a sample may miss the members that diverge, and so look best.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._accuracy.advice import with_advice
from masterflow._accuracy.judge import judge
from masterflow._accuracy.methods import solve
from masterflow._accuracy.pilot import Pilot
from masterflow._accuracy.verdict import Verdict
from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError
from masterflow._numerics.blas import one_blas_thread
from masterflow._problem import Diagnostic, Problem, Propagator, Request
from masterflow._simulation.raised_gain import RAISED, with_raised_schedule
from masterflow._simulation.wells import is_affine
from masterflow._simulation.windows import Diverged
from masterflow._tuning.space import Point
from masterflow._tuning.trials import Trial, Trials

# Times the gains. The lower two serve where most members diverge at once, as at a sharp edge.
_FACTORS = (RAISED, 1.05, 1.01)
# These were found by trial.
_REFUGES = 6  # points of the scan that are checked, until one is safe
_BISECTIONS = 4  # of the way from that one to the lowest


class Winner(NamedTuple):
    """A point, with the checked answer there."""

    point: Point
    model: Ensemble
    problem: Problem
    request: Request
    verdict: Verdict

    def noting(self, code: str, message: str) -> "Winner":
        """With one more warning."""
        law = self.verdict.law.noting(Diagnostic(code, message))
        return self._replace(verdict=self.verdict._replace(law=law))


def of_the_mean(verdict: Verdict) -> Verdict:
    """Without the warning of the worst figure, which may be a variance. The share is the mean's."""
    found = tuple(x for x in verdict.law.diagnostics if x.code != "uncertain")
    return verdict._replace(law=attrs.evolve(verdict.law, diagnostics=found))


@one_blas_thread()
def checked(trials: Trials, method: Propagator, point: Point) -> Winner:
    """As a verb would answer there."""
    model, problem, request = trials.question.posed(method, trials.space.values(point))
    pilot = Pilot(problem, request).beside(method)
    verdict = of_the_mean(judge(method, solve(method, problem, request), pilot))
    verdict = verdict._replace(law=with_advice(method, pilot, verdict.law))
    return Winner(point, model, problem, request, verdict)


def safest(trials: Trials, method: Propagator, lowest: Point, scanned: Sequence[Point]) -> Winner:
    """The lowest point, if it is safe. The points of the scan come in the order of their values."""
    if winner := _safe(trials, method, lowest):
        return winner
    ranks = np.unique(np.geomspace(1, len(scanned), _REFUGES).round().astype(int)) - 1
    safe = next(filter(None, (_safe(trials, method, scanned[k]) for k in ranks)), None)
    cause = "rare members diverge, or the mean may be off by any amount"
    if not safe:
        message = f"No point was found that is safe; near this one {cause}."
        return checked(trials, method, lowest).noting("unconfirmed", message)
    unsafe = lowest
    for _ in range(_BISECTIONS if safe.point.branch == lowest.branch else 0):
        middle = trials.space.point(lowest.branch, np.add(safe.point.x, unsafe.x) / 2)
        if found := _safe(trials, method, middle):
            safe = found
        else:
            unsafe = middle
    message = (
        f"The sample was lower at {trials.describe(lowest)}, but near there {cause}. The point "
        "given keeps clear of that."
    )
    return safe.noting("unconfirmed", message)


def _safe(trials: Trials, method: Propagator, point: Point) -> Winner | None:
    with contextlib.suppress(ConvergenceError):
        winner = checked(trials, method, point)
        has_edge = any(x.is_marginal for _, _, x in trials.rows)
        if Trial.of(winner.verdict.law).is_sound and (not has_edge or _is_clear(winner)):
            return winner
    return None


@one_blas_thread()
def _is_clear(winner: Winner) -> bool:
    """Whether no member diverges at somewhat higher gains. An affine rule has no rare blow-ups."""
    _, _, problem, request, verdict = winner
    for factor in () if is_affine(problem) else _FACTORS:
        raised = with_raised_schedule(problem, factor, request.last_step)
        try:
            share = solve(verdict.method, raised, attrs.evolve(request, is_trial=True)).diverged[-1]
        except Diverged:
            return False
        if share < 1 / 2:
            return not share
    return True
