"""The stationary law and the first passage, in a window that grows until it does not matter."""

from collections.abc import Iterator

import numpy as np

from masterflow._errors import ConvergenceError
from masterflow._grids.bounds import check_wells_outside
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.absorption import Escape, escape, limit_law
from masterflow._problem import Diagnostic
from masterflow._propagators.exact_piecewise.sites import Atoms, Explorer, Sites
from masterflow._propagators.exact_piecewise.window import Window, negligible

_FIRST_HEIGHT = {1: 240.0, 2: 36.0}  # by the number of moving components; or else 30
_FAR = 2_000  # sites, past which the exit has no effect on the walk
_WIDE = 200_000  # sites, from which on the held mass has to fall fast


class LongRun:
    """A model with constant gains, surveyed."""

    def __init__(self, explorer: Explorer, start: Atoms, window: Window) -> None:
        self.explorer, self.start = explorer, start
        explorer.look_from(start)
        potential, stride = explorer.potential(), explorer.stride
        some = explorer.jumps[:: len(explorer.jumps) // 8 + 1]
        directions = np.unique(np.vstack([some, -some]), axis=0)
        self.wells, self.runs_off = potential.wells(start.likeliest, directions)
        within = np.clip(self.wells, window.low, window.high)
        self._unseen = self.wells[(within != self.wells).any(axis=1)]
        height = _FIRST_HEIGHT.get(int(np.count_nonzero(stride)), 30.0)
        low, high = potential.extent(within, height, otherwise=64 if len(stride) < 3 else 2)
        low = np.minimum(low, start.states.min(axis=1) - stride)
        self.window = window.covering(low, np.maximum(high, start.states.max(axis=1) + stride))
        self._held: list[float] = []  # at the free ends, in each window so far

    def _sites(self) -> Sites:
        return self.explorer.sites(self.start, self.window.low, self.window.high)

    def _grow(self, held: Floats, sites: Sites) -> bool:
        """Widen the window where it holds too much. Returns whether it did."""
        return self.window.grow(held > negligible(sites.count), self.explorer.stride)

    def check(self, sites: Sites) -> Iterator[Diagnostic]:
        """What lies beyond the last window."""
        if sites.held.nnz:
            yield from check_wells_outside(self._unseen)
        if sites.held.nnz and self.runs_off and self.explorer.request.verb == "stationary":
            message = (
                "Beyond a barrier the drift runs off for ever, so this law is only metastable."
            )
            yield Diagnostic("metastable", message)

    def _require_progress(self, held: Floats, sites: Sites, verdict: str) -> None:
        self._held.append(now := float(held @ self.window.is_free))
        if len(self._held) < 3:
            return
        is_hopeless = self.runs_off and now > max(self._held[-2] / 1.2, 1e-6)
        if is_hopeless or (sites.count > _WIDE and now > max(self._held[-2] / 4, 1e-16)):
            raise ConvergenceError(
                f"On {sites.count:,} sites the edge still holds {now:.2g} of the mass. {verdict}"
            )

    def stationary(self) -> tuple[Sites, Floats, float]:
        """The sites, their law, and the mass that is held in a step or on the way there."""
        while True:
            sites = self._sites().without_dead_ends()
            distance = abs(sites.atoms.states.T - self.wells[0]).sum(axis=1)
            law, visits = limit_law(sites.moves, sites.places, sites.atoms.mass, -distance)
            held = law @ sites.held + np.minimum(visits @ sites.held, 1.0)
            verdict = "There is no stationary law, or it has a heavy tail. Use evolve, or a Box."
            self._require_progress(held, sites, verdict)
            if not self._grow(held, sites):
                break
        return sites, law, float(held.sum())

    def _wanders_for_ever(self, visits: list[Floats], sites: Sites) -> bool:
        """Whether a walk on a line has no drift on an open side, so that its mean time is infinite.

        Then every site there is visited equally often, however far out the edge is put.
        """
        explorer, problem = self.explorer, self.explorer.problem
        if len(visits) < 3 or sites.count < _FAR or np.count_nonzero(explorer.stride) != 1:
            return False
        side, is_flat = visits[-1].argmax(), np.ptp(visits[-3:], axis=0) < 1e-9 * visits[-1]
        outwards = explorer.stride * (1 if side >= problem.size else -1)
        far = self.start.likeliest + np.geomspace(sites.count, 1e15, 64)[:, None] * outwards
        is_open = (far >= problem.low).all() and (far <= problem.high).all()
        mean, square = explorer.potential().field(far)
        is_open = (
            is_open and explorer.request.is_inside(far.T, 0.0).all() and self.window.is_free[side]
        )
        return bool(is_flat[side] and is_open and (abs(mean) <= 1e-14 * np.sqrt(square)).all())

    def passage(self) -> tuple[Sites, Escape, float]:
        """The sites, the escape, and the share of the steps in which a move is held."""
        before = np.inf
        at_edges: list[Floats] = []
        while True:
            sites = self._sites()
            # Where the drift runs off, what reaches a free end does not come back.
            is_lost = (sites.held @ (1.0 * self.window.is_free) > 0) & self.runs_off
            moves = sites.moves.multiply(~is_lost[:, None]).tocsr()
            moves.eliminate_zeros()
            result = escape(moves, sites.places, sites.atoms.mass, ~sites.is_inside)
            held = result.visits @ sites.held / max(result.visits.sum(), 1.0)
            wanted = held
            if np.isinf(result.mean):  # whatever stays for ever might leave in a wider window
                if abs(result.probability - before) <= 1e-14 * result.probability and (
                    result.probability or sites.count > _WIDE
                ):
                    break
                before, wanted = result.probability, 1.0 * (sites.held.sum(axis=0) > 0)
            elif self._wanders_for_ever(at_edges := [*at_edges, result.visits @ sites.held], sites):
                return sites, result._replace(mean=np.inf, variance=np.inf), 0.0
            else:
                verdict = (
                    "The mean passage time is infinite, or nearly so. Bound each side in leaves."
                )
                self._require_progress(held, sites, verdict)
            if not self._grow(wanted, sites):
                break
        return sites, result, float(held.sum())
