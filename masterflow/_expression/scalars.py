"""An array graph written out in scalars, for the lane kernel, Taylor arithmetic and SymPy."""

import functools
import math
from typing import Any

import attrs
import numpy as np

from masterflow._expression.arrays import Window
from masterflow._expression.graph import Node, Program, Shape, apply, as_node, new_inputs
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.ufuncs import power
from masterflow._numerics.arrays import Array, Floats

MOST_SCALARS = 60_000  # past this, theory is faster on the arrays
# In scalars, theory would take a pivot for a jump, and could not find where a NaN begins.
_UNWRITTEN = ("solve", "cholesky", "isnan")
_as_nodes = np.frompyfunc(lambda x: Node("constant", payload=x), 1, 1)


@attrs.frozen(eq=False)
class Whole:
    """The payload of a scalar ``call`` that runs an array program, on batches."""

    program: Program
    reason = "large arrays, linear algebra or a test for NaN"
    why_uncompiled = f"The rule is averaged in NumPy, because it has {reason}."

    @property
    def branches_on_state(self) -> bool:
        """As for `Opaque`."""
        return any(call.branches_on_state for call in self.program.calls)

    def on_rows(self, rows: Floats) -> Floats:
        """As for `Opaque`."""
        return evaluate_rows(self.program, rows)


def whole_of(program: Program) -> Program | None:
    """The array program behind a scalar one that is nothing but its call."""
    return program.arrays if any(isinstance(x, Whole) for x in program.calls) else None


def scalar_count(program: Program) -> float:
    """About how many operations `in_scalars` would write."""
    total = 0.0
    for position, (name, operands, payload) in program.body():
        size = math.prod(program.shapes[position])
        if name in _UNWRITTEN:
            return math.inf
        if name == "view" and payload.jumps:
            is_table = program.instructions[operands[0]].name == "constant"
            total += size * (1 if is_table else 1 + _options(payload) / 32)
        elif name == "write" and payload[0].jumps:
            total += 2 * math.prod(program.shapes[operands[1]]) * _options(payload[0])
        elif name == "reduce":
            total += math.prod(program.shapes[operands[0]])
        elif name in OPERATIONS or name in ("scan", "call"):
            total += size
    return total


def _options(window: Window) -> int:
    return math.prod(count for count, _ in window.jumps)


def _objects(nodes: Any, shape: Shape) -> Array:
    return np.array(nodes, object).reshape(shape)


