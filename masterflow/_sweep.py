"""One function, at every point of a grid of parameters."""

import contextlib
import functools
import itertools
import json
import math
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

import numpy as np
import xarray as xr

from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.dtypes import widened
from masterflow._model.values import brief, keywords
from masterflow._numerics.blas import one_blas_thread
from masterflow._results.arguments import as_mapping
from masterflow._results.joining import blank_like, join, require_same_bins
from masterflow._results.record import logged
from masterflow._storing import storable
from masterflow._tasks import as_executor, as_finished, is_in_task, outcome, progress_bar

MAX_POINTS = 1_000_000  # each result is held as an xarray object of some kilobytes
_MOST_NAMED = 20  # failed points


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
    given = as_mapping(parameters, "parameters", "{'rate': [0.1, 0.2]}")
    grid = {
        name: _listed(x) for name, x in given.items() if np.iterable(x) and not isinstance(x, str)
    }
    if not grid or len(grid) < len(given) or not all(grid.values()):
        raise ModelError(
            f"parameters must list one or more values for each name, as in {{'rate': [0.1, 0.2]}}; "
            f"got {brief(given)}."
        )
    if math.prod(map(len, grid.values())) > MAX_POINTS:
        raise UnsupportedError(
            f"The parameters {list(grid)} have more than {MAX_POINTS:,} combinations, which is the "
            "limit for a sweep.",
            "Use a coarser grid, or sweep a piece of it at a time.",
        )
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    results: dict[int, Any] = {}
    failures: dict[int, Exception] = {}
    returns: list[tuple[dict[str, Any], Any]] = []
    calls = _calls(function, points, as_executor(executor, "executor"))
    try:
        with closing(calls), progress_bar("sweep", "points", progress, len(points)) as bar:
            for k, call in calls:
                try:
                    returned, runs = call()
                except Exception as error:
                    failures[k] = error
                    traceback.clear_frames(error.__traceback__)  # they may hold large arrays
                else:
                    returns.append((points[k], returned))
                    result = _checked(returned, points[k], next(iter(results.values()), None))
                    is_bare = runs and "runs" not in result.attrs
                    results[k] = result.assign_attrs(runs=json.dumps(runs)) if is_bare else result
                bar.update()
        if failures:
            raise failures[min(failures)]
        return _joined(results, grid)
    except BaseException as error:  # Ctrl-C too
        for k in sorted(failures)[:_MOST_NAMED]:
            cause = f"{type(failures[k]).__name__}: {failures[k]}"
            is_raised = failures[k] is error
            error.add_note(_place(points[k]) if is_raised else f"At {keywords(points[k])}: {cause}")
        vars(error).update(finished=None, returned=returns)
        with contextlib.suppress(Exception):  # the join itself may be what failed
            vars(error)["finished"] = _joined(results, grid)
        if len(returns) > len(results) * (vars(error)["finished"] is not None):
            error.add_note("This error's attribute `returned` lists each point with its result.")
        if vars(error)["finished"] is not None:
            error.add_note(
                f"{len(results)} of {len(points)} points finished. They are in this error's "
                "attribute `finished`, with NaN for the others."
            )
        raise


def _listed(values: Any) -> list[Any]:
    """No more than it takes to see that there are too many."""
    plain = np.asarray(values) if isinstance(values, xr.DataArray) else values
    return list(itertools.islice(plain, MAX_POINTS + 1))


def _place(point: Mapping[str, Any]) -> str:
    return f"This was in the sweep, at {keywords(point)}."


def _calls(
    function: Callable[..., Any], points: list[dict[str, Any]], executor: Executor | None
) -> Generator[tuple[int, Callable[[], Any]], None, None]:
    """For each point, as its turn comes, its position and a call that gives result and runs."""
    if executor is None or is_in_task():  # a task must not wait for its own pool
        yield from enumerate(functools.partial(logged, function, point) for point in points)
        return
    tasks = as_finished(executor, functools.partial(logged, function), points)
    with one_blas_thread(), closing(tasks):  # or the first thread to finish would lift the limit
        for k, future in tasks:
            yield k, functools.partial(outcome, future, _place(points[k]))


def _joined(results: Mapping[int, Any], grid: Mapping[str, list[Any]]) -> xr.Dataset | xr.DataArray:
    count = math.prod(map(len, grid.values()))
    is_partial = len(results) < count
    blank = blank_like(results[min(results)]) if is_partial else None
    parts: list[xr.Dataset | xr.DataArray] = [results.get(k, blank) for k in range(count)]
    for name, values in reversed(list(grid.items())):
        labels, size = _labels(values), len(values)
        parts = [join(parts[k : k + size], name, labels) for k in range(0, len(parts), size)]
    joined: Any = parts[0].assign_attrs(results[min(results)].attrs | parts[0].attrs)
    stored: xr.Dataset | xr.DataArray = storable(joined)
    return stored


def _labels(values: list[Any]) -> list[Any]:
    """Numbers and strings as they are. Different values that print alike get their positions."""
    if all(isinstance(x, str) for x in values):
        return values
    is_numeric = all(isinstance(x, int | float | np.number) for x in values)
    if (
        is_numeric
        and np.array(values).dtype != object
        and len(set(np.array(values).tolist())) == len(set(values))
    ):
        return [widened(x) for x in values]
    texts = [x if isinstance(x, str) else brief(x) for x in values]
    while len(set(texts)) < len(texts):
        texts = [f"{x} #{k}" if texts.count(x) > 1 else x for k, x in enumerate(texts)]
    return texts


def _checked(returned: Any, point: Mapping[str, Any], other: Any) -> Any:
    try:
        result = _as_result(returned, point)
        require_same_bins(result if other is None else other, result)
    except ModelError as error:
        error.add_note(_place(point))
        raise
    return result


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
