"""Sources: the independent scalars from which all randomness is built.

Distributions and measures express their values as graph nodes of sources. A simulation then
samples the sources, and theory sums or integrates over them.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._expression.arrays import rows
from masterflow._expression.batching import batched
from masterflow._expression.graph import Node, Program, Shape
from masterflow._expression.guards import enforced
from masterflow._expression.symbols import as_constants, symbols_in
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import PROBES, Probe
from masterflow._model.functions import LargeIntegers
from masterflow._model.inputs import EXACT_INTEGERS, fits_floats
from masterflow._model.labels import Dimensions
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.chains.stationary import stationary_law
from masterflow._numerics.chains.structure import closed_classes


@attrs.frozen(eq=False, slots=False)
class Continuous:
    """A variable given by its quantile and distribution functions, from below and from above."""

    quantile: Callable[[Floats], Floats]
    upper_quantile: Callable[[Floats], Floats]
    below: Callable[[Floats], Floats]
    above: Callable[[Floats], Floats]
    has_density: bool = True


def _normal_quantile(u: Floats) -> Floats:
    return np.asarray(scipy.special.ndtri(u))


@attrs.frozen(eq=False, slots=False)
class Gaussian(Continuous):
    """A standard normal variable."""

    quantile: Callable[[Floats], Floats] = _normal_quantile
    upper_quantile: Callable[[Floats], Floats] = lambda u: -_normal_quantile(u)
    below: Callable[[Floats], Floats] = lambda z: scipy.special.ndtr(z)
    above: Callable[[Floats], Floats] = lambda z: scipy.special.ndtr(-z)


@attrs.frozen(eq=False, slots=False)
class Flat(Continuous):
    """A variable that is uniform between 0 and 1."""

    quantile: Callable[[Floats], Floats] = lambda u: u
    upper_quantile: Callable[[Floats], Floats] = lambda u: 1 - u
    below: Callable[[Floats], Floats] = lambda z: np.clip(z, 0.0, 1.0)
    above: Callable[[Floats], Floats] = lambda z: np.clip(1 - z, 0.0, 1.0)


@attrs.frozen(eq=False, slots=False)
class Finite:
    """One of the atoms 0 to ``size - 1``, drawn afresh at each step. None has probability 0."""

    size: int
    weights: Floats | None = None  # None: all alike
    formulas: Array | None = None  # symbolic probabilities

    @functools.cached_property
    def probabilities(self) -> Floats:
        """The share of the time that each atom takes in the long run."""
        return np.full(self.size, 1 / self.size) if self.weights is None else self.weights

    def quantile(self, u: Floats) -> Floats:
        """The atom at which the distribution function passes ``u``."""
        return np.searchsorted(np.cumsum(self.probabilities)[:-1], u, side="right").astype(float)


@attrs.frozen(eq=False, slots=False)
class Cycle(Finite):
    """The atoms in turn, from a random start."""


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Chain(Finite):
    """The transitions of a Markov chain: atom k is the k-th stored entry of a CSR matrix."""

    transition: Any
    initial: Floats | None

    @functools.cached_property
    def origins(self) -> Integers:
        """The state from which each transition leaves."""
        return np.repeat(np.arange(self.transition.shape[0]), np.diff(self.transition.indptr))

    @functools.cached_property
    def classes(self) -> list[Integers]:
        """The closed classes of states that the chain can reach."""
        states = np.arange(self.transition.shape[0])
        start = states if self.initial is None else states[self.initial > 0]
        return closed_classes(self.transition, start)

    @functools.cached_property
    def stationary(self) -> Floats:
        """The stationary law of the states, if there is one closed class."""
        (states,) = self.classes
        law = np.zeros(self.transition.shape[0])
        law[states] = stationary_law(self.transition[states][:, states])
        return law

    @functools.cached_property
    def probabilities(self) -> Floats:
        """The share of the time that each transition takes in the long run."""
        return np.asarray(self.stationary[self.origins] * self.transition.data)


Source = Continuous | Finite


@attrs.frozen(eq=False)
class RandomGraph:
    """An array program whose last inputs are random. Each holds copies of one source."""

    program: Program
    sources: tuple[Source, ...]

    @property
    def drawn(self) -> list[tuple[Source, Shape]]:
        """Each random input's source and shape."""
        shapes = self.program.shapes[self.program.inputs - len(self.sources) : self.program.inputs]
        return list(zip(self.sources, shapes, strict=True))

    @property
    def flat_sources(self) -> tuple[Source, ...]:
        """One for each scalar."""
        return tuple(x for source, shape in self.drawn for x in [source] * math.prod(shape))


class Draws:
    """Hands out an input node for each array of like sources that a model draws, in order."""

    def __init__(self) -> None:
        self.sources: list[Source] = []  # one for each node
        self.nodes: list[Node] = []
        self.symbols: set[Any] = set()
        self.axes: list[tuple[str, Dimensions]] = []  # of the labelled arrays that the rule sees
        self.checks: dict[object, Callable[[], str]] = {}  # of tables that may be out of date

    def __call__(self, source: Source, shape: Shape = ()) -> Traced:
        """Independent copies of a source."""
        number, atoms = len(self.nodes), source.size if isinstance(source, Finite) else 0

        def sample() -> Floats:
            u = np.random.default_rng(number).random((PROBES, *shape))
            return np.floor(u * atoms) if atoms else source.quantile(u)

        self.sources.append(source)
        self.nodes.append(Node("input", (), Probe(sample, atoms=atoms), shape))
        return Traced(self.nodes[-1], np.int64 if atoms else float)

    def repeated(self, count: int, make: Callable[[], Iterable[Traced]]) -> list[Traced]:
        """What ``make`` gives, as (count, ...), with fresh draws for each."""
        first = len(self.nodes)
        results, drawn = list(make()), list(zip(self.nodes, self.sources, strict=True))[first:]
        del self.nodes[first:], self.sources[first:]
        stacks = {x: self(source, (count, *x.shape)).node for x, source in drawn}
        nodes = batched([x.node for x in results], stacks, count)
        return [Traced(node, x.dtype) for node, x in zip(nodes, results, strict=True)]

    def graph(self, given: Iterable[Node], outputs: Iterable[Traced]) -> "RandomGraph":
        """The outputs, as a function of some inputs and of these draws."""
        nodes = enforced([x.node for x in outputs])
        return RandomGraph(Program.of([*given, *self.nodes], nodes), tuple(self.sources))

    def note_fields(self, axes: Mapping[str, Dimensions]) -> None:
        """Remember the labels of data fields."""
        self.axes += [(f"the field {name!r}", x) for name, x in axes.items() if x]

    def constants(self, values: Array) -> Traced:
        """Numbers or SymPy expressions, whose symbols are noted."""
        self.symbols |= symbols_in(values)
        return as_constants(values)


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
