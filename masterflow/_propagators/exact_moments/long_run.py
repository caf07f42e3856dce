"""From a sequence of long implicit steps to the stationary moments, or to the lack of any."""

import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Diagnostic

State = TypeVar("State")
# All were found by trial. The last three are changes in one step, relative to a figure's scale.
_MOST_STEPS = 40
_SETTLED = 1e-13
_MOVING = 1e-6
BLIND = 1e-7  # a figure that sees a diffusing direction changes by over 1e-2, and rounding by 1e-9


def settle(
    states: Iterable[State],
    read: Callable[[State], tuple[Floats, Floats]],
    is_free: Array,
    rounding: float = 0.0,
) -> tuple[State, State, Array]:
    """The last state, the one before, and the components whose variance still grows.

    ``read`` gives the means and the variances. A component is free if the mean of its Q does not
    depend on the state. ``rounding`` is what a step may add to a variance, over the squared mean.
    """
    earlier = np.full((2, 1), np.inf)
    peak = 0.0
    for before, last in itertools.islice(itertools.pairwise(states), _MOST_STEPS):
        old = np.array(read(before))
        new = np.array(read(last))
        peak = max(peak, abs(new[0]).max(), abs(old[0]).max())
        variance = abs(new[1]) + _MOVING * abs(new[1]).max() + (_MOVING * peak) ** 2 + 1e-300
        changes = abs(new - old)
        shares = changes / [np.sqrt(variance) + peak, variance]
        is_stalled = (changes > 0.7 * earlier) | (shares < _SETTLED)
        if is_stalled.all():
            break
        earlier = changes
    # Where nothing restores a component, each step adds the same, and rounding adds nothing.
    is_steady = is_free & (changes > 0.99 * earlier) & (shares > _SETTLED)
    drifts, grows = (shares > _MOVING) & (changes > [[0], [rounding * peak**2]]) | is_steady
    if drifts.any():
        raise ConvergenceError("The mean drifts for ever: there is no fixed point. Use evolve.")
    return last, before, grows


def unbounded(has_mean: bool) -> Diagnostic:
    """The warning that goes with inf."""
    subject = "second moment of the state" if has_mean else "mean of the state, which is NaN here,"
    return Diagnostic(
        "mean_square_unstable",
        f"The {subject} grows without bound, so a stationary variance is inf. See "
        "analysis.stability_limit for the largest gain.",
    )


def unknown_rest() -> UnsupportedError:
    """For a law that remembers the first steps of a chain."""
    return UnsupportedError(
        "The long run depends on how the chain of the data starts: it can end in several classes, "
        "or the state has a direction that nothing restores.",
        "Use evolve.",
    )
