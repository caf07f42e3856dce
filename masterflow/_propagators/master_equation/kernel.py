"""One step of the true process, projected on cubic splines.

A law is known by its spline moments ``u_i = E phi_i(w)``. A step gives ``u = T c``, where the
coefficients c solve ``G c = u`` for the step before. Splines reproduce cubics, so the projection
keeps the mass and three moments, and adds no diffusion. One component uses Galerkin's G and T. Two
use collocation, which is far cheaper: there c is masses on the nodes.
"""

import functools
from typing import Any, NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._averaging import Driver, EvenNodes
from masterflow._cost import in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._expression.graph import Program
from masterflow._expression.scalars import in_scalars
from masterflow._grids.domain import Domain
from masterflow._grids.reader import Reader
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature.splines import Splines, mesh, power_sums, products_at
from masterflow._numerics.matrices import factorised
from masterflow._problem import Problem, Request
from masterflow._sources.random_map import RandomMap

_RIPPLE = {1: 1e-6, 2: 3e-5}  # by dimension; more held mass than this is real


class Step(NamedTuple):
    """Sparse maps of the coefficients, which run over (chain state, function)."""

    moments: Any  # T
    edges: Floats  # what is held at each open end, and then what ends on a wall
    exits: Floats  # of what leaves: 1, the quantities, and their squares


def with_exit(function: RandomMap, problem: Problem, request: Request, gains: Floats) -> RandomMap:
    """With one more output, 1 if the step ends inside `leaves`. Quadrature then splits there."""
    inputs, nodes = function.program.nodes()
    q = [nodes[k] for k in function.program.outputs]
    state = problem.stepped(inputs[: problem.size], gains, q)
    (inside,) = in_scalars(request.stays_inside).inline(state + inputs[: problem.size])
    return attrs.evolve(function, program=Program.of(inputs, [*q, inside]))


