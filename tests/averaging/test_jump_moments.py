import numpy as np
import pytest
import scipy.integrate
import scipy.stats

import masterflow as mf
from support import coin, heavy_ball, model_of, scalar_lms


def test_moments_of_lms():
    """From the binomial theorem, with E x^2k = (2k - 1)!! 4^k."""
    v = np.array([0, 0.5, -2])
    found = mf.analysis.jump_moments(scalar_lms(0.05), points=v, order=4).squeeze()
    expected = [-4 * v, 4 + 48 * v**2, -144 * v - 960 * v**3, 144 + 5760 * v**2 + 26880 * v**4]
    np.testing.assert_allclose(found.to_dataarray(), expected, atol=1e-10)
    assert list(found) == ["drift", "diffusion", "moment_3", "moment_4"]


def test_twenty_gaussian_weights_are_exact():
    w = np.arange(20) / 20
    data = mf.Independent(x=mf.Normal(std=np.ones(20)), y=mf.Normal())
    found = mf.analysis.jump_moments(model_of(mf.rules.lms, data, initial=w), points=w)
    expected = (1 + w @ w) * np.eye(20) + 2 * np.outer(w, w)
    np.testing.assert_allclose(found.diffusion[0], expected, atol=1e-10)
    assert found.quadrature_error == 0


@pytest.mark.slow
def test_sampled_points_report_their_error():
    """By Stein's lemma, E tanh(w x) x is w times the mean slope of tanh."""
    w = np.full(8, 8**-0.5)
    data = mf.Independent(x=mf.Normal(std=np.ones(8)))
    model = model_of(lambda w, x: np.tanh(w @ x) * x, data, initial=w)
    found = mf.analysis.jump_moments(model, points=w, order=1)
    slope = scipy.integrate.quad(lambda z: scipy.stats.norm.pdf(z) / np.cosh(z) ** 2, -9, 9)[0]
    assert 0 < abs(found.drift - slope * w).max() < 4 * found.quadrature_error < 8e-3


def test_parts_and_bad_points():
    found = mf.analysis.jump_moments(heavy_ball(), points={"w": [1, 2], "v": 0})
    np.testing.assert_allclose(found.drift.sel(component="v"), [-1, -2])
    with pytest.raises(mf.ModelError, match="shapes"):
        mf.analysis.jump_moments(heavy_ball(), points={"w": 1})
    with pytest.warns(mf.AccuracyWarning, match="inf or NaN"):
        mf.analysis.jump_moments(model_of(lambda w, x: x / w, coin([1]), initial=1), points=[1, 0])
