"""Count the transitions in recorded trajectories."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from masterflow._errors import ModelError
from masterflow._model.labels import dimensions_of, oriented
from masterflow._model.values import brief, invalid
from masterflow.spectral._oja import Run

FEW_VISITS = 50  # with fewer, a state's transitions are hardly known; a rule of thumb
_TIME_NAMES = ("step", "time", "t", "frame")
_TRAJECTORY_NAMES = ("member", "trajectory", "chain", "run")
_SEQUENCES = (list, range, np.ndarray, pd.Series, pd.Categorical, xr.DataArray)


def count_transitions(given: Any, run: Run) -> tuple[Any, Any]:
    """How often each transition was seen, as a CSR matrix; and the states that occur.

    No transition is counted from one trajectory to the next.
    """
    paths = [x for path in _trajectories(given, run) for x in _between_gaps(path)] or [[]]
    lengths = np.array([len(path) for path in paths])
    if lengths.min() < 2 or lengths.sum() < 3:
        raise ModelError(
            f"Trajectory {lengths.argmin()} has length {lengths.min()}: too short to learn from. "
            "Give many steps in each. The rows of a 2-D array are read as trajectories."
        )
    try:
        codes, states = pd.factorize(pd.concat(map(pd.Series, paths), ignore_index=True))
    except (TypeError, ValueError) as error:
        raise ModelError(f"States must be hashable, such as numbers or tuples: {error}.") from error
    ends = np.cumsum(lengths)
    if codes.min() < 0:
        k = np.searchsorted(ends, codes.argmin(), side="right")
        raise ModelError(
            f"Trajectory {k} has a missing state at position {codes.argmin() - lengths[:k].sum()}. "
            "Split it there into two trajectories."
        )
    states = pd.Index(list(states), tupleize_cols=False)
    with contextlib.suppress(TypeError):  # states of mixed kinds stay in order of appearance
        states, order = states.sort_values(return_indexer=True)
        codes = np.argsort(order)[codes]
    start = np.delete(np.arange(len(codes)), ends - 1)
    ones = np.ones(len(start)), (codes[start], codes[start + 1])
    return scipy.sparse.csr_array(ones, shape=(len(states), len(states))), states


def _trajectories(given: Any, run: Run) -> list[Any]:
    """Tuples and strings inside a sequence are states; lists and arrays are trajectories."""
    is_table = isinstance(given, Mapping | set | pd.DataFrame) or scipy.sparse.issparse(given)
    if is_table or not isinstance(given, Iterable):
        raise invalid(
            "chain",
            "be a MarkovChain, a sequence of states, or a list of such lists",
            given,
            "Wrap a transition matrix in MarkovChain; of a table, pass a column.",
        )
    items = _in_time_order(given, run)
    if isinstance(items, np.matrix):
        items = items.A
    if not isinstance(items, np.ndarray):
        items = list(items)
    if not len(items) or not isinstance(items[0], _SEQUENCES) or items[0] is np.ma.masked:
        return [items]
    if not all(isinstance(item, _SEQUENCES) for item in items):
        raise ModelError("chain mixes states with lists; give one trajectory, or a list of them.")
    if _looks_like_a_matrix(items):
        raise ModelError(
            "chain looks like a transition matrix, but an array is read as trajectories. Pass "
            "MarkovChain(matrix)."
        )
    return [_in_time_order(item, run) for item in items]


def _in_time_order(given: Any, run: Run) -> Any:
    """The values of a DataArray, with time last and increasing. Anything else as it is."""
    if not isinstance(given, xr.DataArray):
        return given
    array = oriented(given, _TRAJECTORY_NAMES, _TIME_NAMES)
    *others, time = (x.name for x in dimensions_of(array))
    is_unclear = time not in (None, *_TIME_NAMES) and set(others).isdisjoint(_TRAJECTORY_NAMES)
    if is_unclear and array.shape[0] > array.shape[-1]:
        run.note(
            "time_axis",
            f"The last dimension, {time!r}, is read as time, though it is the shorter. If that is "
            "wrong, transpose the array; if it is right, name the dimension 'time'.",
        )
    if time in _TIME_NAMES and time in array.indexes:
        array = array.sortby(time)
    if time == "step":
        lags = np.unique(np.diff(array.step))
        if len(lags) > 1:
            raise ModelError(f"The steps must be evenly spaced; got gaps of {brief(lags)}.")
        if any(lags != 1):
            run.note(
                "time_axis", f"The states are {lags[0]} steps apart, which counts as one here."
            )
    return array.values


def _looks_like_a_matrix(rows: Any) -> bool:
    """Whether rows form a square of numbers that are not whole, or that sum to 1."""
    if any(np.shape(row) != (len(rows),) for row in rows):
        return False
    square = np.asarray(rows)
    return square.dtype.kind in "iuf" and ((square % 1 > 0).any() or all(square.sum(axis=1) == 1))


def _between_gaps(path: Any) -> list[Any]:
    """A masked state ends a trajectory, and the next state that is seen begins one."""
    gaps: Any = []
    if isinstance(path, list):
        gaps = [k for k, state in enumerate(path) if state is np.ma.masked]
    if isinstance(path, np.ma.MaskedArray):
        gaps = np.flatnonzero(path.mask)
        path = path.data
    if not len(gaps):
        return [path]
    cuts = itertools.pairwise([-1, *gaps, len(path)])
    return [path[a + 1 : b] for a, b in cuts if b - a > 2]  # one state is no transition
