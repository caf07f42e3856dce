"""Declared values are frozen, can be copied, and print as the calls that made them."""

import copy
import pickle

import attrs
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import masterflow as mf
from support import baird, heavy_ball, paths, relaxation


@mf.rule
def decorated(w, x, current, t, *, leak=1.0):
    return x + t + current - leak * w


def elaborate():
    chain = mf.MarkovChain(scipy.sparse.csr_array([[0.5, 0.5], [0.1, 0.9]]))
    data = mf.Independent(
        chain.derive(phi=lambda current: [1.0, 2.0][current]),
        mf.Empirical({"a": [1, 2]}, weights=[1, 2]),
        z=scipy.stats.Normal(mu=3, sigma=2),
        t=scipy.stats.truncate(scipy.stats.Normal(mu=3, sigma=2), 0, 9),
    ).derive(x=lambda z, a, phi: z * a + phi)
    rule = decorated.bind(leak=2.0).scaled(lambda w: 1 / (1 + w @ w)).with_noise(mf.Uniform())
    start, schedule = mf.Normal(std=[1, 2]), mf.PowerLaw(0.1)
    return mf.Ensemble(rule, data, schedule, initial=start, projection=mf.Box(low=0)).averaged()


@pytest.mark.parametrize(
    "clone",
    [pytest.param(copy.deepcopy, marks=pytest.mark.slow), lambda x: pickle.loads(pickle.dumps(x))],
)
@pytest.mark.parametrize(
    "build", [elaborate, *(pytest.param(x, marks=pytest.mark.slow) for x in (heavy_ball, baird))]
)
def test_models_survive_copying(clone, build):
    model = build()
    twin = clone(model)
    np.testing.assert_array_equal(paths(twin, 5), paths(model, 5))
    assert repr(twin) == repr(model)
    assert "0x" not in repr(model)
    assert len(repr(model)) < 700


def test_arrays_are_read_only_copies():
    values = np.array([1.0, 2.0])
    holders = [
        (mf.Normal(std=values), lambda x: x.std),
        (mf.Discrete(values), lambda x: x.values),
        (mf.Empirical({"x": values}), lambda x: x.table["x"]),
        (decorated.bind(leak=values), lambda x: x.parameters["leak"]),
        (relaxation(initial=values), lambda x: x.initial),
    ]
    values[0] = 9.0
    for holder, array_of in holders:
        for array in map(array_of, (holder, copy.deepcopy(holder))):
            assert array.tolist() == [1, 2]
            assert not array.flags.writeable


@pytest.mark.parametrize(
    "value", [mf.Constant(0.1), mf.MonteCarlo(), mf.Box(), decorated, relaxation()]
)
def test_objects_are_frozen(value):
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        setattr(value, attrs.fields(type(value))[0].name, 1)


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(mf.UnsupportedError(["One.", "Two."], "Do this.")))
    assert (error.reasons, str(error)) == (("One.", "Two."), "One. Two. Do this.")


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: mf.Uniform(0, 1), r"Uniform\(low=0, high=1\)"),
        (lambda: mf.PowerLaw(4, 1, 50), r"PowerLaw\(4, exponent=1, offset=50\)"),
        (lambda: mf.Normal(0, std=2), r"Normal\(mean=0, std=2\)"),
        (lambda: mf.MonteCarlo(100), r"MonteCarlo\(members=100\)"),
        (lambda: mf.MarkovChain([[1]], 0), "initial=0"),
        (lambda: mf.Ensemble(decorated, mf.Independent(), mf.Constant(1), 0), "initial=0"),
    ],
)
def test_positional_arguments_are_shown_their_keywords(build, advice):
    with pytest.raises(TypeError, match=advice):
        build()


@pytest.mark.parametrize("kind", [mf.Distribution, mf.Schedule, mf.DataMeasure])
def test_an_abstract_class_says_that_it_is_one(kind):
    with pytest.raises(TypeError, match="abstract"):
        kind(0.1)


@pytest.mark.parametrize(
    ("value", "call"),
    [
        (mf.Staircase(1, every=1e3), "Staircase(rate=1.0, every=1000, factor=0.5)"),
        (mf.Clock(field="t"), "Clock(field='t')"),
        (mf.Trajectory({"x": [1, 2]}, start=1), "Trajectory(table={'x': [1, 2]}, start=1)"),
        (mf.Independent(x=scipy.stats.norm(3)), "Independent(x=scipy.stats.norm(3))"),
        (
            mf.Clock().delay_line("n", taps=2, name="x").derive(y=lambda x: x[1]),
            "Clock(field='n').delay_line('n', taps=2, name='x').derive(y=<lambda>)",
        ),
    ],
)
def test_a_value_prints_as_the_call_that_made_it(value, call):
    assert repr(value) == repr(copy.deepcopy(value)) == call


def test_schedules_compare_by_their_settings():
    assert {mf.PowerLaw(1), copy.deepcopy(mf.PowerLaw(np.float32(1)))} == {mf.PowerLaw(1.0)}
    assert mf.PowerLaw(1) != mf.PowerLaw(1, offset=2)
