"""Labels, masks and types are read as their user means them, or refused."""

import fractions
import math
import types

import numpy as np
import pandas as pd
import pytest
import scipy
import xarray as xr

import masterflow as mf
from support import NO_DATA, coin, model_of, paths, relaxation, simulation

P = pd.DataFrame([[0.9, 0.1], [0.2, 0.8]], ["a", "b"], ["a", "b"])
COPY = mf.rule(lambda w, x: x - w)


def drawn(data, steps=200):
    """The values of the field x."""
    return paths(model_of(COPY, data, 1), steps)[1:]


def second_eigenvalue(chain):
    return mf.spectral.markov_spectrum(chain, modes=2, seed=0).eigenvalue.values[1]


@pytest.mark.parametrize("initial", [pd.Series({"b": 0, "a": 1}), "a", 0])
def test_a_chain_is_read_by_its_labels(initial):
    chain = mf.MarkovChain(P[["b", "a"]], initial=initial, fields=("x", "y"))
    assert second_eigenvalue(chain) == pytest.approx(0.7)
    assert not drawn(chain, 1).any()


def test_labels_that_differ_are_named():
    with pytest.raises(mf.ModelError, match=r"\['c'\].*\['b'\]"):
        mf.MarkovChain(P.rename(columns={"b": "c"}))
    with pytest.raises(mf.ModelError, match=r"label of state 0, or the number"):
        mf.MarkovChain(pd.DataFrame(P.values, [1, 2], [1, 2]), initial=1)
    with pytest.raises(mf.ModelError, match="repeated"):
        mf.Empirical(pd.DataFrame({"x": [1, 2, 3]}, [*"aab"]), weights=pd.Series(1, [*"aba"]))


def test_a_header_of_text_matches_an_index_of_numbers():
    assert second_eigenvalue(
        mf.MarkovChain(pd.DataFrame(P.values[:, ::-1], [1, 2], ["2", "1"]))
    ) == pytest.approx(0.7)


def test_weights_follow_their_rows():
    def mean(table, weights):
        return relaxation(mf.Empirical(table, weights=weights)).stationary(mf.FluidLimit()).w_mean

    table = pd.DataFrame({"x": [0, 10]})
    assert mean(table.sort_values("x", ascending=False), pd.Series([9, 1])) == pytest.approx(1)
    assert mean(table.set_axis([7, 3]), pd.Series([9, 1])) == pytest.approx(1)
    assert mean(table, pd.Series([9, 1], ["q", "p"])) == pytest.approx(1)


def test_our_own_paths_are_read_by_name():
    chain = mf.MarkovChain(P, fields=("x", "y"))
    run = model_of(COPY, chain, 1).evolve(simulation(50, paths=50), steps=range(1, 2000))
    assert second_eigenvalue(run.w_paths) == pytest.approx(0.7, abs=4 * np.sqrt(0.51 / 1e5))
    with pytest.raises(mf.ModelError, match="evenly"):
        second_eigenvalue(run.w_paths.isel(step=[0, 1, 5, 6]))
    with pytest.warns(mf.AccuracyWarning, match="2 steps apart"):
        second_eigenvalue(run.w_paths[::2])
    with pytest.warns(mf.AccuracyWarning, match="read as time"):
        second_eigenvalue(run.w_paths.rename(step="a", member="b"))


GAPPY = np.ma.masked_equal([0, 0, 0, 0, 1, 1, 1, 1, -9, 1, 1, 1, 1, 0, 0, 0, 0, -9] * 100, -9)


@pytest.mark.parametrize("given", [GAPPY, list(GAPPY), GAPPY.reshape(4, -1), [GAPPY, GAPPY]])
def test_a_gap_ends_a_trajectory(given):
    spectrum = mf.spectral.markov_spectrum(given, modes=2, seed=0)
    assert spectrum.state.values.tolist() == [0, 1]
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
        ([60000], lambda k: k**4, 1.296e19),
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


def test_a_rare_overflow_in_a_rule_is_caught():
    data = coin([2, 60000], [0.99, 0.01])
    with pytest.warns(mf.PerformanceWarning):
        values = paths(model_of(lambda w, x: float(x**4) - w, data, 1), 100)
    assert values.min() == 0
    assert values.max() == 1.296e19


def test_integers_that_cannot_be_kept_are_refused():
    with pytest.raises(mf.ModelError, match="64 bits"):
        mf.Discrete([10**30 + 1])
    with pytest.raises(mf.ModelError, match=r"'y'.*rounded"):
        coin([60001]).derive(y=lambda x: x**4, z=lambda y: y % 7)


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


