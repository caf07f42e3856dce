"""What members show that were let go beside twins at home: barriers, and how the wells differ."""

from typing import NamedTuple

import numpy as np

from masterflow._numerics.arrays import Array, Floats

# These were found by trial.
FAR = 6.0  # standard deviations within a well
MANY = 32  # components, of which a push cannot try each
_REPELLED = 1.2  # times the push, to which the drift beyond a barrier carries a member on
RESOLUTION = 1e-6  # the least spread of a well, relative to the size of the state


class Twins(NamedTuple):
    """Pairs at the end of a run. The first of each began at home."""

    seen: Floats  # (look, row, member), with all the first ones first
    spread: Floats  # (component, 1): that at home; inf for a component that is not slow
    distances: Floats  # within each pair
    gaps: Floats  # the same by component, in units of the spread
    has_moved: Array  # whether the second rests elsewhere
    places: Floats  # where those do, as (component, member)


def lengths(vectors: Floats) -> Floats:
    """Of vectors as (..., component, member)."""
    return np.asarray(np.linalg.norm(vectors, axis=-2))


def shortest(pushes: Floats, spread: Floats) -> Floats | None:
    """The sizes of the components of the push that is the shortest, in units of the spread."""
    sizes = abs(pushes)
    return sizes[:, np.max(sizes / spread, axis=0).argmin()] if sizes.size else None


def nearest_barrier(pushes: Floats, twins: Twins, is_pushed: Array | bool) -> Floats | None:
    """The shortest push after which the drift has carried a member on, to another well."""
    sizes = pushes / twins.spread
    is_across = (abs(twins.gaps) > FAR) & (abs(sizes) > FAR / 2)
    is_carried_on = is_across & (twins.gaps / sizes > _REPELLED)
    # Among many components, the few that cross are outweighed by those that fall back.
    is_singly = is_carried_on.sum(axis=0) > is_across.sum(axis=0) / 2
    is_repelled = is_singly | (twins.distances > _REPELLED * lengths(pushes))
    is_repelled &= is_across.any(axis=0)  # after a shorter push, the member left by itself
    chosen = np.flatnonzero(is_pushed & twins.has_moved & is_repelled)
    ways = abs(pushes[:, chosen])
    for way, k in zip(ways.T, chosen, strict=True):
        if len(way) > MANY and is_singly[k]:  # the others need not have gone so far
            usual = np.median(abs(sizes[is_carried_on[:, k], k]))
            way[:] = np.minimum(way, usual * twins.spread[:, 0])
    return shortest(ways, twins.spread)


def spans_between(values: Floats) -> Floats:
    """How far the means and variances differ between wells, where that is beyond doubt.

    The values are (look, component, member), and the first half of the members are at home. The
    noise of a member's statistics is found from the early and the late half of its looks.
    """
    halves = np.split(values, 2)
    early, late = np.ma.masked_invalid(np.stack([np.mean(halves, 1), np.var(halves, 1)], axis=1))
    both = (early + late) / 2
    noise = ((early - late) ** 2).mean(axis=-1) ** 0.5 / 2
    noise += RESOLUTION * abs(early[:1]).max(axis=-1) ** [[1], [2]]
    # A member in another well differs in both halves of its time.
    lasting = np.ma.minimum(early, late).max(axis=-1) - np.ma.maximum(early, late).min(axis=-1)
    is_lasting = lasting > 2 * FAR * noise
    # A smaller difference shows only in the mean over many members.
    at_home, elsewhere = np.split(both, 2, axis=-1)
    pooled = abs(elsewhere.mean(axis=-1) - at_home.mean(axis=-1))
    is_shifted = pooled > 2 * FAR * noise / np.sqrt(both.shape[-1])
    spans = is_lasting * both.ptp(axis=-1) + ~is_lasting * is_shifted * 2 * pooled
    return np.asarray(spans.filled(0.0))
