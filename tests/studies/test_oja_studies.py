"""Each study runs once, small, and what it prints is held against something independent."""

import re

import graph_partition
import markov_spectrum
import matplotlib
import networkx as nx
import numpy as np
import oja_nonsymmetric
import oja_pca
import oja_variance
import pytest
import risk_sensitive
import scipy
from numpy.testing import assert_allclose

from support import assert_within_errors


@pytest.fixture
def report(tmp_path, capsys):
    """Runs a study, and gives a function that finds the numbers after a label in its report."""

    def run(study, **size):
        # Typesetting the ticks would take longer than the studies themselves.
        with matplotlib.rc_context({"xtick.labelbottom": False, "ytick.labelleft": False}):
            study.main(**size, picture=tmp_path / "picture.png")
        assert (tmp_path / "picture.png").stat().st_size > 10_000
        text = capsys.readouterr().out

        def after(label):
            lines = re.findall(f"{label}(.*)", text, re.MULTILINE)
            number = r"-?\d+\.?\d*(?:e[-+]\d+)?"
            return np.array([re.findall(number, line) for line in lines], float).squeeze()

        return after

    return run


@pytest.mark.slow
def test_pca(report, monkeypatch):
    monkeypatch.setattr(oja_pca, "KICKS", ((4, 0.1),))
    after = report(oja_pca, members=1000, steps=100)
    assert after("overflows at step") == 8
    # The tangent t = M_0 / M_1 follows t += a (t + xi), with a = b / 2, while it is small.
    variance = 0.0
    for gain in 2 / (np.arange(100) + 11):
        variance = (1 + gain) ** 2 * variance + (0.1 * gain) ** 2
    share = 2 * scipy.stats.norm.sf(variance**-0.5)
    simulated, theory = after("sd = 0.1")
    assert theory == pytest.approx(share, abs=1e-4)
    assert_within_errors(simulated, share, np.sqrt(share * (1 - share) / 1000))


@pytest.mark.slow
def test_variance(report):
    after = report(oja_variance, nodes=6, steps=4000, members=400)
    a, b, w = oja_variance.graph(6)
    values, vectors = np.linalg.eigh(w)
    gaps = values[-2:] - values[:-2, None]
    for label, left, right in [("^adjacency", a, b), ("^Laplacian", a - b, (b - a) / 2)]:
        W = len(a) * np.einsum("ei,ej->eij", left @ vectors, right @ vectors)
        noise = np.var(W + W.mT, axis=0)[:-2, -2:]
        limit = np.sum((10 / 3) ** 2 * noise / (20 / 3 * gaps - 1))
        *theory, simulated, stderr = after(label)
        assert_allclose(theory, [1.5 / gaps.min(), np.sum(noise / gaps**2), limit], atol=0.005)
        assert_within_errors(simulated, limit, stderr)
    assert after("median error")[0] < 1e-6  # where the others have errors near 1e-2


@pytest.mark.slow
def test_nonsymmetric(report):
    after = report(oja_nonsymmetric, gains=(0.105, 0.11), duration=80)
    assert_allclose(after("has the period")[:2], [2 * np.pi, 4 * np.pi], atol=1e-4)
    assert after("up to the gain") == pytest.approx(2 * 0.5 / (0.5**2 + 3**2), abs=5e-5)
    assert (after("^0.105"), after("^0.110")) == (1, 0)


@pytest.mark.slow
def test_graph_partition(report):
    after = report(graph_partition, nodes=16, steps=2000, members=16)
    assert after("Cluster 1 has 8 nodes:").tolist() == list(range(1, 9))
    laplacian = nx.normalized_laplacian_spectrum(nx.Graph(graph_partition.network(16)))
    assert_allclose(after("critical at"), [1.5, 2] / np.diff(laplacian)[1:3], rtol=5e-3)
    (raw, rotated, two), (_, _, three) = after("^2000 ")
    assert raw > 1
    assert rotated == 0
    assert three > 10 * two