class _Expansion:
    """Arrays of scalar nodes. A constant stays numbers, since it may be a large table."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def _once(self, key: Any, make: Any) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def nodes(self, value: Array) -> Array:
        """Whether it holds numbers or nodes."""
        if value.dtype != object:
            return _objects(_as_nodes(value.astype(object)), value.shape)
        return value

    def _places(self, window: Window, shape: Shape, indices: list[Array]) -> Any:
        """For each entry: its first place, the node that numbers its options, and their jumps."""
        arrays = (np.broadcast_to(x, shape).flat for x in (window.positions(shape), *indices))
        for first, *own in zip(*arrays, strict=True):
            number, jumps = None, []
            for (count, stride), index in zip(window.jumps, map(as_node, own), strict=True):
                if index.is_number:
                    first += int(index.payload) * stride
                elif stride:
                    jumps.append((count, stride))
                    number = index if number is None else self._joined(number, count, index)
            yield int(first), number, tuple(jumps)

    def _joined(self, number: Node, count: int, index: Node) -> Any:
        return self._once((number, count, index), lambda: number * count + index)

    def _offsets(self, jumps: tuple[tuple[int, int], ...]) -> Any:
        counts, strides = zip(*jumps, strict=True)
        return self._once(jumps, lambda: Window(0, strides).positions(counts).ravel())

    def _chosen(self, source: Array, first: int, number: Node, jumps: Any) -> Node:
        flat, ((count, stride), *others) = source.reshape(-1), jumps
        if source.dtype == object:
            return apply("choose", number, *flat[first + self._offsets(jumps)])
        if not others and count * stride == flat.size:  # the rows of a table, read in place
            table = self._once((id(source), stride), lambda: flat.reshape(count, stride))
            return Node("lookup", (number,), (table, first))
        return Node("lookup", (number,), (flat[first + self._offsets(jumps), None], 0))

    def view(self, window: Window, shape: Shape, source: Array, indices: list[Array]) -> Array:
        """A selection among nodes, or a lookup in a table."""
        flat = source.reshape(-1)
        if not indices:
            places = window.positions(shape)
            return np.broadcast_to(flat[places.ravel()].reshape(places.shape), shape)
        nodes = [
            as_node(flat[first])
            if number is None
            else self._once(
                (id(source), first, number, jumps),
                functools.partial(self._chosen, source, first, number, jumps),
            )
            for first, number, jumps in self._places(window, shape, indices)
        ]
        return _objects(nodes, shape)

    def write(
        self, window: Window, adds: bool, target: Array, values: Array, *indices: Array
    ) -> Array:
        """Every entry that may be meant becomes a selection."""
        flat, places = target.flatten(), self._places(window, values.shape, list(indices))
        for value, (first, number, jumps) in zip(values.flat, places, strict=True):
            for option, k in enumerate([first] if number is None else first + self._offsets(jumps)):
                new = flat[k] + value if adds else value
                if number is not None:
                    new = apply("where", apply("equal", number, option), new, flat[k])
                flat[k] = new
        return flat.reshape(target.shape)

    def perform(self, name: str, payload: Any, shape: Shape, values: list[Array]) -> Any:
        """One instruction."""
        if name == "constant":
            is_numeric = shape and payload.dtype != object
            return payload if is_numeric else _objects(_as_nodes(np.array(payload, object)), shape)
        if name == "view":
            return self.view(payload, shape, values[0], values[1:])
        values = [*map(self.nodes, values)]
        if name == "guard":
            return values[0]
        if name == "write":
            return self.write(*payload, *values)
        if name == "concatenate":
            return np.concatenate(values, payload)
        if name == "scan":
            return _each(payload, 2).accumulate(values[0], -1)
        if name == "reduce":
            start = {"initial": as_node(-math.inf)} if payload[0] == "shift" else {}
            return _objects(_each(payload[0], 2).reduce(values[0], payload[1], **start), shape)
        if name == "call":
            count = math.prod(shape[:-1])
            rows = np.hstack(
                [np.empty((count, 0), object), *(x.reshape(count, -1) for x in values)]
            )
            return _objects([_called(payload, row, shape[-1]) for row in rows], shape)
        return _objects(_each(name, len(values))(*values), shape)


def _each(name: str, operands: int) -> Any:
    function = power if name == "power" else functools.partial(apply, name)
    return np.frompyfunc(function, operands, 1, identity=None)


def _called(function: Any, operands: Any, results: int) -> list[Node]:
    call = Node("call", tuple(operands), function)
    return [Node("item", (call,), k) for k in range(results)]


def in_scalars(program: Program, most: float = MOST_SCALARS) -> Program:
    """The same function, of the flattened inputs. A large one becomes a single call."""
    inputs = new_inputs(program.sizes[0])
    if program.outputs and scalar_count(program) > most:
        whole = Program.of(inputs, _called(Whole(program), inputs, program.sizes[1]))
        return attrs.evolve(whole, arrays=program)
    values, start, expansion = [], 0, _Expansion()
    for shape in program.shapes[: program.inputs]:
        values.append(_objects(inputs[start : (start := start + math.prod(shape))], shape))
    for position, (name, operands, payload) in program.body():
        own = [values[k] for k in operands]
        values.append(expansion.perform(name, payload, program.shapes[position], own))
    outputs = [x for k in program.outputs for x in expansion.nodes(values[k]).flat]
    return attrs.evolve(Program.of(inputs, outputs), arrays=program)
