"""One step of the true process, projected on cubic splines.

A law is known by its spline moments ``u_i = E phi_i(w)``. A step gives ``u = T c``, where the
coefficients c solve ``G c = u`` for the step before. For one component, Galerkin's method has::

    G_ij = integral of phi_i(w) phi_j(w) dw
    T_ij = integral of E phi_i(w + a Q(w, x)) phi_j(w) dw

Two components use collocation, which is far cheaper: c is masses on the nodes w_j, so that
``G_ij = phi_i(w_j)`` and ``T_ij = E phi_i(w_j + a Q(w_j, x))``. Splines reproduce cubics (de Boor,
1978), so the projection keeps the mass and three moments, and adds no diffusion.
"""

import functools
from typing import Any, NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._averaging import Driver, EvenNodes
from masterflow._cost import in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._expression.graph import Program, apply
from masterflow._expression.scalars import in_scalars
from masterflow._grids.basins import Basins
from masterflow._grids.bounds import OUTWARDS
from masterflow._grids.domain import Domain
from masterflow._grids.reader import GAUSS_POINTS, SplineReader, marginals
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature.splines import Splines, mesh, power_sums, products_at
from masterflow._numerics.matrices import factorised
from masterflow._sources.random_map import RandomMap

_RIPPLE = {1: 1e-6, 2: 3e-5}  # more held mass than this is real; by dimension, and by trial


class ProjectedStep(NamedTuple):
    """Linear maps of the coefficients, which run over (function, state of the data's chain)."""

    moments: Any  # T, which is sparse
    edges: Floats  # what is held at each open end, and then what ends on a wall
    exits: Floats  # of what leaves: 1, the quantities, and their squares


def with_exit(function: RandomMap, basins: Basins) -> RandomMap:
    """With one more output, 1 if the step ends inside `leaves`. Quadrature then splits there."""
    inputs, nodes = function.program.nodes()
    q = [nodes[k] for k in function.program.outputs]
    before = inputs[: basins.problem.size]
    after = basins.problem.stepped(before, basins.gains, q)
    request = basins.request
    if basins.arc:
        request = attrs.evolve(request, leaves=tuple(x for x in request.leaves if x.component))
    (inside,) = in_scalars(request.stays_inside).inline(after + before)
    if basins.arc:  # the same test as on the wrapped state, but its jumps are quick to find
        free = before[0] + basins.gains[0] * q[0]
        low = basins.problem.low.item()
        turn = basins.problem.high.item() - low
        entered, left, turns = (apply("floor", (free - x) / turn) for x in (*basins.arc, low))
        inside *= entered - left + 0 * turns  # the state at the exit jumps at the seam
    return attrs.evolve(function, program=Program.of(inputs, [*q, inside]))


def _from_masses(basis: Splines, masses: Floats) -> Floats:
    """The coefficients of the density that has the same spline moments as masses on the nodes."""
    return np.asarray(scipy.sparse.linalg.splu(basis.gram).solve(basis.at(basis.nodes).T @ masses))


