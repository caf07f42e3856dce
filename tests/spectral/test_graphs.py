"""Spectral clustering, against dense eigenvectors; and the step along one edge."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy
import xarray as xr
from numpy.testing import assert_allclose

import masterflow as mf
from masterflow.spectral._walk import Edges, pull

KARATE = nx.to_numpy_array(nx.karate_club_graph(), weight=None)
partition = mf.spectral.graph_partition


def exact(adjacency):
    root = np.sqrt(adjacency.sum(axis=1))
    values, vectors = np.linalg.eigh(adjacency / np.outer(root, root))
    return values[::-1], vectors[:, ::-1]


def planted(groups, size, inside=0.4, across=0.02):
    labels = np.repeat(np.arange(groups), size)
    chance = np.where(labels[:, None] == labels, inside, across)
    upper = np.triu(np.random.default_rng(0).random(chance.shape) < chance, 1)
    return 1.0 * (upper | upper.T), labels


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(1, 10))]
)
def test_karate(seed):
    result = partition(KARATE, seed=seed)
    values, vectors = exact(KARATE)
    clubs = np.array([club == "Officer" for _, club in nx.karate_club_graph().nodes(data="club")])
    assert_allclose(result.eigenvalue, values[:2], atol=1e-3)
    assert np.count_nonzero(result.cluster != clubs) <= 3
    assert_allclose(abs(vectors[:, :2].T @ result.eigenvector.values), np.eye(2), atol=0.02)


@pytest.mark.parametrize(
    "graph",
    [
        pytest.param(nx.karate_club_graph(), marks=pytest.mark.slow),
        nx.les_miserables_graph(),
        pytest.param(nx.barbell_graph(20, 5), marks=pytest.mark.slow),
        pytest.param(nx.path_graph(100), marks=pytest.mark.slow),
        pytest.param(nx.barabasi_albert_graph(200, 2, seed=0), marks=pytest.mark.slow),
    ],
    ids=["weighted", "named", "barbell", "path", "hubs"],
)
def test_against_a_direct_method(graph):
    result = partition(graph, modes=3, seed=0)
    adjacency = nx.to_numpy_array(graph)
    assert result.node.values.tolist() == list(graph)
    assert_allclose(1 - result.eigenvalue, 1 - exact(adjacency)[0][:3], rtol=0.02, atol=1e-12)
    root = np.sqrt(adjacency.sum(axis=1))
    vectors = result.eigenvector.values
    misfit = adjacency / np.outer(root, root) @ vectors - result.eigenvalue.values * vectors
    assert_allclose(result.residual, np.linalg.norm(misfit, axis=0), atol=1e-12)


@pytest.mark.slow
def test_six_groups():
    adjacency, labels = planted(6, 30)
    assert partition(adjacency, modes=6, seed=0).cluster.values.tolist() == labels.tolist()


@pytest.mark.slow
def test_every_form_of_a_graph_gives_the_same_bits():
    expected = partition(KARATE, seed=1)
    shuffled = pd.DataFrame(KARATE).sample(frac=1, axis="columns", random_state=0)
    for form in (KARATE > 0, scipy.sparse.coo_matrix(KARATE), nx.Graph(KARATE), shuffled):
        xr.testing.assert_identical(partition(form, seed=1), expected)


@pytest.mark.slow
def test_signs_do_not_depend_on_the_seed():
    first, *others = (partition(nx.path_graph(30), modes=3, seed=seed) for seed in range(5))
    for other in others:
        assert_allclose(other.eigenvector, first.eigenvector, atol=0.02)


def test_two_triangles_and_a_lone_node():
    adjacency = scipy.linalg.block_diag(1 - np.eye(3), 1 - np.eye(3), [[0]])
    for seed in range(3):
        result = partition(adjacency, modes=3, seed=seed)
        assert result.cluster.values.tolist() == [0, 0, 0, 1, 1, 1, 2]
        assert_allclose(result.eigenvalue, 1)
    with pytest.warns(mf.AccuracyWarning, match="3 disconnected parts"):
        partition(adjacency)


def test_a_part_is_split_once_all_parts_have_a_cluster():
    adjacency, labels = planted(2, 30)
    result = partition(scipy.linalg.block_diag(adjacency, 1 - np.eye(5)), modes=3, seed=0)
    assert result.cluster.values.tolist() == [*labels, 2, 2, 2, 2, 2]


def test_the_users_steps_and_gain():
    result = partition(KARATE, steps=50_000, schedule=mf.PowerLaw(40, offset=1000), seed=0)
    assert '"steps": 50000' in result.runs
    assert result.eigenvalue[1] == pytest.approx(exact(KARATE)[0][1], abs=0.005)


@pytest.mark.parametrize("options", [{"steps": 50}, {"steps": 10_000, "schedule": mf.PowerLaw(1)}])
def test_too_short_a_run_warns(options):
    with pytest.warns(mf.AccuracyWarning, match="not converged"):
        partition(KARATE, seed=0, **options)


@pytest.mark.slow
def test_a_tie_warns():
    with pytest.warns(mf.AccuracyWarning, match="same eigenvalue"):
        partition(nx.cycle_graph(40), seed=0)


@pytest.mark.parametrize(
    ("adjacency", "options", "message"),
    [
        ([[0, -1], [-1, 0]], {}, "-1.0 from node 0 to node 1"),
        ([[0, 1], [2, 0]], {}, "symmetric"),
        (nx.DiGraph([("a", "b"), ("b", "c")]), {}, "to_undirected"),
        ([[0, np.nan], [np.nan, 0]], {}, "finite|NaN|nan"),
        (scipy.sparse.csr_array([[0, np.nan], [np.nan, 0]]), {}, "nan from node 0"),
        (np.ones((3, 2)), {}, "square"),
        (nx.Graph(), {}, "0 nodes"),
        (KARATE, {"modes": 35}, "34 nodes"),
        (KARATE, {"modes": 0}, "modes"),
        (KARATE, {"schedule": 0.1}, "Schedule"),
    ],
)
def test_bad_input(adjacency, options, message):
    with pytest.raises(mf.ModelError, match=message):
        partition(adjacency, **options)


def test_the_input_is_left_alone():
    sparse = scipy.sparse.csr_array(3 * KARATE)
    partition(sparse, seed=0)
    assert (sparse.toarray() == 3 * KARATE).all()


def test_a_block_past_the_limit_is_refused():
    with pytest.raises(mf.UnsupportedError, match="100,000,000"):
        partition(scipy.sparse.eye_array(100_000), modes=5_000)


def test_the_compiled_step_follows_the_declared_rule():
    """On the same edges, the two spans part by the square of the gain a step."""
    rng = np.random.default_rng(0)
    root = np.sqrt(KARATE.sum(axis=1))
    edges = Edges(scipy.sparse.csr_array(KARATE / root[:, None] ** 2), np.zeros(34))
    ends, shares = edges.draw(40, rng)
    u = np.subtract(*(np.eye(34) / root)[ends.T])
    u /= np.linalg.norm(u, axis=1, keepdims=True)
    start = np.linalg.qr(rng.normal(size=(34, 4))).Q

    def span(M):
        return M @ np.linalg.pinv(M)

    def parting(gain):
        block = np.zeros((34, 16))
        block[:, :4] = start / root[:, None]
        pull()(block, ends, shares, np.array([gain]), 40, 16)
        M = start
        for row in u:
            M = M + gain * mf.rules.matrix_oja.function(M, -np.outer(row, row))
        moved = np.linalg.norm(span(M) - span(start))
        return np.linalg.norm(span(root[:, None] * block[:, :4]) - span(M)) / moved

    assert parting(1e-4) < 1e-4
    assert parting(1e-3) / parting(1e-4) == pytest.approx(10, rel=0.02)


def test_edges_are_drawn_so_that_the_mean_step_is_the_generator():
    rng = np.random.default_rng(0)
    rates = rng.random((4, 4)) * (1 - np.eye(4))
    killing = np.array([0, 1, 0, 0.5])
    count = 10**6
    ends, shares = Edges(scipy.sparse.csr_array(rates), killing).draw(count, rng)
    seen = np.zeros((5, 5))
    np.add.at(seen, tuple(ends.T), shares / count)
    np.add.at(seen, tuple(ends.T[::-1]), (1 - shares) / count)
    expected = np.column_stack([rates, killing])
    assert_allclose(seen[:4], expected / expected.sum(), atol=4 * np.sqrt(0.25 / count))


def test_smoothing_a_long_run_keeps_the_modes(monkeypatch):
    monkeypatch.setattr("masterflow.spectral._oja._LONG_RUN", 0)
    found = mf.spectral.graph_partition(KARATE, modes=3, seed=0)
    assert_allclose(found.eigenvalue, exact(KARATE)[0][:3], atol=0.005)


@pytest.mark.slow
def test_a_lone_node_leaves_the_other_clusters_alone():
    alone = mf.spectral.graph_partition(KARATE, seed=0).cluster.values
    beside = mf.spectral.graph_partition(np.pad(KARATE, (0, 1)), modes=3, seed=0).cluster.values
    assert np.count_nonzero(beside[:-1] != alone) <= 1  # k-means may move the node on the cut
    assert beside[-1] == 2


@pytest.mark.filterwarnings("ignore:The eigenvectors are not reliable")
def test_an_outlier_leaves_the_cut_alone():
    x = np.r_[np.linspace(0, 1, 10), np.linspace(3, 4, 10), 13]
    affinity = np.exp(-((x[:, None] - x) ** 2)) * (1 - np.eye(21))
    clusters = mf.spectral.graph_partition(affinity, seed=0).cluster.values
    assert clusters[:20].tolist() == [0] * 10 + [1] * 10
