"""What the spectral functions return."""

from typing import Any

import numpy as np
import xarray as xr

from masterflow._numerics.arrays import Floats
from masterflow._results.dataset import Entry
from masterflow._results.record import record
from masterflow._storing import storable
from masterflow.spectral._oja import Run


def report(kind: str, run: Run, variables: dict[str, Entry], coords: dict[str, Any]) -> xr.Dataset:
    """A Dataset that records how it was made."""
    schedule = run.schedule and repr(run.schedule)
    attributes = record(kind, run.diagnostics, steps=run.taken, schedule=schedule, seed=run.seed)
    result: xr.Dataset = storable(xr.Dataset(variables, coords, attributes))
    return result


def with_fixed_sign(vectors: Floats) -> Floats:
    """In each column, the first entry that is nearly the largest in size is made positive.

    The largest itself would not do: in a symmetric problem, noise decides between two.
    """
    size = np.nan_to_num(abs(vectors))
    first = (size >= 0.62 * size.max(axis=0)).argmax(axis=0)
    return np.asarray(vectors * np.sign(vectors[first, np.arange(vectors.shape[1])]))


def mode_variables(
    dim: str, values: Floats, vectors: Floats, residuals: Floats
) -> dict[str, Entry]:
    """The variables that every spectrum has. Guards are left out."""
    modes = vectors.shape[1]
    return {
        "eigenvalue": (("mode",), values[:modes], {"long_name": "eigenvalue"}),
        "eigenvector": ((dim, "mode"), with_fixed_sign(vectors), {"long_name": "eigenvector"}),
        "residual": (("mode",), residuals[:modes], {"long_name": "norm of W v - eigenvalue v"}),
    }
