"""Choose the quadrature by which the outputs of a random map are averaged over its sources.

Finite sources are summed, and sources that enter polynomially are integrated exactly. The others
get a tensor grid that is refined until it converges or, failing that, a lattice or Sobol points.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
import scipy

from masterflow._averaging.iterated import IteratedQuadrature, Samples
from masterflow._errors import UnsupportedError
from masterflow._expression import structure
from masterflow._expression.operations import Form
from masterflow._expression.scalars import whole_of
from masterflow._expression.switches import in_sign_form, switches
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Continuous, Finite, Flat, Gaussian

CONVERGED = 1e-9  # errors are relative to the mean absolute value of what is averaged
TOLERABLE = 2e-3  # a larger error gets a warning
GOOD_FOR_SOBOL = 3e-4
_MOST_EXACT_NODES, _MOST_GRID_NODES, _MOST_NUMBERS = 2**20, 2**17, 2**26
# Odd and even counts alternate, or a jump near the centre would look the same on every grid.
_GRID_COUNTS = (6, 9, 14, 21, 32, 49, 74, 111, 166, 251, 376, 565, 848, 1273)
_SOBOL_COUNTS, _SCRAMBLES = (2**11, 2**13, 2**15), 4
_LATTICES = range(4, 9)  # the dimensions in which a lattice beats both grids and Sobol points
_Sampler = Callable[[int, int], Quadrature | None]  # from a count and a seed
_MOST_SAMPLED = 2**22  # numbers in one scramble, past the smallest
MOST_SOURCES = 5_500  # the sparse grid for quadratics has two nodes for each, and must fit
_FOR_AN_OUTLIER = 16  # points of the other sources


@attrs.frozen(eq=False)
class Choice:
    """A quadrature with one row of nodes for each source, and its estimated relative error."""

    quadrature: Quadrature
    error: float
    is_sampled: bool = False


@attrs.frozen(eq=False, slots=False)
class AdaptiveQuadrature:
    """The candidate parts for products of up to ``power`` outputs of a map.

    They must converge for ``derivatives[k - 1]`` derivatives of the power k too: at a point of
    symmetry, any quadrature gets the mean right.
    """

    function: RandomMap
    power: int
    derivatives: Sequence[int] = ()
    most: int = _MOST_EXACT_NODES

    def choose(self, points: Floats) -> Choice:
        """The cheapest quadrature that has converged at these points, or else the best."""
        if (count := len(self.function.used)) > MOST_SOURCES:
            raise UnsupportedError(
                f"An average over {count:,} random numbers is past the limit of {MOST_SOURCES:,}."
            )
        self.check_tails(points)
        if self.exact:
            return Choice(self.exact, 0.0)
        best = self._refine_grid(points)
        if best and not self._sees_all(best, points):
            best = None
        if best and best.error < GOOD_FOR_SOBOL / 10:
            return best
        sampled = self._refine_lattice(points) or self._refine_sobol(points)
        if best and best.error < sampled.error:
            return best
        return self._in_the_tails(sampled, points) or sampled

    @functools.cached_property
    def _groups(self) -> tuple[list[int], list[int], list[int]]:
        """The used sources that are finite, that enter polynomially, and the rest."""
        used, rest = self.function.used, self.function.non_polynomial
        finite = [k for k, source in used.items() if isinstance(source, Finite)]
        continuous = [k for k in used if k not in finite]
        polynomial = [k for k in continuous if k not in rest]
        return finite, polynomial, [k for k in continuous if k in rest]

    @functools.cached_property
    def exact(self) -> Quadrature | None:
        """A quadrature with no error but rounding, if there is one."""
        _, polynomial, rest = self._groups
        if rest or any(type(self.function.used[k]) is Continuous for k in polynomial):
            return None
        return self._combine(self._exact_part(0), [])

    def _exact_part(self, count: int) -> Quadrature | None:
        """The finite and the polynomial sources."""
        used = self.function.used
        sums = [quadratures.atoms(x.probabilities) for x in used.values() if isinstance(x, Finite)]
        sizes = [len(quadrature.weights) for quadrature in sums]
        most = min(self.most, _MOST_NUMBERS // (len(used) + 1))
        most = max(most, 4 * max(sizes, default=0))
        _, grid = self.polynomial_part(count, most // math.prod(sizes))
        return quadratures.tensor([*sums, grid]) if grid and math.prod(sizes) <= most else None

    def polynomial_part(self, count: int, most: int) -> tuple[list[int], Quadrature | None]:
        """The sources that enter polynomially, and exact nodes for them, if so few are enough.

        SciPy's distributions get their moments from ``count`` nodes.
        """
        polynomial, used, degree_in = self._groups[1], self.function.used, self.function.degree
        sparse_levels = range(self.power * degree_in(set(polynomial)) // 2 + 1)
        lines = []
        for k in polynomial:
            own = self.power * degree_in({k})
            degrees = [min(2 * n + 1, own) for n in sparse_levels]
            if type(used[k]) is Continuous:
                fine = self._line(k, 4 * count)
                lines.append([quadratures.matching_moments(fine, degree) for degree in degrees])
            else:
                lines.append([self._line(k, degree // 2 + 1) for degree in degrees])
        return polynomial, quadratures.exact_to_degree(lines, most)

    def _line(self, k: int, count: int) -> Quadrature:
        source = self.function.used[k]
        assert isinstance(source, Continuous)
        if isinstance(source, Gaussian):
            return quadratures.gauss_hermite(count)
        if isinstance(source, Flat):
            return quadratures.gauss_legendre(count)
        return quadratures.tanh_sinh(source.quantile, source.upper_quantile, count)

    def _combine(
        self, exact_part: Quadrature | None, others: list[Quadrature]
    ) -> Quadrature | None:
        if exact_part is None:
            return None
        order = [k for group in self._groups for k in group]
        return self._for_all_sources(quadratures.tensor([exact_part, *others]), order)

    def _for_all_sources(self, quadrature: Quadrature, order: list[int]) -> Quadrature:
        nodes = np.zeros((len(self.function.sources), len(quadrature.weights)))
        nodes[np.array(order, int) - self.function.given] = quadrature.nodes
        return Quadrature(nodes, quadrature.weights)

    @functools.cached_property
    def _split_grids(self) -> list[Callable[[], Quadrature | None]]:
        """Where the data alone make a few sources jump or bend, grids that are split there."""
        function, rest = self.function, self._groups[2]
        if whole_of(function.program):
            return []
        program = in_sign_form(function.program, rest)
        found, masks = switches(program, rest), structure.dependencies(program)
        others = ~structure.mask_of(rest)
        if not found or any(masks[k] & others for k in found) or type(function) is not RandomMap:
            return []
        iterated = IteratedQuadrature(program, {k: function.continuous[k] for k in rest})

        def make(level: int) -> Quadrature | None:
            start = Samples(np.zeros(1, int), np.zeros((program.inputs, 1)), np.ones(1))
            _, rows, weights = iterated.expand(start, level)
            exact_part = self._exact_part(100 + 30 * level)
            if exact_part is None or len(exact_part.weights) * len(weights) > _MOST_EXACT_NODES:
                return None
            return self._combine(exact_part, [Quadrature(rows[rest], weights)])

        levels = range(max(iterated.levels, 2))
        is_small = not iterated.is_sampled and iterated.nodes(2) <= _MOST_EXACT_NODES
        return [functools.partial(make, level) for level in levels if is_small]

    def _grids(self) -> Iterator[Quadrature]:
        program, rest = self.function.program, self._groups[2]
        if self._split_grids:
            yield from (quadrature for make in self._split_grids if (quadrature := make()))
            return
        if len(rest) > math.log2(_MOST_EXACT_NODES):
            return
        if rest and set(rest) & structure.inputs_through(program, Form.JUMP):
            return  # Gauss quadratures can agree on a wrong value there
        for count in _GRID_COUNTS[2 if program.calls else 0 :]:
            exact_part, lines = self._exact_part(count), [self._line(k, count) for k in rest]
            if exact_part is None:
                return
            size = math.prod(len(quadrature.weights) for quadrature in [exact_part, *lines])
            if size > max(_MOST_GRID_NODES, min(100 * len(exact_part.weights), _MOST_EXACT_NODES)):
                return
            if quadrature := self._combine(exact_part, lines):
                yield quadrature

    def _refine_grid(self, points: Floats) -> Choice | None:
        previous, changes = None, []
        for quadrature in self._grids():
            moments, scale = self._moments(quadrature, points)
            if not np.isfinite(moments).all():  # such as 0/0 at the central node
                continue
            if previous:
                changes.append(relative(moments - previous[1], scale))
                if changes[-1] < CONVERGED:
                    return Choice(previous[0], changes[-1])
            previous = quadrature, moments
        return Choice(previous[0], max(changes[-2:])) if previous and len(changes) > 1 else None

    def _sees_all(self, grid: Choice, points: Floats) -> bool:
        """Grids agree if all step over a narrow bump. Sobol points are far closer together."""
        if not self._groups[2] or self._split_grids:
            return True
        means = AdaptiveQuadrature(self.function, 1)
        sampler, count = next(means._samplers()), 2**8 if self.function.program.calls else 2**11
        parts = [quadrature for seed in range(_SCRAMBLES) if (quadrature := sampler(count, seed))]
        sampled = np.array([means._moments(quadrature, points) for quadrature in parts])
        own, scale = means._moments(grid.quadrature, points)
        with np.errstate(invalid="ignore", over="ignore"):
            other, other_scale = sampled.mean(axis=0)
            allowed = 10 * np.ptp(sampled[:, 0], axis=0) + (3 * grid.error + 1e-5) * scale
            return not np.any((abs(other - own) > allowed) | (scale < 0.01 * other_scale))

    def sample(self, count: int, seed: int = 0, *, stretch: bool = True) -> Quadrature:
        """Sobol points for all sources at once; crowded into the tails, where that pays."""
        used = self.function.used
        quantiles = [x.quantile for x in used.values()]
        quadrature = quadratures.sobol(quantiles, count, seed, stretch=stretch and len(used) <= 3)
        nodes, weights = self._for_all_sources(quadrature, list(used))
        # An outlying row is given its own chance, whether or not a point fell on it.
        for k, (rows, chances) in self.function.outliers.items():
            own = np.tile(nodes[:, :_FOR_AN_OUTLIER], len(rows))
            copies = own.shape[1] // len(rows)
            own[k - self.function.given] = rows.repeat(copies)
            weights = weights * ~np.isin(nodes[k - self.function.given], rows)
            weights = weights * (1 - chances.sum()) / weights.sum()
            nodes = np.hstack([nodes, own])
            weights = np.append(weights, chances.repeat(copies) / copies)
        return Quadrature(nodes, weights)

    def _samplers(self) -> Iterator[_Sampler]:
        """Sobol points for the sources that need them, if the others are few enough to sum."""
        exact_part, rest = self._exact_part(100), [self.function.used[k] for k in self._groups[2]]
        if exact_part is None or len(exact_part.weights) > 8 or not rest:
            yield self.sample
            return
        quantiles = [source.quantile for source in rest]
        yield lambda count, seed: self._combine(
            exact_part, [quadratures.sobol(quantiles, count, seed, stretch=len(rest) <= 3)]
        )
        if len(rest) > 3 and all(isinstance(source, Gaussian) for source in rest):
            yield lambda count, seed: self._combine(
                exact_part, [quadratures.spherical_sobol(len(rest), count, seed)]
            )

    def _scrambled(self, sampler: _Sampler, count: int, points: Floats) -> Choice:
        parts = [part for seed in range(_SCRAMBLES) if (part := sampler(count, seed))]
        moments, scales = zip(*(self._moments(x, points) for x in parts), strict=True)
        with np.errstate(invalid="ignore", over="ignore"):
            scatter = np.std(moments, axis=0, ddof=1) / math.sqrt(_SCRAMBLES)
        error = relative(scatter, np.mean(scales, axis=0))
        return Choice(quadratures.pooled(parts), error, is_sampled=True)

    def _refine_lattice(self, points: Floats) -> Choice | None:
        """For a smooth function of several normal numbers."""
        rest, exact_part, choice = self._groups[2], self._exact_part(100), None
        is_normal = all(isinstance(self.function.used[k], Gaussian) for k in rest)
        if (
            len(rest) not in _LATTICES
            or not is_normal
            or not exact_part
            or exact_part.weights.size > 8
        ):
            return None

        def sampler(count: int, seed: int) -> Quadrature | None:
            return self._combine(exact_part, [quadratures.normal_lattice(len(rest), count, seed)])

        for count in _SOBOL_COUNTS:
            before, choice = choice, self._scrambled(sampler, count, points)
            if choice.error < GOOD_FOR_SOBOL / 10 or (before and choice.error > before.error / 3):
                break
        return choice if choice and choice.error < GOOD_FOR_SOBOL else None

    def _in_the_tails(self, choice: Choice, points: Floats) -> Choice | None:
        """Normal numbers that are drawn wider, if they find a branch that the choice never took."""
        function = self.function
        wide = [k - function.given for k in self._groups[2] if type(function.used[k]) is Gaussian]
        if not wide or not any(reads_data for _, reads_data in function.tests):
            return None
        width = 1 + 2 / math.sqrt(len(wide))  # the weights then cost a factor of 5 to 50 in samples

        def sampler(count: int, seed: int) -> Quadrature:
            nodes, weights = self.sample(count, seed, stretch=False)
            exponents = np.sum(nodes[wide] ** 2, axis=0) * (1 - width**2) / 2
            nodes[wide] *= width
            return Quadrature(nodes, scipy.special.softmax(exponents + np.log(weights)))

        other = self._scrambled(sampler, len(choice.quadrature.weights) // _SCRAMBLES, points)
        (own, _), (seen, scale) = (self._moments(x.quadrature, points) for x in (choice, other))
        noise = 5 * (choice.error + other.error) * (choice.error > CONVERGED)  # or none varied
        return other if relative(own - seen, scale) > noise + CONVERGED else None

    def rougher(self, choice: Choice, most: int) -> Quadrature:
        """One of its scrambles; or the finest grid with at most so many nodes."""
        nodes, weights = choice.quadrature
        if choice.is_sampled:
            own = slice(len(weights) // _SCRAMBLES)
            return Quadrature(nodes[:, own], weights[own] / weights[own].sum())
        grids = itertools.takewhile(lambda x: len(x.weights) <= most, self._grids())
        return [choice.quadrature, *grids][-1]

    def _refine_sobol(self, points: Floats) -> Choice:
        choices, sources = [], len(self.function.sources)
        counts = [n for k, n in enumerate(_SOBOL_COUNTS) if not k or n * sources <= _MOST_SAMPLED]
        for count, sampler in itertools.product(counts, self._samplers()):
            if (choice := self._scrambled(sampler, count, points)).error < GOOD_FOR_SOBOL:
                return choice
            choices += [choice] * (count == counts[-1])
        return min(choices, key=lambda choice: choice.error)

    def _moments(self, quadrature: Quadrature, points: Floats) -> tuple[Floats, Floats]:
        """The means of `_integrands`, and of their absolute values."""
        terms = self.power + sum(self._orders)
        sums = np.zeros((2, len(self.function.program.outputs), terms, len(points)))
        with np.errstate(invalid="ignore", over="ignore"):
            for piece in pieces(len(quadrature.weights), 2**19 // sums[0].size):
                values = self._integrands(points, quadrature.nodes[:, piece])
                weights = quadrature.weights[piece]
                sums += [values @ weights, abs(values) @ abs(weights)]
        return sums[0], sums[1]

    @functools.cached_property
    def _orders(self) -> list[int]:
        """The derivatives of each power that are watched."""
        given = [*self.derivatives, *[0] * self.power][: self.power]
        return [min(n, 1) for n in given] if self.function.is_opaque else given

    def _integrands(self, points: Floats, nodes: Floats) -> Floats:
        """Each output's powers, with derivatives in one direction: (output, term, point, node)."""
        function, order = self.function, max(self._orders)
        direction = np.sin(1.0 + np.arange(function.variables))
        if order and function.is_opaque:
            shift = 1e-3 * np.pad(direction, (0, function.fixed)) * np.maximum(abs(points), 1)
            here, near = (function.values(points + x, nodes) for x in (0, shift))
            series = np.stack([here, near - here], axis=1)
        else:
            series = function.series(points, nodes, order, direction)
        powers = [series]
        for k in range(1, self.power):
            terms = range(max(self._orders[k:]) + 1)
            product = [(powers[-1][:, : n + 1] * series[:, n::-1]).sum(axis=1) for n in terms]
            powers.append(np.stack(product, axis=1))
        return np.hstack([x[:, : n + 1] for x, n in zip(powers, self._orders, strict=True)])

    def check_tails(self, points: Floats) -> None:
        """Refuse if ``u * abs(output)**power`` does not fall as a source goes into its tail u."""
        tails, sources = np.array([1e-8, 1e-15]), self.function.used
        if self.function.arrays:  # the ends of each array stand for all of it
            pairs = [(self.function.owners[k], k) for k in sources]
            sources = {k: sources[k] for way in (1, -1) for k in dict(pairs[::way]).values()}
        for k, source in sources.items():
            is_harmless = isinstance(source, Gaussian | Flat) and k in self._groups[1]
            if is_harmless or not isinstance(source, Continuous):
                continue
            if not source.has_density:
                raise UnsupportedError(
                    "A discrete SciPy distribution has too many atoms to sum over.",
                    "Cut it off with Discrete.",
                )
            others = self._few_samples.nodes
            nodes = np.repeat(others, 4, axis=1)
            ends = np.concatenate([source.quantile(tails), source.upper_quantile(tails)])
            nodes[k - self.function.given] = np.tile(ends, others.shape[1])
            with np.errstate(invalid="ignore", over="ignore"):
                sizes = abs(self._integrands(points, nodes))
                largest = sizes.reshape(*sizes.shape[:3], -1, 2).max(axis=3)
                near, far = np.moveaxis(largest * tails, -1, 0)
            if np.any((far > near / 10) & (near > 0)):
                moment = {1: "mean", 2: "variance"}.get(self.power, f"moment {self.power}")
                raise UnsupportedError(
                    f"The data have so heavy a tail that a {moment} which this method needs is "
                    "infinite, or nearly so.",
                    "Use MonteCarlo with bins.",
                )

    @functools.cached_property
    def _few_samples(self) -> Quadrature:
        return self.sample(8)


def sobol_nodes(
    function: RandomMap, count: int, seed: int = 0, *, stretch: bool = True
) -> Quadrature:
    """Seeded points for all the sources of a map."""
    return AdaptiveQuadrature(function, 1).sample(count, seed, stretch=stretch)


def require_moments(function: RandomMap, power: int, points: Floats) -> None:
    """Refuse if a tail of the data makes this moment of an output infinite."""
    AdaptiveQuadrature(function, power).check_tails(points)


def relative(error: Floats, scale: Floats) -> float:
    """The largest ratio. Points where the function itself is not finite are left to the caller."""
    usable = np.isfinite(scale) & (scale > 0)
    return float(np.max(abs(error[usable]) / scale[usable], initial=0.0))


def agree(first: RandomMap, second: RandomMap) -> bool:
    """Whether two maps of the same inputs are finite and alike at seeded points of size 1."""
    points = np.random.default_rng(0).normal(size=(16, first.given))
    nodes = sobol_nodes(first, 16).nodes if first.used else np.zeros((len(first.sources), 1))
    one, other = (function.values(points, nodes) for function in (first, second))
    return bool(np.isfinite(one).all() and np.allclose(one, other, rtol=1e-6, atol=1e-4))
