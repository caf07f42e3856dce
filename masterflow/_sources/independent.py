"""Sources that are drawn afresh at each step."""

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._expression.arrays import rows
from masterflow._expression.graph import Node, Shape, apply
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.chains.structure import alias_table
from masterflow._sources.sampler import Sampler


@attrs.frozen(eq=False, slots=False)
class Continuous:
    """A variable given by its quantile and distribution functions, from below and from above."""

    quantile: Callable[[Floats], Floats]
    upper_quantile: Callable[[Floats], Floats]
    below: Callable[[Floats], Floats]
    above: Callable[[Floats], Floats]
    has_density: bool = True
    from_normal: Callable[[Any], Any] | None = None  # a sample, in operations that compile

    def sample(self, sampler: Sampler, shape: Shape) -> Any:
        """By inversion, unless it is a function of a normal number."""
        if self.from_normal:
            return self.from_normal(Traced(sampler.normal(shape)))
        first = sampler.numbers.uniforms
        sampler.numbers.quantiles.append((slice(first, first + math.prod(shape)), self.quantile))
        return sampler.uniform(shape)


def _normal_quantile(u: Floats) -> Floats:
    return np.asarray(scipy.special.ndtri(u))


@attrs.frozen(eq=False, slots=False)
class Gaussian(Continuous):
    """A standard normal variable."""

    quantile: Callable[[Floats], Floats] = _normal_quantile
    upper_quantile: Callable[[Floats], Floats] = lambda u: -_normal_quantile(u)
    below: Callable[[Floats], Floats] = lambda z: scipy.special.ndtr(z)
    above: Callable[[Floats], Floats] = lambda z: scipy.special.ndtr(-z)

    def sample(self, sampler: Sampler, shape: Shape) -> Any:
        return sampler.normal(shape)


@attrs.frozen(eq=False, slots=False)
class Flat(Continuous):
    """A variable that is uniform between 0 and 1."""

    quantile: Callable[[Floats], Floats] = lambda u: u
    upper_quantile: Callable[[Floats], Floats] = lambda u: 1 - u
    below: Callable[[Floats], Floats] = lambda z: np.clip(z, 0.0, 1.0)
    above: Callable[[Floats], Floats] = lambda z: np.clip(1 - z, 0.0, 1.0)

    def sample(self, sampler: Sampler, shape: Shape) -> Any:
        return sampler.uniform(shape)


@attrs.frozen(eq=False, slots=False)
class Finite:
    """One of the atoms 0 to ``size - 1``. None has probability 0."""

    size: int
    weights: Floats | None = None  # None: all alike
    formulas: Array | None = None  # symbolic probabilities

    @functools.cached_property
    def probabilities(self) -> Floats:
        """The share of the time that each atom takes in the long run."""
        return np.full(self.size, 1 / self.size) if self.weights is None else self.weights

    def quantile(self, u: Floats) -> Floats:
        """The atom at which the distribution function passes ``u``."""
        return np.searchsorted(np.cumsum(self.probabilities)[:-1], u, side="right").astype(float)

    def sample(self, sampler: Sampler, shape: Shape = (), *feed: Node) -> Any:
        """By the alias method, unless all atoms are alike."""
        position = sampler.uniform(shape) * self.size
        if self.weights is None:
            return apply("floor", position)
        return through_aliases(np.column_stack(alias_table(self.weights)), position, 0.0)


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Minibatch(Finite):
    """Not a source, but a mark: what it multiplies is averaged over so many ``data``."""

    data: int


def columns_of(table: Array, row: Node) -> list[Node]:
    """The entries in one row of a table."""
    return [Traced(rows(table, row))[..., k].node for k in range(table.shape[1])]


def through_aliases(table: Array, position: Node, first: Node | float) -> Node:
    """Walker's (1977) alias method, among the atoms from ``first`` on.

    The whole part of ``position`` picks an atom, and its fraction that atom or its alias.
    """
    whole = apply("floor", position)
    keep, alias = columns_of(table, whole + first)
    return apply("where", apply("less", position - whole, keep), whole + first, alias)


Source = Continuous | Finite
