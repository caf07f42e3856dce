"""Choose one set of nodes for the sources of a map, which then serves every state.

Finite sources are summed, and sources that enter polynomially are integrated exactly. The others,
the *curved* ones, get a tensor grid that is refined until it converges. Failing that they are
sampled by randomised quasi-Monte Carlo, whose error shows in the scatter of a few scrambles.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from masterflow._averaging.integrand import CONVERGED, GOOD_FOR_SOBOL, Integrand, relative
from masterflow._averaging.iterated import IteratedQuadrature
from masterflow._averaging.nodes import (
    DEFAULT_COUNT,
    MOST_NODES,
    MOST_STRETCHED,
    completed,
    exact_nodes,
    exact_part,
    line,
    sobol_nodes,
)
from masterflow._errors import UnsupportedError
from masterflow._expression import structure
from masterflow._expression.operations import Form
from masterflow._expression.scalars import whole_of
from masterflow._expression.switches import in_sign_form, switches
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._sources import Gaussian
from masterflow._sources.random_map import RandomMap

MOST_SOURCES = 5_500  # the sparse grid for quadratics has two nodes for each, and must fit
ROUGH_NODES = 2**14  # of the cheaper quadrature that a choice offers

# Odd and even counts alternate, or a jump near the centre would look the same on every grid.
_GRID_COUNTS = (6, 9, 14, 21, 32, 49, 74, 111, 166, 251, 376, 565, 848, 1273)
_MOST_GRID_SOURCES = 7  # with more, the coarsest grid is past MOST_NODES
_MOST_GRID_NODES = 2**17  # with the exact part
_FEW_GRID_NODES = 100  # without it; a grid this coarse may have MOST_NODES with it

_SCRAMBLES = 4
_SAMPLED_COUNTS = (2**11, 2**13, 2**15)  # points in one scramble
_UNTRACED_COUNT = 2**8  # in one scramble that only checks a grid, where each point calls Python
_MOST_SAMPLED = 2**22  # numbers in one scramble, past the smallest
_FEW_EXACT_NODES = 8  # with more in the exact part, its sources are sampled too
_LATTICE_DIMENSIONS = range(4, 9)  # in which a lattice beats both grids and Sobol points
_BEATS_SOBOL = GOOD_FOR_SOBOL / 10  # an error at which nothing else is tried

_Sampler = Callable[[int, int], Quadrature]  # from a count and a seed


@attrs.frozen(eq=False)
class Choice:
    """A quadrature with its estimated relative error, and perhaps a cheaper one of its kind."""

    quadrature: Quadrature
    error: float = 0.0
    rough: Quadrature | None = None
    is_exact: bool = False
    is_sampled = False


@attrs.frozen(eq=False, kw_only=True)
class _Scrambles(Choice):
    """Independent sets of points, pooled; with what they found for the `Integrand`."""

    means: Floats
    standard_errors: Floats
    scale: Floats  # the means of the absolute values
    is_sampled = True


def choose(integrand: Integrand) -> Choice:
    """The cheapest quadrature that has converged, or else the best."""
    function = integrand.function
    if len(function.used) > MOST_SOURCES:
        raise UnsupportedError(
            f"An average over {len(function.used):,} random numbers is past the limit of "
            f"{MOST_SOURCES:,}."
        )
    integrand.require_finite()
    if exact := exact_nodes(function, integrand.power):
        return Choice(exact, is_exact=True)
    grid = _best_grid(integrand)
    if grid and grid.error < _BEATS_SOBOL:
        return grid
    sampled = _best_lattice(integrand) or _best_sobol(integrand)
    if grid and grid.error < sampled.error:
        return grid
    return _with_rare_branches(integrand, sampled)


def _best_grid(integrand: Integrand) -> Choice | None:
    if iterated := _split_by_data(integrand.function):
        return _refined(integrand, _split_grids(integrand, iterated))
    grid = _refined(integrand, _gauss_grids(integrand))
    return None if grid and _misses_a_bump(integrand, grid) else grid


def _split_by_data(function: RandomMap) -> IteratedQuadrature | None:
    """Where a few curved sources alone make the map jump or bend: the way to split them there."""
    # The program of a subclass only shows the structure of its values.
    if whole_of(function.program) or type(function) is not RandomMap:
        return None
    program = in_sign_form(function.program, function.curved)
    found = switches(program, function.curved)
    masks = structure.dependencies(program)
    others = ~structure.mask_of(function.curved)
    if not found or any(masks[k] & others for k in found):
        return None
    iterated = IteratedQuadrature(program, function.curved)
    return None if iterated.is_sampled or iterated.size(2) > MOST_NODES else iterated


def _split_grids(integrand: Integrand, iterated: IteratedQuadrature) -> Iterator[Quadrature]:
    function = integrand.function
    for level in range(max(iterated.levels, 2)):
        # The count grows too, so that the change shows any error in the moments of SciPy's laws.
        exact = exact_part(function, integrand.power, count=DEFAULT_COUNT + 30 * level)
        nodes, weights = iterated.quadrature(level)
        if exact and len(exact.weights) * len(weights) <= MOST_NODES:
            yield completed(function, exact, Quadrature(nodes[list(function.curved)], weights))


def _gauss_grids(integrand: Integrand) -> Iterator[Quadrature]:
    function = integrand.function
    if len(function.curved) > _MOST_GRID_SOURCES:
        return
    if function.curved.keys() & structure.inputs_through(function.program, Form.JUMP):
        return  # Gauss quadratures can agree on a wrong value there
    # An untraced function may hide a jump, so the coarsest grids are not trusted with one.
    for count in _GRID_COUNTS[2:] if function.program.calls else _GRID_COUNTS:
        lines = [line(source, count) for source in function.curved.values()]
        size = math.prod(len(x.weights) for x in lines)
        most = MOST_NODES if size <= _FEW_GRID_NODES else _MOST_GRID_NODES
        exact = exact_part(function, integrand.power, most // size, count)
        if not exact:
            return
        yield completed(function, exact, *lines)


def _refined(integrand: Integrand, grids: Iterator[Quadrature]) -> Choice | None:
    """The first grid that the next confirms; or else the last, with the last two changes."""
    coarse = rough = None
    coarse_means = np.zeros(0)
    changes = []
    for grid in grids:
        means, scale = integrand.means(grid)
        if not np.isfinite(means).all():  # such as 0/0 at the central node
            continue
        if len(grid.weights) <= ROUGH_NODES:
            rough = grid
        if coarse:
            changes.append(relative(means - coarse_means, scale))
            if changes[-1] < CONVERGED:
                return Choice(coarse, changes[-1], rough)
        coarse = grid
        coarse_means = means
    return Choice(coarse, max(changes[-2:]), rough) if coarse and len(changes) > 1 else None


def _misses_a_bump(integrand: Integrand, grid: Choice) -> bool:
    """Grids agree if all step over a narrow bump. Sobol points are far closer together."""
    function = integrand.function
    if not function.curved:
        return False
    outputs = Integrand(function, 1, integrand.points)
    count = _UNTRACED_COUNT if function.program.calls else _SAMPLED_COUNTS[0]
    sampled = _scrambled(outputs, _sobol_samplers(outputs)[0], count)
    means, scale = outputs.means(grid.quadrature)
    # The margins were found by trial.
    with np.errstate(invalid="ignore", over="ignore"):
        allowed = 40 * sampled.standard_errors + (3 * grid.error + 1e-5) * scale
        return bool(np.any((abs(sampled.means - means) > allowed) | (scale < sampled.scale / 100)))


def _scrambled(integrand: Integrand, sampler: _Sampler, count: int) -> _Scrambles:
    parts = [sampler(count, seed) for seed in range(_SCRAMBLES)]
    found = np.array([integrand.means(part) for part in parts])
    with np.errstate(invalid="ignore", over="ignore"):
        means, scale = found.mean(axis=0)
        errors = found[:, 0].std(axis=0, ddof=1) / math.sqrt(_SCRAMBLES)
    pooled = quadratures.joined(parts)
    return _Scrambles(
        pooled, relative(errors, scale), parts[0], means=means, standard_errors=errors, scale=scale
    )


def _beside_exact_part(integrand: Integrand, *samplers: _Sampler) -> list[_Sampler]:
    """From samplers of the curved sources to those of all; none if the others are too many."""
    function = integrand.function
    exact = exact_part(function, integrand.power, _FEW_EXACT_NODES)
    if not exact or not function.curved:
        return []

    def sample(sampler: _Sampler, count: int, seed: int) -> Quadrature:
        return completed(function, exact, sampler(count, seed))

    return [functools.partial(sample, sampler) for sampler in samplers]


def _is_normal(function: RandomMap) -> bool:
    """Whether all the curved sources are."""
    return all(isinstance(source, Gaussian) for source in function.curved.values())


def _sobol_samplers(integrand: Integrand) -> list[_Sampler]:
    function = integrand.function
    quantiles = [source.quantile for source in function.curved.values()]
    stretch = len(quantiles) <= MOST_STRETCHED
    samplers: list[_Sampler] = [functools.partial(quadratures.sobol, quantiles, stretch=stretch)]
    if not stretch and _is_normal(function):
        samplers.append(functools.partial(quadratures.spherical_sobol, len(quantiles)))
    return _beside_exact_part(integrand, *samplers) or [functools.partial(sobol_nodes, function)]


def _best_sobol(integrand: Integrand) -> _Scrambles:
    most = max(_MOST_SAMPLED // len(integrand.function.sources), _SAMPLED_COUNTS[0])
    samplers = _sobol_samplers(integrand)
    for count in itertools.takewhile(lambda n: n <= most, _SAMPLED_COUNTS):
        choices = []
        for sampler in samplers:
            choices.append(_scrambled(integrand, sampler, count))
            if choices[-1].error < GOOD_FOR_SOBOL:
                return choices[-1]
    return min(choices, key=lambda choice: choice.error)


def _best_lattice(integrand: Integrand) -> _Scrambles | None:
    """For a smooth function of several normal numbers, if it is good enough."""
    dimension = len(integrand.function.curved)
    if dimension not in _LATTICE_DIMENSIONS or not _is_normal(integrand.function):
        return None
    lattice = functools.partial(quadratures.normal_lattice, dimension)
    samplers = _beside_exact_part(integrand, lattice)
    if not samplers:
        return None
    before = math.inf
    for count in _SAMPLED_COUNTS:
        choice = _scrambled(integrand, samplers[0], count)
        # Four times the points do far better than this if the integrand is smooth.
        if choice.error < _BEATS_SOBOL or choice.error > before / 3:
            break
        before = choice.error
    return choice if choice.error < GOOD_FOR_SOBOL else None


def _with_rare_branches(integrand: Integrand, choice: _Scrambles) -> Choice:
    """The choice; or normal numbers drawn wider, if they find a branch that it never took."""
    function = integrand.function
    rows = [k - function.given for k, x in function.curved.items() if isinstance(x, Gaussian)]
    if not rows or not any(test.data for test in function.tests):
        return choice
    width = 1 + 2 / math.sqrt(len(rows))  # the weights then cost a factor of 5 to 50 in samples

    def sampler(count: int, seed: int) -> Quadrature:
        return quadratures.widened(sobol_nodes(function, count, seed, stretch=False), rows, width)

    wide = _scrambled(integrand, sampler, len(choice.quadrature.weights) // _SCRAMBLES)
    # Scrambles that do not scatter at all took one branch only, so any difference is a new one.
    noise = 5 * (choice.error + wide.error) if choice.error > CONVERGED else 0.0
    return wide if relative(choice.means - wide.means, wide.scale) > noise + CONVERGED else choice
