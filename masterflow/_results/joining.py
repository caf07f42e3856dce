"""Join results along a new dimension."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from masterflow._errors import ModelError, within_memory
from masterflow._expression.dtypes import widened
from masterflow._model.values import brief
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


def _blank(variable: xr.Variable) -> Any:
    """What stands for a missing entry, where NaN will not do: it counts as true, and is no text."""
    if variable.dtype == bool:
        return False
    is_text = variable.dtype.kind in "UO" and all(isinstance(x, str) for x in variable.values.flat)
    return "" if is_text else xr.core.dtypes.NA


def _blanks(results: Iterable[xr.Dataset]) -> dict[Any, Any]:
    """The ``fill_value`` of xarray, for the variables that are of one kind in all results."""
    blanks = defaultdict(set)
    for result in results:
        for name, x in result.variables.items():
            blanks[name].add(_blank(x))
    return {name: own.pop() for name, own in blanks.items() if len(own) == 1}


@within_memory
def join(results: Mapping[int, Any], dim: str, labels: list[Any]) -> Any:
    """Datasets or DataArrays along ``dim``. They are given by the positions of their labels.

    Whatever is missing is blank: a whole result, a variable, or the end of a short dimension.
    Each run keeps its label under ``at``.
    """
    first = results[min(results)]
    if isinstance(first, xr.DataArray):
        datasets = {k: x.to_dataset(name="_", promote_attrs=True) for k, x in results.items()}
        whole = join(datasets, dim, labels)
        return whole["_"].assign_attrs(whole.attrs).rename(first.name)
    # pandas' own types, such as categories, can be neither padded nor saved.
    parts = [x.drop_vars(dim, errors="ignore").as_numpy() for x in results.values()]
    # xarray pads by labels only, so a ragged dimension that has none is numbered for the while.
    ragged = {d for x in parts for d, size in x.sizes.items() if size != first.sizes.get(d)}
    ragged -= {name for x in parts for name in x.coords}
    if ragged:
        parts = [x.assign_coords({d: range(x.sizes[d]) for d in ragged & {*x.dims}}) for x in parts]
    blanks = _blanks(parts)
    joined = xr.concat(
        parts,
        dim,
        data_vars="all",
        coords="different",
        compat="equals",
        join="outer",
        fill_value=blanks,
    )
    joined = joined.drop_vars(ragged).assign_coords({dim: list(results)})
    joined = joined.reindex({dim: range(len(labels))}, fill_value=blanks, copy=False)
    runs = [
        run | {"at": {dim: np.asarray(labels[k]).item()} | run.get("at", {})}
        for k, result in results.items()
        for run in runs_of(result)
    ]
    if runs:
        joined.attrs.pop("method", None)  # it is that of a single run
        joined.attrs["runs"] = json.dumps(runs)
    return joined.assign_coords({dim: labels})


def labels_of(values: list[Any]) -> list[Any]:
    """Numbers and strings as they are. Different values that print alike get their positions."""
    if all(isinstance(x, str) for x in values):
        return values
    if all(isinstance(x, int | float | np.number) for x in values):
        array = np.array(values)
        if array.dtype != object and len(set(array.tolist())) == len(set(values)):
            return list(map(widened, values))
    texts = [x if isinstance(x, str) else brief(x) for x in values]
    while len(set(texts)) < len(texts):
        texts = [f"{x} #{k}" if texts.count(x) > 1 else x for k, x in enumerate(texts)]
    return texts
