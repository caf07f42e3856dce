"""A diffusion as a Markov chain on a grid, with rates that are never negative.

The equation is ``dP/dt = -div(f P) + div div(D P) / 2``. The rates are sparse (node, node).
"""

from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.cubature.splines import mesh

_ROUNDING = 1e-12  # a diffusion below this share of the others is raised to it, and makes no jumps
_ACUTE = 1e-13  # a negative weight of a smaller share is rounding
# These were found by trial.
_VANISHING = 1e-6  # D at a node, as a share of that half a cell away
_V_SHAPED = 0.75  # how near the root of D must come to 0, in units of its rise over two cells
_STEEPEST = 4  # the drift that fitted rates carry along a vector, in units of its weight
_CARRIED = 1e-9  # a smaller share of the drift that is left over is rounding


def _fitted(diffusion: Floats, drift: Floats) -> Floats:
    """``diffusion * B(-drift / diffusion)``, with ``B(z) = z / (exp(z) - 1)``; or upwind."""
    with np.errstate(all="ignore"):
        rate = diffusion / scipy.special.exprel(np.clip(-drift / diffusion, -1e300, 700))
    return np.where(diffusion > 1e-290 * abs(drift), rate, np.maximum(drift, 0.0))


def line_rates(
    nodes: Floats, widths: Floats, drift: Floats, diffusion: Floats, is_open: Array
) -> Any:
    """The flux of Scharfetter and Gummel (1969) for ``u = D P / 2``, across each open gap h.

    It is ``(B(-z) u_i - B(z) u_(i+1)) / h``, with ``z = 2 h f / D`` at the midpoint. The
    coefficients are given at nodes and midpoints in turn.
    """
    gaps = np.diff(nodes)
    middle = diffusion[1::2]
    is_dead = (middle == 0) & (drift[1::2] == 0)
    rates = []
    for origins, side in ((slice(None, -1), 1), (slice(1, None), -1)):
        noise = diffusion[::2][origins]
        push = side * drift[::2][origins]
        ratio = np.divide(noise, middle, out=np.ones(len(gaps)), where=middle > 0)
        # Where D vanishes at a node, only the drift can carry the mass on.
        ratio = np.where(ratio > _VANISHING, ratio, push > 0)
        rate = ratio * _fitted(middle / (2 * gaps), side * drift[1::2])
        # Where nothing moves, the mass still comes in.
        rate = np.where(is_dead, _fitted(noise / (2 * gaps), push), rate)
        rates.append(rate * is_open / widths[origins])
    return scipy.sparse.diags_array(rates, offsets=[1, -1], format="csr")


def degenerate_gaps(drift: Floats, diffusion: Floats) -> Array:
    """The gaps, along the last axis, in which both seem to vanish: the root of D makes a V."""
    root = np.sqrt(abs(diffusion))
    inner = root[..., 1:-2] + root[..., 2:-1]
    before = root[..., :-3]
    after = root[..., 3:]
    found = np.zeros(root[..., 1:].shape, bool)
    found[..., 1:-1] = (
        (drift[..., 1:-2] * drift[..., 2:-1] <= 0)
        & (inner < _V_SHAPED * (before + after - inner))
        & (np.minimum(before, after) > 0)
    )
    return found


def selling(matrices: Floats) -> tuple[Integers, Floats]:
    """Whole vectors e and weights ``rho >= 0`` with ``sum of rho e e' = D`` (Selling, 1874).

    Take three vectors b that sum to 0. While some ``b_i' D b_j > 0``, replace (b_i, b_j, b_k) by
    (-b_i, b_j, b_i - b_j). Then e_k is b_k turned by a right angle, and ``rho_k = -b_i' D b_j``.
    The matrices are positive definite, as (2, 2, node). The results are (3, 2, node) and (3, node).
    """
    count = matrices.shape[-1]
    base = np.repeat(np.array([[1, 0], [0, 1], [-1, -1]])[..., None], count, axis=2)
    weights = np.zeros((3, count))
    active = np.arange(count)
    while len(active):
        b = base[..., active]
        own = matrices[..., active]
        found = -np.einsum("kin,ijn,kjn->kn", b[[1, 2, 0]], own, b[[2, 0, 1]])
        weights[:, active] = found
        is_acute = found.min(axis=0) < -_ACUTE * own.trace()
        k = found.argmin(axis=0)[is_acute]
        active = active[is_acute]
        first = base[k - 2, :, active]
        base[k, :, active] = first - base[k - 1, :, active]
        base[k - 2, :, active] = -first
    return np.stack([-base[:, 1], base[:, 0]], axis=1), np.maximum(weights, 0.0)


