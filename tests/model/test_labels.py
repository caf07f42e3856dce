"""Labelled arrays are matched as their user means them, or refused."""

import numpy as np
import pandas as pd
import pytest
import scipy
import xarray as xr

import masterflow as mf
from support import NO_DATA, model_of, paths, relaxation, simulation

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


@pytest.mark.slow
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
QUICK = {"points by component"}


class Shuffle:
    """Permutes every axis, and the named dimensions; with no seed, nothing."""

    def __init__(self, seed=None):
        self.rng = seed and np.random.default_rng(seed)
        self.is_pandas = not seed or seed % 2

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
@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in LABELLED]
)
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