class Kernel:
    """The projection on one grid."""

    def __init__(self, problem: Problem, request: Request, driver: Driver, domain: Domain) -> None:
        self.problem, self.request, self.driver = problem, request, driver
        self.bases = [Splines(x.points(np.linspace(0, 1, x.cells + 1)), 3) for x in domain]
        ends = np.array([x.ends for x in domain])
        self.open_ends = np.where([x.is_open for x in domain], ends, [-np.inf, np.inf]).T[..., None]
        if len(domain) == 1:
            points, weights = self.bases[0].quadrature(4)
            self.points = points[None]
            self.masses = scipy.sparse.csr_array(self.bases[0].at(points) * weights[:, None])
        else:
            self.points = mesh([basis.nodes for basis in self.bases])
            self.masses = scipy.sparse.eye_array(self.points.shape[1], format="csr")
        self.pieces = functools.reduce(scipy.sparse.kron, [x.pieces for x in self.bases]).tocsr()
        single = products_at(self.bases, self.points).T @ self.masses
        chain = scipy.sparse.eye_array(driver.states)
        self.gram: Any = scipy.sparse.kron(chain, single, format="csc")
        self.totals = self.gram.sum(axis=0)  # the mass of each coefficient

    @functools.cached_property
    def coefficients(self) -> Any:
        """The function that solves ``G c = u``."""
        return factorised(self.gram)

    def moments(self, states: Floats, mass: Floats) -> Floats:
        """The u of masses on states, with the data's chain at its start."""
        return np.kron(self.driver.initial, mass @ products_at(self.bases, states))

    def reader(self) -> Reader:
        """For coefficients that are summed over the chain's states."""
        if len(self.bases) == 1:
            return Reader(self.request, self.bases, [np.asarray])

        def lift(basis: Splines) -> Any:
            solve, values = scipy.sparse.linalg.splu(basis.gram).solve, basis.at(basis.nodes).T
            return lambda masses: solve(values @ masses)

        return Reader(self.request, self.bases, [*map(lift, self.bases)])

    def marginal(self, coefficients: Floats) -> Floats:
        """A row for the `reader`."""
        return np.asarray(coefficients.reshape(-1, *(x.size for x in self.bases)).sum(axis=0))

    def real(self, edges: Floats, coefficients: Floats) -> Floats:
        """What `Step.edges` holds, less the projection's ripple, which changes sign."""
        row = self.marginal(self.gram @ coefficients)
        lines = [row] if row.ndim == 1 else [row.sum(axis=1), row.sum(axis=0)]
        # Where steps are far smaller than a cell, no quadrature point is near enough to cross.
        widths = np.array([np.diff(basis.breaks)[[0, -1]] for basis in self.bases])
        reach = np.minimum(self.problem.typical_step[:, None] / widths, 1) * np.isfinite(
            self.open_ends[..., 0].T
        )
        edges = np.maximum(edges, np.append(reach * abs(np.array([x[[0, -1]] for x in lines])), 0))
        tails = (x[::side].cumsum()[: len(x) // 10 + 3] for x in lines for side in (1, -1))
        is_ripple = [tail.min() < 0 for tail in tails]
        return np.where(np.append(is_ripple, False) & (edges < _RIPPLE[row.ndim]), 0.0, edges)

    def land(
        self, nodes: EvenNodes, points: Floats, gains: Floats, origin: Floats
    ) -> tuple[Any, Floats]:
        """For each point with its transition: the spline moments after a step, and the tallies."""
        problem, size, blocks, tallies = self.problem, self.problem.size, [], []
        for rows, (owner, values, weights) in nodes.at(points):
            free = points[rows].T[:size, owner] + gains[:, None] * values[:size]
            if np.isnan(free).any():
                state = points[rows][owner[np.isnan(free).any(axis=0).argmax()], :size]
                raise UnsupportedError(
                    f"Q is NaN for some datum at {brief(state)}, on the grid.",
                    "Keep the grid away with bounds.",
                )
            spend(
                in_numpy(800, 0) + in_numpy(60 * size + 40 * len(self.request.leaves), len(owner))
            )
            ends = np.clip(free, problem.low[:, None], problem.high[:, None])
            stays = weights * values[size] if self.request.leaves else weights
            is_held = np.stack([ends < self.open_ends[0], ends > self.open_ends[1]], axis=1)
            counted = [*stays * is_held.reshape(2 * size, -1), stays * (ends != free).any(axis=0)]
            if self.request.leaves:
                leaves = weights - stays
                own = np.where(leaves > 0, self.request.measure(ends) - origin[:, None], 0.0)
                counted += [leaves, *leaves * own, *leaves * own**2]
            firsts = np.searchsorted(owner, np.arange(rows.stop - rows.start))
            blocks.append(power_sums(self.bases, ends, stays, owner) @ self.pieces)
            tallies.append([np.add.reduceat(x, firsts) for x in counted])
        return scipy.sparse.vstack(blocks, format="csr"), np.hstack(tallies)

    def step(self, nodes: EvenNodes, gains: Floats, origin: Floats) -> Step:
        """At these gains. Quantities that leave are measured from ``origin``."""
        chain, (count, size) = self.driver.chain, self.masses.shape
        landed, tallies = self.land(nodes, self.driver.paired(self.points.T), gains, origin)
        spend(in_numpy(2_000, 0) + in_numpy(30 * self.problem.size, landed.nnz))
        transition = np.tile(np.arange(chain.size), count)
        columns = np.arange(count).repeat(chain.size) + count * chain.origins[transition]
        entries = chain.transition.data[transition], (np.arange(len(columns)), columns)
        masses = scipy.sparse.csr_array(entries, (len(columns), count * self.driver.states)) @ (
            scipy.sparse.kron(scipy.sparse.eye_array(self.driver.states), self.masses, format="csr")
        )
        targets = self.driver.targets[transition].repeat(np.diff(landed.indptr))
        shifted = landed.indices + size * targets
        landed = scipy.sparse.csr_array((landed.data, shifted, landed.indptr), masses.shape)
        edges, exits = np.split(tallies @ masses, [2 * self.problem.size + 1])
        return Step(scipy.sparse.csr_array(landed.T @ masses), edges, exits)
