"""Many steps at once, where the moments change slowly.

A step y <- y + f(y, n) is then the ODE dy/dn = f, to a relative error of about 1 / n. The leading
modes make it stiff, so it takes an implicit method. Its Jacobian has a block for each mode, and a
border for the sums and the small parts.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from masterflow._cost import in_numpy, spend
from masterflow._modes.recursion import Recursion
from masterflow._modes.stepping import Setting, Stepper
from masterflow._numerics.arrays import Floats, Integers

_TOLERANCE = 1e-5
_MOST_CHANGES = 300  # for one stretch; a shorter one is tried after so many
_DIFFERENCE = 1e-6  # of a moment's scale, for the Jacobian
_NO_RECORDS = np.zeros(0, int)


def cost_of(recursion: Recursion) -> float:
    """Roughly that of one member's stretch."""
    return in_numpy(12_000, 0) + in_numpy(
        1_500, recursion.mode.size * len(recursion.modes.inputs) ** 2
    )


def _factored(matrix: Any, inner: int) -> Callable[[Floats], Floats]:
    """Its solver, through the Schur complement of the blocks. The border would fill a plain LU."""
    blocks = scipy.sparse.linalg.splu(matrix[:inner, :inner], "NATURAL")
    right = blocks.solve(matrix[:inner, inner:].toarray())
    below, corner = np.hsplit(matrix[inner:].toarray(), [inner])
    inverse = np.linalg.inv(corner - below @ right)

    def solve(vector: Floats) -> Floats:
        top = blocks.solve(vector[:inner])
        border = inverse @ (vector[inner:] - below @ top)
        return np.append(top - right @ border, border)

    return solve


class LongSteps:
    """For one member. The ODE's variables are the modes' moments, and then the other numbers."""

    def __init__(self, stepper: Stepper, setting: Setting, member: int) -> None:
        self._stepper = stepper
        self._held = setting.rows()[member]
        self._shifts = setting.shifts[member]
        self._order = np.r_[stepper.modes, stepper.small, stepper.sums]

    def _stepped(self, n: float, variables: Floats) -> Floats:
        """The states after one step, from rows of variables."""
        stepper = self._stepper
        size = stepper.sums.stop
        carried = np.zeros((len(variables), size + len(self._held)))
        carried[:, self._order] = variables
        carried[:, size:] = self._held
        drivers = stepper.recursion.drivers_at(int(n) + np.arange(3))
        stepper.advance(carried, drivers[:2] + n % 1 * np.diff(drivers, axis=0), _NO_RECORDS)
        spend(in_numpy(30, 0) + in_numpy(20, carried.size))
        return carried[:, :size]

    def _change(self, n: float, variables: Floats) -> Floats:
        return np.asarray(self._stepped(n, variables[None])[0, self._order] - variables)

    def _scales(self, variables: Floats) -> Floats:
        """Of a mean, its size and its deviation; of a covariance, the two deviations."""
        stepper = self._stepper
        r = stepper.recursion
        modes, small, sums = np.split(
            variables, np.cumsum([len(r.modes.inputs) * stepper.size, len(r.small.inputs)])
        )
        scales = []
        for own, moments in [(r.modes, modes.reshape(-1, stepper.size)), (r.small, small[:, None])]:
            spread = np.sqrt(abs(moments[own.count : 2 * own.count]))
            size = abs(moments[: own.count]) + spread
            spread = spread + 1e-5 * size
            scales += [*size, *(spread[j] * spread[k] for j, k in own.pairs)]
        scales.append(abs(sums) + 1e-3 * abs(sums).max(initial=0))
        return np.asarray(np.concatenate(scales) + 1e-100)

    def _jacobian(self, n: float, variables: Floats) -> Any:
        """One moment of all modes is moved at once, since they meet only in the sums."""
        stepper = self._stepper
        r = stepper.recursion
        size = stepper.size
        moments = len(r.modes.inputs)
        inner = moments * size
        groups = np.append(np.arange(inner) // size, moments + np.arange(len(variables) - inner))
        steps = _DIFFERENCE * self._scales(variables)
        is_moved = groups == np.arange(-1, groups[-1] + 1)[:, None]
        states = self._stepped(n, variables + is_moved * steps)
        changes = states[1:, self._order] - states[0, self._order]

        # The rows of the sums need each mode's own term.
        numbers = stepper.numbers(states[0], self._shifts, r.drivers_at(np.array([int(n)]))[0])
        terms = stepper.terms(numbers, stepper.moments(states[: moments + 1]).swapaxes(0, 1))
        of_sums = (terms[: len(r.sums), 1:] - terms[: len(r.sums), :1]).reshape(len(r.sums), inner)
        columns = np.arange(inner).reshape(moments, 1, size)
        places = np.broadcast_arrays(columns.swapaxes(0, 1), columns)
        blocks = scipy.sparse.coo_array(
            (changes[:moments, :inner].ravel(), [x.ravel() for x in places])
        )
        below = np.vstack([np.zeros((len(r.small.inputs), inner)), of_sums])
        left = scipy.sparse.vstack([blocks, scipy.sparse.coo_array(below)])
        whole = scipy.sparse.hstack([left, scipy.sparse.coo_array(changes[moments:].T)], "csc")
        spend(in_numpy(100, whole.nnz))
        return whole @ scipy.sparse.diags_array(1 / steps) - scipy.sparse.eye_array(len(steps))

    def advance(self, state: Floats, first: int, steps: Integers) -> Floats | None:
        """The states at some later steps, as (step, entry); None if the ODE gives up."""
        start = state[self._order]
        if not np.isfinite(start).all():
            return None
        span = steps[-1] - 1 - first  # the kernel takes the last step, and finds the observables
        radau: Any = scipy.integrate.Radau  # its annotations allow only its own linear algebra
        solver = radau(
            self._change,
            first,
            start,
            first + span,
            jac=self._jacobian,
            first_step=span,
            rtol=_TOLERANCE,
            atol=_TOLERANCE * self._scales(start),
        )
        modes = self._stepper.modes
        solver.lu = functools.partial(_factored, inner=modes.stop - modes.start)
        solver.solve_lu = operator.call
        states = []
        for n in (steps - 1).tolist():
            while solver.t < n or solver.t_old is None:
                try:
                    if solver.nfev > _MOST_CHANGES or solver.step():  # it returns any failure
                        return None
                except (RuntimeError, np.linalg.LinAlgError):  # a matrix is singular, or NaN
                    return None
            states.append(self._stepped(n, solver.dense_output()(n)[None]))
        return np.vstack(states)
