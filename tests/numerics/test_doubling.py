"""Many steps at once agree with single steps, and keep their digits at a tiny gain."""

import numpy as np
import pytest

from masterflow._numerics.doubling import composed, propagated_moments


def constant(steps, *coefficients):
    """The last moments, for coefficients that do not vary."""
    rows = [np.array([x] * len(steps)) for x in coefficients]
    means, covariances = propagated_moments(np.array(steps), *rows)
    return means[-1], covariances[-1]


def test_doubling_agrees_with_single_steps():
    rate = np.array([[-0.1, 0.3], [0, -0.2]])
    shift = np.array([1.0, 2])
    noise = np.array([[2.0, 1], [1, 3]])
    step = np.eye(2) + rate
    mean = np.zeros(2)
    covariance = np.zeros((2, 2))
    for _ in range(13):
        mean = step @ mean + shift
        covariance = step @ covariance @ step.T + noise
    found = constant([0, 2, 13], rate, shift, noise)
    np.testing.assert_allclose(found[0], mean, rtol=1e-14)
    np.testing.assert_allclose(found[1], covariance, rtol=1e-14)


@pytest.mark.parametrize("gain", [1e-6, 1e-12, 1e-17])
def test_a_tiny_gain_keeps_its_digits(gain):
    count = round(1 / gain)
    kept = np.exp(count * np.log1p(-gain))
    mean, variance = constant([0, count], np.array([[-gain]]), np.array([gain]), np.array([[gain]]))
    assert mean.item() == pytest.approx(1 - kept, rel=1e-13)
    assert variance.item() == pytest.approx((1 - kept**2) / (2 - gain), rel=1e-13)


def test_different_steps_are_composed_in_order():
    changes = np.random.default_rng(0).normal(size=(7, 3, 3)) / 3
    product = np.linalg.multi_dot(np.eye(3) + changes[::-1])
    np.testing.assert_allclose(np.eye(3) + composed(changes), product, atol=1e-13)
