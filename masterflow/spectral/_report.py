"""What the spectral functions return."""

from typing import Any

import numpy as np
import xarray as xr

from masterflow._numerics.arrays import Floats
from masterflow._results.dataset import entry
from masterflow._results.record import record
from masterflow._storing import storable
from masterflow.spectral._oja import Run

# A share of the largest entry. Any number well below 1 would do.
_NEARLY_LARGEST = 0.62


def recorded(result: xr.Dataset, kind: str, run: Run) -> xr.Dataset:
    """A result with the record of how it was made."""
    schedule = run.schedule and repr(run.schedule)
    notes = record(kind, run.diagnostics, steps=run.steps_taken, schedule=schedule, seed=run.seed)
    return storable(result.assign_attrs(notes))


def with_fixed_sign(vectors: Floats) -> Floats:
    """In each column, the first entry that is nearly the largest in size is made positive.

    The largest itself would not do: in a symmetric problem, noise decides between two.
    """
    size = np.nan_to_num(abs(vectors))
    first = (size >= _NEARLY_LARGEST * size.max(axis=0)).argmax(axis=0)
    return np.asarray(vectors * np.sign(vectors[first].diagonal()))


def spectrum(
    values: Floats, vectors: Floats, residuals: Floats, dim: str, labels: Any
) -> xr.Dataset:
    """The variables that every spectrum has. The entries of a vector lie along ``dim``."""
    variables = {
        "eigenvalue": entry(["mode"], values, "eigenvalue"),
        "eigenvector": entry([dim, "mode"], with_fixed_sign(vectors), "eigenvector"),
        "residual": entry(["mode"], residuals, "norm of W v - eigenvalue v"),
    }
    return xr.Dataset(variables, {dim: labels, "mode": np.arange(len(values))})
