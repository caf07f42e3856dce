"""Join results along a new dimension."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from masterflow._errors import ModelError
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


def join(results: Sequence[Any], dim: str, labels: Any) -> Any:
    """Concatenate Datasets or DataArrays. What only some of them hold is NaN for the others.

    Each run keeps its labels under ``at``.
    """
    varying = {"data_vars": "all"} if isinstance(results[0], xr.Dataset) else {}
    results = [result.drop_vars(dim, errors="ignore") for result in results]
    options: Any = {"coords": "different", "compat": "equals", "join": "outer", **varying}
    joined = xr.concat(results, dim, **options).assign_coords({dim: labels})
    runs = [
        run | {"at": {dim: np.asarray(label).item()} | run.get("at", {})}
        for label, result in zip(labels, results, strict=True)
        for run in runs_of(result)
    ]
    return joined.assign_attrs(runs=json.dumps(runs)) if runs else joined
