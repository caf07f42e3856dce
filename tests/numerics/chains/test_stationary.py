import numpy as np
import pytest
import scipy.sparse

from masterflow._numerics.chains.stationary import stationary_law
from masterflow._numerics.chains.structure import alias_table


@pytest.mark.parametrize("seed", range(60))
def test_alias_table_holds_the_probabilities(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 40)
    weights = rng.integers(0, 4, size) + np.eye(size)[0] if seed % 2 else rng.random(size) ** 6
    keep, alias = alias_table(weights)
    held = (keep + np.bincount(alias, 1 - keep, size)) / size
    np.testing.assert_allclose(held, weights / weights.sum(), rtol=0, atol=1e-14)
    assert not held[weights == 0].any()


def test_a_chain_that_nearly_splits_keeps_its_digits():
    law = stationary_law(scipy.sparse.csr_array([[1, 1e-17], [3e-17, 1]]))
    np.testing.assert_allclose(law, [0.75, 0.25], rtol=1e-15)


def test_dense_chain():
    matrix = np.random.default_rng(0).dirichlet(np.full(150, 0.3), 150)
    law = stationary_law(scipy.sparse.csr_array(matrix))
    np.testing.assert_allclose(law @ matrix, law, rtol=1e-13)


def test_long_sparse_chain_matches_detailed_balance():
    up, down = np.random.default_rng(0).uniform(0.2, 0.5, (2, 20_000))
    stay = 1 - np.append(up, 0) - np.append(0, down)
    matrix = scipy.sparse.diags_array([down, stay, up], offsets=[-1, 0, 1])
    exact = np.cumprod(np.append(1, up / down))
    np.testing.assert_allclose(stationary_law(matrix), exact / exact.sum(), rtol=1e-10)
