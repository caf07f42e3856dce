"""A function of finite data as a table, so that it need never be called again."""

import contextlib
import math
from collections.abc import Callable

import attrs
import numpy as np

from masterflow._errors import ModelError, within_memory
from masterflow._expression.dtypes import joined, narrowed, seen
from masterflow._expression.graph import Program, inputs_of
from masterflow._expression.guards import enforced
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.traced import Traced, nodes_of
from masterflow._model.draws import Draws, Fields, entry_of
from masterflow._model.fingerprints import fingerprints
from masterflow._model.functions import LargeIntegers, UserFunction
from masterflow._model.inputs import EXACT_INTEGERS
from masterflow._numerics.arrays import Array, read_only
from masterflow._sources import Finite

MAX_TABULATED_ATOMS = 2**20  # with more, the function is computed at each step instead; a choice

_Draw = Callable[[Draws], Fields]


@attrs.frozen(eq=False, slots=False)
class Tabulation:
    """A function's values. Their row is the integer field ``key``, or a joint atom of sources."""

    function: UserFunction
    draw: _Draw  # of the measure whose fields it takes
    values: Array
    key: str | None
    sizes: dict[int, int]  # of those sources, by their position back from the measure's last
    fingerprints: frozenset[bytes]  # of what the function read then, but for its own memory
    is_rounded: bool  # whether it gave integers that are too large for floats

    def read(self, fields: Fields, draws: Draws) -> Traced:
        """The function's value for the datum that has just been drawn."""
        draws.checks[self] = self._check
        if self.key is None:
            atoms = [(draws.nodes[k], size) for k, size in self.sizes.items()]
            row, _ = atoms[0]
            for atom, size in atoms[1:]:
                row = row * size + atom
        else:
            row = fields[self.key].node
        value = entry_of(self.values, Traced(row))
        return LargeIntegers(value, None) if self.is_rounded else value

    def _check(self) -> str:
        """A complaint, if the function would no longer give its table."""
        if fingerprints(self.function.function) >= self.fingerprints:
            return ""
        with contextlib.suppress(ModelError):
            now = _tabulate(self.function, self.draw)
            if now and np.array_equal(now.values, self.values):
                return ""
        return (
            f"{self.function.label} was tabulated by derive, and something that it reads has "
            "changed since. It keeps the old values. Call derive again for the new ones."
        )


def derived_field(function: UserFunction, draw: _Draw) -> Callable[[Fields, Draws], Traced]:
    """How a function of a measure's fields is read: from a table, if it can have one."""
    tabulation = _tabulate(function, draw)
    return tabulation.read if tabulation else lambda fields, _: function.trace(fields)


@within_memory
def _tabulate(function: UserFunction, draw: _Draw) -> Tabulation | None:
    """Check the function, and tabulate it if its arguments take few enough values."""
    draws = Draws()
    fields = draw(draws)
    before = fingerprints(function.function)
    result = function.trace(fields)
    given = [*function.select(fields).values()]
    given += [x.residue for x in given if isinstance(x, LargeIntegers) and x.residue is not None]
    arguments = nodes_of(given)
    needed = set(inputs_of(arguments))
    # Every source that it needs must be a finite scalar.
    sizes = {
        k: source.size
        for k, source in enumerate(draws.sources, -len(draws.sources))
        if isinstance(source, Finite) and draws.nodes[k] in needed and not draws.nodes[k].shape
    }
    count = math.prod(sizes.values())
    if draws.symbols or not 0 < len(sizes) == len(needed) or count > MAX_TABULATED_ATOMS:
        return None
    inputs = [draws.nodes[k] for k in sizes]
    atoms: Array = np.indices(list(sizes.values()), float).reshape(-1, count).T
    rows: Array = np.arange(count)
    # A function of a chain's state needs a row for each state, not for each transition.
    key = None
    for name, field in fields.items():
        is_index = field.dtype.kind == "i" and not field.ndim
        if is_index and inputs_of(arguments, [field.node]) == [field.node]:
            values = np.unique(evaluate_rows(Program.of(inputs, [field.node]), atoms))
            if values[0] >= 0 and values[-1] < count:
                key = name
                inputs = [field.node]
                atoms = values[:, None]
                rows = values.astype(int)
                break
    halves = np.zeros((rows[-1] + 1, len(result.halves) * result.size))
    halves[rows] = evaluate_rows(Program.of(inputs, enforced(nodes_of([result]))), atoms)
    (table,) = joined(np.hsplit(halves, len(result.halves)), [result.dtype])
    is_bad = ~np.isfinite(table)
    if is_bad.any():
        row = np.argwhere(is_bad)[0, 0]
        where = f"{key} = {row}" if key else f"row {row} of the data, counting from 0"
        raise ModelError(
            f"{function.label} is {table[is_bad][0]} for {where}. It must be finite for every "
            "datum that can occur."
        )
    column = read_only(narrowed(table.reshape(-1, *result.shape), result.dtype))
    # Whole numbers that went through floats have lost their last digits past 2**53.
    is_whole = seen(result.dtype).kind == "i" or all(x.dtype.kind in "iu" for x in given)
    is_rounded = is_whole and len(result.halves) == 1 and abs(table).max() >= EXACT_INTEGERS
    unchanged = before & fingerprints(function.function)
    return Tabulation(function, draw, column, key, sizes, unchanged, is_rounded)
