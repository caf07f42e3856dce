"""Spectral clustering of a graph (Shi and Malik, 2000; Ng, Jordan and Weiss, 2001)."""

import sys
from typing import Any

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from masterflow._errors import ModelError
from masterflow._model.inputs import as_reals
from masterflow._model.labels import square
from masterflow._model.schedules import Schedule
from masterflow._model.types import Graph, MatrixLike
from masterflow._model.values import invalid
from masterflow._numerics.arrays import Array, Floats
from masterflow._results.dataset import entry
from masterflow._tasks import watched
from masterflow.spectral._oja import TINY, Modes, Run
from masterflow.spectral._report import recorded, spectrum, with_fixed_sign
from masterflow.spectral._walk import ROUNDING, largest_parts, walk_modes

_RESTARTS = 10  # of k-means, as the docstring promises
_ASYMMETRY = 1e-6  # relative; single precision, or the order of a sum, leaves less
_TIE = 1e-3  # rates of decay that differ by a smaller share count as equal; a rule of thumb
_ON_THE_CUT = 1e-9  # an entry this small is 0 but for rounding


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
    del matrix  # it may be large
    vectors = np.sqrt(weights)[:, None] * found.vectors
    result = spectrum(1 + found.values, vectors, found.residuals, "node", nodes)
    result["cluster"] = entry(["node"], pd.factorize(_clusters(found, parts, run))[0], "cluster")
    return recorded(result, "graph_partition", run)


def _read(adjacency: Any, run: Run) -> tuple[Any, Any]:
    """A symmetric CSR matrix of our own, with a loop at each lone node; and the nodes' labels."""
    networkx = sys.modules.get("networkx")
    if networkx and isinstance(adjacency, networkx.Graph):
        nodes: Any = pd.Index(list(adjacency), tupleize_cols=False)
        run.check_size(len(nodes), "nodes")
        try:
            adjacency = networkx.to_scipy_sparse_array(adjacency, dtype=float)
        except (TypeError, ValueError) as error:
            raise ModelError(f"The weight of each edge must be a number: {error}.") from error
    else:
        adjacency, (_, nodes) = square(adjacency, "adjacency")
    if not scipy.sparse.issparse(adjacency):
        adjacency = as_reals(adjacency, "adjacency")
    shape = adjacency.shape
    if len(shape) != 2 or shape[0] != shape[1] or np.iscomplexobj(adjacency):
        raise invalid(
            "adjacency",
            "be a real square matrix or a networkx graph",
            adjacency,
            "For a list of edges, use networkx.Graph(edges).",
        )
    run.check_size(shape[0], "nodes")
    nodes = np.arange(shape[0]) if nodes is None else nodes.to_flat_index().rename(None)
    matrix = _symmetric(scipy.sparse.csr_array(adjacency, dtype=float, copy=True), nodes)
    matrix.data /= matrix.data.max(initial=0)
    is_lone = np.diff(matrix.indptr) == 0
    if is_lone.any():
        matrix += scipy.sparse.diags_array(is_lone, dtype=float)
    return matrix, nodes


def _symmetric(matrix: Any, nodes: Any) -> Any:
    """The weights, once they are checked, without zeros and exactly symmetric."""
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    is_valid = np.isfinite(matrix.data) & (matrix.data > 0)
    if not is_valid.all():
        i, j = np.transpose(matrix.nonzero())[is_valid.argmin()]
        raise ModelError(
            f"Weights must be finite and at least 0; got {matrix[i, j]} from node {nodes[i]} to "
            f"node {nodes[j]}."
        )
    skew = matrix - matrix.T
    if not skew.nnz:
        return matrix
    mean = (matrix + matrix.T) / 2
    excess = abs(skew) - _ASYMMETRY * mean
    if excess.max() > 0:
        i, j = divmod(excess.argmax(), len(nodes))
        raise ModelError(
            f"adjacency must be symmetric; got {matrix[i, j]} from node {nodes[i]} to node "
            f"{nodes[j]}, but {matrix[j, i]} back. To ignore directions, pass A + A.T, or "
            "graph.to_undirected()."
        )
    return mean


def _clusters(found: Modes, parts: Array, run: Run) -> Array:
    """A label for each node. ``parts`` are the connected parts."""
    modes = run.modes
    count = parts.max() + 1
    if count >= modes:
        return np.where(np.isin(parts, largest_parts(parts, modes - 1)), parts, -1)
    if modes == len(parts):
        return np.arange(modes)
    last = found.values[-1]
    following = found.spare[0]
    error = found.residuals[-1] ** 2 / max(last - found.spare[-1], ROUNDING)  # of the last value
    if run.has_converged and last - following <= max(2 * error, _TIE * abs(following)):
        run.note(
            "tied_modes",
            f"Modes {modes - 1} and {modes} have the same eigenvalue, {1 + following:.6g}, as far "
            f"as this run can tell. Other ways to cut the graph in {modes} are as good, and chance "
            "has picked one. Try another number of modes.",
        )
    if modes == 2:
        return with_fixed_sign(found.vectors)[:, 1] > -_ON_THE_CUT
    points = found.vectors / np.linalg.norm(found.vectors, axis=1, keepdims=True)
    if count > 1:  # far apart beside the unit sphere, so that no cluster spans two parts
        points = np.hstack([points, 10 * np.eye(count)[parts]])
    restarts = (_k_means(points, modes, run.rng) for _ in range(_RESTARTS))
    return np.asarray(min(restarts, key=lambda fit: fit[1] @ fit[1])[0])


def _k_means(points: Floats, count: int, rng: np.random.Generator) -> tuple[Array, Floats]:
    """Each point's cluster, and its distance from the centre.

    This is Lloyd's algorithm from the seeds of k-means++ (Arthur and Vassilvitskii, 2007). SciPy's
    own seeding is ``count / 2`` times as much work.
    """
    seeds = []
    squares = np.full(len(points), 1 / TINY / len(points))  # distances to the nearest seed
    for _ in range(count):
        seeds.append(rng.choice(points, p=squares / squares.sum()))
        squares = np.minimum(squares, ((points - seeds[-1]) ** 2).sum(axis=1) + TINY)
    centres, _ = scipy.cluster.vq.kmeans(points, np.array(seeds))
    return scipy.cluster.vq.vq(points, centres)
