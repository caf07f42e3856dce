"""Results that `to_netcdf` saves as they are. What netCDF has no type for is saved as text."""

from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

Result = TypeVar("Result", xr.Dataset, xr.DataArray)


def _attribute(value: Any) -> Any:
    """Text, a number, or a flat list of either: netCDF has nothing else."""
    if isinstance(value, str):
        return value
    is_flat = not isinstance(value, list | tuple) or all(map(np.isscalar, value))
    array = np.asarray(value if is_flat else None)
    return array.tolist() if array.dtype.kind in "iufU" and array.ndim <= 1 else repr(value)


def storable(result: Result) -> Result:
    """Labels such as tuples and intervals stay as they are in memory, so they still select."""
    stacked = [dim for dim in result.dims if isinstance(result.indexes.get(dim), pd.MultiIndex)]
    result = result.reset_index(stacked) if stacked else result.copy(deep=False)
    for name, x in list(result.coords.items()):
        if not isinstance(x.dtype, np.dtype):  # one of pandas' own
            result.coords[name] = x.dims, x.to_index().astype(object), x.attrs
    arrays: Any = (
        result.data_vars.variables if isinstance(result, xr.Dataset) else {0: result.variable}
    )
    variables: list[Any] = [*arrays.values(), *result.coords.variables.values()]
    holder: Any
    for holder in (result, *variables):
        holder.attrs = {name: _attribute(x) for name, x in holder.attrs.items()}
    for variable in variables:
        if variable.dtype == object and not all(type(x) is str for x in variable.values.flat):
            variable.encoding["dtype"] = np.dtypes.StringDType()
    return result
