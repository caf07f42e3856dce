"""The range of automatic bins, from a small run. Members are binned as they go, so it is first."""

import attrs
import numpy as np

from masterflow._problem import Extent, Law, Request

SCOUTS = 1024  # members
_ROWS = 64
_LEVELS = (0, 0.025, 0.975, 1)


def scouted(request: Request) -> Request:
    """What that run records: some early steps and some late ones."""
    if request.steps is not None:
        rows = np.geomspace(1, request.rows, _ROWS).round().astype(int) - 1
        request = attrs.evolve(request, steps=request.steps[np.unique(rows)])
    return attrs.evolve(request, covariance=False)


@np.errstate(all="ignore")
def with_extent(law: Law, request: Request) -> Law:
    """The range of its paths, widened, but not so far that a heavy tail takes all cells."""
    assert law.paths is not None
    is_finite = np.isfinite(law.paths)
    values = np.where(is_finite, law.paths, np.nan)
    is_known = np.asarray(is_finite.any(axis=1))
    quantiles = np.nanquantile(np.where(is_known[:, None], values, 0), _LEVELS, axis=1)
    least, low, high, most = np.where(is_known, quantiles, np.nan)
    margin = 0.15 * (most - least)
    reach = np.where(high > low, 0.75 * (high - low), np.inf)
    low = np.maximum(least - margin, low - reach)
    high = np.minimum(most + margin, high + reach)
    ends = np.full((2, request.quantities.size), np.nan)
    ends[:, request.kept] = np.fmin.reduce(low), np.fmax.reduce(high)
    return attrs.evolve(law, extent=Extent(*ends))