@pytest.mark.parametrize("holder", ["array", "object", "number"])
def test_a_stale_table_is_named(holder):
    table, settings, shift = np.zeros(3000), types.SimpleNamespace(offset=0), 0
    data = mf.Independent(k=mf.Discrete(range(3000)))
    model = relaxation(data.derive(x=lambda k: table[k] + settings.offset + shift))
    settings.unread = 1
    assert model.stationary(mf.FluidLimit()).w_mean == 0
    table[1234], settings.offset, shift = (holder == x for x in ("array", "object", "number"))
    with pytest.warns(mf.AccuracyWarning, match="'x' was tabulated"):
        assert model.stationary(mf.FluidLimit()).w_mean == 0
    with pytest.warns(mf.AccuracyWarning, match="fixed_points: stale_field"):
        mf.analysis.fixed_points(model)


def test_what_was_given_may_change_afterwards():
    frozen, target = scipy.stats.expon(scale=2), pd.Series([1.0])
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


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: mf.Uniform(0, 1), r"Uniform\(low=0, high=1\)"),
        (lambda: mf.PowerLaw(4, 1, 50), r"PowerLaw\(4, exponent=1, offset=50\)"),
        (lambda: mf.Normal(0, std=2), r"Normal\(mean=0, std=2\)"),
        (lambda: mf.MonteCarlo(100), r"MonteCarlo\(members=100\)"),
        (lambda: mf.MarkovChain([[1]], 0), "initial=0"),
        (lambda: mf.Ensemble(COPY, NO_DATA, mf.Constant(1), 0), "initial=0"),
    ],
)
def test_positional_arguments_are_shown_their_keywords(build, advice):
    with pytest.raises(TypeError, match=advice):
        build()


NAMES = ["c", "a", "b"]
VECTOR = pd.Series([0.5, 0.2, 0.3], NAMES)
MATRIX = pd.DataFrame([[0.5, 0.3, 0.2], [0.3, 0.6, 0.1], [0.2, 0.1, 0.7]], NAMES, NAMES)
CYCLIC = pd.DataFrame([[0.5, 0.4, 0.1], [0.3, 0.6, 0.1], [0.2, 0.3, 0.5]], NAMES, NAMES)
WIDE = xr.DataArray(np.arange(6.0).reshape(3, 2) ** 2, {"feature": NAMES, "mode": ["u", "v"]})
LABELS = {"dims": "feature", "coords": {"feature": NAMES}}
CURVED = model_of(lambda w, x: x + np.array([1, 2, 3]) - w - w**3, initial=np.zeros(3), **LABELS)
SHEET = model_of(lambda M: -(M**3), NO_DATA, initial=WIDE)
ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(4, 3)), [*"wxyz"], NAMES)
STATES = xr.DataArray(
    np.random.default_rng(0).random((3, 200)).round(), {"member": NAMES, "step": range(200)}
)


def moments(data=NO_DATA, rule=COPY, initial=VECTOR * 0, **options):
    run = model_of(rule, data, initial=initial, **options).evolve(simulation(16), steps=[3])
    return run.w_mean


def of(distribution, **options):
    return moments(mf.Independent(x=distribution), **options)


def walked(chain):
    return moments(chain, mf.rule(lambda w, current: current - w), 0)


def drift(model, points):
    return mf.analysis.jump_moments(model, points=points, order=1).drift.sum("point")


