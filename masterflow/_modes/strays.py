"""The members that a random start leaves behind, or sends to another basin.

Twins stay near the answer, so they miss a unit that is dead from the start. *Strays* start in
pairs, at plus and minus r standard deviations. While the rule is smooth across the start, a pair's
mean departs from the answer as r^2. The innermost pair measures that. What an outer pair adds to it
is counted for all members that start beyond the pair before it.
"""

import numpy as np
from scipy.special import erfc

from masterflow._modes.start import add_sums
from masterflow._modes.stepping import Stepper
from masterflow._numerics.arrays import Floats

_RADII = np.array([1.0, 2.25, 4.0])
_BEYOND = erfc(_RADII[:-1] / 2**0.5)  # the share of normal starts
_STEPS = np.outer(_RADII, [1, -1]).ravel()
IN_A_DIRECTION = len(_STEPS)


@np.errstate(all="ignore")
def strays_of(stepper: Stepper, first: Floats) -> Floats:
    """Their first states, as (stray, entry). A fixed start has none."""
    of_modes, of_small = _along_modes(stepper, first), _along_small_parts(stepper, first)
    directions = [x for x in (of_modes, of_small) if x.any()]
    if len(directions) == 2:  # one may undo what the other does
        directions = [of_modes + of_small, of_modes - of_small]
    states = [add_sums(stepper, first + step * x) for x in directions for step in _STEPS]
    return np.reshape(states, (-1, len(first)))


def left_behind(changes: Floats) -> Floats:
    """A bound on what such members add, from the strays' departures as (..., stray, figure)."""
    *lead, count, figures = changes.shape
    pairs = changes.reshape(*lead, count // IN_A_DIRECTION, len(_RADII), 2, figures).mean(axis=-2)
    smooth = pairs[..., :1, :] * (_RADII[1:, None] / _RADII[0]) ** 2
    return np.asarray((_BEYOND @ abs(pairs[..., 1:, :] - smooth)).max(axis=-2, initial=0.0))


def _along_small_parts(stepper: Stepper, first: Floats) -> Floats:
    """A change of the state that raises each by its standard deviation."""
    r = stepper.recursion
    count = len(r.mode.small)
    change = np.zeros(len(first))
    change[stepper.small][:count] = np.sqrt(abs(first[stepper.small][r.small.count :][:count]))
    return change


def _along_modes(stepper: Stepper, first: Floats) -> Floats:
    """One that moves each row by a standard deviation, where the rule's sums feel it most."""
    r = stepper.recursion
    moments = stepper.moments(first)
    numbers = stepper.numbers(first, np.zeros(len(r.shifts)), r.drivers_at(np.zeros(1, int))[0])
    change = np.zeros(len(first))
    for row in r.modes.random:
        deviation = np.sqrt(abs(moments[r.modes.count + row]))
        if not deviation.any():
            continue
        step = np.outer(np.arange(len(moments)) == row, deviation)
        above, below = (stepper.terms(numbers, moments + x)[r.felt] for x in (step, -step))
        slopes = np.nan_to_num((above - below) / np.hypot.reduce(above - below, 1)[:, None])
        if slopes.any():
            leading = np.linalg.svd(slopes, full_matrices=False).Vh[0]
            leading *= np.sign(leading[abs(leading).argmax()])  # so that like rows move alike
            stepper.moments(change)[row] = deviation * leading
    return change