class SplineProjection:
    """The projection on one grid. ``nodes`` are those of the data."""

    def __init__(self, basins: Basins, driver: Driver, nodes: EvenNodes, domain: Domain) -> None:
        self.basins = basins
        self.driver = driver
        self.nodes = nodes
        self.domain = domain
        self.bases = [
            Splines(x.points(np.linspace(0, 1, x.cells + 1)), 3, x.is_circle) for x in domain.axes
        ]
        # `_masses` takes the coefficients to masses on the points.
        if len(self.bases) == 1:
            points, weights = self.bases[0].quadrature(GAUSS_POINTS)
            self._points = points[None]
            self._masses = self.bases[0].at(points) * weights[:, None]
        else:
            self._points = mesh([basis.nodes for basis in self.bases])
            self._masses = scipy.sparse.eye_array(self._points.shape[1])
        self._pieces = functools.reduce(scipy.sparse.kron, [x.pieces for x in self.bases]).tocsr()
        single = products_at(self.bases, self._points).T @ self._masses
        self.gram: Any = scipy.sparse.kron(single, scipy.sparse.eye_array(driver.states), "csc")
        self.totals = self.gram.sum(axis=0)  # the mass of each coefficient
        # Quantities that leave are measured from here, so that their variance keeps its digits.
        self.origin = np.nan_to_num(basins.request.measure(basins.centre[:, None]))

    @functools.cached_property
    def coefficients(self) -> Any:
        """The function that solves ``G c = u``."""
        return factorised(self.gram)

    def moments(self, states: Floats, mass: Floats) -> Floats:
        """The u of masses on states, with the data's chain at its start."""
        return np.kron(mass @ products_at(self.bases, states), self.driver.initial)

    def marginal(self, coefficients: Floats) -> Floats:
        """Summed over the states of the data's chain, with one axis for each component."""
        return np.asarray(coefficients.reshape(*(x.size for x in self.bases), -1).sum(axis=-1))

    def deviations(self, coefficients: Floats) -> tuple[Floats, Floats]:
        """For each quantity less its mean, d: what takes its mean, and this law times d.

        Both are (coefficient, component).
        """
        states = self.driver.states
        masses = self._masses @ coefficients.reshape(-1, states)  # (point, state of the chain)
        values = self.basins.request.measure(self._points).T
        deviations = values - masses.sum(axis=1) @ values
        products = (masses[..., None] * deviations[:, None]).reshape(len(masses), -1)
        moments = products_at(self.bases, self._points).T @ products
        readout = np.repeat(self._masses.T @ deviations, states, axis=0)
        return readout, self.coefficients(moments.reshape(readout.shape))

    def reader(self) -> SplineReader:
        """For what `marginal` gives."""
        lifts: list[Any] = [functools.partial(_from_masses, basis) for basis in self.bases]
        return SplineReader(self.basins, self.bases, lifts if len(lifts) > 1 else [])

    def without_ripple(self, edges: Floats, coefficients: Floats) -> Floats:
        """What `ProjectedStep.edges` holds, less the projection's ripple, which changes sign."""
        lines = marginals(self.marginal(self.gram @ coefficients))
        # Where steps are far smaller than a cell, no quadrature point is near enough to cross.
        widths = np.array([np.diff(basis.breaks)[[0, -1]] for basis in self.bases])
        reach = np.minimum(self.basins.problem.typical_step[:, None] / widths, self.domain.is_open)
        edges = np.maximum(edges, np.append(reach * np.abs([x[[0, -1]] for x in lines]), 0))
        tails = (x[::side].cumsum()[: len(x) // 10 + 3] for x in lines for side in (1, -1))
        changes_sign = np.append([tail.min() < 0 for tail in tails], False)
        return np.where(changes_sign & (edges < _RIPPLE[len(lines)]), 0.0, edges)

    def _land(self, points: Floats, gains: Floats) -> tuple[Any, Floats]:
        """For each point with its transition: the spline moments after a step, and the tallies."""
        problem = self.basins.problem
        request = self.basins.request
        low, high = np.where(self.domain.is_open, self.domain.ends, OUTWARDS * np.inf).T[..., None]
        blocks = []
        tallies = []
        for rows, (owner, values, weights) in self.nodes.at(points):
            states = points[rows].T[: problem.size, owner]
            free = states + gains[:, None] * values[: problem.size]
            if np.isnan(free).any():
                state = states[:, np.isnan(free).any(axis=0).argmax()]
                raise UnsupportedError(
                    f"Q is NaN for some datum at {brief(state)}, on the grid.",
                    "Keep the grid away with bounds.",
                )
            calls = 60 * problem.size + 40 * len(request.leaves)
            spend(in_numpy(800, 0) + in_numpy(calls, len(owner)))
            free = problem.wrap(free.T).T
            ends = np.clip(free, problem.low[:, None], problem.high[:, None])
            stays = weights * values[-1] if request.leaves else weights
            is_held = np.stack([ends < low, ends > high], axis=1).reshape(-1, len(owner))
            counted = [*stays * is_held, stays * (ends != free).any(axis=0)]
            if request.leaves:
                leaves = weights - stays
                own = np.where(leaves > 0, request.measure(ends) - self.origin, 0.0)
                counted += [leaves, *leaves * own, *leaves * own**2]
            firsts = np.searchsorted(owner, np.arange(rows.stop - rows.start))
            blocks.append(power_sums(self.bases, ends, stays, owner) @ self._pieces)
            tallies.append([np.add.reduceat(x, firsts) for x in counted])
        return scipy.sparse.vstack(blocks, format="csr"), np.hstack(tallies)

    def step(self, *gains: float) -> ProjectedStep:
        """At these gains, one for each component."""
        driver = self.driver
        chain = driver.chain
        landed, tallies = self._land(driver.paired(self._points.T), np.array(gains))
        spend(in_numpy(2_000, 0) + in_numpy(30 * len(gains), landed.nnz))
        # From the coefficients to the mass of each point with each transition.
        chances = scipy.sparse.csr_array(
            (chain.transition.data, (np.arange(chain.size), chain.origins)),
            (chain.size, driver.states),
        )
        masses = scipy.sparse.kron(self._masses, chances, "csr")
        # Each lands in the state of the chain to which its transition leads.
        targets = np.tile(driver.targets, self._points.shape[1]).repeat(np.diff(landed.indptr))
        columns = landed.indices * driver.states + targets
        landed = scipy.sparse.csr_array((landed.data, columns, landed.indptr), masses.shape)
        edges, exits = np.split(tallies @ masses, [2 * len(gains) + 1])
        return ProjectedStep((landed.T @ masses).tocsr(), edges, exits)
