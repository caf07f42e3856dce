"""What is kept of a set of members. Tallies add, so memory does not grow with their number."""

from __future__ import annotations

import attrs
import numpy as np

from masterflow._backend.moments import Moments
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Diagnostic, Law, Request
from masterflow._simulation.tails import Extremes

Failure = tuple[int, int]  # the step, and the member


@attrs.frozen(eq=False)
class Tally:
    """Each array has one row for each recorded step, or a single row."""

    moments: Moments
    counts: Integers  # (row, slot)
    diverged: Integers
    extremes: Extremes
    paths: Floats  # (row, component, member), of the members whose paths are wanted
    failure: Failure | None
    states: Floats  # (row, member, component): the `witnesses` of the first block
    within: Moments | None = None  # of the variances over `FreshData`, as (row, column)

    def law(self, request: Request, samples: int) -> Law:
        """That of the samples, as yet without an uncertainty."""
        return Law(
            mean=self.moments.mean,
            variance=self.moments.variance,
            diverged=self.diverged / samples,
            covariance=self.moments.covariance if request.covariance else None,
            mass=self.counts / samples,
            mean_stderr=self.moments.stderr,
            paths=self.paths.mT if self.paths.size else None,
        ).masked()

    def __add__(self, other: Tally) -> Tally:
        has_paths = other.paths.size
        return Tally(
            moments=self.moments + other.moments,
            counts=self.counts + other.counts,
            diverged=self.diverged + other.diverged,
            extremes=self.extremes + other.extremes,
            paths=np.concatenate([self.paths, other.paths], axis=-1) if has_paths else self.paths,
            failure=min(filter(None, (self.failure, other.failure)), default=None),
            states=self.states,
            within=self.within + other.within if self.within and other.within else None,
        )


def describe(failure: Failure) -> str:
    """Where a simulation first went wrong."""
    return (
        f"The state first became inf or NaN at step {failure[0]}, in member {failure[1]}: the gain "
        "is too large, or the rule divides by zero or indexes out of range."
    )


def divergence(failure: Failure, share: float) -> Diagnostic:
    """No moment is taken over the survivors alone."""
    end = f"In the end {100 * share:.3g}% had diverged. The moments are then NaN."
    return Diagnostic("diverged", f"{describe(failure)} {end}")
