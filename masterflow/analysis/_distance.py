"""Distances between binned laws."""

import numpy as np
import xarray as xr

from masterflow._errors import ModelError
from masterflow._results.joining import binned_names, require_same_bins

_FACTORS = {"total_variation": 0.5, "l1": 1.0}


def distance(
    result: xr.Dataset, *, reference: str | xr.Dataset, metric: str = "total_variation"
) -> xr.DataArray:
    """How far each binned law is from a reference: ``sum(abs(p - p_reference)) / 2``.

    The mass outside the bins counts as one more cell. Sampling noise adds to the distance from a
    simulation: about ``0.4 * sqrt(cells / samples)``.

    Parameters
    ----------
    result
        A result with bins.
    reference
        The label of a propagator in ``result``, or another result with the same bins.
    metric
        ``"total_variation"``, or ``"l1"``, which is twice that.

    Returns
    -------
    xarray.DataArray
        With every dimension of ``result`` but the binned ones.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
    >>> propagators = [mf.FluidLimit(), mf.PerturbativeOU()]
    >>> laws = mf.compare(model.stationary, propagators, bins={"w": [-9, 0, 9]})
    >>> mf.analysis.distance(laws, reference="PerturbativeOU").values.round(6)
    array([0.5, 0. ])
    """
    if metric not in _FACTORS:
        raise ModelError(f"metric must be one of {list(_FACTORS)}; got {metric!r}.")
    binned = binned_names(result)
    if isinstance(reference, xr.Dataset):
        binned_names(reference)
        require_same_bins(result, reference)
        other = reference
        have_steps = "step" in result.dims and "step" in other.dims
        if have_steps and not np.isin(result.step, other.step).any():
            raise ModelError(
                "The two results have no step in common. To compare different steps, select one in "
                "each with sel(step=...)."
            )
    else:
        labels = result.propagator.values.tolist() if "propagator" in result.dims else []
        if not isinstance(reference, str) or reference not in labels:
            raise ModelError(
                f"reference must be a result, or one of the labels that compare gave, {labels}; "
                f"got {reference!r}."
            )
        other = result.sel(propagator=reference, drop=True)
    cells = abs(result.probability - other.probability).sum(binned, skipna=False)
    total: xr.DataArray = _FACTORS[metric] * (cells + abs(result.outside - other.outside))
    notes = {key: x for key, x in result.attrs.items() if key == "runs"}
    notes["long_name"] = f"{metric.replace('_', ' ')} distance"
    return total.rename(metric).drop_attrs(deep=False).assign_attrs(notes)