@pytest.mark.slow
def test_markov_spectrum(report):
    after = report(markov_spectrum, steps=10_000, members=16)
    exact = np.sort(np.linalg.eigvals(markov_spectrum.transition()).real)[::-1]
    assert_allclose(after("chain itself has"), exact[:3], atol=1e-6)
    _, oja, counted, _ = after("^1 ")
    assert 1 - oja == pytest.approx(1 - counted, rel=0.02)  # what mf.spectral promises
    unweighted, weighted, difference, counting = after("^10000 ")
    assert unweighted > 3 * weighted > 9 * difference > 9 * counting


def test_risk_sensitive(report):
    after = report(risk_sensitive, thetas=(-0.2,), steps=20_000, members=40, buffers=(9, 19))
    direct, spectral, simulated, stderr, _, legendre, rate = after("^-0.2 ")
    twisted = np.exp(-0.2 * np.arange(10))[:, None] * risk_sensitive.queue(9)
    exact = np.log(np.linalg.eigvals(twisted).real.max())
    assert direct == pytest.approx(exact, abs=5e-6)
    assert spectral == pytest.approx(exact, abs=0.01**2)  # it stops 0.01 radians from the vector
    assert_within_errors(simulated, exact, stderr)
    assert rate == pytest.approx(legendre, abs=0.01**2)
    for buffer in (9, 19):
        twisted = np.exp(0.1 * np.arange(buffer + 1))[:, None] * risk_sensitive.queue(buffer)
        exact = np.log(np.linalg.eigvals(twisted).real.max())
        assert_allclose(after(f"^{buffer} "), exact, atol=1e-3)


def test_a_graph_file(tmp_path, capsys):
    path = tmp_path / "karate.mtx"
    scipy.io.mmwrite(path, nx.to_scipy_sparse_array(nx.karate_club_graph(), weight=None))
    path.write_text("\n" + path.read_text(), encoding="utf-8-sig", newline="\r\n")
    graph_partition.command([str(path), "--picture", str(tmp_path / "picture.png")])
    assert "15 nodes: 1 2 4 5 6 7 8 11 12 13 14 17 18 20 22\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        ("\ufeff# a title\r\n1\t2  1 \r\n\r\n2.0 1e0 # a remark\r\n", [[1, 2, 1], [2, 1]]),
        ("1\n2\n1\n", [[1, 2, 1]]),
        ("dry wet dry", [["dry", "wet", "dry"]]),
    ],
)
def test_a_file_of_trajectories(text, paths, tmp_path):
    (tmp_path / "file").write_bytes(text.encode())
    assert [list(x) for x in markov_spectrum.read_trajectories(tmp_path / "file")] == paths


BANNER = b"%%MatrixMarket matrix coordinate real general\n"


@pytest.mark.parametrize(
    ("study", "content", "cause"),
    [
        (graph_partition, b"1 2\n2 3\n", "Matrix Market"),
        (graph_partition, BANNER + b"2 2 1\n1 2 1\n", "symmetric"),
        (graph_partition, BANNER + b"2 2 2\n1 2 1,5\n2 1 1,5\n", "Line 3 is '1 2 1,5'"),
        (graph_partition, BANNER.decode().encode("utf-16"), "UTF-8"),
        (markov_spectrum, b"", "no states"),
        (markov_spectrum, b"1,2,1\n", "Line 1 .* spaces"),
        (markov_spectrum, b"Run A\n1 2 1\n", "Line 1 .* 'Run'"),
        (markov_spectrum, b"1 2 1\n1 NaN 2\n", "Line 2 .* missing"),
        (markov_spectrum, b"0.13 0.27 0.11\n", "whole numbers"),
        (markov_spectrum, b"0 5\n1 5\n2 6\n3 5\n", "a time or an index"),
    ],
)
def test_a_faulty_file_stops_with_its_cause(study, content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        study.command([str(tmp_path / "file"), "--picture", str(tmp_path / "picture.png")])
