"""Each way to sum the moments of samples, against NumPy."""

import numpy as np
import pytest

from masterflow._backend.moments import Moments, moments_by_member
from masterflow._backend.tiles import moments_by_tile


def test_moments_merge_far_from_the_origin():
    samples = np.round(np.random.default_rng(0).normal(size=(3, 1000)) * 2**10) / 2**10
    merged = Moments.of(samples[:, :300] + 1e9, 2) + Moments.of(samples[:, 300:] + 1e9, 2)
    np.testing.assert_allclose(merged.variance, samples.var(axis=1, ddof=1), rtol=1e-7)
    np.testing.assert_allclose(merged.covariance, np.cov(samples[:2]), atol=1e-7)


@pytest.mark.parametrize("moments", [moments_by_member, moments_by_tile])
@pytest.mark.parametrize("cut", [1, 128, 141])
def test_four_moments_merge(moments, cut):
    """The cuts leave one member, a whole tile, and a tile with a part of a vector."""
    samples = np.random.default_rng(0).exponential(size=(2, 5, 300))
    merged = moments(samples[..., :cut]) + moments(samples[..., cut:])
    deviations = samples - samples.mean(axis=-1, keepdims=True)
    np.testing.assert_allclose(merged.mean, samples.mean(axis=-1), rtol=1e-13)
    np.testing.assert_allclose(
        [merged.squares, *merged.higher], [np.sum(deviations**k, -1) for k in (2, 3, 4)], rtol=1e-11
    )
