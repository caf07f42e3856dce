"""The expansion about the mean path in powers of the gain."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import attrs

from masterflow._model.values import as_count, as_reals
from masterflow._problem.features import Feature
from masterflow._problem.law import Law
from masterflow._problem.problem import Problem
from masterflow._problem.propagator import Propagator
from masterflow._problem.request import Request
from masterflow._propagators.perturbative_ou.equilibrium import equilibrium
from masterflow._propagators.perturbative_ou.gaussian_law import gaussian_law
from masterflow._propagators.perturbative_ou.transient import transient

MAX_COMPONENTS = 500


def _as_point(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return MappingProxyType({part: as_reals(x, name) for part, x in value.items()})
    return None if value is None else as_reals(value, name)


@attrs.frozen(slots=False, eq=False, repr=False, kw_only=True)
class PerturbativeOU(Propagator):
    """The Gaussian about the mean path, which is the law at small gain (Leen 1998, section 4).

    With gain a, the Jacobian J of the mean of Q, and the covariance D of Q, `Ensemble.evolve`
    follows ``m <- m + a E Q(m)`` and ``S <- (I + aJ) S (I + aJ)' + a**2 D``. `Ensemble.stationary`
    gives the covariance aS with ``J S + S J' + D = 0`` at a fixed point; beside a fast part it
    gives the limit of the recursion instead.

    Parameters
    ----------
    order
        The series is kept through ``gain**(order / 2)``. Only 0 is available.
    about
        For `Ensemble.stationary`, a state (or ``{part: value}``) near the fixed point to expand
        about. By default it is the one that the mean flow reaches from the start.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
    >>> round(model.stationary(mf.PerturbativeOU()).w_variance.item(), 9)
    0.05
    """

    order: int = 0
    about: Any = None

    _verbs = frozenset({"evolve", "stationary"})
    _features = frozenset(
        {
            Feature.SEVERAL_COMPONENTS,
            Feature.VARYING_GAIN,
            Feature.GAIN_PER_PART,
            Feature.FAST_PART,
            Feature.RANDOM_START,
        }
    )

    def __attrs_post_init__(self) -> None:
        self._convert(as_count, "order")
        self._convert(_as_point, "about")

    def _objections(self, problem: Problem, request: Request) -> list[str]:
        reasons = super()._objections(problem, request)
        if self.order:
            reasons.append(f"PerturbativeOU has order 0 only; got order={self.order}.")
        if problem.size > MAX_COMPONENTS:
            reasons.append(f"{problem.size:,} components are past the limit of {MAX_COMPONENTS}.")
        if any(call.branches_on_state for call in problem.summand.program.calls):
            reasons.append("PerturbativeOU cannot differentiate a Python `if` on the state.")
        return reasons

    def _solve(self, problem: Problem, request: Request) -> Law:
        if request.steps is None:
            mean, covariance, error = equilibrium(problem, self.about)
        else:
            mean, covariance, error = transient(problem, request.steps)
        return attrs.evolve(
            gaussian_law(request, mean, covariance), details={"quadrature_error": error}
        )
