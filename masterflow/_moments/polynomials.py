"""One step as polynomials in the state and in the memory of signals, averaged over the fresh data.

A monomial is one integer, with a few bits for each variable's power, so a product is a sum. From
the lowest bits on, the variables are the state less an origin, the memory, the gains, and the
*coefficients*: those functions of this step's data that the rule combines with the others.

A polynomial holds only the monomials that occur. With dozens of variables these are a tiny share of
all, for which `_numerics.series.polynomials` would keep room.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.affine import exceeds, first_above
from masterflow._expression.arrays import reshape
from masterflow._expression.graph import (
    Node,
    Program,
    as_node,
    inputs_of,
    new_inputs,
    rebuilt,
    walk,
)
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.scalars import in_scalars, whole_of
from masterflow._expression.structure import degrees
from masterflow._expression.traced import Traced
from masterflow._moments.affine_rule import AffineRule, Sources
from masterflow._moments.atoms import Moves, Nodes, require_entries, require_finite
from masterflow._numerics.arrays import Floats
from masterflow._sources.sampler import Sampler

Polynomial = dict[int, float]
_BITS = 7
_LARGEST_POWER = 2**_BITS - 1
_ZERO = 1e-13  # an average below this share of that of the absolute value is 0 by symmetry
_ARITHMETIC = ("add", "subtract", "negative", "multiply")


def variable(k: int) -> int:
    """The monomial of one variable. ``monomial % variable(k)`` keeps the variables before it."""
    return 1 << _BITS * k


def powers(monomial: int) -> Iterator[tuple[int, int]]:
    """Each variable in it, with its power."""
    while monomial:
        k = (monomial.bit_length() - 1) // _BITS
        power = monomial >> _BITS * k
        monomial -= power << _BITS * k
        yield k, power


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    """Their product."""
    result: Polynomial = defaultdict(float)
    for one, x in a.items():
        for other, y in b.items():
            result[one + other] += x * y
    return result


def plus(a: Polynomial, b: Polynomial, factor: float = 1.0) -> Polynomial:
    """``a + factor b``, without the terms that are 0."""
    total = {k: a.get(k, 0.0) + factor * b.get(k, 0.0) for k in a | b}
    return {k: x for k, x in total.items() if x}


def _with_memory(rule: AffineRule) -> tuple[list[Node], list[Any]]:
    """Q, the next memory and the observables, as functions of the present memory; and that."""
    term = first_above(_LARGEST_POWER, rule.q + rule.observed, rule.signals)
    if term is not None:
        raise UnsupportedError(
            f"The moment equations do not close: the term {rule.formula(term)} is no polynomial "
            "in the filtered data."
        )
    sampler = Sampler()
    values = {node: node for node in rule.sources}
    for node, signal in rule.signals.items():
        feed = rule.graph.feeds[list(values).index(node)].inline([*rule.state, *values.values()])
        values[node] = reshape(Traced(sampler(signal, node.shape, *feed)).node, node.shape)
    outputs = rule.graph.program.inline([*rule.state, *values.values()])
    parts = len(rule.q)
    return [*outputs[:parts], *(x.next for x in sampler.memory), *outputs[parts:]], sampler.memory


def _with_products(outputs: list[Node], variables: list[Node]) -> list[Node]:
    """Quotients and selections as products with a function of the data."""
    degree = degrees(outputs, variables)

    def change(node: Node, copy: Node) -> Node:
        if not degree[node] or node.name not in ("divide", "where", "choose"):
            return copy
        first, *others = copy.operands
        if node.name == "divide":
            return first * (1.0 / others[0])
        indicators = (Node(node.name, (first, *map(as_node, x))) for x in np.eye(len(others)))
        return functools.reduce(Node.__add__, map(Node.__mul__, indicators, others))

    return rebuilt(outputs, change)


def _expanded(
    outputs: list[Node], known: dict[Node, Polynomial], first: int
) -> tuple[list[Polynomial], dict[int, Node]]:
    """In the known nodes and in coefficients; and those, by their numbers from ``first`` on.

    Sums and products of data are taken apart, since their terms may be independent.
    """
    degree = degrees(outputs, known)
    leaves = {x for x in degree if not degree[x] and x.name not in _ARITHMETIC}
    coefficients: dict[int, Node] = {}
    for node in walk(outputs, leaves):
        if node in leaves and inputs_of([node]):
            number = first + len(coefficients)
            coefficients[number] = node
            known[node] = {variable(number): 1.0}
        elif node in leaves:
            known[node] = plus({}, {0: evaluate(Program.of([], [node]), [], ()).item()})
        elif node not in known:
            operands = [known[x] for x in node.operands]
            if node.name == "multiply":
                known[node] = times(*operands)
            else:
                left = {} if node.name == "negative" else operands[0]
                known[node] = plus(left, operands[-1], 1.0 if node.name == "add" else -1.0)
    return [known[x] for x in outputs], coefficients


def _independent(coefficients: dict[int, Node], chained: list[Node]) -> list[dict[int, Node]]:
    """In groups that share no source. The transitions of the chains count as one source."""
    groups: dict[frozenset[Node], dict[int, Node]] = {}
    for number, node in coefficients.items():
        group = {number: node}
        read = frozenset(chained[0] if x in chained else x for x in inputs_of([node]))
        for other in [x for x in groups if x & read]:
            group = groups.pop(other) | group
            read |= other
        groups[read] = group
    return list(groups.values())


class _Coefficients:
    """Some that share a source, and so are averaged together."""

    def __init__(
        self, nodes: dict[int, Node], sources: Sources, chained: list[Node], moves: Moves
    ) -> None:
        self.mask = sum(_LARGEST_POWER * variable(k) for k in nodes)
        self.quadratures: list[Nodes] = []
        read = inputs_of(nodes.values())
        self._nodes = nodes
        self._fresh = {x: sources[x] for x in read if x not in chained}
        self._chained = chained if len(self._fresh) < len(read) else []
        self._moves = moves.values if self._chained else np.zeros((1, 0))
        self._power = 0
        self._means: dict[int, Floats] = {}

    def mean(self, monomial: int) -> Floats:
        """For each move of the chain, or one for all."""
        if monomial not in self._means:
            exponents = dict(powers(monomial))
            if sum(exponents.values()) > self._power:
                self._choose_nodes(sum(exponents.values()))
            values = math.prod(self._values[k] ** n for k, n in exponents.items())
            weights = self.quadratures[-1].weights
            mean = values @ weights
            is_zero = abs(mean) <= _ZERO * (abs(values) @ abs(weights))
            self._means[monomial] = np.where(is_zero, 0.0, mean)
        return self._means[monomial]

    def _choose_nodes(self, power: int) -> None:
        outputs = list(self._nodes.values())
        nodes = Nodes.of(outputs, self._fresh, power, self._chained, self._moves[:8])
        shape = len(self._moves), len(nodes.weights)
        require_entries(math.prod(shape) * len(outputs), "The atoms of the data")
        inputs = [*self._moves.T[:, :, None], *nodes.values.T[:, None]]
        values = evaluate(Program.of([*self._chained, *self._fresh], outputs), inputs, shape)
        require_finite(values)
        self._values = dict(zip(self._nodes, values, strict=True))
        self._power = power
        self.quadratures.append(nodes)


class PolynomialStep:
    """Q, the next memory and the observables of a rule, as polynomials about an origin."""

    def __init__(self, rule: AffineRule, moves: Moves, origin: Floats) -> None:
        self.rule = rule
        self.moves = moves
        self.origin = origin
        self.size = len(origin)
        outputs, memory = _with_memory(rule)
        self.is_stationary = [x.is_stationary for x in memory for _ in range(x.now.size)]
        self.first_gain = self.size + len(self.is_stationary)  # the number of that variable
        self.first_coefficient = self.first_gain + len(rule.problem.schedules)
        carried = [*rule.state, *(x.now for x in memory)]
        if exceeds(_LARGEST_POWER, outputs, carried):
            raise UnsupportedError(
                "The moment equations do not close: a filter is fed no polynomial of another."
            )
        fresh = {
            x: rule.sources[x] for x in inputs_of(outputs) if x not in [*carried, *rule.chains]
        }
        program = in_scalars(Program.of([*carried, *rule.chains, *fresh], outputs))
        if whole_of(program):
            raise UnsupportedError("Beside filtered data, this rule is too large to write out.")

        variables = new_inputs(self.first_gain)
        chained = new_inputs(moves.values.shape[1])
        sources = {Node("input"): x for node, x in fresh.items() for _ in range(node.size)}
        outputs = _with_products(program.inline([*variables, *chained, *sources]), variables)
        centres = np.pad(origin, (0, len(self.is_stationary)))
        known = {x: plus({variable(k): 1.0}, {0: centres[k]}) for k, x in enumerate(variables)}
        expanded, coefficients = _expanded(outputs, known, self.first_coefficient)
        self.q = expanded[: self.size]
        self.next_memory = expanded[self.size : self.first_gain]
        self.observed = expanded[self.first_gain :]
        self._groups = [
            _Coefficients(x, sources, chained, moves) for x in _independent(coefficients, chained)
        ]
        self._means: dict[int, tuple[float, int]] = {}

    @property
    def quadratures(self) -> list[Nodes]:
        """Those that have been used so far."""
        return [x for group in self._groups for x in group.quadratures]

    def in_state(self, monomial: int) -> int:
        """Its factor in the state."""
        return monomial % variable(self.size)

    def degree(self, monomials: Iterable[int]) -> int:
        """The highest, in the state."""
        return max((sum(n for _, n in powers(self.in_state(x))) for x in monomials), default=0)

    def _mean(self, monomial: int) -> tuple[float, int]:
        """Of one in the coefficients: a factor, and the part whose mean depends on the chain."""
        factor = 1.0
        chained = 0
        for group in self._groups:
            if part := monomial & group.mask:
                mean = group.mean(part)
                if mean.size == 1:
                    factor *= mean.item()
                elif mean.any():
                    chained = part
                else:
                    return 0.0, 0
        return factor, chained

    def mixing(self, chained: int) -> Any:
        """The chain's transition matrix, with each move weighted by its mean of such a part."""
        means = (group.mean(chained) for group in self._groups if chained & group.mask)
        return self.moves.matrix(next(means, 1.0) * self.moves.chances)

    def averaged(self, polynomial: Polynomial) -> Polynomial:
        """Over the fresh data."""
        result: Polynomial = defaultdict(float)
        mask = variable(self.first_coefficient) - 1
        for monomial, x in polynomial.items():
            random = monomial & ~mask
            if random not in self._means:
                self._means[random] = self._mean(random)
            factor, chained = self._means[random]
            if factor:
                result[(monomial & mask) + chained] += factor * x
        return result
