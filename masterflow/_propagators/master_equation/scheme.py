"""The three verbs on one spline grid."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import attrs
import numpy as np
import scipy

from masterflow._averaging import Driver, EvenNodes
from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._grids.basins import Basins
from masterflow._grids.domain import Domain
from masterflow._grids.reader import Solution, has_rough_observable
from masterflow._grids.refinement import Plan, Scheme
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.stepping import Powers
from masterflow._numerics.matrices import factorised
from masterflow._problem import Diagnostic, Law, Passage, Uncertainty
from masterflow._propagators.master_equation.kernel import Kernel, Step, with_exit

LONGEST = 1e10  # steps; rounding errors grow in proportion
MAX_UNKNOWNS, MAX_SAMPLES, MAX_WORK = 200_000, 1e9, 3e11
_FORGETTING = 1e-13  # the chance that a step goes back to the start
_FEW_GAINS, _GAIN_RATIO, _KNOTS = 12, 1.4, 6
_MOST_DENSE = 1_200


class Master(Scheme):
    """The untruncated master equation."""

    plans: ClassVar = {1: Plan(5, 48, 3_200, 1.5, 3, 1e-4), 2: Plan(3.5, 20, 200, 1.5, 3, 5e-4)}

    def __init__(self, basins: Basins) -> None:
        super().__init__(basins)
        self.driver, self.is_split = Driver.of(self.problem.increment), False
        self.function = self.driver.function
        if self.request.leaves and basins.runs_off:
            raise UnsupportedError(
                "The drift runs off for ever, so the passage may never come.",
                "Bound each side in leaves.",
            )
        if self.request.leaves:
            self.function = with_exit(self.function, self.problem, self.request, basins.first_gains)

    def _points(self, domain: Domain) -> int:
        cells = [x.cells + 3 for x in domain]
        return math.prod(cells) * (4 if len(cells) == 1 else 1) * self.driver.chain.size

    def nodes(self, domain: Domain) -> EvenNodes:
        """The data are refined with the grid, or the density would get worse."""
        cells = max(x.cells * min(8 / x.length, 1) for x in domain) * len(domain)
        budget = 3e6 * (cells / 48) ** 3 / self._points(domain) / len(domain)
        is_fine = self.request.axes or has_rough_observable(self.request)
        smooth = 0.7 / len(domain) ** 3 if self.request.leaves else 0.2 / len(domain)
        share = 2 if is_fine else smooth
        share *= 2 if len(self.function.continuous) == 1 else 1
        return EvenNodes(self.function, int(cells * share) + 12, int(budget) + 1)

    @functools.cached_property
    def gains(self) -> Floats:
        """As (step, component); one row if they are constant."""
        is_constant = None not in self.problem.rates
        steps = 1 if is_constant or self.request.steps is None else max(self.request.steps[-1], 1)
        return self.problem.gains(np.arange(steps))[:, self.problem.layout.owners]

    @functools.cached_property
    def builds(self) -> tuple[int, bool]:
        """At how many gains a step is worked out, and whether those are all that occur."""
        logs = np.log(np.maximum(np.unique(self.gains, axis=1), self.gains.max() * 1e-9 + 1e-300))
        spans, distinct = np.ptp(logs, axis=0), len(np.unique(self.gains, axis=0))
        table = _KNOTS ** np.count_nonzero(spans) * (1 + spans.sum() / np.log(_GAIN_RATIO) / _KNOTS)
        return int(min(distinct, table)), bool(distinct <= table + _FEW_GAINS)

    def can_afford(self, domain: Domain) -> bool:
        nodes = self.nodes(domain)
        cost = len(domain) ** 2 + 6 * nodes.is_split
        samples = self._points(domain) * nodes.size * cost * self.builds[0]
        unknowns = math.prod(x.cells + 3 for x in domain) * self.driver.states
        steps = len(self.gains) * _KNOTS if len(self.gains) > 1 else min(self.basins.last, 3_000)
        return bool(samples < 1e8 and unknowns < 12_000 and steps * unknowns**1.6 < 1e10)

    def annotated(self, law: Law, domain: Domain) -> Law:
        if self.is_split:
            message = (
                f"Mass takes more than about {LONGEST:.0e} steps to settle or to pass between the "
                "wells, or never does. Their shares are not to be trusted."
            )
            law = attrs.evolve(law, sees_one_well=True).noting(Diagnostic("slow_mixing", message))
        # The nodes are refined with the grid, so its check covers them too.
        points, nodes = self.driver.paired(self.basins.typical, 8), self.nodes(domain)
        is_held = self.request.leaves or np.isfinite([self.problem.low, self.problem.high]).all()
        if not is_held and (share := nodes.beyond_reach(points)):
            missed = np.nan_to_num(2 * share * law.variance, posinf=np.inf)
            law = law.uncertain_by(Uncertainty(np.zeros(missed.shape), missed))
        return law.noting(quadrature_error=nodes.error(points))

    def require(self, law: Law) -> None:
        if law.passage and not 0 <= law.passage.mean <= LONGEST:
            raise UnsupportedError(
                f"The passage takes more than about {LONGEST:.0e} steps, or may never come, which "
                "is past the precision of MasterEquation.",
            )

    def solve(self, domain: Domain) -> Solution:
        unknowns = math.prod(x.cells + 3 for x in domain) * self.driver.states
        nodes = self.nodes(domain)
        samples = self._points(domain) * nodes.size * self.builds[0]
        if unknowns > MAX_UNKNOWNS or samples > MAX_SAMPLES:
            raise UnsupportedError(
                f"The grid needs {unknowns:,} unknowns and {samples:.2g} "
                f"samples of Q; the limits are {MAX_UNKNOWNS:,} and {MAX_SAMPLES:.0e}.",
                "Use fewer cells.",
            )
        grid = _Grid(self, Kernel(self.problem, self.request, self.driver, domain), nodes)
        return {"evolve": grid.evolve, "stationary": grid.stationary}.get(
            self.request.verb, grid.passage
        )()


def _blend(gains: Floats) -> list[tuple[tuple[float, ...], float]]:
    """Gains from a fixed geometric table, with the weights that interpolate between them."""
    options = {}
    for gain in set(gains.tolist()):
        knots = _GAIN_RATIO ** (
            math.floor(math.log(gain or 1.0, _GAIN_RATIO)) + np.arange(_KNOTS) - _KNOTS // 2 + 1
        )
        weights = [math.prod((gain - y) / (x - y) for y in knots if y != x) for x in knots]
        options[gain] = list(zip(knots.tolist(), weights, strict=True)) if gain else [(0.0, 1.0)]
    blends = (dict(zip(options, x, strict=True)) for x in itertools.product(*options.values()))
    return [(tuple(x[g][0] for g in gains), math.prod(w for _, w in x.values())) for x in blends]


def _solution(law: Law, quartiles: Floats, edges: Floats) -> Solution:
    return Solution(law, quartiles, edges[:-1].reshape(-1, 2), float(edges[-1]))


class _Grid:
    """The equation on one grid."""

    def __init__(self, scheme: Master, kernel: Kernel, nodes: EvenNodes) -> None:
        self.scheme = scheme
        self.kernel = kernel
        self.request = scheme.request
        self.basins = scheme.basins
        self.origin = np.nan_to_num(self.request.measure(self.basins.centre[:, None])[:, 0])
        self.step = functools.lru_cache(maxsize=2 * _KNOTS**2)(
            lambda gains: kernel.step(nodes, np.array(gains), self.origin)
        )
        self.is_gone = ~self.request.is_inside(self.basins.states, 0.0)
        self.start = kernel.moments(self.basins.states, self.basins.mass * ~self.is_gone)
        self.edges = np.zeros(2 * scheme.problem.size + 1)  # the most that one step has held

    @property
    def _constant(self) -> Step:
        return self.step(tuple(self.scheme.gains[0]))

    def _one_step(self, coefficients: Floats, step: int, is_few: bool) -> tuple[Floats, Floats]:
        gains = self.scheme.gains[min(step, len(self.scheme.gains) - 1)]
        varying = np.where(self._never_changes, 0.0, gains)
        blend = [(tuple(gains), 1.0)] if is_few else _blend(varying)
        moments, edges = 0 * coefficients, 0 * self.edges
        for knots, weight in blend:
            own = self.step(tuple(np.where(self._never_changes, gains, knots)))
            spend(in_numpy(25, 0) + in_numpy(1, own.moments.nnz))
            moments += weight * (own.moments @ coefficients)
            edges += weight * (own.edges @ coefficients)
        return self.kernel.coefficients(moments), abs(edges)

    @functools.cached_property
    def _never_changes(self) -> Any:
        return np.ptp(self.scheme.gains, axis=0) == 0

    def _rows(self) -> Iterator[tuple[Floats, float]]:
        """The coefficients at each recorded step, and the mass held in that step."""
        steps, gains, size = self.request.steps, self.scheme.gains, len(self.start)
        assert steps is not None
        is_few = self.scheme.builds[1]
        cost = (self._constant.moments.nnz + 30 * size + 20_000) * (1 if is_few else _KNOTS)
        can_leap = len(gains) == 1 and size <= _MOST_DENSE and steps[-1] * cost > 2 * size**3
        if steps[-1] > 10 * LONGEST or (not can_leap and steps[-1] * cost > MAX_WORK):
            raise UnsupportedError(
                f"{steps[-1]:,} steps on this grid are past the limits of MasterEquation.",
                "Ask for fewer steps, or use stationary.",
            )
        powers = Powers(lambda: self.kernel.coefficients(self._constant.moments.toarray()))
        coefficients, now, held = self.kernel.coefficients(self.start), 0, 0.0
        for step in steps.tolist():
            while now < step:
                if can_leap and (count := min(step - now - 1, now // 2)) > 0:
                    coefficients, now = powers.apply(coefficients, count), now + count
                coefficients, edges = self._one_step(coefficients, now, is_few)
                now, held = now + 1, edges[:-1].sum()
                if now == step or not now % 16 or (edges > self.edges).any():
                    self.edges = np.maximum(self.edges, self.kernel.real(edges, coefficients))
            if not abs(coefficients) @ self.kernel.totals < 1e6:
                raise ConvergenceError(
                    f"The projection on the grid is unstable by step {now}: the rule spreads the "
                    "state too violently. Lower the gain."
                )
            if not self.request.leaves:
                coefficients = coefficients / (coefficients @ self.kernel.totals)
            yield coefficients, held

    def evolve(self) -> Solution:
        leaked = []

        def rows() -> Iterator[Floats]:
            for coefficients, held in self._rows():
                leaked.append(held)
                yield self.kernel.marginal(coefficients)

        law, quartiles = self.kernel.reader().read(rows())
        return _solution(attrs.evolve(law, leaked=np.array(leaked)), quartiles, self.edges)

    def _solver(self, forgetting: float) -> Any:
        """For ``(G - (1 - forgetting) T) c = u``: the visits, summed over all steps."""
        matrix = self.kernel.gram - (1 - forgetting) * self._constant.moments
        if matrix.nnz > 0.08 * matrix.shape[0] ** 2:
            spend(PRODUCT * matrix.shape[0] ** 3 / 2 + in_numpy(4, matrix.shape[0] ** 2))
            factors = scipy.linalg.lu_factor(matrix.toarray(), overwrite_a=True)
            return functools.partial(scipy.linalg.lu_solve, factors)
        if self.scheme.problem.size == 1:
            return factorised(matrix)
        spend(PRODUCT * matrix.shape[0] * matrix.nnz / 2)  # the fill on a plane, as measured
        return factorised(matrix, pivot=0.01)

    def stationary(self) -> Solution:
        """Abel's mean over time, from the start; and from each other well, which must agree."""
        kernel, solve = self.kernel, self._solver(_FORGETTING)
        starts = [kernel.moments(well[:, None], np.ones(1)) for well in self.basins.wells[1:8]]
        moments = np.transpose([self.start, *starts])
        for _ in range(2):
            coefficients = solve(moments)
            coefficients /= kernel.totals @ coefficients
            before, moments = moments, kernel.gram @ coefficients
        apart = np.hstack([before, moments]) - moments[:, :1]
        self.scheme.is_split = bool(abs(apart).sum(axis=0).max() > 5e-3)
        law, quartiles = kernel.reader().read([kernel.marginal(coefficients[:, 0])])
        edges = abs(self._constant.edges @ coefficients[:, 0])
        law = attrs.evolve(law, leaked=edges[:-1].sum(keepdims=True))
        return _solution(law, quartiles, kernel.real(edges, coefficients[:, 0]))

    @np.errstate(all="ignore")  # a passage that never comes is refused afterwards
    def passage(self) -> Solution:
        kernel, solve = self.kernel, self._solver(1e-16)
        visits = solve(self.start)
        mean = float(kernel.totals @ visits)
        square = 2 * kernel.totals @ solve(kernel.gram @ visits) - mean
        left, *sums = self._constant.exits @ visits
        gone = self.request.measure(self.basins.states[:, self.is_gone]) - self.origin[:, None]
        first, second = (
            np.reshape(sums, (2, -1)) + np.array([gone, gone**2]) @ self.basins.mass[self.is_gone]
        )
        share = left + self.basins.mass @ self.is_gone
        first, second = first / share, second / share
        edges = abs(self._constant.edges @ visits / max(abs(mean), 1.0))
        survival, leaked = None, edges[:-1].sum(keepdims=True)
        if self.request.steps is not None:
            survival, leaked = np.transpose([(kernel.totals @ x, own) for x, own in self._rows()])
        law = Law(
            mean=(self.origin + first)[None],
            variance=np.maximum(second - first**2, 0.0)[None],
            diverged=np.zeros(len(leaked)),
            leaked=leaked,
            passage=Passage(mean, max(square - mean**2, 0.0), 1.0, survival),
        )
        return _solution(
            law, np.zeros(0), np.append(kernel.real(edges, visits / max(abs(mean), 1.0))[:-1], 0)
        )
