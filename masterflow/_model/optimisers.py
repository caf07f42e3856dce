"""The steps that come ready, each written as a user would write it for `UpdateRule.transformed`."""

import math
from typing import Any

import numpy as np

Step = tuple[Any, dict[str, Any]]  # the new Q, and the next value of each memory


def decayed(q: Any, state: Any, *, rate: float) -> Any:
    """Weight decay."""
    return q - rate * state


def heavy_ball(q: Any, velocity: Any, *, decay: float, nesterov: bool) -> Step:
    """Polyak (1964); with ``nesterov``, Sutskever et al. (2013)."""
    v = decay * velocity + q
    return q + decay * v if nesterov else v, {"velocity": v}


def rmsprop(q: Any, square: Any, *, square_decay: float, epsilon: float) -> Step:
    """Tieleman and Hinton (2012)."""
    s = square_decay * square + (1 - square_decay) * (q * q)
    return q / (np.sqrt(s) + epsilon), {"square": s}


def _bias_correction(decay: float, count: Any) -> Any:
    """``1 / (1 - decay**count)``, with all its digits."""
    return -1 / np.expm1(count * math.log(decay)) if decay else 1.0


def adam(
    q: Any, step: Any, velocity: Any, square: Any, *, decays: tuple[float, float], epsilon: float
) -> Step:
    """Algorithm 1 of Kingma and Ba (2015)."""
    first, second = decays
    v = first * velocity + (1 - first) * q
    s = second * square + (1 - second) * (q * q)
    mean = _bias_correction(first, step + 1) * v
    mean_square = _bias_correction(second, step + 1) * s
    return mean / (np.sqrt(mean_square) + epsilon), {"velocity": v, "square": s}
