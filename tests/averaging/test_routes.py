"""Each way to an average, against a closed form."""

import numpy as np
import pytest
import scipy.stats
from scipy.special import erfcx, ndtr

import masterflow as mf
from masterflow._averaging import EvenNodes, average, rough_moments, weighted_samples
from support import NOISE, model_of

POINT = np.array([[0.3]])
slow = pytest.mark.slow


def normals(count):
    return mf.Independent(x=mf.Normal(std=np.ones(count)))


def map_of(rule, data=NOISE):
    return model_of(rule, data)._problem().summand


@pytest.mark.parametrize(
    ("rule", "data", "exact", "tolerance"),
    [
        pytest.param(lambda w, x: np.cos(x - w), NOISE, np.cos(0.3) / np.e**0.5, 1e-9, id="grid"),
        pytest.param(lambda w, x: w * (x > 1), NOISE, 0.3 * ndtr(-1), 1e-14, id="split by data"),
        pytest.param(
            lambda w, x: w * x**2,
            mf.Independent(x=scipy.stats.t(5)),
            0.3 * 5 / 3,
            1e-9,
            id="heavy tail",
            marks=slow,
        ),
        pytest.param(
            lambda w, x: np.cos(x.sum() / 2 - w),
            normals(6),
            np.cos(0.3) * np.exp(-6 / 8),
            1e-4,
            id="lattice",
            marks=slow,
        ),
        pytest.param(
            lambda w, x: w / (x @ x), normals(10), 0.3 / (10 - 2), 1e-3, id="pole", marks=slow
        ),
        pytest.param(
            lambda w, x: w / (1 + (x / 0.01) ** 2),
            NOISE,
            0.3 * 0.01 * np.sqrt(np.pi / 2) * erfcx(0.01 / np.sqrt(2)),
            1e-2,
            id="narrow bump",
            marks=slow,
        ),
        pytest.param(
            lambda w, x: w * (x.sum() > 11),
            normals(5),
            0.3 * ndtr(-11 / np.sqrt(5)),
            0.5,
            id="rare branch",
            marks=slow,
        ),
    ],
)
def test_the_error_of_a_mean_covers_it(rule, data, exact, tolerance):
    found = average(map_of(rule, data), 1, POINT)
    error = abs(found.mean(POINT).item() / exact - 1)
    assert error <= min(tolerance, 4 * found.error + 1e-12)


def test_the_mean_of_a_jump_has_a_slope():
    found = average(map_of(lambda w, x: np.sign(x - w)), 1, POINT, [1])
    assert found.jacobian(POINT).item() == pytest.approx(-2 * scipy.stats.norm.pdf(0.3), rel=1e-9)


def test_an_infinite_variance_is_refused():
    function = map_of(lambda w, x: x - w, mf.Independent(x=scipy.stats.t(2)))
    with pytest.raises(mf.UnsupportedError, match="variance"):
        average(function, 2, POINT)


@pytest.mark.parametrize(
    ("rule", "exact"),
    [(lambda w, x: x - w, (-0.3, 1.09)), (lambda w, x: np.sign(x - w), (1 - 2 * ndtr(0.3), 1))],
)
def test_rough_and_even_nodes_have_the_first_two_moments(rule, exact):
    function = map_of(rule)
    np.testing.assert_allclose(np.ravel(rough_moments(function)(POINT)), exact, rtol=1e-12)
    ((values,),), (weights,) = weighted_samples(function, 2)(POINT)
    np.testing.assert_allclose([values @ weights, values**2 @ weights], exact, rtol=1e-12)
    ((_, (_, (values,), weights)),) = EvenNodes(function, 40, 100).at(POINT)
    np.testing.assert_allclose([values @ weights, values**2 @ weights], exact, rtol=1e-9)
