"""The master equation itself, for a state that moves continuously."""

from collections.abc import Sequence

import attrs

from masterflow._averaging import average_cost, has_lattice
from masterflow._cost import on_a_grid
from masterflow._grids import settings
from masterflow._grids.basins import Basins
from masterflow._grids.bounds import as_bounds, limits
from masterflow._grids.refinement import Refinement
from masterflow._model.inputs import as_flag
from masterflow._model.types import Bounds, PerPart
from masterflow._problem import BEYOND_A_CHAIN, Feature, Law, Problem, Propagator, Request
from masterflow._propagators.master_equation.scheme import Master


@attrs.frozen(slots=False, eq=False, repr=False, kw_only=True)
class MasterEquation(Propagator):
    """The true law in discrete time, on a grid (Leen 1998, equation 2.4).

    ``P(w, n + 1)`` is the integral of ``P(v, n) E delta(w - v - a Q(v, x))`` over v. It is
    projected on cubic splines, which keeps the mass and three moments of each step. A density may
    dip slightly below 0. The state has one or two components.

    Parameters
    ----------
    bounds
        A window, as ``{"w": (low, high)}``. By default it is chosen and checked.
    cells
        The cells along each axis. By default the grid is refined until it converges.
    cross_check
        Whether a small simulation checks the answer. It can only widen the uncertainty.

    References
    ----------
    T. K. Leen, Exact and perturbation solutions for the ensemble dynamics (1998), section 2.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
    >>> round(19 * model.stationary(mf.MasterEquation()).w_variance.item(), 6)
    1.0
    """

    bounds: Bounds | None = None
    cells: PerPart[int] | Sequence[int] | None = None
    cross_check: bool = True

    _verbs = frozenset({"evolve", "stationary", "first_passage"})
    _gives = frozenset({"quantiles", "lags"})
    _most_components = 2
    features = frozenset(Feature) - {Feature.SEVERAL_CHAINS, *BEYOND_A_CHAIN}

    def __attrs_post_init__(self) -> None:
        self._convert(as_bounds, "bounds")
        self._convert(settings.as_cells, "cells")
        self._convert(as_flag, "cross_check")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        reasons = super()._refusals(problem, request)
        if problem.averages:
            reasons.append("MasterEquation cannot treat an averaged part.")
        if problem.size <= 2 and has_lattice(problem.increment):
            reasons.append("The state moves on a lattice, so the law has no density.")
        return reasons + settings.reasons_to_refuse(
            "MasterEquation", Master, self.cells, problem, request
        )

    def _cost(self, problem: Problem, request: Request) -> float:
        """A rule of thumb; the numbers were found by trial."""
        points = on_a_grid(8, problem.size) * (4 if request.leaves else 1)
        building = (0.15 + 400 * average_cost(problem) * problem.batch) * points
        stepping = 1e-3 * request.last_step
        if not problem.is_steady:
            return 10 * building + stepping * points
        return building if problem.size == 1 else building + stepping  # a line is squared

    def _solve(self, problem: Problem, request: Request) -> Law:
        scheme = Master(Basins(problem, request, limits(self.bounds, problem.layout)))
        return Refinement(scheme, settings.counts(self.cells, problem)).run()
