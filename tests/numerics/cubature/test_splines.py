import numpy as np
import scipy.sparse

from masterflow._numerics.cubature.splines import Splines, power_sums, products_at

CUBIC = Splines(np.array([0.0, 0.5, 2.0, 3.0]), 3)
HATS = Splines(np.array([-1.0, 0.0, 4.0, 5.0]), 1)


def test_power_sums_give_the_sums_of_the_basis():
    rng = np.random.default_rng(0)
    points = rng.uniform(-2, 1.5, (2, 12))  # beyond the low ends, and short of the last functions
    weights = rng.random(12)
    owner = np.arange(3).repeat(4)
    first = CUBIC.at(points[0]).toarray()
    second = HATS.at(points[1]).toarray()
    products = np.einsum("pi,pj->pij", first, second).reshape(12, -1)
    np.testing.assert_allclose(products_at([CUBIC, HATS], points).toarray(), products, atol=1e-15)
    sums = power_sums([CUBIC, HATS], points, weights, owner)
    found = sums @ scipy.sparse.kron(CUBIC.pieces, HATS.pieces)
    expected = (weights[:, None] * products).reshape(3, 4, -1).sum(axis=1)
    np.testing.assert_allclose(found.toarray(), expected, atol=1e-13)


def test_integrals_of_the_spline_that_is_x():
    """Greville's points are its coefficients."""
    found = CUBIC.integrals(np.array([0.2, 1.0, 7.0, np.inf])) @ CUBIC.nodes
    np.testing.assert_allclose(found, np.diff(np.square([0.2, 1, 3, 3])) / 2)
    points, weights = CUBIC.quadrature(2, parts=3)
    np.testing.assert_allclose([len(points), points**3 @ weights], [18, 3**4 / 4])
