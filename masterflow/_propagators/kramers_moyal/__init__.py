"""The Kramers-Moyal expansion of the master equation, cut off after some jump moment."""

from collections.abc import Sequence

import attrs

from masterflow._averaging import average_cost
from masterflow._cost import on_a_grid
from masterflow._errors import ModelError
from masterflow._expansion.equilibrium import equilibrium
from masterflow._expansion.transient import transient
from masterflow._expansion.truncation import MAX_COMPONENTS, Truncation
from masterflow._grids import settings
from masterflow._grids.basins import Basins
from masterflow._grids.bounds import as_bounds, limits
from masterflow._grids.refinement import Refinement
from masterflow._model.inputs import as_count, as_flag
from masterflow._model.types import Bounds, PerPart
from masterflow._problem import Feature, Law, Problem, Propagator, Request, features
from masterflow._problem.features import SMOOTH_AND_INDEPENDENT
from masterflow._propagators.kramers_moyal.scheme import FokkerPlanck

_ONLY_ON_A_GRID = (Feature.PROJECTION, Feature.PERIODIC, Feature.JUMP, Feature.BRANCH)


@attrs.frozen(slots=False, eq=False, repr=False, kw_only=True)
class KramersMoyal(Propagator):
    """The master equation cut off after the jump moment ``order`` (Leen 1998, equation 4.1).

    Order 2 is the Fokker-Planck equation ``dP/dt = -a div(f P) + a**2 div div(D P) / 2``, solved on
    a grid in one or two dimensions. Above it the equation is ill-posed, and is expanded in the gain
    instead: the density is that of `PerturbativeOU` at ``order - 2``.

    Time is Leen's continuous clock, on which updates come at random, one a unit of time. That
    leaves a stationary law as it is, but adds ``a * t * f f'`` to the covariance of a transient.

    Parameters
    ----------
    order
        The highest jump moment, 2 or more.
    bounds
        For order 2, a window, as ``{"w": (low, high)}``. By default it is chosen and checked.
    cells
        For order 2, the cells along each axis. By default the grid is refined until it converges.
    diffusion
        ``"raw"`` takes ``D = E Q Q'``, which gives a linear rule its exact stationary covariance.
        ``"central"`` takes ``Cov Q``, which removes the clock's excess from transients.
    cross_check
        Whether a small simulation checks the answer. It can only widen the uncertainty.

    References
    ----------
    T. K. Leen, Exact and perturbation solutions for the ensemble dynamics (1998), section 4.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(std=2), y=mf.Normal())
    >>> model = mf.Ensemble(mf.rules.lms, data, mf.Constant(0.05), initial=0.0)
    >>> round(model.stationary(mf.KramersMoyal()).w_variance.item(), 4)  # 1/28
    0.0357
    """

    order: int = 2
    bounds: Bounds | None = None
    cells: PerPart[int] | Sequence[int] | None = None
    diffusion: str = "raw"
    cross_check: bool = True

    _verbs = frozenset({"evolve", "stationary", "first_passage"})
    _gives = frozenset({"quantiles", "lags"})
    _most_components = MAX_COMPONENTS
    features = SMOOTH_AND_INDEPENDENT.union(_ONLY_ON_A_GRID)

    def __attrs_post_init__(self) -> None:
        self._convert(as_count, "order", least=2)
        self._convert(as_flag, "cross_check")
        self._convert(as_bounds, "bounds")
        self._convert(settings.as_cells, "cells")
        if self.diffusion not in ("raw", "central"):
            raise ModelError(f"diffusion must be 'raw' or 'central'; got {self.diffusion!r}.")
        if self.order > 2 and (self.bounds or self.cells or self.diffusion != "raw"):
            raise ModelError(
                f"Order {self.order} is a series, with no grid. Leave out bounds, cells and "
                "diffusion, or use order 2."
            )

    def _truncation(self, request: Request) -> Truncation:
        return attrs.evolve(Truncation.of(self.order - 2, request), jumps=self.order)

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        reasons = super()._refusals(problem, request)
        if problem.averages:
            reasons.append("An averaged part starts at gain 1, which no diffusion describes.")
        if self.order == 2:
            return reasons + settings.reasons_to_refuse(
                "KramersMoyal", FokkerPlanck, self.cells, problem, request
            )
        name = "KramersMoyal above order 2"
        present = features(problem)
        reasons += [f"{name} cannot treat {x.value}." for x in _ONLY_ON_A_GRID if x in present]
        if request.verb == "first_passage":
            return [*reasons, f"{name} has no first_passage."]
        return reasons or self._truncation(request).reasons_to_refuse(name, problem, request)

    def _cost(self, problem: Problem, request: Request) -> float:
        """A rule of thumb; the numbers were found by trial."""
        stepping = 1.0 if request.steps is None else 3
        if request.lags is not None:
            stepping += problem.size**3 * (2 + len(request.lags) / 30)
        return (0.15 + 400 * average_cost(problem)) * on_a_grid(6, problem.size) * stepping

    def _solve(self, problem: Problem, request: Request) -> Law:
        if self.order > 2 and request.verb == "stationary":
            return equilibrium(problem, request, self._truncation(request), None)
        if self.order > 2:
            return transient(problem, request, self._truncation(request))
        bounds = limits(self.bounds, problem.layout)
        scheme = FokkerPlanck(Basins(problem, request, bounds, is_raw=self.diffusion == "raw"))
        return Refinement(scheme, settings.counts(self.cells, problem)).run()
