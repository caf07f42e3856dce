"""Widen and refine a grid until the answer stops changing, and say so if it does not."""

import abc
import math
from collections.abc import Iterator
from typing import ClassVar

import attrs
import numpy as np

from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._grids.basins import NOTABLE_MASS, Basins, refitted
from masterflow._grids.changes import TOLERABLE, Change, change
from masterflow._grids.domain import Domain, End
from masterflow._grids.point_masses import PointMasses, joined
from masterflow._grids.reader import Solution
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Uncertainty

_WIDENINGS = (0.5, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 5.0)  # far out, these are factors of e
_RARE = 1e-8  # a chance per step that a simulation would hardly show


@attrs.frozen
class Plan:
    """How a scheme is refined. Counts of cells are along one axis."""

    density: float  # of the first grid, in cells a width
    fewest: int
    most: int
    ratio: float
    order: float  # the highest order of convergence that is believed
    goal: float


class Scheme(abc.ABC):
    """A discretisation of one request."""

    plans: ClassVar[dict[int, Plan]]  # by the number of components

    def __init__(self, basins: Basins) -> None:
        self.basins, self.problem, self.request = basins, basins.problem, basins.request
        self.plan = self.plans[self.problem.size]
        if self.request.verb == "evolve" and self.request.axes:  # early steps are spikes
            self.plan = attrs.evolve(self.plan, goal=1e-3)

    @abc.abstractmethod
    def solve(self, domain: Domain) -> Solution:
        """The answer on one grid."""

    @abc.abstractmethod
    def annotated(self, law: Law, domain: Domain) -> Law:
        """The answer on the last grid, with its quadrature error and the scheme's diagnostics."""

    def require(self, law: Law) -> None:  # noqa: B027
        """Refuse an answer that the scheme cannot stand by."""

    @abc.abstractmethod
    def can_afford(self, domain: Domain) -> bool:
        """Whether a finer grid than was asked for is worth its time."""


def _with_cells(domain: Domain, cells: list[int]) -> Domain:
    return [attrs.evolve(axis, cells=n) for axis, n in zip(domain, cells, strict=True)]


def _scaled(domain: Domain, ratio: float) -> Domain:
    return _with_cells(domain, [max(round(axis.cells * ratio), 4) for axis in domain])


def _held(domain: Domain, solution: Solution, kind: End) -> Floats:
    return np.where([[x is kind for x in axis.kinds] for axis in domain], solution.sides, 0.0)


def _bulk_grew(old: Solution, new: Solution) -> bool:
    before, after = (np.ptp(x.quartiles.reshape(-1, 3), axis=1) for x in (old, new))
    return bool((after > 1.15 * before).any())


