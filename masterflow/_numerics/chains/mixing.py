"""How long a Markov chain remembers where it started."""

import itertools
from typing import Any

import numpy as np

from masterflow._numerics.arrays import Floats
from masterflow._numerics.doubling import doublings

_DOUBLINGS = 62  # no run takes more steps than an integer can count
_MOST_SQUARED = 400  # states of a chain whose powers are found in under a second
# A larger chain is followed step by step, from a few starts. These bound that work.
_STARTS = 4
_MOST_MOVES = 2e7  # moves times steps
_FEWEST_STEPS = 16
_MOST_STEPS = 2**11
_ROUNDING = 1e-12  # of a total variation


def mixing_time(matrix: Any, starts: Floats | None, tolerance: float) -> int:
    """The steps after which these laws are within a total variation of their limits.

    The matrix is sparse, and None stands for any state. A law is averaged over about as many steps
    again, so a period does not count.
    """
    states = matrix.shape[0]
    if states <= _MOST_SQUARED:
        starts = np.eye(states) if starts is None else starts
        return _by_squaring(matrix.toarray(), starts, tolerance)
    if starts is None:
        starts = 1.0 * (np.arange(states) == np.linspace(0, states - 1, _STARTS).round()[:, None])
    return max(_by_stepping(matrix, x, tolerance) for x in starts)


def _by_stepping(matrix: Any, law: Floats, tolerance: float) -> int:
    """Follow the lazy chain ``(I + P) / 2`` through stretches that double, until it stands still.

    A slow leak into another regime moves twice the mass in twice the time, and is extrapolated.
    """
    forward = matrix.T.tocsr()
    longest = np.clip(_MOST_MOVES / matrix.nnz, _FEWEST_STEPS, _MOST_STEPS)
    steps = 1
    settled = 0
    moved = np.inf
    while steps <= longest:
        earlier = law
        moved_before = moved
        for _ in range(steps):
            law = (law + forward @ law) / 2
        moved = abs(law - earlier).sum() / 2
        if moved > tolerance:
            settled = steps
        if moved < _ROUNDING:
            return settled
        steps *= 2
    if moved < min(moved_before, tolerance):
        return settled
    return int(max(-np.log(tolerance) * steps / (4 * moved), settled))


def _squared(matrix: Floats) -> Floats:
    """With rows that sum to 1 again, or each squaring would double the rounding."""
    square = matrix @ matrix
    return np.asarray(square / square.sum(axis=1, keepdims=True))


def _by_squaring(matrix: Floats, starts: Floats, tolerance: float) -> int:
    """Compare the laws after 1, 2, 4, ... steps with the last of them."""
    laws = []
    for power in itertools.islice(doublings(matrix, _squared), _DOUBLINGS):
        laws.append(starts @ power)
        if np.ptp(power, axis=0).sum() < tolerance / 100:  # all rows agree
            break
        for _ in range(2):
            starts = (starts + starts @ power) / 2
    far = [k for k, x in enumerate(laws) if abs(x - laws[-1]).sum(axis=1).max() > 2 * tolerance]
    return 2 ** (far[-1] + 1) if far else 0
