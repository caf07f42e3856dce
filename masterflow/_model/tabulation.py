"""A function of finite data as a table, so that it need never be called again."""

import math

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.batch import evaluate
from masterflow._expression.graph import Node, Program, as_node, inputs_of
from masterflow._expression.opaque import narrowed
from masterflow._expression.traced import Traced
from masterflow._model.functions import UserFunction
from masterflow._model.sources import Draws, Finite, Table
from masterflow._numerics.arrays import Array, pieces

MAX_TABULATED_ATOMS = 2**20  # with more, the function is computed at each step instead


@attrs.frozen(eq=False, slots=False)
class Tabulation:
    """A table whose row is the integer field ``key`` or, with no key, a joint atom of sources."""

    table: Table
    key: str | None
    sizes: dict[int, int]  # of those sources, by their position among the measure's

    def read(self, fields: dict[str, Traced], sources: list[Node]) -> Traced:
        """The function's value for a datum."""
        row = as_node(0.0) if self.key is None else fields[self.key].flat[0]
        for k, size in self.sizes.items():
            row = row * size + sources[k]
        return self.table.row(row)["value"]


def tabulate(function: UserFunction, fields: dict[str, Traced], draws: Draws) -> Tabulation | None:
    """Check a function of a measure's fields, and tabulate it if its arguments are finite."""
    result = function.trace(fields)
    arguments = [node for x in function.select(fields).values() for node in x.flat]
    needed = set(inputs_of(arguments))
    sources = {k: draws.sources[k] for k, node in enumerate(draws.nodes) if node in needed}
    sizes = {k: source.size for k, source in sources.items() if isinstance(source, Finite)}
    if draws.symbols:
        return None
    if not sizes or len(sizes) < len(sources) or math.prod(sizes.values()) > MAX_TABULATED_ATOMS:
        return None
    inputs, key = [draws.nodes[k] for k in sizes], None
    atoms: Array = np.indices(list(sizes.values())).reshape(len(sizes), -1).astype(float)
    rows: Array = np.arange(atoms.shape[1])
    # A function of a chain's state needs a row for each state, not for each transition.
    for name, field in fields.items():
        is_index = field.dtype.kind == "i" and not field.ndim
        if is_index and inputs_of(arguments, field.flat) == field.flat:
            values = np.unique(evaluate(Program.of(inputs, field.flat), atoms, rows.shape))
            if values[0] >= 0 and values[-1] < len(rows):
                inputs = field.flat
                atoms = values[None]
                rows = values.astype(int)
                key = name
                sizes = {}
                break
    table, program = np.zeros((rows[-1] + 1, result.size)), Program.of(inputs, result.flat)
    for piece in pieces(len(rows), 2**14):
        table[rows[piece]] = evaluate(program, atoms[:, piece], rows[piece].shape).T
    if (bad := np.argwhere(~np.isfinite(table))).size:
        where = f"{key} = {bad[0, 0]}" if key else f"row {bad[0, 0]} of the data, counting from 0"
        raise ModelError(
            f"{function.label} is {table[tuple(bad[0])]} for {where}. It must be finite for every "
            "datum that can occur."
        )
    column = narrowed(table.reshape(-1, *result.shape), result.dtype)
    return Tabulation(Table({"value": column}), key, sizes)
