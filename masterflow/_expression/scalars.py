"""An array graph written out in scalars, for the lane kernel, Taylor arithmetic and SymPy."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from masterflow._expression.arrays import ON_MATRICES, Jumps, Window
from masterflow._expression.graph import Node, Program, Shape, apply, as_node, new_inputs
from masterflow._expression.numpy_reader import evaluate_rows, side_by_side, split_rows
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.ufuncs import power
from masterflow._numerics.arrays import Array, Floats

MOST_SCALARS = 60_000  # operations; past this, theory is faster on the arrays
_PER_PAIR = 8  # operations in a sort, for each pair of entries
_OPTIONS_PER_OPERATION = 32  # of a selection among nodes; a rough price


@attrs.frozen(eq=False)
class Whole:
    """The payload of a scalar ``call`` that runs an array program, on batches."""

    program: Program
    reason = "large arrays, linear algebra or a test for NaN"
    why_uncompiled = f"The rule is averaged in NumPy, because it has {reason}."

    def on_rows(self, rows: Floats) -> Floats:
        """As for `Opaque`."""
        return evaluate_rows(self.program, rows)


def whole_of(program: Program) -> Program | None:
    """The array program behind a scalar one that is nothing but its call."""
    return program.arrays if any(isinstance(x, Whole) for x in program.calls) else None


def _options(window: Window) -> int:
    return math.prod(count for count, _ in window.jumps)


def scalar_count(program: Program) -> float:
    """About how many operations `in_scalars` would write."""
    sizes = [*map(math.prod, program.shapes)]
    total = 0.0
    for position, (name, operands, payload) in program.body():
        match name:
            # In scalars, theory would take a pivot for a jump, and not find where a NaN begins.
            case _ if name in (*ON_MATRICES, "isnan"):
                return math.inf
            case "sort" | "argsort":
                total += _PER_PAIR * sizes[position] * program.shapes[position][-1]
            case "view" if payload.jumps:
                total += sizes[position]
                if program.instructions[operands[0]].name != "constant":
                    total += sizes[position] * _options(payload) / _OPTIONS_PER_OPERATION
            case "write" if payload[0].jumps:  # a test and a selection for each option
                total += 2 * sizes[operands[1]] * _options(payload[0])
            case "reduce":
                total += sizes[operands[0]]
            case _ if name in OPERATIONS or name in ("scan", "call"):
                total += sizes[position]
    return total


_constants: Any = np.frompyfunc(lambda x: Node("constant", payload=x), 1, 1)


def _on_nodes(name: str, operands: int = 2) -> Any:
    """An operation as a ufunc, for arrays of nodes."""
    function = power if name == "power" else functools.partial(apply, name)
    return np.frompyfunc(function, operands, 1, identity=None)


def _called(function: Any, operands: Any, results: int) -> list[Node]:
    call = Node("call", tuple(operands), function)
    return [Node("item", (call,), k) for k in range(results)]


def _offsets(jumps: Jumps) -> Any:
    """Of all the entries that some indices may mean, in C order."""
    counts, strides = zip(*jumps, strict=True)
    return Window(0, strides).positions(counts).ravel()


def _order(row: Array) -> list[Node]:
    """A stable argsort, with NaN last. An entry's rank is the number of those before it."""
    ranks = [as_node(0.0)] * len(row)
    for i, j in itertools.combinations(range(len(row)), 2):
        is_nan = apply("isnan", row[j])
        keeps = apply("logical_or", apply("less_equal", row[i], row[j]), is_nan)
        ranks[i] += 1.0 - keeps
        ranks[j] += keeps
    return [
        sum((i * apply("equal", rank, k) for i, rank in enumerate(ranks)), as_node(0.0))
        for k in range(len(row))
    ]


def _sorted(row: Array) -> list[Node]:
    """By exchanges of neighbours, in which theory sees corners and no jumps. NaN comes last."""
    entries = list(row)
    for end in reversed(range(len(row))):
        for k in range(end):
            a, b = entries[k : k + 2]
            least = apply("where", apply("isnan", b), a, apply("minimum", a, b))
            entries[k] = apply("where", apply("isnan", a), b, least)
            entries[k + 1] = apply("maximum", a, b)
    return entries


