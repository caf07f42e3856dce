"""The averages over the other data of a minibatch, for the sign of its step.

Given the c of each datum, the sum of c z is Gaussian with the variance S = sum of c**2. A power of
S is an integral of exp(-t**2 S) over t > 0, in which the data are independent:

    S**(-1/2) = 2 / sqrt(pi) integral of exp(-t**2 S) dt,
    S**(-3/2) = 4 / sqrt(pi) integral of t**2 exp(-t**2 S) dt.

The trapezoidal rule in log t converges fast.
"""

import math

import numpy as np

from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Floats

_SPACING = 0.55  # of the nodes in log t; more if c spans so many decades that there would be
_MOST_NODES = 48  # more than these
_FIRST = -4.0  # log t, times the root of E S; below it the integrand is linear
_LAST = 1.2  # log t, times the least c that matters
_FAINT = 0.5  # a mean sign, times the root of the batch, that cannot yet saturate
_NEGLECTED = 3e-4  # the chance that all c of a minibatch are smaller still


def _log_nodes(logs: Floats, weights: Floats, batch: int) -> Floats:
    """As (member, node), from log |c| and the weights as (member, datum)."""
    order = np.argsort(logs)
    logs, weights = (np.take_along_axis(x, order, -1) for x in (logs, weights))
    zeros = np.vecdot(weights, np.isinf(logs))[:, None]
    matters = weights.cumsum(axis=-1).clip(0, 1) ** batch - zeros**batch > _NEGLECTED
    largest = np.nan_to_num(logs[:, -1], neginf=0)
    size = np.log(batch * np.vecdot(weights, np.exp(2 * (logs - largest[:, None])))) / 2 + largest
    first = _FIRST - np.nan_to_num(size, neginf=0)
    span = np.fmax(_LAST - logs.min(axis=-1, where=matters, initial=np.inf) - first, 1.0)
    count = int(min(span.max() / _SPACING + 2, _MOST_NODES))
    spacing = np.maximum(span / (count - 1), _SPACING)
    return np.asarray(first[:, None] + spacing[:, None] * np.arange(count))


def ties(c: Floats, weights: Floats, batch: int) -> list[Floats]:
    """Esseen's term for a sum on a lattice: its first harmonic, and a bound on the others.

    Near the start of a classifier c has two values, and the sign of their sum rises in steps.
    Both are shifts of E[c / sqrt(S)].
    """
    above, below = (np.vecdot(weights * x, c) / np.vecdot(weights, x) for x in (c > 0, c < 0))
    span = above - below
    phases = (2 * np.pi * c / span[..., None]).astype(np.float32)
    waves = np.cos(phases) + 1j * np.sin(phases)
    first, second = (np.vecdot(weights, x) ** batch for x in (waves, waves * waves))
    deviation = np.sqrt(batch * (np.vecdot(weights, c * c) - np.vecdot(weights, c) ** 2))
    others = np.minimum(abs(second) / 2, 4 * abs(second.imag))  # an exact tie has the sign 0
    shifts = np.array([first.imag / np.pi, others]) * span / (batch * deviation)
    return [
        np.broadcast_to(x[..., None], c.shape) for x in np.nan_to_num(shifts, posinf=0, neginf=0)
    ]


def shares(c: Floats, signals: Floats, weights: Floats, batch: int) -> tuple[Floats, Floats]:
    """The mean of S**(-1/2) given one c, and the *reach*, as (member, point, datum).

    The ``signals``, which have a first axis more, give the sum its mean. The mean sign is
    ``m - pi / 12 reach**2 m**3 + ...``. The reach is large if few minibatches carry the signal, as
    those do that have no outlier.
    """
    logs = np.log(abs(c))
    log_t = _log_nodes(logs[:, 0], weights[:, 0], batch)[:, None]
    spacing = log_t[..., 1:2] - log_t[..., :1]
    # Single precision is ample, and several times as fast.
    scaled = np.add(log_t[..., None], logs[..., None, :], dtype=np.float32)
    np.exp(scaled.clip(-40, 2, out=scaled), out=scaled)  # t |c|
    decays = np.exp(-scaled * scaled)
    alone = np.matvec(decays, weights.astype(np.float32)).astype(float)
    scaled *= decays
    spend(in_numpy(4, decays.size))

    widths = spacing * np.ones(log_t.shape)
    widths[..., :1] /= -np.expm1(-spacing)  # all earlier nodes
    linear = 2 / math.sqrt(math.pi) * widths * alone ** (batch - 1)
    share = np.where(abs(c) > 1e-300, np.vecmat(linear.astype(np.float32), scaled) / abs(c), 0)

    relative = np.where(share > 0, signals * weights / abs(c), 0)
    means = scaled @ np.moveaxis(relative, 0, -1).astype(np.float32)
    slope = batch * np.vecmat(linear, means)
    along = np.matvec(means, slope / np.vecdot(slope, slope)[..., None])
    triples = batch * (batch - 1) * (batch - 2) * alone ** max(batch - 3, 0)
    cubic = 4 / math.sqrt(math.pi) * np.vecdot(spacing * triples, along**3)
    # Without a signal the reach is 0 / 0, and does not matter. It then tends to its usual value.
    usual = max(1 - 2 / batch, 0.01)
    signal = (batch * np.vecdot(slope, slope) / _FAINT**2) ** 2
    excess = np.nan_to_num(cubic.clip(0.01, batch) - usual)
    reach = np.sqrt(usual + excess * np.nan_to_num(signal / (1 + signal)))
    return share, np.broadcast_to(reach[..., None], c.shape)
