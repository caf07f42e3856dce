"""A function of finite data as a table, so that it need never be called again."""

import contextlib
import functools
import hashlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from masterflow._errors import ModelError, within_memory
from masterflow._expression.copying import is_library, names_in
from masterflow._expression.dtypes import narrowed, seen
from masterflow._expression.graph import Node, Program, as_node, inputs_of
from masterflow._expression.guards import enforced
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.traced import Traced
from masterflow._model.draws import Draws, Table
from masterflow._model.functions import LargeIntegers, UserFunction
from masterflow._model.inputs import EXACT_INTEGERS
from masterflow._model.values import packed
from masterflow._numerics.arrays import Array, read_only
from masterflow._sources.sources import Finite

MAX_TABULATED_ATOMS = 2**20  # with more, the function is computed at each step instead


@attrs.frozen(eq=False, slots=False)
class Tabulation:
    """A table whose row is the integer field ``key`` or, with no key, a joint atom of sources."""

    values: Array
    key: str | None
    sizes: dict[int, int]  # of those sources, by their position among the measure's
    fingerprints: frozenset[bytes]  # of what the function read then, but for its own memory
    is_rounded: bool  # whether it gave integers that are too large for floats

    def read(self, fields: dict[str, Traced], sources: list[Node]) -> Traced:
        """The function's value for a datum."""
        row = as_node(0.0) if self.key is None else fields[self.key].node
        for k, size in self.sizes.items():
            row = sources[k] if row.is_number else row * size + sources[k]
        value = Table({"value": self.values}).row(Traced(row))["value"]
        return LargeIntegers(value, None) if self.is_rounded else value


@within_memory
def tabulate(function: UserFunction, fields: dict[str, Traced], draws: Draws) -> Tabulation | None:
    """Check a function of a measure's fields, and tabulate it if its arguments are finite."""
    before, result = fingerprints(function.function), function.trace(fields)
    given = [*function.select(fields).values()]
    given += [x.residue for x in given if isinstance(x, LargeIntegers) and x.residue is not None]
    arguments = [x.node for x in given]
    needed = set(inputs_of(arguments))
    sources = {k: draws.sources[k] for k, node in enumerate(draws.nodes) if node in needed}
    sizes = {k: source.size for k, source in sources.items() if isinstance(source, Finite)}
    if draws.symbols or any(draws.nodes[k].shape for k in sizes):
        return None
    if not sizes or len(sizes) < len(sources) or math.prod(sizes.values()) > MAX_TABULATED_ATOMS:
        return None
    inputs, key = [draws.nodes[k] for k in sizes], None
    atoms: Array = np.indices(list(sizes.values())).reshape(len(sizes), -1).astype(float)
    rows: Array = np.arange(atoms.shape[1])
    # A function of a chain's state needs a row for each state, not for each transition.
    for name, field in fields.items():
        is_index = field.dtype.kind == "i" and not field.ndim
        if is_index and inputs_of(arguments, [field.node]) == [field.node]:
            values = np.unique(evaluate_rows(Program.of(inputs, [field.node]), atoms.T))
            if values[0] >= 0 and values[-1] < len(rows):
                inputs = [field.node]
                atoms = values[None]
                rows = values.astype(int)
                key = name
                sizes = {}
                break
    table = np.zeros((rows[-1] + 1, result.size))
    table[rows] = evaluate_rows(Program.of(inputs, enforced([result.node])), atoms.T)
    if (bad := np.argwhere(~np.isfinite(table))).size:
        where = f"{key} = {bad[0, 0]}" if key else f"row {bad[0, 0]} of the data, counting from 0"
        raise ModelError(
            f"{function.label} is {table[tuple(bad[0])]} for {where}. It must be finite for every "
            "datum that can occur."
        )
    column = narrowed(table.reshape(-1, *result.shape), result.dtype)
    is_whole = seen(result.dtype).kind == "i" or all(x.dtype.kind in "iu" for x in given)
    is_rounded = is_whole and abs(table).max() >= EXACT_INTEGERS
    read = before & fingerprints(function.function)
    return Tabulation(read_only(column), key, sizes, read, is_rounded)


def fingerprints(function: Callable[..., Any]) -> frozenset[bytes]:
    """Digests of the values outside a function that it can read, as far as they show."""
    digests, seen, pending = set(), set(), list[Any]([function])
    while pending:
        if inspect.ismodule(value := pending.pop()) or (callable(value) and id(value) in seen):
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismethod(value):
            pending += [value.__func__, value.__self__]
        elif inspect.isfunction(value):
            pending += [] if is_library(value.__globals__.get("__name__")) else _read_by(value)
        else:
            with contextlib.suppress(Exception):  # such as an open file
                digests.add(hashlib.sha256(packed((len(pending), value))).digest())
    return frozenset(digests)


def _read_by(function: Any) -> list[Any]:
    """Its defaults, its closure, the globals that it names, and such names in their modules."""
    names = names_in(function.__code__)
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            found.append(cell.cell_contents)
    found += [function.__globals__[x] for x in sorted(names) if x in function.__globals__]
    spaces = [vars(x) for x in found if inspect.ismodule(x) or inspect.isclass(x)]
    return found + [space[x] for space in spaces for x in sorted(names) if x in space]
