"""Widen and refine a grid until the answer stops changing, and say so if it does not.

There are three stages. A coarse grid is *fitted* to the law that it finds. Its open ends are
*widened* until the mass that they hold has no effect. Then its cells are *refined*, and the error
that is left is estimated from the last changes (Richardson, 1911).
"""

import math
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._grids.basins import NOTABLE_MASS
from masterflow._grids.changes import TOLERABLE, Change, change
from masterflow._grids.domain import Core, Domain, End, GridAxis
from masterflow._grids.scheme import GridSolution, Scheme
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Diagnostic, Law, Uncertainty

_GAUSSIAN_SPREAD = 1.35  # its interquartile range, in standard deviations
# All the rest were found by trial. Lengths are in the coordinate of an axis: widths near the law,
# and factors of e far from it. Masses are those that the edge holds in one step.
_FITTING = (0.5, 3.5)  # the interquartile range of a lone law, on an axis that suits it
_UNRESOLVED = 0.25  # a smaller range gets a core of its own
_CUT_OFF = 1e-3  # a mass with which the quartiles are those of the grid, not of the law
_WIDENINGS = {End.FREE: (0.5, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 5.0), End.BOUND: (1.0,)}
_LESSER_END = 1e-3  # an end that holds this share of what another holds is not moved
_SMALL_MASS = 1e-5  # with more, widening goes on even if it changes nothing
_SPREADING = 1.15  # growth of the interquartile range with the grid
_DIVERGING = 0.3  # two such changes in a row show an infinite moment, if the edge is in a far tail
_RARE = 1e-8  # a mass that a simulation would hardly show
_FAR_TAIL = 1e-9  # a mass
_NO_MOMENTS = 0.1  # if widening changes them by this much, refining cannot settle them
_NEW_TAIL = 10  # growth of the held mass with refinement
_FIRST_ORDER = 1.7  # of convergence, while there is only one change to go by
_SLOWEST = 1.3  # the least ratio of two successive changes that is believed
_WIDEST_RATIO = 1.4  # the user's cells must be so many times those that they are checked against


def _fitted(axis: GridAxis, quartiles: Floats, *, is_alone: bool) -> GridAxis:
    """An axis that suits a law with these quartiles, which may be this one.

    With ``is_alone`` the cores describe nothing but that one law, and are replaced.
    """
    low, middle, high = quartiles
    if not high > low:
        return axis
    length = np.ptp(axis.index(quartiles))
    core = Core(middle, middle, (high - low) / _GAUSSIAN_SPREAD)
    if is_alone and not _FITTING[0] < length < _FITTING[1]:
        scaled = middle + (axis.ends - middle) * core.width / min(x.width for x in axis.cores)
        ends = np.where(axis.kinds == End.FREE, scaled, axis.ends)
        return attrs.evolve(axis, cores=[core]).ending_at(ends)
    return attrs.evolve(axis, cores=[*axis.cores, core]) if length < _UNRESOLVED else axis


