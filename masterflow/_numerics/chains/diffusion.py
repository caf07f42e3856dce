"""A diffusion as a Markov chain on a grid, with rates that are never negative.

The equation is ``dP/dt = -div(f P) + div div(D P) / 2``. The rates are sparse (node, node).
"""

from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Array, Floats, Integers


def _fitted(diffusion: Floats, drift: Floats) -> Floats:
    """``diffusion * B(-drift / diffusion)``, with ``B(z) = z / (exp(z) - 1)``; or upwind."""
    with np.errstate(all="ignore"):
        rate = diffusion / scipy.special.exprel(np.clip(-drift / diffusion, -1e300, 700))
    return np.where(diffusion > 1e-290 * abs(drift), rate, np.maximum(drift, 0.0))


def line_rates(
    nodes: Floats, widths: Floats, drift: Floats, diffusion: Floats, is_open: Array
) -> Any:
    """Scharfetter and Gummel's flux for ``D P``. Coefficients are at nodes and midpoints."""
    gaps, middle = np.diff(nodes), diffusion[1::2]
    rates = []
    for own, side in ((slice(None, -1), 1), (slice(1, None), -1)):
        ratio = np.divide(diffusion[::2][own], middle, out=np.ones(len(gaps)), where=middle > 0)
        # Where D vanishes at a node, only the drift can carry the mass on.
        ratio = np.where(ratio > 1e-6, ratio, 1.0 * (side * drift[::2][own] > 0))
        rate = ratio * _fitted(middle / (2 * gaps), side * drift[1::2])
        # Where nothing moves, the mass still comes in.
        entering = _fitted(diffusion[::2][own] / (2 * gaps), side * drift[::2][own])
        rate = np.where((middle == 0) & (drift[1::2] == 0), entering, rate)
        rates.append(rate * is_open / widths[own])
    return scipy.sparse.diags_array(rates, offsets=[1, -1], format="csr")


def degenerate_gaps(drift: Floats, diffusion: Floats) -> Array:
    """The gaps, along the last axis, in which both seem to vanish: the root of D makes a V."""
    root = np.sqrt(abs(diffusion))
    inner, outer = root[..., 1:-2] + root[..., 2:-1], root[..., :-3] + root[..., 3:]
    found = (drift[..., 1:-2] * drift[..., 2:-1] <= 0) & (inner < 0.75 * (outer - inner))
    found &= (root[..., :-3] > 0) & (root[..., 3:] > 0)
    return np.pad(found, [(0, 0)] * (found.ndim - 1) + [(1, 1)])


def selling(matrices: Floats) -> tuple[Integers, Floats]:
    """Whole vectors e and weights ``rho >= 0`` with ``sum of rho e e' = matrix``.

    The matrices are positive definite, as (2, 2, node). The results are (3, 2, node) and (3, node).
    """
    count = matrices.shape[-1]
    base = np.repeat(np.array([[1, 0], [0, 1], [-1, -1]])[..., None], count, axis=2)
    weights, active = np.zeros((3, count)), np.arange(count)
    while len(active):
        b, ((xx, xy), (_, yy)) = base[..., active], matrices[..., active]
        (ix, iy), (jx, jy) = b[[1, 2, 0]].swapaxes(0, 1), b[[2, 0, 1]].swapaxes(0, 1)
        weights[:, active] = own = -(ix * jx * xx + (ix * jy + iy * jx) * xy + iy * jy * yy)
        is_acute = own.min(axis=0) < -1e-13 * (xx + yy)
        k, active = own.argmin(axis=0)[is_acute], active[is_acute]
        first, second = base[(k + 1) % 3, :, active], base[(k + 2) % 3, :, active]
        base[(k + 1) % 3, :, active], base[k, :, active] = -first, first - second
    return np.stack([-base[:, 1], base[:, 0]], axis=1), np.maximum(weights, 0.0)


def plane_rates(axes: list[Floats], drift: Floats, diffusion: Floats, *, fitted: bool) -> Any:
    """For coefficients as (2, node) and (2, 2, node), by Selling's decomposition.

    Both moments of the jumps are right wherever the diffusion can carry the drift; the rest of the
    drift is upwinded. ``fitted`` rates are less exact in those, but right across a high barrier.
    """
    shape = np.array([len(x) for x in axes])
    place = np.indices(shape.tolist()).reshape(2, -1)
    gaps = np.array([np.gradient(x)[i] for x, i in zip(axes, place, strict=True)])
    bends = np.array(
        [np.pad(np.diff(x, 2), 1, "edge")[i] for x, i in zip(axes, place, strict=True)]
    )
    matrices = diffusion / gaps / gaps[:, None]  # in units of the grid, as all that follows
    drift = (drift - matrices[[0, 1], [0, 1]] * bends / 2) / gaps
    # Noise along one oblique line needs ever longer jumps: blur it, less on a finer grid.
    spread = np.sqrt(matrices[0, 0] * matrices[1, 1])
    matrices[0, 1] = matrices[1, 0] = np.clip(
        matrices[0, 1], *np.outer([-1, 1], spread) * (1 - 1 / shape.max())
    )
    least = 1e-12 * (matrices.trace() + abs(drift).sum(axis=0)) + 1e-100
    narrow = np.minimum(matrices[0, 0], matrices[1, 1]) * np.sqrt(shape.max())
    matrices[0, 1] = matrices[1, 0] = np.clip(matrices[0, 1], -narrow, narrow)
    matrices[[0, 1], [0, 1]] += least
    vectors, weights = selling(matrices)
    (xx, xy), (_, yy) = matrices
    determinant = xx * yy - xy**2
    pull = np.array([yy * drift[0] - xy * drift[1], xx * drift[1] - xy * drift[0]]) / determinant
    wanted = weights * (vectors * pull).sum(axis=1)  # the drift along each vector
    most = 4 * weights if fitted else weights
    with np.errstate(all="ignore"):
        options = np.array(
            [np.clip(wanted, -most, most), wanted / np.fmax.reduce(abs(wanted) / most, initial=1)]
        )
    rests = drift - (options[:, :, None] * vectors).sum(axis=1)
    is_first = np.less_equal(*abs(rests).sum(axis=1))
    carried, rest = np.where(is_first, *options), np.where(is_first, *rests)
    rest[abs(rest) < 1e-9 * abs(drift).sum(axis=0)] = 0.0
    weights[weights < 4 * least] = 0.0
    rates = [_fitted(weights / 2, x) if fitted else (weights + x) / 2 for x in (carried, -carried)]
    upwind = np.eye(2, dtype=int)[..., None] * np.sign(rest).astype(int)
    ends = np.clip(place + np.vstack([vectors, -vectors, upwind]), 0, shape[:, None] - 1)
    all_rates, targets = np.vstack([*rates, abs(rest)]), ends[:, 0] * shape[1] + ends[:, 1]
    sources = np.broadcast_to(np.arange(place.shape[1]), targets.shape)
    kept = (all_rates > 0) & (targets != sources)
    return scipy.sparse.csr_array(
        (all_rates[kept], (sources[kept], targets[kept])), (place.shape[1],) * 2
    )
