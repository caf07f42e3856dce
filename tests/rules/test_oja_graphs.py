"""Oja's rules on graphs and their walks, against closed forms.

The median errors are from 40 random starts of a plain NumPy loop over the rule.
"""

from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import masterflow as mf
from support import assert_within_errors, simulation

TEXT = (Path(__file__).parent / "data" / "two_cluster.txt").read_text("utf-8")
EDGES = {
    "two_cluster": np.array(TEXT.split("\n", 1)[1].split(), int).reshape(-1, 2),
    "karate": np.array(nx.karate_club_graph().edges),  # without its weights
}


def lipschitz(M):
    return 1 / (1 + np.sum(M**2))


@mf.rule
def edge_oja(M, a, b, *, shift):
    """`matrix_oja` for W = shift I + a b' + b a', in far fewer operations."""
    image = shift * M + np.outer(a, b @ M) + np.outer(b, a @ M)
    return image - M @ (M.T @ image)


def samples(graph, matrix):
    """The shift, and a and b for each edge."""
    edges = EDGES[graph]
    m = len(edges)
    degrees = np.bincount(edges.ravel())
    i, j = np.eye(len(degrees))[edges.T]
    u = i / np.sqrt(degrees)
    v = j / np.sqrt(degrees)
    return {
        "adjacency": (degrees.max(), i, m * j),
        "Laplacian": (2 * degrees.max(), i - j, m * (j - i) / 2),
        "normalised": (1, u, m * v),
        "normalised Laplacian": (2, u - v, m * (v - u) / 2),
    }[matrix]


def eigenvectors(graph, matrix):
    """Of the mean of W, from the greatest eigenvalue down."""
    _, a, b = samples(graph, matrix)
    return np.linalg.eigh(a.T @ b + b.T @ a).eigenvectors[:, ::-1]


def closed_form(graph, matrix, modes):
    """The critical rate (1 + k) / (2 gap); each gap D_ij, for i <= k < j; and Var(v_j' W v_i)."""
    _, a, b = samples(graph, matrix)
    vectors = eigenvectors(graph, matrix)
    W = (a @ vectors)[:, :, None] * (b @ vectors)[:, None]  # in the eigenbasis, without the shift
    W = W + W.mT
    values = W.mean(axis=0).diagonal()
    gaps = values[:modes] - values[modes:, None]
    return (1 + modes) / (2 * gaps.min()), gaps, W[:, modes:, :modes].var(axis=0)


def limit_on_the_karate_club(times_critical):
    """For two modes, a rate; and n E error = sum g^2 s_ij^2 / (2 g D_ij - 1), with g = rate / 3."""
    critical, gaps, noise = closed_form("karate", "normalised Laplacian", 2)
    g = times_critical * critical / 3
    return 3 * g, np.sum(g**2 * noise / (2 * g * gaps - 1))


def on_edges(graph, matrix, gain, start):
    shift, a, b = samples(graph, matrix)
    rule = edge_oja.bind(shift=float(shift)).scaled(lipschitz)
    return mf.Ensemble(rule, mf.Empirical({"a": a, "b": b}), gain, initial=start)


def random_starts(nodes, modes, length=1.0):
    normal = np.random.default_rng(0).normal(size=(1000, nodes, modes))
    return mf.Discrete(length * np.linalg.qr(normal).Q)


def ends(model, steps, members):
    return model.evolve(simulation(members, paths=members), steps=[steps]).M_paths.values[0]


def error(M, vectors):
    """The sum of the squared sines of the angles to the leading subspace."""
    return np.sum((vectors[:, M.shape[-1] :].T @ np.linalg.qr(M).Q) ** 2, axis=(-2, -1))


def tilt(covariance, vectors):
    """The mean error that a small covariance of two columns makes."""
    return np.trace(np.kron(vectors[:, 2:] @ vectors[:, 2:].T, np.eye(2)) @ covariance.values)


@pytest.mark.slow
def test_asymptotics_on_the_karate_club():
    vectors = eigenvectors("karate", "normalised Laplacian")
    critical, gaps, noise = closed_form("karate", "normalised Laplacian", 2)
    rate, limit = limit_on_the_karate_club(2)
    gain = mf.PowerLaw(rate, offset=1000)
    M = vectors[:, :2]
    late = mf.analysis.asymptotics(on_edges("karate", "normalised Laplacian", gain, M), about=M)
    assert late.critical_rate.item() == pytest.approx(critical, rel=1e-8)
    assert tilt(late.averaged_covariance, vectors) == pytest.approx(
        np.sum(noise / gaps**2), rel=1e-8
    )
    assert tilt(late.covariance, vectors) == pytest.approx(limit, rel=1e-6)


