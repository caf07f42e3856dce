"""Results that `to_netcdf` saves as they are. What netCDF has no type for is saved as text."""

from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

Result = TypeVar("Result", xr.Dataset, xr.DataArray)


def _attribute(value: Any) -> Any:
    if isinstance(value, str):
        return value
    is_flat = not isinstance(value, list | tuple) or all(map(np.isscalar, value))
    array = np.asarray(value if is_flat else None)
    if array.dtype.kind not in "iufU" or array.ndim > 1:
        return repr(value)
    return array.tolist()


def _prepare(variable: xr.Variable) -> None:
    variable.attrs = {name: _attribute(x) for name, x in variable.attrs.items()}
    if variable.dtype == object and not all(type(x) is str for x in variable.values.flat):
        variable.encoding["dtype"] = np.dtypes.StringDType()


def storable(result: Result) -> Result:
    """Labels such as tuples and intervals stay as they are in memory, so they still select."""
    stacked = [dim for dim in result.dims if isinstance(result.indexes.get(dim), pd.MultiIndex)]
    result = result.reset_index(stacked) if stacked else result.copy(deep=False)
    for name, x in list(result.coords.items()):
        if not isinstance(x.dtype, np.dtype):  # one of pandas' own
            result = result.assign_coords({name: (x.dims, x.to_index().astype(object), x.attrs)})
    result.attrs = {name: _attribute(x) for name, x in result.attrs.items()}
    own = result.variables if isinstance(result, xr.Dataset) else result.coords.variables
    for variable in own.values():
        _prepare(variable)
    if isinstance(result, xr.DataArray):
        _prepare(result.variable)
    return result
