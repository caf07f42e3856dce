"""A graph of vectors with N entries, rewritten for their few coordinates in an orthonormal basis.

Sums of vectors and their inner products are the same in any such basis. Nothing else is, so every
other operation is an `Asymmetry`.

The basis falls into blocks, and a vector has no node for a block in which it is 0. Theory can then
see which random numbers never reach an activation function.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.affine import coefficients
from masterflow._expression.arrays import Window, elementwise
from masterflow._expression.graph import Node, as_node, walk
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats
from masterflow._reductions.overlaps.long_axis import Asymmetry, LongAxis

MAX_CONSTANTS = 64
Blocks = dict[str, Any]
_UNTRACED = "cannot be traced (MonteCarlo says why)"
_EVERY = "every entry"  # the one block of an array that only repeats along the long axis


class Long(NamedTuple):
    """An array along the long axis.

    With degree 0 it repeats, with 1 it holds vectors, and with 2 the terms of inner products.
    """

    degree: int
    blocks: Blocks


class Coordinates:
    """``bases`` span the constant vectors, and ``lengths`` counts the coordinates of each block.

    With no bases it only finds `constants` and `entries`.
    """

    def __init__(
        self,
        axis: LongAxis,
        bases: Mapping[str, Floats] | None,
        lengths: Mapping[str, int],
    ) -> None:
        self.axis, self.constants = axis, list[Floats]()
        self.metric: Blocks = {}  # the squared length of a block's basis vectors, if it is not 1
        self.entries: dict[Node, Floats] = {}  # the unit vectors that a node picks
        bases = {"none": np.zeros((1, axis.size))} if bases is None else bases
        self._bases = {block: x for block, x in bases.items() if len(x)}
        self._lengths = {_EVERY: 1, **lengths, **{k: len(x) for k, x in self._bases.items()}}
        self._long: dict[Node, Long] = {}
        self._plain: dict[Node, Node] = {}

    def give(self, node: Node, value: Node | Blocks) -> None:
        """An input: another node, or for each block its vectors as (row, coordinate)."""
        if isinstance(value, Node):
            self._plain[node] = value
            return
        (outer, inner), blocks = self.axis.around(node), Blocks()
        for block, rows in value.items():
            own = Traced(rows).reshape(outer, inner, -1).swapaxes(1, 2)
            blocks[block] = own.reshape(self._shape(node, block)).node
        self._long[node] = Long(1, blocks)

    def rows(self, node: Node) -> Blocks:
        """The vectors in a node, as `give` takes them."""
        self._read([node])
        if self._long[node].degree > 1:
            raise Asymmetry(node, "multiplies two vectors entry by entry")
        blocks = self._lifted(node, node, 1).items()
        return {block: self.axis.rows(node, Traced(x)) for block, x in blocks}

    def number(self, node: Node) -> Node:
        """A node without the long axis."""
        self._read([node])
        if node in self._long:
            raise Asymmetry(node, "has an entry for each input")
        return self._plain[node]

    def summed(self, products: Blocks) -> Any:
        """Inner products, from those of the coordinates in each block."""
        terms = [x * self.metric[k] if k in self.metric else x for k, x in products.items()]
        return sum(terms[1:], terms[0]) if terms else 0.0

    def _read(self, outputs: Sequence[Node]) -> None:
        for node in walk(outputs, known := self._long.keys() | self._plain.keys()):
            if node in known:
                continue
            if node in self.axis.places:
                self._long[node] = self._along(node)
            else:
                self._plain[node] = self._across(node)

    def _shape(self, node: Node, block: str) -> tuple[int, ...]:
        return self.axis.shape(node, self._lengths[block])

    def _of_constants(self, vectors: Floats) -> Blocks:
        self.constants.append(vectors)
        return {block: vectors @ basis.T for block, basis in self._bases.items()}

    def _repeated(self, values: Any, node: Node, block: str) -> Node:
        """From what broadcasts to (outer, coordinate, inner)."""
        outer, inner = self.axis.around(node)
        whole = np.broadcast_to(values, (outer, self._lengths[block], inner))
        return Traced(whole).reshape(self._shape(node, block)).node

    def _at(self, node: Node, block: str) -> Node:
        """An operand of degree 0, as it meets a block."""
        if node in self._plain:
            return self._plain[node]
        (outer, inner), own = self.axis.around(node), self._long[node].blocks[_EVERY]
        return self._repeated(Traced(own).reshape(outer, 1, inner), node, block)

    def _degree(self, node: Node) -> int:
        return self._long[node].degree if node in self._long else 0

    def _lifted(self, node: Node, like: Node, degree: int) -> Blocks:
        """Times the vector of ones, up to this degree. A scalar gets the shape of ``like``."""
        if (own := self._degree(node)) == degree:
            return self._long[node].blocks if node in self._long else {_EVERY: self._plain[node]}
        if (number := arrays.uniform(node)).is_number and not number.payload:
            return {}
        lifted = Blocks()
        for block, ones in self._of_constants(np.ones((1, self.axis.size))).items():
            value = self._long[node].blocks.get(block) if own else self._at(node, block)
            if value is not None:
                factor = self._repeated(ones.T ** (degree - own), like, block)
                lifted[block] = elementwise("multiply", value, factor)
        return lifted

    def _entries(self, node: Node, shape: tuple[int, ...]) -> Node:
        """Single entries are inner products with unit vectors."""
        source, (outer, inner) = node.operands[0], self.axis.around(node.operands[0])
        positions = np.broadcast_to(node.payload.positions(node.shape), shape)
        row, entry, column = np.unravel_index(positions, (outer, self.axis.size, inner))
        picked, entry = np.unique(entry, return_inverse=True)
        if node.operands[1:] or self._degree(source) > 1 or len(picked) > MAX_CONSTANTS:
            raise Asymmetry(node, "reads single entries")
        units = self.entries[node] = 1.0 * (picked[:, None] == np.arange(self.axis.size))
        values = self._lifted(source, source, 1)
        terms = (
            own @ Traced(values[block]).reshape(outer, -1, inner)
            for block, own in self._of_constants(units).items()
            if block in values
        )
        return Traced(sum(terms, np.zeros((outer, len(picked), inner)))[row, entry, column]).node

    def _across(self, node: Node) -> Node:
        """A node without the long axis."""
        if not any(x in self._long for x in node.operands):
            operands = tuple(self._plain[x] for x in node.operands)
            return Node(node.name, operands, node.payload, node.shape) if operands else node
        if node.name == "view":
            return self._entries(node, node.shape)
        if node.name != "reduce" or node.payload[0] != "add":
            raise Asymmetry(node, _UNTRACED if node.name == "call" else "is no inner product")
        (source,), axes = node.operands, node.payload[1]
        if not self._degree(source):
            return self.axis.size * arrays.reduce("add", self._at(source, _EVERY), axes)
        terms = self._lifted(source, source, 2).items()
        total = self.summed({k: Traced(arrays.reduce("add", x, axes)) for k, x in terms})
        return Traced(np.broadcast_to(total, node.shape)).node

    def _along(self, node: Node) -> Long:
        """A node with the long axis."""
        name, operands, axis = node.name, node.operands, self.axis.places[node].axis
        if name == "constant":
            self.give(node, self._of_constants(self.axis.rows(node, node.payload)))
            return self._long[node]
        mixed = {"concatenate": node.payload, "scan": len(node.shape) - 1}.get(name)
        if axis == (len(node.shape) - 2 if name == "solve" else mixed):
            raise Asymmetry(node, "joins or mixes the entries")
        fixed = coefficients(node)
        if name == "call":
            raise Asymmetry(node, _UNTRACED)
        if name == "cholesky" or any(map(self._degree, fixed)):
            raise Asymmetry(node, "acts on each entry of a vector, and is not linear")
        if name == "view" and not node.payload.strides[axis]:
            shape = self._shape(node, _EVERY)
            if operands[0] in self._long:
                return Long(0, {_EVERY: self._entries(node, shape)})
            own = [self._at(x, _EVERY) for x in operands]
            return Long(0, {_EVERY: arrays.view(own[0], shape, node.payload, *own[1:])})
        if name == "multiply":
            return self._product(node)
        linear = [x for x in operands if x not in fixed]
        degree = max(map(self._degree, linear), default=0)
        lifted = {x: self._lifted(x, node if not x.shape else x, degree) for x in linear}
        present = [k for own in lifted.values() for k in own] if degree else [_EVERY]

        def operand(x: Node, block: str) -> Node:
            if x in fixed:
                return self._at(x, block)
            zero = arrays.broadcast(as_node(0.0), self._shape(x, block))
            return lifted[x].get(block, zero)  # type: ignore[no-any-return]

        return Long(
            degree,
            {k: self._builder(node, k)(*(operand(x, k) for x in operands)) for k in present},
        )

    def _product(self, node: Node) -> Long:
        a, b = sorted(node.operands, key=self._degree)
        if (degree := self._degree(a) + self._degree(b)) > 2:
            raise Asymmetry(node, "multiplies three vectors entry by entry")
        blocks = Blocks()
        for block, second in self._lifted(b, node, self._degree(b)).items():
            first = self._long[a].blocks.get(block) if self._degree(a) else self._at(a, block)
            if first is not None:
                blocks[block] = elementwise("multiply", first, second)
        return Long(degree, blocks)

    def _builder(self, node: Node, block: str) -> Callable[..., Node]:
        """The operation of a node, for the arrays of one block."""
        name, payload, shape = node.name, node.payload, self._shape(node, block)

        def window(whole: Node, own: Window, part: Node) -> Window:
            if part not in self.axis.places or not own.strides[self.axis.places[part].axis]:
                raise Asymmetry(node, "writes to single entries")
            return self.axis.window(whole, own, part, self._lengths[block])

        if name == "view":
            own = window(node.operands[0], payload, node)
            return lambda source, *indices: arrays.view(source, shape, own, *indices)
        if name == "write":
            own = window(node, payload[0], node.operands[1])
            return lambda a, b, *indices: arrays.write(a, b, own, *indices, adds=payload[1])
        if name == "reduce":
            return functools.partial(arrays.reduce, payload[0], axes=payload[1])
        return lambda *operands: Node(name, operands, payload, shape)
