"""What a propagator answers."""

from typing import Any

import attrs

from masterflow._numerics.arrays import Floats


@attrs.frozen(eq=False, kw_only=True)
class Passage:
    """The law of the first step at which the state is outside an open box."""

    mean: float
    variance: float
    probability: float
    survival: Floats | None = None  # at the requested steps
    mean_stderr: float | None = None


@attrs.frozen(eq=False, kw_only=True)
class Law:
    """The law of the quantities. Each array has one row for each recorded step, or a single row."""

    mean: Floats  # (row, component)
    variance: Floats  # (row, component)
    diverged: Floats  # (row,); with a passage, at the requested steps
    covariance: Floats | None = None  # (row, state component, state component)
    mass: Floats | None = None  # (row, slot), as in `Request.slots`
    mean_stderr: Floats | None = None  # (row, component)
    paths: Floats | None = None  # (row, member, component)
    passage: Passage | None = None
    details: dict[str, Any] = attrs.Factory(dict)  # what was chosen on the way, such as the seed

    def noting(self, **details: Any) -> "Law":
        """The same law, with more details."""
        return attrs.evolve(self, details=details | self.details)
