"""The root of a rate that is known only by simulation, within a budget of counted work."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from masterflow._cost import OutOfWork, counted
from masterflow._errors import UnsupportedError

# These were found by trial.
_WIDEST = 0.3  # between two points of a search, in their logarithm
_MOST_HALVINGS = 3  # of that
_EFFORT = 4  # times the work, from one search to the next
# The counted seconds to spend, each while the relative uncertainty is above a share.
_BUDGETS = ((8.0, 2e-3), (30.0, 0.05))
_LONGEST = 60.0


class Estimate(NamedTuple):
    """A number, and how far the truth may be from it."""

    value: float
    uncertainty: float

    @property
    def is_positive(self) -> bool:
        """Beyond doubt."""
        return self.value > self.uncertainty


def _search(
    rate: Callable[[float], Estimate], near: float, spacing: float, limits: tuple[float, float]
) -> Estimate:
    """The root of a noisy convex function, from the last point without growth and two with it.

    The chord through the first two meets 0 below the root, and the line through the last two above.
    They differ where slow directions keep the rate near 0 until the root. A rate that is NaN gives
    a root that is.
    """
    rate = functools.cache(rate)
    low = near * math.exp(-spacing / 2)
    high = near * math.exp(spacing / 2)
    while rate(low).is_positive:
        spacing = min(1.5 * spacing, _WIDEST)
        low, high = low * math.exp(-spacing), low
        if low < limits[0]:
            return Estimate(0.0, low)
    while not rate(high).is_positive:
        spacing = min(1.5 * spacing, _WIDEST)
        low, high = high, high * math.exp(spacing)
        if high > limits[1] or math.isnan(rate(low).value):
            return Estimate(np.inf + rate(low).value, 0.0)
    x = [low, high, high**2 / low]
    for halvings in itertools.count():
        values, errors = np.transpose([rate(point) for point in x])
        slopes = np.diff(values) / np.diff(x)
        if not slopes.min() > 0:
            return Estimate(x[1], x[2] - x[0])
        chord, line = np.maximum(x[1] - values[1] / slopes, x[0] / 2)
        noise = errors[:2].mean() / slopes.max()
        gap = min(abs(line - chord), x[1] - x[0])
        if gap < 2 * noise or halvings == _MOST_HALVINGS:
            break
        middle = (x[0] + x[1]) / 2
        x = [x[0], middle, x[1]] if rate(middle).is_positive else [middle, *x[1:]]
    if gap < 2 * noise:  # which may be all that it is
        return Estimate(chord, noise + gap / 2)
    return Estimate(chord + gap * (line > chord), noise + gap)


def noisy_root(
    rate: Callable[..., Estimate], start: float, limits: tuple[float, float]
) -> tuple[Estimate, int]:
    """Where ``rate(x, effort)`` turns positive, by searches of growing effort; and the last."""
    root = Estimate(start, np.inf)
    effort = 1
    spent = 0.0
    while True:
        last = root
        spacing = min(last.uncertainty / last.value, _WIDEST)
        try:
            with counted(_LONGEST - spent) as meter:
                root = _search(functools.partial(rate, effort=effort), last.value, spacing, limits)
        except OutOfWork:
            if last.uncertainty < np.inf:
                return last, effort // _EFFORT
            raise UnsupportedError(
                f"The simulation found no root in {_LONGEST:g} s of counted work.",
                "Try a smaller model of the same kind.",
            ) from None
        spent += meter.spent
        if math.isnan(root.value) and spent + _EFFORT * meter.spent < _BUDGETS[0][0]:
            root = last  # more members may meet the rare data
            effort *= _EFFORT
            continue
        if not 0 < root.value < np.inf:
            return root, effort
        change = abs(root.value - last.value)
        if change > last.uncertainty + root.uncertainty:  # those runs were misled; these may be too
            root = Estimate(root.value, change)
        ahead = spent + _EFFORT * meter.spent
        share = root.uncertainty / root.value
        if effort > 1 and not any(ahead < most and share > aim for most, aim in _BUDGETS):
            return root, effort
        effort *= _EFFORT
