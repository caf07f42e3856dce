"""A graph of vectors with N entries, rewritten for their few coordinates in an orthonormal basis.

Linear combinations and inner products have the same form in every such basis:

    (a u + b v)_k = a u_k + b v_k,        u . v = sum_k u_k v_k.

So a graph that is made of them stays true if its long axis runs over the coordinates k, in place of
the entries. Any other operation on a vector is an `Asymmetry`. Two forms are inner products in
disguise: ``sum(u)`` is one with the vector of ones, and ``u[i]`` with a unit vector.

The basis falls into named *blocks*, and a vector has no node for a block in which it is 0. Theory
can then see which random numbers never reach an activation function.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.graph import Instruction, Node, Shape, as_node, inputs_of, walk
from masterflow._expression.structure import coefficients
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats
from masterflow._reductions.overlaps.long_axis import Asymmetry, LongAxis

Blocks = dict[str, Any]  # an array for each block of the basis

_NUMBER = "number"  # the one block, of length 1, of what does not vary along the long axis


class Components(NamedTuple):
    """A node in the basis. Its degree is its number of factors that are vectors.

    ======  ================================================================  =========
    degree  holds                                                             example
    ======  ================================================================  =========
    0       numbers, which at most repeat along the long axis                 ``w @ x``
    1       vectors                                                           ``w - x``
    2       the terms of inner products, of which only the sum means a thing  ``w * x``
    ======  ================================================================  =========
    """

    degree: int
    blocks: dict[str, Node]


class Coordinates:
    """Rewrites a graph. Give it the inputs, and then ask for the `rows` or `number` of any node.

    ``bases`` holds the basis vectors of the blocks that span the graph's constant vectors, as
    (vector, entry). `dry_run` finds those. The other blocks are known only by the coordinates that
    are given in them.
    """

    def __init__(self, axis: LongAxis, bases: Mapping[str, Floats]) -> None:
        self.axis = axis
        self.metric: Blocks = {}  # the squared length of a block's basis vectors, if it is not 1
        self.constants: list[Floats] = []  # the constant vectors that have been met
        self.units: dict[Node, Floats] = {}  # those of them by which a node reads single entries
        self._bases = {block: x for block, x in bases.items() if len(x)}
        self._lengths = {block: len(x) for block, x in bases.items()} | {_NUMBER: 1}
        self._known: dict[Node, Components] = {}

    def give_number(self, node: Node, value: Node) -> None:
        """Set a node that does not vary along the long axis."""
        self._known[node] = Components(0, {_NUMBER: value})

    def give_rows(self, node: Node, rows: Blocks) -> None:
        """Set the vectors of a long node, as (vector, coordinate) in each block."""
        blocks = {}
        for block, own in rows.items():
            self._lengths[block] = own.shape[1]
            values = Traced(own).reshape(*self.axis.around(node), -1).swapaxes(1, 2)
            blocks[block] = self._shaped(values, node, block)
        self._known[node] = Components(1, blocks)

    def number(self, node: Node) -> Node:
        """A node without the long axis, as a function of the coordinates."""
        if node in self.axis.places:
            raise Asymmetry(node, "has an entry for each input")
        self._read([node])
        return self._at(node, _NUMBER)

    def rows(self, nodes: Sequence[Node]) -> Blocks:
        """The vectors of some long nodes in one stack, as (vector, coordinate) in each block."""
        self._read(nodes)
        for node in nodes:
            if self._degree(node) > 1:
                raise Asymmetry(node, "multiplies two vectors entry by entry")
        return {
            block: np.concatenate([self.axis.rows(x, Traced(values[x])) for x in nodes])
            for block, values in self._aligned(nodes, 1, nodes[0]).items()
        }

    def summed(self, products: Blocks) -> Any:
        """Inner products, from those of the coordinates in each block."""
        terms = [x * self.metric[k] if k in self.metric else x for k, x in products.items()]
        return sum(terms[1:], terms[0]) if terms else 0.0

    # One rule for each kind of node.

    def _read(self, outputs: Sequence[Node]) -> None:
        for node in walk(outputs, self._known):
            if node in self._known:
                continue
            if self.axis.places.keys().isdisjoint([node, *node.operands]):
                operands = [self._at(x, _NUMBER) for x in node.operands]
                self.give_number(node, node.on(operands) if operands else node)
            elif node.name == "call":
                raise Asymmetry(node, "cannot be traced (MonteCarlo says why)")
            elif node.name == "constant":
                self.give_rows(node, self._projected(self.axis.rows(node, node.payload)))
            elif node in self.axis.places:
                self._known[node] = self._long(node)
            elif node.name == "view":
                self.give_number(node, self._entries(node))
            else:
                self.give_number(node, self._inner_product(node))

    def _inner_product(self, node: Node) -> Node:
        """A node that removes the long axis has to be a sum over it."""
        if node.name != "reduce" or node.payload[0] != "add":
            raise Asymmetry(node, "is no inner product")
        (terms,) = node.operands
        axes = node.payload[1]
        if not self._degree(terms):  # this needs no vector of ones, which would be one more overlap
            return self.axis.size * arrays.reduce("add", self._at(terms, _NUMBER), axes)
        blocks = self._raised(terms, 2, terms)
        total = self.summed({k: Traced(arrays.reduce("add", x, axes)) for k, x in blocks.items()})
        return Traced(np.broadcast_to(total, node.shape)).node

    def _entries(self, node: Node) -> Node:
        """A view of single entries: ``u[i] = u . e_i``."""
        source = node.operands[0]
        outer, inner = self.axis.around(source)
        if self._degree(source) > 1:
            raise Asymmetry(node, "reads single entries")
        self.units[node], index = self.axis.entries(node)
        vectors = self._raised(source, 1, source)
        total = np.zeros((outer, len(self.units[node]), inner))
        for block, units in self._projected(self.units[node]).items():
            if block in vectors:
                total = total + units @ Traced(vectors[block]).reshape(outer, -1, inner)
        return Traced(total[index]).node

    def _long(self, node: Node) -> Components:
        """A node with the long axis has to treat all its entries alike, and vectors linearly."""
        axis = self.axis.places[node].axis
        self.axis.require_alike(node)
        if node.name in ("cholesky", *arrays.LAPACK) or any(map(self._degree, coefficients(node))):
            raise Asymmetry(node, "acts on each entry of a vector, and is not linear")
        match node:
            case Node("multiply"):
                return self._product(node)
            case Node("view", [source, *_], window) if not window.strides[axis]:
                if source in self.axis.places:
                    return Components(0, {_NUMBER: self._entries(node)})
                operands = [self._at(x, _NUMBER) for x in node.operands]
                return Components(0, {_NUMBER: self.axis.operation(node, operands, 1)})
        return self._linear(node)

    def _product(self, node: Node) -> Components:
        """The degrees of two factors add."""
        lower, higher = sorted(node.operands, key=self._degree)
        degree = self._degree(lower) + self._degree(higher)
        if degree > 2:
            raise Asymmetry(node, "multiplies three vectors entry by entry")
        return Components(degree, self._times(lower, self._known[higher].blocks))

    def _linear(self, node: Node) -> Components:
        """Any other operation is linear in all but its coefficients, so it acts block by block."""
        # They are told by position, since one node may be both: ``where(test, test, x)``.
        numbered = dict(enumerate(node.operands))
        fixed = coefficients(Instruction(node.name, tuple(numbered), node.payload))
        terms = [x for k, x in numbered.items() if k not in fixed]
        degree = max(map(self._degree, terms), default=0)
        aligned = self._aligned(terms, degree, node) if terms else {_NUMBER: {}}
        blocks = {}
        for block, values in aligned.items():
            operands = [
                self._at(x, block) if k in fixed else values[x] for k, x in numbered.items()
            ]
            blocks[block] = self.axis.operation(node, operands, self._lengths[block])
        return Components(degree, blocks)

    # The arithmetic of blocks.

    def _degree(self, node: Node) -> int:
        return self._known[node].degree

    def _projected(self, vectors: Floats) -> Blocks:
        """The coordinates of constant vectors."""
        self.constants.append(vectors)
        return {block: vectors @ basis.T for block, basis in self._bases.items()}

    def _shape(self, node: Node, block: str) -> Shape:
        return self.axis.shape(node, self._lengths[block])

    def _shaped(self, values: Any, node: Node, block: str) -> Node:
        """A long node's array in a block, from what broadcasts to (outer, coordinate, inner)."""
        outer, inner = self.axis.around(node)
        whole = np.broadcast_to(values, (outer, self._lengths[block], inner))
        return Traced(whole).reshape(self._shape(node, block)).node

    def _at(self, node: Node, block: str) -> Node:
        """A node's array in a block. Numbers are the same for every coordinate."""
        degree, blocks = self._known[node]
        if degree:
            return blocks[block]
        if node not in self.axis.places:
            return blocks[_NUMBER]
        outer, inner = self.axis.around(node)
        return self._shaped(Traced(blocks[_NUMBER]).reshape(outer, 1, inner), node, block)

    def _times(self, node: Node, factors: Blocks) -> Blocks:
        """The products of a node with some factors, in the blocks where neither is 0."""
        degree, blocks = self._known[node]
        return {
            block: arrays.elementwise("multiply", self._at(node, block), factor)
            for block, factor in factors.items()
            if block in blocks or not degree
        }

    def _raised(self, node: Node, degree: int, like: Node) -> Blocks:
        """A node times the vector of ones, as often as gives this degree, in the shape of ``like``.

        So ``w - 0.1`` is ``w - 0.1 * ones``, and ``sum(w)`` is ``sum(w * ones)``.
        """
        missing = degree - self._degree(node)
        if not missing:
            return self._known[node].blocks
        number = arrays.uniform(node)
        if number.is_number and number.payload == 0:
            return {}
        ones = self._projected(np.ones((1, self.axis.size)))
        return self._times(node, {k: self._shaped(x.T**missing, like, k) for k, x in ones.items()})

    def _aligned(self, nodes: Sequence[Node], degree: int, like: Node) -> dict[str, Any]:
        """For each block that any of the nodes has, the array of each of them, at one degree.

        A scalar gets the shape of ``like``.
        """
        raised = {x: self._raised(x, degree, x if x.shape else like) for x in nodes}
        return {
            block: {
                x: own.get(block, arrays.broadcast(as_node(0.0), self._shape(x, block)))
                for x, own in raised.items()
            }
            for block in dict.fromkeys(itertools.chain(*raised.values()))
        }


def dry_run(axis: LongAxis, outputs: Sequence[Node]) -> Coordinates:
    """Read a graph with zeros for all coordinates, to find its `constants` or its `Asymmetry`."""
    coordinates = Coordinates(axis, {"any": np.zeros((1, axis.size))})
    for node in inputs_of(outputs):
        if node in axis.places:
            coordinates.give_rows(node, {"any": np.zeros((axis.count(node), 1))})
    for node in outputs:
        if node in axis.places:
            coordinates.rows([node])
        else:
            coordinates.number(node)
    return coordinates


def rows_of(counts: Mapping[Any, int]) -> dict[Any, slice]:
    """Where each lies, in a stack of so many rows of each."""
    ends = [0, *itertools.accumulate(counts.values())]
    return dict(zip(counts, map(slice, ends, ends[1:]), strict=True))
