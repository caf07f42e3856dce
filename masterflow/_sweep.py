"""One function, at every point of a grid of parameters."""

import contextlib
import functools
import itertools
import json
import math
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

import numpy as np
import xarray as xr

from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.values import brief, invalid, keywords
from masterflow._results.arguments import as_mapping, listed
from masterflow._results.joining import join, labels_of, require_same_bins
from masterflow._results.record import RunEntry, logged
from masterflow._storing import storable
from masterflow._tasks import as_executor, in_turn, progress_bar

MAX_POINTS = 1_000_000  # each result is held as an xarray object of some kilobytes
_MOST_NAMED = 20  # failed points in the notes of an error, which then fill a screen
Grid = dict[str, list[Any]]


def sweep(
    function: Callable[..., xr.Dataset | xr.DataArray | float],
    parameters: Mapping[str, Iterable[object]],
    /,
    *,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> xr.Dataset | xr.DataArray:
    """Call a function at each point of the outer product of some parameters.

    Gains and other numbers are inputs of the compiled kernel, so a sweep over them compiles once.

    Parameters
    ----------
    function
        Takes the parameters by name, and returns a Dataset, a DataArray or a number.
    parameters
        ``{name: values}``. Values that are not numbers or strings are labelled by how they print.
        There may be up to a million points.
    executor
        Runs the points: a `concurrent.futures.Executor`, such as Dask's ``client.get_executor()``.
        Lambdas reach its workers, and their warnings come back.
    progress
        Whether to show a progress bar. By default it appears after two seconds.

    Returns
    -------
    xarray.Dataset or xarray.DataArray
        The results, with one more dimension for each parameter. Shorter ones are padded with NaN;
        truth values with False, and text with empty text.

    Raises
    ------
    Exception
        That of the first point that failed, once all have run. Its notes name the failed points,
        and its attribute ``finished`` holds the results, with blanks for those. After Ctrl-C too.
        Its attribute ``returned`` lists (point, result), even if the results cannot be joined.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> def spread(rate):
    ...     model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(rate), initial=0)
    ...     return model.stationary(mf.PerturbativeOU())
    >>> mf.sweep(spread, {"rate": [0.02, 0.04]}).w_variance.values.round(9)
    array([0.01, 0.02])
    """
    grid = _as_grid(parameters)
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    calls = in_turn(
        as_executor(executor, "executor"),
        functools.partial(logged, function),
        points,
        lambda point: f" This was in the sweep, at {keywords(point)}.",
    )
    returned = []
    results: dict[int, Any] = {}  # by the position of the point, as are the failures
    failures = {}
    try:
        with closing(calls), progress_bar("sweep", "points", progress, len(points)) as bar:
            for k, call in calls:
                try:
                    value, runs = call()
                except Exception as error:
                    failures[k] = error
                    traceback.clear_frames(error.__traceback__)  # they may hold large arrays
                else:
                    returned.append((points[k], value))
                    result = _as_result(value, runs, points[k])
                    require_same_bins(next(iter(results.values()), result), result)
                    results[k] = result
                bar.update()
        if failures:
            raise failures[min(failures)]
        return _joined(results, grid)
    except BaseException as error:  # Ctrl-C too
        for k in sorted(failures)[:_MOST_NAMED]:
            error.add_note(
                f"The sweep failed at {keywords(points[k])}: {type(failures[k]).__name__}: "
                f"{failures[k]}"
            )
        error.add_note(f"{len(returned)} of {len(points)} points finished.")
        _attach(error, returned, results, grid)
        raise


def _attach(error: Any, returned: list[Any], results: dict[int, Any], grid: Grid) -> None:
    """Let an error carry the work that was done."""
    error.returned = returned
    error.finished = None
    error.add_note("This error's attribute `returned` lists them with their results.")
    with contextlib.suppress(Exception):  # the join itself may be what failed
        error.finished = _joined(results, grid)
        error.add_note("Its attribute `finished` holds them joined, with NaN for the others.")


def _as_grid(parameters: Any) -> Grid:
    given = as_mapping(parameters, "parameters", "{'rate': [0.1, 0.2]}")
    grid = {name: listed(values, MAX_POINTS + 1) for name, values in given.items()}
    if not grid or not all(grid.values()):
        raise invalid(
            "parameters", "list one or more values for each name, as in {'rate': [0.1, 0.2]}", given
        )
    if math.prod(map(len, grid.values())) > MAX_POINTS:
        raise UnsupportedError(
            f"The parameters {list(grid)} have more than {MAX_POINTS:,} combinations, which is the "
            "limit for a sweep.",
            "Use a coarser grid, or sweep a piece of it at a time.",
        )
    return grid


def _as_result(value: Any, runs: list[RunEntry], point: dict[str, Any]) -> Any:
    """What the function returned at a point, with a record of the runs that it made."""
    if isinstance(value, int | float | complex | np.number | np.bool_ | np.ndarray):
        value = xr.DataArray(value)
    if not isinstance(value, xr.Dataset | xr.DataArray):
        raise ModelError(
            f"The function must return a Dataset, a DataArray or a number; got {brief(value)} at "
            f"{keywords(point)}."
        )
    for name in point:
        if name in value.dims or name in getattr(value, "data_vars", ()):
            raise ModelError(f"The parameter {name!r} has a name that the result uses; rename it.")
    if runs and "runs" not in value.attrs:
        return value.assign_attrs(runs=json.dumps(runs))
    return value


def _joined(results: dict[int, Any], grid: Grid) -> xr.Dataset | xr.DataArray:
    """Join along the last parameter, then along the one before it, and so on."""
    for name, values in reversed(grid.items()):
        rows: dict[int, Any] = {}
        for k in sorted(results):
            row, position = divmod(k, len(values))
            rows.setdefault(row, {})[position] = results[k]
        labels = labels_of(values)
        results = {row: join(own, name, labels) for row, own in rows.items()}
    joined: xr.Dataset | xr.DataArray = storable(results[0])
    return joined
