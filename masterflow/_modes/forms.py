"""The forms that the scalars of one mode may take. Their coefficients are nodes of a new graph.

A `Linear` form is a function of the state alone. A `Noisy` one adds terms of the datum::

    Linear:  mean + sum over j of slope[j] (s_j - E s_j)
    Noisy:   steady + sum over r of c_r z_r factor_r

Here c is a number that depends on the datum, such as an error, and z is the mode's own input or 1.
"""

import enum
from collections.abc import Iterable, Mapping

import attrs

from masterflow._expression.graph import Node, as_node

ZERO = as_node(0.0)
ONE = as_node(1.0)


def is_equal(node: Node, number: float) -> bool:
    """Whether it is this constant."""
    return node.is_number and node.payload == number


def times(a: Node, b: Node) -> Node:
    """Without the work of a factor 0 or 1."""
    if is_equal(a, 0) or is_equal(b, 1):
        return a
    return b if is_equal(b, 0) or is_equal(a, 1) else a * b


def total(terms: Iterable[Node]) -> Node:
    """Without the work of a term 0."""
    own = [x for x in terms if not is_equal(x, 0)]
    return sum(own[1:], own[0]) if own else ZERO


class Kind(enum.Enum):
    """Of a random variable."""

    STATE = enum.auto()
    SQUARE = enum.auto()  # the square of a step
    MEAN_SQUARE = enum.auto()  # a running mean of those, as in Adam; it is taken to be sharp


@attrs.frozen(eq=False)
class Variable:
    """The deviation of a number from its mean. Squares are taken to be independent of all else."""

    kind: Kind
    shift: Node = ZERO  # what a twin adds to the mean
    covariances: dict["Variable", Node] = attrs.Factory(dict)


@attrs.frozen(eq=False)
class Linear:
    """If it ``is_long`` it differs between the modes, and depends on its own mode's state."""

    mean: Node
    slopes: Mapping[Variable, Node] = attrs.Factory(dict)
    is_long: bool = False
    is_quadratic: bool = False  # a product of two weights, of which only the mean is known
    _products: dict[Variable, Node] = attrs.field(factory=dict, init=False)

    @property
    def is_zero(self) -> bool:
        """For every state."""
        return is_equal(self.mean, 0) and not self.slopes

    @property
    def is_random(self) -> bool:
        """Whether it depends on the state, by more than a mean square."""
        return self.is_quadratic or any(x.kind is Kind.STATE for x in self.slopes)

    @property
    def unshifted(self) -> Node:
        """The mean, less the twin's shifts. These stand for deviations, which nothing undoes."""
        shifts = (-times(x, k.shift) for k, x in self.slopes.items() if k.shift is not ZERO)
        return total([self.mean, *shifts])

    def beside(self, other: "Linear") -> "Linear":
        """In a mode, a number such as a bias follows its mean."""
        return Linear(self.mean, is_long=True) if other.is_long > self.is_long else self

    def scaled(self, factor: Node) -> "Linear":
        """By what does not depend on the state."""
        slopes = {k: times(factor, x) for k, x in self.slopes.items() if not is_equal(factor, 0)}
        return attrs.evolve(self, mean=times(factor, self.mean), slopes=slopes)

    def covariance(self, other: "Linear") -> Node:
        """Between the members."""
        for k in other.slopes.keys() - self._products.keys():
            own = (times(x, k.covariances.get(j, ZERO)) for j, x in self.slopes.items())
            self._products[k] = total(own)
        return total(times(self._products[k], x) for k, x in other.slopes.items())

    def __add__(self, other: "Linear") -> "Linear":
        if self.is_zero or other.is_zero:
            return self if other.is_zero else other
        a = self.beside(other)
        b = other.beside(self)
        slopes = {k: total(x.slopes.get(k, ZERO) for x in (a, b)) for k in {**a.slopes, **b.slopes}}
        return Linear(total([a.mean, b.mean]), slopes, a.is_long, a.is_quadratic or b.is_quadratic)

    def __mul__(self, other: "Linear") -> "Linear":
        """The mean is exact, and the slopes are those at the mean."""
        a = self.beside(other)
        b = other.beside(self)
        if not (a.slopes or a.is_quadratic):
            return b.scaled(a.mean)
        if not (b.slopes or b.is_quadratic):
            return a.scaled(b.mean)
        mean = total([times(a.mean, b.mean), a.covariance(b)])
        if a.is_long and a.is_random and b.is_random:
            return Linear(mean, is_long=True, is_quadratic=True)
        return attrs.evolve(a.scaled(b.mean) + b.scaled(a.mean), mean=mean)


NOTHING = Linear(ZERO)
UNIT = Linear(ONE)


@attrs.frozen(eq=False)
class Sign:
    """The noise of the sign of a sum over ``batch`` data, with the ``mean`` sign at a state."""

    batch: int
    mean: Linear
    shared: Node = ZERO  # the part of its variance that other terms carry


@attrs.frozen(eq=False)
class Term:
    """The mean of ``c z factor`` over a minibatch; or the noise of its sign, times the factor."""

    c: Node
    white: Node | None  # z
    factor: Linear
    batch: int = 1
    sign: Sign | None = None

    @property
    def is_long(self) -> bool:
        """Whether it differs between the modes."""
        return self.white is not None or self.factor.is_long


@attrs.frozen(eq=False)
class Noisy:
    """A function of the state and the datum."""

    steady: Linear
    terms: tuple[Term, ...] = ()

    @property
    def is_long(self) -> bool:
        """Whether it differs between the modes."""
        return self.steady.is_long or any(x.is_long for x in self.terms)

    def times(self, factor: Linear) -> "Noisy":
        """A function of the state."""
        terms = [attrs.evolve(x, factor=x.factor * factor) for x in self.terms]
        return Noisy(self.steady * factor, tuple(x for x in terms if not x.factor.is_zero))
