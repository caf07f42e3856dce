"""The law on the lattice, step by step."""

from collections.abc import Callable, Iterator

import attrs
import numpy as np

from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.chains.stepping import Stepper
from masterflow._problem import Problem
from masterflow._propagators.exact_piecewise.sites import Atoms, Explorer, Sites
from masterflow._propagators.exact_piecewise.window import Window, negligible

MAX_STAIRS = 200
_FORGOTTEN = 1e-30  # a site with less mass does not pass to a finer lattice


def stairs(problem: Problem, last: int) -> Integers | None:
    """The steps at which the gains take new values; None if there are too many."""
    starts, before = [np.zeros(1, np.int64)], problem.gains(np.zeros(1, int))
    for steps, _ in problem.clocks(last) if None in problem.rates else ():
        gains = problem.gains(steps - 1)
        starts.append(steps[np.diff(gains, axis=0, prepend=before).any(axis=1)] - 1)
        if sum(map(len, starts)) > MAX_STAIRS:
            return None
        before = gains[-1:]
    return np.concatenate(starts)


@attrs.define
class _Walk:
    """The law at one step, on one stair."""

    explorer: Explorer
    window: Window
    sites: Sites = attrs.field(init=False)
    stepper: Stepper = attrs.field(init=False)
    mass: Floats = attrs.field(init=False)

    def settle(self, atoms: Atoms) -> None:
        self.sites = self.explorer.sites(atoms, self.window.low, self.window.high)
        self.stepper, self.mass = Stepper(self.sites.matrix, self.sites.held), self.sites.atoms.mass

    def atoms(self, least: float) -> Atoms:
        return attrs.evolve(self.sites.atoms, mass=self.mass).where(self.mass > least)

    def advance(self, count: int) -> Floats:
        """Take steps, in a window that grows as it must. Returns the mass held at each side."""
        while True:
            mass, held = self.stepper.advance(self.mass, count)
            if not self.window.grow(held > negligible(len(mass)), self.explorer.stride):
                self.mass = mass
                return held
            self.settle(self.atoms(0.0))


def _first_window(explorer: Explorer, start: Atoms, window: Window, steps: int) -> Window:
    """Growing is cheap in one or two dimensions. In more, a good guess saves many searches."""
    stride, centre = explorer.stride, start.likeliest
    margin = {1: 64, 2: 8}.get(moving := int(np.count_nonzero(stride)), 1) * stride
    low, high = start.states.min(axis=1) - margin, start.states.max(axis=1) + margin
    if moving > 2:
        potential = explorer.potential()
        near, far = potential.extent(centre[None], 30.0, otherwise=steps)
        _, (square,) = potential.field(centre[None])
        reach = np.minimum(steps * stride, 8 * np.sqrt(steps * square))
        low = np.minimum(low, np.maximum(near, centre - reach))
        high = np.maximum(high, np.minimum(far, centre + reach))
    return window.covering(low, high)


def walk(
    explorers: Callable[[int], Explorer],
    start: Atoms,
    window: Window,
    steps: Integers,
    changes: Integers,
) -> Iterator[tuple[Sites, Floats, float, float]]:
    """At each step: the sites, their mass, and the mass held in the last step and in all."""
    now, total, held, wanted = 0, 0.0, 0.0, iter(steps.tolist())
    step: int | None = next(wanted)
    for end in [*changes[1:].tolist(), int(steps[-1])]:
        explorer = explorers(now)
        explorer.look_from(start)
        state = _Walk(explorer, _first_window(explorer, start, window, end - now))
        state.settle(start)
        while True:
            if now == step:
                yield state.sites, state.mass, held, total
                step = next(wanted, None)
            if now == end or step is None:
                break
            # A stretch that overruns the window is done again, so it is kept short.
            count = max(min(step - now - 1, end - now, max(now // 2, 16)), 1)
            state.stepper.require_time(end - now)
            held = float(state.advance(count).sum())
            now, total = now + count, total + held
        start = state.atoms(_FORGOTTEN)