def linear_theory(graph, matrix, modes):
    """The rates at which `matrix_oja` undoes a tilt of column i towards v_j, and its noise there.

    The rule is called directly, since `asymptotics` takes seconds for each graph.
    """
    shift, a, b = samples(graph, matrix)
    vectors = eigenvectors(graph, matrix)
    W = a[:, :, None] * b[:, None]
    W = shift * np.eye(len(vectors)) + W + W.mT
    M = vectors[:, :modes]
    rest = vectors[:, modes:]

    def tilting(M, W):
        return rest.T @ mf.rules.matrix_oja.function(M, W) * lipschitz(M)

    # These tilts are the Jacobian's eigenvectors, so one complex step gives all the rates.
    rates = -1e20 * tilting(M + 1e-20j * rest.sum(axis=1, keepdims=True), W.mean(axis=0)).imag
    return rates, np.var([tilting(M, sample) for sample in W], axis=0)


@pytest.mark.parametrize("modes", [2, 3])
@pytest.mark.parametrize("matrix", ["adjacency", "Laplacian", "normalised", "normalised Laplacian"])
@pytest.mark.parametrize("graph", EDGES)
def test_critical_gains_and_the_floor_of_averaging(graph, matrix, modes):
    critical, gaps, variances = closed_form(graph, matrix, modes)
    rates, noise = linear_theory(graph, matrix, modes)
    assert 0.5 / rates.min() == pytest.approx(critical, rel=1e-8)
    assert np.sum(noise / rates**2) == pytest.approx(np.sum(variances / gaps**2), rel=1e-8)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A few members dominate")  # only the median is used
@pytest.mark.parametrize(
    ("matrix", "rate", "offset", "median"),
    [
        pytest.param("normalised", 1, 1, pytest.approx(0.99, abs=0.2), id="printed gain fails"),
        pytest.param("adjacency", 1, 1, pytest.approx(0.0095, rel=0.4), id="printed gain works"),
        pytest.param("normalised Laplacian", 20, 100, pytest.approx(0.0014, rel=0.4), id="g 20"),
    ],
)
def test_median_error_on_two_clusters(matrix, rate, offset, median):
    gain = mf.PowerLaw(rate, offset=offset)
    M = ends(on_edges("two_cluster", matrix, gain, random_starts(50, 2)), 10_000, 40)
    assert np.median(error(M, eigenvectors("two_cluster", matrix))) == median


@pytest.mark.slow
@pytest.mark.parametrize("times_critical", [2, 4])
def test_central_limit_on_the_karate_club(times_critical):
    rate, limit = limit_on_the_karate_club(times_critical)
    vectors = eigenvectors("karate", "normalised Laplacian")
    gain = mf.PowerLaw(rate, offset=1000)
    model = on_edges("karate", "normalised Laplacian", gain, vectors[:, :2])
    rates, noise = linear_theory("karate", "normalised Laplacian", 2)
    assert np.sum(rate**2 * noise / (2 * rate * rates - 1)) == pytest.approx(limit, rel=1e-6)
    scaled = 31_000 * error(ends(model, 30_000, 100), vectors)
    assert_within_errors(scaled.mean(), limit, scaled.std(ddof=1) / 10)


def karate_walk(start, difference=True):
    """The model, and the root of the stationary law as a column."""
    adjacency = nx.to_numpy_array(nx.karate_club_graph(), weight=None)
    degrees = adjacency.sum(axis=1, keepdims=True)
    model = mf.Ensemble(
        mf.rules.markov_oja.bind(difference=difference),
        mf.MarkovChain(adjacency / degrees, initial=0),
        {"M": mf.PowerLaw(20, offset=100), "pi": mf.PowerLaw(1, offset=35)},
        initial={"M": start, "pi": np.full(34, 1 / 34)},
    )
    return model, np.sqrt(degrees / degrees.sum())


def test_markov_trace():
    """The mean field keeps the span of the right eigenvectors, and makes M' Pi M = I within it."""
    moves = np.vstack([EDGES["karate"], EDGES["karate"][:, ::-1]])  # all are equally likely
    pi = np.bincount(moves[:, 0]) / len(moves)
    vectors = eigenvectors("karate", "normalised")
    root = np.sqrt(pi)[:, None]
    M = vectors[:, :2] @ [[1.2, 0.3], [0, 0.7]] / root
    for _ in range(20):
        M = M + 0.75 * np.mean([mf.rules.markov_oja.function(M, pi, *x)["M"] for x in moves], 0)
    assert np.sum(M**2) == pytest.approx(np.sum((vectors[:, :2] / root) ** 2), rel=1e-8)
    assert_allclose((root * M).T @ (root * M), np.eye(2), atol=1e-8)
    assert error(root * M, vectors) < 1e-20


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A few members dominate")  # only the median is used
@pytest.mark.parametrize(("difference", "median"), [(False, 0.0064), (True, 0.00043)])
def test_markov_karate(difference, median):
    model, root = karate_walk(random_starts(34, 2, np.sqrt(34)), difference)
    found = np.median(error(root * ends(model, 100_000, 40), eigenvectors("karate", "normalised")))
    assert median / 2 < found < 2 * median
