"""A member's state at step 0."""

from typing import Any

import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._modes.moments import Moments
from masterflow._modes.stepping import Stepper
from masterflow._moments.start import start_moments
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import dense, sparse


def first_state(stepper: Stepper) -> Floats:
    """With its sums, but not yet its observables."""
    r = stepper.recursion
    mean, left, right, used = start_moments(r.problem, None)
    if any(x.is_sampled for x in used):
        raise UnsupportedError(
            "The moments of this random start have no formula. Give Normal or Uniform entries."
        )
    left, right = sparse(left), sparse(right)
    by_mode: Any = sum(abs(left[row]) for row in r.mode.large)
    if not r.is_exact and (by_mode != 0).sum(axis=0).max(initial=0) > 1:
        raise UnsupportedError("The entries of a random start have to be independent.")

    def rows(x: Any) -> tuple[list[Any], list[Any]]:
        """Those of a matrix that belong to the modes, and to the small parts."""
        large = [x[k] if r.mode.basis is None else r.mode.basis.T @ x[k] for k in r.mode.large]
        along = [sparse(e[None]) @ sparse(large[row]) for row, e in r.along]
        return large, [x[k] for k in r.mode.small[:, None]] + along

    def moments(own: Moments, means: list[Any], lefts: list[Any], rights: list[Any]) -> Floats:
        means = [dense(x).ravel() for x in means]
        entries = [dense((lefts[j] * rights[k]).sum(axis=1)) for j, k in own.pairs]
        return np.ravel(means + entries)

    state = np.zeros(stepper.sums.stop)
    large, small = zip(rows(mean[:, None]), rows(left), rows(right), strict=True)
    state[stepper.modes] = moments(r.modes, *large)
    state[stepper.small] = moments(r.small, *small)
    state[stepper.small][len(r.mode.small) : r.small.count] = 0  # the xi are deviations
    return add_sums(stepper, state)


def add_sums(stepper: Stepper, state: Floats) -> Floats:
    """Bring those of a first state up to date, in place."""
    r = stepper.recursion
    drivers = r.drivers_at(np.zeros(1, int))[0]
    for _ in r.sums:  # one may read an earlier one
        numbers = stepper.numbers(state, np.zeros(len(r.shifts)), drivers)
        sums = stepper.terms(numbers, stepper.moments(state))[: len(r.sums)].sum(axis=1)
        if np.array_equal(sums, state[stepper.sums]):
            break
        state[stepper.sums] = sums
    return state