class _Unrolling:
    """The values of a program, as arrays of scalar nodes.

    An array of constants stays numbers until it is computed with, since it may be a large table.
    """

    def __init__(self, inputs: list[Array]) -> None:
        self.values = inputs  # at each position so far
        # Entries that share an index or a table must share its node too.
        self._offsets = functools.cache(_offsets)
        self._joined = functools.cache(lambda option, count, index: option * count + index)
        self._table = functools.cache(lambda k, count: self.values[k].reshape(count, -1))
        self._picked = functools.cache(self._pick)

    def _places(
        self, window: Window, shape: Shape, indices: list[Array]
    ) -> Iterator[tuple[int, Any, Jumps]]:
        """For each entry: its first place, the node (or None) that picks an option, their jumps."""
        arrays = (np.broadcast_to(x, shape).flat for x in (window.positions(shape), *indices))
        for first, *own in zip(*arrays, strict=True):
            option = None
            jumps: Jumps = ()
            for (count, stride), index in zip(window.jumps, map(as_node, own), strict=True):
                if index.is_number:
                    first += int(index.payload) * stride
                elif stride:
                    jumps += ((count, stride),)
                    option = index if option is None else self._joined(option, count, index)
            yield int(first), option, jumps

    def _pick(self, source: int, first: int, option: Any, jumps: Jumps) -> Node:
        """A selection among nodes, or a lookup in a table."""
        flat = self.values[source].flat
        if not jumps:
            return as_node(flat[first])
        if flat.base.dtype == object:
            return apply("choose", option, *flat[first + self._offsets(jumps)])
        count, stride = jumps[0]
        if len(jumps) == 1 and count * stride == len(flat):  # the rows of a table, read in place
            return Node("lookup", (option,), (self._table(source, count), first))
        return Node("lookup", (option,), (flat[first + self._offsets(jumps)][:, None], 0))

    def _write(
        self, window: Window, adds: bool, target: Array, values: Array, *indices: Array
    ) -> Array:
        """Every entry that may be meant becomes a selection."""
        flat = target.flatten()
        places = self._places(window, values.shape, list(indices))
        for value, (first, option, jumps) in zip(values.flat, places, strict=True):
            for number, k in enumerate(first + self._offsets(jumps) if jumps else [first]):
                new = flat[k] + value if adds else value
                if jumps:
                    new = apply("where", apply("equal", option, number), new, flat[k])
                flat[k] = new
        return flat

    def nodes(self, position: int) -> Array:
        """A value as nodes, whether it holds numbers or nodes."""
        value = self.values[position]
        return value if value.dtype == object else np.asarray(_constants(value))

    def perform(self, name: str, operands: tuple[int, ...], payload: Any, shape: Shape) -> Any:
        """The entries of one instruction, in C order."""
        if name == "constant":
            is_table = shape and payload.dtype != object
            return payload if is_table else _constants(np.array(payload, object))
        if name == "view":
            source, *indices = (self.values[k] for k in operands)
            if indices:
                return [
                    self._picked(operands[0], *x) for x in self._places(payload, shape, indices)
                ]
            places = payload.positions(shape)
            return np.broadcast_to(source.take(places), shape)
        values = [*map(self.nodes, operands)]
        match name, payload:
            case "guard", _:
                return values[0]
            case "write", _:
                return self._write(*payload, *values)
            case "concatenate", axis:
                return np.concatenate(values, axis)
            case "argsort", _:
                return [_order(row) for row in values[0].reshape(-1, shape[-1])]
            case "sort", _:
                return [_sorted(row) for row in values[0].reshape(-1, shape[-1])]
            case "scan", operation:
                return _on_nodes(operation).accumulate(values[0], -1)
            case "reduce", ("shift", axes):  # even of one entry, since theory ignores a shift
                return _on_nodes("shift").reduce(values[0], axes, initial=as_node(-math.inf))
            case "reduce", (operation, axes):
                return _on_nodes(operation).reduce(values[0], axes)
            case "call", function:
                rows = side_by_side(values, math.prod(shape[:-1]))
                return [_called(function, row, shape[-1]) for row in rows]
        return _on_nodes(name, len(values))(*values)


@np.errstate(all="ignore")  # a ufunc on nodes would report what folding constants left behind
def in_scalars(program: Program, most: float = MOST_SCALARS) -> Program:
    """The same function, of the flattened inputs. A large one becomes a single call."""
    inputs = new_inputs(program.sizes[0])
    if program.outputs and scalar_count(program) > most:
        outputs = _called(Whole(program), inputs, program.sizes[1])
    else:
        arrays = split_rows(np.array([inputs], object), program.shapes[: program.inputs])
        unrolling = _Unrolling([x[0, ...] for x in arrays])
        for position, instruction in program.body():
            shape = program.shapes[position]
            unrolling.values.append(np.reshape(unrolling.perform(*instruction, shape), shape))
        outputs = [x for k in program.outputs for x in unrolling.nodes(k).flat]
    return attrs.evolve(Program.of(inputs, outputs), arrays=program)
