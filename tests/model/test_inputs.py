"""Masks and types are read as their user means them, or refused."""

import fractions
import math

import numpy as np
import pandas as pd
import pytest
import scipy

import masterflow as mf
from support import coin, model_of, paths, relaxation

COPY = mf.rule(lambda w, x: x - w)


def drawn(data, steps=200):
    """The values of the field x."""
    return paths(model_of(COPY, data, 1), steps)[1:]


def second_eigenvalue(chain):
    return mf.spectral.markov_spectrum(chain, modes=2, seed=0).eigenvalue.values[1]


GAPPY = np.ma.masked_equal([0, 0, 0, 0, 1, 1, 1, 1, -9, 1, 1, 1, 1, 0, 0, 0, 0, -9] * 100, -9)


@pytest.mark.slow
@pytest.mark.parametrize("given", [GAPPY, list(GAPPY), GAPPY.reshape(4, -1), [GAPPY, GAPPY]])
def test_a_gap_ends_a_trajectory(given):
    spectrum = mf.spectral.markov_spectrum(given, modes=2, seed=0)
    assert spectrum.state.values.tolist() == [0, 1]
    # Of the 7 transitions from each state in a period, 1 leads to the other: 1 - 1/7 - 1/7.
    assert spectrum.eigenvalue[1] == pytest.approx(5 / 7)


ROW = np.ma.masked_equal([1.0, 0.0], 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: mf.Normal(mean=[[ROW], [ROW]]),
        lambda: mf.Normal(mean=list(ROW)),
        lambda: mf.Constant(ROW[1]),
        lambda: mf.MonteCarlo(seed=np.ma.array(3, mask=True)),
        lambda: mf.Empirical({"x": [ROW, ROW]}),
        lambda: mf.MarkovChain([ROW, ROW]),
        lambda: mf.rule(lambda w, *, p: w).bind(p=(ROW, 1)),
        lambda: mf.Independent(x=scipy.stats.norm(ROW)),
        lambda: mf.spectral.principal_components([ROW, ROW, ROW], modes=1),
        lambda: coin([-1, 1]).derive(y=lambda x: np.ma.log(x)),
    ],
)
def test_a_mask_is_never_dropped(build):
    with pytest.raises(mf.ModelError, match=r"masked|nan"):
        build()


@pytest.mark.parametrize(
    ("k", "function", "expected"),
    [
        ([60000], lambda k: k**4, 60000.0**4),
        ([60000], lambda k: np.power(k, 4) % 7, 60000**4 % 7),
        ([60000], lambda k: math.sqrt(k * k * k * k), 3.6e9),
        ([[2**32, 2**32]], lambda k: k @ k, 2.0**65),
        ([[2**32, 2**32]], lambda k: np.prod(k) + k[0] * k[1], 2.0**65),
        ([70], lambda k: 2**k, 2.0**70),
        (np.array([200], np.uint8), lambda k: k * k, 40000),
        (np.array([10**19], np.uint64), lambda k: k, 1e19),
        (np.array([10**19 + 1], np.uint64), lambda k: k % 2, 1),
        ([2**53 + 1], lambda k: k % 2, 1),
        ([-(2**60) - 3], lambda k: k + 2**60, -3),
        ([3], lambda k: np.full_like(k, 0.5) + isinstance(k, np.integer), 1),
    ],
)
def test_integers_do_not_wrap(k, function, expected):
    assert (drawn(mf.Empirical({"k": k}).derive(x=function), 1) == expected).all()


@pytest.mark.slow
def test_a_rare_overflow_in_a_rule_is_caught():
    data = coin([2, 60000], [0.99, 0.01])
    with pytest.warns(mf.PerformanceWarning):
        values = paths(model_of(lambda w, x: float(x**4) - w, data, 1), 100)
    assert values.min() == 0
    assert values.max() == 60000.0**4


def test_integers_that_cannot_be_kept_are_refused():
    with pytest.raises(mf.ModelError, match="64 bits"):
        mf.Discrete([10**30 + 1])
    for remainder in (lambda y: y % 7, lambda y: y % 2):
        with pytest.raises(mf.ModelError, match=r"'y'.*rounded"):
            coin([60001]).derive(y=lambda x: x**4, z=remainder)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: pd.DataFrame(x).astype("Float64"),
        lambda x: pd.DataFrame(x).astype(pd.SparseDtype(float, 0)),
        lambda x: np.frompyfunc(fractions.Fraction, 1, 1)(x),
        scipy.sparse.csr_array,
        scipy.sparse.coo_matrix,
    ],
)
def test_nullable_and_sparse_arrays_are_numbers(convert):
    plain = np.array([[0.75, 0.25], [0.25, 0.75]])
    given = convert(plain)
    assert second_eigenvalue(mf.MarkovChain(given)) == pytest.approx(0.5)
    np.testing.assert_array_equal(mf.MultivariateNormal(mean=0, covariance=given).covariance, plain)
    np.testing.assert_array_equal(mf.Empirical({"x": given}).table["x"], plain)
    found = mf.spectral.principal_components(given, modes=1, seed=0)
    assert found.eigenvalue == pytest.approx(0.25)


def test_a_missing_nullable_cell_is_located():
    with pytest.raises(mf.ModelError, match=r"nan at index \[1\]"):
        mf.Normal(mean=pd.Series([1, None], dtype="Int64"))


def test_single_precision_is_accepted_within_its_own():
    rows = np.random.default_rng(0).random((50, 50), np.float32)
    rows /= rows.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(mf.MarkovChain(rows, initial=rows[0]).transition.sum(axis=1), 1)
    for wrong in (rows.astype(float), rows * np.float32(1.0001)):
        with pytest.raises(mf.ModelError, match="sum to 1"):
            mf.MarkovChain(wrong)


@pytest.mark.slow
def test_what_was_given_may_change_afterwards():
    frozen = scipy.stats.expon(scale=2)
    target = pd.Series([1.0])
    rule = mf.rule(lambda w, x, *, target: x + target.iloc[0] - w).bind(target=target)
    model = model_of(rule, mf.Independent(x=frozen))
    frozen.kwds["scale"] = target[0] = 5
    assert model.stationary(mf.FluidLimit()).w_mean == pytest.approx(3)


def test_an_array_of_discrete_variables_has_atoms():
    model = relaxation(mf.Independent(x=scipy.stats.bernoulli([0.2, 0.7])), initial=[0, 0])
    law = mf.analysis.jump_probabilities(model, points=[0, 0])
    np.testing.assert_allclose(law.probability, [[0.24, 0.56, 0.06, 0.14]])


def test_a_datum_that_is_nan_reaches_the_rule():
    data = mf.Independent(u=mf.Uniform()).derive(y=lambda u: np.where(u < 0.1, np.nan, 1.0))
    with pytest.warns(mf.PerformanceWarning):
        w = paths(model_of(lambda w, y: 0 if math.isnan(y) else y - w, data, 1), 1, members=2000)
    assert w[1].mean() == pytest.approx(0.9, abs=4 * 0.3 / np.sqrt(2000))
