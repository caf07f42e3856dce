"""The range of automatic bins. Members are binned as they go, so a small run finds it first."""

import attrs
import numpy as np

from masterflow._problem import Extent, Law, Request

# These values were found by trial.
SCOUTS = 1024  # the members of that run
_ROWS = 64  # the steps that it records
_MARGIN = 0.15  # on each side, as a share of the whole range of those members
_REACH = 0.75  # the most on each side, as a share of the range of their central 95%


def scouted(request: Request) -> Request:
    """What that run records: some early steps and some late ones."""
    if request.steps is not None:
        rows = np.geomspace(1, request.rows, _ROWS).round().astype(int) - 1
        request = attrs.evolve(request, steps=request.steps[np.unique(rows)])
    return attrs.evolve(request, covariance=False)


@np.errstate(all="ignore")
def with_extent(law: Law, request: Request) -> Law:
    """With the range of its paths, widened, but not so far that a heavy tail takes all cells."""
    assert law.paths is not None
    is_finite = np.isfinite(law.paths)
    values = np.where(is_finite, law.paths, np.nan)
    is_known = np.asarray(is_finite.any(axis=1))  # NumPy warns of quantiles of nothing
    quantiles = np.nanquantile(np.where(is_known[:, None], values, 0), [0, 0.025, 0.975, 1], axis=1)
    least, low, high, most = np.where(is_known, quantiles, np.nan)
    margin = _MARGIN * (most - least)
    reach = np.where(high > low, _REACH * (high - low), np.inf)
    ends = np.full((2, request.quantities.size), np.nan)
    ends[0, request.kept] = np.fmin.reduce(np.maximum(least - margin, low - reach))
    ends[1, request.kept] = np.fmax.reduce(np.minimum(most + margin, high + reach))
    return attrs.evolve(law, extent=Extent(*ends))
