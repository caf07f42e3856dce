"""The caveats that came with a result."""

import pandas as pd
import xarray as xr

from masterflow._errors import ModelError
from masterflow._model.values import brief
from masterflow._results.record import runs_of


def diagnostics(result: xr.Dataset | xr.DataArray) -> pd.DataFrame:
    """Every caveat of the runs behind a result, also after it was saved and loaded.

    Parameters
    ----------
    result
        From a verb, `compare`, `sweep`, or an analysis or spectral tool. A selection from it still
        lists all its runs.

    Returns
    -------
    pandas.DataFrame
        One row each, with the columns ``propagator`` (its label, or the tool), ``code``,
        ``message``, and one for each parameter of a sweep.

    Examples
    --------
    >>> import warnings
    >>> model = mf.Ensemble(mf.rule(lambda w: w**2), mf.Independent(), mf.Constant(1), initial=1)
    >>> with warnings.catch_warnings(action="ignore"):
    ...     run = model.evolve(mf.MonteCarlo(), steps=20)
    >>> mf.analysis.diagnostics(run).code.tolist()
    ['diverged']
    """
    if not isinstance(result, xr.Dataset | xr.DataArray) or "runs" not in result.attrs:
        raise ModelError(
            "result must have the attribute `runs`, which a single variable lacks and arithmetic "
            f"may drop. Pass the whole result; got {brief(result)}."
        )
    columns = dict.fromkeys(["propagator", "code", "message"])
    rows = []
    for run in runs_of(result):
        labels = run.get("at", {}).items()
        at = {f"{name}_" if name in ("code", "message") else name: x for name, x in labels}
        columns |= at
        for found in run.get("diagnostics", ()):
            rows.append({"propagator": run["propagator"], **at, **found})
    return pd.DataFrame(rows, columns=list(columns))
