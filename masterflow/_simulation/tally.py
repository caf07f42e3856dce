"""What is kept of a set of members. Tallies add, so memory does not grow with their number."""

from typing import Any, Self

import attrs
import numpy as np

from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic
from masterflow._simulation.block import Failure
from masterflow._simulation.tails import Extremes

# Bounds on the cost of trying rare data and other wells. They were found by trial.
_WITNESSES = 16  # states that are kept of a row
_WITNESSED = 2**17  # numbers in them


def witnesses(states: Floats) -> Floats:
    """A few of the states, from (component, member) to (member, component)."""
    return states[:, : np.clip(_WITNESSED // len(states), 2, _WITNESSES)].T.copy()


def added(first: Any, second: Any) -> Any:
    """Their sum, in which None counts as nothing."""
    if first is None:
        return second
    return first if second is None else first + second


@attrs.frozen(eq=False)
class Tally:
    """What all verbs keep. Each has a subclass, whose further fields are `added` one by one."""

    states: Floats  # (checked row, member, component): the `witnesses` of the first block
    paths: Floats  # (row, component, member), of the members whose paths are wanted
    members: int
    extremes: Extremes  # at the checked rows

    def __add__(self, other: Self) -> Self:
        paths = np.concatenate([self.paths, other.paths], -1) if other.paths.size else self.paths
        others = (attrs.astuple(x, recurse=False)[2:] for x in (self, other))
        return type(self)(self.states, paths, *map(added, *others))


def describe(failure: Failure) -> str:
    """Where a simulation first went wrong."""
    step, member = failure
    return (
        f"The state first became inf or NaN at step {step}, in member {member}: the gain "
        "is too large, or the rule divides by zero or indexes out of range."
    )


def divergence(failure: Failure, share: float) -> Diagnostic:
    """No moment is taken over the survivors alone."""
    end = f"In the end {100 * share:.3g}% had diverged. The moments are then NaN."
    return Diagnostic("diverged", f"{describe(failure)} {end}")
