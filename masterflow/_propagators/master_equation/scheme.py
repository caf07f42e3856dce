"""The three verbs on a spline grid. In the terms of `projection`, a step is ``G c' = T c``."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import attrs
import numpy as np
import scipy

from masterflow._averaging import Driver, EvenNodes
from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._grids.basins import MOST_WELLS, Basins
from masterflow._grids.changes import TOLERABLE
from masterflow._grids.domain import Domain
from masterflow._grids.point_masses import Row, recorded_steps, with_passage
from masterflow._grids.reader import GAUSS_POINTS, has_rough_observable
from masterflow._grids.scheme import GridSolution, Plan, Scheme
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.stepping import Powers
from masterflow._numerics.matrices import factorised
from masterflow._problem import Diagnostic, Law, Passage, Uncertainty
from masterflow._problem.lags import with_autocovariance
from masterflow._propagators.master_equation.gain_table import KNOTS, GainTable
from masterflow._propagators.master_equation.projection import (
    ProjectedStep,
    SplineProjection,
    with_exit,
)

LONGEST = 1e10  # steps; rounding errors grow in proportion
MAX_UNKNOWNS = 200_000
MAX_SAMPLES = 1e9  # values of Q
MAX_WORK = 3e11  # entries of T times steps
_FORGETTING = 1e-13  # the chance that a step goes back to the start; far below 1 / LONGEST
# The rest were found by trial. The first three limit a grid that nobody asked for.
_AFFORDABLE_UNKNOWNS = 12_000
_AFFORDABLE_SAMPLES = 1e8  # values of Q
_AFFORDABLE_WORK = 1e10  # entries of T times steps; T has about unknowns**1.6
_LEAPING = 3_000  # steps; more cost no more, since they are taken by squaring
_MOST_DENSE = 1_200  # unknowns, up to which a step may be squared
_FILLED = 0.08  # with such a share of nonzero entries, a dense solve is quicker
_LOOKS = 16  # steps between two looks at the outermost cells, which are dear
_UNSTABLE = 1e6  # the summed size of the masses, of either sign


class Master(Scheme):
    """The untruncated master equation."""

    plans: ClassVar = {
        1: Plan(density=5, fewest=48, most=3_200, ratio=1.5, order=3, goal=1e-4),
        2: Plan(density=3.5, fewest=20, most=200, ratio=1.5, order=3, goal=5e-4),
    }

    def __init__(self, basins: Basins) -> None:
        super().__init__(basins)
        if self.request.leaves and basins.runs_off:
            raise UnsupportedError(
                "The drift runs off for ever, so the passage may never come.",
                "Bound each side in leaves.",
            )
        if self.problem.phases:  # its value jumps at the seam, so its moments converge slowly
            self.plan = attrs.evolve(self.plan, order=1)
        self.driver = Driver.of(self.problem.increment)
        self.function = self.driver.function
        if self.request.leaves:
            self.function = with_exit(self.function, basins)
        self.table = GainTable(self.problem, self.request.last_step)

    def _size(self, domain: Domain) -> tuple[EvenNodes, int, int]:
        """The nodes of the data, the number of unknowns, and that of the samples of Q.

        The data are refined with the grid, or the density would get worse. How many nodes they get
        for each cell was found by trial.
        """
        size = self.problem.size
        splines = int(np.prod(domain.cells + 3))
        points = splines * (GAUSS_POINTS if size == 1 else 1) * self.driver.chain.size
        cells = size * (domain.cells * np.minimum(8 / domain.lengths, 1)).max()  # across the bulk
        if self.request.axes or self.request.quantiles or has_rough_observable(self.request):
            share = 2.0
        else:
            share = 0.7 / size**3 if self.request.leaves else 0.2 / size
        if len(self.function.continuous) == 1:
            share *= 2
        budget = 3e6 * (cells / 48) ** 3 / points / size
        nodes = EvenNodes(self.function, int(cells * share) + 12, int(budget) + 1)
        return nodes, splines * self.driver.states, points * nodes.size * self.table.size

    def can_afford(self, domain: Domain) -> bool:
        nodes, unknowns, samples = self._size(domain)
        varying = len(self.table.gains)
        steps = varying * KNOTS if varying > 1 else min(self.basins.steps, _LEAPING)
        price = self.problem.size**2 + (6 if nodes.is_split else 0)  # of a sample; by trial
        return bool(
            samples * price < _AFFORDABLE_SAMPLES
            and unknowns < _AFFORDABLE_UNKNOWNS
            and steps * unknowns**1.6 < _AFFORDABLE_WORK
        )

    def solve(self, domain: Domain) -> GridSolution:
        nodes, unknowns, samples = self._size(domain)
        if unknowns > MAX_UNKNOWNS or samples > MAX_SAMPLES:
            raise UnsupportedError(
                f"The grid needs {unknowns:,} unknowns and {samples:.2g} samples of Q; the limits "
                f"are {MAX_UNKNOWNS:,} and {MAX_SAMPLES:.0e}.",
                "Use fewer cells.",
            )
        grid = _SplineGrid(SplineProjection(self.basins, self.driver, nodes, domain), self.table)
        solution: GridSolution = getattr(grid, self.request.verb)()
        return solution

    def require(self, law: Law) -> None:
        if law.passage and not 0 <= law.passage.mean <= LONGEST:
            raise UnsupportedError(
                f"The passage takes more than about {LONGEST:.0e} steps, or may never come, which "
                "is past the precision of MasterEquation.",
            )

    def with_own_errors(self, law: Law, domain: Domain, coarse: GridSolution) -> Law:
        """The nodes are refined with the grid, so only the tail past the last one is left."""
        nodes, _, _ = self._size(domain)
        points = self.driver.paired(self.basins.typical, 8)
        is_held = self.request.leaves or np.isfinite([self.problem.low, self.problem.high]).all()
        share = 0.0 if is_held else nodes.beyond_reach(points)
        if share:
            missed = np.nan_to_num(2 * share * law.variance, posinf=np.inf)
            law = law.uncertain_by(Uncertainty(np.zeros(missed.shape), missed))
        return law.noting(quadrature_error=nodes.error(points))


class _SplineGrid:
    """The equation on one grid, with a method for each verb."""

    def __init__(self, splines: SplineProjection, table: GainTable) -> None:
        self.splines = splines
        self.table = table
        self.basins = basins = splines.basins
        self.start = splines.moments(basins.states, basins.mass_inside)
        self.step = functools.lru_cache(maxsize=2 * KNOTS**2)(splines.step)
        self.first: ProjectedStep = self.step(*basins.gains)
        self.edges = np.zeros(len(self.first.edges))  # the most that one step has held

    def _one_step(self, coefficients: Floats, now: int) -> tuple[Floats, Floats]:
        """The next coefficients, and what the edges hold in this step."""
        moments = np.zeros(len(coefficients))
        edges = np.zeros(len(self.edges))
        for gains, weight in self.table.blend(now):
            step = self.step(*gains)
            spend(in_numpy(25, 0) + in_numpy(1, step.moments.nnz))
            moments += weight * (step.moments @ coefficients)
            edges += weight * (step.edges @ coefficients)
        return self.splines.coefficients(moments), abs(edges)

    def _can_square(self, last: int) -> bool:
        """Whether to compose the steps by squaring. Refuses a run that is too long either way."""
        size = len(self.start)
        work = last * (self.first.moments.nnz + 30 * size + 20_000)  # with the solve and the calls
        if self.table.is_interpolated.any():
            work *= KNOTS
        can_square = len(self.table.gains) == 1 and size <= _MOST_DENSE and work > 2 * size**3
        if last > 10 * LONGEST or (work > MAX_WORK and not can_square):
            raise UnsupportedError(
                f"{last:,} steps on this grid are past the limits of MasterEquation.",
                "Ask for fewer steps, or use stationary.",
            )
        return can_square

    def _rows(self) -> Iterator[Row]:
        """The coefficients at each recorded step, and the mass held in that step."""
        steps = recorded_steps(self.basins.request)
        if not steps:
            return
        splines = self.splines
        can_square = self._can_square(steps[-1])
        powers = Powers(lambda: splines.coefficients(self.first.moments.toarray()))
        coefficients = splines.coefficients(self.start)
        now = 0
        held = 0.0
        for step in steps:
            while now < step:
                if can_square:  # in parts, to see the mass at the edge on the way
                    count = min(step - now - 1, now // 2)
                    coefficients = powers.apply(coefficients, count)
                    now += count
                coefficients, edges = self._one_step(coefficients, now)
                now += 1
                held = edges[:-1].sum()
                if now == step or not now % _LOOKS or (edges > self.edges).any():
                    self.edges = np.maximum(self.edges, splines.without_ripple(edges, coefficients))
            if not abs(coefficients) @ splines.totals < _UNSTABLE:
                raise ConvergenceError(
                    f"The projection on the grid is unstable by step {now}: the rule spreads the "
                    "state too violently. Lower the gain."
                )
            if not self.basins.request.leaves:
                coefficients = coefficients / (coefficients @ splines.totals)
            yield coefficients, held

    def _read(self, rows: Iterable[Row]) -> GridSolution:
        splines = self.splines
        law, quartiles = splines.reader().read((splines.marginal(x), held) for x, held in rows)
        sides = self.edges[:-1].reshape(-1, 2)
        return GridSolution(splines.domain, law, sides, quartiles, self.edges[-1])

    def _held(self, coefficients: Floats) -> float:
        """The mass that the open ends hold in a step from this law. It sets `edges` too."""
        edges = abs(self.first.edges @ coefficients)
        self.edges = self.splines.without_ripple(edges, coefficients)
        return float(edges[:-1].sum())

    def _solver(self, forgetting: float) -> Any:
        """For ``(G - (1 - forgetting) T) c = u``: the visits, summed over all steps."""
        matrix = self.splines.gram - (1 - forgetting) * self.first.moments
        size = len(self.start)
        if matrix.nnz > _FILLED * size**2:
            spend(PRODUCT * size**3 / 2 + in_numpy(4, size**2))
            factors = scipy.linalg.lu_factor(matrix.toarray(), overwrite_a=True)
            return functools.partial(scipy.linalg.lu_solve, factors)
        if self.basins.problem.size == 1:
            return factorised(matrix)
        spend(PRODUCT * size * matrix.nnz / 2)  # the fill on a plane, as measured
        return factorised(matrix, pivot=0.01)

    def evolve(self) -> GridSolution:
        return self._read(self._rows())

    def _with_lags(self, law: Law, coefficients: Floats) -> Law:
        request = self.basins.request
        if request.lags is None:
            return law
        splines = self.splines
        step = self.first.moments
        powers = Powers(lambda: splines.coefficients(step.toarray()))
        can_square = self._can_square(int(request.lags[-1]))

        def advance(columns: Floats, count: int) -> Floats:
            if can_square:
                return powers.apply(columns, count)
            for _ in range(count):
                spend(in_numpy(10, 0) + in_numpy(columns.shape[1], step.nnz + 30 * len(columns)))
                columns = splines.coefficients(step @ columns)
            return columns

        readout, weighted = splines.deviations(coefficients)
        partners = request.quantities.partners
        return with_autocovariance(law, request.lags, partners, readout, weighted, advance)

    def stationary(self) -> GridSolution:
        """Abel's mean over time, taken twice. It must not depend on the well in which it starts."""
        splines = self.splines
        solve = self._solver(_FORGETTING)
        others = self.basins.wells[1:MOST_WELLS, :, None]
        moments = np.transpose([self.start, *(splines.moments(x, np.ones(1)) for x in others)])
        means = []
        for _ in range(2):
            coefficients = solve(moments)
            coefficients /= splines.totals @ coefficients
            moments = splines.gram @ coefficients
            means.append(moments)
        solution = self._read([(coefficients[:, 0], self._held(coefficients[:, 0]))])
        solution = solution._replace(law=self._with_lags(solution.law, coefficients[:, 0]))
        if not abs(np.hstack(means) - moments[:, :1]).sum(axis=0).max() > TOLERABLE:
            return solution
        message = (
            f"Mass takes more than about {LONGEST:.0e} steps to settle or to pass between the "
            "wells, or never does. Their shares are not to be trusted."
        )
        law = attrs.evolve(solution.law, sees_one_well=True)
        return solution._replace(law=law.noting(Diagnostic("slow_mixing", message)))

    @np.errstate(all="ignore")  # a passage that never comes is refused afterwards
    def first_passage(self) -> GridSolution:
        """With the visits ``N p`` from p, ``E T = sum N p`` and ``E T**2 = 2 sum N N p - E T``."""
        splines = self.splines
        basins = self.basins
        solve = self._solver(1e-16)  # as little as keeps the matrix regular
        visits = solve(self.start)
        mean = float(splines.totals @ visits)
        square = 2 * splines.totals @ solve(splines.gram @ visits) - mean
        is_gone = basins.mass > basins.mass_inside  # from the start
        gone = basins.request.measure(basins.states[:, is_gone]) - splines.origin
        at_once = np.vstack([np.ones(is_gone.sum()), gone, gone**2]) @ basins.mass[is_gone]
        sums = self.first.exits @ visits + at_once
        first, second = np.reshape(sums[1:] / sums[0], (2, 1, -1))
        variance = np.maximum(second - first**2, 0.0)
        law = Law(mean=splines.origin.T + first, variance=variance, diverged=np.zeros(1))
        held = self._held(visits / max(abs(mean), 1.0))
        sides = self.edges[:-1].reshape(-1, 2)
        passage = Passage(mean, max(square - mean**2, 0.0), 1.0)
        curve = ((splines.totals @ x, leaked) for x, leaked in self._rows())
        return GridSolution(splines.domain, with_passage(law, passage, held, curve), sides)
