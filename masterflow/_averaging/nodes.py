"""Quadratures for the sources of a map that need no look at its values: exact ones, and Sobol's.

Unless it says otherwise, a function here gives one row of nodes for each source of the map, so that
``function.values(points, nodes)`` can read them.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from masterflow._numerics.cubature import quadratures
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._sources import Continuous, Flat, Gaussian
from masterflow._sources.random_map import RandomMap

MOST_NODES = 2**20  # of a grid or an exact sum, unless one table has more rows
_MOST_NUMBERS = 2**26  # nodes times sources: 512 MB
MOST_STRETCHED = 3  # sources; with more, crowding Sobol points into the tails does not pay
_POINTS_FOR_AN_OUTLIER = 16  # of the other sources; found by trial
DEFAULT_COUNT = 100  # for `line`, where no search refines it; found by trial


def is_from_scipy(source: Continuous) -> bool:
    """Whether its moments are known only by quadrature, and may be infinite."""
    return not isinstance(source, Gaussian | Flat)


def line(source: Continuous, count: int) -> Quadrature:
    """For one source alone: Gauss's nodes, or else tanh-sinh nodes, so many on either side."""
    if isinstance(source, Gaussian):
        return quadratures.gauss_hermite(count)
    if isinstance(source, Flat):
        return quadratures.gauss_legendre(count)
    return quadratures.tanh_sinh(source.quantile, source.upper_quantile, count)


def finite_sums(function: RandomMap) -> list[Quadrature]:
    """For each finite source alone."""
    return [quadratures.atoms(source.probabilities) for source in function.finite.values()]


def atom_count(function: RandomMap) -> int:
    """The number of values that the finite sources take together."""
    return math.prod(source.size for source in function.finite.values())


def product(
    function: RandomMap, positions: Iterable[int], parts: Sequence[Quadrature]
) -> Quadrature:
    """The tensor product of parts for the sources at these positions. Other sources are 0."""
    own, weights = quadratures.tensor(parts)
    nodes = np.zeros((len(function.sources), len(weights)))
    nodes[[k - function.given for k in positions]] = own
    return Quadrature(nodes, weights)


def polynomial_grid(
    function: RandomMap, power: int, most: float, count: int = DEFAULT_COUNT
) -> Quadrature | None:
    """For the polynomial sources alone: exact for products of up to ``power`` outputs.

    None if that takes more than ``most`` nodes. SciPy's distributions get their moments from a
    `line` that is four times as fine as ``count``.
    """
    levels = range(power * function.degree(function.polynomial) // 2 + 1)
    lines = []
    for k, source in function.polynomial.items():
        highest = power * function.degree({k})
        degrees = [min(2 * level + 1, highest) for level in levels]
        if is_from_scipy(source):
            fine = line(source, 4 * count)
            lines.append([quadratures.matching_moments(fine, degree) for degree in degrees])
        else:
            lines.append([line(source, degree // 2 + 1) for degree in degrees])
    return quadratures.exact_to_degree(lines, most)


def exact_part(
    function: RandomMap, power: int, most: float = math.inf, count: int = DEFAULT_COUNT
) -> Quadrature | None:
    """For the finite and then the polynomial sources alone; None if that takes too many nodes."""
    longest = max((source.size for source in function.finite.values()), default=0)
    room = min(MOST_NODES, _MOST_NUMBERS // (len(function.used) + 1))
    most = min(most, max(room, 4 * longest))  # a table of any length is summed
    atoms = atom_count(function)
    if atoms > most:
        return None
    grid = polynomial_grid(function, power, most // atoms, count)
    return quadratures.tensor([*finite_sums(function), grid]) if grid else None


def completed(function: RandomMap, exact: Quadrature, *curved: Quadrature) -> Quadrature:
    """An `exact_part`, times quadratures for the curved sources."""
    positions = [*function.finite, *function.polynomial, *function.curved]
    return product(function, positions, [exact, *curved])


def exact_nodes(function: RandomMap, power: int, most: float = math.inf) -> Quadrature | None:
    """With no error but rounding for products of up to ``power`` outputs, if so few nodes do."""
    if function.curved or any(map(is_from_scipy, function.polynomial.values())):
        return None
    exact = exact_part(function, power, most)
    return completed(function, exact) if exact else None


def sobol_nodes(
    function: RandomMap, count: int, seed: int = 0, *, stretch: bool = True
) -> Quadrature:
    """Seeded Sobol points; with ``stretch``, crowded into the tails where that pays.

    Outlying rows of a table are added with their own chances, whether or not a point fell there.
    """
    quantiles = [source.quantile for source in function.used.values()]
    stretch = stretch and len(quantiles) <= MOST_STRETCHED
    points = quadratures.sobol(quantiles, count, seed, stretch=stretch)
    nodes, weights = product(function, function.used, [points])
    for k, outliers in function.outliers.items():
        row = k - function.given
        chances = function.finite[k].probabilities[outliers]
        copies = min(len(weights), _POINTS_FOR_AN_OUTLIER)
        added = np.tile(nodes[:, :copies], len(outliers))
        added[row] = outliers.repeat(copies)
        weights = np.where(np.isin(nodes[row], outliers), 0.0, weights)
        weights *= (1 - chances.sum()) / weights.sum()
        nodes = np.hstack([nodes, added])
        weights = np.append(weights, chances.repeat(copies) / copies)
    return Quadrature(nodes, weights)
