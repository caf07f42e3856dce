"""Scalar graphs as array graphs along the modes, with few multiplications for each mode.

Each value is held as ``number * constants * rest``, so that the numbers are multiplied once, and
``std * std * m * m + std * std * v`` becomes ``variance * (m * m + v)``.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from masterflow._backend.lowering import multiply_add
from masterflow._expression import arrays
from masterflow._expression.graph import Node, fold
from masterflow._modes.forms import ONE, times
from masterflow._numerics.arrays import Floats

_ROUNDING = 1e-15  # within which the square of one constant is taken for another


class _Product(NamedTuple):
    number: Node = ONE
    constants: tuple[int, ...] = ()  # by their places, in order
    rest: Node = ONE


class AlongModes:
    """For inputs that stand for these constant vectors."""

    def __init__(self, constants: Mapping[Node, Floats]) -> None:
        self._given = {node: _Product(constants=(k,)) for k, node in enumerate(constants)}
        self._vectors = list(constants.values())
        self._tables = [*map(arrays.constant, self._vectors)]
        self._square = functools.cache(self._new_square)

    def _new_square(self, k: int) -> Node:
        """A large step is bound by memory, so a spectrum that is there already is read once."""
        square = self._vectors[k] ** 2
        for vector, table in zip(self._vectors, self._tables, strict=True):
            if np.allclose(vector, square, _ROUNDING, 0):
                return table
        return self._tables[k] * self._tables[k]

    def _value(self, x: _Product) -> Node:
        factors = []
        for k, power in collections.Counter(x.constants).items():
            factors += [self._square(k)] * (power // 2) + [self._tables[k]] * (power % 2)
        return functools.reduce(times, [*factors, x.rest, x.number])

    def _operation(self, node: Node, operands: list[_Product]) -> _Product:
        match node.name, operands:
            case _, []:
                return _of(node)
            case "negative", [a]:
                return a._replace(number=-a.number)
            case "multiply", [a, b]:
                constants = tuple(sorted(a.constants + b.constants))
                return _Product(times(a.number, b.number), constants, times(a.rest, b.rest))
            case "divide", [a, _Product(number, (), rest)] if rest is ONE:
                return a._replace(number=a.number / number)
            case "subtract", [a, b]:
                return self._operation(Node("add"), [a, b._replace(number=-b.number)])
            case "add", _:
                counts = [collections.Counter(x.constants) for x in operands]
                shared = counts[0] & counts[1]
                own = (tuple((x - shared).elements()) for x in counts)
                terms = (x._replace(constants=k) for x, k in zip(operands, own, strict=True))
                found = _of(multiply_add(*map(self._value, terms)))
                return found._replace(constants=tuple(shared.elements()))
        return _of(arrays.elementwise(node.name, *map(self._value, operands)))

    def __call__(self, outputs: Sequence[Node], given: Mapping[Node, Node]) -> list[Node]:
        """The outputs, with other nodes for some inputs. Some of those are arrays."""
        found = fold(outputs, self._operation, self._given | {k: _of(x) for k, x in given.items()})
        return [self._value(found[x]) for x in outputs]


def _of(node: Node) -> _Product:
    return _Product(rest=node) if node.shape else _Product(number=node)
