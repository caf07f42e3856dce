"""Distances between binned laws."""

import numpy as np
import pytest
import scipy
import xarray as xr

import masterflow as mf
from support import approximate, relaxation, simulation

ALL = [mf.FluidLimit(), simulation(), mf.PerturbativeOU()]


@approximate
def test_distance_between_two_gaussians_counts_the_outside():
    def law(mean):
        model = relaxation(mf.Independent(x=mf.Normal(mean=mean, std=2)), 0.5)  # variance 1
        return model.stationary(mf.PerturbativeOU(), bins={"w": [-np.inf, -1, 0.5]})

    exact = 2 * scipy.stats.norm.cdf(0.5) - 1
    assert mf.analysis.distance(law(0), reference=law(1)) == pytest.approx(exact)
    assert mf.analysis.distance(law(0), reference=law(1), metric="l1") == pytest.approx(2 * exact)


def test_distance_keeps_other_dimensions_and_explains_itself():
    run = mf.compare(relaxation().evolve, ALL, steps=4, bins={"w": 20})
    distance = mf.analysis.distance(run, reference="PerturbativeOU")
    assert isinstance(distance, xr.DataArray)
    assert distance.dims == ("propagator", "step")
    assert distance.sel(propagator="MonteCarlo").max() < 2 * 0.4 * np.sqrt(20 / 4000)
    for options in ({"reference": "Other"}, {"reference": "MonteCarlo", "metric": "l2"}):
        with pytest.raises(mf.ModelError, match="one of"):
            mf.analysis.distance(run, **options)
    with pytest.raises(mf.ModelError, match="no step in common"):
        mf.analysis.distance(run.sel(step=[1]), reference=run.sel(step=[2]))
    with pytest.raises(mf.ModelError, match="with bins"):
        mf.analysis.distance(run.drop_vars("probability"), reference="MonteCarlo")
