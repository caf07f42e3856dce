"""Each scalar of one mode as a form, and the reason if it has none.

A value is `Linear`, `Noisy`, or a plain node: a number c that depends on the datum, through the
fields and the labels.
"""

import functools
import math
from collections.abc import Sequence

import attrs

from masterflow._expression.affine import substituted
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, apply, as_node, inputs_of, kinds_of, new_inputs
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.structure import degrees
from masterflow._modes.forms import (
    NOTHING,
    ONE,
    UNIT,
    ZERO,
    Kind,
    Linear,
    Noisy,
    Term,
    Variable,
    total,
)
from masterflow._modes.one_mode import OneMode
from masterflow._modes.signs import sign_in_a_mode, sign_of_a_number
from masterflow._modes.stein import Stein, Vector
from masterflow._reductions.overlaps.long_axis import Asymmetry
from masterflow._sources import Minibatch, StepCount

Value = Linear | Noisy | Node

_MINUS = Linear(as_node(-1.0))
_LONG = Linear(ONE, is_long=True)
_NONLINEAR = "acts on each entry of a vector, and is not linear"


class Reading:
    """The forms of the `state`, of the state after a step, and of what is observed."""

    def __init__(self, mode: OneMode, directions: Sequence[Node] = ()) -> None:
        self.mode = mode
        self.directions = directions  # orthonormal constants; see `moments`
        self.stein = Stein()
        self.sums: dict[Node, Node] = {}  # the input for each sum over the modes, and its term
        self.shifts: dict[Node, Node] = {}  # what a twin adds to those, and to the small parts
        self._fields: dict[Node, Vector] = {}  # all that were met
        self._lines: dict[Node, tuple[Vector, Node]] = {}  # each c that is a field plus a rest
        self._kinds = kinds_of([*mode.state, *mode.q, *mode.observed])
        self._number = functools.cache(self._new_number)
        self._of_datum = functools.cache(self._operation)
        self.state = [*map(self._variable, mode.state, self._squares(), self._longs())]
        self._rows = {next(iter(x.slopes)): k for k, x in enumerate(self.state) if x.is_long}
        self.deviations = {
            (row, e): self._variable(Node("input"), False, False)
            for variable, row in self._rows.items()
            for e in directions
            if variable.kind is Kind.STATE
        }
        self._summands: dict[Node, Linear] = {}  # of each overlap, by the input for its sum
        self._component = functools.cache(lambda x, e: self.summed(x * e))

        self._given: dict[Node, Value] = dict(zip(mode.state, self.state, strict=True))
        self._given |= {x: Linear(x, is_long=True) for x in mode.constants}
        self._given |= {x: Noisy(NOTHING, (Term(ONE, x, UNIT),)) for x in mode.white}
        for node, source in mode.sources.items():
            self._given[node] = Linear(node) if isinstance(source, StepCount) else node
        self._values: dict[int, Value] = {}  # by kind
        self._averaged: set[int] = set()  # the kinds whose values hold averages over the datum

    def _longs(self) -> list[bool]:
        return [k < len(self.mode.large) for k in range(len(self.mode.state))]

    def _squares(self) -> list[bool]:
        """Which of the state's scalars are pushed by the square of the rule's step."""
        marks = [k for k, x in self.mode.sources.items() if isinstance(x, Minibatch)]
        found = degrees(self.mode.q, marks[:1])
        return [found[x] == 2 for x in self.mode.q]

    def _variable(self, mean: Node, is_square: bool, is_long: bool) -> Linear:
        value = mean if is_long or is_square else self._shifted(mean)
        kind = Kind.MEAN_SQUARE if is_square else Kind.STATE
        return Linear(value, {Variable(kind, self.shifts.get(mean, ZERO)): ONE}, is_long)

    def _shifted(self, node: Node) -> Node:
        self.shifts[node] = Node("input")
        return node + self.shifts[node]

    def summed(self, term: Node) -> Node:
        """The sum of a term over the modes."""
        node = Node("input")
        self.sums[node] = term
        return self._shifted(node)

    def _overlap(self, x: Linear) -> Linear:
        """Its sum over the modes."""
        found = Linear(self.summed(x.mean))
        self._summands[found.mean.operands[0]] = x
        slopes = {self._rows.get(k): slope for k, slope in x.slopes.items()}
        for (row, e), deviation in self.deviations.items():
            if row in slopes:
                found += deviation.scaled(self._component(slopes[row], e))
        return found

    def restoring(self, q: Sequence[Noisy]) -> list[Node]:
        """The vectors whose overlaps with the state are read by a c that moves all modes alike."""
        shared = [t.c for x in q if x.is_long for t in x.terms if t.white is None]
        numbers = [self.stein.numbers[x].mean for x in inputs_of(shared) if x in self.stein.numbers]
        summands = [self._summands[x] for x in inputs_of(numbers) if x in self._summands]
        return [slope for x in summands for k, slope in x.slopes.items() if k in self._rows]

    def forms(self) -> tuple[list[Noisy], list[Node]]:
        """Q, and the means of the observables.

        An average needs all the fields that are read. A first pass finds them.
        """
        stein = self.stein
        q, _ = self._pass()
        for x in q:
            stein.mean(x)
        read = [c for c, _ in stein.averages] + [key.c for key in stein.shares]
        wanted = set(inputs_of(read))
        self._values = {k: x for k, x in self._values.items() if k not in self._averaged}
        stein.restart({node: x for node, x in self._fields.items() if node in wanted})
        return self._pass()

    def _pass(self) -> tuple[list[Noisy], list[Node]]:
        values = self._values
        for node, kind in self._kinds.items():
            if kind not in values:
                operands = [self._kinds[x] for x in node.operands]
                if not self._averaged.isdisjoint(operands):
                    self._averaged.add(kind)
                values[kind] = self._read(node, [values[k] for k in operands])
        q = [_noisy(values[self._kinds[x]]) for x in self.mode.q]
        for node, x in zip(self.mode.q, q, strict=True):
            is_skew = any(t.white is not None and t.factor.is_random for t in x.terms)
            if is_skew or any(t.is_quadratic for t in [x.steady, *(t.factor for t in x.terms)]):
                raise Asymmetry(node, "multiplies two vectors entry by entry")
        observed = (_noisy(values[self._kinds[x]]) for x in self.mode.observed)
        return q, [self.stein.mean(x).mean for x in observed]

    # One rule for each kind of node.

    def _read(self, node: Node, operands: list[Value]) -> Value:
        if not operands:
            return self._given.get(node, node if node.name == "input" else Linear(node))
        if node.name == "multiply":
            if any(isinstance(x, Linear) and x.is_zero for x in operands):  # as noise of size 0
                return NOTHING
            for factor, other in zip(node.operands, operands[::-1], strict=True):
                if factor is self.mode.across:
                    return self._across(node, other)
                if isinstance(mark := self.mode.sources.get(factor), Minibatch):
                    return _pooled(other, mark.data)
        is_number = not any(isinstance(x, Noisy) or _is_long(x) for x in operands)
        if is_number and any(isinstance(x, Node) for x in operands):
            return self._of_datum(node.name if node.name in OPERATIONS else node, *operands)
        match node.name, operands:
            case "add", [first, second]:
                return self._add(first, second)
            case "subtract" | "gap", [first, second]:
                return self._add(first, self._negative(second))
            case "negative", [first]:
                return self._negative(first)
            case "multiply", [first, second]:
                return self._multiply(node, first, second)
            case "divide", [first, Linear() | Node() as second] if first is not UNIT:
                return self._multiply(node, first, self._read(node, [UNIT, second]))
            case "where" | "choose", [Linear() | Node() as test, *options]:
                return self._selection(node, test, options)
            case "sign", [Noisy() as x]:
                return self._sign(node, x)
        return self._nonlinear(node, operands)

    # Numbers that depend on the datum.

    def _new_number(self, x: Linear) -> Node:
        if x.mean.is_number:
            return x.mean
        node = Node("input")
        self.stein.numbers[node] = x
        return node

    def _field(self, vector: Vector, rest: Node) -> Node:
        field = Node("input")
        self._fields[field] = vector
        node = total([field, rest])
        self._lines[node] = vector, rest
        return node

    def _operation(self, name: str | Node, *operands: Node | Linear) -> Node:
        """Two fields that are added become one, so that y - w.x cancels before it is squared."""
        nodes = [x if isinstance(x, Node) else self._number(x) for x in operands]
        node = Node(name, tuple(nodes)) if isinstance(name, str) else name.on(nodes)
        lines = [self._lines.get(x, ({}, x)) for x in nodes]
        factors: Sequence[Node] = ()
        match name, operands:
            case "add", _:
                factors = ONE, ONE
            case "subtract" | "gap", _:
                factors = ONE, _MINUS.mean
            case "negative", _:
                factors = [_MINUS.mean]
            case "multiply", [Linear() as x, _] | [_, Linear() as x]:
                factors = x.mean, x.mean
            case "divide", [_, Linear() as x]:
                factors = 1 / x.mean, ONE
        vectors = [(vector, x) for (vector, _), x in zip(lines, factors, strict=False) if vector]
        if not vectors:
            return node
        vector = {
            z: sum((v.get(z, NOTHING).scaled(x) for v, x in vectors), NOTHING)
            for z in self.mode.white
        }
        rest = node.on(rest for _, rest in lines)
        if len(vectors) > 1:
            return self._field(vector, rest)
        self._lines[node] = vector, rest
        return node

    def _across(self, node: Node, x: Value) -> Value:
        """A sum over the modes: of the state alone, an overlap; with an input, a field."""
        x = _noisy(x)
        factors = [x.steady, *(t.factor for t in x.terms)]
        is_square = any(k.kind is Kind.SQUARE for own in factors for k in own.slopes)
        if is_square or any(t.sign or t.batch > 1 for t in x.terms):
            raise Asymmetry(node, "is no inner product with one input, or with the state")
        found: Value = NOTHING if x.steady.is_zero else self._overlap(x.steady)
        for term in x.terms:
            if term.white is None:
                inner: Value = self._overlap(term.factor)
            elif term.factor.is_quadratic:
                raise Asymmetry(node, "multiplies three vectors entry by entry")
            else:
                inner = self._field({term.white: term.factor.beside(_LONG)}, ZERO)
            if term.c is not ONE:
                inner = self._of_datum("multiply", term.c, inner)
            found = inner if found is NOTHING else self._of_datum("add", found, inner)
        return found

    # Arithmetic on forms.

    def _add(self, a: Value, b: Value) -> Value:
        if isinstance(a, Linear) and isinstance(b, Linear):
            return a + b
        a = _noisy(a)
        b = _noisy(b)
        terms: dict[object, Term] = {}
        for x in a.terms + b.terms:
            key = id(x) if x.sign else (x.white, x.factor, x.batch)
            c = self._of_datum("add", terms[key].c, x.c) if key in terms else x.c
            terms[key] = attrs.evolve(x, c=c)
        return Noisy(a.steady + b.steady, tuple(terms.values()))

    def _negative(self, x: Value) -> Value:
        """The sign goes into c, so that terms along one vector can still be joined."""
        if isinstance(x, Linear):
            return x * _MINUS
        if isinstance(x, Node):
            return self._of_datum("negative", x)
        if any(t.sign or t.c is ONE for t in x.terms):
            return x.times(_MINUS)
        terms = (attrs.evolve(t, c=self._of_datum("negative", t.c)) for t in x.terms)
        return Noisy(x.steady * _MINUS, tuple(terms))

    def _multiply(self, node: Node, a: Value, b: Value) -> Value:
        match a, b:
            case Linear() as x, Linear() as y:
                are_vectors = x.is_long and x.is_random and y.is_long and y.is_random
                if are_vectors and (x.is_quadratic or y.is_quadratic):
                    raise Asymmetry(node, "multiplies three vectors entry by entry")
                return x * y
            case (Noisy() as u, Linear() as x) | (Linear() as x, Noisy() as u):
                self._multiply(node, u.steady, x)
                for term in u.terms:
                    self._multiply(node, term.factor, x)
                return u.times(x)
            case Noisy() as u, Noisy() as v if u.terms and v.terms:
                self._averaged.add(self._kinds[node])
                return self.stein.square(u, v)
            case (Node() as c, Linear() | Noisy() as z) | (Linear() | Noisy() as z, Node() as c):
                u = _noisy(z)
                if not any(t.sign or t.batch > 1 for t in u.terms):
                    own = u.terms + (() if u.steady.is_zero else (Term(ONE, None, u.steady),))
                    terms = (attrs.evolve(t, c=self.stein.product(t.c, c)) for t in own)
                    return Noisy(NOTHING, tuple(terms))
        raise Asymmetry(node, "multiplies a sign or a minibatch by the datum")

    def _selection(self, node: Node, test: Linear | Node, options: list[Value]) -> Value:
        """The sum of each option times its indicator. An option of NaN only guards the others."""
        if isinstance(test, Linear) and test.is_long and test.is_random:
            raise Asymmetry(node, _NONLINEAR)
        if all(isinstance(x, Linear) and not x.is_random for x in [test, *options]):
            return self._nonlinear(node, [test, *options])
        found: Value = NOTHING
        for k, x in enumerate(options):
            if isinstance(x, Linear) and x.mean.is_number and math.isnan(x.mean.payload):
                return options[1 - k]
            name = "not_equal" if node.name == "where" and not k else "equal"
            number = as_node(k * (node.name == "choose"))
            chosen = self._read(Node(name, (node, number)), [test, Linear(number)])
            found = self._add(found, self._multiply(node, chosen, x))
        return found

    def _sign(self, node: Node, x: Noisy) -> Value:
        self._averaged.add(self._kinds[node])
        leads = [t for t in x.terms if t.white is not None or not x.is_long]
        is_plain = not any(t.sign or t.batch != x.terms[0].batch for t in x.terms)
        if len(leads) != 1 or leads[0].factor.is_random or not (is_plain and x.steady.is_zero):
            raise Asymmetry(
                node, "is the sign of more than the datum's own step (put decay or momentum last)"
            )
        if x.is_long:
            return sign_in_a_mode(self.stein, leads[0], [t for t in x.terms if t.white is None])
        return sign_of_a_number(self.stein, leads[0])

    def _nonlinear(self, node: Node, operands: list[Value]) -> Linear:
        """At the means. In a mode these have to be sharp; a number keeps its slopes."""
        forms = [x for x in operands if isinstance(x, Linear) and not (x.is_long and x.is_random)]
        if len(forms) < len(operands):
            raise Asymmetry(node, _NONLINEAR)
        means = [self.stein.sharp(x) if x.slopes and not x.is_random else x.mean for x in forms]
        is_long = any(x.is_long for x in forms)
        free = new_inputs(len(forms))
        function = node.on(free)
        at_means = dict(zip(free, means, strict=True))
        mean = apply(node.name, *means) if node.name in OPERATIONS else node.on(means)
        found = Linear(mean, is_long=is_long)
        if is_long or not any(x.is_random for x in forms) or node.name not in OPERATIONS:
            return found
        slopes = substituted(gradient([function], [ONE], free), at_means)
        changes = (attrs.evolve(x, mean=ZERO).scaled(k) for x, k in zip(forms, slopes, strict=True))
        return sum(changes, found)


def _is_long(x: Value) -> bool:
    return not isinstance(x, Node) and x.is_long


def _noisy(x: Value) -> Noisy:
    if isinstance(x, Node):
        return Noisy(NOTHING, (Term(x, None, UNIT),))
    return Noisy(x) if isinstance(x, Linear) else x


def _pooled(x: Value, size: int) -> Value:
    """The mean over a minibatch."""
    if isinstance(x, Linear):
        return x
    x = _noisy(x)
    return Noisy(x.steady, tuple(attrs.evolve(t, batch=t.batch * size) for t in x.terms))
