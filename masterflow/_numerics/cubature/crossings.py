"""Where functions of one variable cross 0, or any whole number."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from masterflow._cost import in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Array, Floats, padded, ranks

MAX_CROSSINGS = 2_000  # of one function
_CALLS_IN_A_ROUND = 200  # into NumPy, in one round of SciPy's searches


def crossings(
    function: Callable[[Floats, Array], Floats], grid: Floats, *, whole_numbers: bool
) -> Floats:
    """The crossings within a sorted grid, as (function, crossing), padded with inf.

    ``function(x, k)`` evaluates function k, and ``grid`` is (function, node). The turning points
    are found first, so two crossings between the same nodes are not missed. Both searches are
    SciPy's, by the method of Chandrupatla (1997), on all functions at once.
    """
    elementwise: Any = importlib.import_module("scipy.optimize.elementwise")  # slow to load
    numbers = np.arange(len(grid))[:, None]
    spend(in_numpy(20, grid.size))
    change = np.diff(function(grid, numbers))

    def counted(x: Floats, k: Floats) -> Floats:
        spend(in_numpy(_CALLS_IN_A_ROUND, x.size))
        return function(x, k.astype(int))

    k, i = np.nonzero((change[:, :-1] * change[:, 1:] <= 0) & (change[:, :-1] != 0))
    if len(k):
        turn = elementwise.find_minimum(
            lambda x, k, side: side * counted(x, k),
            (grid[k, i], grid[k, i + 1], grid[k, i + 2]),
            args=(k, -np.sign(change[k, i])),
        ).x
        turns = padded(k, turn, len(grid), np.nan)
        grid = np.sort(np.hstack([grid, np.fmax(turns, grid[:, :1])]))  # a NaN repeats a node
    values = function(grid, numbers)
    # A flat stretch on 0 has two ends, so its value is a class of its own.
    classes = np.floor(values) if whole_numbers else np.sign(values)
    counts = np.nan_to_num(abs(np.diff(classes)), posinf=0.0)
    if counts.sum(axis=1).max(initial=0) > MAX_CROSSINGS:
        raise UnsupportedError(
            f"The rule jumps more than {MAX_CROSSINGS:,} times as one datum varies.",
            "Clip what it rounds.",
        )
    k, i = np.nonzero(counts)
    lowest = np.minimum(classes[k, i], classes[k, i + 1])
    # The level sought is a hair off the class's edge, so that it finds the end of a flat stretch.
    if whole_numbers:
        repeats = counts[k, i].astype(int)
        k = k.repeat(repeats)
        i = i.repeat(repeats)
        level: Array = lowest.repeat(repeats) + ranks(repeats) + (1 - 1e-15)
    else:
        level = np.where(lowest < 0, -1e-300, 1e-300)
    roots = elementwise.find_root(
        lambda x, k, level: counted(x, k) - level,
        (grid[k, i], grid[k, i + 1]),
        args=(k, level),
        tolerances={"fatol": 0.0},
        maxiter=200,
    ).x
    return padded(k, np.where(np.isnan(roots), grid[k, i], roots), len(grid), np.inf)
