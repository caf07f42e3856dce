"""One function, at every point of a grid of parameters."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from masterflow._errors import ModelError
from masterflow._model.values import brief, keywords
from masterflow._results.joining import join, require_same_bins
from masterflow._results.questions import as_mapping


def sweep(function: Callable[..., Any], parameters: Mapping[str, Iterable[Any]], /) -> Any:
    """Call a function at each point of the outer product of some parameters.

    Gains and other numbers are inputs of the compiled kernel, so a sweep over them compiles once.

    Parameters
    ----------
    function
        Takes the parameters by name, and returns a Dataset, a DataArray or a number.
    parameters
        ``{name: values}``. Values that are not numbers or strings are labelled by how they print.

    Returns
    -------
    xarray.Dataset or xarray.DataArray
        The results, with one more dimension for each parameter.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> def spread(rate):
    ...     model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(rate), initial=0)
    ...     return model.stationary(mf.PerturbativeOU())
    >>> mf.sweep(spread, {"rate": [0.1, 0.2]}).w_variance.values.round(9)
    array([0.05, 0.1 ])
    """
    given = as_mapping(parameters, "parameters", "{'rate': [0.1, 0.2]}")
    grid = {
        name: list(np.asarray(x) if isinstance(x, xr.DataArray) else x)
        for name, x in given.items()
        if np.iterable(x) and not isinstance(x, str)
    }
    if not grid or len(grid) < len(given) or not all(grid.values()):
        raise ModelError(
            f"parameters must list one or more values for each name, as in {{'rate': [0.1, 0.2]}}; "
            f"got {brief(given)}."
        )
    results: list[Any] = []
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        try:
            results.append(_as_result(function(**point), grid))
            require_same_bins(results[0], results[-1])
        except Exception as error:
            error.add_note(f"This was in the sweep, at {keywords(point)}.")
            raise
    for name, values in reversed(list(grid.items())):
        labels, count = _labels(values), len(values)
        results = [
            join(results[k : k + count], name, labels) for k in range(0, len(results), count)
        ]
    return results[0]


def _labels(values: list[Any]) -> list[Any]:
    if all(isinstance(x, str) for x in values) or all(
        isinstance(x, int | float | np.number) for x in values
    ):
        return values
    return [x if isinstance(x, str) else brief(x) for x in values]


def _as_result(returned: Any, names: Iterable[str]) -> Any:
    if isinstance(returned, int | float | np.number | np.bool_ | np.ndarray):
        returned = xr.DataArray(returned)
    if not isinstance(returned, xr.Dataset | xr.DataArray):
        raise ModelError(
            f"The function must return a Dataset, a DataArray or a number; got {brief(returned)}."
        )
    for name in names:
        if name in returned.dims or name in getattr(returned, "data_vars", ()):
            raise ModelError(f"The parameter {name!r} has a name that the result uses; rename it.")
    return returned
