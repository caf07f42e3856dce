"""The stationary law and the first passage, in a window that grows until it does not matter."""

import numpy as np

from masterflow._errors import ConvergenceError
from masterflow._grids.bounds import check_wells, require_one_well
from masterflow._grids.point_masses import with_passage
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.absorption import Escape, escape, limit_law, stopped
from masterflow._numerics.chains.stepping import power_of
from masterflow._problem import Diagnostic, Law, Passage
from masterflow._problem.lags import with_autocovariance
from masterflow._propagators.exact_piecewise.readout import LatticeAnswer, read_out
from masterflow._propagators.exact_piecewise.sites import FEW_SITES, ROUNDING, Explorer, Sites
from masterflow._propagators.exact_piecewise.transient import LatticeWalk

# The quasi-potential at the edge of the first window, by dimension: about -log of the mass that may
# be held there.
_FIRST_HEIGHTS = {1: 240.0, 2: 36.0}
_FIRST_HEIGHT = 30.0  # in more dimensions
_SAME = 1e-14  # a relative difference that is rounding
# The rest were found by trial.
_DIRECTIONS = 8  # jumps, along which wells are sought
_WIDE = 200_000  # sites
_FAST = 4  # the factor by which the held mass has to fall from one wide window to the next
_SLOW = 1.2  # the same for any window, where the drift runs off
_ESCAPING = 1e-6  # with less held mass, the law before that escape is given
_FLAT = 1e-9  # a relative change of the visits to the edge that counts as none


class LatticeLongRun:
    """A model with constant gains. The first window holds all wells of its drift."""

    def __init__(self, explorer: Explorer) -> None:
        self.explorer = explorer
        self.request = explorer.request
        self.start = explorer.initial
        explorer.begin(self.start, 0)
        self.potential = explorer.potential()
        some = explorer.jumps[:: len(explorer.jumps) // _DIRECTIONS + 1]
        directions = np.unique(np.vstack([some, -some]), axis=0)
        self.wells, self.runs_off = self.potential.wells(self.start.likeliest, directions)
        require_one_well(self.request, self.wells)
        height = _FIRST_HEIGHTS.get(explorer.dimension, _FIRST_HEIGHT)
        if_flat = 64 if explorer.problem.size < 3 else 2  # strides
        explorer.cover(
            self.potential.extent(np.clip(self.wells, *explorer.bounds), height, if_flat)
        )
        self._held: list[float] = []  # at the free sides, in each window so far

    def _answer(self, law: Law, sites: Sites, leak: float) -> LatticeAnswer:
        if sites.held.nnz:  # or the lattice ends by itself, and nothing lies beyond it
            found = check_wells(self.request, self.wells, self.explorer.bounds, self.runs_off)
            law = law.noting(*found)
        return LatticeAnswer(law, sites, leak)

    def _require_progress(self, held: Floats, sites: Sites, verdict: str) -> None:
        """Give up if wider windows do not hold less."""
        now = float(held @ self.explorer.is_free)
        self._held.append(now)
        if len(self._held) < 3:
            return
        before = self._held[-2]
        is_escaping = self.runs_off and now > max(before / _SLOW, _ESCAPING)
        if is_escaping or (sites.count > _WIDE and now > max(before / _FAST, ROUNDING)):
            raise ConvergenceError(
                f"On {sites.count:,} sites the edge still holds {now:.2g} of the mass. {verdict}"
            )

    def stationary(self) -> LatticeAnswer:
        """Its leak is the mass that is held in a step, or on the way to the stationary law."""
        verdict = "There is no stationary law, or it has a heavy tail. Use evolve, or a Box."
        while True:
            sites = self.explorer.sites(self.start).without_dead_ends()
            distance = abs(sites.states.T - self.wells[0]).sum(axis=1)
            mass, visits = limit_law(sites.moves, sites.places, sites.mass, -distance)
            in_a_step = mass @ sites.held
            held = in_a_step + np.minimum(visits @ sites.held, 1.0)
            self._require_progress(held, sites, verdict)
            if not self.explorer.grow(held, sites):
                law = read_out(self.request, [(sites, (mass, in_a_step.sum()))])
                return self._answer(self._with_lags(law, sites, mass), sites, held.sum())

    def _with_lags(self, law: Law, sites: Sites, mass: Floats) -> Law:
        request = self.request
        if request.lags is None:
            return law
        d = np.where(mass[:, None] > 0, request.measure(sites.states).T - law.mean, 0.0)
        advance = power_of(sites.moves.T.tocsr())
        partners = request.quantities.partners
        return with_autocovariance(law, request.lags, partners, d, mass[:, None] * d, advance)

    def _wanders_for_ever(self, visits: list[Floats], sites: Sites) -> bool:
        """Whether a walk on a line has no drift on an open side, so that its mean time is infinite.

        Then the edge there has the same ``visits`` in each window, however far out it is put.
        """
        explorer = self.explorer
        if len(visits) < 3 or sites.count < FEW_SITES or explorer.dimension != 1:
            return False
        side = visits[-1].argmax()
        is_flat = np.ptp(visits[-3:], axis=0)[side] < _FLAT * visits[-1][side]
        outwards = explorer.stride if side >= explorer.problem.size else -explorer.stride
        far = self.start.likeliest + np.geomspace(sites.count, 1e15, 64)[:, None] * outwards
        mean, square = self.potential.step(far)
        is_open = explorer.is_free[side] and self.potential.is_open(far).all()
        return bool(is_flat and is_open and (abs(mean) <= _SAME * np.sqrt(square)).all())

    def _escape(self) -> tuple[Sites, Escape, float]:
        """With the share of the steps in which a move is held."""
        explorer = self.explorer
        verdict = "The mean passage time is infinite, or nearly so. Bound each side in leaves."
        probability = np.inf
        at_edges = []
        while True:
            sites = explorer.sites(self.start)
            # Where the drift runs off, what reaches a free side does not come back.
            is_lost = (sites.held @ explorer.is_free > 0) & self.runs_off
            result = escape(
                stopped(sites.moves, is_lost), sites.places, sites.mass, ~sites.is_inside
            )
            held = result.visits @ sites.held / max(result.visits.sum(), 1.0)
            if np.isfinite(result.mean):
                at_edges.append(result.visits @ sites.held)
                if self._wanders_for_ever(at_edges, sites):
                    return sites, result._replace(mean=np.inf, variance=np.inf), 0.0
                self._require_progress(held, sites, verdict)
                goes_on = explorer.grow(held, sites)
            else:  # whatever stays for ever might leave in a wider window
                has_changed = abs(result.probability - probability) > _SAME * result.probability
                probability = result.probability
                is_open = has_changed or (not probability and sites.count <= _WIDE)
                goes_on = is_open and explorer.grow(sites.held.sum(axis=0) > 0, sites)
            if not goes_on:
                return sites, result, held.sum()

    def first_passage(self) -> LatticeAnswer:
        """The survival curve comes from a walk, in a window of its own."""
        sites, result, held = self._escape()
        with np.errstate(invalid="ignore"):
            law = read_out(self.request, [(sites, (result.arrival / result.arrival.sum(), held))])
        if np.isinf(result.variance) and np.isfinite(result.mean):
            message = "The variance of the passage time is too large for a floating-point number."
            law = law.noting(Diagnostic("overflow", message))
        walk = LatticeWalk(self.explorer)
        curve = ((mass @ own.is_inside, leaked) for own, (mass, leaked) in walk.rows())
        law = with_passage(
            law, Passage(result.mean, result.variance, result.probability), held, curve
        )
        return self._answer(law, sites, max(held, walk.leak))
