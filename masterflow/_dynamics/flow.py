"""The flow ds/dt = f(s) of a mean field, inside its walls."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy

from masterflow._dynamics.mean_field import MeanField
from masterflow._numerics.arrays import Floats

MOST_DENSE = 2_000  # components whose Jacobian is held and factorised
_HUGE = 1e150  # a state beyond this has blown up: its square nearly overflows
_ROUNDING = 1e-14  # of a mean of Q, as a share of the typical size

# These were found by trial.
SOLVER_SHARE = 0.01  # of `Problem.tolerance`, which the solver may use up
_START_SHARE = 1e-6  # a component is followed to this share of its start, however small
_LEAST_ATOL = 1e-200
_SAMPLING_SHARE = 1e-3  # of a sampled average's error; a tighter rtol would follow its noise
_QUADRATURE_SHARE = 0.1  # of any average's error, where the problem has a tolerance
_LEAST_TOLERANT_RTOL = 1e-7


class BlowUp(Exception):
    """The flow left the finite numbers."""


def flow(
    field: MeanField,
    start: Floats,
    speeds: Callable[[float], Floats],
    end: float,
    rtol: float,
    atol: float,
    pinned: Callable[[float, Floats], Floats] = lambda _, state: state,
) -> Iterator[Any]:
    """Solve ``ds/dt = speeds(t) * f(pinned(t, s))``; yield SciPy's solver after each step."""

    def velocity(time: float, state: Floats) -> Floats:
        return speeds(time) * field.drift(pinned(time, state), held)

    def slope(time: float, state: Floats) -> Floats:
        state = pinned(time, state)
        is_held = held.any(axis=0) & (field.drift(state, held) == 0)
        rates = np.where(is_held, 0.0, speeds(time))
        return np.asarray(np.nan_to_num(rates[:, None] * field.slope_beside(state)))

    time = 0.0
    state = field.clip(start)
    options = _tolerances(field, state, rtol, atol)
    # LSODA turns implicit where the flow is stiff. Radau takes over if it fails.
    methods: list[Any] = [scipy.integrate.LSODA, scipy.integrate.Radau]
    if len(state) > MOST_DENSE:
        methods = [scipy.integrate.RK45]
    elif field.average.sums or field.average.has_series:  # differences fail beside a tiny state
        options["jac"] = slope
    for method in methods:
        begin = functools.partial(method, velocity, t_bound=end, **options)
        held = field.problem.touches(state)
        solver = begin(time, state)
        while solver.status == "running" and _try_step(solver):
            if not abs(solver.y).max() < _HUGE or solver.t == time:
                break
            time = solver.t
            state = field.clip(solver.y)
            yield solver
            # The drift jumps at a wall, and a solver that remembers that creeps for ever.
            touched = field.problem.touches(state)
            if time < end and (touched != held).any():
                held = touched
                solver = begin(time, state)
        if time == end:
            return
        if abs(solver.y).max() >= _HUGE:
            break
    raise BlowUp


def _tolerances(field: MeanField, start: Floats, rtol: float, atol: float) -> dict[str, Any]:
    """The solver's: tight enough for a small start, and no tighter than the average deserves."""
    average = field.average
    floor = field.absolute(atol)
    # A start far below the tolerance may yet grow, as beside an unstable point.
    floor = np.where(start, np.clip(_START_SHARE * abs(start), _LEAST_ATOL, floor), floor)
    if average.sums and average.choice.is_sampled:
        rtol = max(rtol, _SAMPLING_SHARE * average.error)
    if tolerance := field.problem.tolerance:
        floor = np.maximum(floor, _ROUNDING * field.sizes)  # what is 0 by symmetry starts as that
        allowed = min(_QUADRATURE_SHARE * average.error, SOLVER_SHARE * tolerance)
        rtol = max(rtol, allowed, _LEAST_TOLERANT_RTOL)
    return {"rtol": rtol, "atol": floor}


class _Failures(dict[int, str]):
    """In place of LSODA's table of messages, so that a failure raises and does not warn.

    SciPy has no option for that, and `warnings.catch_warnings` is not safe on threads. If SciPy
    moves the table, the only harm is its warning.
    """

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