# Each takes a function that it applies to its labelled arguments, but for those that set the order.
LABELLED = {
    "Normal": lambda f: of(mf.Normal(mean=VECTOR, std=f(VECTOR))),
    "Normal and state": lambda f: of(mf.Normal(mean=f(VECTOR))),
    "Normal by name": lambda f: of(
        mf.Normal(mean=WIDE, std=f(WIDE[:, 1].drop_vars("mode"))), initial=WIDE
    ),
    "Uniform": lambda f: of(mf.Uniform(low=VECTOR, high=f(3 * VECTOR))),
    "MultivariateNormal": lambda f: of(mf.MultivariateNormal(mean=VECTOR, covariance=f(MATRIX))),
    "SciPy": lambda f: of(scipy.stats.gamma(VECTOR, scale=f(VECTOR))),
    "Discrete": lambda f: of(mf.Discrete(VECTOR, probabilities=f(VECTOR))),
    "weights": lambda f: moments(mf.Empirical({"x": ROWS}, weights=f(abs(ROWS.a)))),
    "columns": lambda f: moments(mf.Empirical({"y": ROWS.a, "x": f(ROWS)})),
    "Trajectory": lambda f: moments(mf.Trajectory({"y": ROWS.a, "x": f(ROWS.b)})),
    "transition": lambda f: walked(
        mf.MarkovChain(f(CYCLIC.T).T.loc[NAMES] if f.is_pandas else CYCLIC, initial=f(VECTOR))
    ),
    "numbered chain": lambda f: walked(
        mf.MarkovChain(f(pd.DataFrame(CYCLIC.values).rename_axis(index="from", columns="to")))
    ),
    "initial": lambda f: of(mf.Normal(), initial=f(VECTOR), **LABELS),
    "initial matrix": lambda f: of(
        mf.Normal(), initial=f(WIDE), dims=WIDE.dims, coords=WIDE.indexes
    ),
    "random start": lambda f: of(mf.Normal(), initial=mf.Normal(mean=f(VECTOR)), **LABELS),
    "Box": lambda f: of(mf.Normal(), projection=mf.Box(low=f(VECTOR), high=f(2 * VECTOR))),
    "bind": lambda f: moments(rule=mf.rule(lambda w, *, p: p.values - w).bind(p=f(VECTOR))),
    "preconditioned": lambda f: of(mf.Normal(), rule=COPY.preconditioned(f(CYCLIC))),
    "with_noise": lambda f: of(mf.Normal(), rule=COPY.with_noise(mf.Normal(std=f(VECTOR)))),
    "points": lambda f: drift(CURVED, f(ROWS)),
    "points by part": lambda f: drift(CURVED, {"w": f(VECTOR)}),
    "points by component": lambda f: drift(CURVED, f(ROWS.set_axis(["w_0", "w_1", "w_2"], axis=1))),
    "matrix points": lambda f: drift(SHEET, f(WIDE)),
    "cells": lambda f: [mf.KramersMoyal(cells=f(pd.Series({"w_0": 10, "w_1": 20}))).cells["w_0"]],
    "about": lambda f: (
        model_of(lambda w, x: x + w - w**3, gain=0.001, initial=np.ones(3), **LABELS)
        .stationary(mf.PerturbativeOU(about=f(pd.Series([1, -1, 1], NAMES))))
        .w_mean
    ),
    "adjacency": lambda f: mf.spectral.graph_partition(f(MATRIX), seed=0).eigenvalue,
    "cost": lambda f: (
        mf.spectral.risk_sensitive_cost(
            mf.MarkovChain(MATRIX), f(VECTOR), theta=1, seed=0
        ).growth_rate
    ),
    "rows": lambda f: (
        mf.spectral.principal_components(
            f(ROWS.rename_axis(index="row", columns="feature")), modes=1, seed=0
        ).eigenvalue
    ),
    "trajectories": lambda f: mf.spectral.markov_spectrum(f(STATES), modes=2, seed=0).eigenvalue,
}
MAY_REFUSE = {"Normal and state", "SciPy", "columns", "Trajectory", "random start", "bind"}
MAY_REFUSE |= {"preconditioned", "with_noise"}


class Shuffle:
    """Permutes every axis, and the named dimensions; with no seed, nothing."""

    def __init__(self, seed=None):
        self.rng, self.is_pandas = seed and np.random.default_rng(seed), not seed or seed % 2

    def __call__(self, value):
        if not self.rng:
            return value
        is_named = not isinstance(value, xr.DataArray) and None not in [x.name for x in value.axes]
        if self.is_pandas and not isinstance(value, xr.DataArray):
            for axis, length in enumerate(value.shape):
                value = value.take(self.rng.permutation(length), axis=axis)
            return value
        is_named |= isinstance(value, xr.DataArray)
        value = xr.DataArray(value)
        value = value.isel({dim: self.rng.permutation(n) for dim, n in value.sizes.items()})
        return value.T if is_named else value


@pytest.mark.filterwarnings("ignore::masterflow.PerformanceWarning")
@pytest.mark.parametrize("name", LABELLED)
def test_permuted_labels_give_the_same_answer_or_a_refusal(name):
    expected = np.asarray(LABELLED[name](Shuffle()))
    for seed in range(1, 7):
        try:
            found = LABELLED[name](Shuffle(seed))
        except mf.ModelError:
            if name not in MAY_REFUSE:
                raise
        else:
            np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=f"seed {seed}")
