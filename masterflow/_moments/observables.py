"""Observables of degree two, averaged over the data, as functions of the state alone."""

import contextlib
import functools
import operator
from typing import Any

import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression import arrays
from masterflow._expression.affine import affine_map, exceeds
from masterflow._expression.batching import batched
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, Program
from masterflow._expression.inner_products import size_of
from masterflow._expression.numpy_reader import evaluate_rows, split_rows
from masterflow._expression.traced import Traced
from masterflow._moments.affine_rule import AffineRule, Sources, unit_weights
from masterflow._moments.atoms import DataAtoms, Moves, Nodes, require_entries
from masterflow._moments.gaussian_data import as_gaussian, gaussian_mean
from masterflow._moments.teachers import linearised_teacher
from masterflow._numerics.arrays import Floats, Integers, pieces
from masterflow._numerics.matrices import Matrix, stacked

MAX_FORMS = 2_500  # entries of a quadratic observable, times the states of a chain that it reads
_MOST_SQUARED = 16  # entries of an observable that reads the data; each variance takes one form
_ATOMS_AT_ONCE = 2**16
_MOST_PIECES = 32  # each is a copy of the observable's graph


class Observables:
    """Those of a rule, followed by the squares of the entries ``squared``.

    An affine entry gets its variance from its row of ``gradients`` if it is among ``affine``, and
    from its square if it reads the data.

    An average that is quadratic, or depends on the state of a chain, has a *form* for each such
    state: the matrix [F, g] of its gradient ``F s + g``. ``owners`` holds the entry of each form,
    and ``states`` its state, or -1 for all.
    """

    def __init__(self, rule: AffineRule, moves: Moves, near: Floats, scramble: int | None) -> None:
        self._rule = rule
        self._moves = moves
        self._near = near
        self._scramble = scramble
        self._means: list[Node] = []  # each as (state of the chain, entry), or with a single row
        self.width = 0  # the number of entries, with the squares
        self.forms: list[Matrix] = []
        self.owners = self.states = self.affine = self.squared = np.zeros(0, int)
        self.quadratures: list[Nodes] = []
        entries = [self._append(x) for x in rule.observed]
        self.size = self.width
        gradients = []
        for node, own in zip(rule.observed, entries, strict=True):
            if exceeds(1, [node], rule.state):
                continue
            with contextlib.suppress(UnsupportedError):  # a variance is given where it is cheap
                if not rule.read_by([node]):
                    gradients.append(affine_map([node], rule.state)[:, :-1])
                    self.affine = np.append(self.affine, own)
                elif node.size <= _MOST_SQUARED:
                    self._append(node * node)
                    self.squared = np.append(self.squared, own)
        self.gradients = stacked(gradients, len(near))
        self._program = Program.of(rule.state, self._means)

    def _append(self, node: Node) -> Integers:
        """Add an observable, and return its entries."""
        state = self._rule.state
        mean = self._averaged(node)
        rows = mean.size // node.size
        mean = arrays.reshape(mean, (rows, node.size))
        entries = self.width + np.arange(node.size)
        if rows > 1 or exceeds(1, [mean], state):
            if mean.size > MAX_FORMS:
                raise UnsupportedError(
                    f"An observable has {mean.size:,} quadratic entries; the limit is "
                    f"{MAX_FORMS:,}.",
                    "Sum them, or use the means and variances of the parts.",
                )
            forms = [affine_map(gradient([mean], [x], state), state) for x in unit_weights(mean)]
            require_entries(sum(x.nnz for x in forms), "The quadratic forms of an observable")
            self.forms += forms
            self.owners = np.append(self.owners, np.tile(entries, rows))
            self.states = np.append(
                self.states, np.repeat(range(rows) if rows > 1 else -1, node.size)
            )
        self._means.append(mean)
        self.width += node.size
        return entries

    def _averaged(self, node: Node) -> Node:
        """Over the data: by Isserlis's theorem if it can be, and otherwise over atoms."""
        rule = self._rule
        sources = rule.read_by([node])
        if not sources:
            return node
        if size_of(sources) > 1 and not node.shape:
            mean = _over_gaussians([node], sources)
            if mean is not None:
                return mean
            teacher = linearised_teacher([node], rule.state, sources)
            if teacher:
                mean = _over_gaussians(teacher.outputs, teacher.sources)
                if mean is not None:
                    self.quadratures.append(teacher.nodes)
                    return mean
        moves = self._moves if rule.chains.keys() & sources else Moves.of({})
        atoms = DataAtoms.of(rule, moves, [node], 1, self._near)
        self.quadratures.append(atoms.nodes)
        atoms = atoms.scramble(self._scramble)
        # In pieces, so that no array of the graph is as long as a large table.
        count = len(atoms.nodes.weights)
        length = max(_ATOMS_AT_ONCE // len(moves.chances), count // _MOST_PIECES)
        sums = (_over_atoms(node, atoms.with_nodes(piece)) for piece in pieces(count, length))
        return functools.reduce(operator.add, sums)

    def at_means(self, means: Floats, shares: Floats) -> Floats:
        """As (row, entry), for rows of states and of the shares of the chain's states."""
        values = split_rows(evaluate_rows(self._program, means), [x.shape for x in self._means])
        sums = [x[:, 0] if x.shape[1] == 1 else np.einsum("rse,rs->re", x, shares) for x in values]
        return np.hstack([np.empty((len(means), 0)), *sums])


def _over_gaussians(outputs: list[Node], sources: Sources) -> Node | None:
    found = as_gaussian(outputs, sources, 2)
    return gaussian_mean(found[0][0], found[1]) if found else None


def _over_atoms(node: Node, atoms: DataAtoms) -> Node:
    """The weighted sum over those that leave each state of the chain."""
    values = map(arrays.constant, split_rows(atoms.values, [x.shape for x in atoms.inputs]))
    (stack,) = batched([node], dict(zip(atoms.inputs, values, strict=True)), len(atoms))
    terms: Any = Traced(stack).reshape(len(atoms), -1) * atoms.weights[:, None]
    states = atoms.moves.states
    if states == 1:
        return Traced(terms.sum(axis=0)).node
    origins = arrays.placed(arrays.constant(atoms.moves.origins[atoms.move]), terms.shape, [0])
    window = arrays.Window(0, (0, 1), ((states, node.size),))
    zeros = arrays.constant(np.zeros((states, node.size)))
    return arrays.write(zeros, terms.node, window, origins, adds=True)
