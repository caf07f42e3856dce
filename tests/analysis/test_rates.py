import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from masterflow.analysis import convergence_rate

STEP = xr.DataArray(np.arange(1001.0), coords={"step": np.arange(1001)})
RATES = xr.DataArray([0.5, 2], coords={"rate": ["slow", "fast"]})


def test_fits_keep_the_other_dimensions():
    fit = convergence_rate(-3 * (STEP + (STEP == 0)) ** -RATES)
    np.testing.assert_allclose(
        [fit.decay, fit.prefactor, fit.r_squared], [[0.5, 2], [-3, -3], [1, 1]]
    )
    assert fit.local_decay.sel(rate="fast", step=50) == pytest.approx(2)
    assert fit.window_start[0] == pytest.approx(100)
    curve = np.exp(-RATES * STEP).assign_coords(ode_time=STEP / 10)  # the fast one underflows
    np.testing.assert_allclose(
        convergence_rate(curve, law="exponential", dim="ode_time").decay, [5, 20]
    )


def test_doubtful_fits():
    with pytest.warns(mf.AccuracyWarning, match="not settled"):
        convergence_rate(1 / (STEP + 1) + 1e-3)
    with pytest.warns(mf.AccuracyWarning, match="change sign"):
        assert np.isnan(convergence_rate(np.sin(STEP)).decay)
    for options in ({"law": "linear"}, {"dim": "time"}, {"window": (2000, 3000)}):
        with pytest.raises(mf.ModelError):
            convergence_rate(STEP, **options)
