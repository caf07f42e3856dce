"""From a sequence of long implicit steps to the stationary moments, or to the lack of any."""

import itertools
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Diagnostic

State = TypeVar("State")
_MOST_STEPS = 40
_SETTLED, _MOVING = 1e-13, 1e-6  # changes in one step, relative to a figure's scale


class Rest(NamedTuple, Generic[State]):
    """The last two states, and the components whose variance still grows."""

    last: State
    before: State
    is_growing: Array


def settle(
    states: Iterable[State],
    read: Callable[[State], tuple[Floats, Floats]],
    is_free: Array,
    rounding: float = 0.0,
) -> Rest[State]:
    """``read`` gives the means and the variances. The mean of a free component's Q is constant."""
    earlier, peak = np.full((2, 1), np.inf), 0.0
    for before, last in itertools.islice(itertools.pairwise(states), _MOST_STEPS):
        (mean, variance), old = read(last), read(before)
        peak = max(peak, abs(mean).max(), abs(old[0]).max())
        floor = 1e-6 * abs(variance).max() + (1e-6 * peak) ** 2 + 1e-300
        changes = abs(np.array([mean - old[0], variance - old[1]]))
        shares = changes / [np.sqrt(abs(variance) + floor) + peak, abs(variance) + floor]
        is_stalled = (changes > 0.7 * earlier) | (shares < _SETTLED)
        if is_stalled.all():
            break
        earlier = changes
    # Where nothing restores a component, each step adds the same, and rounding adds nothing.
    is_steady = is_free & (changes > 0.99 * earlier) & (shares > _SETTLED)
    drifts, grows = (shares > _MOVING) & (changes > [[0], [rounding * peak**2]]) | is_steady
    if drifts.any():
        raise ConvergenceError("The mean drifts for ever: there is no fixed point. Use evolve.")
    return Rest(last, before, grows)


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
