"""How a model takes its sources: as input nodes, one for each array of them."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from masterflow._expression.arrays import rows
from masterflow._expression.batching import batched
from masterflow._expression.graph import Node, Program, Shape, inputs_of
from masterflow._expression.guards import enforced, fallible
from masterflow._expression.symbols import as_constants, symbols_in
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import PROBES, Probe, probe
from masterflow._model.functions import LargeIntegers
from masterflow._model.inputs import EXACT_INTEGERS, fits_floats
from masterflow._model.labels import Dimensions
from masterflow._numerics.arrays import Array, Floats
from masterflow._sources.sources import (
    DelayLine,
    Filter,
    Finite,
    RandomGraph,
    Signal,
    Source,
    StepCount,
    is_stationary,
)


class Draws:
    """Hands out an input node for each array of like sources that a model draws, in order."""

    def __init__(self, state: Mapping[str, Traced] | None = None) -> None:
        self.state = state  # for data that it steers; None while a measure is only being checked
        self.sources: list[Source | Signal] = []  # one for each node
        self.nodes: list[Node] = []
        self.feeds: dict[Node, list[Node]] = {}
        self.symbols: set[Any] = set()
        self.axes: list[tuple[str, Dimensions]] = []  # of the labelled arrays that the rule sees
        self.checks: dict[object, Callable[[], str]] = {}  # of tables that may be out of date

    def __call__(self, source: Source | StepCount, shape: Shape = ()) -> Traced:
        """Copies of a source."""
        number, atoms = len(self.nodes), source.size if isinstance(source, Finite) else 0
        if isinstance(source, StepCount):
            steps = np.arange(float(PROBES)) ** 3
            return Traced(self.add(source, Probe(steps.view), ()), np.int64)

        def sample() -> Floats:
            u = np.random.default_rng(number).random((PROBES, *shape))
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
                samples = Probe(functools.partial(_rolled, node.payload, count))
                stacks[node] = self.add(source, samples, (count, *node.shape))
                self.feeds[node] = batched(self.feeds[node], stacks, count)
            else:
                stacks[node] = self(source, (count, *node.shape)).node
            if node in self.feeds:
                self.feeds[stacks[node]] = self.feeds.pop(node)
        nodes = batched([x.node for x in results], stacks, count)
        return [Traced(node, x.dtype) for node, x in zip(nodes, results, strict=True)]

    def graph(self, given: Iterable[Node], outputs: Iterable[Traced]) -> RandomGraph:
        """The outputs, as a function of some inputs and of these draws."""
        inputs = [*given, *self.nodes]
        nodes = [x.node for x in outputs]
        nodes = enforced(nodes, fallible(nodes, self.feeds))
        feeds = {
            k: Program.of(inputs, enforced(self.feeds[node]))
            for k, node in enumerate(self.nodes)
            if node in self.feeds
        }
        return RandomGraph(Program.of(inputs, nodes), tuple(self.sources), feeds)

    def note_fields(self, axes: Mapping[str, Dimensions]) -> None:
        """Remember the labels of data fields."""
        self.axes += [(f"the field {name!r}", x) for name, x in axes.items() if x]

    def constants(self, values: Array) -> Traced:
        """Numbers or SymPy expressions, whose symbols are noted."""
        self.symbols |= symbols_in(values)
        return as_constants(values)


def _rolled(samples: Probe, count: int) -> Floats:
    """Each sample with the ones before it, along a new second axis."""
    return np.asarray(samples.values[np.subtract.outer(range(PROBES), range(count)) % PROBES])


def signal_of(
    draws: Draws, feed: Traced, make: Callable[[Shape, bool], DelayLine | Filter]
) -> Traced:
    """One more signal. ``make`` takes the shape of its feed, and whether that is stationary."""
    read = set(inputs_of([feed.node]))
    earlier = (x for x, node in zip(draws.sources, draws.nodes, strict=True) if node in read)
    source = make(feed.shape, all(map(is_stationary, earlier)))
    samples = Probe(lambda: probe([feed.node])[0])
    if isinstance(source, DelayLine):
        samples = Probe(functools.partial(_rolled, samples, source.taps))
        signal = Traced(draws.add(source, samples, (source.taps, *feed.shape)), feed.dtype)
    else:
        signal = Traced(draws.add(source, samples, feed.shape), float)
    draws.feeds[draws.nodes[-1]] = [feed.node]
    return signal


class Table:
    """Named arrays with one row an atom."""

    def __init__(self, columns: Mapping[str, Array]) -> None:
        self._residues = {name: _residue(x) for name, x in columns.items() if not fits_floats(x)}
        self.columns = {
            **columns,
            **{name: columns[name] - x for name, x in self._residues.items()},
        }

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def row(self, atom: Traced) -> dict[str, Traced]:
        """Each array's entry for an atom."""
        fields = {name: Traced(rows(x, atom.node), x.dtype) for name, x in self.columns.items()}
        for name, residue in self._residues.items():
            fields[name] = LargeIntegers(fields[name], Table({name: residue}).row(atom)[name])
        return fields


def _residue(column: Array) -> Array:
    """The bits past a float's 53, of the 64 that an integer has."""
    return np.where(abs(column.astype(float)) < EXACT_INTEGERS, 0, column % 2**11)


def draw_row(draws: Draws, columns: dict[str, Array], weights: Floats | None) -> dict[str, Traced]:
    """A random row of a table. Rows of weight 0 are left out, so no function ever sees them."""
    if weights is not None and not weights.all():
        columns, weights = {k: x[weights > 0] for k, x in columns.items()}, weights[weights > 0]
    table = Table(columns)
    return table.row(draws(Finite(len(table), weights)))
