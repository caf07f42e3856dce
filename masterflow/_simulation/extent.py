"""The range of automatic bins. Members are binned as they go, so a small run finds it first."""

import attrs
import numpy as np

from masterflow._numerics.quantiles import BULK_LEVELS, bulk
from masterflow._problem import Extent, Law, Problem, Request
from masterflow._sources import Gaussian

# These values were found by trial.
SCOUTS = 1024  # the members of that run
_ROWS = 64  # the steps that it records
_MARGIN = 0.8  # beyond the last of those members, as a share of the width of their last 2.5%
_SOFT = 0.08  # that width over the central 95%'s. A Gaussian has 0.3, and a law that ends has less.


def scouted(request: Request) -> Request:
    """What that run records: some early steps and some late ones."""
    if request.steps is not None:
        rows = np.geomspace(1, request.rows, _ROWS).round().astype(int) - 1
        request = attrs.evolve(request, steps=request.steps[np.unique(rows)])
    return attrs.evolve(request, covariance=False, quantiles=(), lags=None)


@np.errstate(all="ignore")
def with_extent(law: Law, problem: Problem, request: Request) -> Law:
    """With the bulk of its paths. A lower tail is continued only if Gaussian noise may reach on."""
    assert law.paths is not None
    is_finite = np.isfinite(law.paths)
    values = np.where(is_finite, law.paths, np.nan)
    is_known = np.asarray(is_finite.any(axis=1))  # NumPy warns of quantiles of nothing
    known = np.where(is_known[:, None], values, 0)
    quantiles = np.nanquantile(known, BULK_LEVELS, axis=1, method="inverted_cdf")
    quantiles = np.where(is_known, quantiles, np.nan)
    least, _, low, _, _, high, _, most = quantiles
    graphs = problem.increment_graph, problem.start_graph
    is_open = any(isinstance(x, Gaussian) for graph in graphs for x in graph.needed.values())
    is_soft = is_open & (request.kept < problem.size) & (low - least > _SOFT * (high - low))
    floor = np.where(least < 0, -np.inf, 0.0)
    quantiles[0] = np.where(is_soft, np.maximum(least - _MARGIN * (low - least), floor), least)
    quantiles[-1] = most + _MARGIN * (most - high)
    ends = np.full((2, request.quantities.size), np.nan)
    ends[:, request.kept] = bulk(quantiles.swapaxes(0, 1))
    return attrs.evolve(law, extent=Extent(*ends))