class Refinement:
    """The search for a grid. ``cells`` is the user's count for each axis, or None."""

    coarse: tuple[Domain, Law]  # after `run`: the widened grid before it was refined, and its law

    def __init__(self, scheme: Scheme, cells: list[int] | None) -> None:
        self.scheme, self.plan, self.cells = scheme, scheme.plan, cells
        self.basins, self.request = scheme.basins, scheme.request

    def _first(self, domain: Domain) -> Domain:
        """With the cells of the coarsest grid."""
        plan = self.plan
        counts = [
            np.clip(plan.density * x.length, plan.fewest, plan.most / plan.ratio**2) for x in domain
        ]
        if self.cells:  # too few would not even find the law
            counts = [max(n / plan.ratio, plan.fewest) for n in self.cells]
        return _with_cells(domain, [max(round(n), 4) for n in counts])

    def _fit(self) -> tuple[Domain, Solution]:
        """Centre and scale the grid on the law that it finds."""
        domain = self._first(self.basins.domain())
        is_alone = self.request.verb == "stationary" and len(self.basins.wells) == 1
        for _ in range(6 if is_alone else 2):
            solution = self.scheme.solve(domain)
            if self.request.verb == "first_passage" or solution.held > 1e-3:
                return domain, solution
            pairs = zip(domain, solution.quartiles, strict=True)
            better = [refitted(axis, quartiles, is_alone=is_alone) for axis, quartiles in pairs]
            if not any(better):
                return domain, solution
            domain = self._first([new or old for new, old in zip(better, domain, strict=True)])
        return domain, self.scheme.solve(domain)

    def _widen(
        self, domain: Domain, solution: Solution, kind: End
    ) -> tuple[Domain, Solution, Change]:
        """Move the ends of one kind outwards until that changes nothing, or plainly never will."""
        last, spreading = Change(), 0
        for length in _WIDENINGS if kind is End.FREE else _WIDENINGS[2:3]:
            held = _held(domain, solution, kind)
            if self._is_tight(domain, solution, held.sum()):
                return domain, solution, Change()
            moves = held > 1e-3 * held.max()
            wider = [x.widened(length, own) for x, own in zip(domain, moves, strict=True)]
            if max(x.cells for x in wider) > self.plan.most or not self.scheme.can_afford(wider):
                unknown = Change(self._at_stake(domain, solution, held.sum()), "the law")
                return domain, solution, last or unknown
            other = self.scheme.solve(wider)
            before, last = last, change(self.request, solution.law, other.law)
            if solution.held < 1e-5 and last.size < self.plan.goal:
                break
            spreading += (has_grown := _bulk_grew(solution, other))
            if spreading > 2 + (other.held < 1e-4) and self.request.verb == "stationary":
                raise ConvergenceError(
                    "There is no stationary law: it spreads over any grid. Use evolve, or a Box."
                )
            domain, solution = wider, other
            if min(before.size, last.size) > 0.3 and other.held < 1e-9 and not has_grown:
                break
        return domain, solution, last

    def _is_tight(self, domain: Domain, solution: Solution, held: float) -> bool:
        """Whether so little is held that not even a high moment could feel it."""
        if not held or self.request.verb == "first_passage" or self.request.graph.outputs:
            return not held
        return self._at_stake(domain, solution, held) < 1e-2 * self.plan.goal

    def _at_stake(self, domain: Domain, solution: Solution, held: float) -> float:
        """The share of a variance that rests on the mass which is held in each step."""
        if self.request.verb == "first_passage":
            return held
        spans = np.array([np.ptp(x.ends) for x in domain])
        reach = (spans / np.maximum(np.ptp(solution.quartiles[:, -1], axis=1), 1e-300)).max()
        return float(held * self.basins.patience * min(reach, 1e100) ** 2)

    def _refine(
        self, domain: Domain, solution: Solution, walls: Change
    ) -> tuple[Domain, Solution, Change]:
        plan, before, error, first = self.plan, math.inf, None, domain[0].cells
        if self.cells and any(x.cells * 1.4 > n for x, n in zip(domain, self.cells, strict=True)):
            domain = _with_cells(domain, [round(n / plan.ratio) for n in self.cells])
            solution = self.scheme.solve(domain)
        while True:
            finer = _scaled(domain, plan.ratio)
            finer = _with_cells(domain, self.cells) if self.cells else finer
            ratio = min(new.cells / old.cells for new, old in zip(finer, domain, strict=True))
            try:
                domain, coarse, solution = finer, solution, self.scheme.solve(finer)
            except UnsupportedError:  # too large after all
                if error is None:
                    raise
                return domain, solution, error
            last = change(self.request, coarse.law, solution.law, moments=walls.size < 0.1)
            # What is left is a geometric series, whose ratio is known after two changes.
            falls = before / max(last.size, 1e-300) if before < math.inf else ratio**1.7
            ratio_of_changes = np.clip(falls, 1.3, ratio**plan.order)
            error = last.times(float(1 / (ratio_of_changes - 1)))
            before, finer = last.size, _scaled(domain, plan.ratio)
            is_minor_settled = error.minor < TOLERABLE or walls.minor > TOLERABLE
            is_settled = error.size < plan.goal and is_minor_settled
            is_last = max(x.cells for x in finer) > plan.most or not self.scheme.can_afford(finer)
            if domain[0].cells > 2 * first:  # fine enough to tell that more would be in vain
                self.scheme.require(solution.law)
            if self.cells or is_settled or is_last:
                return domain, solution, error

    def _require_held(self, domain: Domain, solution: Solution, most: float) -> None:
        if (
            held := _held(domain, solution, End.FREE).sum()
        ) > most and self.request.verb != "evolve":
            is_law = self.request.verb == "stationary"
            raise ConvergenceError(
                f"{'There is no stationary law' if is_law else 'The state may never leave'}: "
                f"however wide the grid, its edge holds a mass of {held:.2g}. Use evolve, or a Box."
            )

    def _settle(
        self, domain: Domain, solution: Solution
    ) -> tuple[Domain, Solution, Change, Change]:
        """The widened grid, and how its free ends and the user's bounds change the answer."""
        domain, solution, walls = self._widen(domain, solution, End.FREE)
        self._require_held(domain, solution, 1e-5 if walls.size > TOLERABLE else 1.0)
        try:
            return domain, solution, walls, self._widen(domain, solution, End.BOUND)[2]
        except (UnsupportedError, ConvergenceError):  # the rule may be undefined beyond the bounds
            return domain, solution, walls, Change(solution.held * self.basins.patience, "the law")

    def run(self) -> Law:
        """The answer, with its diagnostics."""
        domain, coarse, walls, bounds = self._settle(*self._fit())
        if self.request.wants_extent:  # the coarsest grid shows that, and the bins steer the rest
            return attrs.evolve(self._with_true_start(coarse.law), histogram=None)
        self.coarse = domain, coarse.law
        domain, solution, error = self._refine(domain, coarse, walls)
        is_new_tail = solution.held > 10 * coarse.held and not self.cells  # unseen on a coarse grid
        if is_new_tail and not self._is_tight(domain, solution, solution.held):
            before = _scaled(domain, 1 / self.plan.ratio)
            wider, coarse, walls, bounds = self._settle(before, self.scheme.solve(before))
            if wider is not before:
                self.coarse = wider, coarse.law
                domain, solution, error = self._refine(wider, coarse, walls)
        self._require_held(domain, solution, 1.0 if self.cells else NOTABLE_MASS)
        self.scheme.require(solution.law)
        cells = [axis.cells for axis in domain]
        errors = (x.uncertainty(solution.law) for x in (error, walls, bounds))
        law = self._with_true_start(solution.law.uncertain_by(*errors))
        if walls.size > TOLERABLE or walls.minor > TOLERABLE:
            law = law.at_least(**walls.unsettled(law))
        if solution.at_wall:  # it is smeared over the cells nearby
            law = law.at_least(mass=solution.at_wall)
        law = law.noting(*self._check(domain, solution, walls, bounds, error), cells=cells)
        grid = [[*map(float, x.ends)] for x in domain]
        law = self.scheme.annotated(law, domain).noting(grid=grid, grid_error=float(error.size))
        return law.uncertain_by(Uncertainty.relative(law, law.details["quadrature_error"]))

    def _check(
        self, domain: Domain, solution: Solution, walls: Change, bounds: Change, error: Change
    ) -> Iterator[Diagnostic]:
        yield from self.basins.check()
        is_law = self.request.verb == "stationary"
        if is_law and solution.held > _RARE and self.basins.overshoots(domain):
            yield Diagnostic(
                "metastable",
                f"A mass of {solution.held:.2g} a step jumps past the grid, and not far beyond it "
                "the steps overshoot until they diverge. The answer leaves that escape out.",
            )
        if walls.size > TOLERABLE or walls.minor > TOLERABLE:
            yield Diagnostic(
                "heavy_tail",
                f"However wide the grid, {walls.subject} still changes with it. The law has a "
                "heavy tail or runs away, and that moment may be infinite.",
            )
        if bounds.size > TOLERABLE or solution.held > NOTABLE_MASS:
            yield Diagnostic(
                "leaked",
                f"The edge of the grid holds a mass of {solution.held:.2g} a step, and changes "
                f"{bounds.subject or 'the law'}. Widen the bounds, or leave them out.",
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
                f"On {' x '.join(str(x.cells) for x in domain)} cells, the density or the survival "
                f"curve may be wrong by {error.shape:.1%}, to judge from a coarser grid. The law "
                "may be too narrow or too rough. Raise `cells`.",
            )

    def _with_true_start(self, law: Law) -> Law:
        """A grid blurs a point, but step 0 is known."""
        steps = self.request.steps
        if (
            self.request.verb != "evolve"
            or steps is None
            or steps[0]
            or self.basins.problem.start.continuous
        ):
            return law
        start = PointMasses(self.request, self.basins.states).law(self.basins.mass[None])
        if law.uncertainty:
            for error in attrs.astuple(law.uncertainty, recurse=False):
                if np.ndim(error):
                    error[0] = 0.0
        rows = joined([attrs.evolve(start, leaked=np.zeros(1)), law.rows(slice(1, None))])
        return attrs.evolve(rows, uncertainty=law.uncertainty)
