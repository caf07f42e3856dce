"""Sources: the independent scalars from which all randomness is built.

Distributions and measures express their values as graph nodes of sources. A simulation then
samples the sources, and theory sums or integrates over them.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._expression.graph import Node, apply, lookup
from masterflow._expression.symbols import as_traced, symbols_in
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import PROBES, new_input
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


class Draws:
    """Hands out an input node for each source that a model draws, and remembers them in order."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.nodes: list[Node] = []
        self.symbols: set[Any] = set()
        self.axes: list[tuple[str, Dimensions]] = []  # of the labelled arrays that the rule sees
        self.checks: dict[object, Callable[[], str]] = {}  # of tables that may be out of date
        self._rng = np.random.default_rng(0)

    def __call__(self, source: Source) -> Node:
        u = self._rng.random(PROBES)
        samples = np.floor(u * source.size) if isinstance(source, Finite) else source.quantile(u)
        self.sources.append(source)
        self.nodes.append(new_input(samples))
        return self.nodes[-1]

    def note_fields(self, axes: Mapping[str, Dimensions]) -> None:
        """Remember the labels of data fields."""
        self.axes += [(f"the field {name!r}", x) for name, x in axes.items() if x]

    def constants(self, values: Array) -> Traced:
        """Numbers or SymPy expressions, whose symbols are noted."""
        self.symbols |= symbols_in(values)
        return as_traced(values)

    def array(self, source: Source, shape: tuple[int, ...]) -> Traced:
        """Independent copies of a source."""
        return Traced(np.array([self(source) for _ in np.ndindex(shape)], object).reshape(shape))


class Table:
    """Named arrays with one row an atom, side by side so that a row is read in one go."""

    def __init__(self, columns: dict[str, Array]) -> None:
        self._residues = {name: _residue(x) for name, x in columns.items() if not fits_floats(x)}
        columns = columns | {name: columns[name] - x for name, x in self._residues.items()}
        self.forms = {name: (x.shape[1:], x.dtype) for name, x in columns.items()}
        self.numbers = np.hstack([x.reshape(len(x), -1) for x in columns.values()], dtype=float)

    def row(self, atom: Node) -> dict[str, Traced]:
        """Each array's entry for an atom."""
        nodes, fields = iter(lookup(self.numbers, atom)), {}
        for name, (shape, dtype) in self.forms.items():
            entries = [next(nodes) for _ in np.ndindex(shape)]
            if dtype.kind == "b":
                entries = [apply("not_equal", entry, 0.0) for entry in entries]
            fields[name] = Traced(np.array(entries, object).reshape(shape), dtype)
        for name, residue in self._residues.items():
            rest = Table({name: residue}).row(atom)[name]
            fields[name] = LargeIntegers(fields[name], rest)
        return fields


def _residue(column: Array) -> Array:
    """The bits past a float's 53, of the 64 that an integer has."""
    return np.where(abs(column.astype(float)) < EXACT_INTEGERS, 0, column % 2**11)


def draw_row(draws: Draws, columns: dict[str, Array], weights: Floats | None) -> dict[str, Traced]:
    """A random row of a table. Rows of weight 0 are left out, so no function ever sees them."""
    if weights is not None:
        columns, weights = {k: x[weights > 0] for k, x in columns.items()}, weights[weights > 0]
    table = Table(columns)
    return table.row(draws(Finite(len(table.numbers), weights)))
