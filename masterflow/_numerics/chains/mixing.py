"""How long a Markov chain remembers where it started."""

from typing import Any

import numpy as np

from masterflow._numerics.arrays import Floats

_DOUBLINGS = 62  # no run takes more steps than an integer can count
_MOST_SQUARED = 400  # states of a chain whose powers are found in under a second
_MOVES, _MOST_STEPS = 2e7, 2**11  # for which a larger one is followed
_ROUNDING = 1e-12


def mixing_time(matrix: Any, starts: Floats | None, tolerance: float) -> int:
    """The steps after which these laws are within a total variation of their limits.

    The matrix is sparse, and None stands for any state. A law is averaged over about as many steps
    again, so a period does not count.
    """
    if (states := matrix.shape[0]) <= _MOST_SQUARED:
        return _by_squaring(
            matrix.toarray(), np.eye(states) if starts is None else starts, tolerance
        )
    if starts is None:
        starts = 1.0 * (np.arange(states) == np.linspace(0, states - 1, 4).round()[:, None])
    return max(_by_stepping(matrix, x, tolerance) for x in starts)


def _by_stepping(matrix: Any, law: Floats, tolerance: float) -> int:
    """A slow leak into another regime moves twice the mass in twice the time, and is projected."""
    backward, steps, settled, moved = matrix.T.tocsr(), 1, 0, np.inf
    while True:
        earlier, before = law, moved
        for _ in range(steps):
            law = (law + backward @ law) / 2
        moved = abs(law - earlier).sum() / 2
        settled = steps if moved > tolerance else settled
        steps *= 2
        if moved < _ROUNDING:
            return settled
        if steps > min(_MOST_STEPS, max(_MOVES / matrix.nnz, 16)):
            projected = -np.log(tolerance) * steps / (4 * moved)
            return settled if moved < min(before, tolerance) else int(max(projected, settled))


def _by_squaring(matrix: Floats, starts: Floats, tolerance: float) -> int:
    laws = []
    for _ in range(_DOUBLINGS):
        laws.append(starts @ matrix)
        if np.ptp(matrix, axis=0).sum() < tolerance / 100:
            break
        for _ in range(2):
            starts = (starts + starts @ matrix) / 2
        matrix = matrix @ matrix
        matrix /= matrix.sum(axis=1, keepdims=True)
    far = [k for k, x in enumerate(laws) if abs(x - laws[-1]).sum(axis=1).max() > 2 * tolerance]
    return 2 ** (far[-1] + 1) if far else 0
