"""The Fokker-Planck equation, as a scheme for the search for a grid."""

from typing import ClassVar

import attrs
import numpy as np

from masterflow._averaging import average
from masterflow._errors import UnsupportedError
from masterflow._grids.basins import Basins
from masterflow._grids.domain import Domain
from masterflow._grids.point_masses import recorded_steps
from masterflow._grids.scheme import GridSolution, Plan, Scheme
from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Problem
from masterflow._propagators.kramers_moyal.grid import DiffusionGrid, Stretch
from masterflow._propagators.kramers_moyal.neglected import CorrectedGrid

# All were found by trial.
_GAIN_DRIFT = 0.04  # of its logarithm, within a stretch that gets one gain
_FINAL_GAIN_DRIFT = 1e-3  # the same, just before a recorded step
_GOAL_OF_TRANSIENTS = 2.5e-4
_NEARLY_RANK_ONE = 0.01  # 1 - correlation**2 of the noise; the drift across it is then upwinded
_UPWIND_ORDER = 0.6  # the order of convergence in that case
_LEAP = 4  # root mean square steps, which few steps exceed
_AFFORDABLE_WORK = 4e6  # nodes times what each costs, in units of a stationary solve
_AFFORDABLE_NODES = 120_000
_AFFORDABLE_NODES_IN_TIME = 12_000  # for a transient on a line


def _stretches(problem: Problem, steps: list[int]) -> list[Stretch]:
    """Cut the steps where the gain has drifted; more finely just before a recorded step."""
    if None not in problem.rates or not any(steps):
        gains = problem.gains_at(0)
        return [Stretch(end, gains, gains**2) for end in steps]
    gains = problem.gains(np.arange(steps[-1]))
    travel = np.append(0.0, np.cumsum(abs(np.diff(np.log(gains + 1e-300), axis=0)).max(axis=1)))
    following = np.repeat(steps, np.diff(steps, prepend=0))  # the next recorded step, for each
    left = travel[following - 1] - travel
    # The last three stretches shrink by factors of 4.
    finer = np.log(np.clip(left / _FINAL_GAIN_DRIFT, 1, 64)) / np.log(4)
    stage = np.ceil(left / _GAIN_DRIFT + finer - 0.025)
    ends = np.union1d(steps, np.flatnonzero(np.diff(stage)) + 1).tolist()
    stretches = []
    for first, end in zip([0, *ends], ends, strict=False):
        own: Floats = gains[first : max(end, 1), problem.layout.owners]
        stretches.append(Stretch(end, own.mean(axis=0), (own**2).mean(axis=0)))
    return stretches


class FokkerPlanck(Scheme):
    """With the raw second moment of Q as its diffusion, or its covariance."""

    plans: ClassVar = {
        1: Plan(density=25, fewest=200, most=50_000, ratio=2, order=2, goal=1e-4),
        2: Plan(density=7, fewest=40, most=600, ratio=2, order=2, goal=1e-3),
    }

    def __init__(self, basins: Basins) -> None:
        super().__init__(basins)
        self.average = average(self.problem.summand, 2, basins.typical)
        if basins.arc:
            self._require_room_at_the_seam()
        self.stretches = _stretches(self.problem, recorded_steps(self.request))
        if self.request.verb == "evolve":
            self.plan = attrs.evolve(self.plan, goal=max(self.plan.goal, _GOAL_OF_TRANSIENTS))
        (noise,) = self.average.covariance(basins.wells[:1])
        if len(noise) > 1 and np.linalg.det(noise) <= _NEARLY_RANK_ONE * noise.diagonal().prod():
            self.plan = attrs.evolve(self.plan, order=_UPWIND_ORDER)

    def _require_room_at_the_seam(self) -> None:
        """A step may leap over a short arc that is outside `leaves`, as no diffusion does."""
        circle = np.append(self.problem.low, self.problem.high)
        points = np.reshape(self.basins.arc, (2, 1))
        squares = self.average.covariance(points)[:, 0] + self.average.mean(points) ** 2
        if (abs(points.T - circle) < _LEAP * self.basins.gains * np.sqrt(squares.T)).any():
            raise UnsupportedError(
                f"The bounds in leaves are within {_LEAP} steps of the ends of Periodic, so a step "
                "may wrap round past them, as a diffusion cannot."
            )

    def can_afford(self, domain: Domain) -> bool:
        nodes = domain.cells.prod()
        work = 1 + self.average.size / 30
        lags = () if self.request.lags is None else self.request.lags
        if times := len(self.stretches) + len(lags) * self.request.quantities.size:
            work += (30 + times / 4) * self.problem.size
        is_line_in_time = (self.request.verb == "evolve" or len(lags)) and self.problem.size == 1
        most = _AFFORDABLE_NODES_IN_TIME if is_line_in_time else _AFFORDABLE_NODES
        return bool(nodes * work < _AFFORDABLE_WORK and nodes < most)

    def solve(self, domain: Domain) -> GridSolution:
        return DiffusionGrid(self.basins, self.average, self.stretches, domain).solve()

    def with_own_errors(self, law: Law, domain: Domain, coarse: GridSolution) -> Law:
        found = self.average.check("Q and its square over the data")
        law = law.noting(*found, quadrature_error=self.average.error)
        grid = CorrectedGrid(self.basins, self.average, self.stretches, coarse.domain)
        return grid.with_neglected(law, coarse.law)