class Refinement:
    """The search for a grid. ``cells`` is the user's count for each axis, or None."""

    def __init__(self, scheme: Scheme, cells: Integers | None) -> None:
        self.scheme = scheme
        self.cells = cells
        self.plan = scheme.plan
        self.basins = scheme.basins
        self.request = scheme.request

    def _coarsest(self, domain: Domain) -> GridSolution:
        plan = self.plan
        if not np.isfinite(domain.lengths).all():
            raise UnsupportedError(
                "Q has no finite mean square, from which a grid takes its width."
            )
        if self.cells is None:
            cells = np.minimum(plan.density * domain.lengths, plan.most / plan.ratio**2)
        else:
            cells = self.cells / plan.ratio
        # Fewer would not even find the law.
        return self.scheme.solve(domain.with_cells(np.maximum(cells, plan.fewest)))

    def _is_allowed(self, domain: Domain) -> bool:
        return domain.cells.max() <= self.plan.most and self.scheme.can_afford(domain)

    def _fit(self) -> GridSolution:
        """Centre and scale the grid on the law that it finds."""
        solution = self._coarsest(self.basins.domain())
        is_alone = self.request.verb == "stationary" and len(self.basins.wells) == 1
        is_alone &= not self.basins.problem.phases  # whose quartiles may lie across the seam
        for _ in range(6 if is_alone else 2):
            if self.request.leaves or solution.held > _CUT_OFF:
                break
            pairs = zip(solution.domain.axes, solution.quartiles, strict=True)
            better = Domain([_fitted(axis, x, is_alone=is_alone) for axis, x in pairs])
            if better == solution.domain:
                break
            solution = self._coarsest(better)
        return solution

    def _at_stake(self, solution: GridSolution, held: float) -> float:
        """The share of a variance that rests on the mass which is held in each step."""
        if self.request.leaves:
            return held
        reach = np.ptp(solution.domain.ends, axis=1) / np.maximum(solution.spreads, 1e-300)
        return float(held * self.basins.duration * min(reach.max(), 1e100) ** 2)

    def _is_wide_enough(self, solution: GridSolution, held: float) -> bool:
        """Whether so little is held that no moment could feel it. An observable may feel any."""
        if self.request.leaves or self.request.graph.outputs:
            return not held
        return self._at_stake(solution, held) < self.plan.goal / 100

    def _widen(self, solution: GridSolution, kind: End) -> tuple[GridSolution, Change]:
        """Move the ends of one kind outwards until that changes nothing, or plainly never will."""
        last = Change()
        spreadings = 0
        for length in _WIDENINGS[kind]:
            held = solution.held_at(kind)
            if self._is_wide_enough(solution, held.sum()):
                return solution, Change()
            pairs = zip(solution.domain.axes, held > _LESSER_END * held.max(), strict=True)
            domain = Domain([axis.widened(length, moves) for axis, moves in pairs])
            if not self._is_allowed(domain):
                return solution, last if last.gap else Change(self._at_stake(solution, held.sum()))
            wider = self.scheme.solve(domain)
            before = last
            last = change(self.basins, solution.law, wider.law)
            if solution.held < _SMALL_MASS and last.size < self.plan.goal:
                break
            has_spread = bool((wider.spreads > _SPREADING * solution.spreads).any())
            spreadings += has_spread
            # On a coarse grid that holds little at its edge, once more may be an accident.
            allowed = 3 if wider.held < NOTABLE_MASS else 2
            if spreadings > allowed and self.request.verb == "stationary":
                raise ConvergenceError(
                    "There is no stationary law: it spreads over any grid. Use evolve, or a Box."
                )
            solution = wider
            diverges = min(before.size, last.size) > _DIVERGING and wider.held < _FAR_TAIL
            if diverges and not has_spread:
                break
        return solution, last

    def _require_held(self, solution: GridSolution, most: float) -> None:
        held = solution.held_at(End.FREE).sum()
        if held > most and self.request.verb != "evolve":
            finding = (
                "The state may never leave" if self.request.leaves else "There is no stationary law"
            )
            raise ConvergenceError(
                f"{finding}: however wide the grid, its edge holds a mass of {held:.2g}. Use "
                "evolve, or a Box."
            )

    def _widened(self, solution: GridSolution) -> tuple[GridSolution, Change, Change]:
        """The answer on a wide grid, and how its free ends and the user's bounds change it."""
        solution, tails = self._widen(solution, End.FREE)
        if tails.size > TOLERABLE:
            self._require_held(solution, _SMALL_MASS)
        try:
            _, bounds = self._widen(solution, End.BOUND)
        except (UnsupportedError, ConvergenceError):  # the rule may be undefined beyond the bounds
            bounds = Change(solution.held * self.basins.duration)
        # An end at which the rule stops being defined cannot move, and so shows no change.
        domain = solution.domain
        is_stuck = domain.ends == [axis.limits for axis in domain.axes]
        stuck = solution.sides[is_stuck].sum() * self.basins.duration
        return solution, tails, Change(stuck) if stuck > bounds.size else bounds

    def _compare(
        self, coarse: GridSolution, fine: GridSolution, tails: Change, before: float
    ) -> tuple[float, Change]:
        """The size of the change between two grids, and the error that is left on the finer one.

        Further changes are a geometric series, whose ratio is known from the one ``before``.
        """
        last = change(self.basins, coarse.law, fine.law, moments=tails.size < _NO_MOMENTS)
        ratio = (fine.domain.cells / coarse.domain.cells).min()
        falls = before / max(last.size, 1e-300) if before < math.inf else ratio**_FIRST_ORDER
        falls = float(np.clip(falls, _SLOWEST, ratio**self.plan.order))
        return last.size, last.times(1 / (falls - 1))

    def _refine(self, solution: GridSolution, tails: Change) -> tuple[GridSolution, Change]:
        """The answer on the finest grid that it needs or can have, and its error."""
        plan = self.plan
        domain = solution.domain
        if self.cells is not None:
            if (domain.cells * _WIDEST_RATIO > self.cells).any():
                solution = self.scheme.solve(domain.with_cells(self.cells / plan.ratio))
            fine = self.scheme.solve(domain.with_cells(self.cells))
            return fine, self._compare(solution, fine, tails, math.inf)[1]
        size = math.inf
        fine = self.scheme.solve(domain.with_cells(domain.cells * plan.ratio))
        while True:
            size, error = self._compare(solution, fine, tails, size)
            solution = fine
            if fine.domain.cells[0] > 2 * domain.cells[0]:  # now it can tell if more is in vain
                self.scheme.require(fine.law)
            is_minor_settled = error.minor < TOLERABLE or tails.minor > TOLERABLE
            finer = domain.with_cells(fine.domain.cells * plan.ratio)
            if (error.size < plan.goal and is_minor_settled) or not self._is_allowed(finer):
                return solution, error
            try:
                fine = self.scheme.solve(finer)
            except UnsupportedError:  # too large after all
                return solution, error

    def run(self) -> Law:
        """The answer, with its uncertainty and its diagnostics."""
        coarse, tails, bounds = self._widened(self._fit())
        if self.request.wants_extent:  # the coarsest grid shows that, and the bins steer the rest
            return coarse.law
        fine, error = self._refine(coarse, tails)
        if self.cells is None:
            if fine.held > _NEW_TAIL * coarse.held and not self._is_wide_enough(fine, fine.held):
                # The coarse grid did not see this tail.
                before = self.scheme.solve(
                    fine.domain.with_cells(fine.domain.cells / self.plan.ratio)
                )
                wider, tails, bounds = self._widened(before)
                if wider is not before:
                    coarse = wider
                    fine, error = self._refine(coarse, tails)
            self._require_held(fine, NOTABLE_MASS)
        self.scheme.require(fine.law)
        law = fine.law.uncertain_by(*(x.uncertainty(fine.law) for x in (error, tails, bounds)))
        if law.slack is not None:
            law = law.at_least(quantiles=law.errors.quantiles + law.slack.max(axis=1))
        if self.basins.is_start_exact and law.uncertainty:
            for errors in attrs.astuple(law.uncertainty, recurse=False):
                if np.ndim(errors):
                    errors[0] = 0.0
        if tails.is_notable:
            law = tails.with_infinite_moments(law)
        law = law.at_least(mass=fine.at_wall)  # it is smeared over the cells nearby
        law = law.noting(
            *self._check(fine, tails, bounds, error),
            cells=fine.domain.cells.tolist(),
            grid=fine.domain.ends.tolist(),
            grid_error=error.size,
        )
        law = self.scheme.with_own_errors(law, fine.domain, coarse)
        return law.uncertain_by(Uncertainty.relative(law, law.details["quadrature_error"]))

    def _check(
        self, solution: GridSolution, tails: Change, bounds: Change, error: Change
    ) -> Iterator[Diagnostic]:
        yield from self.basins.check()
        # A raw diffusion has a heavy tail of its own. If the rule compiles, the judge can tell.
        is_real_tail = not self.basins.is_raw or self.basins.problem.increment_graph.program.calls
        may_jump_out = self.request.verb == "stationary" and solution.held > _RARE
        if is_real_tail and may_jump_out and self.basins.overshoots(solution.domain):
            yield Diagnostic(
                "metastable",
                f"A mass of {solution.held:.2g} a step jumps past the grid, and not far beyond it "
                "its steps overshoot until they diverge. The answer leaves that escape out.",
            )
        if tails.is_notable:
            yield Diagnostic(
                "heavy_tail",
                "However wide the grid, the answer still changes with it. The law has a heavy tail "
                "or runs away. Moments that may be infinite have the uncertainty inf.",
            )
        if bounds.size > TOLERABLE or solution.held > NOTABLE_MASS:
            yield Diagnostic(
                "leaked",
                f"The edge of the grid holds a mass of {solution.held:.2g} a step, and changes the "
                "answer. Widen the bounds, or leave them out. If the rule is undefined beyond that "
                "edge, use MonteCarlo.",
            )
        if solution.at_wall > NOTABLE_MASS and self.request.axes:
            yield Diagnostic(
                "mass_on_wall",
                f"A mass of {solution.at_wall:.2g} collects on a wall. No density can show it, so "
                "cells near the wall are doubtful.",
            )
        if not error.shape <= TOLERABLE:
            yield Diagnostic(
                "coarse_grid",
                f"On {' x '.join(map(str, solution.domain.cells))} cells, the density or the "
                f"survival curve may be wrong by {error.shape:.1%}, to judge from a coarser grid. "
                "The law may be too narrow or too rough. Raise `cells`.",
            )
