"""One question, put to several propagators."""

import functools
import json

import numpy as np
import pytest

import masterflow as mf
from support import (
    coloured_noise,
    relaxation,
    simulation,
)

ALL = [mf.FluidLimit(), simulation(), mf.PerturbativeOU()]


@pytest.mark.parametrize(
    "wrap", [lambda verb: verb, pytest.param(functools.partial, marks=pytest.mark.slow)]
)
def test_compare_shares_bins_that_suit_all(wrap):
    laws = mf.compare(wrap(relaxation().stationary), ALL, bins={"w": 30})
    assert laws.propagator.values.tolist() == ["FluidLimit", "MonteCarlo", "PerturbativeOU"]
    assert laws.density.shape == (3, 30)
    assert laws.outside.max() < 1e-4
    assert laws.w_upper.max() < 6 / np.sqrt(19)
    assert laws.w_mean_stderr.notnull().values.tolist() == [False, True, False]
    assert [run["propagator"] for run in json.loads(laws.runs)] == laws.propagator.values.tolist()


def test_compare_labels():
    def labels(propagators):
        return mf.compare(relaxation().evolve, propagators, steps=1).propagator.values.tolist()

    assert labels([simulation(5), simulation(7)]) == [
        "MonteCarlo(members=5)",
        "MonteCarlo(members=7)",
    ]
    assert len(set(labels([mf.FluidLimit()] * 2))) == 2
    assert labels({"z": mf.FluidLimit(), "a": simulation()}) == ["z", "a"]


def test_compare_skips_on_request():
    with pytest.raises(mf.UnsupportedError, match="fast part"):
        mf.compare(coloured_noise().stationary, ALL)
    laws = mf.compare(coloured_noise().stationary, ALL, unsupported="skip", bins={"w": 9})
    assert (
        laws.supported.values.tolist()
        == laws.w_mean.notnull().values.tolist()
        == [False, True, True]
    )
    assert np.isnan(mf.analysis.distance(laws, reference="MonteCarlo")[0])
    assert len(mf.plot.densities(laws).lines) == 2
    with pytest.raises(mf.UnsupportedError, match="None of these"):
        mf.compare(coloured_noise().stationary, ALL[:1], unsupported="skip")
