"""Observables of degree two, as linear functions of the first and second moments."""

import contextlib
import functools
import operator
from typing import Any

import attrs
import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression import arrays
from masterflow._expression.affine import affine_map, degrees
from masterflow._expression.batching import batched
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.inner_products import size_of
from masterflow._expression.numpy_reader import evaluate_rows, split_rows
from masterflow._expression.traced import Traced
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import Atoms, Moves, require_entries
from masterflow._moments.gaussian_data import as_gaussian, gaussian_mean
from masterflow._moments.teachers import Teacher, linearised_teacher
from masterflow._numerics.arrays import Floats, pieces

MAX_FORMS = 2_500  # entries of quadratic observables, times the states of a chain that they read
_ATOMS_AT_ONCE, _MOST_PIECES = 2**16, 32


@attrs.frozen(eq=False)
class Observable:
    """A function of the state alone, as (state of the chain, entry), or with one row for all."""

    node: Node
    slopes: list[Any]  # for each of those, [F, g], where its gradient is F s + g; none if needless
    atoms: Atoms | Teacher | None  # whichever has the nodes of its average

    @classmethod
    def of(
        cls, node: Node, rule: AffineRule, moves: Moves, near: Floats, part: int | None
    ) -> "Observable":
        """Averaged over the data that it reads."""
        mean, atoms = _over_gaussians(node, rule)
        if mean is None:
            atoms = Atoms.of(
                rule, moves if rule.chains.keys() & inputs_of([node]) else None, [node], 1, near
            )
            mean = _over_atoms(node, attrs.evolve(atoms, nodes=atoms.nodes.part(part)))
        mean = arrays.reshape(mean, (mean.size // node.size, node.size))
        if mean.shape[0] == 1 and degrees([mean], rule.state)[mean] < 2:
            return cls(mean, [], atoms)
        if mean.size > MAX_FORMS:
            raise UnsupportedError(
                f"An observable has {mean.size:,} quadratic entries; the limit is {MAX_FORMS:,}.",
                "Sum them, or use the means and variances of the parts.",
            )
        units = (
            arrays.constant(np.eye(1, mean.size, k).reshape(mean.shape)) for k in range(mean.size)
        )
        slopes = [affine_map(gradient([mean], [x], rule.state), rule.state) for x in units]
        require_entries(sum(x.nnz for x in slopes), "The quadratic forms of an observable")
        return cls(mean, slopes, atoms)


def _over_gaussians(node: Node, rule: AffineRule) -> tuple[Node | None, Atoms | Teacher | None]:
    if not (sources := rule.read_by([node])):
        return node, None
    if size_of(sources) == 1 or node.shape:
        return None, None

    def mean(outputs: list[Node], sources: dict[Node, Any]) -> Node | None:
        found = as_gaussian(outputs, sources, 2)
        return gaussian_mean(found[0][0], found[1]) if found else None

    if (plain := mean([node], sources)) is not None:
        return plain, None
    teacher = linearised_teacher([node], rule.state, sources)
    return mean(teacher.outputs, teacher.sources) if teacher else None, teacher


def _over_atoms(node: Node, atoms: Atoms) -> Node:
    """In pieces, so that no array of the graph is as long as a large table."""
    count = len(atoms.nodes.weights)
    length = max(_ATOMS_AT_ONCE // len(atoms.moves.chances), count // _MOST_PIECES, 1)
    sums = (_sum_over(node, atoms.with_nodes(own)) for own in pieces(count, length))
    return functools.reduce(operator.add, sums)


def _sum_over(node: Node, atoms: Atoms) -> Node:
    values = map(arrays.constant, split_rows(atoms.values, [x.shape for x in atoms.inputs]))
    (stack,) = batched([node], dict(zip(atoms.inputs, values, strict=True)), len(atoms))
    terms: Any = Traced(stack).reshape(len(atoms), -1) * atoms.weights[:, None]
    if (states := atoms.moves.states) == 1:
        return Traced(terms.sum(axis=0)).node
    origins = arrays.placed(arrays.constant(atoms.moves.origins[atoms.move]), terms.shape, [0])
    window = arrays.Window(0, (0, 1), ((states, node.size),))
    return arrays.write(
        arrays.constant(np.zeros((states, node.size))), terms.node, window, origins, adds=True
    )


class Observables:
    """Those of a rule, followed by the squares of those that are affine and read the data."""

    def __init__(self, rule: AffineRule, moves: Moves, near: Floats, part: int | None) -> None:
        self.items = [Observable.of(x, rule, moves, near, part) for x in rule.observed]
        self.size = size_of(rule.observed)
        self.gradients: dict[int, Any] = {}  # of the other affine ones, by their first entry
        self.squares: dict[int, slice] = {}  # where they lie, likewise
        own, start, end = degrees(rule.observed, rule.state), 0, self.size
        for node in rule.observed:
            with contextlib.suppress(UnsupportedError):  # a variance is given where it is cheap
                if own[node] <= 1 and not rule.read_by([node]):
                    self.gradients[start] = affine_map([node], rule.state)[:, :-1]
                elif own[node] <= 1 and node.size <= 16:
                    self.items.append(Observable.of(node * node, rule, moves, near, part))
                    self.squares[start] = slice(end, end := end + node.size)
            start += node.size
        self._program, self.width = Program.of(rule.state, [x.node for x in self.items]), end
        # For each of `slopes`: the entry that it adds to, and its state of the chain, or -1.
        places, start = [np.zeros((2, 0), int)], 0
        for item in self.items:
            state, entry = np.divmod(np.arange(len(item.slopes)), item.node.shape[1])
            places.append(np.array([start + entry, state - (item.node.shape[0] == 1)]))
            start += item.node.shape[1]
        self.entry, self.state = np.hstack(places)
        self.slopes = [x for item in self.items for x in item.slopes]

    def at_means(self, means: Floats, shares: Floats) -> Floats:
        """As (row, entry), for rows of means and of the shares of the chain's states."""
        values = split_rows(evaluate_rows(self._program, means), [x.node.shape for x in self.items])
        own = [x[:, 0] if x.shape[1] == 1 else np.einsum("rse,rs->re", x, shares) for x in values]
        return np.hstack([np.empty((len(means), 0)), *own])
