"""The law on the lattice, step by step. Each stair of the gain has a lattice of its own."""

import collections
import itertools
from collections.abc import Iterator

import attrs
import numpy as np
import scipy

from masterflow._grids.bounds import hull, with_margin
from masterflow._grids.point_masses import Row, recorded_steps
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.stepping import Stepper
from masterflow._numerics.commensurate import simple_fraction
from masterflow._problem import Problem
from masterflow._propagators.exact_piecewise.readout import LatticeAnswer, read_out
from masterflow._propagators.exact_piecewise.sites import Explorer, SiteLaw, Sites

MAX_STAIRS = 200
_FINEST = 100  # the largest denominator of the ratio of two successive gains
_FORGOTTEN = 1e-30  # a site with less mass does not pass to a finer lattice
# The first window changes only the speed. These were found by trial.
_MARGINS = {1: 64, 2: 8}  # strides around the start, by dimension
_HEIGHT = 30.0  # of the quasi-potential at its edge, in more dimensions
_SPREAD = 8  # standard deviations of a free walk, if that is less


def stairs(problem: Problem, last: int) -> list[int]:
    """The steps at which the gains take new values, from 0; none if the lattice is lost."""
    starts = [0]
    if None not in problem.rates:
        return starts
    for steps, _ in problem.clocks(last):
        gains = problem.gains(np.append(starts[-1], steps - 1))
        starts += (steps[np.diff(gains, axis=0).any(axis=1)] - 1).tolist()
        if len(starts) > MAX_STAIRS:
            return []
    gains = problem.gains(np.array(starts))
    is_moving = gains[:-1] > 0
    factors = (gains[1:][is_moving] / gains[:-1][is_moving]).tolist()
    return starts if all(simple_fraction(x).denominator <= _FINEST for x in factors) else []


def _first_box(explorer: Explorer, steps: int) -> Floats:
    """Growing is cheap in one or two dimensions. In more, a good guess saves many searches."""
    if explorer.dimension <= 2:
        margin = _MARGINS.get(explorer.dimension, 0) * explorer.stride
        return with_margin(hull(explorer.start.states.T), margin)
    centre = explorer.start.likeliest[None]
    potential = explorer.potential()
    _, square = potential.step(centre)
    reach = np.minimum(steps * explorer.stride, _SPREAD * np.sqrt(steps * square))
    return np.clip(potential.extent(centre, _HEIGHT, steps), centre - reach, centre + reach)


class LatticeWalk:
    """The law at one step, in a window that grows as it must."""

    def __init__(self, explorer: Explorer) -> None:
        self.explorer = explorer
        self.now = 0
        self.held = 0.0  # by the edge, in the last step
        self.leak = 0.0  # in all steps

    def _settle(self, law: SiteLaw) -> None:
        """Find the sites of the present window, and put this law on them."""
        self.sites = sites = self.explorer.sites(law)
        self.mass = sites.mass
        has_left = scipy.sparse.diags_array(1.0 * ~sites.is_inside)  # that stays where it is
        self._stepper = Stepper(sites.moves + has_left, sites.held)

    def _law(self, least: float) -> SiteLaw:
        return attrs.evolve(self.sites, mass=self.mass).where(self.mass > least)

    def _advance(self, stop: int, end: int) -> None:
        """To a step, on a stair with this end. The last step is taken alone, for `held`."""
        while self.now < stop:
            self._stepper.require_time(end - self.now)
            # A stretch that overruns the window is done again, so it is kept short.
            count = max(min(stop - self.now - 1, max(self.now // 2, 16)), 1)
            mass, held = self._stepper.advance(self.mass, count)
            if self.explorer.grow(held, self.sites):
                self._settle(self._law(0.0))
                continue
            self.mass = mass
            self.now += count
            self.held = float(held.sum())
            self.leak += self.held

    def rows(self) -> Iterator[tuple[Sites, Row]]:
        """At each recorded step."""
        explorer = self.explorer
        pending = collections.deque(recorded_steps(explorer.request))
        last = explorer.request.last_step
        start = explorer.initial
        for first, end in itertools.pairwise([*stairs(explorer.problem, last), last]):
            if not pending:
                return
            explorer.begin(start, first)
            explorer.cover(_first_box(explorer, end - first))
            self._settle(start)
            while pending and pending[0] <= end:
                self._advance(pending.popleft(), end)
                yield self.sites, (self.mass, self.held)
            self._advance(end, end)
            start = self._law(_FORGOTTEN)

    def evolve(self) -> LatticeAnswer:
        """The answer to that verb."""
        law = read_out(self.explorer.request, self.rows())
        return LatticeAnswer(law, self.sites, self.leak)
