"""Spectral clustering of a graph."""

import sys
from typing import Any

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from masterflow._errors import ModelError
from masterflow._model.inputs import as_reals
from masterflow._model.labels import dimensions_of, square
from masterflow._model.schedules import Schedule
from masterflow._model.types import Graph, MatrixLike
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats
from masterflow._tasks import watched
from masterflow.spectral._oja import Modes, Run
from masterflow.spectral._report import mode_variables, report, with_fixed_sign
from masterflow.spectral._walk import walk_modes

_RESTARTS = 10


@watched
def graph_partition(
    adjacency: MatrixLike | Graph,
    *,
    modes: int = 2,
    steps: int | None = None,
    schedule: Schedule | None = None,
    seed: int | None = None,
) -> xr.Dataset:
    """Split a graph into ``modes`` clusters by the leading eigenvectors of ``D^-1/2 A D^-1/2``.

    Two modes split by the sign of mode 1; more, by k-means with ten restarts. A lone node is a
    part of its own, with eigenvalue 1.

    Parameters
    ----------
    adjacency
        A symmetric matrix of weights, dense, sparse or a DataFrame; or a networkx graph, whose
        edge attribute ``weight`` counts where it has one.
    modes
        The number of eigenvectors and of clusters.
    steps
        The number of random edges. By default the run goes on until the residual is small.
    schedule
        The gain b(n) of Borkar and Meyn's scaled rule. By default it is fitted to the problem.
    seed
        Fixes the result.

    Returns
    -------
    xarray.Dataset
        ``eigenvalue(mode)``, ``eigenvector(node, mode)`` of length 1, ``residual(mode)``, and
        ``cluster(node)``, numbered in order of appearance.

    Examples
    --------
    >>> cliques = np.kron(np.eye(2), np.ones((6, 6))) - np.eye(12)
    >>> cliques[5, 6] = cliques[6, 5] = 1
    >>> mf.spectral.graph_partition(cliques, seed=0).cluster.values.tolist()
    [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1]
    """
    run = Run(modes, steps, schedule, seed)
    matrix, nodes = _read(adjacency, run)
    found, weights, parts = walk_modes(matrix, run, "the graph")
    del matrix
    vectors = np.sqrt(weights)[:, None] * found.vectors
    variables = mode_variables("node", 1 + found.values, vectors, found.residuals)
    cluster = pd.factorize(_clusters(found, parts, run))[0]
    variables["cluster"] = (("node",), cluster, {"long_name": "cluster"})
    return report("graph_partition", run, variables, {"node": nodes, "mode": np.arange(run.modes)})


def _read(adjacency: Any, run: Run) -> tuple[Any, Any]:
    """A symmetric CSR matrix of our own, with a loop at each lone node; and the nodes' labels."""
    nodes: Any = None
    if (networkx := sys.modules.get("networkx")) and isinstance(adjacency, networkx.Graph):
        nodes = pd.Index(list(adjacency), tupleize_cols=False)
        run.check_size(len(nodes), "nodes")
        try:
            adjacency = networkx.to_scipy_sparse_array(adjacency, dtype=float)
        except (TypeError, ValueError) as error:
            raise ModelError(f"The weight of each edge must be a number: {error}.") from error
    elif dimensions_of(adjacency):
        adjacency, (_, nodes) = square(adjacency, "adjacency")
        nodes = None if nodes is None else nodes.to_flat_index()
    given: Any = adjacency if scipy.sparse.issparse(adjacency) else as_reals(adjacency, "adjacency")
    if given.ndim != 2 or given.shape[0] != given.shape[1] or given.dtype.kind == "c":
        raise ModelError(
            f"adjacency must be a real square matrix or a networkx graph; got {brief(given)}. For "
            "a list of edges, use networkx.Graph(edges)."
        )
    run.check_size(given.shape[0], "nodes")
    nodes = np.arange(given.shape[0]) if nodes is None else nodes.rename(None)
    matrix = scipy.sparse.csr_array(given, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()

    def entry(of: Any, k: Any) -> tuple[str, int, int]:
        i, j = int(np.searchsorted(of.indptr, k, side="right")) - 1, of.indices[k]
        return f"{matrix[i, j]} from node {nodes[i]} to node {nodes[j]}", i, j

    if (bad := ~np.isfinite(matrix.data) | (matrix.data < 0)).any():
        raise ModelError(
            f"Weights must be finite and at least 0; got {entry(matrix, bad.argmax())[0]}."
        )
    if (skew := matrix - matrix.T).nnz:
        mean = (matrix + matrix.T) / 2
        excess = abs(skew) - 1e-6 * mean  # single precision, or the order of a sum, does no harm
        if excess.data.max() > 0:
            text, i, j = entry(excess, excess.data.argmax())
            raise ModelError(
                f"adjacency must be symmetric; got {text}, but {matrix[j, i]} back. To ignore "
                "directions, pass A + A.T, or graph.to_undirected()."
            )
        matrix = mean
    matrix.data /= matrix.data.max(initial=0)
    if (is_lone := np.diff(matrix.indptr) == 0).any():
        matrix = matrix + scipy.sparse.diags_array(is_lone.astype(float))
    return matrix, nodes


def _clusters(found: Modes, parts: Array, run: Run) -> Array:
    modes, count = run.modes, parts.max() + 1
    if count >= modes:
        largest = np.argsort(-np.bincount(parts), kind="stable")[: modes - 1]
        return np.where(np.isin(parts, largest), parts, -1)
    if modes == len(parts):
        return np.arange(modes)
    gap = found.values[modes - 1] - found.values[modes]
    blur = found.residuals[modes - 1] ** 2 / max(found.values[modes - 1] - found.values[-1], 1e-13)
    if run.has_converged and gap <= max(2 * blur, 1e-3 * abs(found.values[modes])):
        run.note(
            "tied_modes",
            f"Modes {modes - 1} and {modes} have the same eigenvalue, {1 + found.values[modes]:.6g}"
            f", as far as this run can tell. Other ways to cut the graph in {modes} are as good, "
            "and chance has picked one. Try another number of modes.",
        )
    if modes == 2:
        fiedler = with_fixed_sign(found.vectors)[:, 1]
        return np.asarray(fiedler > -1e-9)  # a node on the cut stays on one side
    points = found.vectors / np.linalg.norm(found.vectors, axis=1, keepdims=True)
    if count > 1:  # no cluster may span disconnected parts
        points = np.hstack([points, 10.0 * (parts[:, None] == np.arange(count))])
    return _k_means(points, modes, run.rng)


def _k_means(points: Floats, count: int, rng: np.random.Generator) -> Array:
    """The tightest of several runs of Lloyd's algorithm, each seeded by k-means++."""
    best, least = np.zeros(len(points), int), np.inf
    for _ in range(_RESTARTS):
        seeds, distance = [], np.full(len(points), 1e300 / len(points))
        for _ in range(count):
            seeds.append(points[rng.choice(len(points), p=distance / distance.sum())])
            distance = np.minimum(distance, ((points - seeds[-1]) ** 2).sum(axis=1) + 1e-300)
        centres, _ = scipy.cluster.vq.kmeans(points, np.array(seeds))
        labels, distance = scipy.cluster.vq.vq(points, centres)
        if (spread := float(distance @ distance)) < least:
            best, least = labels, spread
    return best
