"""A chain as the spectral functions take it: a `MarkovChain`, or recorded trajectories."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import pandas as pd
import scipy
import xarray as xr

from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.labels import dimensions_of, oriented
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.stationary import stationary_law
from masterflow.spectral._oja import Run

RARELY = 50  # visits, below which a state's transitions are hardly known
_TIME, _ACROSS = ("step", "time", "t", "frame"), ("member", "trajectory", "chain", "run")
_SEQUENCES = (list, range, np.ndarray, pd.Series, pd.Categorical, xr.DataArray)


@attrs.frozen
class Counts:
    """How often each transition was seen, as a CSR matrix over the states that occur."""

    matrix: Any
    states: Any


def _in_time_order(given: Any, run: Run) -> Any:
    """A DataArray with time as its last dimension, and in order."""
    given = oriented(given, _ACROSS, _TIME)
    *across, time = (x.name for x in dimensions_of(given))
    is_named = time is not None and time not in _TIME and not set(across) & set(_ACROSS)
    if across and is_named and given.shape[0] > given.shape[-1]:
        run.note(
            "time_axis",
            f"The last dimension, {time!r}, is read as time, though it is the shorter. If that is "
            "wrong, transpose the array; if it is right, name the dimension 'time'.",
        )
    if time in _TIME and time in given.indexes:
        given = given.sortby(time)
    if (
        time == "step"
        and time in given.indexes
        and (lags := np.unique(np.diff(given.step))).tolist() not in ([], [1])
    ):
        if len(lags) > 1:
            raise ModelError(f"The steps must be evenly spaced; got gaps of {brief(lags)}.")
        run.note("time_axis", f"The states are {lags[0]} steps apart, which counts as one here.")
    return given


def _trajectories(given: Any, run: Run) -> list[Any]:
    """Tuples and strings inside a sequence are states; lists and arrays are trajectories."""
    is_table = isinstance(given, Mapping | set | pd.DataFrame) or scipy.sparse.issparse(given)
    if is_table or not isinstance(given, Iterable):
        raise ModelError(
            "chain must be a MarkovChain, a sequence of states, or a list of such lists; got "
            f"{brief(given)}. Wrap a transition matrix in MarkovChain; of a table, pass a column."
        )
    given = _in_time_order(given, run).values if isinstance(given, xr.DataArray) else given
    items: Any = (
        given
        if np.ma.isMaskedArray(given)
        else np.asarray(given)
        if isinstance(given, np.ndarray)
        else list(given)
    )
    if not (len(items) and isinstance(items[0], _SEQUENCES)) or items[0] is np.ma.masked:
        return [items]
    if not all(isinstance(item, _SEQUENCES) for item in items):
        raise ModelError("chain mixes states with lists; give one trajectory, or a list of them.")
    if _looks_like_a_matrix(items):
        raise ModelError(
            "chain looks like a transition matrix, but an array is read as trajectories. Pass "
            "MarkovChain(matrix)."
        )
    return [_in_time_order(x, run) if isinstance(x, xr.DataArray) else x for x in items]


def _stretches(path: Any) -> list[Any]:
    """A masked state ends a trajectory, and the next state that is seen begins one."""
    is_gap = (
        np.ma.getmask(path)
        if np.ma.isMaskedArray(path)
        else [x is np.ma.masked for x in path]
        if isinstance(path, list)
        else False
    )
    if np.ndim(is_gap) != 1 or not np.any(is_gap):
        return [path]
    cuts = [-1, *np.flatnonzero(is_gap), len(path)]
    return [path[a + 1 : b] for a, b in itertools.pairwise(cuts) if b - a > 2]


def _looks_like_a_matrix(rows: Any) -> bool:
    if any(np.shape(row) != (len(rows),) for row in rows):
        return False
    square = np.asarray(rows)
    return square.dtype.kind in "iuf" and bool((square % 1 > 0).any() or (square.sum(1) == 1).all())


def count_transitions(given: Any, run: Run) -> Counts:
    """Count within each trajectory, never across two."""
    paths = [x for path in _trajectories(given, run) for x in _stretches(path)] or [[]]
    lengths = np.array([len(path) for path in paths])
    if lengths.min() < 2 or (lengths - 1).sum() < 2:
        raise ModelError(
            f"Trajectory {lengths.argmin()} has length {lengths.min()}: too short to learn from. "
            "Give many steps in each. The rows of a 2-D array are read as trajectories."
        )
    try:
        visited = pd.concat(
            [
                pd.Series(np.ma.getdata(path) if np.ma.isMaskedArray(path) else path)
                for path in paths
            ],
            ignore_index=True,
        )
        codes, states = pd.factorize(visited)
    except (TypeError, ValueError) as error:
        raise ModelError(f"States must be hashable, such as numbers or tuples: {error}.") from error
    ends = np.cumsum(lengths)
    if codes.min() < 0:
        path = np.searchsorted(ends, position := codes.argmin(), side="right")
        raise ModelError(
            f"Trajectory {path} has a missing state at position "
            f"{position - ends[path] + lengths[path]}. Split it there into two trajectories."
        )
    states = pd.Index(list(states), tupleize_cols=False)
    with contextlib.suppress(TypeError):  # states of mixed kinds stay in order of appearance
        order = states.argsort()
        states, codes = states[order], np.argsort(order)[codes]
    start = np.delete(np.arange(len(codes)), ends - 1)
    pairs = (np.ones(len(start)), (codes[start], codes[start + 1]))
    return Counts(scipy.sparse.csr_array(pairs, shape=(len(states),) * 2), states)


def law_of(transition: Any) -> Floats:
    """The stationary law of an irreducible chain, in linear time if it is reversible."""
    law = _balanced_law(transition)
    if law is None:
        try:
            law = stationary_law(transition)
        except UnsupportedError as error:
            remedy = "Pass trajectories of the chain; a reversible chain has no such limit."
            raise UnsupportedError(error.reasons, remedy) from error
    if law.min() < 1e-280:
        raise UnsupportedError(
            f"State {law.argmin()} has a stationary probability below 1e-280, too small to weigh "
            "an eigenvector with.",
            "Cut the chain off where it no longer goes.",
        )
    return law


def _balanced_law(transition: Any) -> Floats | None:
    """The law with ``pi_i P_ij = pi_j P_ji``, from the ratios along a tree; if there is one."""
    if (links := transition > 0).shape[0] == 1 or (links != links.T).nnz:
        return None
    _, parent = scipy.sparse.csgraph.breadth_first_order(transition, 0)
    child, parent[0] = np.arange(1, len(parent)), 0
    forth, back = transition[parent[1:], child], transition[child, parent[1:]]
    log_law = np.append(0, np.log(forth) - np.log(back))
    while parent.any():  # each pass doubles the stretch of the way to the root that is summed
        log_law, parent = log_law + log_law[parent], parent[parent]
    law = scipy.special.softmax(log_law)
    return law if is_balanced(flux_of(transition, law)) else None


def flux_of(transition: Any, law: Floats) -> Any:
    """``pi_i P_ij``."""
    return scipy.sparse.csr_array(scipy.sparse.diags_array(law) @ transition)


def is_balanced(flux: Any, tolerance: float = 1e-9) -> bool:
    """Whether each flux equals the one back."""
    return bool((abs(flux - flux.T) - tolerance * (flux + flux.T)).max() <= 1e-300)