def _shared_drift(
    drift: Floats, matrices: Floats, vectors: Integers, weights: Floats, most: Floats
) -> tuple[Floats, Floats]:
    """The drift ``rho e' D**-1 f`` along each vector e, up to ``most``; and what is left over.

    Where it is too large, either each is clipped or all are scaled, whichever leaves less.
    """
    (xx, xy), (_, yy) = matrices
    x, y = drift
    pull = np.array([yy * x - xy * y, xx * y - xy * x]) / (xx * yy - xy**2)
    wanted = weights * (vectors * pull).sum(axis=1)
    with np.errstate(all="ignore"):
        scaled = wanted / np.fmax.reduce(abs(wanted) / most, initial=1)
    options = np.array([np.clip(wanted, -most, most), scaled])
    rests = drift - (options[:, :, None] * vectors).sum(axis=1)
    is_clipped = np.less_equal(*abs(rests).sum(axis=1))
    rest = np.where(is_clipped, *rests)
    rest[abs(rest) < _CARRIED * abs(drift).sum(axis=0)] = 0.0
    return np.where(is_clipped, *options), rest


def plane_rates(axes: list[Floats], drift: Floats, diffusion: Floats, *, fitted: bool) -> Any:
    """Jumps by Selling's vectors, for coefficients as (2, node) and (2, 2, node).

    Both moments of the jumps are right wherever the diffusion can carry the drift; the rest of the
    drift is upwinded. ``fitted`` rates are less exact in those, but right across a high barrier.
    """
    shape = tuple(map(len, axes))
    # From here on the coordinates are the numbers of the nodes. Ito's formula gives the drift.
    gaps = mesh([np.gradient(x) for x in axes])
    bends = mesh([np.pad(np.diff(x, 2), 1, "edge") for x in axes])
    matrices = diffusion / gaps / gaps[:, None]
    diagonal = matrices.diagonal().T
    drift = (drift - diagonal * bends / 2) / gaps
    # Noise along one oblique line needs ever longer jumps: blur it, less on a finer grid.
    largest = np.minimum(
        np.sqrt(diagonal.prod(axis=0)) * (1 - 1 / max(shape)),
        diagonal.min(axis=0) * np.sqrt(max(shape)),
    )
    matrices[0, 1] = matrices[1, 0] = np.clip(matrices[0, 1], -largest, largest)
    least = _ROUNDING * (diagonal + abs(drift)).sum(axis=0) + 1e-100
    matrices += np.eye(2)[..., None] * least
    vectors, weights = selling(matrices)
    most = _STEEPEST * weights if fitted else weights
    carried, rest = _shared_drift(drift, matrices, vectors, weights, most)
    weights[weights < 4 * least] = 0.0
    along = [_fitted(weights / 2, x) if fitted else (weights + x) / 2 for x in (carried, -carried)]
    rates = np.vstack([*along, abs(rest)])
    upwind = np.eye(2, dtype=int)[..., None] * np.sign(rest).astype(int)
    ends = np.indices(shape).reshape(2, -1) + np.vstack([vectors, -vectors, upwind])
    targets = np.ravel_multi_index((ends[:, 0], ends[:, 1]), shape, mode="clip")
    count = drift.shape[1]
    kept = (rates > 0) & (targets != np.arange(count))
    return scipy.sparse.csr_array((rates[kept], (kept.nonzero()[1], targets[kept])), (count, count))
