"""Join results along a new dimension."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from masterflow._errors import ModelError, within_memory
from masterflow._results.record import runs_of


def edges_of(result: Any) -> dict[str, list[float]]:
    """The edges of a result's bins, by name."""
    binned = [name for name in result.dims if f"{name}_lower" in result.coords]
    return {x: [*result[f"{x}_lower"].values, result[f"{x}_upper"].values[-1]] for x in binned}


def binned_names(result: Any) -> list[str]:
    """The names along which a result is binned."""
    if not isinstance(result, xr.Dataset) or "probability" not in result:
        raise ModelError(
            "This needs a whole result with bins, as from model.stationary(..., bins={'w': 80}); "
            f"got a {type(result).__name__} without the variable `probability`."
        )
    return [str(dim) for dim in result.probability.dims if f"{dim}_lower" in result.coords]


def require_same_bins(first: Any, other: Any) -> None:
    """Raise unless two results have the same cells."""
    if edges_of(first) != edges_of(other):
        raise ModelError(
            "The results have different bins, so they cannot share a dimension. Give the edges, as "
            "in bins={'w': np.linspace(-1, 1, 81)}, instead of a count."
        )


def _blank(variable: Any) -> Any:
    """What stands for a missing entry. NaN would count as true, and is no text."""
    if variable.dtype == bool:
        return False
    is_text = variable.dtype.kind in "UO" and all(isinstance(x, str) for x in variable.values.flat)
    return "" if is_text else xr.core.dtypes.NA


def blanks_of(*results: xr.Dataset) -> dict[Any, Any]:
    """The `fill_value` for xarray: by name, where a variable is of one kind in all results."""
    blanks = defaultdict(set)
    for result in results:
        for name, x in result.variables.items():
            blanks[name].add(_blank(x))
    return {name: own.pop() for name, own in blanks.items() if len(own) == 1}


def blank_like(result: Any) -> Any:
    """With its labels, and every figure missing."""
    if isinstance(result, xr.Dataset):
        return result.map(blank_like, keep_attrs=True).drop_attrs(deep=False)
    return result.where(False, _blank(result)).drop_attrs(deep=False)


def _in_numpy(result: xr.Dataset) -> xr.Dataset:
    """Pandas' own types, such as categories, can be neither padded nor saved."""
    own = {name: x for name, x in result.data_vars.items() if not isinstance(x.dtype, np.dtype)}
    return result.assign({name: (x.dims, np.asarray(x.data), x.attrs) for name, x in own.items()})


def _filled(result: Any, widths: dict[Any, tuple[int, int]]) -> Any:
    """Padded with blanks."""
    if not widths:
        return result
    variables = {}
    for name, x in result.variables.items():
        own = {dim: widths[dim] for dim in x.dims if dim in widths}
        variables[name] = x.pad(own, constant_values=_blank(x), keep_attrs=True) if own else x
    coords = {name: variables.pop(name) for name in result.coords}
    return xr.Dataset(variables, coords, result.attrs)


def _padded(results: list[Any]) -> list[Any]:
    """With one length along each dimension that has no labels to align by."""
    sizes = pd.DataFrame(
        [{k: n for k, n in x.sizes.items() if k not in x.indexes} for x in results]
    )
    lacking = (sizes.max() - sizes).to_dict("records") or [{}] * len(results)
    widths = ({dim: (0, int(n)) for dim, n in own.items() if n > 0} for own in lacking)
    return [*map(_filled, results, widths)]


@within_memory
def join(results: Sequence[Any], dim: str, labels: Any) -> Any:
    """Concatenate Datasets or DataArrays. What only some of them hold is blank for the others.

    Each run keeps its labels under ``at``.
    """
    if isinstance(first := results[0], xr.DataArray):
        whole = join([x.to_dataset(name="_").assign_attrs(x.attrs) for x in results], dim, labels)
        array = whole["_"].drop_attrs(deep=False).assign_attrs(whole.attrs)
        return array.rename(first.name)
    results = _padded([_in_numpy(result.drop_vars(dim, errors="ignore")) for result in results])
    options: Any = {"coords": "different", "compat": "equals", "join": "outer", "data_vars": "all"}
    joined = xr.concat(results, dim, fill_value=blanks_of(*results), **options)
    joined = joined.assign_coords({dim: labels})
    runs = [
        run | {"at": {dim: np.asarray(label).item()} | run.get("at", {})}
        for label, result in zip(labels, results, strict=True)
        for run in runs_of(result)
    ]
    if runs:
        joined.attrs.pop("method", None)  # it is that of a single run
    return joined.assign_attrs(runs=json.dumps(runs)) if runs else joined
