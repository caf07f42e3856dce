import math

import numpy as np
import pytest
import scipy.stats

from masterflow._numerics.cubature import gaussian, quadratures


@pytest.mark.parametrize(("dimension", "level"), [(1, 3), (2, 4), (5, 2), (12, 3)])
def test_sparse_grid_is_exact_to_its_degree(dimension, level):
    line = [quadratures.gauss_hermite(k + 1) for k in range(level + 1)]
    nodes, weights = quadratures.exact_to_degree([line] * dimension, 10**5)
    direction = np.random.default_rng(0).normal(size=dimension)
    z = direction @ nodes / np.linalg.norm(direction)
    assert z ** (2 * level) @ weights == pytest.approx(math.prod(range(1, 2 * level, 2)), rel=1e-10)
    assert len(weights) < 5000


def test_rules_for_scipy_distributions():
    law = scipy.stats.gamma(0.7)
    fine = quadratures.tanh_sinh(law.ppf, law.isf, 100)
    for nodes, weights in (fine, quadratures.matching_moments(fine, 4)):
        moments = [nodes[0] ** k @ weights for k in range(5)]
        np.testing.assert_allclose(moments, [law.moment(k) for k in range(5)], rtol=1e-10)


@pytest.mark.parametrize("correlation", [-0.9, 0.0, 0.4])
def test_gaussian_cells_in_two_dimensions(correlation):
    mean = np.array([0.0, 1.0])
    covariance = np.array([[1, 2 * correlation], [2 * correlation, 4]])
    x = np.array([-np.inf, -1, 0, 2])
    y = np.array([-1, 1, 1.5, np.inf])
    law = scipy.stats.multivariate_normal(mean, covariance, abseps=1e-9, seed=0)
    expected = [
        [law.cdf([x[i + 1], y[j + 1]], lower_limit=[x[i], y[j]]) for j in range(3)]
        for i in range(3)
    ]
    np.testing.assert_allclose(
        gaussian.cell_probabilities([x, y], mean, covariance), expected, atol=1e-7
    )


def test_gaussian_cells_of_singular_laws():
    edges = [np.array([-np.inf, 0, np.inf])] * 2
    line = gaussian.cell_probabilities(edges, np.zeros(2), np.ones((2, 2)))
    np.testing.assert_allclose(line, np.eye(2) / 2, atol=1e-15)
    point = gaussian.cell_probabilities(edges, np.array([0.0, -1.0]), np.zeros((2, 2)))
    np.testing.assert_allclose(point, [[0, 0], [1, 0]], atol=1e-15)
