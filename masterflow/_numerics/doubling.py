"""Many steps of a linear recursion at once, by repeated squaring.

`doublings` makes the maps of 1, 2, 4, ... steps, and `binary_factors` picks those that add up to a
count. A step ``I + C`` with a tiny C is held as its *change* C, because the sum would round C away,
and each squaring would double that error.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from masterflow._numerics.arrays import Floats, Integers

Step = TypeVar("Step")


def doublings(step: Step, twice: Callable[[Step], Step]) -> Iterator[Step]:
    """A step, then two of it, then four, without end. Each is made only when it is asked for."""
    while True:
        yield step
        step = twice(step)


def binary_factors(count: int, powers: Iterable[Step]) -> Iterator[Step]:
    """Those of the `doublings` that make ``count`` steps together."""
    return (x for k, x in zip(range(count.bit_length()), powers, strict=False) if count >> k & 1)


def doubled(change: Any) -> Any:
    """The change over two steps: ``(I + C)**2 - I``."""
    return 2 * change + change @ change


def composed(changes: Floats) -> Floats:
    """The change over all of a stack of different steps, which are joined pair by pair."""
    while len(changes) > 1:
        earlier = changes[:-1:2]
        later = changes[1::2]
        changes = np.concatenate([earlier + later + later @ earlier, changes[2 * len(later) :]])
    return np.asarray(changes[0])


def propagated_moments(
    steps: Integers, rates: Floats, shifts: Floats, noises: Floats, first: Floats | None = None
) -> tuple[Floats, Floats]:
    """``m <- M m + shift`` and ``S <- M S M' + noise``, with ``M = I + rates``.

    They start from 0, or S from ``first``. The coefficients are given at the steps, and their mean
    is used in between. ``noises`` may have further axes after the first.
    """
    means = np.zeros(shifts.shape)
    covariances = np.zeros(noises.shape)
    covariances[0] = 0.0 if first is None else first
    identity = np.eye(rates.shape[-1])

    def moved(step: Any, mean: Floats, covariance: Floats) -> tuple[Floats, Floats]:
        rate, shift, noise = step
        matrix = identity + rate
        return matrix @ mean + shift, matrix @ covariance @ matrix.T + noise

    def twice(step: Any) -> Any:
        return doubled(step[0]), *moved(step, *step[1:])

    now = means[0], covariances[0]
    for k, count in enumerate(np.diff(steps).tolist()):
        late = (count - 1) / (2 * count)  # the last of these steps starts before the next row
        average = [x[k] + late * (x[k + 1] - x[k]) for x in (rates, shifts, noises)]
        for stretch in binary_factors(count, doublings(average, twice)):
            now = moved(stretch, *now)
        means[k + 1], covariances[k + 1] = now
    return means, covariances
