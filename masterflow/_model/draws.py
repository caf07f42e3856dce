"""How a model takes its sources: as input nodes, one for each array of them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.arrays import rows
from masterflow._expression.batching import batched
from masterflow._expression.dtypes import is_complex, joined, narrowed
from masterflow._expression.graph import Node, Program, Shape
from masterflow._expression.guards import enforced, fallible
from masterflow._expression.symbols import as_constants, symbols_in
from masterflow._expression.traced import Traced, nodes_of, on_nodes, paired
from masterflow._expression.tracing import PROBES, Probe
from masterflow._model.functions import LargeIntegers
from masterflow._model.inputs import EXACT_INTEGERS, MAX_INPUT, fits_floats
from masterflow._model.labels import Dimensions
from masterflow._numerics.arrays import Array, Floats
from masterflow._sources import (
    Finite,
    RandomGraph,
    Signal,
    Source,
    StepCount,
)
from masterflow._sources.stream import stretches_of

Fields = dict[str, Traced]  # one datum

_RESIDUES = 2**11  # an integer has 64 bits, of which a float holds the first 53


class Draws:
    """Hands out an input node for each array of like sources that a model draws, in order."""

    def __init__(self, state: Mapping[str, Traced] | None = None) -> None:
        self.state = state  # for data that it steers; None while a measure is only being checked
        self.sources: list[Source | Signal] = []  # one for each node
        self.nodes: list[Node] = []
        self.feeds: dict[Node, list[Node]] = {}  # what a signal or a controlled chain follows
        self.symbols: set[Any] = set()  # SymPy's
        self.axes: list[tuple[str, Dimensions]] = []  # of the labelled arrays that the rule sees
        self.checks: dict[object, Callable[[], str]] = {}  # each says if its table is out of date

    def __call__(self, source: Source | StepCount, shape: Shape = ()) -> Traced:
        """Copies of a source."""
        if isinstance(source, StepCount):
            steps = Probe(lambda: np.arange(float(PROBES)) ** 3)  # early steps, and later ones
            return Traced(self.add(source, steps, ()), np.int64)
        seed = len(self.nodes)
        atoms = source.size if isinstance(source, Finite) else 0

        def sample() -> Floats:
            u = np.random.default_rng(seed).random((PROBES, *shape))
            return np.floor(u * atoms) if atoms else source.quantile(u)

        node = self.add(source, Probe(sample, atoms=atoms), shape)
        return Traced(node, np.int64 if atoms else float)

    def add(self, source: Source | Signal, samples: Probe, shape: Shape) -> Node:
        """The input node for one more array."""
        self.sources.append(source)
        self.nodes.append(Node("input", (), samples, shape))
        return self.nodes[-1]

    def repeated(self, count: int, make: Callable[[], Iterable[Traced]]) -> list[Traced]:
        """What ``make`` gives, as (count, ...), with fresh draws for each."""
        return self.stacked(len(self.nodes), count, list(make()))

    def stacked(self, first: int, count: int, results: list[Traced]) -> list[Traced]:
        """The results as (count, ...), when the sources from ``first`` on give so many data."""
        drawn = list(zip(self.nodes, self.sources, strict=True))[first:]
        del self.nodes[first:], self.sources[first:]
        stacks: dict[Node, Node] = {}
        for node, source in drawn:
            if isinstance(source, StepCount):  # it counts steps, not data
                self.nodes.append(node)
                self.sources.append(source)
                continue
            if isinstance(source, Signal):
                stacks[node] = self.add(source, lagged(node.payload, count), (count, *node.shape))
                self.feeds[node] = batched(self.feeds[node], stacks, count)
            else:
                stacks[node] = self(source, (count, *node.shape)).node
            if node in self.feeds:
                self.feeds[stacks[node]] = self.feeds.pop(node)
        return on_nodes(batched(nodes_of(results), stacks, count), (x.dtype for x in results))

    def graph(self, given: Iterable[Node], outputs: Iterable[Traced]) -> RandomGraph:
        """The outputs, as a function of some inputs and of these draws."""
        inputs = [*given, *self.nodes]
        nodes = nodes_of(outputs)
        nodes = enforced(nodes, fallible(nodes, self.feeds))
        feeds = {
            k: Program.of(inputs, enforced(self.feeds[node]))
            for k, node in enumerate(self.nodes)
            if node in self.feeds
        }
        return RandomGraph(Program.of(inputs, nodes), tuple(self.sources), feeds)

    def stretch(self, fields: Fields, steps: int, seed: int) -> dict[str, Array]:
        """The values of some fields for one member, as (step, ...)."""
        if self.symbols:
            raise UnsupportedError("These data hold symbols.", "Give them numbers.")
        size = steps * sum(x.size for x in nodes_of(fields.values()))
        if size > MAX_INPUT:
            raise UnsupportedError(f"{size:,} numbers are past the limit of {MAX_INPUT:,}.")
        # Each field by itself, so that one which fails leaves the others as they are.
        program = Program.of(self.nodes, [enforced([x])[0] for x in nodes_of(fields.values())])
        stretches = stretches_of(attrs.evolve(self.graph([], []), program=program), 1, steps, seed)
        arrays = joined(stretches, (x.dtype for x in fields.values()))
        return {
            name: values if isinstance(x, LargeIntegers) else narrowed(values, x.dtype)
            for (name, x), (values,) in zip(fields.items(), arrays, strict=True)
        }

    def note_fields(self, axes: Mapping[str, Dimensions]) -> None:
        """Remember the labels of data fields."""
        self.axes += [(f"the field {name!r}", x) for name, x in axes.items()]

    def constants(self, values: Array) -> Traced:
        """Numbers or SymPy expressions, whose symbols are noted."""
        self.symbols |= symbols_in(values)
        return as_constants(values)


def lagged(samples: Probe, count: int) -> Probe:
    """Each sample with the ones before it, along a new second axis."""
    return Probe(lambda: samples.values[np.subtract.outer(range(PROBES), range(count)) % PROBES])


def entry_of(column: Array, atom: Traced) -> Traced:
    """``column[atom]``. Integers that a float would round are read in two pieces."""
    if is_complex(column):
        return paired(entry_of(column.real, atom), entry_of(column.imag, atom))
    if fits_floats(column):
        return Traced(rows(column, atom.node), column.dtype)
    residue = np.where(abs(column.astype(float)) < EXACT_INTEGERS, 0, column % _RESIDUES)
    return LargeIntegers(entry_of(column - residue, atom), entry_of(residue, atom))


def row_of(table: Mapping[str, Array], atom: Traced) -> Fields:
    """Each column's entry for an atom."""
    return {name: entry_of(column, atom) for name, column in table.items()}


def draw_row(draws: Draws, table: Mapping[str, Array], weights: Floats | None) -> Fields:
    """A random row of a table. Rows of weight 0 are left out, so no function ever sees them."""
    if weights is not None and not weights.all():
        table = {name: column[weights > 0] for name, column in table.items()}
        weights = weights[weights > 0]
    return row_of(table, draws(Finite(length_of(table), weights)))


def length_of(table: Mapping[str, Array]) -> int:
    """The number of its rows."""
    return len(next(iter(table.values())))
