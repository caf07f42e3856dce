"""Some members at one step, with their random streams."""

from typing import Self

import attrs
import numpy as np

from masterflow._backend.streams import padded
from masterflow._numerics.arrays import Array, Floats, Integers

Failure = tuple[int, int]  # the first step at which a state was inf or NaN, and that member


@attrs.define(eq=False)
class Block:
    """Further members pad the streams to whole vectors.

    They pad the carried values too, unless those lie ``by_member``, as `Kernel` has it.
    """

    members: Integers
    carried: Floats  # (row, member), in the order that `programs` gives
    streams: Array
    by_member: bool
    size: int  # the rows of the state
    recorded: int  # those, and the rows of the fields that observables read
    step: int = 0
    failure: Failure | None = None

    @property
    def rows(self) -> Floats:
        """The carried values, without the padding."""
        return self.carried[:, : len(self.members)]

    @property
    def state(self) -> Floats:
        """As (component, member)."""
        return self.rows[: self.size]

    @property
    def seen(self) -> Floats:
        """What observables see, as `Request.measure` takes it."""
        return self.rows[: self.recorded]

    @property
    def has_failed(self) -> Array:
        """For each member, whether its state is inf or NaN."""
        return np.asarray(~np.isfinite(self.state).all(axis=0))

    def copy(self) -> Self:
        """The same members, to be advanced apart."""
        return attrs.evolve(self, carried=self.carried.copy("K"), streams=self.streams.copy())

    def select(self, positions: Integers) -> Self:
        """A copy with some of the members."""
        lanes = np.resize(positions, padded(len(positions)))
        return attrs.evolve(
            self,
            members=self.members[positions],
            carried=self.carried.T[positions].T if self.by_member else self.carried.take(lanes, 1),
            streams=self.streams.take(lanes, 1),
        )

    def where(self, condition: Array) -> Self:
        """A copy with the members for which it holds."""
        return self.select(np.flatnonzero(condition))
