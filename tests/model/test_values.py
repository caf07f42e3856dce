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


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("build", [elaborate, heavy_ball, baird])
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
