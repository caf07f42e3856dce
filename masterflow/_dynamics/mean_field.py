"""The mean field f(s) = E Q(s, x): its flow, and the point at which that comes to rest."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy

from masterflow._averaging import average
from masterflow._errors import ConvergenceError
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.taylor import nudged
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem

HUGE = 1e150  # a state beyond this has blown up: its square overflows
_ALIKE = 1e3  # components within this factor of one another can share their tolerances
_MOST_STEPS_TO_REST = 30_000
MOST_DENSE = 2_000  # components whose Jacobian is held and factorised


class BlowUp(Exception):
    """The flow left the finite numbers at ``time``."""

    def __init__(self, time: float) -> None:
        self.time = time


def start_point(problem: Problem) -> Floats:
    """The start of a model whose start is not random."""
    program = problem.start_graph.program
    return np.asarray(evaluate_rows(program, np.zeros((1, program.sizes[0])))[0])


class MeanField:
    """The drift of a model, held inside its walls."""

    def __init__(self, problem: Problem, near: Floats, derivatives: int = 0) -> None:
        self.problem, self._near = problem, near
        self.average = average(problem.summand, 1, near[None], [derivatives])
        if not np.isfinite(self.drift(near)).all():
            raise ConvergenceError(
                f"The mean of Q is not finite at the state {brief(near)}: the rule gives inf or "
                "NaN for some datum there. Guard its divisions and logarithms."
            )

    @property
    def rough(self) -> "MeanField":
        """For slopes and for estimates of an error, where the problem's tolerance allows it."""
        if not self.problem.tolerance:
            return self
        other = copy.copy(self)
        other.average = self.average.rougher()
        return other

    def bias(self, state: Floats) -> Floats:
        """An error of the drift, of the kind and size that its quadrature makes."""
        if (rough := self.rough.average) is self.average:
            return np.zeros(len(state))
        point = self.clip(state)[None]
        gap = (rough.mean(point) - self.average.mean(point))[0]
        size = np.max(abs(gap) / (rough.mean(point, absolute=True)[0] + 1e-300))
        return np.asarray(gap * min(3 * self.average.error / (size + 1e-300), 1))

    @functools.cached_property
    def sizes(self) -> Floats:
        """A typical size of each component: that of its start, or of what Q adds in unit time."""
        near = self.clip(self._near)
        sizes = np.fmax(abs(near), self.average.mean(near[None], absolute=True)[0])
        for _ in range(2 * (not sizes.all())):  # a component that rests may be moved by the others
            moved = self.average.mean(self.clip(near + sizes / 3)[None], absolute=True)[0]
            sizes = np.where(sizes > 0, sizes, moved)
        return np.where(sizes > 0, sizes, sizes.max() or 1.0)

    @property
    def scale(self) -> float:
        """The size of a state, for where the state itself is 0."""
        start = abs(self._near / self.units(self._near)).max()
        return float(start if start > 1e-6 * self.sizes.max() else self.sizes.max())

    def units(self, state: Floats) -> Floats:
        """Units, 1 at most, in which the components are of like size near a state."""
        sizes = np.maximum(abs(state), self.sizes)
        if not _ALIKE * sizes.min() < sizes.max() < np.inf:
            return np.ones(len(state))
        return np.asarray(2 ** np.round(np.log2(sizes / sizes.max())))

    def length(self, state: Floats, least: float = 0.0) -> Floats:
        """The size of a whole state, in the units of each component."""
        units = self.units(state)
        return np.asarray(units * max(abs(state / units).max(), least))

    def clip(self, state: Floats) -> Floats:
        """The nearest state inside the walls."""
        return np.minimum(np.maximum(state, self.problem.low), self.problem.high)

    def drift(self, state: Floats, held: Array | bool = False) -> Floats:
        """f(s), less what pushes into a wall that is touched or ``held``."""
        return self.problem.projected(self.average.mean(self.clip(state)[None])[0], state, held)

    def jacobian(self, state: Floats) -> Floats:
        """That of f, at the nearest state inside the walls. It is NaN at a corner."""
        return np.asarray(self.rough.average.jacobian(self.clip(state)[None])[0])

    def slope_beside(self, state: Floats) -> Floats:
        """As `jacobian`, but at a corner that of one side, which will do for a search."""
        jacobian = self.jacobian(state)
        for side in (1, -1):
            if np.isnan(jacobian).any():
                jacobian = np.where(
                    np.isnan(jacobian), self.jacobian(nudged(state, side)), jacobian
                )
        return jacobian

    def flow(
        self,
        start: Floats,
        speeds: Callable[[float], Floats],
        end: float,
        rtol: float,
        atol: float,
        pinned: Callable[[float, Floats], Floats] = lambda _, state: state,
    ) -> Iterator[Any]:
        """Solve ``ds/dt = speeds(t) * f(pinned(t, s))``; yield the solver after each step."""

        def velocity(time: float, state: Floats) -> Floats:
            return speeds(time) * self.drift(pinned(time, state), held)

        def slope(time: float, state: Floats) -> Floats:
            state = pinned(time, state)
            is_held = held.any(axis=0) & (self.drift(state, held) == 0)
            rates = np.where(is_held, 0.0, speeds(time))
            return np.asarray(np.nan_to_num(rates[:, None] * self.slope_beside(state)))

        # LSODA turns implicit where the flow is stiff. Radau takes over if it fails.
        time, state = 0.0, self.clip(start)
        # A start far below the tolerance may yet grow, as beside an unstable point.
        least = atol * np.minimum(self.sizes, 1.0)
        floor: Any = np.where(state != 0, np.clip(1e-6 * abs(state), 1e-200, least), least)
        methods: list[Any] = [scipy.integrate.LSODA, scipy.integrate.Radau]
        if len(state) > MOST_DENSE:
            methods = [scipy.integrate.RK45]
        elif self.average.sums:
            methods = [functools.partial(method, jac=slope) for method in methods]
        if self.average.sums and self.average.choice.is_sampled:  # more would follow the noise
            rtol = max(rtol, self.average.error / 1000)
        if self.problem.tolerance:  # a component that is 0 by symmetry starts as rounding
            floor = np.maximum(floor, 1e-14 * self.sizes)
            rtol = max(rtol, min(self.average.error / 10, self.problem.tolerance / 100), 1e-7)
        for method in methods:
            begin = functools.partial(method, velocity, t_bound=end, rtol=rtol, atol=floor)
            held = self.problem.touches(state)
            solver = begin(time, state)
            while solver.status == "running" and _try_step(solver):
                if not abs(solver.y).max() < HUGE or solver.t == time:
                    break
                time, state = solver.t, self.clip(solver.y)
                yield solver
                # The drift jumps at a wall, and a solver that remembers that creeps for ever.
                if time < end and (self.problem.touches(state) != held).any():
                    held = self.problem.touches(state)
                    solver = begin(time, state)
            if time == end:
                return
            if abs(solver.y).max() >= HUGE:
                break
        raise BlowUp(time)

    def newton(self, state: Floats) -> tuple[Floats, bool]:
        """Newton's step towards f = 0 within the walls, and whether it would cancel all of f."""
        state, drift = self.clip(state), self.drift(state)
        on_wall = (state == self.problem.low) | (state == self.problem.high)
        free = np.flatnonzero(~on_wall | (drift != 0))
        step = np.zeros(len(state))
        if not drift.any():
            return step, True
        jacobian = self.slope_beside(state)[np.ix_(free, free)]
        if not (np.isfinite(jacobian).all() and np.isfinite(drift).all()):
            return step, False
        scaled = jacobian * (units := self.units(state)[free])
        rows = np.where(scaled.any(axis=1), abs(scaled).max(axis=1), 1.0)
        step[free] = units * np.linalg.lstsq(scaled / rows[:, None], -drift[free] / rows, 1e-13)[0]
        size = self.average.mean(state[None], absolute=True)[0, free]
        rounding = 1e-13 * (size + abs(jacobian) @ abs(state[free]))
        left = abs(drift[free] + jacobian @ step[free])
        return step, bool(np.all(left <= 1e-6 * abs(drift[free]) + rounding))

    def polish(self, state: Floats) -> Floats:
        """Take Newton's steps while they shrink. Near a flat point that takes many."""
        previous, units = np.inf, self.units(state)
        for _ in range(100):
            step, _ = self.newton(state)
            if not 0 < abs(step / units).max() < previous:
                break
            state, previous = self.clip(state + step), abs(step / units).max()
        return self.clip(state)

    @np.errstate(all="ignore")
    def root_near(self, guess: Floats) -> Floats | None:
        """A fixed point, stable or not, that a search from a guess finds."""
        point = self.clip(guess)
        if not np.isfinite(self.drift(point)).all():
            return None
        units = self.units(point)
        found = scipy.optimize.root(  # type: ignore[call-overload]
            lambda x: self.drift(x) / units,
            point,
            jac=lambda x: self.slope_beside(x) / units[:, None],
            method="lm",
            options={"maxiter": 200},
        )
        point = self.polish(found.x)
        step, is_enough = self.newton(point)
        rounding = 1e-14 * (abs(self.slope_beside(point)) * self.length(point)).max(axis=1)
        if rounding.any() and (abs(self.drift(point)) <= rounding).all():
            return point
        if not is_enough or not np.all(
            abs(step) <= 1e-5 * self.length(point) + 1e-8 * np.minimum(self.sizes, 1)
        ):
            return None
        # Far out on a tail the drift is 0 only by underflow.
        size = self.average.mean(point[None], absolute=True)
        is_void = not size.any() and not self.jacobian(point).any()
        return None if is_void and abs(point).max() > 5 * (1 + abs(guess).max()) else point

    def _is_leaving(self, state: Floats, offset: Floats, speeds: Floats) -> bool:
        """Whether the offset from a fixed point has a part that grows, beyond rounding."""
        free = (state > self.problem.low) & (state < self.problem.high)
        units = self.units(state)
        rates = ((speeds / units)[:, None] * self.slope_beside(state) * units)[np.ix_(free, free)]
        if not rates.any() or not np.isfinite(rates).all():
            return False
        least = 1e-6 * abs(rates).max()
        _, basis, count = scipy.linalg.schur(rates.T, sort=lambda real, _: real > least)
        growing = basis[:, :count].T / units[free]
        rounding = 1e-12 * abs(growing) @ abs(state[free])
        return bool(np.any(abs(growing @ offset[free]) > rounding))

    def rest(
        self, start: Floats, speeds: Floats, rtol: float = 1e-8, atol: float = 1e-10
    ) -> Floats:
        """The fixed point that the flow reaches from ``start``."""
        point = self._flow_to_rest(start, speeds, rtol, atol)
        if self.average.refine(point[None]):
            point = self._flow_to_rest(start, speeds, rtol, atol)
        return point

    def _flow_to_rest(self, start: Floats, speeds: Floats, rtol: float, atol: float) -> Floats:
        if not self.drift(start).any():
            return self.clip(start)
        flow = self.flow(start, lambda _: speeds / speeds.max(), 1e100, rtol, atol)
        next_look, state, moves = 0.0, start, []
        fate = "drifts away for ever"
        try:
            for count, solver in enumerate(flow):
                if count > _MOST_STEPS_TO_REST:
                    fate = "keeps moving, as on a limit cycle or along a discontinuity"
                    break
                if solver.t < next_look:
                    continue
                moves.append(
                    abs(solver.y - state).max() / np.log(2 * solver.t / (next_look or solver.t))
                )
                next_look, state = 2 * solver.t, solver.y.copy()
                step, is_enough = self.newton(state)
                near = 1e-6 * self.length(state) + 100 * atol * np.minimum(self.sizes, 1.0)
                is_near = is_enough and np.all(abs(step) <= near)
                if is_near and not self._is_leaving(state, -step, speeds):
                    return self.polish(state)
                # Growth like log t, as on separable data, would only be stopped by rounding.
                if not is_near and len(moves) > 16 and np.ptp(moves[-16:]) < 0.3 * min(moves[-16:]):
                    break
        except BlowUp:
            fate = "blows up"
        raise ConvergenceError(
            f"The mean flow from {brief(start)} reaches no fixed point: it {fate} (last seen at "
            f"{brief(state)}). Use evolve to follow it."
        )


class _Failures(dict[int, str]):
    """In place of LSODA's table of messages, so that a failure raises and does not warn."""

    def get(self, *_: Any) -> Any:
        raise ValueError


@np.errstate(all="ignore")
def _try_step(solver: Any) -> bool:
    """Take one step; False if the solver gave up."""
    with contextlib.suppress(AttributeError):
        solver._lsoda_solver._integrator.messages = _Failures()
    try:
        solver.step()
    except ValueError:  # or Radau met inf or NaN
        return False
    return bool(solver.status != "failed")
