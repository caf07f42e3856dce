"""One step as polynomials in the state and in the memory of signals, averaged over the fresh data.

A monomial is one integer, with a few bits for each variable's power, so a product is a sum. From
the lowest bits on, the variables are the state less an origin, the memory, the gains, and the
*coefficients*: those functions of this step's data that the rule combines with the others.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.affine import degrees, exceeds, first_above
from masterflow._expression.arrays import reshape
from masterflow._expression.graph import Node, Program, inputs_of, new_inputs, walk
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.scalars import in_scalars, whole_of
from masterflow._expression.traced import Traced
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import Moves, Nodes, require_entries
from masterflow._numerics.arrays import Floats
from masterflow._sources.sampler import Sampler
from masterflow._sources.sources import DelayLine, Filter

Polynomial = dict[int, float]
BITS = 7
_LARGEST_POWER = 2**BITS - 1
_ZERO = 1e-13  # an average below this share of that of the absolute value is 0 by symmetry


def variable(k: int) -> int:
    """The monomial of one variable."""
    return 1 << BITS * k


def powers(monomial: int) -> Iterator[tuple[int, int]]:
    """Each variable in it, with its power."""
    while monomial:
        k = (monomial.bit_length() - 1) // BITS
        yield k, (power := monomial >> BITS * k)
        monomial -= power << BITS * k


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    """Their product."""
    result: Polynomial = defaultdict(float)
    for one, x in a.items():
        for other, y in b.items():
            result[one + other] += x * y
    return result


def plus(a: Polynomial, b: Polynomial, factor: float = 1.0) -> Polynomial:
    """``a + factor b``."""
    return {k: x for k in a | b if (x := a.get(k, 0.0) + factor * b.get(k, 0.0))}


def _expanded(outputs: Sequence[Node], known: dict[Node, Polynomial]) -> list[Polynomial]:
    for node in walk(outputs, known):
        own = [known[x] for x in node.operands if node not in known]
        match "known" if node in known else node.name:
            case "constant":
                known[node] = plus({}, {0: float(node.payload)})
            case "add" | "subtract":
                known[node] = plus(own[0], own[1], 1.0 if node.name == "add" else -1.0)
            case "negative":
                known[node] = plus({}, own[0], -1.0)
            case "multiply":
                known[node] = times(*own)
    return [known[x] for x in outputs]


def _with_products(outputs: list[Node], variables: list[Node]) -> list[Node]:
    """Quotients and selections as products with a function of the data."""
    moving, new = degrees(outputs, variables), dict[Node, Node]()
    for node in moving:
        own = [new[x] for x in node.operands]
        if not moving[node] or node.name not in ("divide", "where", "choose"):
            new[node] = Node(node.name, tuple(own), node.payload) if moving[node] and own else node
        elif node.name == "divide":
            new[node] = own[0] * (1.0 / own[1])
        else:
            test, zero, one = own[0], Node("constant", payload=0.0), Node("constant", payload=1.0)
            units = (
                [one if j == k else zero for j in range(len(own) - 1)] for k in range(len(own) - 1)
            )
            terms = (
                Node(node.name, (test, *unit)) * x for unit, x in zip(units, own[1:], strict=True)
            )
            new[node] = functools.reduce(Node.__add__, terms)
    return [new[x] for x in outputs]


class _Group:
    """Coefficients that share a source, and so are averaged together."""

    def __init__(
        self,
        numbers: list[int],
        nodes: list[Node],
        sources: dict[Node, Any],
        chained: list[Node],
        moves: Moves,
    ) -> None:
        self.mask = sum(_LARGEST_POWER * variable(k) for k in numbers)
        self._numbers, self._nodes, read = numbers, nodes, inputs_of(nodes)
        self._fresh = {x: sources[x] for x in read if x not in chained}
        self._chained = chained if len(self._fresh) < len(read) else []
        self._points = moves.values if self._chained else np.zeros((1, 0))
        self._power, self._known = 0, dict[int, Floats]()
        self.quadratures: list[Nodes] = []

    def mean(self, monomial: int) -> Floats:
        """For each move of the chain, or one for all."""
        if monomial not in self._known:
            own = [(self._numbers.index(k), power) for k, power in powers(monomial)]
            if (total := sum(power for _, power in own)) > self._power:
                self._choose_nodes(total)
            values = math.prod(self._values[k] ** power for k, power in own)
            mean, size = values @ self._weights, abs(values) @ abs(self._weights)
            self._known[monomial] = np.where(abs(mean) <= _ZERO * size, 0.0, mean)
        return self._known[monomial]

    def _choose_nodes(self, power: int) -> None:
        nodes = Nodes.of(self._nodes, self._fresh, power, self._chained, self._points[:8])
        shape = len(self._points), len(nodes.weights)
        require_entries(math.prod(shape) * len(self._nodes), "The atoms of the data")
        inputs = [*self._points.T[:, :, None], *nodes.values.T[:, None]]
        program = Program.of([*self._chained, *self._fresh], self._nodes)
        self._values, self._weights = evaluate(program, inputs, shape), nodes.weights
        if not np.isfinite(self._values).all():
            raise UnsupportedError("Q is inf or NaN for some data, so the state has no moments.")
        self._power = power
        self.quadratures.append(attrs.evolve(nodes, is_sampled=False))  # it is not repeated


class PolynomialStep:
    """For a rule and its observables."""

    def __init__(self, rule: AffineRule, moves: Moves, origin: Floats) -> None:
        problem, sampler, inputs = rule.problem, Sampler(), [*rule.state, *rule.sources]
        self.rule, self.problem, self.size = rule, problem, problem.size
        self.moves, self.origin = moves, origin
        signals = [node for node, x in rule.sources.items() if isinstance(x, DelayLine | Filter)]
        if (term := first_above(2**BITS, rule.q + rule.observed, signals)) is not None:
            raise UnsupportedError(
                f"The moment equations do not close: the term {problem.formula(term, inputs)} is "
                "no polynomial in the filtered data."
            )
        given = list(inputs)
        for k, source in rule.graph.needed.items():
            if isinstance(source, DelayLine | Filter):
                node, feed = inputs[len(rule.state) + k], rule.graph.feeds[k].inline(given)
                given[len(rule.state) + k] = reshape(
                    Traced(sampler(source, node.shape, *feed)).node, node.shape
                )
        memory = sampler.memory
        self.is_stationary = [x.is_stationary for x in memory for _ in range(x.now.size)]
        self.carried = self.size + len(self.is_stationary)
        outputs = rule.graph.program.inline(given)
        outputs[len(rule.q) : len(rule.q)] = [x.next for x in memory]
        drawn = {k: x for k, x in rule.sources.items() if k not in signals and k not in rule.chains}
        variables = [*rule.state, *(x.now for x in memory)]
        if exceeds(2**BITS, outputs, variables):
            raise UnsupportedError(
                "The moment equations do not close: a filter is fed no polynomial of another."
            )
        program = in_scalars(Program.of([*variables, *rule.chains, *drawn], outputs))
        if whole_of(program):
            raise UnsupportedError("Beside filtered data, this rule is too large to write out.")
        scalars = new_inputs(program.inputs)
        variables, split = scalars[: self.carried], self.carried + moves.values.shape[1]
        sources = [x for node, x in drawn.items() for _ in range(node.size)]
        outputs = _with_products(program.inline(scalars), variables)
        known = {x: {variable(k): 1.0} for k, x in enumerate(variables)}
        known |= {x: plus(known[x], {0: at}) for x, at in zip(variables, origin, strict=False)}
        coefficients = self._coefficients(outputs, variables, known)
        fresh = dict(zip(scalars[split:], sources, strict=True))
        self.groups = [*self._grouped(coefficients, fresh, scalars[self.carried : split])]
        self._means: dict[int, tuple[float, int]] = {}
        expanded = _expanded(outputs, known)
        self.q, self.observed = expanded[: self.size], expanded[self.carried :]
        self.following = expanded[self.size : self.carried]  # of the memory

    @property
    def quadratures(self) -> list[Nodes]:
        """Those that have been used so far."""
        return [x for group in self.groups for x in group.quadratures]

    @property
    def first_coefficient(self) -> int:
        """The number of that variable."""
        return self.carried + len(self.problem.schedules)

    def _coefficients(
        self, outputs: list[Node], variables: list[Node], known: dict[Node, Polynomial]
    ) -> dict[int, Node]:
        """By their number. Sums of data are taken apart, since their terms may be independent."""
        moving, found = degrees(outputs, variables), dict[int, Node]()
        is_random = degrees(outputs, [x for x in inputs_of(outputs) if x not in known])
        is_whole = {
            x
            for x in moving
            if not moving[x] and x.name not in ("add", "subtract", "negative", "multiply")
        }
        for node in walk(outputs, is_whole):
            if node in is_whole and is_random[node]:
                found[k := self.first_coefficient + len(found)] = node
                known[node] = {variable(k): 1.0}
            elif node in is_whole:
                known[node] = plus({}, {0: evaluate(Program.of([], [node]), [], ()).item()})
        return found

    def _grouped(
        self, coefficients: dict[int, Node], sources: dict[Node, Any], chained: list[Node]
    ) -> Iterator[_Group]:
        groups: list[tuple[list[int], set[Node]]] = []
        for k, node in coefficients.items():
            numbers, read = [k], set(inputs_of([node]))
            read |= set() if read.isdisjoint(chained) else set(chained)
            for other in [x for x in groups if not read.isdisjoint(x[1])]:
                groups.remove(other)
                numbers, read = other[0] + numbers, other[1] | read
            groups.append((numbers, read))
        for numbers, _ in groups:
            yield _Group(numbers, [coefficients[k] for k in numbers], sources, chained, self.moves)

    def degree(self, monomials: Iterable[int]) -> int:
        """The highest, in the state."""
        own = (powers(x % variable(self.size)) for x in monomials)
        return max((sum(power for _, power in x) for x in own), default=0)

    def _mean(self, monomial: int) -> tuple[float, int]:
        """Of one in the coefficients: a factor, and the part whose mean depends on the chain."""
        factor, chained = 1.0, 0
        for group in self.groups:
            if own := monomial & group.mask:
                mean = group.mean(own)
                factor, chained = (
                    (factor * mean.item(), chained)
                    if mean.size == 1
                    else (factor * mean.any(), own)
                )
        return factor, chained

    def by_move(self, chained: int) -> Floats:
        """The mean of such a part, times the chance of each move."""
        means = (group.mean(chained) for group in self.groups if chained & group.mask)
        return np.asarray(next(means, 1.0) * self.moves.chances)

    def averaged(self, polynomial: Polynomial) -> Polynomial:
        """Over the fresh data."""
        result: Polynomial = defaultdict(float)
        low = variable(self.first_coefficient) - 1
        for monomial, x in polynomial.items():
            if (own := monomial & ~low) not in self._means:
                self._means[own] = self._mean(own)
            factor, chained = self._means[own]
            if factor:
                result[(monomial & low) + chained] += factor * x
        return result
