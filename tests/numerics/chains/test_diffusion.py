import numpy as np

from masterflow._numerics.chains.diffusion import selling


def test_sellings_decomposition():
    factors = np.random.default_rng(0).normal(size=(500, 2, 2))
    matrices = (factors @ factors.mT).transpose(1, 2, 0)
    vectors, weights = selling(matrices)
    np.testing.assert_allclose(
        np.einsum("kn,kin,kjn->ijn", weights, vectors, vectors), matrices, atol=1e-8
    )
    assert weights.min() >= 0
